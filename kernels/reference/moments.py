"""The reference's norm of a row, in plain jnp: its mean and variance, and the standardized row.

The statistics are those of factor * x, for a power of two that `rescaling.py` describes. They are found without
derivatives, and then get those of the plain formulas, which can neither overflow nor cancel around them.
"""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fusednorm.kernels.ir import rescaling
from fusednorm.kernels.ir.rounding import round_to, with_derivative_of
from fusednorm.kernels.ir.spec import ONE_SUM_SCOPE, next_power_of_two
from fusednorm.kernels.ir.values import ZERO, Statistics, Value, placeholder
from fusednorm.kernels.reference import arithmetic
from fusednorm.kernels.reference.array_types import unsharded

_NATIVE_BLOCK = 4096  # A sum of this many squares below 1 can't overflow f16.
_CANCELLED = 2.0**-21
_FARTHEST = 4  # Standard deviations from zero, within which a mean needs no correction.
_SHRUNK = 2.0**-32  # No sum of values that are multiplied by it overflows.
_LEAST_SCALED_EPSILON = 2.0**-100  # In f32, it still outweighs every square that has vanished.
_A, _B = placeholder(0), placeholder(1)  # For arrays in `rescaling.py`'s formulas.


@dataclasses.dataclass(frozen=True)
class Row:
    """What belongs to a row besides the normalized axes: only the masked-in values, and those on other devices."""

    mask: jax.Array | None = None  # Boolean, of x's shape.
    axis_name: Hashable | None = None
    axis_index_groups: Sequence[Sequence[int]] | None = None
    shard: jax.Array | None = None  # This device's place in its group, where the partitioner has split the row.
    is_on_one_cpu: bool = False  # It then takes the forms that are fastest there, which are not for derivatives.

    @property
    def is_whole(self) -> bool:
        return self.mask is None and self.axis_name is None

    def of_each_shard(self, *values: Any) -> list[jax.Array]:
        """Each shard's values, along a new first axis. It is an all-reduce, which XLA can combine with others."""
        assert self.axis_index_groups is not None
        places = jnp.arange(len(self.axis_index_groups[0])).reshape(-1, *(1,) * values[0].ndim)
        placed = [jnp.where(places == self.shard, value, 0) for value in values]
        return lax.psum(placed, self.axis_name, axis_index_groups=self.axis_index_groups)

    def keep(self, values: jax.Array, otherwise: float = 0) -> jax.Array:
        return values if self.mask is None else jnp.where(self.mask, values, otherwise)

    def sums_pixels_first(self, axes: tuple[int, ...]) -> bool:
        """Whether the row is a group, along whose few channels a CPU is slow."""
        return self.is_on_one_cpu and axes[-1] - axes[0] >= len(axes)

    def own_sum(self, axes: tuple[int, ...], term: jax.Array, by_channel: jax.Array | None = None) -> jax.Array:
        """The sum on this device, perhaps of the term's product with a number for each channel."""
        if self.sums_pixels_first(axes):
            term = lax.optimization_barrier(term.sum(axes[:-1], keepdims=True))
        return (term if by_channel is None else term * by_channel).sum(axes, keepdims=True)

    def means(self, axes: tuple[int, ...], *terms: jax.Array) -> list[jax.Array]:
        sums = [self.own_sum(axes, self.keep(term)) for term in terms]
        return self.divide(sums, axes, terms[0].shape)

    def divide(self, sums: Sequence[jax.Array], axes: tuple[int, ...], shape: Sequence[int]) -> list[jax.Array]:
        """The rows' means, from this device's sums."""
        if self.mask is None:
            width = math.prod(shape[axis] for axis in axes)
            means = [s / jnp.asarray(width).astype(s.dtype) if width != 0 else s for s in sums]
        else:
            count = self.mask.sum(axes, keepdims=True, dtype=jnp.int32)
            means = [s / jnp.maximum(count, 1).astype(s.dtype) for s in sums]
        return self.across_devices(means, axes)

    def across_devices(self, means: list[jax.Array], axes: tuple[int, ...]) -> list[jax.Array]:
        """The mean of the devices' means. As in Flax, all devices with any values have the same weight."""
        if self.mask is None or self.axis_name is None:
            return self._pmean(means)
        *means, share = self._pmean([*means, self.mask.any(axes, keepdims=True).astype(means[0].dtype)])
        return [mean / jnp.where(share == 0, 1, share).real.astype(mean.dtype) for mean in means]

    def sum(self, axes: tuple[int, ...], term: jax.Array) -> jax.Array:
        own = self.own_sum(axes, term)
        if self.axis_name is None:
            return own
        return lax.psum(own, self.axis_name, axis_index_groups=self.axis_index_groups)

    def has_values(self, axes: tuple[int, ...]) -> jax.Array:
        assert self.mask is not None
        return self._pmean([self.mask.any(axes, keepdims=True).astype(jnp.float32)])[0] > 0

    def _pmean(self, means: list[jax.Array]) -> list[jax.Array]:
        if self.axis_name is None:
            return means
        return lax.pmean(means, self.axis_name, axis_index_groups=self.axis_index_groups)


WHOLE_ROW = Row()


def _abs_squared(value: jax.Array) -> jax.Array:
    return lax.square(value.real) + lax.square(value.imag) if jnp.iscomplexobj(value) else lax.square(value)


def _native_sums(values: jax.Array, axes: tuple[int, ...], dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """The sums of `values` and of their squares over `axes`, accumulated in `dtype` as a tree."""
    kept = tuple(size for axis, size in enumerate(values.shape) if axis not in axes)
    values = unsharded(values, axes)  # The tree crosses every shard.
    rows = lax.collapse(jnp.moveaxis(values, axes, range(len(kept), values.ndim)), len(kept))
    unit = jnp.ones((*kept, 1), rows.dtype)
    if dtype == jnp.float16:  # Its squares overflow from 256, so work in units of a power of two above the largest.
        _, exponent = jnp.frexp(jnp.max(jnp.abs(rows), -1, keepdims=True, initial=0))
        unit = jnp.ldexp(unit, jnp.maximum(exponent, -24))
    rows = round_to(rows / unit, dtype)
    width = rows.shape[-1]
    block = _NATIVE_BLOCK
    if not jax.export.is_symbolic_dim(width):
        block = min(block, next_power_of_two(width))
    blocks = (width + block - 1) // block
    rows = jnp.pad(rows, [(0, 0)] * len(kept) + [(0, blocks * block - width)]).reshape(*kept, blocks, block)
    terms = jnp.stack([rows, round_to(rows * rows, dtype)])
    while half := terms.shape[-1] // 2:
        terms = round_to(terms[..., :half] + terms[..., half:], dtype)
    first, second = terms.sum((-2, -1))
    unit = unit[..., 0]
    return jnp.expand_dims(first * unit, axes), jnp.expand_dims(second * unit * unit, axes)


class Epsilon(NamedTuple):
    formula: Value
    array: jax.Array | np.ndarray

    @property
    def may_grow(self) -> bool:
        return rescaling.may_grow(self.formula, self.array.dtype)

    @property
    def is_tiny(self) -> bool:
        """Whether it is a constant that the dtype may not hold, though it holds the root."""
        return self.formula.op == "constant" and self.formula != ZERO and self.may_grow

    @property
    def root(self) -> Any:
        if self.formula.op == "constant":
            return np.array(math.sqrt(self.formula.attribute), self.array.dtype)
        return lax.sqrt(lax.stop_gradient(self.array))

    def scaled(self, factor: jax.Array) -> jax.Array:
        return lax.square(factor * self.root) if self.is_tiny else factor * self.array * factor

    def factor_for(self, size: jax.Array) -> jax.Array:
        """The factor for a row of that size. It raises tiny rows beside any epsilon, since a CPU flushes subnormals."""
        size = jnp.maximum(size, self.root * np.array(rescaling.limits(size.dtype).step ** -0.5, size.dtype))
        return arithmetic.evaluate(rescaling.factor_for(_A, ZERO, size.dtype), {_A: size}, size.dtype)


class _Scaled(NamedTuple):
    factor: jax.Array
    mean: jax.Array | None  # Of factor * x, like the variance. None for RMSNorm.
    variance: jax.Array


def _times(x: jax.Array, factor: Any) -> jax.Array:
    return x * (factor if isinstance(factor, float) else factor.astype(x.dtype))


def _mean_square(x: jax.Array, axes: tuple[int, ...], row: Row, epsilon: Epsilon) -> _Scaled:
    """RMSNorm's moments. The squares are summed at several factors at once, which takes one pass and one collective."""
    limits = rescaling.limits(epsilon.array.dtype)
    tried = [1.0, limits.step**-2, limits.step**2] if epsilon.may_grow else [1.0, limits.step**-2]
    variance, *others = row.means(axes, *(_abs_squared(_times(x, factor)) for factor in tried))
    used = jnp.ones_like(variance)
    needs = variance > limits.most, variance < limits.least
    for each, other, is_needed in zip(tried[1:], others, needs, strict=False):
        used, variance = jnp.where(is_needed, each, used), jnp.where(is_needed, other, variance)
    factor = epsilon.factor_for(lax.sqrt(variance) / used)
    return _Scaled(factor, None, variance * (factor / used) * (factor / used))


def _first_estimate(x: jax.Array, axes: tuple[int, ...], row: Row, epsilon: Epsilon) -> tuple[jax.Array, jax.Array]:
    """LayerNorm's factor, and roughly the mean of factor * x. That of a constant row on one device is exact."""
    own = dataclasses.replace(row, axis_name=None)
    (shrunk,) = own.means(axes, x * _SHRUNK)
    mean = shrunk / _SHRUNK
    if jnp.iscomplexobj(x):
        size = jnp.max(jnp.abs(row.keep(x)), axes, keepdims=True, initial=0)
    else:
        low = jnp.min(row.keep(x, np.inf), axes, keepdims=True, initial=np.inf)
        high = jnp.max(row.keep(x, -np.inf), axes, keepdims=True, initial=-np.inf)
        size = jnp.maximum(jnp.maximum(-low, high), 0)
    if epsilon.may_grow:
        mean = jnp.where(size < 1, own.means(axes, x)[0], mean)
    if not jnp.iscomplexobj(x):
        mean = jnp.where(low <= high, jnp.clip(mean, low, high), mean)
    if row.axis_name is not None:  # A maximum would take a collective of its own, and the mean of roots will do.
        mean, shrunk, root = row.across_devices([mean, mean * _SHRUNK, lax.sqrt(size)], axes)
        factor = epsilon.factor_for(lax.square(root))
        return factor, jnp.where(factor < 1, _times(shrunk, factor / _SHRUNK), _times(mean, factor))
    factor = epsilon.factor_for(size)
    return factor, _times(mean, factor)


def _summed(
    x: jax.Array, factor: Any, shift: jax.Array | None, axes: tuple[int, ...], native: np.dtype | None, row: Row
) -> tuple[jax.Array | None, jax.Array]:
    """The mean and the variance of factor * x, from its deviations from `shift`, a first estimate of the mean."""
    if shift is not None and native is not None:
        shift = round_to(shift, native)
    deviations = _times(x, factor) if shift is None else _times(x, factor) - shift
    if native is None:
        # The squares take the opposite sign, or XLA's CPU compiler would store the array that the two sums share.
        opposite = deviations if shift is None else _times(x, -factor) - jnp.negative(shift)
        first, second = row.means(axes, deviations, _abs_squared(opposite))
    else:
        first, second = row.divide(_native_sums(row.keep(deviations), axes, native), axes, x.shape)
    if shift is None:
        return None, second
    # A little too much is taken off, or a constant row could leave a rounding error that outweighs epsilon.
    return shift + first, jnp.maximum(second - _abs_squared(first) * (1 + _CANCELLED), 0)


def _moments(x: jax.Array, axes: tuple[int, ...], how: Statistics, row: Row, epsilon: Epsilon) -> _Scaled:
    """The moments' values, for any row and both variance methods."""
    if how.center and row.shard is not None:  # Merging the shards' own moments takes one collective instead of two.
        factors, means, variances = row.of_each_shard(*_moments(x, axes, how, WHOLE_ROW, epsilon))
        ratios = factors.min(0) / factors
        means *= ratios
        mean, between = _summed(means, 1.0, means[:1], (0,), None, WHOLE_ROW)
        assert mean is not None
        return _Scaled(factors.min(0), mean[0], between[0] + (variances * ratios * ratios).mean(0))
    if how.native == jnp.float16:  # It needs no factor, and its shift could not hold one.
        mean, variance = _summed(x, 1.0, row.means(axes, x)[0] if how.center else None, axes, how.native, row)
        return _Scaled(jnp.ones_like(variance), mean, variance)
    if how.center:
        factor, shift = _first_estimate(x, axes, row, epsilon)
        return _Scaled(factor, *_summed(x, factor, shift, axes, how.native, row))
    found = _mean_square(x, axes, row, epsilon)
    if how.native is None:
        return found
    return _Scaled(found.factor, *_summed(x, found.factor, None, axes, how.native, row))


def _moments_if_needed(
    x: jax.Array, stored: np.dtype, axes: tuple[int, ...], how: Statistics, row: Row, epsilon: Epsilon
) -> _Scaled:
    """The moments, from as many sums as Flax takes. A branch runs `_moments` too, if those won't do for some row.

    Only one CPU does this: a GPU would stall on the branch, and shards would need a collective to agree on it.
    """
    limits, mean = rescaling.limits(x.dtype), None
    # Each sum widens its own copy, or XLA would store one for both.
    first, second = (each.astype(x.dtype) for each in lax.optimization_barrier((x.astype(stored),) * 2))
    if how.center:
        total = row.own_sum(axes, first)
        (mean,) = row.divide([total], axes, x.shape)
    (variance,) = row.means(axes, lax.square(second if mean is None else second - mean))
    will_do = (variance <= limits.most) & (variance >= (limits.least if epsilon.may_grow else 0))
    if mean is not None:  # A tiny row's mean may have been flushed to 0, and its sum is not.
        will_do &= (jnp.abs(mean) <= _FARTHEST * lax.sqrt(variance)) & ((variance > 0) | (total == 0))
    plain = _Scaled(jnp.ones_like(variance), mean, variance)

    def for_each_row(narrow: jax.Array) -> _Scaled:
        wide = narrow.astype(x.dtype)
        careful = _with_derivatives(_moments(wide, axes, how, row, epsilon), wide, axes, row)
        return jax.tree.map(functools.partial(jnp.where, will_do), plain, careful)

    return lax.cond(will_do.all(), lambda _: plain, for_each_row, x.astype(stored))


def _with_derivatives(found: _Scaled, x: jax.Array, axes: tuple[int, ...], row: Row) -> _Scaled:
    """The same moments, as functions of x. A constant row goes back to a factor of 1, or epsilon would vanish."""
    factor, mean, variance = found
    if mean is None:
        return _Scaled(factor, None, with_derivative_of(*row.means(axes, _abs_squared(_times(x, factor))), variance))
    back = jnp.where((variance == 0) & (factor < 1), 1 / factor, 1)
    factor, mean = factor * back, _times(mean, back)
    deviations = row.keep(_times(x, factor) - mean)
    first, second = row.means(axes, deviations, _abs_squared(deviations))
    first = with_derivative_of(first, jnp.zeros_like(first))
    return _Scaled(factor, mean + first, with_derivative_of(second - _abs_squared(first), variance))


def _rsqrt_or_nan(variance: jax.Array) -> jax.Array:
    """NaN for a variance of infinity, which would otherwise give a row of zeros. Only a root of 0 turns negative.

    XLA does an RMSNorm in one pass only if this is a chain that uses each value once, and so it can't be a `where`.
    """
    root = lax.rsqrt(variance)
    return with_derivative_of(root, lax.square(lax.sqrt(root - jnp.finfo(root.dtype).tiny)))


class Standardized(NamedTuple):
    xhat: jax.Array  # (x - mean) * rstd
    scaled_rstd: jax.Array
    moments: _Scaled
    epsilon: Epsilon

    def times_rstd(self, values: jax.Array) -> jax.Array:
        """The product in two steps, since a huge row's own rstd is subnormal, and a tiny one's may overflow."""
        return _times(values * self.scaled_rstd, self.moments.factor)

    @property
    def rstd(self) -> jax.Array:
        return _times(self.scaled_rstd, self.moments.factor)

    @property
    def center(self) -> jax.Array:
        assert self.moments.mean is not None
        return _times(self.moments.mean, 1 / self.moments.factor)

    @property
    def variance(self) -> jax.Array:
        """The variance as a kernel's backward reads it, packed."""
        factor, _, variance = self.moments
        formula = rescaling.Moments(self.epsilon.formula, _A, _B, variance.dtype).packed
        return arithmetic.evaluate(formula, {_A: factor, _B: variance}, factor.dtype)


def standardize(
    x: jax.Array, axes: tuple[int, ...], how: Statistics, row: Row, epsilon: Epsilon, stored: np.dtype
) -> Standardized:
    """The norm of each row of x. `stored` is the narrowest dtype that holds x."""
    kept = row.keep(x)  # Before any arithmetic, whose derivative would multiply a NaN by 0.
    if row.is_on_one_cpu and how.native is None:
        moments = _moments_if_needed(x, stored, axes, how, row, epsilon)
    else:
        moments = _with_derivatives(_moments(lax.stop_gradient(kept), axes, how, row, epsilon), kept, axes, row)
    factor, mean, variance = moments
    total = variance + epsilon.scaled(factor)
    if epsilon.is_tiny:
        is_flat = (variance == 0) & (factor == 1)
        rstd = jnp.where(is_flat, 1 / jnp.asarray(epsilon.root), _rsqrt_or_nan(jnp.where(is_flat, 1, total)))
    elif row.mask is None:
        rstd = _rsqrt_or_nan(total)
    else:
        rstd = _rsqrt_or_nan(jnp.where(row.has_values(axes), total, 1))
    if row.mask is not None:  # A row with nothing in it gives the bias.
        rstd = jnp.where(row.has_values(axes), rstd, 0)
    rstd = rstd.astype(x.dtype)

    def xhat(x: jax.Array) -> jax.Array:
        return (_times(x, factor) if mean is None else _times(x, factor) - mean) * rstd

    # What is left out counts as 0 if its xhat is not finite, so that it reaches no gradient. That needs no second look
    # at the mask, since any other such value has made its whole row NaN already.
    if row.mask is not None:
        x = jnp.where(jnp.isfinite(xhat(x)), x, 0)
    return Standardized(xhat(x), rstd, moments, epsilon)


def with_one_sum(x: jax.Array, axes: tuple[int, ...], epsilon: Epsilon) -> jax.Array:
    """RMSNorm's xhat at no cost over the plain formula, for a usual epsilon. It is not for derivatives.

    Its factor is one constant, the least at which epsilon still outweighs the squares that vanish. So its range ends
    near 1e29 in f32, for an epsilon of 1e-6. The pass gives it the whole range wherever that costs no byte.
    """
    size = np.finfo(x.dtype).maxexp // 128
    factor = 2.0 ** math.ceil((size * math.log2(_LEAST_SCALED_EPSILON) - math.log2(epsilon.formula.attribute)) / 2)
    with jax.named_scope(ONE_SUM_SCOPE):
        return x * (_scaled_rstd(x * factor, axes, epsilon.formula.attribute * factor * factor) * factor)


def with_a_maximum(x: jax.Array, axes: tuple[int, ...], epsilon: Epsilon) -> jax.Array:
    """RMSNorm's xhat for rows of any size, in a form that XLA keeps in one kernel on a GPU. It is not for derivatives.

    That form can't use a row's factor twice. So epsilon, a constant, keeps a factor of its own. A row takes a smaller
    one only if that leaves it so large that epsilon does not count.
    """
    step = rescaling.limits(x.dtype).step
    own = epsilon.factor_for(jnp.asarray(epsilon.root))
    largest = jnp.max(jnp.abs(x), axes, keepdims=True, initial=-np.inf) * step**-1.375
    factor = jnp.minimum(own, 1 / lax.reduce_precision(largest, jnp.finfo(x.dtype).nexp, 0))
    return x * factor * _scaled_rstd(x * factor, axes, epsilon.scaled(own))


def _scaled_rstd(x: jax.Array, axes: tuple[int, ...], epsilon: Any) -> jax.Array:
    return _rsqrt_or_nan(WHOLE_ROW.means(axes, lax.square(x))[0] + epsilon)
