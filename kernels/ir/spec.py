"""Frozen descriptions of a region's work, from the user's options down to one back end's call."""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal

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
UNFUSED_SCOPE = "fusednorm_unfused"  # Round a function in which `SCOPE` is to count for nothing.
LAYER_SCOPE = "fusednorm_layer"  # Round a layer's norm, which the pass may merge with no `SCOPE`.
ONE_SUM_SCOPE = "fusednorm_one_sum"  # Round the reference's RMSNorm in the form whose range ends early.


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

    @property
    def needs_kernel(self) -> bool:
        return self.implementation != "xla" and (self.implementation is not None or self.interpret)

    @property
    def may_merge(self) -> bool:
        """Whether a layer with these settings brings its neighbours into its kernel."""
        return self.implementation is None and not self.interpret and self.preferred in (None, "triton")


@dataclasses.dataclass(frozen=True)
class Operation:
    """What a primitive computes, whatever the sizes: a region's outputs, their tangents, or gradients."""

    kind: Kind
    spec: Spec
    region: Region
    operands: tuple[Operand, ...]
    results: tuple[Operand, ...]

    @property
    def norm(self) -> PlainNorm:
        assert self.region.plain is not None
        return self.region.plain

    @property
    def formulas(self) -> Mapping[str, Pieces]:
        """Each result's pieces, in terms of the operands."""
        return _formulas(self)

    @property
    def roots(self) -> Pieces:
        return tuple(itertools.chain(*self.formulas.values()))

    @property
    def saved_statistics(self) -> dict[Value, Value]:
        """The load of each statistic that the forward saved for this derivative. The reference ignores them."""
        given = {self.region.formulas[t.name][0].arguments[0]: t.loads[0] for t in self.operands if t.is_statistic}
        new = _in_a_derivative(self, given)
        return {new[value]: load for value, load in given.items()}

    def call(self, arrays: Iterable[Any], gpu: Gpu) -> "Call":
        """This operation with the sizes of those arrays, or types, as its operands."""
        sized = tuple(operand._replace(shape=a.shape) for operand, a in zip(self.operands, arrays, strict=True))
        full = full_shape(operand.shape for operand in sized)
        return Call(self.kind, self.spec, self.region, sized, tuple(r.within(full) for r in self.results), gpu)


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
        """The broadcast of the operands' shapes, with the width of one piece."""
        return full_shape(t.shape for t in self.operands)

    @property
    def width(self) -> int:
        return math.prod(self.shape[axis] for axis in self.spec.axes)

    @property
    def has_matmuls(self) -> bool:
        return any(operand.is_matrix for operand in self.operands)

    @property
    def largest(self) -> Operand:
        return max(self.operands, key=lambda operand: (operand.is_activation, operand.nbytes))

    @property
    def persistent_sms(self) -> int:
        return max(1, self.gpu.sm_count - self.spec.sm_margin)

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
    primals = {v.attribute.name: v for v in in_order(itertools.chain(*forward.values())) if v.op == "load"}
    primals |= {name: value for name, (value,) in forward.items()}
    given = {primals[t.gradient_of]: t.loads[0] for t in op.operands if t.gradient_of in primals}
    wanted = {t.name: primals[t.gradient_of] for t in op.results if t.gradient_of in primals}
    found = derivatives.tangents(wanted.values(), given) if op.kind == "tangent" else derivatives.cotangents(given)
    raw = {name: found[primal] for name, primal in wanted.items() if primal in found}
    new = _in_a_derivative(op, raw.values())
    return {t.name: (new[raw[t.name]] if t.name in raw else ZERO,) for t in op.results}


def _in_a_derivative(op: Operation, roots: Iterable[Value]) -> dict[Value, Value]:
    """What each value becomes in a derivative, whose first operand is the residual sum if there is one."""
    saved = dict.fromkeys(op.region.formulas.get("total", ()), op.operands[0].loads[0])
    return rewrite(roots, saved, derivatives.as_derivatives_see)


def next_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()
