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
from fusednorm.kernels.backends.triton.matmuls import plans as matmul_plans
from fusednorm.kernels.fuse.deciding.merged import Merged, bytes_read
from fusednorm.kernels.fuse.decisions import Build, Decisions, Entry, Kernel, Verdict
from fusednorm.kernels.fuse.formulas import kinds
from fusednorm.kernels.fuse.formulas.calls import Translation
from fusednorm.kernels.fuse.reasons import DeclinedError, Reason
from fusednorm.kernels.hlo import accesses, products
from fusednorm.kernels.hlo.program import Program
from fusednorm.kernels.hlo.steps import Step
from fusednorm.kernels.ir.device import Gpu
from fusednorm.kernels.ir.gpus import FITTED, OUR_MATMUL_RATE, datasheet, model_of
from fusednorm.kernels.ir.spec import Call
from fusednorm.kernels.ir.table import COMPARISONS, ELEMENTWISE
from fusednorm.kernels.ir.values import Value, in_order

Verdicts = Mapping[Build, Verdict]
_LEAST_GAIN = 1 / 16  # Of a group's bytes. Less may be lost to a kernel's own pace, and is not worth its compiling.
_FREE_SHARE = 0.8  # Of a kernel's time, that its arithmetic may take before it slows the kernel down.
_MOST_FORCED_SHARE = 8  # A longer kernel would take minutes to compile.
_MOST_LAYERS = 3  # In a kernel, each with two parameters' gradients. Four take half a minute to compile.
_LEAST_GAIN_WITH_MATMULS = 0.2  # Of a group's time, which is less sure than its bytes.
_ROWS_FOR_AN_SM = 128  # With fewer, a kernel with matmuls leaves SMs idle that XLA's would give columns to.
_SHRUNK = 3 / 4  # Of the values in a kernel that spilled, for a smaller one to be worth a try.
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
    weights = dict.fromkeys(values, 1.0)
    if call.has_matmuls:
        stages = matmul_plans.stages_of(call)
        weights |= dict.fromkeys(stages.hidden, stages.hidden_width / call.width)
    instructions = sum(_FEWEST_INSTRUCTIONS.get(v.op, 0) * weights[v] for v in values if v not in narrow)
    nbytes = sum(t.nbytes for t in call.tensors.values() if t.layout)
    return arithmetic.least_share(instructions * math.prod(geometry.shape), nbytes, call.gpu)


def _is_scattered(call: Call) -> bool:
    geometry, (axis,) = Geometry.of(call), call.spec.axes
    rows = ((t, t.pieces * t.shape[axis], geometry.strides(t).row) for t in call.tensors.values() if t.is_activation)
    is_short = (length < stride and length * t.dtype.itemsize < _LEAST_RUN for t, length, stride in rows)
    return geometry.rows_are_contiguous and any(is_short)


def _has_too_many_layers(call: Call) -> bool:
    norms = sum(value.op == "norm" for value in in_order(call.roots))
    return norms > _MOST_LAYERS or sum(bool(t.layout and t.layout.slabs) for t in call.results) > 2 * _MOST_LAYERS


def can_hold_matmuls(gpu: Gpu) -> bool:
    """Only where the tests' simulator runs the GPU's matmul instructions, and where their rate is known."""
    sheet = datasheet(gpu)
    return gpu.compute_capability < 100 and sheet is not None and model_of(sheet.gpu) == model_of(gpu)


def _of_matmuls(operations: float, share_of_the_rate: float, gpu: Gpu) -> float:
    sheet = datasheet(gpu)
    if not (operations and sheet):
        return 0
    seconds = operations / (1e12 * sheet.tera_operations["bf16"] * share_of_the_rate)
    return seconds * sheet.bandwidth * FITTED.of_bandwidth


def of_xlas_matmuls(step: Step, gpu: Gpu) -> float:
    found = filter(None, map(products.of, step.instruction.within))
    return _of_matmuls(sum(each.operations for each in found), FITTED.of_matmul_rate, gpu)


def check_matmuls(call: Call) -> None:
    """Declines a call with matmuls that no plan suits."""
    if not call.has_matmuls:
        return
    geometry = Geometry.of(call)
    if call.spec.compute_dtype.itemsize > 4:
        raise DeclinedError(Reason.MATMUL, "its kernel would work in f64")
    if any(t.is_activation and 1 not in geometry.strides(t)[1:3] for t in call.tensors.values()):
        raise DeclinedError(Reason.LAYOUT, "it walks an array across its memory")
    if not any(matmul_plans.candidates(call)):
        raise DeclinedError(Reason.TOO_LARGE, "it would hold too many matmuls")


def _is_like_one_that_spilled(call: Call, verdicts: Verdicts) -> bool:
    """Whether it is untried, and not much smaller than a kernel of its kind that spilled even in its lightest plan.

    Each try takes seconds to compile, and a group that only sheds a step or two seldom fits.
    """
    alike = {b: v for b, v in verdicts.items() if (b.call.region.name, b.call.shape) == (call.region.name, call.shape)}
    if any(build.call == call for build in alike):
        return False
    fitting = {build.call for build, verdict in alike.items() if not verdict.spills}
    spilled = (build.call for build in alike if build.call not in fitting and build.is_lightest)
    return any(len(in_order(call.roots)) > _SHRUNK * len(in_order(each.roots)) for each in spilled)


def is_usable(build: Build, verdict: Verdict) -> bool:
    return verdict.fits and (build.is_forced or not verdict.spills)


def is_as_hoped(build: Build, verdict: Verdict) -> bool:
    """Whether a search that did not know the verdict would have chosen the same with it."""
    return is_usable(build, verdict) and (build.is_forced or verdict.arithmetic_share <= _FREE_SHARE)


def best_build(call: Call, verdicts: Verdicts) -> Build:
    """The call with its first plan that is not known to be bad. It declines a call that no plan would make fast."""
    check_matmuls(call)
    if call.spec.needs_kernel:
        if _least_share(call) > _MOST_FORCED_SHARE:
            raise DeclinedError(Reason.TOO_LARGE, "it has too many operations")
    elif _has_too_many_layers(call):
        raise DeclinedError(Reason.TOO_LARGE, "it would hold too many norms")
    elif call.has_matmuls and _is_like_one_that_spilled(call, verdicts):
        raise DeclinedError(Reason.TOO_LARGE, "it would spill registers")
    elif tuning.loses_to_xla(call):
        raise DeclinedError(Reason.MEASURED)
    elif reason := defaults.unsuited_layout(call):
        raise DeclinedError(Reason.SHAPE, reason)
    elif _is_scattered(call):
        raise DeclinedError(Reason.SHAPE, "its rows are too short to read apart")
    first = triton_backend.plan_for(call)
    others = (matmul_plans if call.has_matmuls else plans).with_fewer_registers(call, first)
    for plan in itertools.islice(itertools.chain([first], others), _PLANS_TRIED):
        if is_usable(build := Build(call, plan), verdicts.get(build, Verdict())):
            return build
    raise DeclinedError(Reason.TOO_LARGE, "it would spill registers")


def slowdown(build: Build, verdicts: Verdicts) -> float:
    """How many times as long as its bytes the kernel takes, for its arithmetic."""
    call = build.call
    if call.has_matmuls:  # Its loops' trips are not known from its machine code.
        nbytes, sms = sum(t.nbytes for t in call.tensors.values() if t.layout), call.gpu.sm_count
        of_matmuls = _of_matmuls(build.operations, OUR_MATMUL_RATE, call.gpu) / nbytes
        idle = max(1, sms * _ROWS_FOR_AN_SM * call.width / math.prod(call.shape))
        return max(1.0, of_matmuls, _least_share(call) / _FREE_SHARE) * idle
    share = verdicts[build].arithmetic_share if build in verdicts else _least_share(call)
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
    if merged.build.call.has_matmuls:
        return cost_before * _LEAST_GAIN_WITH_MATMULS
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
