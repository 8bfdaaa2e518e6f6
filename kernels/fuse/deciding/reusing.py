"""Has our kernels load a value that is stored anyway, where XLA's would work it out again from several arrays.

XLA does that to the sum of a residual's gradients: each kernel adds up all of the terms so far.
"""

import contextlib
from collections.abc import Hashable

from fusednorm.kernels.fuse.deciding import gains
from fusednorm.kernels.fuse.deciding.merged import Merged, merged_of
from fusednorm.kernels.fuse.deciding.searching import Search
from fusednorm.kernels.fuse.formulas import arithmetic, kinds
from fusednorm.kernels.fuse.reasons import DeclinedError
from fusednorm.kernels.hlo.program import Node
from fusednorm.kernels.hlo.steps import Array, Step, Steps


def _stored_copies(steps: Steps) -> dict[Node, Array]:
    """For a fused instruction, an earlier kernel's array that has its very elements in the same places."""
    numbers, of_array, stored, found = dict[Hashable, int](), dict[Array, int](), dict[int, Array](), {}
    for step in (step for node, step in steps.of_node.items() if node.opcode == "fusion" and not kinds.obstacle(step)):
        own: dict[Node, int] = {}
        for node in kinds.inside(step)[1:]:
            is_in_place = all(each.type[1:3] == node.type[1:3] for each in node.operands)
            if node.opcode == "parameter":
                array = steps.operand(step, node.message.parameter_number)
                is_as_stored = array in of_array and array.type.dtype == node.type.dtype
                own[node] = (
                    of_array[array] if is_as_stored else numbers.setdefault((array, node.type.dtype), len(numbers))
                )
            elif node.opcode == "bitcast" and not node.reinterprets:
                own[node] = own[node.operands[0]]
            elif node.opcode in arithmetic.OPCODES and is_in_place:
                how = (
                    node.opcode,
                    node.type.dtype,
                    node.message.direction,
                    node.message.exponent_bits,
                    node.message.mantissa_bits,
                )
                own[node] = numbers.setdefault((*how, *map(own.get, node.operands)), len(numbers))
                if own[node] in stored:
                    found[node] = stored[own[node]]
            else:
                own[node] = numbers.setdefault(node, len(numbers))
        for array in step.writes:
            of_array[array] = own[step.instruction.called[0].result_at(array.index)]
            stored.setdefault(of_array[array], array)
    return found


def _is_taken_if_cheaper(search: Search, step: Step, old: Merged) -> bool:
    """Reads a step of ours again, with what it may reuse and without the results that nothing reads any more."""
    with contextlib.suppress(DeclinedError):
        new = search.merged([step], old.frame)
        is_cheaper = gains.cost(new, search.verdicts) < gains.cost(old, search.verdicts)
        if is_cheaper and all(search.order.can_read(step, each) for each in new.translation.inputs.values()):
            return search.swap(step, new)
    return False


def reuse(search: Search) -> None:
    copies, reused = _stored_copies(search.legality.steps) if search.chosen else {}, search.legality.reused
    for step in search.order.steps:
        if old := merged_of(step):
            nodes = (node for each in old.replaced for node in kinds.inside(each) if node in copies)
            new = {n: copies[n] for n in nodes if copies[n].writer and search.order.can_read(step, copies[n])}
            reused |= new
            if new and not _is_taken_if_cheaper(search, step, old):
                for node in new:
                    del reused[node]
    for step in search.order.steps:
        if (old := merged_of(step)) and not all(array.readers for array in step.writes):
            _is_taken_if_cheaper(search, step, old)
