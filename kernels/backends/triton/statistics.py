"""Triton helpers for one exchange of sums along the rows, with at most one norm in it.

With d = x - shift, mean = shift + mean(d) and variance = mean(d^2) - mean(d)^2, whatever the shift. The subtraction
loses at most one bit while mean(d)^2 <= variance. So the first try takes a shift of 0, which costs nothing and suits
nearly all real rows. Any other row moves its shift to the mean just found, and sums again.

A row whose squares overflow, or vanish beside a tiny epsilon, is summed again too. Its d is then factor * x - shift,
as `ir/rescaling.py` describes, and the factor moves a step at a time.

`r` describes the exchange. Its sums come as the norm's four, of d, d^2, v * d and v, and then the others.
"""

import triton
import triton.language as tl

from fusednorm.kernels.backends.triton.codegen.elementary import maximum
from fusednorm.kernels.backends.triton.tiles import columns_inside
from fusednorm.kernels.ir import rescaling

_MOST_REPEATS = tl.constexpr(rescaling.MOST_ROUNDS)
_MOST_STEPS = tl.constexpr(rescaling.MOST_STEPS)
_ROOT_SHARE = tl.constexpr(1 / rescaling.ROOT_DIVISOR)


@triton.jit
def add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


@triton.jit
def _add_2(a0: tl.tensor, a1: tl.tensor, b0: tl.tensor, b1: tl.tensor) -> tl.tuple:
    return a0 + b0, a1 + b1


@triton.jit
def _add_3(a0: tl.tensor, a1: tl.tensor, a2: tl.tensor, b0: tl.tensor, b1: tl.tensor, b2: tl.tensor) -> tl.tuple:
    return a0 + b0, a1 + b1, a2 + b2


@triton.jit
def _add_4(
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
def _row_sums(t: tl.tuple) -> tl.tuple:
    """The sum of each tensor along its rows. Up to four cross between the threads together."""
    sums = ()
    for i in tl.static_range(0, len(t), 4):
        if len(t) - i == 1:
            sums += (tl.reduce(t[i], 1, add, keep_dims=True),)
        elif len(t) - i == 2:
            sums += tl.reduce((t[i], t[i + 1]), 1, _add_2, keep_dims=True)
        elif len(t) - i == 3:
            sums += tl.reduce((t[i], t[i + 1], t[i + 2]), 1, _add_3, keep_dims=True)
        else:
            sums += tl.reduce((t[i], t[i + 1], t[i + 2], t[i + 3]), 1, _add_4, keep_dims=True)
    return sums


@triton.jit
def _masked(
    terms: tl.tuple,
    k: tl.constexpr,
    factor: tl.tensor,
    shift: tl.tensor,
    at: tl.tuple,
    r: tl.constexpr,
    c: tl.constexpr,
) -> tl.tuple:
    """Term k in each block, times the factor and less the shift, and neutral in the padding."""
    blocks = ()
    for i in tl.static_range(c.blocks):
        term = tl.broadcast_to(terms[i][k], (c.tile_rows, c.block))
        if factor is not None:
            term *= factor
        if shift is not None:
            term -= shift
        if i >= c.whole_blocks and (shift is not None or r.needs_mask[k]):
            term = tl.where(columns_inside(at, i, c), term, 0.0 if k < len(terms[0]) - r.maxima else float("-inf"))
        blocks += (term,)
    return blocks


@triton.jit
def _folded(blocks: tl.tuple, combine: tl.constexpr) -> tl.tensor:
    result = blocks[0]
    for i in tl.static_range(1, len(blocks)):
        result = combine(result, blocks[i])
    return result


@triton.jit
def _power_of_two_above(d: tl.tuple) -> tl.tuple:
    """A power of two above each row's largest magnitude, and its inverse."""
    largest = tl.abs(d[0])
    for i in tl.static_range(1, len(d)):
        largest = tl.maximum(largest, tl.abs(d[i]))
    largest = tl.maximum(tl.reduce(largest, 1, _larger, keep_dims=True), 2.0**-24).to(tl.float32)
    exponent = (largest * 2).to(tl.int32, bitcast=True) & 0x7F800000
    return exponent.to(tl.float32, bitcast=True), (0x7F000000 - exponent).to(tl.float32, bitcast=True)


@triton.jit
def tile_sums(
    terms: tl.tuple, factor: tl.tensor, shift: tl.tensor, at: tl.tuple, r: tl.constexpr, c: tl.constexpr
) -> tl.tuple:
    """The exchange's sums and maxima over one tile, from each block's terms. Those that it doesn't need are 0."""
    pending = ()
    if r.pieces > 0:
        d, v = (), ()
        for k in tl.static_range(r.pieces):
            d += _masked(terms, k, factor, shift, at, r, c)
            if r.has_covariance:
                v += _masked(terms, r.pieces + k, None, None, at, r, c)
        if r.sum_dtype == tl.float16:  # Its squares overflow from 256 and vanish below 1e-4.
            unit, inverse = _power_of_two_above(d)
        for i in tl.static_range(len(d)):  # The first block starts the sums, since the compiler can't drop a + 0.
            term = (d[i] * inverse if r.sum_dtype == tl.float16 else d[i]).to(r.sum_dtype)
            if i == 0:
                sum_d, sum_dd = term, term * term
            else:
                sum_d, sum_dd = sum_d + term, sum_dd + term * term
            if r.has_covariance and i == 0:
                sum_v, sum_vd = v[i], v[i] * term
            elif r.has_covariance:
                sum_v, sum_vd = sum_v + v[i], sum_vd + v[i] * term
        pending = (sum_d, sum_dd) if r.center else (sum_dd,)
        if r.has_covariance:
            pending += (sum_vd, sum_v) if r.center else (sum_vd,)
    first: tl.constexpr = len(terms[0]) - r.maxima - r.sums
    for k in tl.static_range(first, first + r.sums):
        pending += (_folded(_masked(terms, k, None, None, at, r, c), add),)
    crossed = _row_sums(pending)

    zero, sums = tl.full((c.tile_rows, 1), 0, c.compute_dtype), ()
    for k in tl.static_range(4):
        if r.places[k] < 0:
            sums += (zero,)
        else:
            total = crossed[r.places[k]].to(c.compute_dtype)
            if r.sum_dtype == tl.float16:
                total = total * unit * unit if k == 1 else total * unit
            sums += (total,)
    for k in tl.static_range(len(pending) - r.sums, len(pending)):
        sums += (crossed[k],)
    for k in tl.static_range(first + r.sums, len(terms[0])):
        sums += (tl.reduce(_folded(_masked(terms, k, None, None, at, r, c), maximum), 1, maximum, keep_dims=True),)
    return sums


@triton.jit
def no_sums(r: tl.constexpr, c: tl.constexpr) -> tl.tuple:
    sums = ()
    for k in tl.static_range(4 + r.sums + r.maxima):
        sums += (tl.full((c.tile_rows, 1), 0 if k < 4 + r.sums else float("-inf"), c.compute_dtype),)
    return sums


@triton.jit
def merged(a: tl.tuple, b: tl.tuple, r: tl.constexpr) -> tl.tuple:
    sums = ()
    for k in tl.static_range(len(a)):
        sums += (a[k] + b[k] if k < 4 + r.sums else maximum(a[k], b[k]),)
    return sums


@triton.jit
def _any(tests: tl.tensor) -> tl.tensor:
    return tl.reduce(tl.reduce(tests.to(tl.int32), 1, _larger), 0, _larger) > 0


@triton.jit
def must_shrink(squares: tl.tensor, factor: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """Whether a sum of squares overflowed, with a step still to take. One that is not finite by then never will be."""
    return ~(squares < float("inf")) & (factor > c.limits.step**-_MOST_STEPS)


@triton.jit
def may_step_up(shift: tl.tensor, factor: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """Whether a larger factor could find squares that vanished. Around a shift of 1 or more, none can have."""
    return (tl.abs(shift) < 1) & (factor < c.limits.step**_MOST_STEPS)


@triton.jit
def _stepped(value: tl.tensor, shrinks: tl.tensor, grows: tl.tensor, c: tl.constexpr) -> tl.tensor:
    return tl.where(shrinks, value * (1 / c.limits.step), tl.where(grows, value * c.limits.step, value))


@triton.jit
def packed(squares: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """A sum of squares of terms with that factor, as `ir/rescaling.py` stores it. NaN if it is not finite."""
    root = squares * 0 - tl.sqrt(squares)
    return tl.where(factor == 1, squares, tl.where(factor < 1, root * _ROOT_SHARE, root) / factor)


@triton.jit
def _cancels(sum_d: tl.tensor, sum_dd: tl.tensor, r: tl.constexpr) -> tl.tensor:
    """Whether mean(d)^2 > variance."""
    return (sum_d * (2 / r.count) * sum_d >= sum_dd) & (sum_d != 0)


@triton.jit
def _may_be_unsettled(sums: tl.tuple, r: tl.constexpr, c: tl.constexpr) -> tl.tensor:
    """Whether `_needs` may find anything in a row with no factor yet. Every row pays for this test."""
    sum_d, sum_dd, sum_vd = sums
    unsettled = ~((sum_dd + tl.abs(sum_vd) if r.has_covariance else sum_dd) < float("inf"))
    if r.center:
        unsettled |= _cancels(sum_d, sum_dd, r)
    if r.may_grow:
        unsettled |= sum_dd < c.limits.least * r.count
    return unsettled


@triton.jit
def _needs(sums: tl.tuple, factor: tl.tensor, shift: tl.tensor, r: tl.constexpr, c: tl.constexpr) -> tl.tuple:
    """Which rows need a smaller factor, which a larger one, and which a new shift. A row needs at most one."""
    sum_d, sum_dd, sum_vd = sums
    shrinks = must_shrink(sum_dd, factor, c)
    if r.has_covariance:  # But not so far that the squares vanish, since v itself may be infinite.
        has_room = sum_dd > c.limits.least * c.limits.step**2 * 2 * r.count
        shrinks |= must_shrink(tl.abs(sum_vd), factor, c) & has_room
    # A constant row goes back to a factor of 1, where epsilon has not vanished.
    grows = factor < 1
    if r.may_grow:
        grows |= may_step_up(shift, factor, c)
    grows &= sum_dd < c.limits.least * r.count
    moves = tl.full(shrinks.shape, False, tl.int1)
    if r.center:
        moves = _cancels(sum_d, sum_dd, r) & (sum_dd < float("inf")) & ~(shrinks | grows)
    return shrinks, grows, moves


@triton.jit
def _moved(shift: tl.tensor, sum_d: tl.tensor, r: tl.constexpr) -> tl.tensor:
    """The mean so far, as a value that the sums' dtype holds, so that the deviations from it are exact."""
    return (shift + sum_d * (1 / r.count)).to(r.sum_dtype).to(shift.dtype)


@triton.jit
def one_exchange(
    sums_of: tl.constexpr, terms: tl.constexpr, rows: tl.tuple, found: tl.tuple, r: tl.constexpr, c: tl.constexpr
) -> tl.tuple:
    """The values of `Exchange.found`, where `sums_of(terms, rows, found, factor, shift, r, c)` sums whole rows."""
    sums = sums_of(terms, rows, found, None, None, r, c)
    factor, shift = tl.full((c.tile_rows, 1), 1, c.compute_dtype), tl.full((c.tile_rows, 1), 0, c.compute_dtype)
    if r.center and not r.use_fast_variance:
        shift = _moved(shift, sums[0], r)
        sums = sums_of(terms, rows, found, None, shift, r, c)
    sum_d, sum_dd, sum_vd, sum_v = sums[0], sums[1], sums[2], sums[3]
    if r.pieces > 0:  # noqa: SIM102
        # Triton won't pipeline the backward's loop over rows if it directly holds another loop, so the `if` stays.
        if _any(_may_be_unsettled((sum_d, sum_dd, sum_vd), r, c)):
            repeats_left = tl.cast(_MOST_REPEATS, tl.int32)
            while repeats_left > 0:
                shrinks, grows, moves = _needs((sum_d, sum_dd, sum_vd), factor, shift, r, c)
                factor = _stepped(factor, shrinks, grows, c)
                if r.center:  # A shift that came from an overflow is no use.
                    shift = tl.where(moves, _moved(shift, sum_d, r), _stepped(shift, shrinks, grows, c))
                    shift = tl.where(shrinks, 0.0, shift)
                new = sums_of(terms, rows, found, factor, shift if r.center else None, r, c)
                # Other rows keep their sums, so that a row's bits don't depend on its neighbours.
                again = shrinks | grows | moves
                sum_d, sum_dd = tl.where(again, new[0], sum_d), tl.where(again, new[1], sum_dd)
                sum_vd = tl.where(again, new[2], sum_vd)
                shrinks, grows, moves = _needs((sum_d, sum_dd, sum_vd), factor, shift, r, c)
                repeats_left = tl.where(_any(shrinks | grows | moves), repeats_left - 1, 0)
            sum_dd += sum_dd * 0  # NaN for a row with an infinity in it, which would otherwise come out as zeros.

    results = ()
    if r.pieces > 0:
        mean, variance, covariance = sum_d * (1 / r.count), sum_dd * (1 / r.count), sum_vd * (1 / r.count)
        if r.center:
            variance = maximum(variance - mean * mean, 0.0)
            covariance -= mean * (sum_v * (1 / r.count))
        results = (factor, shift, mean, variance)
        if r.has_covariance:
            # The covariance comes last, as it waits for any repeat, and the skeleton recomputes after the last value.
            results += (sum_v * (1 / r.count), covariance) if r.center else (covariance,)
    for k in tl.static_range(4, len(sums)):
        results += (sums[k],)
    return results
