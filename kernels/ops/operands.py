"""The one description of an array that a primitive reads or writes.

Every array has x's rank, with size 1 where it broadcasts. A derivative has its array's name after a `d`:

    forward    x, residual?, scale?, bias?                     ->  y, total?
    tangent    x, scale?, dx?, dresidual?, dscale?, dbias?     ->  dy, dtotal?
    backward   x, scale?, dy, dtotal?                          ->  dx?, dresidual?, dscale?, dbias?

`total` is x + residual. In the tangent and the backward, `x` is whatever was normalized: the total, if there is one.
Both recompute the statistics from it, which they have to read anyway, so the forward saves none.
"""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

import jax
import numpy as np

Shape = tuple[int, ...]
Arrays = dict[str, jax.Array]
Role = Literal["activation", "parameter"]
_ROLES: dict[str, Role] = dict.fromkeys(("x", "residual", "y", "total"), "activation")
_ROLES |= dict.fromkeys(("scale", "bias"), "parameter")


class Operand(NamedTuple):
    name: str
    dtype: np.dtype
    shape: Shape = ()  # On one device. A primitive leaves it out, since `vmap` and sharding change it.
    role: Role = "activation"  # Shapes can't tell: a scale may be per token, and x a single row.
    broadcast: tuple[int, ...] = ()  # Of a result: the axes where it has size 1, which a gradient is summed over.
    gradient_of: str | None = None

    @classmethod
    def of_norm(cls, name: str, dtype: np.dtype, broadcast: tuple[int, ...] = ()) -> "Operand":
        primal = None if name in _ROLES else name[1:]
        return cls(name, dtype, (), _ROLES[primal or name], broadcast, primal)

    @property
    def is_parameter(self) -> bool:
        return self.role == "parameter"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def within(self, full: Shape) -> "Operand":
        return self._replace(shape=tuple(1 if axis in self.broadcast else size for axis, size in enumerate(full)))


def full_shape(shapes: Iterable[Shape]) -> Shape:
    """The broadcast of shapes of one rank. Unlike NumPy's, it takes symbolic sizes."""
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*shapes, strict=True))


def unit_axes(shape: Shape) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(shape) if size == 1)
