"""The backward kernel. With g = dy * scale:

    dx = rstd * (g - mean(g) - xhat * mean(g * xhat)) + dtotal      RMSNorm has no mean(g)
    dscale = sum over rows of dy * xhat
    dbias = sum over rows of dy

A few programs on each SM walk over all the tiles, keeping their share of dscale and dbias in registers, so the result
is deterministic and needs no atomics. Rows too wide for that first get their statistics from a kernel of their own,
and then each program takes one segment of the columns.
"""

import triton
import triton.language as tl

from fusednorm.kernels.triton_backend.statistics import (
    add_sums,
    column_sums,
    no_sums,
    row_statistics,
    standardize,
    tile_sums,
)
from fusednorm.kernels.triton_backend.tiles import (
    coordinate,
    corner,
    load,
    load_scale,
    plus,
    rows_inside,
    run_time_sizes,
    store,
    times,
    zeros,
)

STATISTICS = tl.constexpr(5)  # As many as `row_statistics` returns.


@triton.jit
def _afresh(tile: tl.tuple, after: tl.tensor, c: tl.constexpr) -> tl.tuple:
    """The same values, times a 1 that the compiler can't see through until it has `after`.

    It must then widen them again, and so holds 16-bit pairs while the sums are exchanged instead of all that it derived
    from them. That saves two registers an element.
    """
    if c.recompute:
        one = tl.minimum(tl.abs(after) + 1, 1.0).to(tile[0].dtype)  # The minimum ignores a NaN.
        fresh = ()
        for i in tl.static_range(c.blocks):
            fresh += (tile[i] * one,)
        tile = fresh
    return tile


@triton.jit
def _held_sums(source: tl.tuple, shift: tl.tensor, c: tl.constexpr) -> tl.tuple:
    x, dy, gain = source
    if shift is not None:
        x, dy = _afresh(x, shift, c), _afresh(dy, shift, c)
    return tile_sums(x, times(dy, gain, c), shift, 0, c)


@triton.jit
def _looped_sums(source: tl.tuple, shift: tl.tensor, c: tl.constexpr) -> tl.tuple:
    x, scale, dy, row, n = source
    sums = no_sums(c)
    for column in range(0, c.width, c.segment):
        g = times(load(dy, c.dy, row, column, n, c), load_scale(scale, row, column, n, c), c)
        sums = add_sums(sums, tile_sums(load(x, c.x, row, column, n, c), g, shift, column, c))
    return sums


@triton.jit
def _statistic(statistics: tl.tensor, row: tl.tensor, index: tl.constexpr, n: tl.tuple, c: tl.constexpr) -> tl.tensor:
    rows = tl.arange(0, c.tile_rows)[:, None].to(c.offset_dtype)
    return corner(statistics, c.statistics, row, index, n, c) + rows * c.statistics.row.factor


@triton.jit
def fusednorm_statistics(
    row_units: tl.tensor,
    row_programs: tl.tensor,
    x: tl.tensor,
    scale: tl.tensor,
    dy: tl.tensor,
    statistics: tl.tensor,
    c: tl.constexpr,
) -> None:
    n = run_time_sizes(row_units, row_programs, c)
    row = coordinate(c.row_programs, n).to(c.row_dtype) * c.tile_rows
    found = row_statistics(_looped_sums, (x, scale, dy, row, n), c)
    for i in tl.static_range(STATISTICS):
        tl.store(_statistic(statistics, row, i, n, c), found[i], rows_inside(row, n, c))


@triton.jit
def _store_column_sums(
    array: tl.tensor,
    strides: tl.constexpr,
    program: tl.tensor,
    column: tl.tensor,
    tile: tl.tuple,
    n: tl.tuple,
    c: tl.constexpr,
) -> None:
    sums = ()
    for i in tl.static_range(c.blocks):
        sums += (column_sums(tile[i]),)
    store(array, strides, program, column, sums, n, c)


@triton.jit
def fusednorm_backward(
    row_units: tl.tensor,
    row_programs: tl.tensor,
    x: tl.tensor,
    scale: tl.tensor,
    dy: tl.tensor,
    dtotal: tl.tensor,
    statistics: tl.tensor,
    dx: tl.tensor,
    dresidual: tl.tensor,
    dscale: tl.tensor,
    dbias: tl.tensor,
    c: tl.constexpr,
) -> None:
    n = run_time_sizes(row_units, row_programs, c)
    program = coordinate(c.row_programs, n).to(c.row_dtype)
    column = coordinate(c.column_programs, n) * c.segment
    if not c.scale_by_row:
        shared_gain = load_scale(scale, 0, column, n, c)
    dscale_sum, dbias_sum = zeros(c), zeros(c)

    for row in tl.range(program * c.tile_rows, n[1], n[2].to(c.row_dtype) * c.tile_rows, num_stages=c.stages):
        x_tile, dy_tile = load(x, c.x, row, column, n, c), load(dy, c.dy, row, column, n, c)
        if c.dtotal is not None and c.stages == 1:
            dtotal_tile = load(dtotal, c.dtotal, row, column, n, c)
        gain = load_scale(scale, row, column, n, c) if c.scale_by_row else shared_gain

        if c.statistics is None:
            found = row_statistics(_held_sums, (x_tile, dy_tile, gain), c)
        else:
            found = ()
            for i in tl.static_range(STATISTICS):
                found += (tl.load(_statistic(statistics, row, i, n, c), rows_inside(row, n, c), other=0.0),)
        shift, mean_d, rstd, mean_g, mean_g_xhat = found
        if c.is_ragged:  # With epsilon 0, a row of padding has an infinite rstd.
            rstd = tl.where(rows_inside(row, n, c), rstd, 0.0)
        xhat = standardize(_afresh(x_tile, rstd, c), (shift, mean_d, rstd), c)
        dy_tile = _afresh(dy_tile, rstd, c)
        g = times(dy_tile, gain, c)

        dx_tile = ()
        for i in tl.static_range(c.blocks):
            centered = g[i] - mean_g if c.center else g[i]
            dx_tile += (rstd * (centered - xhat[i] * mean_g_xhat),)
        if c.dtotal is not None:
            if c.stages > 1:  # It has been prefetched to shared memory, where it takes no registers.
                dtotal_tile = load(dtotal, c.dtotal, row, column, n, c)
            dx_tile = plus(dx_tile, dtotal_tile, c)
        if c.dx is not None:
            store(dx, c.dx, row, column, dx_tile, n, c)
        if c.dresidual is not None:
            store(dresidual, c.dresidual, row, column, dx_tile, n, c)

        if c.sums_dscale:
            dscale_sum = plus(dscale_sum, times(dy_tile, xhat, c), c)
        elif c.dscale is not None:
            store(dscale, c.dscale, row, column, times(dy_tile, xhat, c), n, c)
        if c.sums_dbias:
            dbias_sum = plus(dbias_sum, dy_tile, c)
        elif c.dbias is not None:
            store(dbias, c.dbias, row, column, dy_tile, n, c)

    if c.sums_dscale:
        _store_column_sums(dscale, c.dscale, program, column, dscale_sum, n, c)
    if c.sums_dbias:
        _store_column_sums(dbias, c.dbias, program, column, dbias_sum, n, c)
