"""The backward. With xhat = (x - mean) * rstd and g = dy * (scale + scale_offset):

    dx = dresidual = rstd * (g - mean(g) - xhat * mean(g * xhat)) + dtotal
    dscale = the sum over rows of dy * xhat
    dbias = the sum over rows of dy

A few persistent programs each work through a run of tiles, and write one row of each sum at the end. Those sums take
most of the registers, so a tile waits in shared memory and is read twice: once for its means, once for its results.
"""

import functools
from typing import Any

import jax

from fusednorm.kernels.backends.pallas import prefetch, running_sums
from fusednorm.kernels.backends.pallas.plans import Chunk, Schedule
from fusednorm.kernels.backends.pallas.statistics import moments
from fusednorm.kernels.backends.pallas.tiles import WARP, Ref, Share, Tile


def scratch(schedule: Schedule) -> dict[str, Any]:
    return {"prefetch": prefetch.scratch(schedule), "sums": running_sums.scratch(schedule)}


def kernel(schedule: Schedule, program: jax.Array, refs: dict[str, Ref], shared: dict[str, Any]) -> None:
    tile, share = Tile(schedule), Share(schedule, program)
    ring = prefetch.Ring(tile, share, refs, shared["prefetch"])
    sums = running_sums.RunningSums(tile, refs, shared["sums"])
    # RMSNorm's short rows, which lie within a warp, leave the registers to hold a tile, and so to read it once.
    is_held = not schedule.call.norm.center and schedule.plan.threads_per_row <= WARP and schedule.row_values <= 32
    once: Any = functools.cache if is_held else lambda function: function

    def differentiate_tile(step: jax.Array, held: running_sums.Held) -> running_sums.Held:
        rows = share.rows(step)
        at = {name: tile.window(ref, rows) for name, ref in refs.items()} | ring.wait(step)

        @once
        def load(name: str, chunk: Chunk) -> jax.Array:
            return tile.load(at[name], chunk)

        @once
        def g(chunk: Chunk) -> jax.Array:
            if "scale" not in at:
                return load("dy", chunk)
            # The 0 rounds it here. Whether the compiler contracts it into a later sum would depend on the row count.
            return load("dy", chunk) * tile.load_gain(at["scale"], chunk) + 0.0

        row = moments(tile, functools.partial(load, "x"), g)
        assert row.g_xhat_mean is not None
        for chunk in schedule.chunks:
            xhat, dy = row.standardize(tile, load("x", chunk), chunk), load("dy", chunk)
            dx = g(chunk) - xhat * tile.spread(row.g_xhat_mean, chunk)
            if row.g_mean is not None:
                dx -= tile.spread(row.g_mean, chunk)
            dx = row.times_rstd(tile, dx, chunk)
            if "dtotal" in at:
                dx += tile.load(at["dtotal"], chunk)

            values = {"dx": dx, "dresidual": dx, "dscale": dy * xhat, "dbias": dy}
            if terms := {name: tile.new_rows(values[name], rows) for name in schedule.summed}:
                held = sums.add(held, chunk, terms, is_last=step == share.tiles - 1)
            for name, value in values.items():
                if name in at and name not in terms:
                    tile.store(at[name], chunk, value)
        ring.refill(step)
        return held

    ring.start()
    share.loop(differentiate_tile, sums.start())
