"""The tangent and the backward of a layer's norm, as formulas.

An elementwise operation multiplies each argument's tangent by a slope, which is its own transpose. The Jacobian of a
norm is symmetric too. So the same formulas serve both directions.
"""

import collections
from collections.abc import Iterable, Mapping

from fusednorm.kernels.ir.table import ELEMENTWISE, Slope
from fusednorm.kernels.ir.values import Statistics, Value, apply, in_order, total


def _slopes(y: Value) -> list[tuple[Value, Slope]]:
    """Each argument that an elementwise y moves with, and its slope, in the table's form."""
    if y.op == "mul" and y.arguments[0] == y.arguments[1]:
        return [(y.arguments[0], lambda t, y, x, _: t.times(x * 2.0))]
    if y.op == "deferred":  # It lies only inside slopes, which the reference differentiates.
        return []
    if y.op == "slopes":
        pairs = zip(y.arguments[1::2], y.arguments[2::2], strict=True)
        return [(x, lambda t, *_, slope=slope: t.times(slope)) for x, slope in pairs]
    return [(x, slope) for x, slope in zip(y.arguments, ELEMENTWISE[y.op].slopes, strict=True) if slope]


def _jacobian(xhat: Value, v: Value) -> Value:
    """The norm's Jacobian times v: rstd * (v - mean(v) - xhat * mean(v * xhat)). RMSNorm has no mean(v)."""
    norm = xhat.arguments[0]
    centered = v - apply("mean", v) if norm.attribute.center else v
    return apply("rstd", norm) * (centered - xhat * apply("along", norm, v))


def _by_epsilon(norm: Value) -> Value:
    """The share of itself by which the standardized row moves with epsilon."""
    return apply("rstd", norm) * apply("rstd", norm) * -0.5


def tangents(roots: Iterable[Value], given: Mapping[Value, Value]) -> dict[Value, Value]:
    """The tangent of each value that moves, from those of some loads."""
    moved = dict(given)
    for y in in_order(roots):
        terms = []
        if y.op == "standardized":
            norm, x = y.arguments
            epsilon = norm.arguments[0]
            if x in moved:
                terms.append(_jacobian(y, moved[x]))
            if epsilon in moved:
                terms.append(y * (moved[epsilon] * _by_epsilon(norm)))
        elif y.op != "norm" and not y.is_bool and any(x in moved for x in y.arguments):
            terms = [slope(moved[x], y, *y.arguments) for x, slope in _slopes(y) if x in moved]
        if terms:
            moved[y] = total(terms)
    return moved


def cotangents(given: Mapping[Value, Value]) -> dict[Value, Value]:
    """The cotangent of each value that the given ones need, from those of the given ones."""
    terms = collections.defaultdict(list, {y: [t] for y, t in given.items()})
    by_column: dict[Value, list[Value]] = collections.defaultdict(list)  # Of a row's one number, not yet summed.
    found: dict[Value, Value] = {}
    for y in reversed(in_order(given)):
        if by_column[y]:
            terms[y].append(apply("sum", total(by_column[y])))
        if not terms[y] or y.is_bool:
            continue
        t = found[y] = total(terms[y])
        if y.op == "standardized":
            norm, x = y.arguments
            terms[x].append(_jacobian(y, t))
            terms[norm.arguments[0]].append(apply("sum", t * y) * _by_epsilon(norm))
        elif y.arguments:
            for x, slope in _slopes(y):
                (by_column if y.is_wide and not x.is_wide else terms)[x].append(slope(t, y, *y.arguments))
    return found


def as_derivatives_see(value: Value) -> Value:
    """A rule for `rewrite`. Derivatives ignore `round_before_scale`, and sum in the compute dtype."""
    if value.op == "norm":
        return Value("norm", *value.arguments, attribute=Statistics(*value.attribute[:2]))
    return value.arguments[0] if value.op == "round_forward" else value
