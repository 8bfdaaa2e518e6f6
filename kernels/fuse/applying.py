"""`apply`: writes the decisions into the program's message, with our kernels in place of XLA's."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fusednorm.kernels.backends.planning import noted
from fusednorm.kernels.fuse import compiling, naming, profiles, records
from fusednorm.kernels.fuse.decisions import FEW_SLABS, Build, Decisions, Entry, Kernel, Output, Partial, Schedule
from fusednorm.kernels.hlo import messages
from fusednorm.kernels.hlo.editing import Editor, Rewrite
from fusednorm.kernels.hlo.program import TUPLE, Node, Program, Type
from fusednorm.kernels.hlo.steps import VIEWS
from fusednorm.kernels.hlo.traffic import BYTES_NOTE, LAUNCH_NOTE, OPERATIONS_NOTE
from fusednorm.kernels.ir.operands import Operand

Calls = Callable[[Build], Sequence[Any]]  # Gives a custom call for each launch, with no operands, name or shape as yet.


def apply(program: Program, decisions: Decisions, calls_of: Calls = compiling.calls_of) -> bytes:
    """The new module, serialized. `program` itself stays as it is."""
    editor = Editor(program)
    for schedule in decisions.schedules:
        _Writer(editor, schedule, calls_of).write()
    module = editor.finish()
    records.write(module, decisions.records)
    return module.SerializeToString()


def _type_of(operand: Operand, output: Output | None) -> Type:
    """The type of one of a launch's results. With no `output`, only the kernel's next launch reads it."""
    if output is None or output.is_refitted:
        return Type(operand.dtype, operand.stored_shape, tuple(range(len(operand.stored_shape))))
    if output.partial is None:
        return output.type
    one = output.partial.summing.type
    slabs, rank = math.prod(operand.stored_shape) // one.size, len(one.shape)
    if output.partial.slabs_last:
        return Type(operand.dtype, (*one.shape, slabs), (*one.order, rank))
    return Type(operand.dtype, (slabs, *one.shape), (0, *(axis + 1 for axis in one.order)))


class _Writer:
    def __init__(self, editor: Editor, schedule: Schedule, calls_of: Calls) -> None:
        self._schedule, self._calls_of, self._rewrite = schedule, calls_of, Rewrite(editor, schedule.computation)
        self._slabs: dict[Node, tuple[Partial, int, Type]] = {}  # For a fusion that is to finish them: their array.

    def write(self) -> None:
        launched = {
            entry: self._merged(entry) if isinstance(entry, Kernel) else [self._kept(entry)]
            for entry in self._schedule.entries
        }
        self._name_for_profiles(launched)
        awaits = self._schedule.awaits
        edges = {own[0].id: [launched[each][-1].id for each in awaits[entry]] for entry, own in launched.items()}
        for entry in {*filter(awaits.get, awaits), *itertools.chain(*awaits.values())}:
            edges |= {later.id: [earlier.id] for earlier, later in itertools.pairwise(launched[entry])}
        self._rewrite.finish(edges)

    def _name_for_profiles(self, launched: Mapping[Entry, list[Any]]) -> None:
        """Names each of our calls for the kernels that it replaces, and the first also for those that are only gone."""
        accounted = {*launched, *(node for kernel in self._schedule.kernels for node in kernel.replaced)}
        gone = [
            node for node in self._schedule.computation.in_order if node.opcode not in VIEWS and node not in accounted
        ]
        for kernel in self._schedule.kernels:
            names, gone = [node.message.name for node in (*kernel.replaced, *gone)], []
            for call in (each for each in launched[kernel] if each.opcode == "custom-call"):
                call.name = profiles.name_for(call.name, names)

    def _kept(self, node: Node) -> Any:
        instruction = self._rewrite.keep(node)
        if node in self._slabs:
            instruction.operand_ids[:] = self._to_finish(instruction, *self._slabs[node])
        return instruction

    def _to_finish(self, fusion: Any, partial: Partial, slabs_id: int, slabs: Type) -> list[int]:
        """Makes it sum the slabs, and gives its operands. A configuration that was tuned for other sizes goes."""
        axis = len(slabs.shape) - 1 if partial.slabs_last else 0
        number, kept = self._rewrite.editor.with_sum_of_slabs(partial.result, partial.summing, slabs, axis)
        fusion.called_ids[:], fusion.fusion_kind = [number], "kInput"
        fusion.ClearField("backend_config")
        fusion.ClearField("payload")
        return [slabs_id, *(partial.fusion.operands[index].message.id for index in kept)]

    def _thinned(self, slabs_id: int, slabs: Type) -> Any:
        """A launch that adds them up to fewer slabs, as XLA's own first stage does."""
        flat, fewer = Type(slabs.dtype, (slabs.size,), (0,)), slabs._replace(shape=(FEW_SLABS, *slabs.shape[1:]))
        fusion = self._rewrite.editor.refitted_sums(flat, fewer, self._schedule.computation)
        return self._rewrite.add(fusion, [self._rewrite.view("bitcast", slabs_id, flat.message())], "refitted_sums")

    def _merged(self, kernel: Kernel) -> list[Any]:
        ids, launched = {name: node.message.id for name, node in kernel.inputs.items()}, []
        for name, (place, given, is_a_matrix) in kernel.prepared.items():
            editor, stem = self._rewrite.editor, "matrix" if is_a_matrix else "start_of_a_slice"
            fusion = (editor.by_itself if is_a_matrix else editor.start_of_a_slice)(place, list(given))
            views = [self._rewrite.view("bitcast", ids[each], node.message.shape) for node, each in given.items()]
            launched.append(self._rewrite.add(fusion, views, stem))
            ids[name] = fusion.id
        calls = self._calls_of(kernel.build)
        for launch, template, moved in zip(kernel.build.launches, calls, kernel.moved_bytes, strict=True):
            outputs = [kernel.outputs.get(operand.name) for operand in launch.outputs]
            types = list(map(_type_of, launch.outputs, outputs))
            call = messages.Instruction()
            call.CopyFrom(template)
            call.shape.CopyFrom(messages.Shape(element_type=TUPLE, tuple_shapes=[each.message() for each in types]))
            names = [operand.name for operand in launch.inputs + launch.extras]
            operands = [ids[name] for name in names]
            for k, output in enumerate(outputs):
                if output and output.overwrites:
                    index = names.index(output.overwrites)
                    operands[index] = self._rewrite.view("bitcast", operands[index], types[k].message())
                    call.aliases.add(output_index=[k], operand=index)
            messages.annotate(call, BYTES_NOTE, str(moved))
            if kernel.build.call.has_matmuls:
                messages.annotate(call, OPERATIONS_NOTE, str(kernel.build.operations))
            messages.annotate(call, LAUNCH_NOTE, noted.note_of(launch))
            call.metadata.CopyFrom(kernel.subject.message.metadata)
            call.metadata.op_name = naming.without_tags(call.metadata.op_name)
            launched.append(self._rewrite.add(call, operands, launch.name))
            for k, (operand, of_type) in enumerate(zip(launch.outputs, types, strict=True)):
                ids[operand.name] = self._rewrite.view("get-tuple-element", call.id, of_type.message(), tuple_index=k)
        for (name, output), of_type in zip(kernel.outputs.items(), types, strict=True):
            new_id, partial = ids[name], output.partial
            if partial and kernel.build.call.has_matmuls and partial.can_be_thinned(of_type.size):
                launched.append(self._thinned(new_id, of_type))
                launched[-1].metadata.CopyFrom(call.metadata)
                new_id, of_type = launched[-1].id, Type.of(launched[-1].shape)
            if partial and partial.fusion is not output.origin:
                self._slabs[partial.fusion] = partial, new_id, of_type
                continue
            if partial:
                fusion = messages.Instruction(opcode="fusion", shape=output.type.message(), metadata=call.metadata)
                operands = self._to_finish(fusion, partial, new_id, of_type)
                launched.append(self._rewrite.add(fusion, operands, "sum_of_slabs"))
                new_id = fusion.id
            elif output.is_refitted:
                fusion = self._rewrite.editor.refitted_sums(of_type, output.type, self._schedule.computation)
                launched.append(self._rewrite.add(fusion, [new_id], "refitted_sums"))
                new_id = fusion.id
            self._rewrite.stand_in(output.origin, output.place, new_id)
        return launched
