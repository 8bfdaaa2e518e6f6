"""What differs between releases of Triton and jax-triton, or is private to them, on the way to a GPU."""

import functools
import inspect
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

from fusednorm.kernels import jax_compat, staging
from fusednorm.kernels.device import Gpu
from fusednorm.kernels.triton_backend.constants import Constants, triton_dtype
from fusednorm.kernels.triton_backend.launches import Launch

# The interpreter patches `triton.language` while it runs, so nothing may compile meanwhile.
LANGUAGE_LOCK = threading.RLock()
# jax-triton has no optional arguments. It turns the scalar 1 into a constant, which takes no room in the launch.
_ABSENT = 1
# The oldest PTX for each architecture. Triton would emit its newest, which an older ptxas or driver rejects.
_PTX_VERSIONS = {80: 80, 86: 80, 87: 80, 89: 80, 90: 80, 100: 86, 103: 88, 110: 90, 120: 87, 121: 88}


def _options(launch: Launch, gpu: Gpu) -> dict[str, Any]:
    # One stage, so that only the loop that asks for it is pipelined.
    options = {"num_warps": launch.plan.warps, "num_stages": 1, "enable_fp_fusion": True}
    if _takes_backend_options() and gpu.compute_capability in _PTX_VERSIONS:
        options["ptx_version"] = _PTX_VERSIONS[gpu.compute_capability]
    return options


@functools.cache
def _takes_backend_options() -> bool:
    """True from jax-triton 0.4."""
    import jax_triton

    return "backend_options" in inspect.signature(jax_triton.triton_call).parameters


def version_conflict() -> str | None:
    """Imports jax-triton, so it raises if that is missing or broken."""
    # pip allows this pair, but it can't be told which PTX to emit, and would fail only once the program runs.
    if not _takes_backend_options() and tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 8):
        return f"jax-triton 0.3 can't drive Triton {triton.__version__}. Upgrade it, or run: pip install 'triton<3.8'"
    return None


def launch_on_gpu(launch: Launch, gpu: Gpu, *arrays: jax.Array) -> list[jax.Array]:
    """From the inputs that are present to the outputs that are."""

    def lower(ctx: Any, values: Sequence[Any]) -> Sequence[Any]:
        with LANGUAGE_LOCK:  # jax-triton compiles as it lowers.
            return jax_compat.lower_untyped(functools.partial(_triton_call, launch, gpu), ctx, values)

    return staging.stage(lower, arrays, [tensor for tensor in launch.outputs if tensor])


def _triton_call(launch: Launch, gpu: Gpu, *arrays: jax.Array) -> list[jax.Array]:
    import jax_triton

    # Outputs can't be left out, so an absent one is a single element that the kernel never touches.
    types = [jax.ShapeDtypeStruct(*(t[1:] if t else ((1,), "float32"))) for t in launch.outputs]
    options, present = _options(launch, gpu), iter(arrays)
    results = jax_triton.triton_call(
        *(next(present) if tensor else _ABSENT for tensor in launch.inputs),
        kernel=launch.kernel,
        grid=launch.programs,
        name=launch.kernel.__name__,
        compute_capability=gpu.compute_capability,
        c=Constants(launch.constants),
        **(
            {"out_type": types, "backend_options": options}
            if _takes_backend_options()
            else {"out_shape": types, **options}
        ),
    )
    return [result for result, tensor in zip(results, launch.outputs, strict=True) if tensor]


def compile_alone(launch: Launch, gpu: Gpu) -> Any:
    """With the signature, alignment and options that jax-triton gives it."""
    names = launch.kernel.arg_names[:-1]
    tensors = dict(zip(names, launch.inputs + launch.outputs, strict=True))
    absent = {name: _ABSENT for name in names[: len(launch.inputs)] if tensors[name] is None}
    signature = {name: f"*{triton_dtype(tensor.dtype if tensor else 'float32')}" for name, tensor in tensors.items()}
    constants = absent | {"c": Constants(launch.constants)}
    aligned = {(i,): [["tt.divisibility", 16]] for i, name in enumerate(names) if name not in absent}
    source = ASTSource(launch.kernel, signature | dict.fromkeys(constants, "constexpr"), constants, aligned)
    options = _options(launch, gpu)
    with LANGUAGE_LOCK, tempfile.TemporaryDirectory() as cache, triton.knobs.cache.scope():
        triton.knobs.cache.dir = cache  # jax-triton 0.3 points Triton's own at the working directory.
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
