"""When a kernel would gain nothing, so that the default leaves a call to XLA. Each answer is a reason, or None."""

import math

from fusednorm.kernels.backends.planning.splitting import WIDEST_STRIDED, split_of
from fusednorm.kernels.ir.spec import Call
from fusednorm.kernels.reference import WIDEST_ONE_PASS

_STRIDED_TILE_ROWS = 32  # That one program takes, of rows that run across memory.
_FEWEST_PIXELS = 8  # Of a split call. The reference takes more passes than Flax does, so kernels gain from this size.
_LEAST_SHARING = 32  # Rows for each copy of a parameter, at which the copies and their gradients cost half a tensor.


def xla_does_as_well(call: Call) -> str | None:
    """Why a layer's inference is best left to XLA, which does a last-axis RMSNorm and its neighbours in one pass."""
    if "epsilon" in call.tensors:  # One pass of XLA's can't suit both tiny and huge rows then.
        return None
    is_one_sum = not call.norm.center and call.sum_dtype == call.spec.compute_dtype
    is_last = call.spec.axes[-1] == len(call.shape) - 1 and call.shape[-1] == call.width
    if is_one_sum and is_last and len(call.results) == 1 and call.width <= WIDEST_ONE_PASS:
        return "XLA does one RMSNorm and its neighbours in a single pass; implementation='triton' forces a kernel"
    return None


def unsuited_layout(call: Call) -> str | None:
    """Why a split or a merged call would leave SMs idle, or move too many partial sums or copies of a parameter."""
    split, rows = split_of(call), math.prod(call.shape) // call.width
    if split and split.pixels < _FEWEST_PIXELS:
        return f"its groups span {split.pixels} pixels, and under {_FEWEST_PIXELS} the partial sums cost too much"
    if split and split.first_channel_axis:
        return None
    is_last = math.prod(call.shape[call.spec.axes[0] :]) == call.width
    widest, fewest = (4 * WIDEST_ONE_PASS, 1) if is_last else (WIDEST_STRIDED, _STRIDED_TILE_ROWS)
    if not split and call.width > widest and rows < fewest * call.gpu.sm_count:
        return f"its {rows} rows of {call.width} are too few to fill the GPU"
    for parameter in (t for t in call.operands if t.is_parameter):
        own_rows = math.prod(size for axis, size in enumerate(parameter.shape) if axis not in call.spec.axes)
        if math.prod(parameter.shape) < own_rows * call.width and own_rows * _LEAST_SHARING > rows:
            return "a parameter would be copied out along its rows; with the channels last it would not"
    return None
