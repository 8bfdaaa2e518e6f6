"""Runs two compiled versions of a program, and compares their times and values."""

import contextlib
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fusednorm.kernels import compat
from fusednorm.kernels.report.figures import Measurement

_ROUNDS = 9
_SAMPLE_SECONDS = 0.05  # Long enough that the wait at its end is a small part.
_MOST_CALLS = 200


def cotangent(aval: Any, seed: int) -> np.ndarray:
    """A random cotangent, since a norm's gradient can vanish for ones, or for its own result."""
    return np.asarray(np.random.default_rng(seed).standard_normal(aval.shape, np.float32), aval.dtype)


@contextlib.contextmanager
def _parked(arrays: Sequence[Any]) -> Iterator[list[Any]]:
    """Gives those arrays on the host, and frees the user's own meanwhile, since a training state may fill the GPU.

    JAX can't refill a deleted array. So those of one type all point to the first of them, until they get their own
    values back.
    """
    on_host = {id(each): np.array(each) for each in arrays if isinstance(each, jax.Array) and not _is_small(each)}
    first: dict[tuple, jax.Array] = {}
    freed: dict[int, Any] = {}
    try:
        for array in (each for each in arrays if id(each) in on_host):
            if (
                kept := first.setdefault((array.shape, array.dtype, array.format, array.committed), array)
            ) is not array:
                freed[id(array)] = array
                compat.point_at(array, kept)
        yield [on_host.get(id(array), array) for array in arrays]
    finally:
        for key, array in freed.items():
            with contextlib.nullcontext() if array.committed else jax.default_device(array.device):
                compat.point_at(array, jax.device_put(on_host[key], array.format if array.committed else None))


def _is_small(array: jax.Array) -> bool:
    """Whether it is a random key or a weakly typed number, which NumPy can't hold."""
    return jnp.issubdtype(array.dtype, jax.dtypes.extended) or jax.typeof(array).weak_type


class _Loop:
    """Calls programs again and again. As in a training loop, a result takes the place of an input that was donated."""

    def __init__(self, inputs: Sequence[Any], shardings: Sequence[Any], donated: Mapping[int, Any]) -> None:
        """`donated` has the first values of those inputs."""
        self._shardings, self._donated = shardings, donated
        self._inputs: list[Any] = [
            None if index in donated else self._placed(index, each) for index, each in enumerate(inputs)
        ]
        self._sources: dict[jax.stages.Compiled, dict[int, int | None]] = {}

    def _placed(self, index: int, array: Any) -> Any:
        return jax.device_put(array, self._shardings[index], may_alias=index not in self._donated)

    def empty(self) -> None:
        self._inputs = [None if index in self._donated else each for index, each in enumerate(self._inputs)]

    def restart(self) -> None:
        self.empty()
        for index, values in self._donated.items():
            self._inputs[index] = self._placed(index, values)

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
            self._inputs[index] = self._placed(index, self._donated[index]) if source is None else outputs[source]
        return outputs

    def seconds(self, program: jax.stages.Compiled, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            self(program)
        jax.block_until_ready(self(program))
        return (time.perf_counter() - start) / calls


def difference(before: np.ndarray, after: np.ndarray) -> tuple[float, float]:
    """The largest difference, and the size of `before`. A NaN or an infinity in only one is infinitely far."""
    wide = np.complex128 if np.iscomplexobj(before) else np.float64 if before.itemsize > 2 else np.float32
    before, after = before.astype(wide), after.astype(wide)
    differs = (before != after) & ~(np.isnan(before) & np.isnan(after))
    gaps = np.nan_to_num(np.abs(before[differs] - after[differs]), nan=np.inf, posinf=np.inf)
    return float(gaps.max(initial=0)), float(np.abs(before[np.isfinite(before)]).max(initial=0))


def measure(
    programs: Sequence[jax.stages.Compiled], arrays: Sequence[Any], compared: slice, donated: Sequence[int] = ()
) -> Measurement:
    """Times them by the wall clock, which sees launches as a training loop does. `compared` selects outputs."""
    with _parked([arrays[index] for index in donated]) as parked:
        loop = _Loop(arrays, programs[0].input_shardings[0], dict(zip(donated, parked, strict=True)))
        try:
            return _measured(loop, programs, compared)
        finally:
            loop.empty()


def _measured(loop: _Loop, programs: Sequence[jax.stages.Compiled], compared: slice) -> Measurement:
    def values(program: jax.stages.Compiled) -> list[np.ndarray]:
        """Its results on the host, so that the GPU need not hold two sets of gradients."""
        loop.restart()
        outputs = loop(program)[compared]
        return [np.array(each) for each in outputs if not jnp.issubdtype(each.dtype, jax.dtypes.extended)]

    largest = max(map(difference, *map(values, programs)), default=(0.0, 0.0))
    calls = int(np.clip(_SAMPLE_SECONDS / loop.seconds(programs[0], 1), 1, _MOST_CALLS))
    # In turns, so that a drifting clock slows both alike.
    rounds = [[loop.seconds(program, calls) for program in programs] for _ in range(_ROUNDS)]
    before, after = map(statistics.median, zip(*rounds, strict=True))
    return Measurement(before, after, *largest)
