"""Decides where our kernels round, so that no two readers of a value see different bits where that could show.

XLA rounds after each operation. Our kernels skip that, unless the value is one of these:

rounded   Some reader gets it rounded, as a store or a comparison does. Then every reader does, in every kernel.
exact     It meets itself, or may. It and the arithmetic before it round at each step, and nothing there is contracted
          or put in a cheaper form. So each of our copies has the same bits.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from fusednorm.kernels.fuse.formulas import arithmetic, kinds, meetings, strangers
from fusednorm.kernels.fuse.formulas.numbering import JUMPING, WHOLE, Copy, Kind, Numbering
from fusednorm.kernels.fuse.formulas.together import Twins
from fusednorm.kernels.hlo.program import Node
from fusednorm.kernels.hlo.steps import Array, Step, Steps
from fusednorm.kernels.ir.values import Value
from fusednorm.kernels.walking import walk


def _with_their_arithmetic(roots: Iterable[Copy]) -> list[Copy]:
    """The roots and what their own kernels work them out from, back to reductions and to other kernels' results."""
    inside = (Kind.VIEW, Kind.CHOICE, Kind.ARITHMETIC)
    return walk(roots, lambda copy: copy.operands if copy.node and copy.kind in inside else ())


def _read_rounded(numbering: Numbering) -> Iterator[Copy]:
    """The values that a maximum, a matmul, a comparison or an explicit cast reads."""
    for copy in numbering.copies:
        if (
            copy.kind is Kind.EXTREME
            or copy.opcode == "dot"
            or (copy.kind is Kind.ARITHMETIC and copy.opcode in JUMPING)
        ):
            yield from copy.operands
        elif copy.node and copy.opcode == "convert" and not arithmetic.is_a_gradients_cast(copy.node):
            yield copy


def _surely_stored(steps: Steps) -> Iterator[Array]:
    """The arrays that stay in memory whatever is merged, or that one of our layers reads."""
    for step in (*steps.of_node.values(), steps.end):
        if kinds.own_call(step) or kinds.obstacle(step):
            yield from step.reads


class Rounding:
    """For one computation. `rounded` and `exact` hold the numbers of values."""

    def __init__(self, steps: Steps) -> None:
        self.numbering = numbering = Numbering(steps)
        self._chosen_from = {c.number: c.passed_on for c in numbering.copies if c.kind is Kind.CHOICE and c.node}
        terms = meetings.terms_of(numbering)
        found = list(meetings.in_operations(numbering, terms))
        distant = (pair for meeting in found if meeting.is_distant for pair in meeting.pairs)
        pairs = meetings.with_their_operands([*distant, *meetings.at_jumps(numbering)])
        self.twins = Twins(pairs)

        meeting = _with_their_arithmetic(copy for pair in pairs for copy in pair)
        # Another kernel must not work these out again, as it would to save storing an array.
        self.fragile = {c.source for c in meeting if c.kind in (Kind.LOAD, Kind.EXTREME) or not c.is_certain}
        suspects = (copy for sides in strangers.in_suspect_operations(numbering, terms) for copy in sides)
        exact = *meeting, *_with_their_arithmetic(suspects)
        self.exact = self._with_choices(copy for copy in exact if copy.source.kind is not Kind.EXTREME)

        # On the way to a meeting any store counts, as another kernel may take the sum that it holds.
        written = {numbering.of_array(array).number for step in steps.of_node.values() for array in step.writes}
        on_the_way = (copy for each in found for copy in each.between if copy.number in written)
        needed = (
            *_read_rounded(numbering),
            *on_the_way,
            *_with_their_arithmetic(strangers.near_an_edge(numbering, terms)),
        )
        self.rounded = self.exact | self._with_choices(needed) | self.by_storing(_surely_stored(steps))

    def _with_choices(self, copies: Iterable[Copy]) -> set[int]:
        """Their numbers, and those of all that they may have been chosen from."""
        numbers = (copy.number for copy in copies)
        return set(walk(numbers, lambda number: (each.number for each in self._chosen_from.get(number, ()))))

    def is_fragile_arithmetic(self, node: Node) -> bool:
        copy = self.numbering.of_node.get(node)
        return copy is not None and copy.kind is Kind.ARITHMETIC and copy in self.fragile

    def by_storing(self, arrays: Iterable[Array]) -> set[int]:
        """The values that are rounded as those arrays are stored."""
        return self._with_choices(self.numbering.of_array(array) for array in arrays if array.type.dtype.itemsize < 4)


class KernelsRounding:
    """Rounds the values of one kernel as they are read. Its own stores count too."""

    def __init__(self, whole: Rounding, stores: Sequence[Array]) -> None:
        self._whole, self._stored = whole, whole.by_storing(stores)
        self.repeated: set[Step | None] = set()  # The steps of which it works out a fragile value.

    def of_node(self, node: Node, value: Value) -> Value:
        copy = self._whole.numbering.of_node[node]
        is_narrowed = copy.opcode == "convert" and node.type.dtype.itemsize < node.operands[0].type.dtype.itemsize
        is_new = copy.kind in (Kind.ARITHMETIC, Kind.SUM) and copy.opcode not in WHOLE
        return self._settled(copy, value, node.type.dtype if is_new or is_narrowed else None)

    def of_a_calls_result(self, array: Array, value: Value) -> Value:
        return self._settled(self._whole.numbering.of_array(array).source, value, array.type.dtype)

    def _settled(self, copy: Copy, value: Value, dtype: np.dtype | None) -> Value:
        """With no dtype, it only passes on values that are settled already."""
        if copy in self._whole.fragile:
            self.repeated.add(copy.step)
        if dtype is not None and (copy.number in self._whole.rounded or copy.number in self._stored):
            value = arithmetic.as_stored(value, dtype)
        return arithmetic.exactly(value, dtype) if dtype is not None and copy.number in self._whole.exact else value
