"""Kernels that are merged all together or not at all.

XLA may work one value out in several kernels, and we can't know the last bit of its copies. Where those copies meet,
their kernels are *twins*: either all of them become ours, in which the copies have one form, or all stay XLA's.
"""

import collections
from collections.abc import Callable, Collection, Container, Iterable

from fusednorm.kernels.fuse.formulas.meetings import Pair
from fusednorm.kernels.fuse.formulas.numbering import Kind
from fusednorm.kernels.hlo.steps import Step
from fusednorm.kernels.walking import walk


class Twins:
    def __init__(self, pairs: Iterable[Pair]) -> None:
        self._of: dict[Step, list[Step]] = collections.defaultdict(list)
        self._of_a_sum: dict[Step, list[Step]] = collections.defaultdict(list)
        for a, b in pairs:
            is_alike = Kind.EXTREME in (a.kind, b.kind) or (a.is_certain and b.is_certain)
            if a.step and b.step and a.step is not b.step and not is_alike:
                for twins in (self._of, self._of_a_sum) if a.kind is Kind.SUM else (self._of,):
                    twins[a.step].append(b.step)
                    twins[b.step].append(a.step)

    def held_back(self, stays: Callable[[Step], object]) -> set[Step]:
        """The steps that must stay XLA's, since a twin does."""
        return set(walk(filter(stays, self._of), self._of.__getitem__))

    def would_split_a_sum(self, group: Collection[Step]) -> bool:
        """Whether a twin outside the group takes one of its sums too, which it might add up in another order."""
        return any(twin not in group for step in group for twin in self._of_a_sum.get(step, ()))

    def left_behind(self, kept: Container[Step]) -> list[Step]:
        """The steps that are kept as they were, though a twin is not."""
        return [step for step, twins in self._of.items() if step in kept and any(t not in kept for t in twins)]
