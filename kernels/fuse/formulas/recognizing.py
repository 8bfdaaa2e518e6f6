"""Finds the functions that XLA has spelled out, which the generator has cheaper forms of.

Their spelling changes with the version, so a function is known by its values at every bf16 number.
"""

import functools
import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from fusednorm.kernels.ir.table import COMPARISONS
from fusednorm.kernels.ir.values import (
    Pieces,
    Statistics,
    Value,
    apply,
    in_forms,
    in_order,
    placeholder,
    rewritten,
    work_out,
)

_NUMPY: dict[str, Any] = {name: getattr(np.ndarray, f"__{name}__") for name in COMPARISONS}
_NUMPY |= {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative, "abs": np.abs}
_NUMPY |= {"exp": np.exp, "select": np.where, "max2": np.maximum, "min2": np.minimum}
_FUNCTIONS: dict[str, Any] = {"logistic": lambda x: np.exp(-np.logaddexp(0, -x)), "erfc": np.vectorize(math.erfc)}
_MOST_OPERATIONS = 128
_X = placeholder(0)


def _in_numpy(value: Value, *arguments: np.ndarray) -> np.ndarray:
    return np.asarray(_NUMPY[value.op](*arguments) if arguments else value.attribute)


@functools.lru_cache(maxsize=256)
def _name_of(function: Value) -> str | None:
    with np.errstate(all="ignore"):
        x = np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16).astype(np.float64)
        found = work_out([function], {_X: x}, _in_numpy)[function]
        for name, exact in _FUNCTIONS.items():
            if all(np.allclose(found[at], exact(x[at]), 1e-5, 1e-37, True) for at in (slice(0, None, 97), ...)):
                return name
    return None


def _near(value: Value, until: Value | None = None) -> list[Value] | None:
    """The arithmetic that leads to it, with what that starts from. None if there is too much."""
    found, pending = {value: None}, [value]
    while pending and len(found) < _MOST_OPERATIONS:
        each = pending.pop(0)
        new = (
            [a for a in dict.fromkeys(each.arguments) if a not in found] if each.op in _NUMPY and each != until else []
        )
        found |= dict.fromkeys(new)
        pending += new
    return None if pending and until else list(found)


def _recognized(value: Value) -> Value:
    if value.op not in ("div", "select") or not value.is_wide:
        return value
    x = next((each for each in _near(value) or () if each.op == "exp"), None)
    while x and (x.op in ("exp", "neg", "abs") or (x.op == "mul" and len(set(x.arguments)) == 1)):
        x = x.arguments[0]
        parts = _near(value, x)
        is_of_x = parts and all(each.op in (*_NUMPY, "constant") or each == x for each in parts)
        if is_of_x and (name := _name_of(rewritten((value,), {x: _X})[0])):
            return x.apply(name)
    return value


def _without_their_casts(roots: Pieces) -> Pieces:
    """The formulas without the rounding of an argument that only its function and that function's slope read."""
    values = in_order(roots)
    casts = {x for value in values if value.op in _FUNCTIONS for x in value.arguments if x.op == "round_forward"}
    others = {x for value in values if value.op not in (*_FUNCTIONS, "mul") for x in value.arguments}
    stored = {value.arguments[0] for value in values if value.op == "round"}
    return in_forms(roots, {cast: cast.arguments[0] for cast in casts - others if cast.arguments[0] not in stored})


def with_functions(roots: Pieces) -> Pieces:
    has_any = any(value.op == "exp" for value in in_order(roots))
    return _without_their_casts(rewritten(roots, {}, _recognized)) if has_any else roots


def _with_a_constant(value: Value, op: str) -> tuple[Value, float]:
    """The other argument of that operation, and its constant. If there is none, the value itself and NaN."""
    for other, number in itertools.permutations(value.arguments) if value.op == op else ():
        if number.op == "constant":
            return other, number.attribute
    return value, math.nan


def with_a_layers_range(variance: Value, width: int) -> Value:
    """The rsqrt of mean((factor * x)^2) + epsilon, by the statistics of our own kernels, which can't overflow.

    If XLA has put it in any other form, it keeps its own arithmetic.
    """
    mean, epsilon = _with_a_constant(variance, "add")
    total, share = _with_a_constant(mean, "mul")
    squares = [term for term in total.arguments if term.op == "mul" and len(set(term.arguments)) == 1]
    is_a_mean = total.op == "sum" and math.isclose(share * len(squares) * width, 1, rel_tol=1e-6)
    if is_a_mean and len(squares) == len(total.arguments) and epsilon > 0:
        row, factors = zip(*(_with_a_constant(square.arguments[0], "mul") for square in squares), strict=True)
        if all(factor == factors[0] > 0 for factor in factors):
            norm = apply("norm", epsilon / factors[0] ** 2, *row, attribute=Statistics(center=False))
            return apply("rstd", norm) * (1 / factors[0])
    return apply("rsqrt", variance)
