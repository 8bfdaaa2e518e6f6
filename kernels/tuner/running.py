"""Runs an excerpt on the GPU, and times it."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fusednorm.kernels.compat import lowering_rules
from fusednorm.kernels.fuse import hook
from fusednorm.kernels.hlo import excerpts
from fusednorm.kernels.hlo.excerpts import Excerpt
from fusednorm.kernels.hlo.program import Program
from fusednorm.kernels.hlo.steps import Array
from fusednorm.kernels.ir.spec import Spec
from fusednorm.kernels.tuner import timers

_SAMPLES = 15
_FLUSHED_BYTES = 2**28  # Twice the largest L2 cache.


def load(excerpt: Excerpt, program: Program, device: Any) -> Callable[..., Sequence[jax.Array]]:
    """The excerpt, or that edit of it, as a function of flat arrays.

    JAX compiles only what it has traced. So it gets a stub of the same types, which the hook swaps for the program.
    """
    place, donated = jax.sharding.make_single_device_sharding(device), range(len(excerpt.updated))
    inputs, outputs = (
        [jax.ShapeDtypeStruct((array.type.size,), array.type.dtype, sharding=place) for array in arrays]
        for arrays in (excerpt.inputs, excerpt.outputs)
    )
    stub = jax.ffi.ffi_call("fusednorm_excerpt", outputs, input_output_aliases={index: index for index in donated})
    with jax.default_device(device):
        lowered = jax.jit(lambda *arrays: stub(*arrays), donate_argnums=donated).lower(*inputs)
        lowering_rules.annotate(lowered.compiler_ir().operation, hook.STAMP, hook.stamp(device, Spec(())))  # type: ignore[union-attr]
        return hook.compiled_through(
            lowered, lambda own, _: excerpts.in_place_of(own, program), timers.COMPILER_OPTIONS
        )


class Runner:
    def __init__(self, function: Callable[..., Sequence[jax.Array]], arrays: list[jax.Array], excerpt: Excerpt) -> None:
        self._function, self._arrays, self._excerpt = function, arrays, excerpt

    def _prepared(self) -> Callable[[], Sequence[jax.Array]]:
        """One call, with its own copies of the arrays that it updates."""
        count = len(self._excerpt.updated)
        arrays = jax.block_until_ready([*map(jnp.copy, self._arrays[:count]), *self._arrays[count:]])
        return lambda: jax.block_until_ready(self._function(*arrays))

    def results(self) -> dict[Array, jax.Array]:
        return dict(zip(self._excerpt.outputs, self._prepared()(), strict=True))

    def seconds(self, flush: Callable[[], object]) -> float:
        call = self._prepared()
        flush()
        return timers.device_time(call)


def race(runners: Sequence[Runner], device: Any) -> list[float]:
    """The median of each one's time on the device. They take turns, and each call starts with a cold cache."""
    with jax.default_device(device):
        filler = jnp.zeros(_FLUSHED_BYTES // 4, jnp.uint32)
    rounds = [[each.seconds(lambda: filler.max().block_until_ready()) for each in runners] for _ in range(_SAMPLES)]
    return list(map(statistics.median, zip(*rounds, strict=True)))
