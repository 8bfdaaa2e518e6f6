"""Rewrites formulas for a split reduction, in which each statistic of a row is found by launches of its own.

What is left to find are `sum`, and the `center` and `variance` of a norm. Slabs are merged by their means and their
sums of squares about those, so that an offset cancels nothing. Those sums and the `variance` are packed, as
`ir/rescaling.py` describes.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from fusednorm.kernels.backends.planning import exchanges
from fusednorm.kernels.ir import rescaling
from fusednorm.kernels.ir.spec import Call
from fusednorm.kernels.ir.values import Value, apply, in_order, rewrite

_STATISTICS = ("sum", "center", "variance")


def spelled_out(call: Call) -> tuple[dict[str, Value], dict[Value, Value]]:
    """Each result, and the load of each statistic that the forward has saved."""

    def moments(norm: Value) -> rescaling.Moments:
        return rescaling.Moments.unpacked(norm.arguments[0], apply("variance", norm), call.spec.compute_dtype)

    def xhat(norm: Value, x: Value) -> Value:
        if not norm.attribute.center:
            return Value("named", moments(norm).without_center(x), attribute="xhat")
        factor, rstd = moments(norm).factor, moments(norm).scaled_rstd
        return Value("named", (x * factor - apply("center", norm) * factor) * rstd, attribute="xhat")

    def rule(value: Value) -> Value:
        match value.op, *value.arguments:
            case "rstd", Value() as norm:
                return moments(norm).rstd
            case "standardized", Value() as norm, Value() as x:
                return xhat(norm, x)
            case "along", Value() as norm, Value() as v:
                return apply("sum", v * xhat(norm, norm.arguments[1])) * (1 / call.width)
            case "mean", Value() as v:
                return apply("sum", v) * (1 / call.width)
        return exchanges.for_kernels(value)

    saved = call.saved_statistics
    new = rewrite([*saved, *call.roots], {}, rule)
    return {name: new[value] for name, (value,) in call.formulas.items()}, {new[v]: load for v, load in saved.items()}


def pending(values: Iterable[Value], known: Mapping[Value, Value]) -> list[Value]:
    return [value for value in in_order(values, known) if value.op in _STATISTICS and value not in known]


def ready(values: Iterable[Value], known: Mapping[Value, Value]) -> list[Value]:
    """The statistics that those values wait for, and that wait for none themselves."""
    return [value for value in pending(values, known) if not pending([term(value)], known)]


def term(statistic: Value) -> Value:
    (argument,) = statistic.arguments
    return argument if statistic.op == "sum" else argument.arguments[1]


def may_grow(statistics: Iterable[Value], dtype: np.dtype) -> bool:
    """Whether any of them is of a norm whose tiny rows need a factor."""
    return any(rescaling.may_grow(each.arguments[0].arguments[0], dtype) for each in statistics if each.op != "sum")


def _stem(statistic: Value, names: Mapping[Value, str]) -> str | None:
    """The name under which a LayerNorm's center and variance share partial sums. None for any other statistic."""
    (norm,) = statistic.arguments
    if statistic.op == "sum" or not norm.attribute.center:
        return None
    return next(name for other, name in names.items() if other.arguments == statistic.arguments)


def terms(names: Mapping[Value, str]) -> dict[str, Value]:
    """What a pass accumulates for each channel, by the name of its partial sums."""
    found: dict[str, Value] = {}
    for statistic, name in names.items():
        stem = _stem(statistic, names)
        own = f"{name}_{'sum' if statistic.op == 'sum' else 'squares'}"
        found |= dict.fromkeys([f"{stem}_mean", f"{stem}_spread"] if stem else [own], term(statistic))
    return found


def folded(names: Mapping[Value, str], partial: Mapping[str, Value], width: int, dtype: np.dtype) -> dict[Value, Value]:
    """Each statistic, from a group's partial sums and the `pixels` in each."""
    found, pixels = {}, partial["pixels"]
    for statistic, name in names.items():
        if statistic.op == "sum":
            found[statistic] = apply("sum", partial[f"{name}_sum"])
            continue
        stem, epsilon = _stem(statistic, names), statistic.arguments[0].arguments[0]
        packed = partial[f"{stem}_spread" if stem else f"{name}_squares"]
        size = rescaling.size_of(packed)
        if stem:
            size = apply("max2", size, apply("abs", partial[f"{stem}_mean"]))
        factor = rescaling.factor_for(apply("max", size), epsilon, dtype)
        squares = rescaling.squares_of(packed, factor)
        if stem:
            means = partial[f"{stem}_mean"] * factor
            mean = apply("sum", pixels * means) * (1 / width)
            mean += apply("sum", pixels * (means - mean)) * (1 / width)  # Which makes a constant row's exact.
            squares += pixels * (means - mean) * (means - mean)
        moments = rescaling.Moments(epsilon, factor, apply("sum", squares) * (1 / width), dtype)
        found[statistic] = mean / factor if statistic.op == "center" else moments.packed
    return found
