"""Triton helpers that move tiles between memory and registers.

A tile is a tuple of `c.blocks` tensors, each `c.tile_rows` x `c.block`, side by side. Tensors must have power-of-two
sizes, so this is how a width of 5120 pays for 5 x 1024 lanes instead of 8192. `c` holds the launch's constants,
and `n` the sizes that arrive at run time, so that a new number of rows needs no new kernel.
"""

import triton
import triton.language as tl

_NO_HINT = tl.constexpr("")  # Triton 3.6 takes no bare string as a default.


@triton.jit
def run_time_sizes(row_units: tl.tensor, row_programs: tl.tensor, c: tl.constexpr) -> tl.tuple:
    """What a `Scaled` constant is multiplied by. Rows come in units, so that the compiler knows their alignment."""
    return tl.cast(1, tl.int32), tl.cast(row_units, c.row_dtype) * c.row_unit, tl.cast(row_programs, tl.int32)


@triton.jit
def _value(scaled: tl.constexpr, n: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    return n[scaled.by].to(dtype) * scaled.factor


@triton.jit
def coordinate(axis: tl.constexpr, n: tl.tuple) -> tl.tensor:
    """This program's index along one axis of the work. The grid is flat, since CUDA's other axes end at 65,535."""
    index = tl.program_id(0).to(tl.uint32) // _value(axis.period, n, tl.uint32)
    if not axis.is_outermost:
        index %= _value(axis.size, n, tl.uint32)
    return index.to(tl.int32)


@triton.jit
def rows_inside(row: tl.tensor, n: tl.tuple, c: tl.constexpr) -> tl.tensor:
    return row + tl.arange(0, c.tile_rows)[:, None] < n[1]


@triton.jit
def columns_inside(column: tl.tensor, index: tl.constexpr, c: tl.constexpr) -> tl.tensor:
    return column + index * c.block + tl.arange(0, c.block)[None, :] < c.width


@triton.jit
def corner(
    array: tl.tensor, strides: tl.constexpr, row: tl.tensor, column: tl.tensor, n: tl.tuple, c: tl.constexpr
) -> tl.tensor:
    """The address of a tile's first element, in 64-bit arithmetic. Offsets within a tile seldom need that."""
    for axis in tl.static_range(len(c.groups)):
        array += coordinate(c.groups[axis], n).to(tl.int64) * _value(strides.groups[axis], n, tl.int64)
    down, across = _value(strides.row, n, tl.int64), _value(strides.column, n, tl.int64)
    return array + tl.cast(row, tl.int64) * down + tl.cast(column, tl.int64) * across


@triton.jit
def _offsets(
    strides: tl.constexpr, height: tl.constexpr, index: tl.constexpr, n: tl.tuple, c: tl.constexpr
) -> tl.tensor:
    rows = tl.arange(0, height)[:, None].to(c.offset_dtype)
    columns = (index * c.block + tl.arange(0, c.block)[None, :]).to(c.offset_dtype)
    return rows * _value(strides.row, n, c.offset_dtype) + columns * _value(strides.column, n, c.offset_dtype)


@triton.jit
def _inside(
    row: tl.tensor, column: tl.tensor, height: tl.constexpr, index: tl.constexpr, n: tl.tuple, c: tl.constexpr
) -> tl.tensor:
    """A constant, which the compiler drops, wherever a block can't overhang."""
    inside = tl.full((height, c.block), True, tl.int1)
    if height > 1 and c.is_ragged:
        inside &= rows_inside(row, n, c)
    if index >= c.whole_blocks:
        inside &= columns_inside(column, index, c)
    return inside


@triton.jit
def _load_rows(
    array: tl.tensor,
    strides: tl.constexpr,
    row: tl.tensor,
    column: tl.tensor,
    height: tl.constexpr,
    n: tl.tuple,
    c: tl.constexpr,
    eviction: tl.constexpr = _NO_HINT,
) -> tl.tuple:
    start = corner(array, strides, row, column, n, c)
    tile = ()
    for i in tl.static_range(c.blocks):
        addresses = start + _offsets(strides, height, i, n, c)
        tile += (tl.load(addresses, _inside(row, column, height, i, n, c), other=0.0, eviction_policy=eviction),)
    return tile


@triton.jit
def load(
    array: tl.tensor,
    strides: tl.constexpr,
    row: tl.tensor,
    column: tl.tensor,
    n: tl.tuple,
    c: tl.constexpr,
    eviction: tl.constexpr = _NO_HINT,
) -> tl.tuple:
    """A whole tile, with zeros past the array's edges."""
    return _load_rows(array, strides, row, column, c.tile_rows, n, c, eviction)


@triton.jit
def load_parameter(
    array: tl.tensor, strides: tl.constexpr, row: tl.tensor, column: tl.tensor, n: tl.tuple, c: tl.constexpr
) -> tl.tuple:
    """A tile, or one row that broadcasts over it, whichever gets the activations' layout in registers.

    Any other layout would cost a trip through shared memory, which is more than loading a row again from cache.
    """
    height: tl.constexpr = 1 if strides.row.factor == 0 and not c.rows_are_contiguous else c.tile_rows
    return _load_rows(array, strides, row, column, height, n, c)


@triton.jit
def store(
    array: tl.tensor,
    strides: tl.constexpr,
    row: tl.tensor,
    column: tl.tensor,
    tile: tl.tuple,
    n: tl.tuple,
    c: tl.constexpr,
) -> None:
    height: tl.constexpr = tile[0].shape[0]
    start = corner(array, strides, row, column, n, c)
    for i in tl.static_range(c.blocks):
        value = tile[i].to(array.dtype.element_ty)
        tl.store(start + _offsets(strides, height, i, n, c), value, _inside(row, column, height, i, n, c))


@triton.jit
def load_scale(scale: tl.tensor, row: tl.tensor, column: tl.tensor, n: tl.tuple, c: tl.constexpr) -> tl.tuple:
    """`scale + scale_offset`, or ones if there is no scale."""
    tile = ()
    if c.scale is None:
        for _ in tl.static_range(c.blocks):
            tile += (tl.full((1, c.block), 1, c.compute_dtype),)
    else:
        stored = load_parameter(scale, c.scale, row, column, n, c)
        for i in tl.static_range(c.blocks):
            value = stored[i].to(c.compute_dtype)
            if c.scale_offset != 0:
                value += c.scale_offset
            tile += (value,)
    return tile


@triton.jit
def times(left: tl.tuple, right: tl.tuple, c: tl.constexpr) -> tl.tuple:
    tile = ()
    for i in tl.static_range(c.blocks):
        tile += (left[i].to(c.compute_dtype) * right[i].to(c.compute_dtype),)
    return tile


@triton.jit
def plus(left: tl.tuple, right: tl.tuple, c: tl.constexpr) -> tl.tuple:
    tile = ()
    for i in tl.static_range(c.blocks):
        tile += (left[i].to(c.compute_dtype) + right[i].to(c.compute_dtype),)
    return tile


@triton.jit
def zeros(c: tl.constexpr) -> tl.tuple:
    tile = ()
    for _ in tl.static_range(c.blocks):
        tile += (tl.full((c.tile_rows, c.block), 0, c.compute_dtype),)
    return tile
