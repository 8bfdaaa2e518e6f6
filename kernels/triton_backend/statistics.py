"""Triton helpers for a row's statistics.

With d = x - shift, mean = shift + mean(d) and variance = mean(d^2) - mean(d)^2, whatever the shift. The subtraction
loses at most one bit while mean(d)^2 <= variance. So the first round of sums takes a shift of 0, which costs nothing
and suits nearly all real rows. Any other row moves its shift to the mean just found, and sums again.

The backward also needs mean(g) and mean(g * xhat), for g = dy * scale, and gets them from the same round.
"""

import triton
import triton.language as tl

from fusednorm.kernels.triton_backend.tiles import columns_inside

# One repeat finds the mean to the sums' precision, and a second makes a constant row exact. Native bf16 may need more.
_MOST_REPEATS = tl.constexpr(4)


@triton.jit
def _add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


@triton.jit
def _add_pairs(a0: tl.tensor, a1: tl.tensor, b0: tl.tensor, b1: tl.tensor) -> tl.tuple:
    return a0 + b0, a1 + b1


@triton.jit
def _add_fours(
    a0: tl.tensor,
    a1: tl.tensor,
    a2: tl.tensor,
    a3: tl.tensor,
    b0: tl.tensor,
    b1: tl.tensor,
    b2: tl.tensor,
    b3: tl.tensor,
) -> tl.tuple:
    return a0 + b0, a1 + b1, a2 + b2, a3 + b3


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def column_sums(block: tl.tensor) -> tl.tensor:
    return tl.reduce(block, 0, _add, keep_dims=True)


@triton.jit
def _deviations(x: tl.tuple, shift: tl.tensor, column: tl.tensor, c: tl.constexpr) -> tl.tuple:
    tile = ()
    for i in tl.static_range(c.blocks):
        d = x[i].to(c.compute_dtype)
        if shift is not None:
            d -= shift
            if i >= c.whole_blocks:
                d = tl.where(columns_inside(column, i, c), d, 0.0)
        tile += (d,)
    return tile


@triton.jit
def _power_of_two_above(d: tl.tuple, c: tl.constexpr) -> tl.tuple:
    """Above each row's largest magnitude, and its inverse."""
    largest = tl.abs(d[0])
    for i in tl.static_range(1, c.blocks):
        largest = tl.maximum(largest, tl.abs(d[i]))
    largest = tl.maximum(tl.reduce(largest, 1, _larger, keep_dims=True), 2.0**-24).to(tl.float32)
    exponent = (largest * 2).to(tl.int32, bitcast=True) & 0x7F800000
    return exponent.to(tl.float32, bitcast=True), (0x7F000000 - exponent).to(tl.float32, bitcast=True)


@triton.jit
def tile_sums(x: tl.tuple, g: tl.tuple, shift: tl.tensor, column: tl.tensor, c: tl.constexpr) -> tl.tuple:
    """Each row's sums of d, d^2, g and g * d, in one exchange between threads. Those that aren't needed are 0."""
    d = _deviations(x, shift, column, c)
    if c.sum_dtype == tl.float16:  # Its squares overflow from 256 and vanish below 1e-4.
        unit, inverse = _power_of_two_above(d, c)
    zero = tl.full((c.tile_rows, 1), 0, c.compute_dtype)
    sum_d, sum_dd, sum_g, sum_gd = zero, zero, zero, zero
    for i in tl.static_range(c.blocks):  # The first block replaces the zeros, since the compiler can't drop a + 0.
        term = (d[i] * inverse if c.sum_dtype == tl.float16 else d[i]).to(c.sum_dtype)
        sum_d = term if i == 0 else sum_d + term
        sum_dd = term * term if i == 0 else sum_dd + term * term
        if g is not None:
            sum_g = g[i] if i == 0 else sum_g + g[i]
            sum_gd = g[i] * term if i == 0 else sum_gd + g[i] * term

    if g is not None:
        if c.center:
            sums = tl.reduce((sum_d, sum_dd, sum_g, sum_gd), 1, _add_fours, keep_dims=True)
        else:
            sum_dd, sum_gd = tl.reduce((sum_dd, sum_gd), 1, _add_pairs, keep_dims=True)
            sums = zero, sum_dd, zero, sum_gd
    else:
        if c.center:
            sum_d, sum_dd = tl.reduce((sum_d, sum_dd), 1, _add_pairs, keep_dims=True)
        else:
            sum_d, sum_dd = zero, tl.reduce(sum_dd, 1, _add, keep_dims=True)
        sum_d, sum_dd = sum_d.to(c.compute_dtype), sum_dd.to(c.compute_dtype)
        if c.sum_dtype == tl.float16:
            sum_d, sum_dd = sum_d * unit, sum_dd * unit * unit
        sums = sum_d, sum_dd, zero, zero
    return sums


@triton.jit
def no_sums(c: tl.constexpr) -> tl.tuple:
    zero = tl.full((c.tile_rows, 1), 0, c.compute_dtype)
    return zero, zero, zero, zero


@triton.jit
def add_sums(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return _add_fours(a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3])


@triton.jit
def _cancels(sums: tl.tuple, c: tl.constexpr) -> tl.tensor:
    """Whether mean(d)^2 > variance. A square that overflowed counts too, since a shift may cure it."""
    return ~(sums[0] * (2 / c.width) * sums[0] < sums[1]) & (sums[0] != 0)


@triton.jit
def _any(rows: tl.tensor, c: tl.constexpr) -> tl.tensor:
    return tl.reduce(tl.reduce(rows.to(tl.int32), 1, _larger), 0, _larger) > 0


@triton.jit
def _moved(shift: tl.tensor, sums: tl.tuple, c: tl.constexpr) -> tl.tensor:
    """The mean so far, as a value that the sums' dtype holds, so that the deviations from it are exact."""
    return (shift + sums[0] * (1 / c.width)).to(c.sum_dtype).to(c.compute_dtype)


@triton.jit
def row_statistics(sums_of: tl.constexpr, source: tl.tuple, c: tl.constexpr) -> tl.tuple:
    """shift, mean(d), rstd, mean(g) and mean(g * xhat), where `sums_of(source, shift, c)` sums whole rows."""
    sums = sums_of(source, None, c)
    shift = tl.full((c.tile_rows, 1), 0, c.compute_dtype)
    if c.center:
        if not c.use_fast_variance:
            shift = _moved(shift, sums, c)
            sums = sums_of(source, shift, c)
        # Triton won't pipeline the backward's loop over rows if it directly holds another loop, so the `if` stays.
        if _any(_cancels(sums, c), c):
            repeats_left = tl.cast(_MOST_REPEATS, tl.int32)
            while repeats_left > 0:
                # Other rows keep their sums, so that a row's bits don't depend on its neighbours.
                again = _cancels(sums, c)
                shift = tl.where(again, _moved(shift, sums, c), shift)
                new = sums_of(source, shift, c)
                sums = (
                    tl.where(again, new[0], sums[0]),
                    tl.where(again, new[1], sums[1]),
                    sums[2],
                    tl.where(again, new[3], sums[3]),
                )
                repeats_left = tl.where(_any(_cancels(sums, c), c), repeats_left - 1, 0)

    mean_d, variance = sums[0] * (1 / c.width), sums[1] * (1 / c.width)
    mean_g, mean_gd = sums[2] * (1 / c.width), sums[3] * (1 / c.width)
    if c.center:
        variance -= mean_d * mean_d
        variance = tl.where(variance < 0, 0.0, variance)
        mean_gd -= mean_d * mean_g
    # The hardware's rsqrt is good to f32 only.
    rstd = 1 / tl.sqrt(variance + c.epsilon) if c.compute_dtype == tl.float64 else tl.rsqrt(variance + c.epsilon)
    return shift, mean_d, rstd, mean_g, mean_gd * rstd


@triton.jit
def standardize(x: tl.tuple, statistics: tl.tuple, c: tl.constexpr) -> tl.tuple:
    shift, mean_d, rstd = statistics[0], statistics[1], statistics[2]
    tile = ()
    for i in tl.static_range(c.blocks):
        value = x[i].to(c.compute_dtype)
        tile += ((value - shift) * rstd - mean_d * rstd if c.center else value * rstd,)
    return tile
