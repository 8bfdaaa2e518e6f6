"""When a kernel would gain nothing, so that the default leaves a call to XLA. Each answer is a reason, or None."""

import itertools
import math

from fusednorm.kernels.backends.planning.splitting import FEW_PIXELS, WIDEST_STRIDED, split_of
from fusednorm.kernels.ir.spec import Call
from fusednorm.kernels.ir.table import OF_A_ROW
from fusednorm.kernels.ir.values import in_order

_WIDEST_ONE_PASS = 16384  # XLA holds rows up to this wide on the chip.
_STRIDED_TILE_ROWS = 32  # That one program takes, of rows that run across memory.
_FEW_PIXELS_FOR_THE_REFERENCE = 8  # It takes more passes than Flax does, so a kernel beats it on smaller images.
_LEAST_SHARING = 32  # Rows for each copy of a parameter, at which the copies and their gradients cost half a tensor.


def xla_does_as_well(call: Call) -> str | None:
    """Undifferentiated, XLA does one last-axis sum of squares and its neighbours in a pass, and can fold more in."""
    if call.region.plain and "epsilon" in call.tensors:  # One pass of XLA's can't suit both tiny and huge rows then.
        return None
    sums = [value for value in in_order(itertools.chain(*call.formulas.values())) if value.op in OF_A_ROW]
    how = sums[0].attribute if len(sums) == 1 else None
    is_one_sum = len(sums) == 1 and (how is None or not (how.center or how.native is not None))
    is_last = call.spec.axes[-1] == len(call.shape) - 1 and call.shape[-1] == call.width
    is_plain = len(call.results) == 1 and not any(
        t.window or t.interleaved > 1 or t.pieces > 2 for t in call.tensors.values()
    )
    if is_one_sum and is_last and is_plain and call.width * call.largest.pieces <= _WIDEST_ONE_PASS:
        return "XLA does one RMSNorm and its neighbours in a single pass; implementation='triton' forces a kernel"
    return None


def unsuited_layout(call: Call) -> str | None:
    """Unless a call is split, a program takes whole rows. Unless it has channels, a parameter is as wide as a row."""
    split, rows = split_of(call), math.prod(call.shape) // call.width
    pixels = _FEW_PIXELS_FOR_THE_REFERENCE if call.region.plain else FEW_PIXELS
    if split and split.pixels < pixels:
        return f"its groups span {split.pixels} pixels, and under {pixels} the partial sums cost too much"
    if split and split.first_channel_axis:
        return None
    is_last = math.prod(call.shape[call.spec.axes[0] :]) == call.width
    widest, fewest = (4 * _WIDEST_ONE_PASS, 1) if is_last else (WIDEST_STRIDED, _STRIDED_TILE_ROWS)
    if not split and call.width > widest and rows < fewest * call.gpu.sm_count:
        return f"its {rows} rows of {call.width} are too few to fill the GPU"
    for parameter in (t for t in call.operands if t.is_parameter):
        own_rows = math.prod(size for axis, size in enumerate(parameter.shape) if axis not in call.spec.axes)
        if math.prod(parameter.shape) < own_rows * call.width and own_rows * _LEAST_SHARING > rows:
            return "a parameter would be copied out along its rows; with the channels last it would not"
    return None
