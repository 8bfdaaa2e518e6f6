"""Narrow arithmetic spelled out in wide floats, because XLA may drop a cast to 16 bits and back."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def cast_and_back(value: jax.Array, dtype: np.dtype) -> jax.Array:
    return lax.optimization_barrier(value.astype(dtype)).astype(value.dtype)


def round_to(value: jax.Array, dtype: np.dtype) -> jax.Array:
    """`value` rounded to `dtype` but kept in its own. Derivatives ignore the rounding."""
    if dtype.itemsize >= value.dtype.itemsize or jnp.iscomplexobj(value):
        return value
    info, exact = jnp.finfo(dtype), lax.stop_gradient(value)
    if dtype.itemsize == 1:  # Their ranges and their overflows are not IEEE's.
        return with_derivative_of(value, cast_and_back(exact, dtype))
    rounded = lax.reduce_precision(exact, info.nexp, info.nmant)
    if info.nexp < jnp.finfo(value.dtype).nexp:  # reduce_precision flushes subnormals.
        step = float(info.smallest_subnormal)
        rounded = jnp.where(jnp.abs(exact) < float(info.tiny), jnp.round(exact / step) * step, rounded)
    return with_derivative_of(value, rounded)


@jax.custom_jvp
def with_derivative_of(smooth: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, differentiated as if it were `smooth`."""
    return value


@with_derivative_of.defjvp
def _(primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    return with_derivative_of(*primals), tangents[0]
