"""Frozen descriptions of a region's work, from the user's options down to one back end's call."""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import jax
import numpy as np

from fusednorm.kernels.ir import derivatives
from fusednorm.kernels.ir.device import Gpu
from fusednorm.kernels.ir.operands import Operand, Shape, full_shape
from fusednorm.kernels.ir.regions import PlainNorm, Region
from fusednorm.kernels.ir.values import ZERO, Pieces, Value, in_order, rewrite

Kind = Literal["forward", "tangent", "backward"]
logger = logging.getLogger("fusednorm")
SCOPE, XLA_SCOPE = "fusednorm_fuse", "fusednorm_xla"  # Round a function whose kernels the pass may merge, or may not.
FORCED_SCOPE = "fusednorm_forced"  # Round `SCOPE`, where the pass is to make every merge that is legal.


@dataclasses.dataclass(frozen=True)
class Spec:
    """Where a region's rows lie, and how it is to run."""

    axes: tuple[int, ...]  # Sorted and non-negative.
    compute_dtype: np.dtype = np.dtype("float32")  # noqa: RUF009
    implementation: str | None = None  # Forced: never falls back.
    preferred: str | None = None  # From the environment: tried first.
    interpret: bool = False
    sm_margin: int = 0  # From the environment: SMs that persistent kernels leave to others.
    differentiated: bool = False  # Part of a derivative, or the forward that goes with one.
    spare: tuple[str, ...] = ()  # Operands that nothing else reads, so that a result may take their memory.

    @property
    def needs_kernel(self) -> bool:
        return self.implementation != "xla" and (self.implementation is not None or self.interpret)


@dataclasses.dataclass(frozen=True)
class Operation:
    """What a primitive computes, whatever the sizes: some of a region's outputs, their tangents, or gradients."""

    kind: Kind
    spec: Spec
    region: Region
    operands: tuple[Operand, ...]
    results: tuple[Operand, ...]

    @property
    def formulas(self) -> Mapping[str, Pieces]:
        """Of the results, in terms of the operands."""
        return _formulas(self)

    @property
    def saved_statistics(self) -> dict[Value, Value]:
        """The values in a derivative's formulas that it has as operands too. The reference works them out again."""
        given = {self.region.formulas[t.name][0].arguments[0]: t.loads[0] for t in self.operands if t.is_statistic}
        new = rewrite(given, _saved(self), derivatives.as_derivatives_see)
        return {new[value]: load for value, load in given.items()}

    def call(self, arrays: Iterable[Any], gpu: Gpu) -> "Call":
        """For the operands' arrays, or their types."""
        sized = tuple(operand.stored_in(a.shape) for operand, a in zip(self.operands, arrays, strict=True))
        full = full_shape(operand.shape for operand in sized)
        return Call(self.kind, self.spec, self.region, sized, tuple(r.within(full) for r in self.results), gpu)

    def with_extent(self, arrays: Mapping[str, Any], full: Shape) -> tuple["Operation", jax.ShapeDtypeStruct]:
        """For operands that don't span the call's shape, as after a broadcast: one more that nothing reads."""
        spanned = full_shape([(1,) * len(full), *(t.stored_in(arrays[t.name].shape).shape for t in self.operands)])
        shape = [size if axis in self.spec.axes or spanned[axis] == 1 else 1 for axis, size in enumerate(full)]
        extent = Operand("extent", self.spec.compute_dtype)
        return dataclasses.replace(self, operands=(extent, *self.operands)), jax.ShapeDtypeStruct(shape, extent.dtype)


@dataclasses.dataclass(frozen=True)
class Call(Operation):
    """A forward or a backward on one device: all that a back end needs to plan its launches."""

    gpu: Gpu
    row_axis: int | None = None  # Makes kernels tile that axis, whatever the sizes.

    @property
    def tensors(self) -> Mapping[str, Operand]:
        return {t.name: t for t in self.operands + self.results}

    @property
    def shape(self) -> Shape:
        """With the width of one piece."""
        return full_shape(t.shape for t in self.operands)

    @property
    def width(self) -> int:
        return math.prod(self.shape[axis] for axis in self.spec.axes)

    @property
    def largest(self) -> Operand:
        return max(self.operands, key=lambda operand: (operand.is_activation, operand.nbytes))

    @property
    def persistent_sms(self) -> int:
        return max(1, self.gpu.sm_count - self.spec.sm_margin)

    @property
    def norm(self) -> PlainNorm:
        assert self.region.plain is not None
        return self.region.plain

    @property
    def sum_dtype(self) -> np.dtype:
        """What a plain norm's row sums accumulate in."""
        native = self.norm.native_dtype(self.tensors.get("total", self.tensors["x"]).dtype)
        return native if native is not None and self.kind == "forward" else self.spec.compute_dtype

    def __str__(self) -> str:
        first = self.operands[0]
        return f"{self.region.name} {self.kind} of {first.dtype}{[*self.shape[:-1], self.shape[-1] * first.pieces]}"


@functools.lru_cache(maxsize=512)
def _formulas(op: Operation) -> Mapping[str, Pieces]:
    forward = op.region.formulas
    if op.kind == "forward" or op.region.is_merged:
        return {result.name: forward[result.name] for result in op.results}
    every_load = {v.attribute[:2]: v for v in in_order(itertools.chain(*forward.values())) if v.op == "load"}

    def primals(gradient: Operand) -> list[Any]:
        if gradient.gradient_of in forward:
            return list(forward[gradient.gradient_of])
        return [every_load.get((gradient.gradient_of, piece)) for piece in range(gradient.pieces)]

    given = [pair for t in op.operands if t.gradient_of for pair in zip(primals(t), t.loads, strict=True) if pair[0]]
    if op.kind == "tangent":
        found = derivatives.tangents(itertools.chain(*map(primals, op.results)), dict(given))
    else:
        found = derivatives.cotangents(given)
    raw = {result.name: [found.get(primal, ZERO) for primal in primals(result)] for result in op.results}
    new = rewrite(itertools.chain(*raw.values()), _saved(op), derivatives.as_derivatives_see)
    return {name: tuple(new[value] for value in pieces) for name, pieces in raw.items()}


def _saved(op: Operation) -> dict[Value, Value]:
    """The region's outputs that a derivative has as operands, and how to load them."""
    names = {operand.name for operand in op.operands if not operand.is_statistic}
    saved = [(op.region.as_saved(output), pieces) for output, pieces in op.region.outputs]
    pairs = (pair for t, pieces in saved if t.name in names for pair in zip(pieces, t.loads, strict=True))
    return {value: load for value, load in pairs if value.is_wide == load.is_wide}  # Not a number spread over its row.


def next_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()
