"""The kernel that stands for a group: its launches, their bytes, and the memory that they may write over."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from fusednorm.kernels.backends.planning import exchanges
from fusednorm.kernels.backends.triton.matmuls.launches import may_overwrite
from fusednorm.kernels.fuse.decisions import Build
from fusednorm.kernels.fuse.formulas.addresses import Frame
from fusednorm.kernels.fuse.formulas.calls import Translation
from fusednorm.kernels.hlo.steps import Array, Step
from fusednorm.kernels.ir.operands import Operand
from fusednorm.kernels.ir.table import OF_A_ROW
from fusednorm.kernels.ir.values import in_order, loaded_names


def bytes_read(operands: Iterable[Operand], arrays: Mapping[str, Array]) -> int:
    """The bytes of those operands. No array counts more than once, as its other views hit the cache."""
    read: dict[Array | str, int] = {}
    for operand in operands:
        array = arrays.get(operand.name)
        total = read.get(array or operand.name, 0) + operand.nbytes
        read[array or operand.name] = min(total, array.type.nbytes) if array else total
    return sum(read.values())


@dataclasses.dataclass(frozen=True)
class Merged:
    replaced: tuple[Step, ...]  # As XLA had them.
    frame: Frame
    translation: Translation
    build: Build

    @functools.cached_property
    def bytes(self) -> int:
        call, results, total = self.build.call, self.translation.outputs, 0
        for launch in self.build.launches:
            total += bytes_read(launch.inputs, self.translation.inputs)
            total += sum(t.nbytes for t in launch.outputs)
            total += sum(t.nbytes for t in launch.outputs if t.name in results and results[t.name].slab)  # Read again.
        if call.kind == "forward" and self.build.plan.segment < call.width:  # It reads a row again for each exchange.
            for each in exchanges.of_call(call).exchanges:
                total += sum(call.tensors[name].nbytes for name in loaded_names(each.terms))
        return total + sum(2 * results[name].array.type.nbytes for name in self.refitted)

    @property
    def refitted(self) -> list[str]:
        """The results that are a layer's partial sums, and have another number of slabs than its reader expects."""
        results, written = self.translation.outputs, self.build.launches[-1].outputs
        return [
            t.name for t in written if results[t.name].slabs and t.stored_shape != (results[t.name].array.type.size,)
        ]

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
        (call, inputs, outputs, _), launch = self.translation, self.build.launches[-1]
        if launch.plan.tile_rows * launch.plan.block < launch.plan.threads:
            return  # Some threads would hold copies.
        arrays = list(inputs.values())
        if call.has_matmuls:
            for result, operand in itertools.product(call.results, launch.inputs):
                is_alone = operand.name in inputs and arrays.count(inputs[operand.name]) == 1
                if is_alone and not outputs[result.name].updates and may_overwrite(call, result, operand):
                    yield outputs[result.name].array, inputs[operand.name]
            return
        for result in (t for t in call.results if t.is_activation and not outputs[t.name].updates):
            pieces = call.formulas[result.name]
            sums = [] if self.holds_its_rows else [value for value in in_order(pieces) if value.op in OF_A_ROW]
            needs = [set(in_order([piece], sums)) for piece in pieces]
            for operand in (t for t in launch.inputs if t._replace(name=result.name) == result):
                is_needed = all(load in needed for load, needed in zip(operand.loads, needs, strict=True))
                if is_needed and arrays.count(inputs[operand.name]) == 1:
                    yield outputs[result.name].array, inputs[operand.name]

    @property
    def programs(self) -> int:
        return self.build.launches[-1].programs

    def with_margin(self, sms: int) -> "Merged":
        """The same kernel, with a grid that leaves so many SMs to others if it is persistent."""
        call = self.build.call
        call = dataclasses.replace(call, spec=dataclasses.replace(call.spec, sm_margin=sms))
        return dataclasses.replace(
            self, translation=self.translation._replace(call=call), build=self.build._replace(call=call)
        )

    def as_step(self) -> Step:
        results = self.translation.outputs.values()
        return Step(
            None, list(dict.fromkeys(self.translation.inputs.values())), [r.array for r in results], replacement=self
        )


def merged_of(step: Step) -> Merged | None:
    return step.replacement if isinstance(step.replacement, Merged) else None


def replaced_by(members: Sequence[Step]) -> list[Step]:
    """XLA's steps that they are, or stand for."""
    pairs = zip(members, map(merged_of, members), strict=True)
    return [old for member, merged in pairs for old in (merged.replaced if merged else [member])]
