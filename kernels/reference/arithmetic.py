"""A formula's elementwise operations, in plain jnp."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fusednorm.kernels.ir.table import ELEMENTWISE
from fusednorm.kernels.ir.values import Value, placeholder, work_out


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
        given = {placeholder(index): x for index, x in enumerate(primals[1:])}
        terms = (evaluate(slope, given, dtype) * t for slope, t in zip(rule(), tangents[1:], strict=True))
        return function(*primals), sum(terms, jnp.zeros_like(primals[0]))

    return function(*arguments)


def compute(dtype: np.dtype, value: Value, *arguments: Any) -> Any:
    match value.op:
        case "constant":
            return np.array(value.attribute, np.bool_ if value.is_bool else dtype)
        case "named":
            return arguments[0]
        case "slopes":
            return _with_slopes(*jnp.broadcast_arrays(*arguments))
        case "deferred":
            return _with_deferred_slopes(value.attribute, dtype, *jnp.broadcast_arrays(*arguments))
    function = ELEMENTWISE[value.op].reference
    return function(*arguments) if value.attribute is None else function(*arguments, value.attribute)


def evaluate(formula: Value, given: Mapping[Value, jax.Array], dtype: np.dtype) -> jax.Array:
    return work_out([formula], dict(given), functools.partial(compute, dtype))[formula]
