"""Cuts a few launches out of a scheduled program, as a program of their own. They keep their layouts and settings."""

from collections.abc import Sequence
from typing import Any

from fusednorm.kernels.hlo import messages
from fusednorm.kernels.hlo.editing import Editor
from fusednorm.kernels.hlo.program import TUPLE, Node, Program, Type, local
from fusednorm.kernels.hlo.steps import Array, Step, Steps

_BODY = ("computations", "entry_id", "schedule", "payloads")


def flat(array: Array) -> Type:
    return Type(array.type.dtype, (array.type.size,), (0,))


def is_constant(array: Array) -> bool:
    return array.holder is not None and array.holder.opcode == "constant"


class Excerpt:
    """Its arguments and results are flat arrays. Those that it updates in place come first among both, in one order."""

    def __init__(self, steps: Steps, taken: Sequence[Step], inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """`inputs` are arrays to have at hand, besides those that the steps read."""
        self._computation, self._editor = steps.computation, Editor(steps.computation.program)
        written = [array for step in taken for array in step.writes]
        read = [*inputs, *(array for step in taken for array in step.reads)]
        given = [array for array in dict.fromkeys(read) if array not in written]
        last_in = {each.home: each for each in written}
        self.updated = {array: last_in[array.home] for array in given if array.home in last_in}
        self.inputs = [array for array in dict.fromkeys([*self.updated, *given]) if not is_constant(array)]
        self.outputs = list(dict.fromkeys([*self.updated.values(), *outputs]))

        self._body: list[Any] = []
        self._holders = {array: self._kept(array.holder) for array in given if array.holder and is_constant(array)}
        for number, array in enumerate(self.inputs):
            parameter = self._new("parameter", flat(array).message(), parameter_number=number)
            self._holders[array] = self._new("bitcast", array.type.message(), parameter)
        for step in taken:
            self._launch(step, [steps.arrays[operand][()] for operand in step.instruction.operands])
        results = [self._new("bitcast", flat(array).message(), self._holders[array]) for array in self.outputs]
        if len(results) > 1:
            self._new("tuple", messages.Shape(element_type=TUPLE, tuple_shapes=[r.shape for r in results]), *results)
        self._editor.rewrite(self._computation, self._body, self._body[-1].id)
        self.program = Program(self._editor.finish(self._computation).SerializeToString())

    def _new(self, opcode: str, shape: Any, *operands: Any, **fields: Any) -> Any:
        instruction = messages.Instruction(opcode=opcode, shape=shape, **fields)
        self._body.append(self._editor.adopt(instruction, self._computation.message.id, (o.id for o in operands)))
        return instruction

    def _kept(self, node: Node, *operands: Any) -> Any:
        self._body.append(instruction := messages.copy_of(node.message))
        instruction.operand_ids[:], instruction.control_ids[:] = [each.id for each in operands], []
        return instruction

    def _launch(self, step: Step, arrays: Sequence[Array]) -> None:
        pairs = zip(step.instruction.operands, arrays, strict=True)
        operands = [self._new("bitcast", node.message.shape, self._holders[array]) for node, array in pairs]
        launch = self._kept(step.instruction, *operands)
        for array in step.writes:
            self._holders[array] = launch
            if array.index:
                (place,) = array.index
                self._holders[array] = self._new("get-tuple-element", array.type.message(), launch, tuple_index=place)

    def node_for(self, node: Node) -> Node:
        """Its own copy of one of the launches, or of an instruction that is fused in one."""
        return self.program.computations[node.owner.message.id].nodes[node.id]

    def holder_of(self, array: Array) -> Node:
        return self.program.entry.nodes[local(self._holders[array].id)]


def in_place_of(stub: Program, program: Program) -> bytes:
    """The stub's module with the program's instructions. Their arguments and results must be alike."""
    module = messages.copy_of(stub.message)
    for field in _BODY:
        module.ClearField(field)
    module.MergeFrom(messages.Module(**{name: getattr(program.message, name) for name in _BODY}))
    for instruction in (each for computation in module.computations for each in computation.instructions):
        instruction.metadata.ClearField("stack_frame_id")  # XLA keeps the stub's frames.
    return module.SerializeToString()
