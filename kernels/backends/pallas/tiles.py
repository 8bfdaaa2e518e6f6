"""A program's view of its work: which rows are its own, and how their values are spread over its threads."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from fusednorm.kernels.backends.pallas.plans import THREADS, Chunk, Schedule
from fusednorm.kernels.compat import mosaic

Ref = Any
WARP = 32


class Rows(NamedTuple):
    start: jax.Array  # Of one tile.
    overlap: jax.Array | None  # How many of its rows the tile before had too. None where tiles divide the rows.


class Share:
    """One program's run of tiles. The last program gets the ragged tile too, so that no two write the same row."""

    def __init__(self, schedule: Schedule, program: jax.Array) -> None:
        self._schedule = schedule
        even, left = divmod(schedule.whole_tiles, schedule.programs_per_group)
        self._first = program * even + jnp.minimum(program, left)
        self.tiles: jax.Array | int = even
        if left:
            self.tiles += (program < left).astype(jnp.int32)
        if schedule.is_ragged:
            self.tiles += (program == schedule.programs_per_group - 1).astype(jnp.int32)

    def rows(self, step: jax.Array | int) -> Rows:
        schedule = self._schedule
        start = (self._first + step) * schedule.tile_rows
        if not schedule.is_ragged:
            return Rows(start, None)
        inside = jnp.minimum(start, schedule.geometry.rows - schedule.tile_rows)
        return Rows(inside, start - inside)

    def loop(self, body: Callable[[Any, Any], Any], carry: Any = None) -> Any:
        return body(0, carry) if self._schedule.most_tiles == 1 else lax.fori_loop(0, self.tiles, body, carry)


def _layout(rows: int, threads_per_row: int, vector: int) -> mosaic.Layout:
    """A layout in which neighbouring threads hold neighbouring vectors of a row. Any spare threads hold copies."""
    lanes = min(threads_per_row, WARP)
    rows = min(rows, THREADS // threads_per_row)
    rows_in_warp = min(rows, WARP // lanes)
    warps = rows // rows_in_warp * threads_per_row // lanes

    def copies(count: int) -> tuple[plgpu.Replicated, ...]:
        return (plgpu.Replicated(count),) if count > 1 else ()

    # The tiled axes are: warps down, warps across, lanes down, lanes across, and the vector.
    return mosaic.tiled_layout(
        ((rows, threads_per_row * vector), (rows_in_warp, lanes * vector), (vector,)),
        warp_dims=(*copies(THREADS // WARP // warps), -5, -4),
        lane_dims=(*copies(WARP // (rows_in_warp * lanes)), -3, -2),
    )


class Tile:
    """Moves chunks of (rows, columns) between memory and registers, and between those and one number for each row."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.rows = schedule.tile_rows
        self._layout = _layout(self.rows, schedule.plan.threads_per_row, schedule.vector)

    def window(self, ref: Ref, rows: Rows) -> Ref:
        """A tile's rows of `ref`. One with no rows of its own serves every tile as it is."""
        return ref.at[pl.ds(rows.start, self.rows)] if ref.ndim == 2 else ref

    def load(self, window: Ref, chunk: Chunk) -> jax.Array:
        columns = window.at[..., pl.ds(chunk.start, chunk.size)]
        if window.ndim == 2:
            return plgpu.load(columns, layout=self._layout, optimized=False).astype(jnp.float32)
        row = plgpu.load(columns, layout=self._layout.reduce(0), optimized=False).astype(jnp.float32)
        return self._broadcast(row, chunk, kept_axis=1)

    def load_gain(self, scale: Ref, chunk: Chunk) -> jax.Array:
        offset = self.schedule.call.norm.scale_offset
        return self.load(scale, chunk) + offset if offset else self.load(scale, chunk)

    def store(self, window: Ref, chunk: Chunk, value: jax.Array) -> None:
        mosaic.store(window.at[..., pl.ds(chunk.start, chunk.size)], value.astype(window.dtype))

    def sum_rows(self, window: Ref, chunk: Chunk) -> jax.Array:
        # Mosaic GPU sums at most 16 bytes a thread across warps, so this reads f32 four at a time.
        layout = _layout(self.rows, self.schedule.plan.threads_per_row, 4)
        return plgpu.load(window.at[:, pl.ds(chunk.start, chunk.size)], layout=layout, optimized=False).sum(0)

    def zeros(self, chunk: Chunk) -> jax.Array:
        return plgpu.layout_cast(jnp.zeros((self.rows, chunk.size), jnp.float32), self._layout)

    def row_zeros(self) -> jax.Array:
        return plgpu.layout_cast(jnp.zeros((self.rows,), jnp.float32), self._layout.reduce(1))

    def spread(self, per_row: jax.Array, chunk: Chunk) -> jax.Array:
        return self._broadcast(per_row, chunk, kept_axis=0)

    def new_columns(self, value: jax.Array, chunk: Chunk) -> jax.Array:
        """The value, with zeros in the columns that an earlier chunk had."""
        return self._zero_before(value, chunk.overlap, axis=1) if chunk.overlap else value

    def new_rows(self, value: jax.Array, rows: Rows) -> jax.Array:
        """The value, with zeros in the rows that an earlier tile had."""
        return value if rows.overlap is None else self._zero_before(value, rows.overlap, axis=0)

    def strips(self, value: jax.Array) -> list[jax.Array]:
        """A chunk in pieces of one vector a thread, which add up with no traffic between threads."""
        strip = self.schedule.strip
        return [lax.slice(value, (0, at), (self.rows, at + strip)) for at in range(0, value.shape[1], strip)]

    def row_maxima(self, chunks: Iterable[jax.Array]) -> jax.Array:
        return functools.reduce(jnp.maximum, [strip for chunk in chunks for strip in self.strips(chunk)]).max(1)

    def _broadcast(self, value: jax.Array, chunk: Chunk, kept_axis: int) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(value, (self.rows, chunk.size), (kept_axis,)), self._layout)

    def _zero_before(self, value: jax.Array, first: jax.Array | int, axis: int) -> jax.Array:
        index = plgpu.broadcasted_iota(jnp.int32, value.shape, axis, layout=self._layout)
        return jnp.where(index >= first, value, 0.0)
