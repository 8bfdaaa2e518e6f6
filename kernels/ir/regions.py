"""A region is what one kernel computes, as formulas for one row.

It is *plain* if it is a layer's norm, and *merged* if the pass has read it from XLA's kernels. Only a plain one is ever
differentiated, sharded or given to the reference. The passes of a split reduction have regions that are neither.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from fusednorm.kernels.ir.operands import Operand, Role
from fusednorm.kernels.ir.values import Pieces, Statistics, Value, apply, placeholder, rewritten

_PLAIN_ROLES: dict[str, Role] = {"scale": "parameter", "bias": "parameter", "epsilon": "scalar"}


class PlainNorm(NamedTuple):
    """The options of `layer_norm` and its kin. Their arrays have fixed names, which Pallas and tuning files go by:

        forward    x, residual?, scale?, bias?, epsilon?   ->  y, total?
        backward   x, scale?, epsilon?, dy, dtotal?        ->  dx?, dresidual?, dscale?, dbias?, depsilon?

    `total` is x + residual. In the backward, `x` is whatever was normalized: the total, if there is one. An activation
    makes it read the bias too.
    """

    center: bool  # LayerNorm subtracts the mean, RMSNorm does not.
    epsilon: float = 1e-6  # Unless it is an operand.
    use_fast_variance: bool = True
    promote_stats: bool = True
    scale_offset: float = 0.0
    round_before_scale: bool = False
    is_grouped: bool = False  # Only for the name.
    activation: Value | None = None  # Of y, in terms of a placeholder.

    @property
    def name(self) -> str:
        return "group_norm" if self.is_grouped else "layer_norm" if self.center else "rms_norm"

    def native_dtype(self, normalized: np.dtype) -> np.dtype | None:
        """What the forward's rows are summed in, if not the compute dtype. Only 16-bit floats have such a mode."""
        return normalized if not self.promote_stats and normalized.name in ("bfloat16", "float16") else None

    def formulas(self, given: dict[str, Value], dtypes: dict[str, np.dtype]) -> dict[str, Value]:
        """y and the total, from the operands' loads. `dtypes` has x's and the results'."""
        x = given["x"]
        if "residual" in given:
            x = apply("round", x + given["residual"], attribute=dtypes["total"])
        how = Statistics(self.center, self.use_fast_variance, self.native_dtype(dtypes.get("total", dtypes["x"])))
        y = apply("standardized", apply("norm", given.get("epsilon", self.epsilon), x, attribute=how), x)
        if self.round_before_scale:
            y = apply("round_forward", y, attribute=dtypes["y"])
        if "scale" in given:
            y *= given["scale"] + self.scale_offset if self.scale_offset else given["scale"]
        if "bias" in given:
            y += given["bias"]
        if self.activation is not None:
            (y,) = rewritten((self.activation,), {placeholder(0): y})
        return {"y": y, "total": x}


@dataclasses.dataclass(frozen=True)
class Region:
    name: str  # An identifier, for kernels and profiles.
    outputs: tuple[tuple[Operand, Pieces], ...]
    plain: PlainNorm | None = None
    direction: str = ""  # Of one that is merged from XLA's kernels: "forward" or "backward".

    @property
    def is_merged(self) -> bool:
        """Whether the pass made it. Its call's kind then says only whether programs are persistent."""
        return bool(self.direction)

    @property
    def formulas(self) -> dict[str, Pieces]:
        return {operand.name: pieces for operand, pieces in self.outputs}


def plain_operand(name: str, dtype: np.dtype) -> Operand:
    return Operand(name, dtype, role=_PLAIN_ROLES.get(name, "activation"))


@functools.lru_cache(maxsize=256)
def plain_region(norm: PlainNorm, operands: tuple[Operand, ...], results: tuple[Operand, ...]) -> Region:
    dtypes = {operand.name: operand.dtype for operand in operands + results}
    formulas = norm.formulas({operand.name: operand.loads[0] for operand in operands}, dtypes)
    return Region(norm.name, tuple((result, (formulas[result.name],)) for result in results), norm)
