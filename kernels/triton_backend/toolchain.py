"""What differs between releases of Triton and jax-triton, or is private to them, on the way to a GPU."""

import functools
import importlib
import inspect
import os
import pathlib
import re
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from typing import Any

import jax
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fusednorm.kernels.compat import lowering_rules, staging
from fusednorm.kernels.ops.device import Gpu
from fusednorm.kernels.triton_backend.constants import Constants, triton_dtype
from fusednorm.kernels.triton_backend.launches import Launch

# The interpreter patches `triton.language` while it runs, so nothing may compile meanwhile.
LANGUAGE_LOCK = threading.RLock()
# jax-triton has no optional arguments. It turns the scalar 1 into a constant, which takes no room in the launch.
_ABSENT = 1
_CACHE_VARIABLE = "TRITON_CACHE_DIR"
_KEPT_KERNELS = 64  # Of each kind, at about 100 KB each.
# The oldest PTX for each architecture. Triton would emit its newest, which an older ptxas or driver rejects.
_PTX_VERSIONS = {80: 80, 86: 80, 87: 80, 89: 80, 90: 80, 100: 86, 103: 88, 110: 90, 120: 87, 121: 88}


def _options(launch: Launch, gpu: Gpu) -> dict[str, Any]:
    # One stage, so that only the loop that asks for it is pipelined.
    options = {"num_warps": launch.plan.warps, "num_stages": 1, "enable_fp_fusion": True}
    if is_new_jax_triton() and gpu.compute_capability in _PTX_VERSIONS:
        options["ptx_version"] = _PTX_VERSIONS[gpu.compute_capability]
    return options


@functools.cache
def _jax_triton() -> Any:
    """Importing it empties or deletes TRITON_CACHE_DIR, which it never uses and the process's other Triton users do."""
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
    """True from jax-triton 0.4."""
    return "backend_options" in inspect.signature(_jax_triton().triton_call).parameters


def _forget_old_kernels(kernel: Any) -> None:
    """jax-triton keeps all that it compiles. A lowered program holds its own copy, so this costs only a recompile."""
    cache = getattr(kernel, "_jT_kernel_cache", None) or getattr(_jax_triton().triton_lib, "_COMPILED_KERNEL_CACHE", {})
    for key in [key for key in list(cache) if key[0] is kernel][:-_KEPT_KERNELS]:
        del cache[key]


def version_conflict() -> str | None:
    """Imports jax-triton, so it raises if that is missing or broken."""
    # pip allows this pair, but it can't be told which PTX to emit, and would fail only once the program runs.
    if not is_new_jax_triton() and tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 8):
        return f"jax-triton 0.3 can't drive Triton {triton.__version__}. Upgrade it, or run: pip install 'triton<3.8'"
    return None


def launch_on_gpu(launch: Launch, gpu: Gpu, *arrays: jax.Array) -> list[jax.Array]:
    """From the inputs that are present to the outputs that are."""

    def lower(ctx: Any, values: Sequence[Any]) -> Sequence[Any]:
        # jax-triton compiles as it lowers, and takes a size past 32 bits only in 64-bit mode.
        with LANGUAGE_LOCK, jax.enable_x64(jax.config.jax_enable_x64 or max(launch.sizes) >= 2**31):
            lowered = lowering_rules.lower_untyped(functools.partial(_triton_call, launch, gpu), ctx, values)
            _forget_old_kernels(launch.kernel)
        return lowered

    return staging.stage(lower, arrays, [tensor for tensor in launch.outputs if tensor])


def _triton_call(launch: Launch, gpu: Gpu, *arrays: jax.Array) -> list[jax.Array]:
    # Outputs can't be left out, so an absent one is a single element that the kernel never touches.
    types = [jax.ShapeDtypeStruct(*((t.shape, t.dtype) if t else ((1,), "float32"))) for t in launch.outputs]
    options, present = _options(launch, gpu), iter(arrays)
    results = _jax_triton().triton_call(
        *launch.sizes,
        *(next(present) if tensor else _ABSENT for tensor in launch.inputs),
        kernel=launch.kernel,
        grid=launch.programs,
        name=launch.kernel.__name__,
        compute_capability=gpu.compute_capability,
        c=Constants(launch.constants),
        **({"out_type": types, "backend_options": options} if is_new_jax_triton() else {"out_shape": types, **options}),
    )
    return [result for result, tensor in zip(results, launch.outputs, strict=True) if tensor]


def compile_alone(launch: Launch, gpu: Gpu) -> Any:
    """With the signature, alignment and options that jax-triton gives it."""
    sizes = dict(zip(launch.kernel.arg_names, launch.sizes, strict=False))
    names = launch.kernel.arg_names[len(sizes) : -1]
    tensors = dict(zip(names, launch.inputs + launch.outputs, strict=True))
    absent = {name: _ABSENT for name in names[: len(launch.inputs)] if tensors[name] is None}
    signature = {name: "i32" if size < 2**31 else "i64" for name, size in sizes.items()}
    signature |= {name: f"*{triton_dtype(tensor.dtype if tensor else 'float32')}" for name, tensor in tensors.items()}
    constants = absent | {name: 1 for name, size in sizes.items() if size == 1} | {"c": Constants(launch.constants)}
    aligned = {(i,): [["tt.divisibility", 16]] for i, name in enumerate(names, len(sizes)) if name not in absent}
    source = ASTSource(launch.kernel, signature | dict.fromkeys(constants, "constexpr"), constants, aligned)
    options = _options(launch, gpu)
    with LANGUAGE_LOCK, tempfile.TemporaryDirectory() as cache, triton.knobs.cache.scope():
        triton.knobs.cache.dir = cache  # Leaves the user's own cache alone.
        return triton.compile(source, target=GPUTarget("cuda", gpu.compute_capability, 32), options=options)


def disassemble(compiled: Any) -> tuple[str, int, int]:
    """The SASS, and the registers and stack bytes of a thread."""
    with tempfile.TemporaryDirectory() as folder:
        cubin = pathlib.Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])

        def run(tool: Any, flag: str) -> str:
            return subprocess.run([tool.path, flag, cubin], check=True, capture_output=True, text=True).stdout

        usage = re.search(r"REG:(\d+) STACK:(\d+)", run(triton.knobs.nvidia.cuobjdump, "-res-usage"))
        assert usage is not None
        return run(triton.knobs.nvidia.nvdisasm, "-c"), int(usage[1]), int(usage[2])
