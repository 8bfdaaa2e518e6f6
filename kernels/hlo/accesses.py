"""The bytes that one launch reads and writes: a slice by the part that it takes, an update by the part it changes."""

import collections
from collections.abc import Hashable
from fractions import Fraction

from fusednorm.kernels.hlo.program import Computation, Node

# The windows that are read of an array, each with its share of it. Equal keys are the same elements, and count once.
Windows = dict[tuple[Hashable, ...], Fraction]
_WHOLE: Windows = {(): Fraction(1)}
_SLICES = ("slice", "dynamic-slice", "gather")
# Any other operation with as many results as operands needs one element for one.
_MIXING = ("dot", "convolution", "custom-call", "fusion", "reduce-window", "select-and-scatter", "sort", "scatter")


def _share(windows: Windows) -> Fraction:
    return min(sum(windows.values(), Fraction(0)), Fraction(1))


def _source(node: Node) -> Node:
    while node.opcode == "bitcast":
        node = node.operands[0]
    return node


def _updated_share(result: Node, is_fused: bool) -> Fraction | None:
    """The part of an operand that the result replaces in place, or None if it is a new array."""
    update = {"dynamic-update-slice": 1, "scatter": 2}.get(result.opcode)
    if update is None or len(result.byte_sizes) != 1 or not result.elements:
        return None
    if is_fused and result.opcode != "scatter" and _source(result.operands[0]).opcode != "parameter":
        return None
    return min(Fraction(result.operands[update].elements, result.elements), Fraction(1))


def _needs(user: Node, wanted: Windows, updated: Fraction | None) -> list[Windows]:
    """What it reads of each operand, to give those windows of its result."""
    operands = user.operands
    if user.opcode == "fusion":
        return _windows_read(user.called[0])
    if user.opcode in _SLICES and operands[0].elements:
        place = tuple((each.start, each.limit, each.stride) for each in user.message.slices) or user
        taken = Fraction(user.elements, operands[0].elements)
        return [{(*key, place): share * taken for key, share in wanted.items()}] + [_WHOLE] * len(operands[1:])
    needs = [wanted if user.opcode not in _MIXING and each.elements == user.elements else _WHOLE for each in operands]
    if updated is not None:
        overwrites = all(combiner.root.opcode == "parameter" for combiner in user.called)
        needs[0] = {} if overwrites else {(user,): updated}
    return needs


def _windows_read(fused: Computation) -> list[Windows]:
    """What a fusion reads of each parameter. It computes only what its results need, so this works back from those."""
    wanted: dict[Node, Windows] = collections.defaultdict(dict, {fused.root: _WHOLE})
    updated = {result: _updated_share(result, is_fused=True) for result in map(_source, fused.results)}
    for user in reversed(fused.nodes.values()):
        windows = _WHOLE if _share(wanted[user]) == 1 else wanted[user]
        for operand, more in zip(user.operands, _needs(user, windows, updated.get(user)), strict=True):
            wanted[operand] = wanted[operand] | more
    return [wanted[parameter] for parameter in fused.parameters]


def bytes_moved(launch: Node, end: Node) -> list[Fraction]:
    """The bytes of each array that it touches. `end` has its true results, if it only starts them."""
    operation, operands = launch.operation, launch.operands
    if operation is not launch:
        operands = [launch.operands[each.message.parameter_number] for each in operation.operands]
    if operation.opcode == "fusion":
        results = [(each, _updated_share(each, is_fused=True)) for each in map(_source, operation.called[0].results)]
    else:
        results = [(end, _updated_share(operation, is_fused=False))]
    read: dict[Node, Windows] = collections.defaultdict(dict)
    for operand, windows in zip(operands, _needs(operation, _WHOLE, results[0][1]), strict=True):
        read[operand] |= windows
    parts = [(operand, _share(windows)) for operand, windows in read.items()]
    parts += [(result, Fraction(1) if share is None else share) for result, share in results]
    return [size * share for node, share in parts for size in node.byte_sizes]
