"""Which installations, GPUs and calls the kernels cover."""

import jax

from fusednorm.kernels import compat
from fusednorm.kernels.backends.pallas import plans
from fusednorm.kernels.backends.planning.geometry import Geometry
from fusednorm.kernels.ir.spec import Call

# The forward keeps a row in one warpgroup's registers: 128 f32 values a thread, of the 255 that it may have.
MAX_WIDTH = 16384
DTYPES = ("bfloat16", "float16", "float32")
_USE_TRITON = "try implementation='triton'"


def missing(call: Call) -> str | None:
    if not compat.HAS_MOSAIC_GPU:
        return (
            f"Mosaic GPU kernels need JAX 0.11 or newer, and this is {jax.__version__}. "
            "On Python 3.12 or newer, run `pip install -U jax`"
        )
    if call.gpu.compute_capability < 80:
        return f"Mosaic GPU needs sm_80 or newer, and the {call.gpu.name} is sm_{call.gpu.compute_capability}"
    return (None if call.spec.interpret else compat.refused_plugin()) or compat.missing("mosaic")


def joins_cuda_graphs() -> bool:
    return compat.CAPTURES_KERNELS


def refusal(call: Call) -> str | None:
    if not call.region.plain or call.norm.activation or "epsilon" in call.tensors:
        return f"it takes only a plain norm with a constant epsilon and no activation ({_USE_TRITON})"
    geometry = Geometry.of(call)
    for tensor in call.tensors.values():
        if tensor.dtype.name not in DTYPES:
            return f"it takes {', '.join(DTYPES)}, and {tensor.name} is {tensor.dtype} ({_USE_TRITON})"
    is_last = geometry.rows_are_contiguous and call.spec.axes[-1] - call.spec.axes[0] < len(call.spec.axes)
    if not is_last:
        return f"it normalizes only the last axes, not {call.spec.axes} of {len(call.shape)} ({_USE_TRITON})"
    if call.width != 64 and (call.width % 128 or call.width > MAX_WIDTH):
        return f"it takes width 64 and multiples of 128 up to {MAX_WIDTH}, not {call.width} ({_USE_TRITON})"
    if not all(t.is_wide for t in call.tensors.values()):
        return f"it takes a parameter that is one number for a row only where it was asked for ({_USE_TRITON})"

    schedule = plans.schedule(call)
    # Mosaic GPU finds a tile with 64-bit offsets, but counts rows, and offsets within a tile, in 32 bits.
    reach = (schedule.tile_rows - 1) * max(geometry.strides(t).row for t in call.tensors.values()) + call.width
    if max(geometry.rows + schedule.tile_rows, schedule.programs, reach) >= 2**31:
        return (
            f"its rows, its programs and the span of a tile must each stay below 2^31, but are {geometry.rows}, "
            f"{schedule.programs} and {reach} ({_USE_TRITON})"
        )
    if schedule.shared_bytes > call.gpu.shared_memory:
        return (
            f"summing {', '.join(schedule.summed)} at width {call.width} needs {schedule.shared_bytes} bytes of shared "
            f"memory, and the {call.gpu.name} has {call.gpu.shared_memory} ({_USE_TRITON})"
        )
    return None
