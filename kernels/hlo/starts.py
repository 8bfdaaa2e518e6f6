"""Where a dynamic slice starts. A kernel follows a loop's counter by itself, and is told any other start."""

import dataclasses
import hashlib
from collections.abc import Mapping

from fusednorm.kernels.hlo.program import Node
from fusednorm.kernels.hlo.steps import Array

# A parameter, its sign, an offset, and what is added if their sum is negative.
Counted = tuple[Node | None, int, int, int]


@dataclasses.dataclass(frozen=True)
class Told:
    """A start, or a matrix, that XLA is to work out for our kernel. Those that are worked out alike are equal."""

    digest: bytes
    place: Node = dataclasses.field(compare=False)
    arrays: Mapping[Node, Array] = dataclasses.field(compare=False)  # For each parameter that it needs.

    @classmethod
    def of(cls, place: Node, arrays: Mapping[Node, Array]) -> "Told":
        digests: dict[Node, bytes] = {}
        for node in place.cone():
            own = repr((id(arrays[node]), node.type)).encode() if node in arrays else node.description
            digests[node] = hashlib.sha256(b"".join([own, *map(digests.__getitem__, node.operands)])).digest()
        return cls(digests[place], place, arrays)


def _counted(place: Node, known: Mapping[Node, Counted | None]) -> Counted | None:
    """What that instruction is as a slice's start, given what its operands are."""
    given = [known[operand] for operand in place.operands]
    if place.number is not None:
        return (None, 0, int(place.number), 0) if place.type.dtype.kind in "iu" else None
    if place.opcode == "parameter" and place.type.dtype.name in ("int32", "int64"):
        return place, 1, 0, 0
    if place.opcode in ("bitcast", "copy") and not place.reinterprets:
        return given[0]
    if place.opcode in ("add", "subtract") and given[0] and given[1]:
        (a, first, start, wraps), (b, second, offset, also_wraps) = given[0], given[1]
        sign = 1 if place.opcode == "add" else -1
        if not ((a and b) or wraps or also_wraps):
            return a or b, first + sign * second, start + sign * offset, 0
    if place.opcode == "select" and place.operands[0].message.direction == "LT" and given[1] and given[2]:
        (tested, zero), negative, other = place.operands[0].operands, given[1], given[2]
        is_one_counter = other[0] and negative[:2] == other[:2] and not (negative[3] or other[3])
        if is_one_counter and zero.number == 0 and known[tested] == other:
            return *other[:3], negative[2] - other[2]
    return None


def counted(place: Node) -> Counted | None:
    """The start as a constant, or as a counter with an offset. None if it is anything else."""
    known: dict[Node, Counted | None] = {}
    for node in place.cone():
        known[node] = _counted(node, known)
    return known[place]
