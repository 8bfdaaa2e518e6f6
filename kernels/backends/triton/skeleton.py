"""The one kernel that runs every region: the grid, the row loop, loads, stores and partial sums.

A forward program takes one tile of whole rows. Rows too wide for its registers come in segments, and are read once for
each exchange of sums and once more for the results.

In the backward, a few programs on each SM walk over all the tiles. They keep their share of each sum over rows in
registers, so the result is deterministic and needs no atomics. Rows too wide for that get their exchanges from a launch
of their own, and then each program takes one segment of the columns. The passes of a split reduction run that way too.
"""

import triton
import triton.language as tl

from fusednorm.kernels.backends.triton import statistics
from fusednorm.kernels.backends.triton.codegen.elementary import maximum, widen
from fusednorm.kernels.backends.triton.statistics import add, merged, no_sums, one_exchange, tile_sums
from fusednorm.kernels.backends.triton.tiles import columns_inside, coordinate, load, rows_inside, run_time_sizes, store

# When an input is loaded: once for all of a program's tiles, before a tile's exchanges, or after them.
_ONCE, _EARLY, _LATE = map(tl.constexpr, range(3))
# What a summed output keeps: a sum, a mean, the sum of squares about the mean before it (by Welford), a maximum,
# or a sum of squares. Both kinds of squares are stored packed, as `ir/rescaling.py` describes.
_SUM, _MEAN, _SPREAD, _MAX, _SQUARES = map(tl.constexpr, range(5))


@triton.jit
def _loaded(
    inputs: tl.tuple, tiles: tl.tuple, when: tl.constexpr, at: tl.tuple, eviction: tl.constexpr, c: tl.constexpr
) -> tl.tuple:
    """`tiles`, with the inputs that are due `when`. The others are zeros at first, which no formula reads."""
    new = ()
    for k in tl.static_range(len(inputs)):
        if c.inputs[k].when == when:
            new += (load(inputs[k], c.inputs[k], at, eviction if c.inputs[k].is_streamed else "", c),)
        elif tiles is not None:
            new += (tiles[k],)
        else:
            new += (((tl.full((1, 1), 0, inputs[k].dtype.element_ty),) * c.inputs[k].pieces,) * c.blocks,)
    return new


@triton.jit
def _each_block(
    function: tl.constexpr, tiles: tl.tuple, found: tl.tuple, after: tl.tensor, c: tl.constexpr
) -> tl.tuple:
    """Calls a generated function, on the inputs' pieces in the compute dtype.

    To save registers, 16-bit tiles may first have a 0 subtracted, which the compiler can't see through until it has
    `after`. It must then widen them again, and so holds them packed during an exchange instead of all that it derived.
    """
    results = ()
    for i in tl.static_range(c.blocks):
        block = ()
        for k in tl.static_range(len(tiles)):
            for piece in tl.static_range(c.inputs[k].pieces):
                value = tiles[k][i][piece]
                if after is not None and c.inputs[k].is_recomputed:
                    value -= tl.minimum(tl.abs(after), 0.0).to(value.dtype)  # The minimum ignores a NaN.
                if not c.inputs[k].stays_integer:
                    value = value != 0 if c.inputs[k].is_bool else widen(value, c.inputs[k], c)
                block += (value,)
        results += (function(block, found, c),)
    return results


@triton.jit
def _held_sums(
    terms: tl.constexpr,
    rows: tl.tuple,
    found: tl.tuple,
    factor: tl.tensor,
    shift: tl.tensor,
    r: tl.constexpr,
    c: tl.constexpr,
) -> tl.tuple:
    tiles, at = rows
    after = factor if shift is None else shift
    if after is None and len(found) > 0:
        after = found[len(found) - 1]
    return tile_sums(_each_block(terms, tiles, found, after, c), factor, shift, at, r, c)


@triton.jit
def _looped_sums(
    terms: tl.constexpr,
    rows: tl.tuple,
    found: tl.tuple,
    factor: tl.tensor,
    shift: tl.tensor,
    r: tl.constexpr,
    c: tl.constexpr,
) -> tl.tuple:
    inputs, first = rows
    sums = no_sums(r, c)
    for column in range(0, c.width, c.segment):
        at = (first[0], column, first[2])
        tiles = _loaded(inputs, None, _EARLY, at, c.read_again, c)
        sums = merged(sums, tile_sums(_each_block(terms, tiles, found, None, c), factor, shift, at, r, c), r)
    return sums


@triton.jit
def reduce_rows(terms: tl.constexpr, rows: tl.tuple, found: tl.tuple, r: tl.constexpr, c: tl.constexpr) -> tl.tuple:
    if c.segment >= c.width:
        new = one_exchange(_held_sums, terms, rows, found, r, c)
    else:
        new = one_exchange(_looped_sums, terms, rows, found, r, c)
    return new


@triton.jit
def _towards(value: tl.tensor, mean: tl.tensor, at: tl.tuple, c: tl.constexpr) -> tl.tensor:
    """How far this trip's value moves a running mean."""
    trips = at[0] // (at[2][1].to(c.row_dtype) * c.tile_rows) + 1
    return (value - mean) * (1 / trips.to(c.compute_dtype))


@triton.jit
def _finish_tile(
    results: tl.constexpr,
    tiles: tl.tuple,
    found: tl.tuple,
    outputs: tl.tuple,
    sums: tl.tuple,
    at: tl.tuple,
    c: tl.constexpr,
) -> tl.tuple:
    """Stores each result, or adds it to its running sums."""
    values = _each_block(results, tiles, found, found[len(found) - 1] if len(found) > 0 else None, c)
    new_sums = ()
    for k in tl.static_range(len(outputs)):
        tile = ()
        for i in tl.static_range(c.blocks if c.outputs[k].is_wide else 1):
            block = ()
            for piece in tl.static_range(c.outputs[k].pieces):
                value = values[i][c.outputs[k].first + piece]
                value = tl.broadcast_to(
                    value, (c.tile_rows, c.block // c.outputs[k].repeated if c.outputs[k].is_wide else 1)
                )
                if c.outputs[k].is_summed:
                    before = sums[len(new_sums)][i][piece]
                    if c.outputs[k].keeps == _MEAN:
                        value = _towards(value, before, at, c)
                    elif c.outputs[k].keeps == _SQUARES:
                        value *= value
                    elif c.outputs[k].keeps == _SPREAD:
                        last = sums[len(new_sums) - 1][i][piece]
                        value = (value - last) * (value - new_sums[len(new_sums) - 1][i][piece])
                    value = maximum(before, value) if c.outputs[k].keeps == _MAX else before + value
                    value = tl.where(rows_inside(at, c), value, before) if c.is_ragged else value
                block += (value,)
            tile += (block,)
        if c.outputs[k].is_summed:
            new_sums += (tile,)
        else:
            store(outputs[k], c.outputs[k], at, tile, c)
    return new_sums


@triton.jit
def _finish_by_blocks(
    results: tl.constexpr, arrays: tl.tuple, tiles: tl.tuple, found: tl.tuple, at: tl.tuple, c: tl.constexpr
) -> None:
    """Stores the results in fewer registers: each block's, before the next one's late inputs are loaded."""
    inputs, outputs = arrays
    for i in tl.static_range(c.blocks):
        here, block = (at[0], at[1] + i * c.block, at[2]), ()
        for k in tl.static_range(len(tiles)):
            block += ((tiles[k][i],),)
        block = _loaded(inputs, block, _LATE, here, c.read_last, c.each_block[i])
        _finish_tile(results, block, found, outputs, (), here, c.each_block[i])


@triton.jit
def _one_tile(
    reductions: tl.constexpr,
    results: tl.constexpr,
    arrays: tl.tuple,
    tiles: tl.tuple,
    sums: tl.tuple,
    at: tl.tuple,
    c: tl.constexpr,
) -> tl.tuple:
    inputs, outputs = arrays
    tiles = _loaded(inputs, tiles, _EARLY, at, c.read_last, c)
    found = reductions((tiles, at), c)
    if len(c.each_block) > 0:
        _finish_by_blocks(results, arrays, tiles, found, at, c)
    else:
        sums = _finish_tile(results, _loaded(inputs, tiles, _LATE, at, c.read_last, c), found, outputs, sums, at, c)
    return sums


@triton.jit
def _down(values: tl.tensor) -> tl.tensor:
    return tl.reduce(values, 0, add, keep_dims=True)


@triton.jit
def _merged_moments(means: tl.tensor, spreads: tl.tensor, at: tl.tuple, c: tl.constexpr) -> tl.tuple:
    """Each column's moments, from those of the tile's rows. The second sum makes a constant column's mean exact."""
    program, _, n = at
    step = n[1].to(c.row_dtype) * c.tile_rows
    counts = ((n[0] + step - 1 - program * c.tile_rows - tl.arange(0, c.tile_rows)[:, None]) // step).to(means.dtype)
    share = 1 / _down(counts)
    mean = _down(counts * means) * share
    mean += _down(counts * (means - mean)) * share
    return mean, _down(spreads + counts * (means - mean) * (means - mean))


@triton.jit
def _moments_again(
    results: tl.constexpr, arrays: tl.tuple, a: tl.constexpr, factor: tl.tensor, at: tl.tuple, c: tl.constexpr
) -> tl.tuple:
    """The mean and the squares that output `a` keeps, over this program's rows, with a factor for each column."""
    inputs, shared = arrays  # Triton 3.6 can't unpack nested tuples in one statement.
    program, column, n = at
    means = tl.full((c.tile_rows, c.block), 0, c.compute_dtype)
    squares = means
    for row in tl.range(program * c.tile_rows, n[0], n[1].to(c.row_dtype) * c.tile_rows, num_stages=1):
        here = (row, column, n)
        value = _each_block(results, _loaded(inputs, shared, _EARLY, here, "", c), (), None, c)[0][a.first] * factor
        moved = means + _towards(value, means, here, c) if a.keeps == _MEAN else means
        squares = tl.where(rows_inside(here, c), squares + (value - means) * (value - moved), squares)
        means = tl.where(rows_inside(here, c), moved, means)
    return _merged_moments(means, squares, at, c) if a.keeps == _MEAN else (_down(means), _down(squares))


@triton.jit
def _step(mean: tl.tensor, squares: tl.tensor, factor: tl.tensor, at: tl.tuple, c: tl.constexpr) -> tl.tensor:
    """What each column's factor is to be multiplied by."""
    ones = tl.full((1, c.block), 1, c.compute_dtype)
    step = tl.where(statistics.must_shrink(squares, factor, c), ones * (1 / c.limits.step), ones)
    if c.may_grow:
        grows = (squares < c.limits.least) & (factor >= 1) & statistics.may_step_up(mean, factor, c)
        step = tl.where(grows, ones * c.limits.step, step)
    return tl.where(columns_inside(at, 0, c), step, ones)


@triton.jit
def _has_a_step(step: tl.tensor) -> tl.tensor:
    """Whether any step is not 1. A reduction of so many tests in each thread would go through its stack."""
    return tl.reduce(tl.reduce(tl.abs(step - 1), 1, maximum), 0, maximum) > 0


@triton.jit
def _in_range(
    results: tl.constexpr,
    arrays: tl.tuple,
    a: tl.constexpr,
    mean: tl.tensor,
    squares: tl.tensor,
    at: tl.tuple,
    c: tl.constexpr,
) -> tl.tuple:
    """A slab's mean and packed squares. The slab is read again only if a column's overflowed or vanished."""
    factor = tl.full((1, c.block), 1, c.compute_dtype)
    step = _step(mean, squares, factor, at, c)
    if _has_a_step(step):
        while _has_a_step(step):
            factor *= step
            new = _moments_again(results, arrays, a, factor, at, c)
            mean, squares = tl.where(step == 1, mean, new[0]), tl.where(step == 1, squares, new[1])
            step = _step(mean, squares, factor, at, c)
        mean, squares = mean / factor, statistics.packed(squares, factor)
    return mean, squares


@triton.jit
def _store_sums(
    results: tl.constexpr, arrays: tl.tuple, outputs: tl.tuple, sums: tl.tuple, at: tl.tuple, c: tl.constexpr
) -> None:
    """Stores one row for each program. Only a split reduction keeps moments, in tiles of one block and piece."""
    for s in tl.static_range(len(c.summed)):
        if c.outputs[c.summed[s]].keeps == _MEAN:
            mean, squares = _merged_moments(sums[s][0][0], sums[s + 1][0][0], at, c)
            mean, squares = _in_range(results, arrays, c.outputs[c.summed[s]], mean, squares, at, c)
            store(outputs[c.summed[s]], c.outputs[c.summed[s]], at, ((mean,),), c)
            store(outputs[c.summed[s + 1]], c.outputs[c.summed[s + 1]], at, ((squares,),), c)
        elif c.outputs[c.summed[s]].keeps == _SQUARES:
            mean, squares = tl.full((1, c.block), 0, c.compute_dtype), _down(sums[s][0][0])
            mean, squares = _in_range(results, arrays, c.outputs[c.summed[s]], mean, squares, at, c)
            store(outputs[c.summed[s]], c.outputs[c.summed[s]], at, ((squares,),), c)
        elif c.outputs[c.summed[s]].keeps != _SPREAD:
            tile = ()
            for i in tl.static_range(len(sums[s])):
                block = ()
                for piece in tl.static_range(len(sums[s][i])):
                    if c.outputs[c.summed[s]].keeps == _SUM:
                        block += (_down(sums[s][i][piece]),)
                    else:
                        block += (tl.reduce(sums[s][i][piece], 0, maximum, keep_dims=True),)
                tile += (block,)
            store(outputs[c.summed[s]], c.outputs[c.summed[s]], at, tile, c)


@triton.jit
def run(
    reductions: tl.constexpr,
    results: tl.constexpr,
    inputs: tl.tuple,
    outputs: tl.tuple,
    sizes: tl.tuple,
    c: tl.constexpr,
) -> None:
    n = run_time_sizes(sizes, c)
    program = coordinate(c.row_programs, n).to(c.row_dtype)
    first_row, column = program * c.tile_rows, coordinate(c.column_programs, n) * c.segment
    if c.is_persistent:
        shared, sums = _loaded(inputs, None, _ONCE, (tl.cast(0, c.row_dtype), column, n), "", c), ()
        for s in tl.static_range(len(c.summed)):
            zeros = tl.full((c.tile_rows, c.block if c.outputs[c.summed[s]].is_wide else 1), 0, c.compute_dtype)
            if c.outputs[c.summed[s]].keeps == _MAX:
                zeros -= float("inf")
            sums += (((zeros,) * c.outputs[c.summed[s]].pieces,) * (c.blocks if c.outputs[c.summed[s]].is_wide else 1),)
        for row in tl.range(first_row, n[0], n[1].to(c.row_dtype) * c.tile_rows, num_stages=c.stages):
            at = ((n[0] - 1) // c.tile_rows * c.tile_rows - row if c.is_reversed else row, column, n)
            sums = _one_tile(reductions, results, (inputs, outputs), shared, sums, at, c)
        _store_sums(results, (inputs, shared), outputs, sums, (program, column, n), c)
    elif c.segment >= c.width:
        _one_tile(reductions, results, (inputs, outputs), None, (), (first_row, column, n), c)
    else:
        found = reductions((inputs, (first_row, column, n)), c)
        for start in range(0, c.stored_width, c.segment):
            at = (first_row, start, n)
            _finish_tile(results, _loaded(inputs, None, _EARLY, at, c.read_last, c), found, outputs, (), at, c)
