"""Values that may meet a copy of themselves that has another number, as logits meet their saved logsumexp.

The other copy may be behind a barrier, in another loop or branch, or in another program.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from fusednorm.kernels.fuse.formulas import meetings
from fusednorm.kernels.fuse.formulas.matmuls import narrow
from fusednorm.kernels.fuse.formulas.meetings import Terms
from fusednorm.kernels.fuse.formulas.numbering import Copy, Kind, Numbering
from fusednorm.kernels.hlo.program import Node, Program
from fusednorm.kernels.hlo.steps import Steps
from fusednorm.kernels.walking import walk

_WITH_AN_EDGE = ("sqrt", "rsqrt", "log", "log2", "log-plus-one", "power")
_EXPONENTIALS = ("exponential", "exponential-minus-one", "exp2")
_BORDERS = ("opt-barrier", "while", "conditional", "call")


def _differences_under(numbering: Numbering, terms: dict[Copy, Terms], functions: Sequence[str]) -> list[Copy]:
    """The differences that go into one of those functions, perhaps scaled and shifted, and perhaps through memory."""

    def algebraic_in(copy: Copy) -> Sequence[Copy]:
        if copy.kind is Kind.EXTREME or copy.opcode in _BORDERS:
            return ()
        return copy.operands if copy.opcode in ("multiply", "divide") else meetings.summands(copy)

    arguments = (copy.operands[0] for copy in numbering.copies if copy.opcode in functions and copy.node)
    sums = (copy for copy in walk(arguments, algebraic_in) if copy.opcode in ("add", "subtract"))
    return [copy for copy in sums if copy.opcode == "subtract" or min(terms[copy], default=0) < 0]


def near_an_edge(numbering: Numbering, terms: dict[Copy, Terms]) -> list[Copy]:
    """The differences whose root or logarithm is taken. Rounding may be all that keeps them from going below 0."""
    return _differences_under(numbering, terms, _WITH_AN_EDGE)


def in_suspect_operations(numbering: Numbering, terms: dict[Copy, Terms]) -> Iterator[Sequence[Copy]]:
    """The two sides of each comparison, and of each difference that a root, a logarithm or an exponential magnifies.

    A mean is none of the elements, and a variance depends on the order of its sums anyway. So those don't count.
    """
    of_sums: set[Copy] = set()
    for copy in numbering.copies:
        is_derived = copy.kind not in (Kind.GIVEN, Kind.EXTREME) and of_sums.issuperset(copy.operands)
        if copy.kind is Kind.SUM or copy.is_constant or is_derived:
            of_sums.add(copy)
    for copy in numbering.copies:
        sides = copy.operands if copy.opcode == "compare" and copy.node else ()
        if len({each.number for each in sides}) == 2 and all(each.is_float and not each.is_constant for each in sides):
            yield sides
    yield from (copy.operands for copy in near_an_edge(numbering, terms) if copy not in of_sums)
    for copy in _differences_under(numbering, terms, _EXPONENTIALS):
        if any(each.is_spread and each not in of_sums for each in copy.operands) and copy.opcode == "subtract":
            yield copy.operands


def _uncertain_kernels(values: Iterable[Copy]) -> set[Node]:
    """The kernels whose own last bits those values depend on, back to matmuls and borders."""
    behind = walk(values, lambda copy: () if copy.kind is Kind.GIVEN or copy.opcode in _BORDERS else copy.operands)
    return {copy.step.node for copy in behind if copy.step and copy.step.node and not copy.is_certain}


def _narrow_matmuls(values: Iterable[Copy]) -> set[Node]:
    """The kernels with narrow matmuls that lead to those values. Ours may add a product's terms in another order."""

    def is_one(copy: Copy) -> bool:
        return copy.kind is Kind.GIVEN and copy.step is not None and bool(narrow.of(copy.node or copy.step.instruction))

    def needs(copy: Copy) -> Sequence[Copy]:
        return () if (copy.kind is Kind.GIVEN and not is_one(copy)) or copy.opcode in _BORDERS else copy.operands

    return {copy.step.instruction for copy in walk(values, needs) if copy.step and is_one(copy)}


def _at_the_borders(steps: Steps, is_entry: bool) -> tuple[list[Copy], list[Copy]]:
    """The maxima that leave over a border, and the values that may meet one from there."""
    numbering = Numbering(steps)
    exits = [step for node, step in steps.of_node.items() if node.opcode in _BORDERS]
    leaving = (array for step in (exits if is_entry else [*exits, steps.end]) for array in step.reads)
    extremes = [c for c in walk(map(numbering.of_array, leaving), meetings.summands) if c.kind is Kind.EXTREME]
    foreign: set[Copy] = set()
    for copy in numbering.copies:
        is_passed_in = copy.opcode in _BORDERS or (copy.opcode == "argument" and not is_entry)
        if is_passed_in or (copy.kind is not Kind.EXTREME and not foreign.isdisjoint(meetings.summands(copy))):
            foreign.add(copy)
    sides = in_suspect_operations(numbering, meetings.terms_of(numbering)) if foreign else ()
    met = (own for pair in sides for own, other in (pair, pair[::-1]) if other.is_spread and other in foreign)
    return extremes, list(met)


def twins_across_borders(program: Program) -> set[Node]:
    """The kernels to leave to XLA, if a maximum may cross a border and meet a value that is worked out again there."""
    if not any(computation.with_opcode(*_BORDERS) for computation in program.launching()):
        return set()
    found = [_at_the_borders(Steps(each, caller), caller is None) for each, caller in program.launching().items()]
    left = set[Node]()
    for behind in (_uncertain_kernels, _narrow_matmuls):
        sending, receiving = (behind(itertools.chain(*each)) for each in zip(*found, strict=True))
        left |= sending | receiving if sending and receiving else set()
    return left
