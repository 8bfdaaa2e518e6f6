"""A program's f32 sums over its tiles: in registers as far as those go, and then in shared memory."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from fusednorm.kernels.backends.pallas.plans import Chunk, Schedule
from fusednorm.kernels.backends.pallas.tiles import Ref, Tile

Held = dict[tuple[str, Chunk], jax.Array]  # The sums in registers, which the loop over tiles carries.
_FOLD = "fold"


def scratch(schedule: Schedule) -> dict[str, Any]:
    names = (*schedule.summed_in_shared, _FOLD) if schedule.folds_rows else schedule.summed_in_shared
    return {name: plgpu.SMEM((schedule.tile_rows, schedule.padded_width), jnp.float32) for name in names}


def _apart(chunk: Chunk) -> Chunk:
    """The chunk's place in shared memory. Chunks don't overlap there, or some sums would get a term twice."""
    return Chunk(chunk.start + chunk.overlap, chunk.size)


class RunningSums:
    """A program's sums. The barriers that Pallas puts round each store order the threads' use of shared memory."""

    def __init__(self, tile: Tile, refs: dict[str, Ref], shared: dict[str, Ref]) -> None:
        self._tile, self._refs, self._shared = tile, refs, shared

    def start(self) -> Held:
        held, tile = {}, self._tile
        for name, chunk in itertools.product(tile.schedule.summed, tile.schedule.chunks):
            if name in self._shared:
                tile.store(self._shared[name], _apart(chunk), tile.zeros(chunk))
            else:
                held[name, chunk] = tile.zeros(chunk)
        return held

    def add(self, held: Held, chunk: Chunk, terms: dict[str, jax.Array], is_last: jax.Array | bool) -> Held:
        """Adds a tile's terms. After the program's last tile, it also writes each sum out as one row."""
        totals = {}
        for name, term in terms.items():
            if name in self._shared:
                totals[name] = self._tile.load(self._shared[name], _apart(chunk)) + term
                self._tile.store(self._shared[name], _apart(chunk), totals[name])
            else:
                totals[name] = held[name, chunk] + term

        # If nothing used the sums until the loop ended, both LLVM and ptxas would put their additions off until the
        # end of the tile, and the terms would spill while they waited.
        @pl.when(is_last)
        def _() -> None:
            for name, total in totals.items():
                self._tile.store(self._refs[name], chunk, self._sum_rows(total, chunk))

        return held | {(name, chunk): total for name, total in totals.items() if name not in self._shared}

    def _sum_rows(self, total: jax.Array, chunk: Chunk) -> jax.Array:
        if _FOLD not in self._shared:
            return total.sum(0)
        self._tile.store(self._shared[_FOLD], _apart(chunk), total)
        return self._tile.sum_rows(self._shared[_FOLD], _apart(chunk))
