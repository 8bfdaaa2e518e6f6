"""What differs between releases of Triton and jax-triton, or is private to them, on the way to a GPU."""

import contextlib
import functools
import importlib
import inspect
import itertools
import linecache
import os
import pathlib
import re
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend, get_ptxas
from triton.compiler import ASTSource

from fusednorm.kernels.backends.planning import noted
from fusednorm.kernels.backends.triton import plans
from fusednorm.kernels.backends.triton.constants import Constants, triton_dtype
from fusednorm.kernels.backends.triton.launches import Launch
from fusednorm.kernels.compat import lowering_rules, staging
from fusednorm.kernels.ir.device import Gpu
from fusednorm.kernels.ir.operands import stored
from fusednorm.kernels.ir.spec import logger

# The interpreter patches `triton.language` while it runs, so nothing may compile meanwhile.
LANGUAGE_LOCK = threading.RLock()
_serial = itertools.count()
_CACHE_VARIABLE = "TRITON_CACHE_DIR"
_KEPT_KERNELS = 128  # At about 100 KB each.
_compiled: dict[Any, dict[Any, Any]] = {}  # Our keys in jax-triton's caches, oldest first, each with its cache.
# The oldest PTX that has fp8 where the chip does. Triton would emit its newest, which an older ptxas or driver rejects.
_PTX_VERSIONS = {80: 80, 86: 80, 87: 80, 89: 81, 90: 80, 100: 86, 103: 88, 110: 90, 120: 87, 121: 88}


@functools.lru_cache(_KEPT_KERNELS)
def kernel_of(source: str, name: str) -> Any:
    """The kernel of that name in that source, which goes into `linecache`, since Triton reads it from there."""
    logger.debug("%s:\n%s", name, source)
    file = f"<{name} {next(_serial)}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    namespace: dict[str, Any] = {"__name__": "fusednorm_generated"}
    exec(compile(source, file, "exec"), namespace)
    weakref.finalize(namespace[name], linecache.cache.pop, file, None)
    return namespace[name]


@contextlib.contextmanager
def _compiling(launch: Launch) -> Iterator[None]:
    """A context for compiling, with two settings that jax-triton 0.3 has no argument for.

    Roots and logarithms keep subnormals, as XLA's do on a GPU. And the code names no source file, since JAX's
    persistent cache hashes it.
    """
    with LANGUAGE_LOCK, triton.knobs.compilation.scope():
        parse, ours = CUDABackend.parse_options, threading.get_ident()
        flushing = {"enable_reflect_ftz": launch.may_flush}

        def with_flushing(backend: Any, options: dict[str, Any]) -> Any:
            return parse(backend, options | flushing if threading.get_ident() == ours else options)

        triton.knobs.compilation.disable_line_info = True
        with mock.patch.object(CUDABackend, "parse_options", with_flushing):
            yield


def _options(launch: Launch, gpu: Gpu) -> dict[str, Any]:
    # One stage, so that only the loop that asks for it is pipelined.
    options = {"num_warps": launch.plan.warps, "num_stages": 1, **launch.options}
    if plans.spills_if_contracted(launch.call, launch.plan, is_old_triton=not is_new_jax_triton()):
        options["enable_fp_fusion"] = False
    if not is_new_jax_triton():
        options.pop("maxnreg", None)
    if is_new_jax_triton() and gpu.compute_capability in _PTX_VERSIONS:
        options["ptx_version"] = _PTX_VERSIONS[gpu.compute_capability]
    return options


@functools.cache
def _jax_triton() -> Any:
    """The module. Its import clears TRITON_CACHE_DIR, which is put back for the process's other users of Triton."""
    before = os.environ.get(_CACHE_VARIABLE)
    try:
        return importlib.import_module("jax_triton")
    finally:
        if before is None:
            os.environ.pop(_CACHE_VARIABLE, None)
        else:
            os.environ[_CACHE_VARIABLE] = before


@functools.cache
def is_new_jax_triton() -> bool:
    """Whether jax-triton is 0.4 or newer."""
    return "backend_options" in inspect.signature(_jax_triton().triton_call).parameters


def _forget_old_kernels(kernel: Any) -> None:
    """Bounds jax-triton's cache. A lowered program holds its own copy, so this costs only a recompile."""
    cache = getattr(kernel, "_jT_kernel_cache", None) or getattr(_jax_triton().triton_lib, "_COMPILED_KERNEL_CACHE", {})
    _compiled.update({key: cache for key in list(cache) if key[0] is kernel})
    for key in list(_compiled)[:-_KEPT_KERNELS]:
        del _compiled.pop(key)[key]


def version_conflict() -> str | None:
    """Why this jax-triton can't drive this Triton. It raises if jax-triton is missing or broken."""
    # pip allows this pair, but it can't be told which PTX to emit, and would fail only once the program runs.
    if not is_new_jax_triton() and tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 8):
        return f"jax-triton 0.3 can't drive Triton {triton.__version__}. Upgrade it, or run: pip install 'triton<3.8'"
    return None


def launch_on_gpu(launch: Launch, gpu: Gpu, *arrays: jax.Array) -> list[jax.Array]:
    def lower(ctx: Any, values: Sequence[Any]) -> Sequence[Any]:
        # jax-triton compiles as it lowers, and takes a size past 32 bits only in 64-bit mode.
        with _compiling(launch), jax.enable_x64(jax.config.jax_enable_x64 or max(launch.sizes) >= 2**31):
            lowered = lowering_rules.lower_untyped(functools.partial(_triton_call, launch, gpu), ctx, values)
            _forget_old_kernels(kernel_of(launch.source, launch.name))
        return lowered

    return staging.stage(lower, arrays, stored(launch.outputs))


def _triton_call(launch: Launch, gpu: Gpu, *arrays: jax.Array) -> list[jax.Array]:
    types, options = stored(launch.outputs), _options(launch, gpu)
    return _jax_triton().triton_call(
        *launch.sizes,
        *arrays,
        kernel=kernel_of(launch.source, launch.name),
        grid=launch.programs,
        name=launch.name,
        serialized_metadata=noted.note_of(launch).encode(),
        compute_capability=gpu.compute_capability,
        c=Constants(launch.constants),
        **({"out_type": types, "backend_options": options} if is_new_jax_triton() else {"out_shape": types, **options}),
    )


def compile_alone(launch: Launch, gpu: Gpu) -> Any:
    """Compiles the kernel with the signature, alignment and options that jax-triton would give it."""
    kernel, arrays = kernel_of(launch.source, launch.name), launch.arrays
    sizes = dict(zip(kernel.arg_names, launch.sizes, strict=False))
    signature = {name: "i32" if size < 2**31 else "i64" for name, size in sizes.items()}
    signature |= {t.name: "*i1" if t.dtype == bool else f"*{triton_dtype(t.dtype).mangle()}" for t in arrays}
    constants = {name: 1 for name, size in sizes.items() if size == 1} | {"c": Constants(launch.constants)}
    aligned = {(len(sizes) + index,): [["tt.divisibility", 16]] for index in range(len(arrays))}
    source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants, aligned)
    options = _options(launch, gpu)
    with _compiling(launch), tempfile.TemporaryDirectory() as cache, triton.knobs.cache.scope():
        triton.knobs.cache.dir = cache  # Leaves the user's own cache alone.
        return triton.compile(source, target=GPUTarget("cuda", gpu.compute_capability, 32), options=options)


def assemble(ptx: str) -> bytes:
    """The cubin from Triton's own ptxas. XLA's, which builds what runs, may differ by a few registers."""
    target = re.search(r"\.target (sm_(\d+)\w*)", ptx)
    assert target is not None
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = pathlib.Path(folder, "kernel.ptx"), pathlib.Path(folder, "kernel.cubin")
        source.write_text(ptx)
        command = [get_ptxas(int(target[2])).path, f"--gpu-name={target[1]}", source, "-o", cubin]
        subprocess.run(command, check=True, capture_output=True)
        return cubin.read_bytes()


def disassemble(binary: bytes, with_code: bool = True) -> tuple[str, int, int]:
    """The SASS, which takes most of the time, and the registers and stack bytes of a thread."""
    with tempfile.TemporaryDirectory() as folder:
        cubin = pathlib.Path(folder, "kernel.cubin")
        cubin.write_bytes(binary)

        def run(tool: Any, *flags: str) -> str:
            return subprocess.run([tool.path, *flags, cubin], check=True, capture_output=True, text=True).stdout

        usage = re.search(r"REG:(\d+) STACK:(\d+)", run(triton.knobs.nvidia.cuobjdump, "-res-usage"))
        assert usage is not None
        return run(triton.knobs.nvidia.nvdisasm, "-c", "-hex") if with_code else "", int(usage[1]), int(usage[2])
