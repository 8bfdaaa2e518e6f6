"""Runs two compiled versions of a program, and compares their times and values."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fusednorm.kernels.report.figures import Measurement

_ROUNDS = 9
_SAMPLE_SECONDS = 0.05  # Long enough that the wait at its end is a small part.
_MOST_CALLS = 200


def cotangent(aval: Any, seed: int) -> np.ndarray:
    """Random, since a norm's gradient can vanish for ones, or for its own result."""
    return np.asarray(np.random.default_rng(seed).standard_normal(aval.shape, np.float32), aval.dtype)


class _Loop:
    """Calls programs again and again. As in a training loop, a result takes the place of an input that was donated.

    They share one copy of those inputs, since a training state may fill much of the GPU.
    """

    def __init__(self, inputs: Sequence[Any], donated: Sequence[int]) -> None:
        self._originals, self._inputs, self._donated = inputs, list(inputs), donated
        self._sources: dict[jax.stages.Compiled, dict[int, int | None]] = {}

    def restart(self) -> None:
        self._inputs = list(self._originals)  # Frees the old copies first.
        for index in self._donated:
            self._inputs[index] = jnp.copy(self._originals[index])

    def _matched(self, outputs: Sequence[jax.Array]) -> dict[int, int | None]:
        def fits(output: jax.Array, given: jax.Array) -> bool:
            is_alike = (output.shape, output.dtype) == (given.shape, given.dtype)
            return is_alike and output.sharding.is_equivalent_to(given.sharding, given.ndim)

        sources: dict[int, int | None] = {}
        for index in (index for index in self._donated if self._inputs[index].is_deleted()):
            free = (
                k for k, each in enumerate(outputs) if k not in sources.values() and fits(each, self._inputs[index])
            )
            sources[index] = next(free, None)
        return sources

    def __call__(self, program: jax.stages.Compiled) -> Sequence[jax.Array]:
        outputs = program(*self._inputs)
        if program not in self._sources:
            self._sources[program] = self._matched(outputs)
        for index, source in self._sources[program].items():
            self._inputs[index] = jnp.copy(self._originals[index]) if source is None else outputs[source]
        return outputs

    def seconds(self, program: jax.stages.Compiled, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            self(program)
        jax.block_until_ready(self(program))
        return (time.perf_counter() - start) / calls


def difference(before: np.ndarray, after: np.ndarray) -> tuple[float, float]:
    """The largest, and the size of `before`. A NaN or an infinity that only one of them has is infinitely far."""
    wide = np.complex128 if np.iscomplexobj(before) else np.float64 if before.itemsize > 2 else np.float32
    before, after = before.astype(wide), after.astype(wide)
    differs = (before != after) & ~(np.isnan(before) & np.isnan(after))
    gaps = np.nan_to_num(np.abs(before[differs] - after[differs]), nan=np.inf, posinf=np.inf)
    return float(gaps.max(initial=0)), float(np.abs(before[np.isfinite(before)]).max(initial=0))


def measure(
    programs: Sequence[jax.stages.Compiled], arrays: Sequence[Any], compared: slice, donated: Sequence[int] = ()
) -> Measurement:
    """By the wall clock, which sees launches as a training loop does. `compared` selects outputs."""
    shardings = programs[0].input_shardings[0]  # None for an input that is not used.
    inputs = [array if to is None else jax.device_put(array, to) for array, to in zip(arrays, shardings, strict=True)]
    loop = _Loop(inputs, donated)

    def values(program: jax.stages.Compiled) -> list[np.ndarray]:
        """On the host, so that the GPU need not hold two sets of gradients."""
        loop.restart()
        outputs = loop(program)[compared]
        return [np.array(each) for each in outputs if not jnp.issubdtype(each.dtype, jax.dtypes.extended)]

    largest = max(map(difference, *map(values, programs)), default=(0.0, 0.0))
    calls = int(np.clip(_SAMPLE_SECONDS / loop.seconds(programs[0], 1), 1, _MOST_CALLS))
    # In turns, so that a drifting clock slows both alike.
    rounds = [[loop.seconds(program, calls) for program in programs] for _ in range(_ROUNDS)]
    before, after = map(statistics.median, zip(*rounds, strict=True))
    return Measurement(before, after, *largest)
