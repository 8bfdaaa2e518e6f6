"""What pays. A cost is a time, given as the bytes that a copy would move in as long.

Nothing here bears on a program's values, and a forced merge heeds little of it.
"""

import functools
import itertools
import math
from collections.abc import Mapping

from fusednorm.kernels.backends import defaults
from fusednorm.kernels.backends import triton as triton_backend
from fusednorm.kernels.backends.machine_code import arithmetic
from fusednorm.kernels.backends.planning import tuning
from fusednorm.kernels.backends.planning.geometry import Geometry
from fusednorm.kernels.backends.triton import plans
from fusednorm.kernels.backends.triton.codegen import cheaper
from fusednorm.kernels.fuse.deciding.merged import Merged, bytes_read
from fusednorm.kernels.fuse.decisions import Build, Decisions, Entry, Kernel, Verdict
from fusednorm.kernels.fuse.formulas import kinds
from fusednorm.kernels.fuse.formulas.calls import Translation
from fusednorm.kernels.fuse.reasons import DeclinedError, Reason
from fusednorm.kernels.hlo import accesses
from fusednorm.kernels.hlo.program import Program
from fusednorm.kernels.ir.spec import Call
from fusednorm.kernels.ir.table import COMPARISONS, ELEMENTWISE
from fusednorm.kernels.ir.values import Value, in_order

Verdicts = Mapping[Build, Verdict]
_LEAST_GAIN = 1 / 16  # Of a group's bytes. Less may be lost to a kernel's own pace, and is not worth its compiling.
_FREE_SHARE = 0.8  # Of a kernel's time, that its arithmetic may take before it slows the kernel down.
_MOST_FORCED_SHARE = 8  # A longer kernel would take minutes to compile.
_MOST_LAYERS = 3  # In a kernel, each with two parameters' gradients. Four take half a minute to compile.
_PLANS_TRIED = 3
_LEAST_RUN = 64  # Bytes, as HBM transfers them.
# For an element. A product and a sum may become one.
_FEWEST_INSTRUCTIONS = dict.fromkeys(("add", "sub", "mul", "div"), 0.5)
_FEWEST_INSTRUCTIONS |= dict.fromkeys(("select", "max2", "min2", "round_unstored", *COMPARISONS), 1)
_FEWEST_INSTRUCTIONS |= {name: 4 for name, record in ELEMENTWISE.items() if record.is_costly}


@functools.lru_cache(maxsize=1024)
def _least_share(call: Call) -> float:
    """A lower bound on its arithmetic share, from its formulas alone, so that a hopeless kernel is never compiled."""
    formula, geometry = cheaper.formula_of(call), Geometry.of(call)
    values = in_order([*formula.summed, *formula.results])
    narrow = set[Value]()  # With one number for each block of a quantizer, or the same for all rows.
    for value in values:
        is_shared = value.op == "load" and not call.tensors[value.attribute.name].is_activation
        if is_shared or value.op == "block_max" or not value.is_wide or narrow.issuperset(value.arguments or [value]):
            narrow.add(value)
    instructions = sum(_FEWEST_INSTRUCTIONS.get(value.op, 0) for value in values if value not in narrow)
    nbytes = sum(t.nbytes for t in call.tensors.values() if t.layout)
    return arithmetic.least_share(instructions * math.prod(geometry.shape), nbytes, call.gpu)


def _is_scattered(call: Call) -> bool:
    geometry = Geometry.of(call)
    rows = ((t, t.pieces * call.width, geometry.strides(t).row) for t in call.tensors.values() if t.is_activation)
    is_short = (length < stride and length * t.dtype.itemsize < _LEAST_RUN for t, length, stride in rows)
    return geometry.rows_are_contiguous and any(is_short)


def _has_too_many_layers(call: Call) -> bool:
    norms = sum(value.op == "norm" for value in in_order(call.roots))
    return norms > _MOST_LAYERS or sum(bool(t.layout and t.layout.slabs) for t in call.results) > 2 * _MOST_LAYERS


def is_usable(build: Build, verdict: Verdict) -> bool:
    return verdict.fits and (build.is_forced or not verdict.spills)


def is_as_hoped(build: Build, verdict: Verdict) -> bool:
    """Whether a search that did not know the verdict would have chosen the same with it."""
    return is_usable(build, verdict) and (build.is_forced or verdict.arithmetic_share <= _FREE_SHARE)


def best_build(call: Call, verdicts: Verdicts) -> Build:
    """The call with its first plan that is not known to be bad. It declines a call that no plan would make fast."""
    if call.spec.needs_kernel:
        if _least_share(call) > _MOST_FORCED_SHARE:
            raise DeclinedError(Reason.TOO_LARGE, "it has too many operations")
    elif _has_too_many_layers(call):
        raise DeclinedError(Reason.TOO_LARGE, "it would hold too many norms")
    elif tuning.loses_to_xla(call):
        raise DeclinedError(Reason.MEASURED)
    elif reason := defaults.unsuited_layout(call):
        raise DeclinedError(Reason.SHAPE, reason)
    elif _is_scattered(call):
        raise DeclinedError(Reason.SHAPE, "its rows are too short to read apart")
    first = triton_backend.plan_for(call)
    for plan in itertools.islice(itertools.chain([first], plans.with_fewer_registers(call, first)), _PLANS_TRIED):
        if is_usable(build := Build(call, plan), verdicts.get(build, Verdict())):
            return build
    raise DeclinedError(Reason.TOO_LARGE, "it would spill registers")


def slowdown(build: Build, verdicts: Verdicts) -> float:
    """How many times as long as its bytes the kernel takes, for its arithmetic."""
    share = verdicts[build].arithmetic_share if build in verdicts else _least_share(build.call)
    return max(1.0, share / _FREE_SHARE)


def cost(merged: Merged, verdicts: Verdicts) -> float:
    return merged.bytes if merged.build.is_forced else merged.bytes * slowdown(merged.build, verdicts)


def cost_as_it_is(translation: Translation) -> int:
    """The bytes of the one kernel of XLA's that was translated. Its partial sums are read once more."""
    call, results = translation.call, translation.outputs
    written = 0
    for operand in call.results:
        result = results[operand.name]
        written += operand.nbytes if result.updates else result.array.type.nbytes * (2 if result.slab else 1)
    return bytes_read((t for t in call.operands if t.layout), translation.inputs) + written


def least_gain(merged: Merged, cost_before: float) -> float:
    """What a merge must gain more than. One that gives our RMSNorm its whole range need only lose no byte."""
    if merged.build.is_forced:
        return -math.inf
    return -1 if any(map(kinds.lacks_range, merged.replaced)) else cost_before * _LEAST_GAIN


def _bytes_by_computation(program: Program, decisions: Decisions) -> list[float]:
    new = {schedule.computation: schedule.entries for schedule in decisions.schedules}

    def moved(entry: Entry) -> float:
        if isinstance(entry, Kernel):
            return sum(entry.moved_bytes)
        is_a_kernel = entry.opcode in ("fusion", "custom-call") and entry.operands
        return float(sum(accesses.bytes_moved(entry, entry))) if is_a_kernel else 0

    return [sum(map(moved, new.get(each, each.in_order))) for each in program.launching()]


def pays_to_split(whole: tuple[Program, Decisions], in_parts: tuple[Program, Decisions]) -> bool:
    """Whether no computation moves more bytes with its joins split, and they save a good share of their own."""
    before, after = _bytes_by_computation(*whole), _bytes_by_computation(*in_parts)
    saved = [old - new for old, new in zip(before, after, strict=True)]
    return min(saved) >= 0 and sum(saved) > _LEAST_GAIN * sum(node.type.nbytes for node in whole[1].joins)
