"""Inputs of any size, made on the device from a few rows, so that the oracle can vouch for every output element.

The rows repeat with a prime period, which no wrapped offset or tile size is a multiple of. Each row's cotangent has a
random sign, so that parameter gradients sum as they do on real data, and rounding errors don't pile up on one side.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from fusednorm.bench import accuracy
from fusednorm.bench.accuracy import Case, Error
from fusednorm.bench.accuracy.case import COTANGENTS
from fusednorm.kernels.ir.operands import Arrays

PERIOD = 17


def _along(axis: int, rank: int, vector: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
    return vector.reshape([-1 if index == axis else 1 for index in range(rank)])


@functools.partial(jax.jit, static_argnums=0)
def repeat(axis: int, values: Arrays, signs: jax.Array) -> Arrays:
    whole = {}
    for name, value in values.items():
        if value.shape[axis] > 1:
            value = jnp.take(value, jnp.arange(signs.size) % value.shape[axis], axis, mode="clip")
        whole[name] = jnp.where(_along(axis, value.ndim, signs) < 0, -value, value) if name in COTANGENTS else value
    return whole


@functools.partial(jax.jit, static_argnums=0)
def extremes(axis: int, result: jax.Array, signs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The least and the greatest of each element's repeats. A wrong element anywhere shows in one of them."""
    rows = signs.size
    period = min(rows, PERIOD)

    def unsigned(start: int, stop: int) -> jax.Array:
        part = jax.lax.slice_in_dim(result, start, stop, axis=axis)
        part = jnp.where(_along(axis, part.ndim, signs[start:stop]) < 0, -part, part)
        return jnp.where(jnp.isnan(part), jnp.inf, part)

    body = unsigned(0, rows - rows % period).reshape(*result.shape[:axis], -1, period, *result.shape[axis + 1 :])
    tail = jnp.roll(unsigned(rows - period, rows), rows % period, axis)
    return jnp.minimum(body.min(axis), tail), jnp.maximum(body.max(axis), tail)


@jax.jit
def random_like(array: jax.Array, seed: int) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), array.shape, jnp.float32).astype(array.dtype)


class Inputs:
    def __init__(self, case: Case) -> None:
        normalized = [axis % len(case.shape) for axis in case.axes]
        self.axis = max((axis for axis in range(len(case.shape)) if axis not in normalized), key=case.shape.__getitem__)
        self._case = case
        self._rows = case.shape[self.axis]
        self._values = accuracy.inputs(self._one_period(case))
        self._signs = np.random.default_rng(case.seed).integers(0, 2, self._rows, np.int8) * np.int8(2) - np.int8(1)

    def on_device(self) -> Arrays:
        """`accuracy.inputs` at the full size, in new buffers each time."""
        return repeat(self.axis, self._values, self._signs)

    def for_timing(self, copies: int) -> list[Arrays]:
        """`on_device()`, then that many sets with a random x, on which rare paths are as rare as in use."""
        sets = [self.on_device() for _ in range(copies)]
        return [sets[0], *(values | {"x": random_like(values["x"], seed)} for seed, values in enumerate(sets))]

    def errors(self, results: Arrays, case: Case | None = None) -> dict[str, Error]:
        """The results' errors, as `accuracy.errors` gives them. `case` may be the same one in another mode."""
        case = case or self._case
        small, types = self._one_period(case), case.types
        low, high, summed = {}, {}, {}
        for name, result in results.items():
            shape, dtype = types[f"d{name}" if name in ("y", "total") else name[1:]]
            if (result.shape, result.dtype.name) != (shape, dtype):
                raise TypeError(f"{name} is {result.dtype}{list(result.shape)}, not {dtype}{list(shape)}")
            if shape[self.axis] == self._rows:
                signs = np.abs(self._signs) if name in ("y", "total") else self._signs
                low[name], high[name] = jax.device_get(extremes(self.axis, result, signs))
            else:
                summed[name] = np.asarray(result)

        found = accuracy.errors(small, low, self._values) if low else {}
        if any(not np.array_equal(low[name], high[name]) for name in low):
            found = {name: max(found[name], e) for name, e in accuracy.errors(small, high, self._values).items()}
        if summed:  # Gradients are linear in dy.
            weights = np.array(
                [self._signs[row::PERIOD].sum(dtype=np.float64) for row in range(small.shape[self.axis])]
            )
            dy = self._values["dy"].astype(np.float64) * _along(self.axis, len(case.shape), weights)
            found |= accuracy.errors(small, summed, self._values | {"dy": np.asarray(dy)})
        return found

    def _one_period(self, case: Case) -> Case:
        def cut(shape: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(min(size, PERIOD) if axis == self.axis else size for axis, size in enumerate(shape))

        return dataclasses.replace(case, shape=cut(case.shape), param_shape=case.param_shape and cut(case.param_shape))
