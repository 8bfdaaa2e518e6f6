"""Reads `group_norm`'s activation as a formula, and tells `report` which equations of a jaxpr are elementwise."""

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from fusednorm.kernels.compat import jaxprs
from fusednorm.kernels.ir.table import ELEMENTWISE, LOGIC
from fusednorm.kernels.ir.values import ONE, ZERO, Value, apply, constant, placeholder, power, rewrite

_FLOATS = {"bfloat16", "float16", "float32", "float64"}
_HELD = {*_FLOATS, "float8_e4m3fn", "float8_e5m2", "bool"}  # The dtypes that a formula's values may have.
_INTEGERS = {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_RENAMED = {record.primitive: name for name, record in ELEMENTWISE.items() if record.primitive} | {"add_any": "add"}
_OTHER_ARITHMETIC = ("square", "integer_pow", "clamp", "is_finite", "reduce_precision")
_IDENTITIES = ("copy", "pvary")
_ORDERS = 3  # Of a `custom_jvp`'s rule that are read at once. Higher ones are read when they are needed.
_templates: weakref.WeakKeyDictionary[Any, dict[Any, Value | None]] = weakref.WeakKeyDictionary()


class _NotElementwiseError(Exception):
    pass


def _are(dtypes: set[str], *atoms: Any) -> bool:
    """Whether all the atoms are arrays of those dtypes."""
    return all(isinstance(atom.aval, jax.core.ShapedArray) and str(atom.aval.dtype) in dtypes for atom in atoms)


def understands(equation: JaxprEqn) -> bool:
    name, params, inputs, outputs = equation.primitive.name, equation.params, equation.invars, equation.outvars
    if name == "convert_element_type":
        return _are(_HELD | _INTEGERS, *inputs) and _are(_HELD, *outputs) and not params.get("sharding")
    if name in ("select_n", "stop_gradient", *_IDENTITIES):
        return _are(_HELD, *inputs, *outputs) and len(outputs) == 1 and len(inputs) == (3 if name == "select_n" else 1)
    if name in LOGIC:
        return _are({"bool"}, *inputs)
    if name == "custom_jvp_call":
        body = jaxprs.equations(params["call_jaxpr"])
        return all(understands(each) or each.primitive.name in ("jit", "broadcast_in_dim") for each in body)
    if name == "round":
        return params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN and _are(_FLOATS, *inputs)
    variables = [atom for atom in inputs if not isinstance(atom, Literal)]
    return (name in _RENAMED or name in _OTHER_ARITHMETIC) and _are(_FLOATS, inputs[0], *variables)


def _value_of(equation: Any, arguments: Sequence[Value], orders: int) -> Value:
    """The result of an equation that this module `understands`."""
    name, params, x = equation.primitive.name, equation.params, arguments[0]
    match name:
        case "convert_element_type":
            return _converted(x, equation.invars[0].aval.dtype, equation.outvars[0].aval.dtype)
        case "select_n":
            return apply("select", x, arguments[2], arguments[1])
        case "square" | "integer_pow":
            return power(x, constant(params.get("y", 2)))
        case "pow":
            return power(x, arguments[1])
        case "clamp":
            low, x, high = arguments
            inside = apply("and", apply("gt", x, low), apply("lt", x, high))
            tests = (apply("and", apply("gt", low, x), apply("lt", low, high)), inside, apply("lt", high, x))
            slopes = (apply("select", test, ONE, ZERO) for test in tests)
            pairs = itertools.chain(*zip(arguments, slopes, strict=True))
            return apply("slopes", apply("min2", apply("max2", x, low), high), *pairs)
        case "is_finite":
            return apply("lt", apply("abs", x), math.inf)
        case "round":
            return apply("rint", x)
        case "reduce_precision":
            return apply(name, x, attribute=(params["exponent_bits"], params["mantissa_bits"]))
        case "custom_jvp_call":
            template = _template(equation, orders) if orders else _deferred(equation)
            if template is None:
                raise _NotElementwiseError
            return rewrite([template], dict(zip(_placeholders(equation), arguments, strict=True)))[template]
    return x if name in _IDENTITIES else apply(_RENAMED[name], *arguments)


def _converted(x: Value, old: np.dtype, new: np.dtype) -> Value:
    if new == np.bool_:
        return x if old == new else apply("ne", x, 0.0)
    if old == np.bool_:
        return apply("select", x, ONE, ZERO)
    if old == new or (jnp.issubdtype(old, jnp.floating) and old.itemsize < new.itemsize):
        return x
    return apply("cast" if new.itemsize == 1 else "round", x, attribute=new)


def _placeholders(equation: Any) -> list[Value]:
    return [placeholder(index) for index in range(len(equation.invars))]


def _template(equation: Any, orders: int) -> Value | None:
    """A `custom_jvp` in terms of placeholders, with the slopes that its rule gives. None if it is not elementwise."""
    function = jaxprs.custom_jvp_of(equation)
    known, key = _templates.setdefault(function.body, {}), (function.rule_id, orders)
    if key not in known:
        try:
            known[key] = _with_slopes(equation, orders)
        except Exception:  # The rule is the user's code, and may fail where nobody differentiates it.
            known[key] = None
    return known[key]


def _body(equation: Any, orders: int) -> Value:
    function = jaxprs.custom_jvp_of(equation)
    if not function.is_simple or not _are(_FLOATS, *equation.invars, *equation.outvars):
        raise _NotElementwiseError
    return _read(function.body, _placeholders(equation), orders)


def _with_slopes(equation: Any, orders: int) -> Value:
    arguments, terms = _placeholders(equation), [_body(equation, orders)]
    inputs = [Var(atom.aval) for atom in equation.invars]
    function = jaxprs.as_function([equation.replace(invars=inputs)], inputs, equation.outvars)

    def trace(traced: Callable[..., Any]) -> Any:
        return jax.make_jaxpr(traced)(*(var.aval for var in inputs))

    if orders == _ORDERS:  # This raises unless the rule is linear in its tangents, and so has slopes.
        trace(lambda *xs: jax.vjp(function, *xs)[1](function(*xs)))
    # Under a derivative the value is the rule's own, and a higher derivative follows how the rule found that.
    itself = _template(equation, orders - 1) if orders > 1 else _deferred(equation)
    if _read(trace(lambda *xs: jax.jvp(function, xs, xs)[0][0]), arguments, orders - 1) != itself:
        raise _NotElementwiseError
    for index, argument in enumerate(arguments):

        def slope(*xs: jax.Array, i: int = index) -> jax.Array:
            return jax.jvp(lambda x: function(*xs[:i], x, *xs[i + 1 :])[0], (xs[i],), (jnp.ones_like(xs[i]),))[1]

        raw = _read(trace(slope), arguments, orders - 1)
        terms += [argument, rewrite([raw], {}, _without_zero_terms)[raw]]
    return Value("slopes", *terms)


class _Rule:
    """Gives a `custom_jvp`'s slopes, in terms of placeholders."""

    def __init__(self, equation: Any) -> None:
        self._equation = equation

    def __repr__(self) -> str:
        return jaxprs.custom_jvp_of(self._equation).name

    def __call__(self) -> Sequence[Value]:
        if (template := _template(self._equation, 1)) is None:
            raise NotImplementedError(
                f"group_norm follows a custom_jvp's rule while it is elementwise and calls the function itself, but "
                f"that of {self} does not past order {_ORDERS}. Apply the activation to group_norm's result yourself."
            )
        return template.arguments[2::2]


def _deferred(equation: Any) -> Value:
    return Value("deferred", _body(equation, 0), *_placeholders(equation), attribute=_Rule(equation))


def template_of(function: Callable[..., Any], like: jax.ShapeDtypeStruct) -> Value | None:
    """A function of one array in terms of a placeholder, or None if it is not elementwise or holds arrays."""
    try:
        jaxpr = jax.make_jaxpr(lambda x: function(x))(like)
        (result,) = jaxpr.out_avals
        formula = _read(jaxpr, [placeholder(0)], _ORDERS)
    except Exception:  # If it is the function's own, it comes again when that is called.
        return None
    return formula if (result.shape, result.dtype) == (like.shape, like.dtype) else None


def _without_zero_terms(value: Value) -> Value:
    """A rule for `rewrite` that folds the zeros which a `custom_jvp` got as its other arguments' tangents."""
    if ZERO not in value.arguments or value.op not in ("add", "mul"):
        return value
    left, right = value.arguments
    return ZERO if value.op == "mul" else right if left == ZERO else left


def _read(jaxpr: Any, arguments: Sequence[Value], orders: int, result: int = 0) -> Value:
    """One result of the jaxpr as a formula. Equations that it does not need may be of any kind."""
    jaxpr = jaxprs.opened(jaxpr)
    found = dict(zip(jaxpr.invars, arguments, strict=True))
    producers = {var: equation for equation in jaxpr.eqns for var in equation.outvars}

    def value(atom: Any) -> Value:
        if isinstance(atom, Literal):
            return constant(atom.val)
        if atom not in found:
            equation = producers[atom]
            name, inputs = equation.primitive.name, list(map(value, equation.invars))
            if name == "jit":
                found[atom] = _read(equation.params["jaxpr"], inputs, orders, equation.outvars.index(atom))
            elif name in ("broadcast_in_dim", "pvary") and equation.invars[0].aval.shape in ((), atom.aval.shape):
                found[atom] = inputs[0]
            elif name == "custom_jvp_call" or understands(equation):
                found[atom] = _value_of(equation, inputs, orders)
            else:
                raise _NotElementwiseError
        return found[atom]

    return value(jaxpr.outvars[result])
