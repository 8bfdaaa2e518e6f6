"""Triton helpers for a kernel that holds matmuls. Each program takes one tile of rows, which is one block wide.

`c` describes the held values' block, and `c.hidden` a chunk of the hidden ones. Either goes with its own `at`.
"""

import triton
import triton.language as tl

from fusednorm.kernels.backends.triton import statistics, tiles
from fusednorm.kernels.backends.triton.codegen.elementary import maximum

# Older releases leave a fence out of a pipelined loop, and overwrite a factor before they wait for its matmul.
PIPELINES_WGMMA = tl.constexpr(tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9))


@triton.jit
def own_tile(sizes: tl.tuple, c: tl.constexpr) -> tl.tuple:
    n = tiles.run_time_sizes(sizes, c)
    return tiles.coordinate(c.row_programs, n).to(c.row_dtype) * c.tile_rows, tl.cast(0, tl.int32), n


@triton.jit
def load(
    array: tl.tensor, a: tl.constexpr, piece: tl.constexpr, eviction: tl.constexpr, at: tl.tuple, c: tl.constexpr
) -> tl.tensor:
    value = tiles.load(array, a, at, eviction, c)[0][piece]
    if not a.stays_integer:
        value = value != 0 if a.is_bool else value.to(c.compute_dtype)
    return value


@triton.jit
def zeros(c: tl.constexpr) -> tl.tensor:
    return tl.full((c.tile_rows, c.block), 0, tl.float32)


@triton.jit
def product(
    total: tl.tensor,
    x: tl.tensor,
    matrix: tl.tensor,
    down: tl.constexpr,
    across: tl.constexpr,
    x_at: tl.tuple,
    x_c: tl.constexpr,
    at: tl.tuple,
    c: tl.constexpr,
) -> tl.tensor:
    """total + x @ the matrix's part for those two blocks. Padding may hold a NaN, so both factors have zeros there."""
    terms, columns = x_at[1] + tl.arange(0, x_c.block)[:, None], at[1] + tl.arange(0, c.block)[None, :]
    x, inside = tl.broadcast_to(x, (c.tile_rows, x_c.block)), tl.full((x_c.block, c.block), True, tl.int1)
    if x_c.whole_blocks == 0:
        x = tl.where(tiles.columns_inside(x_at, 0, x_c), x, 0.0)
        inside &= terms < x_c.width
    if c.whole_blocks == 0:
        inside &= columns < c.width
    part = tl.load(matrix + terms * down + columns * across, inside, other=0.0)
    return tl.dot(x.to(part.dtype), part, total)


@triton.jit
def awaited(total: tl.tensor) -> tl.tensor:
    """The same sums, behind an instruction that waits for them and that Triton can't see through.

    Or it would start a matmul from the bias that is added to it, and copy that into place after the fence. And a loop's
    last matmul would run into the next trip, where some releases of ptxas reuse its factor's registers.
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [total], tl.float32, is_pure=True, pack=1)


@triton.jit
def _sums(
    _: tl.constexpr,
    rows: tl.tuple,
    found: tl.tuple,
    factor: tl.tensor,
    shift: tl.tensor,
    r: tl.constexpr,
    c: tl.constexpr,
) -> tl.tuple:
    return statistics.tile_sums((rows[0],), factor, shift, rows[1], r, c)


@triton.jit
def exchange(terms: tl.tuple, r: tl.constexpr, at: tl.tuple, c: tl.constexpr) -> tl.tuple:
    return statistics.one_exchange(_sums, None, (terms, at), (), r, c)


@triton.jit
def store(array: tl.tensor, a: tl.constexpr, values: tl.tuple, at: tl.tuple, c: tl.constexpr) -> None:
    """Stores a result's pieces. A sum over rows gets a slab for each tile, as no registers are left to keep it in."""
    block = ()
    for piece in tl.static_range(a.pieces):
        value = tl.broadcast_to(values[piece], (c.tile_rows, c.block if a.is_wide else 1))
        if a.is_summed:
            if c.is_ragged:
                value = tl.where(tiles.rows_inside(at, c), value, float("-inf") if a.is_maximum else 0.0)
            if a.is_maximum:
                value = tl.reduce(value, 0, maximum, keep_dims=True)
            else:
                value = tl.reduce(value, 0, statistics.add, keep_dims=True)
        block += (value,)
    if a.waits:  # It may take an input's place, of which other threads load other copies.
        tl.debug_barrier()
    tiles.store(array, a, (at[0] // c.tile_rows if a.is_summed else at[0], at[1], at[2]), (block,), c)
