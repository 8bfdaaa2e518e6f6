"""Chooses the form of an f32 formula that takes the fewest instructions, among those that keep its accuracy."""

import collections
import functools
import itertools

import jax.numpy as jnp
import numpy as np

from fusednorm.kernels.backends.planning import exchanges, factoring
from fusednorm.kernels.backends.planning.exchanges import Formula
from fusednorm.kernels.backends.triton.codegen import source
from fusednorm.kernels.ir.spec import Call
from fusednorm.kernels.ir.table import ELEMENTWISE
from fusednorm.kernels.ir.values import ONE, ZERO, Pieces, Value, apply, constant, in_forms, in_order, rewritten

_OF_THE_LIBRARY = {name for name, record in ELEMENTWISE.items() if record.is_costly} - {"logistic"}
_OF_THE_LIBRARY |= {"sqrt", "rsqrt", "floor", "ceil", "rint"}


def _with_fewer_divisions(value: Value) -> Value:
    """The value with a product in place of a division where that is safe, and its constants folded as by XLA."""
    if value.is_wide and value.op == "div" and value.arguments[1].op == "constant":
        x, divisor = value.arguments
        value = x * (ONE / divisor) if 1e-30 < abs(divisor.attribute) < 1e30 else value
    if value.op == "div" and value.arguments[0] == apply("rsqrt", value.arguments[1]):  # From that root's slope.
        return value.arguments[0] * value.arguments[0] * value.arguments[0]
    if value.op == "mul":
        for number, other in itertools.permutations(value.arguments):
            for inner, x in itertools.permutations(other.arguments) if other.op == "mul" else ():
                if number.op == inner.op == "constant" and 1e-30 < abs(number.attribute * inner.attribute) < 1e30:
                    return x * (number * inner)
    return value


def _with_tanh_of_softplus(value: Value) -> Value:
    """tanh(softplus(x)) as one operation, with one exponential. Apart, each needs a polynomial near 0."""
    inner = value.arguments[0] if value.op == "tanh" else ZERO
    if inner.arguments and inner.arguments[0].arguments:
        x = inner.arguments[0].arguments[0]  # Where each of these spellings has it.
        stable = apply("max2", x, 0.0) + (-x.apply("abs")).apply("exp").apply("log1p")
        with_nan = (apply("select", apply("ne", x, x), nan, stable) for nan in (x, x + 0.0))
        if inner in (stable, *with_nan, x.apply("exp").apply("log1p")):
            return apply("tanh_of_softplus", x)
    return value


def _with_logistics(roots: Pieces) -> Pieces:
    """Writes 1 + tanh(x) as 2 * logistic(2x), which does not cancel. A tanh that is also needed as it is stays."""
    users, forms = collections.defaultdict(set), dict[Value, Value]()
    for value in in_order(roots):
        for argument in value.arguments:
            users[argument].add(value)
    for tanh in (value for value in users if value.op == "tanh" and value not in roots):
        half = apply("logistic", tanh.arguments[0] * 2.0)
        offsets = {ONE + tanh: half * 2.0, tanh + 1.0: half * 2.0, 1.0 - tanh: (1.0 - half) * 2.0}
        if users[tanh] <= offsets.keys():
            forms |= offsets
    return in_forms(roots, forms)


def _with_short_erfc(roots: Pieces) -> Pieces:
    """Writes erfc as a short polynomial, good to 6e-6 of its value, that shares its exponential with its slope."""
    forms: dict[Value, Value] = {}
    for x in (value.arguments[0] for value in in_order(roots) if value.op == "erfc"):
        gaussian = apply("gaussian", x)
        forms |= {x.apply("erfc"): apply("short_erfc", x, gaussian), (-(x * x)).apply("exp"): gaussian}
    return in_forms(roots, forms)


def _with_unstored_rounds(roots: Pieces) -> Pieces:
    """Gives the faster form to each rounding to bf16 that is not stored. A store rounds two at a time by itself."""
    rounds = (value for value in in_order(roots) if value.op == "round" and value.is_wide and value not in roots)
    return in_forms(roots, {v: apply("round_unstored", *v.arguments) for v in rounds if v.attribute == jnp.bfloat16})


def _with_one_conversion(value: Value) -> Value:
    """Folds a `rint` into the conversion to an integer after it, which the hardware can do in one."""
    is_rounded = value.op == "to_integer" and value.arguments[0].op == "rint"
    return Value("nearest_integer", *value.arguments[0].arguments, attribute=value.attribute) if is_rounded else value


def _with_a_bare_factor(value: Value) -> Value:
    """Drops the rounding before a matmul, which narrows its factor by itself."""
    if value.op != "dot":
        return value
    x, matrix = value.arguments
    return Value("dot", source.before_narrowing(x, matrix.attribute.dtype), matrix, attribute=value.attribute)


def _saturated(root: Value, stored: np.dtype) -> Value:
    """Drops a clamp to an 8-bit float's range before the store, since the hardware's conversion clamps."""
    if root.op != "round" or root.attribute != stored or stored.itemsize > 1:
        return root
    x, rounding = root.arguments[0], list[np.dtype]()
    while x.op == "round":  # A wider float holds those bounds, so it is the same whether it rounds before or after.
        x, rounding = x.arguments[0], [x.attribute, *rounding]
    largest = float(jnp.finfo(root.attribute).max)
    bounds = {"min2": constant(largest), "max2": constant(-largest)}
    while x.op in bounds and bounds[x.op] in x.arguments:
        left, right = x.arguments
        x = right if left == bounds.pop(x.op) else left
    if bounds or any(dtype.itemsize == 1 and dtype != root.attribute for dtype in rounding):
        return root
    for dtype in (dtype for dtype in rounding if dtype.itemsize > 1):
        x = apply("round", x, attribute=dtype)
    return Value("saturated", x, attribute=root.attribute)


def _cost(formula: Formula) -> tuple[int, int]:
    values = [value for value in in_order([*formula.summed, *formula.results]) if value.is_wide]
    return len(formula.exchanges), len(values) + sum(len(each.terms) for each in formula.exchanges)


@functools.lru_cache(maxsize=256)
def _cheapest(
    roots: Pieces, dtypes: tuple[np.dtype, ...], width: int, gradients: Pieces, parameters: Pieces, is_16_bit: bool
) -> Formula:
    roots = _with_logistics(rewritten(rewritten(roots, {}, exchanges.for_kernels), {}, _with_tanh_of_softplus))
    roots = rewritten(_with_short_erfc(roots) if is_16_bit else roots, {}, _with_fewer_divisions)
    roots = rewritten(roots, {}, lambda value: _with_a_bare_factor(_with_one_conversion(value)))
    roots = _with_unstored_rounds(tuple(map(_saturated, roots, dtypes)))
    others = (factoring.factored(roots, gradients, parameters, early) for early in (False, True) if gradients)
    return min((exchanges.schedule(form, width) for form in (roots, *others)), key=_cost)


def may_flush(formula: Formula) -> bool:
    """Whether the maths library meets no subnormal, and so need not test for one. x + epsilon is never subnormal."""
    for value in in_order([*formula.summed, *formula.results]):
        if value.op in _OF_THE_LIBRARY:
            terms = value.arguments[0].arguments if (value.op, value.arguments[0].op) == ("rsqrt", "add") else ()
            if not any(term.op == "constant" and term.attribute > 2.0**-100 for term in terms):
                return False
    return True


def formula_of(call: Call) -> Formula:
    if call.spec.compute_dtype.itemsize > 4 or (call.region.plain and not call.norm.activation):
        return exchanges.of_call(call)
    gradients = tuple(load for t in call.operands if t.gradient_of for load in t.loads)
    parameters = tuple(load for t in call.operands if t.is_parameter for load in t.loads)
    is_16_bit = all(t.dtype.itemsize <= 2 for t in call.tensors.values() if t.is_activation)
    # Pieces that take turns are joined before they are narrowed.
    dtypes = (t.dtype if t.interleaved == 1 else call.spec.compute_dtype for t in call.results for _ in t.loads)
    return _cheapest(call.roots, tuple(dtypes), call.width, gradients, parameters, is_16_bit)
