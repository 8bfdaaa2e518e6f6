"""Turns a kernel that joins arrays into one kernel for each part, which writes that part in place.

A kernel of ours can then take a part over, as the backward of Q's norm takes Q's share of one projection's gradient.
"""

from collections.abc import Collection

from fusednorm.kernels.hlo import messages
from fusednorm.kernels.hlo.editing import Editor, Rewrite
from fusednorm.kernels.hlo.program import Node, Program
from fusednorm.kernels.hlo.steps import Array, Step, Steps

_MOST_PARTS = 4  # Each takes a launch.
_PART = "part_of_a_join"


def _joining(fusion: Node) -> Node:
    return fusion.called[0].root.behind("bitcast")


def can_be_split(step: Step) -> bool:
    if not step.node or step.node.opcode != "fusion" or step.follows or step.precedes or step.node.type.space:
        return False
    joining = _joining(step.node)
    is_plain = not step.node.called[0].with_opcode("reduce") and len(step.writes[0].memory) == 1
    return is_plain and joining.opcode == "concatenate" and len(joining.operands) <= _MOST_PARTS


def continues(step: Step, array: Array) -> bool:
    """Whether the step writes a further part of the join that is in that array. It reads none of the other parts."""
    parts = (each and each.node and each.node.message.name.startswith(_PART) for each in (step, array.origin))
    return all(parts) and step.reads[0] is array


def _write_in_parts(rewrite: Rewrite, fusion: Node) -> None:
    joining, start = _joining(fusion), 0
    (axis,), empty = joining.message.dimensions, {"target": "AllocateBuffer", "shape": joining.message.shape}
    whole = rewrite.add(messages.Instruction(opcode="custom-call", **empty), [])
    for part in joining.operands:
        corner = [start if each == axis else 0 for each in range(len(joining.type.shape))]
        update, numbers = rewrite.editor.update_with(part, joining.type, corner)
        update.metadata.CopyFrom(fusion.message.metadata)
        whole = rewrite.add(update, [whole.id, *(fusion.operands[k].message.id for k in numbers)], _PART)
        start += part.type.shape[axis]
    rewrite.stand_in(fusion, (), rewrite.view("bitcast", whole.id, fusion.message.shape))


def split(program: Program, fusions: Collection[Node]) -> Program:
    """A program with the same values and order, in which those fusions are split."""
    editor = Editor(program)
    for computation, caller in program.launching().items():
        if any(fusion.owner is computation for fusion in fusions):
            rewrite, steps = Rewrite(editor, computation), Steps(computation, caller).of_node
            for node in steps:
                if node in fusions:
                    _write_in_parts(rewrite, node)
                else:
                    rewrite.keep(node)
            edges = {node: [each.instruction.message.id for each in step.follows] for node, step in steps.items()}
            rewrite.finish({node.message.id: earlier for node, earlier in edges.items()})
    return Program(editor.finish().SerializeToString())
