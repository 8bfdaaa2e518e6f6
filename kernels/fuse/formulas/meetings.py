"""Finds where a value meets itself, so that a last bit's difference between its two readers would show.

`h - h.max()` must be 0 at the maximum, `h == h.max()` true, and `h / h.max()` 1. So must a term that is added and then
taken away again, as in `h - logsumexp(h)`. Two copies of a power-of-two scale meet in whatever they scale.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusednorm.kernels.fuse.formulas import arithmetic
from fusednorm.kernels.fuse.formulas.numbering import Copy, Kind, Numbering
from fusednorm.kernels.walking import walk

_MOST_TERMS = 256  # The latest ones. This bounds the time on a long chain of sums.
Pair = tuple[Copy, Copy]
Terms = frozenset[int]  # The numbers of values, each with the sign that it has in a sum.


class Meeting(NamedTuple):
    pairs: list[Pair]  # The copies of one value that its two sides start from.
    between: list[Copy]  # All that they pass through on their way.

    @property
    def is_distant(self) -> bool:
        """Whether its sides are worked out apart: from two copies, in two kernels, or on each side of a maximum."""
        steps = {copy.step for copy in self.between} - {None}
        has_extreme = any(copy.kind is Kind.EXTREME for copy in self.between)
        return bool(self.pairs) and (len(steps) > 1 or has_extreme or any(a is not b for a, b in self.pairs))


def summands(copy: Copy) -> Sequence[Copy]:
    """The operands that it passes on, adds up or subtracts."""
    return copy.operands if copy.opcode in ("add", "subtract") else copy.passed_on


def _negated(terms: Terms) -> Terms:
    return frozenset(-term for term in terms)


def terms_of(numbering: Numbering) -> dict[Copy, Terms]:
    """For each float, itself and the values that it may be a sum of."""
    found: dict[Copy, Terms] = {}
    for copy in numbering.copies:
        parts = [found[each] for each in summands(copy)]
        if copy.opcode in ("subtract", "negate"):
            parts[-1] = _negated(parts[-1])
        elif copy.opcode == "abs":
            parts.append(_negated(parts[0]))
        if copy.kind in (Kind.VIEW, Kind.LOAD, Kind.EXTREME):
            found[copy] = parts[0]
        elif not copy.is_float:
            found[copy] = frozenset()
        elif copy.is_constant:  # XLA spells x - 1 as x + -1.
            found[copy] = frozenset([-copy.number] if copy.node and (copy.node.number or 0) < 0 else [])
        else:
            terms = frozenset([copy.number]).union(*parts)
            found[copy] = terms if len(terms) <= _MOST_TERMS else frozenset(sorted(terms, key=abs)[-_MOST_TERMS:])
    return found


def _cancelling(copy: Copy, left: Terms, right: Terms) -> set[int]:
    """The values that both sides of that operation hold, where they may cancel."""
    if copy.opcode == "add":
        return {abs(term) for term in left if -term in right}
    if copy.opcode == "subtract":
        return {abs(term) for term in left & right}
    return {abs(term) for term in left if term in right or -term in right}


def _meeting(sides: Sequence[Copy], shared: set[int], terms: dict[Copy, Terms]) -> Meeting:
    signed = shared | {-number for number in shared}

    def is_start(copy: Copy) -> bool:
        return copy.number in shared and copy.kind not in (Kind.VIEW, Kind.LOAD, Kind.EXTREME)

    def towards_starts(copy: Copy) -> Sequence[Copy]:
        return () if is_start(copy) else [each for each in summands(copy) if not signed.isdisjoint(terms[each])]

    # One side may hold a start itself, and the other only that start's terms.
    while True:
        paths = [walk([side], towards_starts) for side in sides]
        left, right = ([copy for copy in path if is_start(copy)] for path in paths)
        if not (unmatched := {copy.number for copy in left} ^ {copy.number for copy in right}):
            break
        shared = shared - {max(unmatched)}
    pairs = [(a, b) for a, b in itertools.product(left, right) if a.number == b.number and not a.is_constant]
    return Meeting(pairs, paths[0] + paths[1])


def in_operations(numbering: Numbering, terms: dict[Copy, Terms]) -> Iterator[Meeting]:
    """One for each sum, difference, quotient or comparison whose sides share a value."""
    for copy in numbering.copies:
        if copy.kind is Kind.ARITHMETIC and copy.opcode in ("add", "subtract", "divide", "compare"):
            left, right = copy.operands
            if left is not right and (shared := _cancelling(copy, terms[left], terms[right])):
                yield _meeting(copy.operands, shared, terms)


def _jumps(numbering: Numbering) -> Iterator[tuple[Copy, bool]]:
    """Each float whose last bit may move a result by a whole step, and whether that matters.

    A quantized element's copies may differ by a step. Those of a scale, which is then broadcast, may not.
    """
    broadcast = (copy for copy in numbering.copies if copy.opcode == "broadcast")
    spread = set(walk(broadcast, lambda copy: () if copy.kind is Kind.LOAD else copy.operands))
    for copy in numbering.copies:
        if (node := copy.node) and node.operands and arithmetic.is_float(node.operands[0].type.dtype):
            is_coarse = node.type.dtype.itemsize == 1 or arithmetic.is_integer(node.type.dtype)
            if copy.opcode in ("floor", "ceil") or node.reinterprets:
                yield copy.operands[0], True
            elif copy.opcode in ("round-nearest-even", "reduce-precision") or (copy.opcode == "convert" and is_coarse):
                yield copy.operands[0], copy in spread


def at_jumps(numbering: Numbering) -> list[Pair]:
    """The copies of each value that decides a jump. A lone one is paired with itself."""
    jumps = list(_jumps(numbering))
    first = {copy.number: copy for copy, matters in jumps if matters}
    return [(first[copy.number].source, copy.source) for copy, _ in jumps if copy.number in first]


def with_their_operands(pairs: Sequence[Pair]) -> list[Pair]:
    """Those pairs, and the pairs that they are worked out from, back to where both read one copy."""

    def operands(pair: Pair) -> list[Pair]:
        a, b = pair
        if a is b:
            return []
        if Kind.EXTREME in (a.kind, b.kind):
            a, b = (each.operands[0].source if each.kind is Kind.EXTREME else each for each in pair)
            return [(a, b)]
        return [(x.source, y.source) for x, y in zip(a.operands, b.operands, strict=True) if not x.is_constant]

    return walk(pairs, operands)
