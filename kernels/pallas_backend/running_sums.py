"""A program's f32 sums over its tiles: in registers as far as those go, and then in shared memory."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from fusednorm.kernels.pallas_backend.plans import Chunk, Schedule
from fusednorm.kernels.pallas_backend.tiles import Ref, Tile

Held = dict[tuple[str, Chunk], jax.Array]  # The sums in registers, which the loop over tiles carries.
_FOLD = "fold"


def scratch(schedule: Schedule) -> dict[str, Any]:
    names = schedule.summed_in_shared + (_FOLD,) * schedule.folds_rows
    return {name: plgpu.SMEM((schedule.tile_rows, schedule.padded_width), jnp.float32) for name in names}


def _apart(chunk: Chunk) -> Chunk:
    """Its place in shared memory, where an overlap would be added to twice."""
    return Chunk(chunk.start + chunk.overlap, chunk.size)


class RunningSums:
    """Pallas puts a barrier on each side of a store, which is what orders the threads' use of the shared ones."""

    def __init__(self, tile: Tile, shared: dict[str, Ref]) -> None:
        self._tile, self._shared = tile, shared
        self._parts = [(name, chunk) for name in tile.schedule.summed for chunk in tile.schedule.chunks]

    def start(self) -> Held:
        held = {}
        for name, chunk in self._parts:
            if name in self._shared:
                self._tile.store(self._shared[name], _apart(chunk), self._tile.zeros(chunk))
            else:
                held[name, chunk] = self._tile.zeros(chunk)
        return held

    def add(self, held: Held, name: str, chunk: Chunk, term: jax.Array) -> Held:
        total = self._read(held, name, chunk) + term
        if name not in self._shared:
            return held | {(name, chunk): total}
        self._tile.store(self._shared[name], _apart(chunk), total)
        return held

    def write(self, held: Held, refs: dict[str, Ref]) -> None:
        """Each sum, as one row."""
        for name, chunk in self._parts:
            total = self._read(held, name, chunk)
            if _FOLD in self._shared:
                self._tile.store(self._shared[_FOLD], _apart(chunk), total)
                self._tile.store(refs[name], chunk, self._tile.sum_rows(self._shared[_FOLD], _apart(chunk)))
            else:
                self._tile.store(refs[name], chunk, total.sum(0))

    def _read(self, held: Held, name: str, chunk: Chunk) -> jax.Array:
        return self._tile.load(self._shared[name], _apart(chunk)) if name in self._shared else held[name, chunk]
