"""Narrow arithmetic spelled out in wide floats, because XLA may drop a cast to 16 bits and back."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fusednorm.kernels.ops.array_types import unsplit
from fusednorm.kernels.ops.spec import next_power_of_two

# A sum of this many squares below 1 can't overflow f16.
_NATIVE_BLOCK = 4096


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


def native_sums(values: jax.Array, axes: tuple[int, ...], dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """The sums of `values` and of their squares over `axes`, accumulated in `dtype` as a tree."""
    kept = tuple(size for axis, size in enumerate(values.shape) if axis not in axes)
    values = unsplit(values, axes)  # The tree crosses every shard.
    rows = lax.collapse(jnp.moveaxis(values, axes, range(len(kept), values.ndim)), len(kept))
    unit = jnp.ones((*kept, 1), rows.dtype)
    if dtype == jnp.float16:  # Its squares overflow from 256, so work in units of a power of two above the largest.
        _, exponent = jnp.frexp(jnp.max(jnp.abs(rows), -1, keepdims=True, initial=0))
        unit = jnp.ldexp(unit, jnp.maximum(exponent, -24))
    rows = round_to(rows / unit, dtype)
    width = rows.shape[-1]
    block = _NATIVE_BLOCK
    if not jax.export.is_symbolic_dim(width):
        block = min(block, next_power_of_two(width))
    blocks = (width + block - 1) // block
    rows = jnp.pad(rows, [(0, 0)] * len(kept) + [(0, blocks * block - width)]).reshape(*kept, blocks, block)
    terms = jnp.stack([rows, round_to(rows * rows, dtype)])
    while half := terms.shape[-1] // 2:
        terms = round_to(terms[..., :half] + terms[..., half:], dtype)
    first, second = terms.sum((-2, -1))
    unit = unit[..., 0]
    return jnp.expand_dims(first * unit, axes), jnp.expand_dims(second * unit * unit, axes)
