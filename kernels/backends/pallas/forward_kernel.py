"""The forward: y = (total - mean) * rstd * (scale + scale_offset) + bias, where total = x + residual.

Each tile has its own program, and stays in registers from its one load to its store. The many programs on an SM keep
loads in flight, so nothing goes through shared memory.
"""

from typing import Any

import jax
import jax.numpy as jnp

from fusednorm.kernels.backends.pallas.plans import Chunk, Schedule
from fusednorm.kernels.backends.pallas.statistics import moments
from fusednorm.kernels.backends.pallas.tiles import Ref, Share, Tile


def scratch(schedule: Schedule) -> dict[str, Any]:
    return {}


def kernel(schedule: Schedule, program: jax.Array, refs: dict[str, Ref], shared: dict[str, Any]) -> None:
    norm, tile, share = schedule.call.norm, Tile(schedule), Share(schedule, program)

    def normalize_tile(step: jax.Array, _: None) -> None:
        rows = share.rows(step)
        at = {name: tile.window(ref, rows) for name, ref in refs.items()}

        def load_total(chunk: Chunk) -> jax.Array:
            x = tile.load(at["x"], chunk)
            return _round_to(x + tile.load(at["residual"], chunk), at["total"]) if "residual" in at else x

        # Every load is on its way before the first store, which would hold the later ones back.
        totals = {chunk: load_total(chunk) for chunk in schedule.chunks}
        row = moments(tile, totals.__getitem__)
        for chunk, total in totals.items():
            y = row.standardize(tile, total, chunk)
            if norm.round_before_scale:
                y = _round_to(y, at["y"])
            if "scale" in at:
                y *= tile.load_gain(at["scale"], chunk)
            if "bias" in at:
                y += tile.load(at["bias"], chunk)
            tile.store(at["y"], chunk, y)
            if "total" in at:
                tile.store(at["total"], chunk, total)

    share.loop(normalize_tile)


def _round_to(value: jax.Array, ref: Ref) -> jax.Array:
    return value.astype(ref.dtype).astype(jnp.float32)
