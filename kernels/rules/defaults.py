"""When a kernel would gain nothing, so that the default leaves a call to XLA. Each answer is a reason, or None."""

import itertools
import math

from fusednorm.kernels.ops.spec import Call
from fusednorm.kernels.ops.values import REDUCTIONS, in_order

_WIDEST_ONE_PASS = 16384  # XLA holds rows up to this wide on the chip.


def xla_does_as_well(call: Call) -> str | None:
    """Undifferentiated, XLA does one last-axis sum of squares and its neighbours in a pass, and can fold more in."""
    sums = [value for value in in_order(itertools.chain(*call.formulas.values())) if value.op in REDUCTIONS]
    how = sums[0].attribute if len(sums) == 1 else None
    is_one_sum = len(sums) == 1 and (how is None or not (how.center or how.native is not None))
    is_last = math.prod(call.shape[call.spec.axes[0] :]) == call.width
    is_plain = len(call.results) == 1 and not any(
        t.window or t.interleaved > 1 or t.pieces > 2 for t in call.tensors.values()
    )
    if is_one_sum and is_last and is_plain and call.width * call.largest.pieces <= _WIDEST_ONE_PASS:
        return "XLA does one RMSNorm and its neighbours in a single pass"
    return None


def too_few_rows(call: Call) -> str | None:
    """As in a BatchNorm. A program takes whole rows, so most SMs would idle."""
    rows = math.prod(call.shape) // call.width
    is_last = math.prod(call.shape[call.spec.axes[0] :]) == call.width
    if call.width > (4 * _WIDEST_ONE_PASS if is_last else 1024) and rows < (1 if is_last else 32) * call.gpu.sm_count:
        return f"its {rows} rows of {call.width} are too few to fill the GPU"
    return None
