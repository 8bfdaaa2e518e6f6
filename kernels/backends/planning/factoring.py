"""Tidies what the chain rule leaves: merges like terms, folds their constants, and takes common factors out.

Only gradients are rearranged. The forward's values keep the order that the user gave them, which may avoid an overflow.
Nothing is multiplied out: v * (x - mean) would then cancel on a row that is nearly constant.
"""

import collections
import functools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from fusednorm.kernels.ir.values import ONE, Pieces, Value, apply, constant, in_order, total

_MOST_FACTORS = 12  # Each squaring doubles them.


class Product(NamedTuple):
    number: float = 1.0
    scalars: Pieces = ()  # Each is one number for the row.
    factors: Pieces = ()

    def times(self, other: "Product") -> "Product":
        return Product(self.number * other.number, self.scalars + other.scalars, self.factors + other.factors)

    def without(self, factor: Value) -> "Product":
        index = self.factors.index(factor)
        return self._replace(factors=self.factors[:index] + self.factors[index + 1 :])

    @property
    def value(self) -> Value:
        return _product(self.factors) * (_product(self.scalars) * constant(self.number))


def _can_move(number: float) -> bool:
    """Whether the constant is so near 1 that no product overflows if it goes elsewhere."""
    return 2.0**-16 <= abs(number) <= 2.0**16


def _product(factors: Iterable[Value]) -> Value:
    return functools.reduce(Value.__mul__, factors, ONE)


def _merged(terms: Iterable[Product]) -> list[Product]:
    found: dict[tuple[str, ...], Product] = {}
    for term in terms:
        key = tuple(sorted(map(repr, term.scalars + term.factors)))
        found[key] = found[key]._replace(number=found[key].number + term.number) if key in found else term
    return list(found.values())


def _factored(terms: Sequence[Product]) -> Value:
    """The terms' sum, by Horner's rule. Short terms come first, so that each later one is a multiply-add."""
    counts = collections.Counter(factor for term in terms for factor in dict.fromkeys(term.factors))
    common, count = next(iter(counts.most_common(1)), (ONE, 0))
    if count < 2:
        return total(term.value for term in sorted(terms, key=lambda term: len(term.factors)))
    rest = [term for term in terms if common not in term.factors]
    taken = _factored([term.without(common) for term in terms if common in term.factors]) * common
    return _factored(rest) + taken if rest else taken


class _Factoring:
    def __init__(self, roots: Pieces, gradients: Collection[Value], parameters: Collection[Value], early: bool) -> None:
        self._parameters, self._early, values = parameters, early, in_order(roots)
        self._users: dict[Value, list[Value]] = {value: [value] if value in roots else [] for value in values}
        self._moving = set(gradients)
        for value in values:
            for argument in value.arguments:
                self._users[argument].append(value)
            if not self._moving.isdisjoint(value.arguments):
                self._moving.add(value)
        self._terms: dict[Value, list[Product]] = {}
        self.new: dict[Value, Value] = {}
        for value in values:
            self._terms[value] = self._expanded(value)
            self.new[value] = _factored(self._terms[value]) if value in self._moving else value

    def _as_product(self, value: Value) -> Product:
        term, *others = self._terms[value]
        is_small = len(term.scalars + term.factors) <= _MOST_FACTORS and _can_move(term.number)
        return term if is_small and not others else _atom(self.new[value])

    def _comes_apart(self, product: Value) -> bool:
        """Whether a forward's product may be reordered: a square, a multiple, a scaled parameter, or only a slope."""
        left, right = product.arguments
        is_simple = any(each.op == "constant" or each in self._parameters for each in product.arguments)
        return left == right or is_simple or all(user in self._moving for user in self._users[product])

    def _expanded(self, value: Value) -> list[Product]:
        op, arguments, moves = value.op, value.arguments, value in self._moving
        if op == "constant" and _can_move(value.attribute):
            return [Product(value.attribute)]
        if value.is_wide and op == "mul" and (moves or self._comes_apart(value)):
            return [self._as_product(arguments[0]).times(self._as_product(arguments[1]))]
        if value.is_wide and op == "neg":
            terms = self._terms[arguments[0]] if self._early else [self._as_product(arguments[0])]
            return [term.times(Product(-1)) for term in terms]
        if value.is_wide and moves and op in ("add", "sub"):
            left, right = (self._terms[a] if len(self._users[a]) == 1 else [self._as_product(a)] for a in arguments)
            return _merged([*left, *(term.times(Product(1 if op == "add" else -1)) for term in right)])
        if op == "sum" and moves and len(arguments) == 1:
            terms = self._terms[arguments[0]] if self._early else [self._as_product(arguments[0])]
            return [_atom(total(map(_sum_of, terms)))]
        new = [self.new[argument] for argument in arguments]
        return [_atom(apply(op, *new, attribute=value.attribute) if moves and new else value)]


def _atom(value: Value) -> Product:
    return Product(factors=(value,)) if value.is_wide else Product(scalars=(value,))


def _sum_of(term: Product) -> Value:
    return apply("sum", _product(term.factors)) * term._replace(factors=()).value


def factored(roots: Pieces, gradients: Collection[Value], parameters: Collection[Value], early: bool) -> Pieces:
    """The roots, tidied. `gradients` and `parameters` are loads. `early` takes sums apart, to find them sooner."""
    return tuple(map(_Factoring(roots, gradients, parameters, early).new.__getitem__, roots))
