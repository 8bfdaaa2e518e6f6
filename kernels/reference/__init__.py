"""Regions in plain jnp: the definition of what the kernels compute, and the fallback where they can't run."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fusednorm.kernels.ir.device import INTERPRETED
from fusednorm.kernels.ir.operands import Operand, full_shape
from fusednorm.kernels.ir.spec import Operation
from fusednorm.kernels.ir.table import ELEMENTWISE
from fusednorm.kernels.ir.values import Statistics, Value, in_order, placeholder
from fusednorm.kernels.reference import moments
from fusednorm.kernels.reference.moments import WHOLE_ROW, Epsilon, Row

__all__ = ["Row", "evaluate"]
_WIDEST_ONE_PASS = 16384  # XLA holds rows up to this wide on the chip.


@jax.custom_jvp
def _with_slopes(y: jax.Array, *pairs: jax.Array) -> jax.Array:
    return y


@_with_slopes.defjvp
def _(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    moved = sum(map(jnp.multiply, primals[2::2], tangents[1::2]), jnp.zeros_like(primals[0]))
    return _with_slopes(*primals), moved


def _with_deferred_slopes(rule: Callable[[], Sequence[Value]], dtype: np.dtype, *arguments: jax.Array) -> jax.Array:
    function = jax.custom_jvp(lambda y, *_: y)

    @function.defjvp
    def _(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        slopes, found = rule(), {placeholder(index): x for index, x in enumerate(primals[1:])}
        for value in (value for value in in_order(slopes) if value not in found):
            found[value] = _elementwise(value, dtype, *(found[argument] for argument in value.arguments))
        terms = (found[slope] * tangent for slope, tangent in zip(slopes, tangents[1:], strict=True))
        return function(*primals), sum(terms, jnp.zeros_like(primals[0]))

    return function(*arguments)


def _elementwise(value: Value, dtype: np.dtype, *arguments: Any) -> Any:
    match value.op:
        case "constant":
            return np.array(value.attribute, np.bool_ if value.is_bool else dtype)
        case "slopes":
            return _with_slopes(*jnp.broadcast_arrays(*arguments))
        case "deferred":
            return _with_deferred_slopes(value.attribute, dtype, *jnp.broadcast_arrays(*arguments))
    return ELEMENTWISE[value.op].reference(*arguments, *[value.attribute] * (value.attribute is not None))


def _pieces(operand: Operand, array: jax.Array) -> list[jax.Array]:
    turns, size = operand.interleaved, array.shape[-1] // operand.pieces
    if operand.pieces == 1:
        return [array]
    starts = [piece // turns * turns * size + piece % turns for piece in range(operand.pieces)]
    return [lax.slice_in_dim(array, start, start + (size - 1) * turns + 1, turns, array.ndim - 1) for start in starts]


def _joined(operand: Operand, pieces: Sequence[jax.Array]) -> jax.Array:
    turns = operand.interleaved
    if turns > 1:
        pieces = [lax.collapse(jnp.stack(pieces[i : i + turns], -1), -2) for i in range(0, len(pieces), turns)]
    return jnp.concatenate(pieces, -1)


class _Evaluation:
    def __init__(self, op: Operation, arrays: Sequence[jax.Array], row: Row) -> None:
        self._axes, self._dtype, self._row = op.spec.axes, op.spec.compute_dtype, row
        self.call = op.call(arrays, INTERPRETED)
        self._row_shape = tuple(size if axis in self._axes else 1 for axis, size in enumerate(self.call.shape))
        self.found: dict[Value, Any] = {}
        for operand, array in zip(op.operands, arrays, strict=True):
            wide = operand.sliced(array).astype(np.bool_ if operand.dtype == np.bool_ else self._dtype)
            self.found.update(zip(operand.loads, _pieces(operand, wide), strict=True))
        for value in in_order(itertools.chain(*op.formulas.values())):
            if value not in self.found:
                self.found[value] = self._compute(value, *(self.found[argument] for argument in value.arguments))

    def _whole_row(self, pieces: Sequence[jax.Array]) -> jax.Array:
        shape = full_shape([self._row_shape, *(piece.shape for piece in pieces if piece.ndim)])
        return jnp.concatenate([jnp.broadcast_to(piece, shape) for piece in pieces], -1)

    def _takes_one_pass(self, how: Statistics) -> bool:
        """Whether XLA can do this norm in a single pass on a GPU, which the general form would spoil."""
        call = self.call
        is_last = self._axes == (len(call.shape) - 1,) and self._row is WHOLE_ROW and self._dtype.kind == "f"
        is_narrow = jax.export.is_symbolic_dim(call.width) or call.width <= _WIDEST_ONE_PASS
        return call.kind == "forward" and is_last and is_narrow and not how.center and how.native is None

    def _norm(self, how: Statistics, epsilon: Epsilon, x: jax.Array) -> moments.Standardized:
        found, spec = moments.standardize(x, self._axes, how, self._row, epsilon), self.call.spec
        is_default_inference = spec.implementation is None and spec.preferred != "xla" and not spec.differentiated
        if not (self._takes_one_pass(how) and epsilon.formula.op == "constant"):
            return found
        form = moments.with_one_sum if is_default_inference and not epsilon.may_grow else moments.with_a_maximum
        xhat = lax.platform_dependent(cuda=lambda: form(x, self._axes, epsilon), default=lambda: found.xhat)
        return found._replace(xhat=xhat)

    def _compute(self, value: Value, *arguments: Any) -> Any:
        axes, row = self._axes, self._row
        match value.op:
            case "sum" | "max":
                return getattr(row, value.op)(axes, self._whole_row(arguments))
            case "mean":
                return row.means(axes, self._whole_row(arguments))[0]
            case "norm":
                epsilon = Epsilon(value.arguments[0], arguments[0].real)
                return self._norm(value.attribute, epsilon, self._whole_row(arguments[1:]))
            case "standardized":
                pieces, xhat = value.arguments[0].arguments[1:], arguments[0].xhat
                return xhat if len(pieces) == 1 else jnp.split(xhat, len(pieces), -1)[pieces.index(value.arguments[1])]
            case "rstd" | "center" | "variance":
                return getattr(arguments[0], value.op)
            case "mul" if value.arguments[0].op == "rstd":
                return self.found[value.arguments[0].arguments[0]].times_rstd(arguments[1])
            case "along":
                return row.means(axes, self._whole_row(arguments[1:]) * arguments[0].xhat)[0]
        return _elementwise(value, self._dtype, *arguments)


def evaluate(op: Operation, *arrays: jax.Array, row: Row = WHOLE_ROW) -> list[jax.Array]:
    """The results, from a primitive's operands. JAX can differentiate this to any order."""
    evaluation, results = _Evaluation(op, arrays, row), []
    for result in op.results:
        shape = result._replace(broadcast=() if result.is_wide else op.spec.axes).within(evaluation.call.shape).shape
        whole = _joined(result, [jnp.broadcast_to(evaluation.found[v], shape) for v in op.formulas[result.name]])
        summed = result.summed_axes(op.spec.axes)
        results.append((whole.sum(summed, keepdims=True) if summed else whole).astype(result.dtype))
    return results
