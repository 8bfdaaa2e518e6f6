"""Triton helpers that move tiles between memory and registers.

A tile is a tuple of `c.blocks` blocks, each `c.tile_rows` x `c.block`, side by side. Tensors must have power-of-two
sizes, so this is how a width of 5120 pays for 5 x 1024 lanes instead of 8192. A block is a tuple of the array's pieces.

`c` holds the launch's constants and `a` one array's. `n` has the sizes that arrive at run time, so that a new number of
rows needs no new kernel. `at` is the tile's first row, its first column, and `n`.
"""

import triton
import triton.language as tl

from fusednorm.kernels.backends.triton.codegen.elementary import narrow


@triton.jit
def run_time_sizes(sizes: tl.tuple, c: tl.constexpr) -> tl.tuple:
    """What a `Scaled` constant is multiplied by. Rows come in units, so that the compiler knows their alignment."""
    n = (tl.cast(sizes[0], c.row_dtype) * c.row_unit,)
    for i in tl.static_range(1, len(sizes)):
        n += (tl.cast(sizes[i], tl.int32),)
    return n


@triton.jit
def _value(scaled: tl.constexpr, n: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    value = tl.cast(scaled.factor, dtype)
    for i in tl.static_range(len(scaled.by)):
        value *= n[scaled.by[i]].to(dtype)
    return value


@triton.jit
def coordinate(axis: tl.constexpr, n: tl.tuple) -> tl.tensor:
    """This program's index along one axis of the work. The grid is flat, since CUDA's other axes end at 65,535."""
    index = tl.program_id(0).to(tl.uint32) // _value(axis.period, n, tl.uint32)
    if not axis.is_outermost:
        index %= _value(axis.size, n, tl.uint32)
    if axis.is_reversed:
        index = _value(axis.size, n, tl.uint32) - 1 - index
    return index.to(tl.int32)


@triton.jit
def rows_inside(at: tl.tuple, c: tl.constexpr) -> tl.tensor:
    row, _, n = at
    return row + tl.arange(0, c.tile_rows)[:, None] < n[0]


@triton.jit
def columns_inside(at: tl.tuple, index: tl.constexpr, c: tl.constexpr, turns: tl.constexpr = 1) -> tl.tensor:
    return (at[1] + index * c.block) * turns + tl.arange(0, c.block * turns)[None, :] < c.width * turns


@triton.jit
def _corner(array: tl.tensor, a: tl.constexpr, at: tl.tuple, c: tl.constexpr) -> tl.tensor:
    """The address of a tile's first element, in 64-bit arithmetic. Offsets within a tile seldom need that."""
    row, column, n = at
    for axis in tl.static_range(len(c.groups)):
        array += coordinate(c.groups[axis], n).to(tl.int64) * _value(a.groups[axis], n, tl.int64)
    down, across = _value(a.row, n, tl.int64), _value(a.column, n, tl.int64) * a.turns
    array += a.start + tl.cast(row, tl.int64) * down
    return array + tl.cast(column, tl.int64) * across if a.repeated == 1 else array


@triton.jit
def _place(
    a: tl.constexpr, at: tl.tuple, height: tl.constexpr, index: tl.constexpr, first: tl.constexpr, c: tl.constexpr
) -> tl.tuple:
    """A block's offsets and mask, for the pieces that take turns from `first` on. A constant mask costs nothing."""
    rows = tl.arange(0, height)[:, None].to(c.offset_dtype)
    columns = first * c.width + index * c.block * a.turns + tl.arange(0, c.block * a.turns if a.is_wide else 1)[None, :]
    if a.repeated > 1:
        columns = (at[1] + columns) // a.repeated
    offsets = rows * _value(a.row, at[2], c.offset_dtype) + columns.to(c.offset_dtype) * _value(
        a.column, at[2], c.offset_dtype
    )
    inside = tl.full(offsets.shape, True, tl.int1)
    if height > 1 and c.is_ragged:
        inside &= rows_inside(at, c)
    if a.is_wide and index >= c.whole_blocks:
        inside &= columns_inside(at, index, c, a.turns)
    return offsets, inside


@triton.jit
def _place_of_scales(a: tl.constexpr, at: tl.tuple, index: tl.constexpr, c: tl.constexpr) -> tl.tuple:
    """A block's offsets and mask in a result that has one number for several columns, and is that much narrower."""
    rows = tl.arange(0, c.tile_rows)[:, None].to(tl.int64)
    columns = (at[1] + index * c.block) // a.repeated + tl.arange(0, c.block // a.repeated)[None, :]
    offsets = rows * _value(a.row, at[2], tl.int64) + columns.to(tl.int64) * _value(a.column, at[2], tl.int64)
    inside = tl.full(offsets.shape, True, tl.int1)
    if c.is_ragged:
        inside &= rows_inside(at, c)
    if index >= c.whole_blocks:
        inside &= columns < c.width // a.repeated
    return offsets, inside


@triton.jit
def _apart(values: tl.tensor, turns: tl.constexpr) -> tl.tuple:
    if turns == 1:
        pieces = (values,)
    else:
        even, odd = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))
        evens, odds, pieces = _apart(even, turns // 2), _apart(odd, turns // 2), ()
        for i in tl.static_range(turns // 2):
            pieces += (evens[i], odds[i])
    return pieces


@triton.jit
def _together(pieces: tl.tuple, first: tl.constexpr, step: tl.constexpr, turns: tl.constexpr) -> tl.tensor:
    if turns == 1:
        values = pieces[first]
    else:
        pairs = tl.join(
            _together(pieces, first, 2 * step, turns // 2), _together(pieces, first + step, 2 * step, turns // 2)
        )
        values = tl.reshape(pairs, (pairs.shape[0], 2 * pairs.shape[1]))
    return values


@triton.jit
def load(array: tl.tensor, a: tl.constexpr, at: tl.tuple, eviction: tl.constexpr, c: tl.constexpr) -> tl.tuple:
    """A tile, with zeros past the array's edges.

    An array that all rows share is loaded for each, or as one row, whichever gets the activations' layout in registers.
    Any other layout would cost a trip through shared memory, which is more than loading a row again from cache.
    """
    height: tl.constexpr = 1 if a.is_one_row else c.tile_rows
    start, tile = _corner(array, a, at, c), ()
    for i in tl.static_range(c.blocks):
        block = ()
        for first in tl.static_range(0, a.pieces, a.turns):
            offsets, inside = _place(a, at, height, i, first, c)
            block += _apart(tl.load(start + offsets, inside, other=0.0, eviction_policy=eviction), a.turns)
        tile += (block,)
    return tile


@triton.jit
def store(array: tl.tensor, a: tl.constexpr, at: tl.tuple, tile: tl.tuple, c: tl.constexpr) -> None:
    height: tl.constexpr = tile[0][0].shape[0]
    start = _corner(array, a, at, c)
    for i in tl.static_range(c.blocks if a.is_wide else 1):
        for first in tl.static_range(0, a.pieces, a.turns):
            offsets, inside = _place(a, at, height, i, first, c) if a.repeated == 1 else _place_of_scales(a, at, i, c)
            if not a.is_wide and c.segment < c.width:  # The first segment stores it for all.
                inside &= at[1] == 0
            places = start + offsets
            if a.gaps[first] != 0:
                places += a.gaps[first]
            tl.store(places, narrow(_together(tile[i], first, 1, a.turns), array.dtype.element_ty), inside)
