"""Writes a computation with its merged kernels in place of XLA's."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from fusednorm.kernels.backends.planning import noted
from fusednorm.kernels.fuse import compiling, notes, profiles
from fusednorm.kernels.fuse.formulas.results import Finish
from fusednorm.kernels.fuse.grouping import Merger
from fusednorm.kernels.fuse.merged import Merged, bytes_read
from fusednorm.kernels.hlo import messages
from fusednorm.kernels.hlo.editing import Editor, Rewrite
from fusednorm.kernels.hlo.liveness import Lives
from fusednorm.kernels.hlo.program import TUPLE, Type
from fusednorm.kernels.hlo.steps import Array, Step
from fusednorm.kernels.hlo.traffic import BYTES_NOTE, SHARE_NOTE
from fusednorm.kernels.ir.operands import Operand


class Writer:
    def __init__(self, editor: Editor, merger: Merger, lives: Lives) -> None:
        self._merger, self._rewrite = merger, Rewrite(editor, merger.steps.computation)
        self._lives, self._taken = lives, lives.taken
        self._partial: dict[Step, tuple[Finish, int, Type, int]] = {}  # For a second stage: its partial sums.

    def write(self) -> None:
        launched: dict[Step, list[Any]] = {}
        for step in self._merger.order.steps[:-1]:
            launched[step] = self._merged(step.replacement) if step.replacement else [self._kept(step)]
        self._name_for_profiles(launched)
        edges = {own[0].id: [launched[each][-1].id for each in self._awaited(step)] for step, own in launched.items()}
        for step, own in launched.items():
            for earlier, later in itertools.pairwise(own) if step.follows or step.precedes else ():
                edges[later.id] = [earlier.id]
        self._rewrite.finish(edges)

    def _name_for_profiles(self, launched: Mapping[Step, list[Any]]) -> None:
        """Names each of our calls for the kernels that it replaces, and the first also for those that are only gone."""
        ours = {step: step.replacement.replaced for step in launched if step.replacement}
        accounted = {*launched, *itertools.chain(*ours.values())}
        gone = [step for step in self._merger.steps.of_node.values() if step not in accounted]
        for step, replaced in ours.items():
            names, gone = [old.node.message.name for old in (*replaced, *gone) if old.node], []
            for call in (each for each in launched[step] if each.opcode == "custom-call"):
                call.name = profiles.name_for(call.name, names)

    def _awaited(self, step: Step) -> list[Step]:
        """XLA may yet run a fusion again to save memory, but never after a control edge that leaves it."""
        taken = [self._taken[result] for result in step.writes if step.replacement and result in self._taken]
        readers = (reader for operand in taken for array in self._lives.memory(operand) for reader in array.readers)
        readers = (each for each in readers if self._merger.order.position[each] < self._merger.order.position[step])
        return list(
            dict.fromkeys([*step.follows, *(each for each in readers if each.node and each.node.opcode == "fusion")])
        )

    def _kept(self, step: Step) -> Any:
        assert step.node is not None
        instruction = self._rewrite.keep(step.node)
        if step in self._partial:
            instruction.operand_ids[:] = self._to_finish(instruction, *self._partial[step])
        return instruction

    def _to_finish(self, fusion: Any, finish: Finish, partial_id: int, partial: Type, axis: int) -> list[int]:
        """Makes it sum the slabs, and gives its operands. A configuration that was tuned for other sizes goes."""
        assert finish.step.node is not None
        number, kept = self._rewrite.editor.with_sum_of_slabs(finish.result, finish.summing, partial, axis)
        fusion.called_ids[:], fusion.fusion_kind = [number], "kInput"
        fusion.ClearField("backend_config")
        fusion.ClearField("payload")
        return [partial_id, *(finish.step.node.operands[index].message.id for index in kept)]

    def _type(self, operand: Operand, merged: Merged) -> Type:
        result = merged.translation.outputs.get(operand.name)
        if result is None:
            return Type(operand.dtype, operand.stored_shape, tuple(range(len(operand.stored_shape))))
        if result.finish is None:
            return result.array.type
        one = result.finish.summing.type
        slabs, rank = math.prod(operand.stored_shape) // one.size, len(one.shape)
        if result.slabs_last:
            return Type(operand.dtype, (*one.shape, slabs), (*one.order, rank))
        return Type(operand.dtype, (slabs, *one.shape), (0, *(axis + 1 for axis in one.order)))

    def _merged(self, merged: Merged) -> list[Any]:
        arrays, launched = merged.translation.inputs, []
        ids = {name: array.holder.message.id for name, array in arrays.items() if array.holder}
        for launch, compiled in zip(merged.build.launches, compiling.compiled(merged.build), strict=True):
            call, types = messages.Instruction(), [self._type(operand, merged) for operand in launch.outputs]
            call.CopyFrom(compiled.instruction)
            call.shape.CopyFrom(messages.Shape(element_type=TUPLE, tuple_shapes=[each.message() for each in types]))
            names = [operand.name for operand in launch.inputs + launch.extras]
            operands = [ids[name] for name in names]
            for k, output in enumerate(launch.outputs):
                if name := self._overwritten(output.name, merged, arrays):
                    index = names.index(name)
                    operands[index] = self._rewrite.view("bitcast", operands[index], types[k].message())
                    call.aliases.add(output_index=[k], operand=index)
            moved = bytes_read(launch.inputs, arrays) + sum(operand.nbytes for operand in launch.outputs)
            messages.annotate(call, BYTES_NOTE, str(moved))
            messages.annotate(call, SHARE_NOTE, f"{compiled.arithmetic_share:.3f}")
            messages.annotate(call, noted.KEY, noted.note_of(launch))
            notes.describe(call, merged)
            launched.append(self._rewrite.add(call, operands, launch.name))
            for k, (output, of_type) in enumerate(zip(launch.outputs, types, strict=True)):
                ids[output.name] = self._rewrite.view("get-tuple-element", call.id, of_type.message(), tuple_index=k)
        for (name, result), of_type in zip(merged.translation.outputs.items(), types, strict=True):
            origin, finish, new_id = result.array.origin, result.finish, ids[name]
            assert origin is not None and origin.node is not None
            axis = len(of_type.shape) - 1 if result.slabs_last else 0
            if finish and finish.step is not origin:
                self._partial[finish.step] = finish, new_id, of_type, axis
                continue
            if finish:
                fusion = messages.Instruction(
                    opcode="fusion", shape=result.array.type.message(), metadata=call.metadata
                )
                launched.append(
                    self._rewrite.add(fusion, self._to_finish(fusion, finish, new_id, of_type, axis), "sum_of_slabs")
                )
                new_id = fusion.id
            self._rewrite.stand_in(origin.node, result.array.index, new_id)
        return launched

    def _overwritten(self, output: str, merged: Merged, arrays: Mapping[str, Array]) -> str | None:
        """The operand whose memory that result takes."""
        if (result := merged.translation.outputs.get(output)) is None:
            return None
        if result.updates:
            return f"{output}_before"
        return next((name for name, array in arrays.items() if array is self._taken.get(result.array)), None)
