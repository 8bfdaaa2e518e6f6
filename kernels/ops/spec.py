"""Frozen descriptions of a norm, from the user's options down to one back end's call."""

import dataclasses
import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np

from fusednorm.kernels.ops.device import Gpu
from fusednorm.kernels.ops.operands import Operand, Shape, full_shape

Kind = Literal["forward", "tangent", "backward"]
logger = logging.getLogger("fusednorm")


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


@dataclasses.dataclass(frozen=True)
class Operation:
    """What a primitive computes, whatever the sizes."""

    kind: Kind
    spec: NormSpec
    operands: tuple[Operand, ...]
    results: tuple[Operand, ...]

    def call(self, operands: Iterable[Any], gpu: Gpu) -> "Call":
        """For operands, or their types, in the order of `self.operands`."""
        sized = tuple(operand._replace(shape=a.shape) for operand, a in zip(self.operands, operands, strict=True))
        full = full_shape(operand.shape for operand in sized)
        return Call(self.kind, self.spec, sized, tuple(result.within(full) for result in self.results), gpu)

    def named(self, values: Iterable[Any]) -> dict[str, Any]:
        return {operand.name: value for operand, value in zip(self.operands, values, strict=True)}


@dataclasses.dataclass(frozen=True)
class Call:
    """A forward or a backward on one device: all that a back end needs to plan its launches."""

    kind: Kind
    spec: NormSpec
    operands: tuple[Operand, ...]
    results: tuple[Operand, ...]
    gpu: Gpu

    @property
    def tensors(self) -> Mapping[str, Operand]:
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


def next_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()
