"""Orders a formula's sums along the row into exchanges. The threads of a row meet once in each.

A norm's exchange also finds the mean of v * xhat for the backward, as the covariance of v and x.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fusednorm.kernels.ir import rescaling
from fusednorm.kernels.ir.spec import Call
from fusednorm.kernels.ir.table import OF_A_ROW, REDUCTIONS
from fusednorm.kernels.ir.values import Pieces, Statistics, Value, apply, in_order, rewritten, total

_KEEP_ZEROS = ("add", "sub", "neg", "round", "round_unstored")
_F32 = np.dtype("float32")


class Exchange(NamedTuple):
    """What to sum, in terms of loads and of what earlier exchanges found."""

    statistics: Statistics | None  # None if the exchange has no norm.
    x: Pieces  # The norm's row.
    v: Pieces  # Empty if no covariance is wanted.
    sums: Pieces
    maxima: Pieces
    found: Pieces  # The factor, shift, mean and variance, the mean of v and the covariance, the sums and the maxima.
    may_grow: bool = False  # Whether tiny rows need a factor, as huge ones do.

    @property
    def terms(self) -> Pieces:
        return self.x + self.v + self.sums + self.maxima


@dataclasses.dataclass(frozen=True)
class Formula:
    exchanges: tuple[Exchange, ...]
    results: Pieces  # Each piece of each result in turn.

    @property
    def summed(self) -> list[Value]:
        """All that the exchanges work out."""
        return in_order(term for each in self.exchanges for term in each.terms)

    def held(self) -> list[set[Value]]:
        """For each exchange, the wide values that a thread has by then, and needs afterwards."""
        held = []
        for index, each in enumerate(self.exchanges):
            before = in_order(term for earlier in self.exchanges[: index + 1] for term in earlier.terms)
            later = [*self.results, *(term for after in self.exchanges[index + 1 :] for term in after.terms)]
            loaded = [value for value in self.summed if value.op == "load"]
            needed = set(in_order([*later, *each.x, *each.v], before)) & {*before, *loaded}
            held.append({value for value in needed if value.is_wide})
        return held


def is_zero_in_padding(value: Value) -> bool:
    """Whether it is sure to be zero past a row's end. Loads are, and only sums and products of them stay so."""
    zero, finite = set[Value](), set[Value]()
    for each in in_order([value]):
        if not each.is_wide or (each.op in ("load", "mul", *_KEEP_ZEROS) and finite.issuperset(each.arguments)):
            finite.add(each)
            stays = any if each.op == "mul" else all
            if each.is_wide and stays(argument in zero for argument in each.arguments):
                zero.add(each)
    return value in zero


def for_kernels(value: Value) -> Value:
    """A rule for `rewrite` that drops the operations which matter only to derivatives."""
    if value.op in ("round_forward", "cast"):
        return apply("round", *value.arguments, attribute=value.attribute)
    return value.arguments[0] if value.op in ("slopes", "deferred", "stop_gradient") else value


def _is_ready(values: Iterable[Value], done: Iterable[Value]) -> bool:
    known = set(done)
    return not any(value.op in OF_A_ROW and value not in known for value in in_order(values, known))


@functools.lru_cache(maxsize=256)
def schedule(results: Pieces, width: int, dtype: np.dtype = _F32) -> Formula:
    """The exchanges and the results, for pieces of that width and arithmetic in that dtype."""
    results = rewritten(results, {}, for_kernels)
    waiting = [value for value in in_order(results) if value.op in OF_A_ROW]
    done: dict[Value, Value] = {}  # A norm becomes its epsilon, factor, shift, mean and variance.
    exchanges: list[Exchange] = []

    def spelled_out(values: Iterable[Value]) -> Pieces:
        return rewritten(tuple(values), done, functools.partial(_in_moments, dtype=dtype))

    while waiting:
        alongs = [value for value in waiting if value.op == "along" and _is_ready(value.arguments[1:], done)]
        ready = [value for value in waiting if _is_ready(value.arguments, done)]
        norms = [value for value in ready if value.op == "norm"]
        along = next((value for value in alongs if value.arguments[0] in norms), None)
        norm = along.arguments[0] if along else next(iter(norms), None)
        # The norm's exchange needs the mean of v in any case.
        mean_v = Value("mean", *along.arguments[1:]) if along and norm and norm.attribute.center else None
        ready = [value for value in ready if value != mean_v]
        sums, maxima = ([v for v in ready if v.op != "norm" and (v.op == "max") == wanted] for wanted in (False, True))

        names = ["factor", "shift", "mean", "variance"] if norm else []
        names += [name for name, value in (("mean_v", mean_v), ("covariance", along)) if value]
        names += ["sum"] * len(sums) + ["max"] * len(maxima)
        found = tuple(Value("found", attribute=(name, len(exchanges), index)) for index, name in enumerate(names))
        terms = spelled_out(map(_term, sums + maxima))
        x, v = (spelled_out(value.arguments[1:] if value else ()) for value in (norm, along))
        how, may_grow = None, False
        if norm:
            (epsilon,) = spelled_out(norm.arguments[:1])
            how, may_grow = norm.attribute, rescaling.may_grow(epsilon, dtype)
            done[norm] = Value("moments", epsilon, *found[:4], attribute=how)
        exchanges.append(Exchange(how, x, v, terms[: len(sums)], terms[len(sums) :], found, may_grow))

        if along:
            scaled_rstd = _moments(done[along.arguments[0]], dtype).scaled_rstd
            done[along] = Value("named", found[names.index("covariance")] * scaled_rstd, attribute="mean_v_xhat")
        if mean_v:
            done[mean_v] = found[names.index("mean_v")]
        for value, result in zip(reversed(sums + maxima), reversed(found), strict=False):
            pieces = len(value.arguments[1:] if value.op == "along" else value.arguments)
            done[value] = result if value.op in ("sum", "max") else result * (1 / (pieces * width))
        waiting = [value for value in waiting if value not in done]
    return Formula(tuple(exchanges), spelled_out(results))


def of_call(call: Call) -> Formula:
    return schedule(call.roots, call.width, call.spec.compute_dtype)


def _term(reduction: Value) -> Value:
    if reduction.op in REDUCTIONS:
        return functools.reduce(functools.partial(apply, REDUCTIONS[reduction.op]), reduction.arguments)
    if reduction.op == "along":
        norm, *v = reduction.arguments
        return total(map(Value.__mul__, v, (apply("standardized", norm, x) for x in norm.arguments[1:])))
    return total(reduction.arguments)


def _moments(finished: Value, dtype: np.dtype) -> rescaling.Moments:
    epsilon, factor, _, _, variance = finished.arguments
    return rescaling.Moments(epsilon, factor, variance, dtype)


def _in_moments(value: Value, dtype: np.dtype) -> Value:
    if value.op not in ("rstd", "center", "variance", "standardized"):
        return value
    finished = value.arguments[0]
    (_, factor, shift, mean, _), moments = finished.arguments, _moments(finished, dtype)
    match value.op:
        case "rstd":
            return moments.rstd
        case "center":
            return (shift + mean) / factor
        case "variance":
            return moments.packed
    x, rstd = value.arguments[1], moments.scaled_rstd
    xhat = (x * factor - shift) * rstd - mean * rstd if finished.attribute.center else moments.without_center(x)
    return Value("named", xhat, attribute="xhat")


def in_two_launches(formula: Formula, loads: dict[Value, Value]) -> tuple[Formula, Formula]:
    """A formula that only stores the values `needed_later`, and one that gets them from their `loads`."""
    return Formula(formula.exchanges, tuple(loads)), Formula((), rewritten(formula.results, loads))


def needed_later(formula: Formula) -> list[Value]:
    used = set(in_order(formula.results))
    return [value for value in itertools.chain(*(each.found for each in formula.exchanges)) if value in used]
