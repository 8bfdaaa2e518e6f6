"""How a norm keeps its range: a row whose squares would overflow or vanish is multiplied by a power of two first.

That *factor* is exact, and is 1 for an ordinary row. The mean and the variance are those of factor * x. Then

    xhat = (factor * x - mean) * scaled_rstd,  where  scaled_rstd = rsqrt(variance + epsilon * factor^2)

and the row's own rstd is scaled_rstd * factor.

A sum of squares that passes between launches has no factor beside it, which would cost bytes. It is *packed*: one that
is out of range is stored as minus its root, and that root is divided by `ROOT_DIVISOR` if it is large.
"""

import math
from typing import NamedTuple

import numpy as np

from fusednorm.kernels.ir.values import ONE, ZERO, Value, apply, constant

MOST_STEPS = 3
# How often a kernel may sum a row again. A constant row comes within a few ulps of its mean, lands on it, and then sums
# only zeros. Native bf16 may need more, and a huge row also takes its factor down and back.
MOST_ROUNDS = 4 + 2 * MOST_STEPS
ROOT_DIVISOR = 2.0**20  # The root of a sum of 2^38 squares then fits.
_NEVER_SUBNORMAL = 2.0**-99


class Limits(NamedTuple):
    """Powers of two, in proportion to a dtype's exponents."""

    step: float  # A kernel changes a factor by so much at a time. `MOST_STEPS` of them bring any row into range.
    least: float  # Of a variance or an epsilon that outweighs every square that has vanished.
    most: float  # Of a variance that is stored as it is.
    down: float  # The factor for any row with a variance over `most`.
    up: float  # And for any with one under `least`.


def limits(dtype: np.dtype) -> Limits:
    return Limits(*(2.0 ** (power * np.finfo(dtype).maxexp // 128) for power in (40, -70, 110, -70, 90)))


def may_grow(epsilon: Value, dtype: np.dtype) -> bool:
    """Whether tiny rows need a factor too. Beside a usual epsilon their variance does not count."""
    return epsilon.op != "constant" or epsilon.attribute < limits(dtype).least


def _where(condition: Value, if_true: Value | float, if_false: Value | float) -> Value:
    return apply("select", condition, if_true, if_false)


class Moments(NamedTuple):
    """A norm's statistics, as formulas. A constant row has no factor under 1, or epsilon would vanish."""

    epsilon: Value
    factor: Value
    variance: Value
    dtype: np.dtype

    def _roots(self) -> tuple[Value, Value]:
        epsilon, factor, variance, dtype = self
        if epsilon == ZERO or not may_grow(epsilon, dtype):
            total = variance + factor * epsilon * factor if epsilon != ZERO else variance
            if epsilon != ZERO and dtype.itemsize == 4:  # It changes no bit, and spares the root its test for those.
                total += _NEVER_SUBNORMAL
            return apply("rsqrt", total), apply("rsqrt", total) * factor
        if epsilon.op == "constant":  # Its root may fit the dtype where it does not itself.
            root = math.sqrt(epsilon.attribute)
            scaled = (factor * root) * (factor * root)
            alone = constant(1 / root if 1 / root <= float(np.finfo(dtype).max) else math.inf)
        else:
            scaled, alone = factor * epsilon * factor, apply("rsqrt", epsilon)
        both = apply("rsqrt", variance + scaled)
        is_flat, is_outweighed = apply("eq", variance, 0.0), apply("eq", scaled, math.inf)
        return (
            _where(is_flat, alone, _where(is_outweighed, alone / factor, both)),
            _where(apply("or", is_flat, is_outweighed), alone, both * factor),
        )

    @property
    def scaled_rstd(self) -> Value:
        return Value("named", self._roots()[0], attribute="scaled_rstd")

    @property
    def rstd(self) -> Value:
        return Value("named", self._roots()[1], attribute="rstd")

    def without_center(self, x: Value) -> Value:
        """RMSNorm's xhat. Only a tiny row's rstd can overflow, so a usual epsilon spares each element a product."""
        return x * self.factor * self.scaled_rstd if may_grow(self.epsilon, self.dtype) else x * self.rstd

    @property
    def packed(self) -> Value:
        """The row's own variance, and NaN for a row that is not finite."""
        epsilon, factor, variance, dtype = self
        own, root = variance / factor / factor, variance * 0.0 - apply("sqrt", variance)
        if may_grow(epsilon, dtype):
            own = _where(apply("lt", own, limits(dtype).least), root / factor, own)
        return _where(apply("le", own, limits(dtype).most), own, root * (1 / ROOT_DIVISOR) / factor)

    @classmethod
    def unpacked(cls, epsilon: Value, packed: Value, dtype: np.dtype) -> "Moments":
        small = _where(apply("lt", packed, 0.0), limits(dtype).up, ONE) if may_grow(epsilon, dtype) else ONE
        factor = Value("named", _where(apply("lt", packed, -1.0), limits(dtype).down, small), attribute="factor")
        return cls(epsilon, factor, squares_of(packed, factor), dtype)


def squares_of(packed: Value, factor: Value) -> Value:
    """The sum of squares that was packed, for terms that are multiplied by that factor."""
    root = packed * factor * _where(apply("lt", packed, -1.0), ROOT_DIVISOR, ONE)
    return _where(apply("lt", packed, 0.0), root * root, packed * factor * factor)


def size_of(packed: Value) -> Value:
    """The root of a packed sum of squares, or less by `ROOT_DIVISOR`."""
    return _where(apply("lt", packed, 0.0), -packed, apply("sqrt", packed))


def factor_for(size: Value, epsilon: Value, dtype: np.dtype) -> Value:
    """The factor that brings that size within half a step of 1."""
    step, factor = limits(dtype).step, ONE
    for count in range(1, MOST_STEPS + 1):
        factor = _where(apply("gt", size, step ** (count - 0.5)), step**-count, factor)
        if may_grow(epsilon, dtype):
            factor = _where(apply("lt", size, step ** (0.5 - count)), step**count, factor)
    return Value("named", factor, attribute="factor")
