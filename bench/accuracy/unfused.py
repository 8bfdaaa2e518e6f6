"""Holds a fused function's results to those of the function itself, run by XLA in a wider dtype.

It all stays on the device, so it suits any size, and it needs no row to be independent of the others.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from fusednorm.bench.accuracy.bounds import Error

SMALL = 2**20  # Elements. Past it, 16-bit inputs are widened only to f32, which is still 2^13 times finer.
_ROUNDINGS = 1.0  # Relative L2 error, in epsilons of the coarsest dtype. One rounding costs about a fifth of one.
_FINEST = 1e-5  # The functions compute in f32, whatever their inputs.
EIGHT_BIT_BOUND = 0.05
# One wrong row among a million hardly moves the whole array's error. The worst of so many right ones is further off.
_WORST_ROW_FACTOR = 4


def _is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def wide_dtype(values: Mapping[str, Any]) -> str:
    largest = max(filter(_is_float, values.values()), key=lambda array: (array.size, array.dtype.itemsize))
    return "float32" if largest.size > SMALL and largest.dtype.itemsize <= 2 else "float64"


def widened(tree: Any, dtype: str) -> Any:
    return jax.tree.map(lambda array: array.astype(dtype) if _is_float(array) else array, tree)


@functools.partial(jax.jit, static_argnums=2)
def _distances(found: jax.Array, expected: jax.Array, dtype: Any) -> jax.Array:
    """The relative errors of the whole and of the worst row. A tiny row is measured against a typical one."""
    found, expected = (jnp.atleast_1d(array).astype(dtype) for array in (found, expected))
    wrong, size = (jnp.sum(array**2, -1) for array in (found - expected, expected))
    typical = jnp.maximum(size.mean(), jnp.finfo(dtype).tiny)
    return jnp.sqrt(jnp.stack([wrong.mean() / typical, jnp.max(wrong / jnp.maximum(size, typical))]))


def row_errors(
    name: str, found: jax.Array, expected: jax.Array, bound: float, dtype: str = "float32"
) -> dict[str, Error]:
    if found.shape != expected.shape:
        raise TypeError(f"{name} has shape {found.shape}, not {expected.shape}")
    with jax.enable_x64(dtype == "float64"):
        whole, worst = _distances(found, expected, dtype).tolist()
    rows = {f"{name}'s worst row": Error(worst, _WORST_ROW_FACTOR * bound)} if math.prod(found.shape[:-1]) > 1 else {}
    return {name: Error(whole, bound)} | rows


class Oracle:
    """`step` gives results by name from `values`, and must take them in any floating dtype."""

    def __init__(self, step: Callable[[Any], dict[str, jax.Array]], values: Mapping[str, Any]) -> None:
        self._dtype = dtype = wide_dtype(values)
        epsilons = [float(jnp.finfo(a.dtype).eps) for a in values.values() if _is_float(a) and a.dtype.itemsize > 1]
        self._bound = _ROUNDINGS * max(*epsilons, _FINEST)
        with jax.enable_x64(dtype == "float64"):
            self._expected = jax.jit(lambda values: step(widened(values, dtype)))(dict(values))

    def errors(self, results: Mapping[str, Any]) -> dict[str, Error]:
        found: dict[str, Error] = {}
        for name, result in results.items():
            bound = self._bound if result.dtype.itemsize > 1 else EIGHT_BIT_BOUND
            found |= row_errors(name, result, self._expected[name], bound, self._dtype)
        return found
