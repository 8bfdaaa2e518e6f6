"""XLA's elementwise instructions as values. Only an explicit cast rounds here, and `rounding.py` decides the rest."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from fusednorm.kernels.hlo.program import Node
from fusednorm.kernels.ir.table import ELEMENTWISE, LOGIC, SHIFTS
from fusednorm.kernels.ir.values import ONE, ZERO, Value, apply, constant, holds_exactly, is_exact, power

_NAMED = {record.hlo: name for name, record in ELEMENTWISE.items() if record.hlo}
_NAMED |= {name: name for name in ("logistic", "exp2", "log2")}  # Some versions spell these out.
OPCODES = {*_NAMED, "fma", "clamp", "is-finite"}
_ON_INTEGERS = {"add", "subtract", "multiply", "negate", "abs", "maximum", "minimum", "clamp", "select", "compare"}
_ON_INTEGERS |= {*LOGIC, *(ELEMENTWISE[name].hlo or "" for name in SHIFTS)}


def is_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def is_integer(dtype: np.dtype) -> bool:
    return dtype.kind in "iu"


def number(value: Any, dtype: np.dtype) -> Value:
    return Value("integer", attribute=(int(value), dtype)) if is_integer(dtype) else constant(value)


def can_reinterpret(old: np.dtype, new: np.dtype) -> bool:
    return old.itemsize == new.itemsize and all(is_float(each) or is_integer(each) for each in (old, new))


def reinterpreted(x: Value, old: np.dtype, new: np.dtype) -> Value:
    if old == new:
        return x
    if is_float(old):
        x = x.arguments[0] if x.op == "from_bits" and x.attribute == old else apply("to_bits", x, attribute=old)
    return apply("from_bits" if is_float(new) else "wrap", x, attribute=new)


def is_understood(node: Node) -> bool:
    own, operands = node.type.dtype, [operand.type.dtype for operand in node.operands]
    if node.opcode == "convert":  # The hardware does not turn a NaN into a 64-bit 0.
        return not (is_integer(own) and own.itemsize == 8 and is_float(operands[0]))
    if is_integer(operands[-1]):
        return node.opcode in _ON_INTEGERS
    if "TOTAL" in node.message.comparison_type + node.message.comparison_order and is_float(operands[0]):
        return False
    if node.opcode in LOGIC or (node.opcode == "select" and own == np.bool_):
        return own == np.bool_
    return all(map(is_float, operands[1:] if node.opcode == "select" else operands))


def as_stored(value: Value, dtype: np.dtype) -> Value:
    """The value as an array of that dtype would hold it. Its own kind of rounding tells this from an explicit cast."""
    inner = value.arguments[0] if is_exact(value) else value
    is_held = holds_exactly(dtype, inner) or (inner.op == "round_forward" and inner.attribute == dtype)
    is_a_mask = value.op == "select" and value.arguments[1:] == (ONE, ZERO)
    is_narrow = is_float(dtype) and dtype.itemsize < 4
    return apply("round_forward", value, attribute=dtype) if is_narrow and not (is_held or is_a_mask) else value


def exactly(value: Value, dtype: np.dtype) -> Value:
    """The value under a mark, through which no compiler contracts and no cheaper form reaches."""
    if not is_float(dtype) or value.op in ("load", "constant") or is_exact(value):
        return value
    return Value("round", value, attribute=dtype if dtype.itemsize >= 4 else np.dtype("float32"))


def without_widening(node: Node) -> tuple[Node, list[Node]]:
    """An operation and its operands. XLA does some 16-bit ones in f32, between conversions that nobody asked for."""
    if node.opcode == "convert" and node.type.dtype.itemsize == 2 and is_float(node.type.dtype):
        inner = node.operands[0]
        if (
            inner.opcode in _NAMED
            and inner.type.dtype == np.float32
            and inner.opcode not in ("convert", "compare")
            and inner.type.order == node.type.order
        ):
            narrow = [each.operands[0] if each.opcode == "convert" else each for each in inner.operands]
            if all(each.type[::2] == node.type[::2] or _is_constant(each) for each in narrow):
                return inner, narrow
    return node, node.operands


def _is_constant(node: Node) -> bool:
    return node.behind("broadcast").opcode == "constant"


def is_a_gradients_cast(node: Node) -> bool:
    """Whether it is between 16 and 32 bits in a backward, where values stay wide until they are stored."""
    scope, dtypes = node.message.metadata.op_name, (node.operands[0].type.dtype, node.type.dtype)
    is_backward = "transpose(" in scope and "rematted_computation" not in scope
    return is_backward and all(map(is_float, dtypes)) and {dtype.itemsize for dtype in dtypes} == {2, 4}


def _converted(node: Node, x: Value) -> Value:
    old, new = node.operands[0].type.dtype, node.type.dtype
    if old == np.bool_:
        return x if new == old else apply("select", x, number(1, new), number(0, new))
    if is_integer(new):
        return apply("wrap" if is_integer(old) else "to_integer", x, attribute=new)
    if is_a_gradients_cast(node):
        return x
    if new == np.bool_:
        is_a_mask = x.op == "select" and x.arguments[1:] == (number(1, old), number(0, old))
        return x.arguments[0] if is_a_mask else apply("ne", x, number(0, old))
    x = apply("to_float", x) if is_integer(old) else x
    is_wider = old.itemsize < new.itemsize and is_float(old)
    return x if is_wider or (new.itemsize >= 4 and not is_float(old)) else apply("round", x, attribute=new)


def _power(x: Value, exponent: Value) -> Value:
    if exponent in (constant(0.5), constant(-0.5)):  # Unlike a root, a power takes -0 as 0, and -inf as inf.
        x = apply("select", apply("eq", x, -np.inf), np.inf, x + 0.0)
    return power(x, exponent)


def value_of(node: Node, arguments: Sequence[Value]) -> Value:
    x, dtype = arguments[0], node.operands[0].type.dtype
    match node.opcode:
        case "convert":
            return _converted(node, x)
        case "compare":
            return apply(node.message.direction.lower(), *arguments)
        case "and" | "or" | "xor" | "not" if is_integer(dtype):
            return apply(f"bit_{node.opcode}", *arguments)
        case "fma":
            return x * arguments[1] + arguments[2]
        case "clamp":
            return apply("min2", apply("max2", arguments[1], x), arguments[2])
        case "is-finite":
            return apply("lt", x.apply("abs"), np.inf)
        case "power":
            return _power(x, arguments[1])
        case "reduce-precision":
            return apply("reduce_precision", x, attribute=(node.message.exponent_bits, node.message.mantissa_bits))
    return apply(_NAMED[node.opcode], *arguments)
