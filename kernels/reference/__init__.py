"""The layers' norms in plain jnp: the definition of what the kernels compute, and the fallback where they can't run."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fusednorm.kernels.ir.device import INTERPRETED
from fusednorm.kernels.ir.operands import full_shape
from fusednorm.kernels.ir.spec import Operation
from fusednorm.kernels.ir.values import Statistics, Value, holds_exactly, work_out
from fusednorm.kernels.reference import arithmetic, moments
from fusednorm.kernels.reference.moments import WHOLE_ROW, Epsilon, Row

__all__ = ["WIDEST_ONE_PASS", "Row", "evaluate"]
WIDEST_ONE_PASS = 16384  # XLA holds rows up to this wide on the chip.


class _Evaluation:
    def __init__(self, op: Operation, arrays: Sequence[jax.Array], row: Row) -> None:
        self._axes, self._dtype, self._row = op.spec.axes, op.spec.compute_dtype, row
        self.call = op.call(arrays, INTERPRETED)
        pairs = zip(op.operands, arrays, strict=True)
        self.found: dict[Value, Any] = {operand.loads[0]: array.astype(self._dtype) for operand, array in pairs}
        work_out(op.roots, self.found, self._compute)

    def _whole_row(self, term: jax.Array) -> jax.Array:
        shape = tuple(size if axis in self._axes else 1 for axis, size in enumerate(self.call.shape))
        return jnp.broadcast_to(term, full_shape([shape, term.shape]) if term.ndim else shape)

    def _takes_one_pass(self, how: Statistics) -> bool:
        """Whether XLA can do this norm in a single pass on a GPU, which the general form would spoil."""
        call = self.call
        is_last = self._axes == (len(call.shape) - 1,) and self._row.is_whole and self._dtype.kind == "f"
        is_narrow = jax.export.is_symbolic_dim(call.width) or call.width <= WIDEST_ONE_PASS
        return call.kind == "forward" and is_last and is_narrow and not how.center and how.native is None

    def _norm(self, norm: Value, epsilon: Epsilon, x: jax.Array) -> moments.Standardized:
        holding = (t.dtype for t in self.call.tensors.values() if holds_exactly(t.dtype, norm.arguments[1]))
        how, stored = norm.attribute, next(holding, x.dtype)
        found, spec = moments.standardize(x, self._axes, how, self._row, epsilon, stored), self.call.spec
        is_default_inference = spec.implementation is None and spec.preferred != "xla" and not spec.differentiated
        if not (self._takes_one_pass(how) and epsilon.formula.op == "constant"):
            return found
        form = moments.with_one_sum if is_default_inference and not epsilon.may_grow else moments.with_a_maximum
        xhat = lax.platform_dependent(cuda=lambda: form(x, self._axes, epsilon), default=lambda: found.xhat)
        return found._replace(xhat=xhat)

    def _mean(self, value: Value, xhat: jax.Array | None = None) -> jax.Array:
        """The row's mean of that value, or of its product with xhat. A group's scale may wait for its pixels' sums."""
        axes, row, scale = self._axes, self._row, None
        if row.sums_pixels_first(axes) and value.op == "mul":
            rest, last = value.arguments
            if last.op == "load" and all(self.found[last].shape[axis] == 1 for axis in axes[:-1]):
                value, scale = rest, self.found[last]
        term = self._whole_row(self.found[value])
        term = term if xhat is None else term * xhat
        return row.divide([row.own_sum(axes, row.keep(term), scale)], axes, term.shape)[0]

    def _compute(self, value: Value, *arguments: Any) -> Any:
        axes, row = self._axes, self._row
        match value.op:
            case "sum":
                return row.sum(axes, self._whole_row(arguments[0]))
            case "mean":
                return self._mean(value.arguments[0])
            case "norm":
                epsilon = Epsilon(value.arguments[0], arguments[0].real)
                return self._norm(value, epsilon, self._whole_row(arguments[1]))
            case "standardized":
                return arguments[0].xhat
            case "rstd" | "center" | "variance":
                return getattr(arguments[0], value.op)
            case "mul" if value.arguments[0].op == "rstd":
                return self.found[value.arguments[0].arguments[0]].times_rstd(arguments[1])
            case "along":
                return self._mean(value.arguments[1], arguments[0].xhat)
        return arithmetic.compute(self._dtype, value, *arguments)


def evaluate(op: Operation, *arrays: jax.Array, row: Row = WHOLE_ROW) -> list[jax.Array]:
    """The results, from a primitive's operands. JAX can differentiate this to any order."""
    evaluation, results = _Evaluation(op, arrays, row), []
    for result in op.results:
        shape = result._replace(broadcast=() if result.is_wide else op.spec.axes).within(evaluation.call.shape).shape
        whole = jnp.broadcast_to(evaluation.found[op.formulas[result.name][0]], shape)
        summed = result.summed_axes(op.spec.axes)
        results.append((whole.sum(summed, keepdims=True) if summed else whole).astype(result.dtype))
    return results
