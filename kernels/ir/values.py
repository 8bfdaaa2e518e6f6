"""Formulas for one row, free of shapes, so that `vmap`, sharding and tiling never change them.

A value is *wide* if it has a number for each column, and else has one for the whole row. Numbers are in the call's
compute dtype. `table.py` has the operations.

A row is one *piece*, unless a merged kernel takes it apart, as for RoPE. Then all pieces have the same width.
"""

import functools
import hashlib
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fusednorm.kernels.ir.table import COMPARISONS, ELEMENTWISE, KNOWN, OF_A_ROW
from fusednorm.kernels.walking import walk

T = TypeVar("T")
_FOLDED: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", *COMPARISONS)
} | {"div": np.divide, "sqrt": np.sqrt}
ROUNDED = ("round", "cast", "from_bits")  # They give a number of the dtype in their attribute.


class Load(NamedTuple):
    name: str
    piece: int
    dtype: np.dtype
    is_wide: bool


class Statistics(NamedTuple):
    """How one of our own norms sums."""

    center: bool
    use_fast_variance: bool = True
    native: np.dtype | None = None  # The 16-bit dtype that it sums in.


class Matrix(NamedTuple):
    """The part of an array that a piece of a row is multiplied by."""

    terms: int  # Of each sum.
    columns: int
    start: int
    down: int  # The stride from term to term.
    across: int


class Value:
    """A node of a formula. Equal formulas are equal, so repeated expressions merge and layers share kernels."""

    __slots__ = ("_digest", "arguments", "attribute", "is_bool", "is_wide", "op")

    def __init__(self, op: str, *arguments: "Value", attribute: Any = None) -> None:
        if op not in KNOWN:
            raise ValueError(f"a formula's operations must be in the table, but {op!r} is not. Give it a record there.")
        self.op, self.arguments, self.attribute = op, arguments, attribute
        self._digest = hashlib.blake2b(repr((op, arguments, attribute)).encode(), digest_size=16).hexdigest()
        self.is_wide: bool = op not in OF_A_ROW and any(argument.is_wide for argument in arguments)
        self.is_bool: bool = ELEMENTWISE[op].gives_bool if op in ELEMENTWISE else isinstance(attribute, bool)
        if op == "load":
            self.is_wide, self.is_bool = attribute.is_wide, attribute.dtype == np.bool_
        elif op in ("standardized", "dot"):  # Even of a row that is one number, so that its cotangent stays by column.
            self.is_wide = True
        elif op in ("select", "stop_gradient"):
            self.is_bool = arguments[-1].is_bool

    def __repr__(self) -> str:
        return self._digest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Value) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __add__(self, other: "Term") -> "Value":
        return apply("add", self, other)

    def __sub__(self, other: "Term") -> "Value":
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> "Value":
        return apply("sub", other, self)

    def __mul__(self, other: "Term") -> "Value":
        return apply("mul", self, other)

    def __truediv__(self, other: "Term") -> "Value":
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> "Value":
        return apply("div", other, self)

    def __neg__(self) -> "Value":
        return apply("neg", self)

    def apply(self, op: str, *others: "Term", attribute: Any = None) -> "Value":
        return apply(op, self, *others, attribute=attribute)

    def times(self, slope: "Value") -> "Value":
        """The product with a slope. One that is 1 or 0, as relu's, selects, which is cheaper and keeps a NaN out."""
        is_step = slope.op == "select" and slope.arguments[1:] == (ONE, ZERO)
        return apply("select", slope.arguments[0], self, 0.0) if is_step else self * slope


Term = Value | float
Pieces = tuple[Value, ...]


def constant(number: Any) -> Value:
    return Value("constant", attribute=bool(number) if np.asarray(number).dtype == np.bool_ else float(number))


ZERO, ONE = constant(0), constant(1)


def placeholder(index: int) -> Value:
    """An argument of a function that is kept as a formula."""
    return Value("placeholder", attribute=index)


def apply(op: str, *terms: Term, attribute: Any = None) -> Value:
    """Builds a value, with the simplifications that change no result."""
    arguments = [term if isinstance(term, Value) else constant(term) for term in terms]
    first = arguments[0]
    if all(argument.op == "constant" for argument in arguments):
        with np.errstate(all="ignore"):
            if op in _FOLDED:
                return constant(_FOLDED[op](*(argument.attribute for argument in arguments)))
            if op == "round":
                return constant(np.float64(first.attribute).astype(attribute))
    if op == "select" and first.op == "constant":
        return arguments[1 if first.attribute else 2]
    if op == "mul" and ONE in arguments:
        return arguments[1] if first == ONE else first
    if op == "sub" and arguments[1] == ZERO:  # Flax's RMSNorm subtracts a mean of zeros.
        return first
    if op == "round" and holds_exactly(attribute, first):
        return first
    return Value(op, *arguments, attribute=attribute)


def holds_exactly(dtype: np.dtype, value: Value) -> bool:
    own = value.attribute.dtype if value.op == "load" else value.attribute if value.op in ROUNDED else None
    return own is not None and own == dtype


def power(x: Value, exponent: Value) -> Value:
    number = exponent.attribute if exponent.op == "constant" else math.nan
    if abs(number) == 0.5:
        return apply("sqrt" if number > 0 else "rsqrt", x)
    if abs(number) not in range(9):
        return apply("pow", x, exponent)
    product = functools.reduce(Value.__mul__, [x] * int(abs(number)), ONE)
    return product if number >= 0 else ONE / product


def total(terms: Iterable[Value]) -> Value:
    first, *rest = terms
    return sum(rest, first)


def in_order(roots: Iterable[Value], known: Iterable[Value] = ()) -> list[Value]:
    """The roots and what they need, each after its arguments, without looking behind the `known` values."""
    stops = known if isinstance(known, Set | Mapping) else set(known)
    return walk(roots, lambda value: () if value in stops else value.arguments)


def loaded_names(roots: Iterable[Value]) -> set[str]:
    return {value.attribute.name for value in in_order(roots) if value.op == "load"}


def work_out(roots: Iterable[Value], found: dict[Value, T], compute: Callable[..., T]) -> dict[Value, T]:
    """`found`, once it has gained `compute(value, *arguments)` for each other value that the roots need."""
    for value in in_order(roots, found):
        if value not in found:
            found[value] = compute(value, *(found[argument] for argument in value.arguments))
    return found


def _with_arguments(value: Value, arguments: Sequence[Value]) -> Value:
    return apply(value.op, *arguments, attribute=value.attribute) if arguments else value


def rewrite(
    roots: Iterable[Value], given: Mapping[Value, Value], rule: Callable[[Value], Value] = lambda value: value
) -> dict[Value, Value]:
    """What each value becomes if the `given` ones are replaced, and `rule` is applied to all others from below."""
    return work_out(roots, dict(given), lambda value, *arguments: rule(_with_arguments(value, arguments)))


def rewritten(roots: Pieces, given: Mapping[Value, Value], rule: Callable[[Value], Value] = lambda v: v) -> Pieces:
    return tuple(map(rewrite(roots, given, rule).__getitem__, roots))


def in_forms(roots: Pieces, forms: Mapping[Value, Value]) -> Pieces:
    """The roots with each of those values in its other form, which is written in terms of the old values."""
    new: dict[Value, Value] = {}
    for value in walk(roots, lambda each: forms.get(each, each).arguments):
        form = forms.get(value, value)
        new[value] = _with_arguments(form, [new[each] for each in form.arguments])
    return tuple(new[root] for root in roots)


def is_exact(value: Value) -> bool:
    """Whether it is a rounding to f32 or f64, by which the pass marks a value that must keep its bits."""
    return value.op == "round" and value.attribute.itemsize >= 4
