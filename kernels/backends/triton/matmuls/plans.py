"""Tile plans for a kernel that holds matmuls. The thresholds come from the spills of compiled kernels.

None depends on the number of rows, so neither do a row's bits.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator

from fusednorm.kernels.backends.planning import stages
from fusednorm.kernels.backends.planning.stages import Stage, Stages
from fusednorm.kernels.backends.triton.codegen import cheaper
from fusednorm.kernels.backends.triton.plans import Plan
from fusednorm.kernels.ir.operands import Operand
from fusednorm.kernels.ir.spec import Call, next_power_of_two
from fusednorm.kernels.ir.values import Value, in_order

_SMALLEST_BLOCK = 16  # That a tensor core takes.
_WARPS_ROWS = 16
_ALIGNED, _UNALIGNED_COST = 8, 2  # Other matrices load a number at a time, with no prefetch. The cost is a guess.
# Rows and warps. Tall tiles read the matrices the least often. In the last, two warps share each row.
_TALL, _SHORT, _SHARED = (128, 8), (64, 4), (64, 8)
_MOST_IN_A_SWEEP, _MOST_BESIDE_SWEEPS = 168, 192  # Of a thread's 255 registers, for what is counted here.
_SHARING_SAVES = 0.3  # Less than half, as Triton keeps some values in both warps.
_FOR_WIDE_ROWS = (1.6, 1.2)  # Their temporaries take much of what is left. The second is where warps share them.


@dataclasses.dataclass(frozen=True)
class SweepPlan(Plan):
    """`stages` are those of each sweep's loop."""

    chunk: int = 64  # Hidden columns in each of a sweep's trips.

    @property
    def shares_rows(self) -> bool:
        return self.warps * _WARPS_ROWS > self.tile_rows


def stages_of(call: Call) -> Stages:
    return stages.of(call, cheaper.formula_of(call))


def _block(width: int) -> int:
    return max(_SMALLEST_BLOCK, next_power_of_two(width))


def operations(call: Call, plan: SweepPlan) -> int:
    """What its matmuls cost, with their padding. Warps that share a row both work out a product's hidden factor."""
    found, total = stages_of(call), 0
    padded = math.ceil(found.hidden_width / plan.chunk) * plan.chunk
    for stage in found.each:
        for value in stage.matmuls:
            copies = 2 if value in found.hidden and stage.products and plan.shares_rows else 1
            matrix = value.attribute
            is_aligned = math.gcd(matrix.start, max(matrix.down, matrix.across)) % _ALIGNED == 0
            copies *= 1 if is_aligned or min(matrix.terms, matrix.columns) < _ALIGNED else _UNALIGNED_COST
            total += copies * plan.block * (padded if value in found.hidden or value in stage.products else plan.block)
    return 2 * total * math.prod(call.shape) // call.width


def _streamed(call: Call, stage: Stage) -> list[Operand]:
    """The activation of each of its loads. For a sweep, only the hidden ones."""
    loads = (v for v in stage.work if v.op == "load" and (v in stages_of(call).hidden or not stage.is_sweep))
    return [t for t in (call.tensors[value.attribute.name] for value in loads) if t.is_activation]


def _fits_in_registers(call: Call, plan: SweepPlan) -> bool:
    """A guess, so that few kernels are compiled only to be found to spill."""
    found, words = stages_of(call), plan.tile_rows / plan.threads  # For each column of f32.
    words = 2 * words * (1 - _SHARING_SAVES) if plan.shares_rows else words
    words *= _FOR_WIDE_ROWS[plan.shares_rows] if plan.block > 128 else 1
    has_wgmma, done = call.gpu.compute_capability >= 90, set[Value]()
    for k, stage in enumerate(found.each):
        later = found.each[k + 1 if stage.is_sweep else k :]  # A sweep's own factors wait in shared memory.
        alive = done.intersection(in_order((value for each in later for value in each.kept), done))
        held = [value for value in stage.matmuls if value not in found.hidden]
        done.update(held)
        columns: float = (len(alive) + len(held)) * plan.block
        if stage.is_sweep:
            columns += (len(stage.matmuls) - len(held) + len(_streamed(call, stage)) / 2 + 1) * plan.chunk
        else:
            columns += sum(t.dtype.itemsize for t in _streamed(call, stage)) / 4 * plan.block
        if stage.matmuls and not has_wgmma:  # Then the factors pass through registers too.
            columns += plan.block / (2 if stage.is_sweep else 1)
        if columns * words > (_MOST_IN_A_SWEEP if stage.is_sweep else _MOST_BESIDE_SWEEPS):
            return False
    return True


def _shared_bytes(call: Call, plan: SweepPlan, stage: Stage) -> int:
    """For the factors, for the chunks that wait their turn, and for a change of layout."""
    rows = {value.arguments[0] for value in stage.matmuls if value not in stage.products}
    held = len(rows) * plan.tile_rows * plan.block * 2
    if not stage.is_sweep:
        return held + 2 * plan.block * plan.block * bool(rows)
    streamed = plan.tile_rows * sum(t.dtype.itemsize for t in _streamed(call, stage))
    waiting = plan.stages * (len(stage.matmuls) * plan.block * 2 + streamed)
    return held + plan.chunk * (waiting + 2 * plan.tile_rows * bool(stage.outputs))


def candidates(call: Call) -> Iterator[SweepPlan]:
    """The built-in plan, then others worth timing. There are none if the kernel would hold too much."""
    found = stages_of(call)
    has_sweeps, most = found.hidden_width != call.width, _block(found.hidden_width)
    chunks, depths = ((min(64, most), min(32, most)), (2, 3)) if has_sweeps else ((_SMALLEST_BLOCK,), (1,))
    for depth, (rows, warps), chunk in itertools.product(depths, (_TALL, _SHARED, _SHORT), dict.fromkeys(chunks)):
        plan = SweepPlan(rows, _block(call.width), 1, warps, depth, chunk=chunk)
        is_within = all(_shared_bytes(call, plan, stage) <= call.gpu.shared_memory for stage in found.each)
        if is_within and _fits_in_registers(call, plan):
            yield plan


def with_fewer_registers(call: Call, plan: Plan) -> Iterator[SweepPlan]:
    """Plans to try in turn, where that plan spills."""
    return (each for each in candidates(call) if each.shares_rows and each.stages < 3 and each != plan)
