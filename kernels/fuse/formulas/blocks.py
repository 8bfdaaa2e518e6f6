"""Values with one number for each block of a row, as a quantizer's scales have.

A block's maximum is as many times narrower than its tile, and so is all that follows from it. It is spread out again
only where it meets the elements.
"""

import math
from collections.abc import Sequence

from fusednorm.kernels.fuse.formulas.addresses import Address, Frame
from fusednorm.kernels.ir.table import ELEMENTWISE
from fusednorm.kernels.ir.values import Pieces, Value, in_order

_LEAST = 16  # A smaller ratio of sizes is better read as pieces of a row.


def fits(frame: Frame, size: int) -> bool:
    """Whether kernels can take that frame's rows in blocks of that size."""
    return (
        size >= _LEAST
        and size.bit_count() == 1
        and frame.width % size == 0
        and not (frame.inner or frame.is_for_matmuls)
    )


def shared_by(frame: Frame, address: Address) -> int:
    """How many adjacent columns have the same element at that address."""
    moving = [axis for axis, stride in enumerate(address.strides[frame.column_axes]) if stride]
    return math.prod(frame.columns[max(moving, default=-1) + 1 :])


def narrowed(roots: Pieces, sizes: Sequence[int]) -> Pieces:
    """The reader's values all have a number for each column. These have one for each block of their root's size."""
    new: dict[Value, Value] = {}
    own_sizes: dict[Value, int] = {}

    def at_size(value: Value, size: int) -> Value:
        if not value.is_wide or own_sizes[value] == size:
            return new[value]
        wide = new[value] if own_sizes[value] == 1 else Value("spread", new[value], attribute=own_sizes[value])
        return wide if size == 1 else Value("block_max", wide, attribute=size)  # Of equal numbers.

    for value in in_order(roots):
        given = {own_sizes[each] for each in value.arguments if each.is_wide}
        size = given.pop() if len(given) == 1 and value.op in ELEMENTWISE else 1
        new[value] = Value(value.op, *(at_size(each, size) for each in value.arguments), attribute=value.attribute)
        own_sizes[value] = value.attribute if value.op == "block_max" else size
    return tuple(map(at_size, roots, sizes))
