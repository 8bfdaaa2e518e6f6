"""A tile's means and variances, without the collapse of mean(x²) - mean(x)² on rows far from zero.

With d = x - shift, the mean is shift + mean(d) and the variance is mean(d²) - mean(d)². That subtraction loses at most
one bit while mean(d)² <= variance. The shift starts at 0, and a row that fails the test moves it to the mean just found
and is summed again.

So is a row whose squares overflow, or vanish beside a tiny epsilon. Its d is then factor * x - shift, as
`ir/rescaling.py` describes, and the factor moves a step at a time.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fusednorm.kernels.backends.pallas.plans import Chunk
from fusednorm.kernels.backends.pallas.tiles import Tile
from fusednorm.kernels.ir import rescaling
from fusednorm.kernels.ir.values import constant

_F32 = np.dtype("float32")
_LIMITS = rescaling.limits(_F32)
_F32_EXPONENT_BITS = 0x7F800000
_SMALLEST_F16 = 2.0**-24

Loader = Callable[[Chunk], jax.Array]
Means = dict[str, jax.Array]


class RowStatistics(NamedTuple):
    factor: jax.Array
    mean: jax.Array | None  # Of factor * x. None for RMSNorm, here and below.
    scaled_rstd: jax.Array  # Of factor * x too.
    dx_factor: jax.Array  # What takes a product with `scaled_rstd` to one with x's own rstd.
    g_mean: jax.Array | None = None
    g_xhat_mean: jax.Array | None = None

    def standardize(self, tile: Tile, x: jax.Array, chunk: Chunk) -> jax.Array:
        return _deviations(tile, x, chunk, self.factor, self.mean) * tile.spread(self.scaled_rstd, chunk)

    def times_rstd(self, tile: Tile, values: jax.Array, chunk: Chunk) -> jax.Array:
        """The product in two steps, since a huge row's own rstd is subnormal, and a tiny one's may overflow."""
        return values * tile.spread(self.scaled_rstd, chunk) * tile.spread(self.dx_factor, chunk)


class _Round(NamedTuple):
    """What a row was last summed with, and what that gave."""

    factor: jax.Array
    shift: jax.Array | None
    means: Means


def _deviations(tile: Tile, x: jax.Array, chunk: Chunk, factor: jax.Array | None, shift: jax.Array | None) -> jax.Array:
    scaled = x if factor is None else x * tile.spread(factor, chunk)
    return scaled if shift is None else scaled - tile.spread(shift, chunk)


def _tree_sum(terms: Sequence[jax.Array]) -> jax.Array:
    half = len(terms) // 2
    return _tree_sum(terms[:half]) + _tree_sum(terms[half:]) if half else terms[0]


def _row_means(tile: Tile, chunks: Iterable[dict[str, jax.Array]]) -> Means:
    """The mean of each named term, summed in its own dtype, in an order that only the width and the plan set."""
    strips: dict[str, list[jax.Array]] = {}
    for terms in chunks:
        for name, term in terms.items():
            pending = strips.get(name, []) + tile.strips(term)
            # A chain frees registers as it goes, but in 16 bits only a tree is accurate.
            strips[name] = [functools.reduce(jnp.add, pending)] if term.dtype == jnp.float32 else pending
    # Stacked, they cross the threads in one exchange. Unlike `jnp.sum`, this does not widen.
    sums = lax.reduce_sum(lax.concatenate([_tree_sum(pending) for pending in strips.values()], 0), (1,))
    means = sums.astype(jnp.float32) * (1 / tile.schedule.call.width)
    return {name: lax.slice(means, (i * tile.rows,), ((i + 1) * tile.rows,)) for i, name in enumerate(strips)}


def _power_of_two_above(value: jax.Array) -> jax.Array:
    bits = lax.bitcast_convert_type(jnp.maximum(value, _SMALLEST_F16), jnp.int32)
    return 2 * lax.bitcast_convert_type(bits & _F32_EXPONENT_BITS, jnp.float32)


def _one_round(tile: Tile, x: Loader, g: Loader | None, factor: jax.Array | None, shift: jax.Array | None) -> Means:
    """The means of d and d², and of g and g d."""
    call, chunks = tile.schedule.call, tile.schedule.chunks

    def deviations(chunk: Chunk, per_unit: jax.Array | None = None) -> jax.Array:
        if per_unit is None:
            return _deviations(tile, x(chunk), chunk, factor, shift)
        both = per_unit if factor is None else factor * per_unit
        return _deviations(tile, x(chunk), chunk, both, None if shift is None else shift * per_unit)

    # f16 squares overflow from 256. In units that put every |d| below 1, no row here is wide enough to overflow.
    unit = None
    if call.sum_dtype == np.float16:
        unit = _power_of_two_above(tile.row_maxima(jnp.abs(deviations(chunk)) for chunk in chunks))
    per_unit = None if unit is None else 1 / unit

    def terms(chunk: Chunk) -> dict[str, jax.Array]:
        d = tile.new_columns(deviations(chunk, per_unit), chunk).astype(call.sum_dtype)
        found = {"d": d, "dd": d * d}
        if g is not None:
            weights = tile.new_columns(g(chunk), chunk)
            found |= {"g": weights, "gd": weights * d}
        return {name: term for name, term in found.items() if call.norm.center or name in ("dd", "gd")}

    means = _row_means(tile, map(terms, chunks))
    if unit is None:
        return means
    return {name: mean * (unit * unit if name == "dd" else unit) for name, mean in means.items()}


def _may_grow(tile: Tile) -> bool:
    return rescaling.may_grow(constant(tile.schedule.call.norm.epsilon), _F32)


def _next_step(tile: Tile, last: _Round) -> jax.Array:
    """What each row's factor is to be multiplied by."""
    (factor, shift, means), (step, least, *_) = last, _LIMITS
    is_in_range = means["dd"] < np.inf
    if "gd" in means:  # But not so far down that the squares vanish, since g itself may be infinite.
        is_in_range &= (jnp.abs(means["gd"]) < np.inf) | (means["dd"] < 2 * least * step**2)
    # A constant row goes back to a factor of 1, where epsilon has not vanished.
    may_step_up = factor < 1
    if _may_grow(tile):  # Around a shift of 1 or more, no square can have vanished.
        has_room = factor < step**rescaling.MOST_STEPS
        may_step_up |= has_room if shift is None else has_room & (jnp.abs(shift) < 1)
    ones = tile.row_zeros() + 1
    up = jnp.where(may_step_up & (means["dd"] < least), step, ones)
    return jnp.where(is_in_range | (factor <= step**-rescaling.MOST_STEPS), up, 1 / step)


def _cancels(means: Means) -> jax.Array:
    return 2 * means["d"] * means["d"] > means["dd"]


def _may_be_unsettled(tile: Tile, means: Means) -> jax.Array:
    """Whether a row with no factor yet may need another round. Every row pays for this test."""
    unsettled = ~((means["dd"] + jnp.abs(means["gd"]) if "gd" in means else means["dd"]) < np.inf)
    if "d" in means:
        unsettled |= _cancels(means)
    return unsettled | (means["dd"] < _LIMITS.least) if _may_grow(tile) else unsettled


def _any(tile: Tile, rows: jax.Array) -> jax.Array:
    return jnp.where(rows, tile.row_zeros() + 1, 0.0).max() > 0


def _settled(tile: Tile, x: Loader, g: Loader | None) -> _Round:
    """The last round of sums. A settled row repeats the same sums, whatever its neighbours."""
    call = tile.schedule.call

    class State(NamedTuple):
        rounds: jax.Array
        again: jax.Array
        last: _Round

    def is_unsettled(last: _Round) -> jax.Array:
        rescales = _next_step(tile, last) != 1
        return rescales if last.shift is None else rescales | _cancels(last.means)

    def go_round(state: State) -> State:
        step, (factor, shift, means) = _next_step(tile, state.last), state.last
        if shift is not None:
            moved = (shift + means["d"]).astype(call.sum_dtype).astype(jnp.float32)
            shift = jnp.where(step == 1, jnp.where(_cancels(means), moved, shift), shift * step)
            shift = jnp.where(step < 1, 0.0, shift)  # One that came from an overflow is no use.
        new = _Round(factor * step, shift, _one_round(tile, x, g, factor * step, shift))
        # Other rows keep their sums, so that a row's bits don't depend on its neighbours.
        again = is_unsettled(state.last)
        new = new._replace(means={name: jnp.where(again, new.means[name], mean) for name, mean in means.items()})
        return State(state.rounds + 1, _any(tile, is_unsettled(new)) & (state.rounds + 1 < rescaling.MOST_ROUNDS), new)

    shift = None
    means = _one_round(tile, x, g, None, None)
    if call.norm.center and call.norm.use_fast_variance:
        shift = tile.row_zeros()
    elif call.norm.center:
        shift = means["d"].astype(call.sum_dtype).astype(jnp.float32)
        means = _one_round(tile, x, g, None, shift)
    first = State(jnp.int32(1), _any(tile, _may_be_unsettled(tile, means)), _Round(tile.row_zeros() + 1, shift, means))
    return lax.while_loop(lambda state: state.again, go_round, first).last


def _roots(tile: Tile, variance: jax.Array, factor: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The rstd of factor * x, and its factor for dx. They are those of x itself if the row is constant."""
    epsilon = tile.schedule.call.norm.epsilon
    if not _may_grow(tile) or epsilon == 0:
        return lax.rsqrt(variance + factor * epsilon * factor), factor
    root = math.sqrt(epsilon)  # It may fit an f32 where epsilon does not.
    alone = 1 / root if 1 / root <= float(np.finfo(_F32).max) else math.inf
    scaled = lax.square(factor * root)
    scaled_rstd = jnp.where(scaled == np.inf, alone / factor, lax.rsqrt(variance + scaled))
    return jnp.where(variance == 0, alone, scaled_rstd), jnp.where(variance == 0, 1.0, factor)


def moments(tile: Tile, x: Loader, g: Loader | None = None) -> RowStatistics:
    """The moments of the rows of x. The backward passes g, and gets its two means from the same exchange of sums."""
    factor, shift, means = _settled(tile, x, g)
    variance = means["dd"] if shift is None else jnp.maximum(means["dd"] - means["d"] * means["d"], 0)
    # The product is NaN for a row with an infinity in it, which would otherwise come out as zeros.
    scaled_rstd, dx_factor = _roots(tile, variance + means["dd"] * 0.0, factor)
    found = RowStatistics(factor, None if shift is None else shift + means["d"], scaled_rstd, dx_factor)
    if g is None:
        return found
    covariance = means["gd"] if shift is None else means["gd"] - means["g"] * means["d"]
    return found._replace(g_mean=means.get("g"), g_xhat_mean=covariance * scaled_rstd)
