"""Where in an array's memory a kernel is, as a linear function of where it is in its own rows and columns."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from fusednorm.kernels.fuse.reasons import DeclinedError, Reason

Map = list[tuple[int, int]]  # For each dimension, outermost first: its size, and the stride that it gets.
MOST_MATMUL_PIECES = 3  # Each is written out in the kernel's source.


class NeedsPiecesError(DeclinedError):
    """The kernels can't be written as formulas for one row, but might be if the row were cut into more pieces."""

    def __init__(self, detail: str) -> None:
        super().__init__(Reason.LAYOUT, detail)


class NeedsWidthError(NeedsPiecesError):
    """A frame with matmuls must start again with another hidden width."""

    def __init__(self, length: int) -> None:
        super().__init__(f"it has rows of {length} beside those of two other widths")
        self.length = length


class NeedsAxisError(Exception):
    """The work must start again with an axis split in two."""

    def __init__(self, axis: int, inner: int) -> None:
        self.axis, self.inner = axis, inner


class Address(NamedTuple):
    strides: tuple[int, ...]  # For each of the frame's axes.
    start: int = 0
    moves: tuple[Any, ...] = ()  # Offsets that are known only at run time.

    def plus(self, other: "Address") -> "Address":
        strides = tuple(a + b for a, b in zip(self.strides, other.strides, strict=True))
        return Address(strides, self.start + other.start, self.moves + other.moves)

    def shifted(self, offset: int) -> "Address":
        return self._replace(start=self.start + offset)


def _joined(dimensions: Iterable[tuple[int, int]]) -> Map:
    """The dimensions from the innermost on, with neighbours as one wherever their strides agree."""
    joined: Map = []
    for size, stride in reversed([each for each in dimensions if each[0] != 1]):
        if joined and stride == math.prod(joined[-1]):
            joined[-1] = (joined[-1][0] * size, joined[-1][1])
        else:
            joined.append((size, stride))
    return joined


def remapped(address: Address, sizes: tuple[int, ...], dimensions: Iterable[tuple[int, int]]) -> Address:
    """The same element, after the dimensions of its array get those strides. `sizes` are the axes'."""
    if address.moves:
        raise DeclinedError(Reason.LOOP_INDEX, "it rearranges an array before it takes a dynamic slice")
    rest, start = list(address.strides), address.start
    new = Address((0,) * len(sizes))
    for size, stride in _joined(dimensions):
        steps, first = [each % size for each in rest], start % size
        if first + sum(step * (count - 1) for step, count in zip(steps, sizes, strict=True)) >= size:
            for axis, (step, count) in enumerate(zip(steps, sizes, strict=True)):
                if step * count > size and size % step == 0 and count % (size // step) == 0:
                    raise NeedsAxisError(axis, size // step)
            raise NeedsPiecesError("its indices don't line up with the rows")
        new = new.plus(Address(tuple(step * stride for step in steps), first * stride))
        rest, start = [each // size for each in rest], start // size
    return new


def composed(first: Map, second: Map) -> Map:
    first = _joined(first)[::-1]
    while True:
        sizes, strides = (tuple(each[k] for each in first) for k in range(2))
        try:
            return _joined(zip(sizes, remapped(Address(strides), sizes, second).strides, strict=True))[::-1]
        except NeedsAxisError as needed:
            size, stride = first.pop(needed.axis)
            first[needed.axis : needed.axis] = [(size // needed.inner, stride * needed.inner), (needed.inner, stride)]


@dataclasses.dataclass(frozen=True)
class Frame:
    """The elements that a kernel walks, as axes in memory order: rows, one piece's columns, and more rows.

    A frame for matmuls has all of its rows first, and a last axis for the columns of its hidden values. An address runs
    along those or along the norm's columns, and each array may have its channels first or last.
    """

    outer: tuple[int, ...]
    columns: tuple[int, ...]
    inner: tuple[int, ...] = ()
    turns: int = 1  # So many pieces take turns, column by column.

    hidden: tuple[int, ...] = ()  # Of size 1 until a hidden value is met.
    # For matmuls, how the result that is being read lies: how many rows lie together, and the order of the rows' axes.
    run: int = 1
    order: tuple[int, ...] = ()

    @classmethod
    def of(cls, outer: int, width: int, inner: int, turns: int = 1) -> "Frame":
        return cls((outer,) if outer > 1 else (), (width,), (inner,) if inner > 1 else (), turns)

    def for_matmuls(self) -> "Frame":
        return Frame((self.rows,), self.columns, hidden=(1,))

    @property
    def is_for_matmuls(self) -> bool:
        return bool(self.hidden)

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.outer + self.columns + self.inner + self.hidden

    @property
    def column_axes(self) -> slice:
        return slice(len(self.outer), len(self.outer) + len(self.columns))

    @property
    def width(self) -> int:
        return math.prod(self.columns)

    @property
    def rows(self) -> int:
        return math.prod(self.outer + self.inner)

    def split(self, axis: int, inner: int) -> "Frame":
        parts = []
        for sizes in (self.outer, self.columns, self.inner):
            is_here = 0 <= axis < len(sizes)
            parts.append((*sizes[:axis], sizes[axis] // inner, inner, *sizes[axis + 1 :]) if is_here else sizes)
            axis -= len(sizes)
        return dataclasses.replace(self, outer=parts[0], columns=parts[1], inner=parts[2])

    def is_hidden(self, address: Address) -> bool:
        return bool(self.hidden and address.strides[-1])

    def is_wide(self, address: Address) -> bool:
        return any(address.strides[self.column_axes]) or self.is_hidden(address)

    def width_at(self, address: Address) -> int:
        return self.hidden[0] if self.is_hidden(address) else self.width

    def reach(self, address: Address) -> int:
        return address.start + sum(
            stride * (size - 1) for stride, size in zip(address.strides, self.sizes, strict=True)
        )

    def along_a_row(self, length: int) -> list[Address]:
        """The pieces of a row of that length, which lies by itself."""
        if self.is_for_matmuls:
            return self._in_one_of_two_widths(length)
        pieces, left = divmod(length, self.width)
        if left:
            raise NeedsPiecesError(f"it has rows of {length} beside rows of {self.width}")
        turns = 1 if pieces % self.turns else self.turns
        strides = (0,) * len(self.outer) + dense_strides(self.columns, turns) + (0,) * len(self.inner)
        return [Address(strides, piece // turns * turns * self.width + piece % turns) for piece in range(pieces)]

    def _in_one_of_two_widths(self, length: int) -> list[Address]:
        """Pieces of the hidden width, or else of the norm's. A length that divides the hidden width replaces it."""
        (hidden,), rows = self.hidden, (0,) * len(self.outer)
        as_held, as_hidden = (self.width, (*rows, 1, 0)), (hidden, (*rows, 0, 1))
        if length == self.width or hidden == self.width:
            ways = [as_held]
        else:
            ways = [] if hidden == 1 or (hidden > length and hidden % length == 0) else [as_hidden, as_held]
        for width, strides in ways:
            if length % width == 0 and length <= MOST_MATMUL_PIECES * width:
                return [Address(strides, start) for start in range(0, length, width)]
        raise NeedsWidthError(length)

    def of_each_row(self, length: int = 1) -> Address:
        """The first column, in an array that holds all of the rows."""
        order = self.order or range(len(self.outer))
        strides = dense_strides(tuple(self.outer[axis] for axis in order), length * math.prod(self.inner))
        outer = tuple(strides[order.index(axis)] for axis in range(len(self.outer)))
        return Address(outer + (0,) * len(self.columns) + dense_strides(self.inner) + (0,) * len(self.hidden))

    def throughout(self, size: int) -> list[Address]:
        """The pieces of an array that holds all of the rows."""
        length, left = divmod(size, self.rows)
        if left:
            raise DeclinedError(Reason.LAYOUT, "its arrays have other rows")
        run, first = math.prod(self.inner) * self.run, self.of_each_row(length)
        if self.run > 1:
            first = remapped(self.of_each_row(), self.sizes, [(self.rows // run, length * run), (run, 1)])
        return [remapped(piece, self.sizes, [(length, run)]).plus(first) for piece in self.along_a_row(length)]


def dense_strides(sizes: tuple[int, ...], unit: int = 1) -> tuple[int, ...]:
    return tuple(unit * math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
