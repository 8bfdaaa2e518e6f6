"""Every operation that a formula may hold. A new elementwise one takes a record here, and a spelling in each generator.

Users' tuning files hold digests of formulas, so no name or slope may change its form.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from fusednorm.kernels.ir.rounding import cast_and_back, round_to

# Takes an argument's tangent, the result and the arguments, and gives that argument's part of the result's tangent.
Slope = Callable[..., Any]
FLAT = None  # The slope for an argument that the result does not move with.


class Elementwise(NamedTuple):
    primitive: str | None  # JAX's, where it takes the same arguments.
    hlo: str | None  # XLA's opcode.
    reference: Callable[..., Any]  # It gets the value's attribute last, if there is one.
    slopes: tuple[Slope | None, ...]  # One for each argument, with JAX's conventions at ties and kinks.
    gives_bool: bool = False
    is_costly: bool = False  # It needs many instructions and temporaries.


def _same(t: Any, *_: Any) -> Any:
    return t


def _also_rounded(t: Any, y: Any, x: Any) -> Any:
    return t.apply(y.op, attribute=y.attribute)


def _to_the_winner(test: str) -> tuple[Slope, Slope]:
    def slope(t: Any, own: Any, other: Any) -> Any:
        return own.apply(test, other).apply("select", t, own.apply("eq", other).apply("select", t * 0.5, 0.0))

    return lambda t, y, a, b: slope(t, a, b), lambda t, y, a, b: slope(t, b, a)


def _by_exponent(t: Any, y: Any, x: Any, _: Any) -> Any:
    return t.times(x.apply("eq", 0.0).apply("select", 1.0, x).apply("log") * y)


def _smooth(name: str, hlo: str | None, derivative: Callable[[Any, Any], Any], is_costly: bool = True) -> Elementwise:
    """A function of one argument, with its derivative in terms of x and y."""
    return Elementwise(name, hlo, getattr(lax, name), (lambda t, y, x: t.times(derivative(x, y)),), is_costly=is_costly)


def _cast(x: Any, dtype: Any) -> Any:
    return x.astype(dtype)


def _to_bits(x: Any, dtype: Any) -> Any:
    return x.astype(dtype).view(f"int{8 * dtype.itemsize}")


SHIFTS = ("shift_left", "shift_right_logical", "shift_right_arithmetic")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
LOGIC = {"and": (FLAT, FLAT), "or": (FLAT, FLAT), "xor": (FLAT, FLAT), "not": (FLAT,)}  # With their slopes.
ELEMENTWISE = {
    "add": Elementwise("add", "add", lax.add, (_same, _same)),
    "sub": Elementwise("sub", "subtract", lax.sub, (_same, lambda t, *_: -t)),
    "mul": Elementwise("mul", "multiply", lax.mul, (lambda t, y, a, b: t.times(b), lambda t, y, a, b: t.times(a))),
    "div": Elementwise("div", "divide", lax.div, (lambda t, y, a, b: t / b, lambda t, y, a, b: t.times(-(y / b)))),
    "neg": Elementwise("neg", "negate", lax.neg, (lambda t, *_: -t,)),
    "abs": Elementwise("abs", "abs", lax.abs, (lambda t, y, x: x.apply("ge", 0.0).apply("select", t, -t),)),
    "max2": Elementwise("max", "maximum", lax.max, _to_the_winner("gt")),
    "min2": Elementwise("min", "minimum", lax.min, _to_the_winner("lt")),
    "select": Elementwise(
        None,
        "select",
        jnp.where,
        (FLAT, lambda t, y, c, *_: c.apply("select", t, 0.0), lambda t, y, c, *_: c.apply("select", 0.0, t)),
    ),
    "pow": Elementwise(
        "pow", "power", lax.pow, (lambda t, y, x, p: t.times(p * x.apply("pow", p - 1.0)), _by_exponent), is_costly=True
    ),
    "sqrt": _smooth("sqrt", "sqrt", lambda x, y: 0.5 / y, is_costly=False),
    "rsqrt": _smooth("rsqrt", "rsqrt", lambda x, y: y / x * -0.5, is_costly=False),
    "exp": _smooth("exp", "exponential", lambda x, y: y),
    "expm1": _smooth("expm1", "exponential-minus-one", lambda x, y: y + 1.0),
    "log": _smooth("log", "log", lambda x, y: 1.0 / x),
    "log1p": _smooth("log1p", "log-plus-one", lambda x, y: 1.0 / (x + 1.0)),
    "exp2": Elementwise(None, None, jnp.exp2, (lambda t, y, x: t.times(y * math.log(2)),), is_costly=True),
    "log2": Elementwise(None, None, jnp.log2, (lambda t, y, x: t.times(math.log2(math.e) / x),), is_costly=True),
    "tanh": _smooth("tanh", "tanh", lambda x, y: (1.0 - y) * (y + 1.0)),
    "logistic": _smooth("logistic", None, lambda x, y: y * (1.0 - y)),
    "erf": _smooth("erf", "erf", lambda x, y: (-(x * x)).apply("exp") * (2 / math.sqrt(math.pi))),
    "erfc": _smooth("erfc", None, lambda x, y: (-(x * x)).apply("exp") * (-2 / math.sqrt(math.pi))),
    **{name: Elementwise(name, name, getattr(lax, name), (FLAT,)) for name in ("sign", "floor", "ceil")},
    "rint": Elementwise(None, "round-nearest-even", jnp.round, (FLAT,)),
    "stop_gradient": Elementwise("stop_gradient", None, lax.stop_gradient, (FLAT,)),
    # The next three round to the dtype in the attribute. Gradients stay wide until they are stored, except in a `cast`,
    # which is a user's to 8 bits. Derivatives see a `round`'s result, and a `round_forward`'s argument.
    "round": Elementwise(None, None, round_to, (_same,)),
    "round_forward": Elementwise(None, None, round_to, (_same,)),
    "cast": Elementwise(None, "convert", cast_and_back, (_also_rounded,)),
    "reduce_precision": Elementwise(
        None, "reduce-precision", lambda x, bits: lax.reduce_precision(x, *bits), (_also_rounded,)
    ),
    **{name: Elementwise(name, "compare", getattr(lax, name), (FLAT, FLAT), gives_bool=True) for name in COMPARISONS},
    **{name: Elementwise(name, name, getattr(jnp, f"logical_{name}"), flat, True) for name, flat in LOGIC.items()},
    # Only the pass has integers. They keep their own dtypes, and also take sums, products, choices and comparisons.
    **{f"bit_{name}": Elementwise(None, None, getattr(lax, f"bitwise_{name}"), flat) for name, flat in LOGIC.items()},
    **{name: Elementwise(None, name.replace("_", "-"), getattr(lax, name), (FLAT, FLAT)) for name in SHIFTS},
    "to_integer": Elementwise(None, None, _cast, (FLAT,)),  # Of a float: towards 0, saturating, and 0 for a NaN.
    "wrap": Elementwise(None, None, _cast, (FLAT,)),  # From one integer dtype to another.
    "to_float": Elementwise(None, None, lambda x: x.astype(jnp.float32), (FLAT,)),
    # The attribute is the float's dtype. Its bits are a signed integer.
    "to_bits": Elementwise(None, None, _to_bits, (FLAT,)),
    "from_bits": Elementwise(None, None, lambda x, dtype: x.view(dtype).astype(jnp.float32), (FLAT,)),
}
REDUCTIONS = {"sum": "add", "max": "max2"}  # With the operation that combines two terms.

# Each of the others has its own rules, where it is used.
OF_A_ROW = {
    *REDUCTIONS,
    "mean",  # Of pieces.
    "norm",  # Of epsilon and pieces: the statistics of one of our own norms.
    "along",  # Of a norm and pieces: the mean of pieces * standardized.
}
_STRUCTURAL = {
    *("load", "constant", "placeholder"),  # A piece of an operand, a number, and an argument of a template.
    "integer",  # A number and its dtype.
    "dot",  # Of a piece and the load of an array, with a `Matrix`: their product in f32. It may have another width.
    *("block_max", "spread"),  # From a number for each column to one for each block of so many columns, and back.
    "slopes",  # Of y, and then x and dy/dx in pairs: y, with the derivative of a `custom_jvp`.
    "deferred",  # Of y, and then each x: the same, where the attribute gives the slopes on demand.
    "standardized",  # Of a norm and a piece: (piece - mean) * rstd.
    *("rstd", "center", "variance"),  # Of a norm. RMSNorm's variance is its mean square.
    *("found", "moments", "named"),  # For kernels: a finished sum, a finished norm, and a value with a variable's name.
    *("gaussian", "short_erfc", "tanh_of_softplus", "round_unstored"),  # For kernels: cheaper forms.
    *("nearest_integer", "saturated"),  # The same: `to_integer` of `rint`, and an 8-bit float after its clamp.
}
KNOWN = {*ELEMENTWISE, *OF_A_ROW, *_STRUCTURAL}
