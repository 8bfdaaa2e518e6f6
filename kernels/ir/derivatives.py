"""The tangent and the backward of a region, as formulas.

An elementwise operation multiplies each argument's tangent by a slope, and so is its own transpose. So is the Jacobian
of a norm. So the table's slopes serve both directions.
"""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence

from fusednorm.kernels.ir.table import ELEMENTWISE
from fusednorm.kernels.ir.values import ONE, ZERO, Statistics, Value, apply, in_order, total


def _elementwise(y: Value) -> list[tuple[Value, Callable[[Value], Value]]]:
    """Each argument that y moves with, and how."""

    def times(slope: Value) -> Callable[[Value], Value]:
        return lambda t: t.times(slope)

    def of_record(slope: Callable[..., Value]) -> Callable[[Value], Value]:
        return lambda t: slope(t, y, *y.arguments)

    if y.op == "mul" and y.arguments[0] == y.arguments[1]:
        return [(y.arguments[0], times(y.arguments[0] * 2.0))]
    if y.op in ("slopes", "deferred"):  # A `deferred` lies only inside slopes, which the reference differentiates.
        pairs = y.arguments[1:] * (y.op == "slopes")
        return list(zip(pairs[::2], map(times, pairs[1::2]), strict=True))
    return [(x, of_record(slope)) for x, slope in zip(y.arguments, ELEMENTWISE[y.op].slopes, strict=True) if slope]


def _share_of_maximum(y: Value) -> list[Value]:
    """For each piece. Ties share equally."""
    hits = [apply("select", apply("eq", piece, y), ONE, ZERO) for piece in y.arguments]
    return [hit / apply("sum", *hits) for hit in hits]


def _standardized(norm: Value) -> list[Value]:
    return [apply("standardized", norm, piece) for piece in norm.arguments[1:]]


def _jacobian(norm: Value, v: Sequence[Value]) -> list[Value]:
    """Of the standardized row: rstd * (v - mean(v) - xhat * mean(v * xhat)). RMSNorm has no mean(v)."""
    centered = [piece - apply("mean", *v) for piece in v] if norm.attribute.center else v
    along, rstd = apply("along", norm, *v), apply("rstd", norm)
    return [rstd * (piece - xhat * along) for piece, xhat in zip(centered, _standardized(norm), strict=True)]


def _by_epsilon(norm: Value) -> Value:
    """The standardized row moves by this share of itself."""
    return apply("rstd", norm) * apply("rstd", norm) * -0.5


def tangents(roots: Iterable[Value], given: Mapping[Value, Value]) -> dict[Value, Value]:
    """Of each value that moves, from those of some loads."""
    moved = dict(given)
    for y in in_order(roots):
        terms = []
        if y.op == "standardized":
            norm, piece = y.arguments
            epsilon, *pieces = norm.arguments
            if any(x in moved for x in pieces):
                terms.append(_jacobian(norm, [moved.get(x, ZERO) for x in pieces])[pieces.index(piece)])
            if epsilon in moved:
                terms.append(y * (moved[epsilon] * _by_epsilon(norm)))
        elif y.is_bool or y.op == "norm" or not any(x in moved for x in y.arguments):
            continue
        elif y.op == "sum":
            terms.append(apply("sum", *(moved[x] for x in y.arguments if x in moved)))
        elif y.op == "max":
            shares = zip(y.arguments, _share_of_maximum(y), strict=True)
            terms.append(apply("sum", *(moved[x] * share for x, share in shares if x in moved)))
        else:
            terms += [linear(moved[x]) for x, linear in _elementwise(y) if x in moved]
        if terms:
            moved[y] = total(terms)
    return moved


def cotangents(given: Sequence[tuple[Value, Value]]) -> dict[Value, Value]:
    """Of each load, from pairs of a value and a cotangent that has a number for each column, or for each row."""
    terms: dict[Value, list[Value]] = collections.defaultdict(list)
    by_column: dict[Value, list[Value]] = collections.defaultdict(list)  # Of a row's one number, not yet summed.
    found: dict[Value, Value] = {}

    def send(x: Value, t: Value, from_columns: bool) -> None:
        (by_column if from_columns and not x.is_wide else terms)[x].append(t)

    for y, t in given:
        send(y, t, t.is_wide)
    for y in reversed(in_order(y for y, _ in given)):
        if y.op == "norm" and any(xhat in found for xhat in _standardized(y)):
            epsilon, *pieces = y.arguments
            # A piece that occurs twice has all of its cotangent at the first place.
            v = [found.pop(xhat, ZERO) for xhat in _standardized(y)]
            for x, t in zip(pieces, _jacobian(y, v), strict=True):
                send(x, t, True)
            send(epsilon, apply("sum", *map(Value.__mul__, v, _standardized(y))) * _by_epsilon(y), False)
        if by_column[y]:
            terms[y].append(apply("sum", total(by_column[y])))
        if not terms[y] or y.is_bool:
            continue
        t = found[y] = total(terms[y])
        if y.op in ("sum", "max"):
            shares = _share_of_maximum(y) if y.op == "max" else [ONE] * len(y.arguments)
            for x, share in zip(y.arguments, shares, strict=True):
                send(x, t * share, True)
        elif y.arguments and y.op != "standardized":
            for x, linear in _elementwise(y):
                send(x, linear(t), y.is_wide)
    return found


_LINEAR = ("add", "sub", "neg", "sum", "round", "round_forward", "cast", "reduce_precision")


def is_linear(roots: Iterable[Value], names: set[str]) -> bool:
    """In the operands of those names. As in JAX, adding a constant counts as linear."""
    moving: set[Value] = set()
    for y in in_order(roots):
        moves = [x in moving for x in y.arguments]
        allowed = {"mul": not all(moves), "div": moves[1:] == [False], "select": moves[:1] == [False]}
        if any(moves) and not allowed.get(y.op, y.op in _LINEAR):
            return False
        if any(moves) or (y.op == "load" and y.attribute.name in names):
            moving.add(y)
    return True


def as_derivatives_see(value: Value) -> Value:
    """A rule for `rewrite`. Derivatives ignore `round_before_scale`, and sum in the compute dtype."""
    if value.op == "norm":
        return Value("norm", *value.arguments, attribute=Statistics(*value.attribute[:2]))
    return value.arguments[0] if value.op == "round_forward" else value
