"""Frozen descriptions of a norm, from the user's options down to one back end's call.

Every array has x's rank, with size 1 where it broadcasts, and goes by one of these names:

    forward    x, residual?, scale?, bias?                     ->  y, total?
    tangent    x, scale?, dx?, dresidual?, dscale?, dbias?     ->  dy, dtotal?
    backward   x, scale?, dy, dtotal?                          ->  dx?, dresidual?, dscale?, dbias?

`total` is x + residual. In the tangent and the backward, `x` is whatever was normalized: the total, if there is one.
Both recompute the statistics from it, which they have to read anyway, so the forward saves none.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from fusednorm.kernels.device import Gpu

Kind = Literal["forward", "tangent", "backward"]
Shape = tuple[int, ...]
Arrays = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class NormSpec:
    """The validated options of one norm."""

    center: bool  # LayerNorm subtracts the mean, RMSNorm does not.
    axes: tuple[int, ...]  # Sorted and non-negative.
    epsilon: float = 1e-6
    compute_dtype: np.dtype = np.dtype("float32")  # noqa: RUF009
    use_fast_variance: bool = True
    promote_stats: bool = True
    scale_offset: float = 0.0
    round_before_scale: bool = False
    implementation: str | None = None  # Forced: never falls back.
    preferred: str | None = None  # From the environment: tried first.
    interpret: bool = False
    sm_margin: int = 0  # From the environment: SMs that persistent kernels leave to others.
    differentiated: bool = False  # Part of a derivative, or the forward that goes with one.


class Tensor(NamedTuple):
    name: str
    shape: Shape
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Result(NamedTuple):
    """A result without its sizes, which `vmap` and sharding change."""

    name: str
    dtype: np.dtype
    summed: tuple[int, ...] = ()  # The axes that a gradient is summed over. They stay, with size 1.

    def shape(self, full: Shape) -> Shape:
        return tuple(1 if axis in self.summed else size for axis, size in enumerate(full))


@dataclasses.dataclass(frozen=True)
class Operation:
    """What a primitive computes, whatever the sizes."""

    kind: Kind
    spec: NormSpec
    operands: tuple[str, ...]
    results: tuple[Result, ...]

    def call(self, operands: Iterable[Any], gpu: Gpu) -> "Call":
        """For operands, or their types, in the order of `self.operands`."""
        tensors = tuple(Tensor(name, a.shape, a.dtype) for name, a in zip(self.operands, operands, strict=True))
        full = full_shape(t.shape for t in tensors)
        results = tuple(Tensor(r.name, r.shape(full), r.dtype) for r in self.results)
        return Call(self.kind, self.spec, tensors, results, gpu)


@dataclasses.dataclass(frozen=True)
class Call:
    """A forward or a backward on one device: all that a back end needs to plan its launches."""

    kind: Kind
    spec: NormSpec
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    gpu: Gpu

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        return {t.name: t for t in self.operands + self.results}

    @property
    def shape(self) -> Shape:
        return full_shape(t.shape for t in self.operands)

    @property
    def width(self) -> int:
        return math.prod(self.shape[axis] for axis in self.spec.axes)

    @property
    def persistent_sms(self) -> int:
        return max(1, self.gpu.sm_count - self.spec.sm_margin)

    @property
    def normalized_dtype(self) -> np.dtype:
        return self.tensors.get("total", self.tensors["x"]).dtype

    @property
    def sum_dtype(self) -> np.dtype:
        """What the row sums accumulate in."""
        return sum_dtype(self.spec, self.normalized_dtype) if self.kind == "forward" else self.spec.compute_dtype

    def __str__(self) -> str:
        norm = "layer_norm" if self.spec.center else "rms_norm"
        return f"{norm} {self.kind} of {self.tensors['x'].dtype}{list(self.shape)}"


def sum_dtype(spec: NormSpec, normalized: np.dtype) -> np.dtype:
    """What the forward's row sums accumulate in. Only the 16-bit floats have a native mode of their own."""
    native = not spec.promote_stats and normalized.name in ("bfloat16", "float16")
    return normalized if native else spec.compute_dtype


def full_shape(shapes: Iterable[Shape]) -> Shape:
    """The broadcast of shapes of one rank. Unlike NumPy's, it takes symbolic sizes."""
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*shapes, strict=True))


def unit_axes(shape: Shape) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(shape) if size == 1)
