"""The kernel that stands for a group: its launches, what they cost, and the memory that they may write over."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from fusednorm.kernels import backends
from fusednorm.kernels.backends import choice, defaults
from fusednorm.kernels.backends import triton as triton_backend
from fusednorm.kernels.backends.machine_code import arithmetic
from fusednorm.kernels.backends.planning import exchanges
from fusednorm.kernels.backends.planning.geometry import Geometry
from fusednorm.kernels.backends.triton import launches, plans
from fusednorm.kernels.backends.triton.codegen import cheaper
from fusednorm.kernels.backends.triton.launches import Launch
from fusednorm.kernels.backends.triton.plans import Plan
from fusednorm.kernels.fuse.formulas.addresses import Frame, UnreadableError
from fusednorm.kernels.fuse.formulas.calls import Translation
from fusednorm.kernels.hlo import editing
from fusednorm.kernels.hlo.steps import Array, Step
from fusednorm.kernels.ir.operands import Operand
from fusednorm.kernels.ir.spec import Call
from fusednorm.kernels.ir.table import COMPARISONS, ELEMENTWISE, OF_A_ROW
from fusednorm.kernels.ir.values import Value, in_order, loaded_names

_FREE_SHARE = 0.8  # Of a kernel's time, that its arithmetic may take before it slows the kernel down.
_PLANS_TRIED = 3
_LEAST_RUN = 64  # Bytes, as HBM transfers them.
# For an element. A product and a sum may become one.
_FEWEST_INSTRUCTIONS = dict.fromkeys(("add", "sub", "mul", "div"), 0.5)
_FEWEST_INSTRUCTIONS |= dict.fromkeys(("select", "max2", "min2", "round_unstored", *COMPARISONS), 1)
_FEWEST_INSTRUCTIONS |= {name: 4 for name, record in ELEMENTWISE.items() if record.is_costly}


class Build(NamedTuple):
    """All that a kernel's code depends on. Identical layers have equal ones."""

    call: Call
    plan: Plan

    @property
    def launches(self) -> list[Launch]:
        return _launches(self)


class Verdict(NamedTuple):
    """From compiled code, or the best that can be hoped for until then."""

    spills: bool = False
    arithmetic_share: float = 0

    @property
    def slowdown(self) -> float:
        return max(1.0, self.arithmetic_share / _FREE_SHARE)


@functools.lru_cache(maxsize=1024)
def _launches(build: Build) -> list[Launch]:
    return launches.describe(*build)


def bytes_read(operands: Iterable[Operand], arrays: Mapping[str, Array]) -> int:
    """Other views of one array hit the cache."""
    read: dict[Array | str, int] = {}
    for operand in operands:
        array = arrays.get(operand.name)
        total = read.get(array or operand.name, 0) + operand.nbytes
        read[array or operand.name] = min(total, array.type.nbytes) if array else total
    return sum(read.values())


def bytes_as_they_are(translation: Translation) -> int:
    """Of the one kernel that was translated. Partial sums are read once more."""
    call, results = translation.call, translation.outputs
    written = (
        t.nbytes if results[t.name].updates else results[t.name].array.type.nbytes * (1 + bool(results[t.name].slab))
        for t in call.results
    )
    return bytes_read((t for t in call.operands if t.layout), translation.inputs) + sum(written)


@functools.lru_cache(maxsize=1024)
def _at_best(call: Call) -> Verdict:
    """By its formulas alone. A kernel that is far too long to gain would also take minutes to compile."""
    formula, geometry = cheaper.formula_of(call), Geometry.of(call)
    values = in_order([*formula.summed, *formula.results])
    narrow = set[Value]()  # With one number for each block of a quantizer, or the same for all rows.
    for value in values:
        is_shared = value.op == "load" and not call.tensors[value.attribute.name].is_activation
        if is_shared or value.op == "block_max" or not value.is_wide or narrow.issuperset(value.arguments or [value]):
            narrow.add(value)
    instructions = sum(_FEWEST_INSTRUCTIONS.get(value.op, 0) for value in values if value not in narrow)
    nbytes = sum(t.nbytes for t in call.tensors.values() if t.layout)
    return Verdict(False, arithmetic.least_share(instructions * math.prod(geometry.shape), nbytes, call.gpu))


def _is_scattered(call: Call) -> bool:
    geometry = Geometry.of(call)
    rows = ((t, t.pieces * call.width, geometry.strides(t).row) for t in call.tensors.values() if t.is_activation)
    is_short = (length < stride and length * t.dtype.itemsize < _LEAST_RUN for t, length, stride in rows)
    return geometry.rows_are_contiguous and any(is_short)


def _build(call: Call, verdicts: Mapping[Build, Verdict]) -> Build:
    objection = next(choice.in_turn(call))[1]
    if objection and objection.is_fault:
        backends.settle_for_reference(call.spec, call.region.name, objection.reason, warning=objection.reason)
    if reason := backends.common_refusal(call) or defaults.unsuited_layout(call) or (objection and objection.reason):
        raise UnreadableError(reason)
    if _is_scattered(call):
        raise UnreadableError("its rows are too short to read apart")
    first = triton_backend.plan_for(call)
    for plan in itertools.islice(itertools.chain([first], plans.with_fewer_registers(call, first)), _PLANS_TRIED):
        if not verdicts.get(Build(call, plan), Verdict()).spills:
            return Build(call, plan)
    raise UnreadableError("its kernel would spill registers")


@dataclasses.dataclass(frozen=True)
class Merged:
    replaced: tuple[Step, ...]  # As XLA had them.
    frame: Frame
    translation: Translation
    build: Build
    verdict: Verdict

    @classmethod
    def of(
        cls, replaced: Sequence[Step], frame: Frame, translation: Translation, verdicts: Mapping[Build, Verdict]
    ) -> "Merged":
        build = _build(translation.call, verdicts)
        merged = cls(tuple(replaced), frame, translation, build, verdicts.get(build) or _at_best(build.call))
        if any(launch.plan.block < plans.fewest_columns(build.call) for launch in build.launches):
            raise UnreadableError("its blocks are wider than a tile's")
        for operand in build.launches[-1].outputs:
            result = translation.outputs[operand.name]
            if result.slabs and operand.stored_shape != (result.array.type.size,):
                raise UnreadableError("its partial sums would not fit in our layer's")
            if result.finish:
                size = result.finish.summing.type.size
                if math.prod(operand.stored_shape) // size > editing.most_slabs(result.slabs_last or size == 1):
                    raise UnreadableError("it would leave more partial sums than one kernel of XLA's can finish")
            for name, array in translation.inputs.items():
                is_safe = name == f"{operand.name}_before" or (result.array, array) in merged.overwritable
                if array.memory is result.array.memory and not is_safe:
                    raise UnreadableError("it would write over an array that it still reads")
        return merged

    @functools.cached_property
    def bytes(self) -> int:
        call, results, total = self.build.call, self.translation.outputs, 0
        for launch in self.build.launches:
            total += bytes_read(launch.inputs, self.translation.inputs)
            total += sum(t.nbytes * (1 + (t.name in results and results[t.name].slab > 0)) for t in launch.outputs)
        if call.kind == "forward" and self.build.plan.segment < call.width:  # It reads a row again for each exchange.
            for each in exchanges.of_call(call).exchanges:
                total += sum(call.tensors[name].nbytes for name in loaded_names(each.terms))
        return total

    @property
    def cost(self) -> float:
        """Its time, as the bytes that a copy would move in as long."""
        return self.bytes * self.verdict.slowdown

    @property
    def holds_its_rows(self) -> bool:
        return self.build.plan.segment >= self.build.call.width or not exchanges.of_call(self.build.call).exchanges

    @property
    def partial_sums(self) -> list[Array]:
        return [result.array for result in self.translation.outputs.values() if result.finish]

    @functools.cached_property
    def overwritable(self) -> list[tuple[Array, Array]]:
        return list(self._overwritable())

    def _overwritable(self) -> Iterator[tuple[Array, Array]]:
        """Each result, with an operand whose elements it needs before it can write in their places."""
        (call, inputs, outputs), launch = self.translation, self.build.launches[-1]
        if launch.plan.tile_rows * launch.plan.block < launch.plan.threads:
            return  # Some threads would hold copies.
        arrays = list(inputs.values())
        for result in (t for t in call.results if t.is_activation and not outputs[t.name].updates):
            pieces = call.formulas[result.name]
            sums = [] if self.holds_its_rows else [value for value in in_order(pieces) if value.op in OF_A_ROW]
            needs = [set(in_order([piece], sums)) for piece in pieces]
            for operand in (t for t in launch.inputs if t._replace(name=result.name) == result):
                is_needed = all(load in needed for load, needed in zip(operand.loads, needs, strict=True))
                if is_needed and arrays.count(inputs[operand.name]) == 1:
                    yield outputs[result.name].array, inputs[operand.name]

    def as_step(self) -> Step:
        results = self.translation.outputs.values()
        return Step(
            None, list(dict.fromkeys(self.translation.inputs.values())), [r.array for r in results], replacement=self
        )
