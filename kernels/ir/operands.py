"""The one description of an array that a call reads or writes.

Every array has the call's rank, with size 1 where it broadcasts. A derivative has its array's name after a `d`.
"""

import math
from collections.abc import Iterable
from typing import Generic, Literal, NamedTuple, TypeVar

import jax
import numpy as np

from fusednorm.kernels.ir.values import Load, Pieces, Value

Shape = tuple[int, ...]
Arrays = dict[str, jax.Array]
Counter = TypeVar("Counter")
# A scalar has at most one number for each row. A statistic is one that a forward saves for its backward's kernels.
# A matrix is what all rows are multiplied by. The formulas say where its numbers lie.
Role = Literal["activation", "parameter", "scalar", "statistic", "matrix"]


class Move(NamedTuple, Generic[Counter]):
    """An offset that a kernel finds as it runs, as XLA finds that of a dynamic slice."""

    counter: Counter  # The integer that it depends on: one of XLA's arrays, or in a kernel that operand's name.
    sign: int
    offset: int
    wrap: int  # Added to a negative place.
    last: int  # The place is clamped to it, and to 0.
    stride: int


class Layout(NamedTuple):
    """Where an operand lies in an array of any shape, in elements."""

    strides: Shape  # For each of the call's axes.
    start: int
    size: int  # Of the array.
    moves: tuple[Move[str], ...] = ()
    slab: int = 0  # Of a sum over rows: the stride between its partial sums.
    slabs: int = 0  # How many its reader expects, if it is a layer's.
    slabs_last: bool = False  # The other strides are then still to be multiplied by their number.
    reduction: str = "sum"  # Or "max", of which the slabs hold partial results in the same way.
    gaps: tuple[int, ...] = ()  # Of a result whose pieces lie in several runs: how far each is from where it would be.

    @property
    def runs(self) -> int:
        return max(1, len(set(self.gaps)))

    @property
    def can_be_refitted(self) -> bool:
        """Whether any other number of slabs can be made into those that are expected, as whole slabs lie in turn."""
        return bool(self.slabs) and self.slab == self.size


class Operand(NamedTuple):
    name: str
    dtype: np.dtype
    shape: Shape = ()  # Of one piece, on one device. A primitive leaves it out, since `vmap` and sharding change it.
    role: Role = "activation"  # Shapes can't tell: a scale may be per token, and x a single row.
    broadcast: tuple[int, ...] = ()  # Of a result: the axes where it has size 1, which a gradient is summed over.
    gradient_of: str | None = None
    pieces: int = 1  # Of the last axis.
    interleaved: int = 1  # So many pieces take turns, column by column, before the next ones start.
    repeated: int = 1  # So many adjacent columns share each stored number.
    layout: Layout | None = None  # Without one, it is an array of its own shape.

    @property
    def is_activation(self) -> bool:
        return self.role == "activation"

    @property
    def is_parameter(self) -> bool:
        return self.role == "parameter"

    @property
    def is_wide(self) -> bool:
        return self.is_activation or self.is_parameter

    @property
    def is_matrix(self) -> bool:
        return self.role == "matrix"

    @property
    def is_statistic(self) -> bool:
        return self.role == "statistic"

    @property
    def column_bytes(self) -> int:
        """What a kernel moves of it for each column of a piece."""
        return self.pieces * self.dtype.itemsize if self.is_wide else 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.pieces // self.repeated * self.dtype.itemsize

    @property
    def loads(self) -> Pieces:
        return tuple(Value("load", attribute=Load(self.name, i, self.dtype, self.is_wide)) for i in range(self.pieces))

    @property
    def stored_shape(self) -> Shape:
        """The shape of the array that holds it."""
        return (self.layout.size,) if self.layout else (*self.shape[:-1], self.shape[-1] // self.repeated)

    def within(self, full: Shape) -> "Operand":
        return self._replace(shape=tuple(1 if axis in self.broadcast else size for axis, size in enumerate(full)))

    def summed_axes(self, row_axes: tuple[int, ...]) -> tuple[int, ...]:
        """The axes that a result is still to be summed over. A scalar's formula has the sum along the row in it."""
        return tuple(axis for axis in self.broadcast if self.is_wide or axis not in row_axes)

    def gradient(self) -> "Operand":
        return self._replace(name=f"d{self.name}", gradient_of=self.name)


def stored(operands: Iterable[Operand]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(operand.stored_shape, operand.dtype) for operand in operands]


def full_shape(shapes: Iterable[Shape]) -> Shape:
    """The broadcast of shapes of one rank. Unlike NumPy's, it takes symbolic sizes."""
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*shapes, strict=True))


def unit_axes(shape: Shape) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(shape) if size == 1)


def shifted(axes: tuple[int, ...], position: int) -> tuple[int, ...]:
    """The axes' numbers once a new axis is inserted at that position."""
    return tuple(axis + (axis >= position) for axis in axes)
