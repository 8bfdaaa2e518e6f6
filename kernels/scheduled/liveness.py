"""How many bytes are alive at once in an order of steps, and which results can take the memory of an operand."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from fusednorm.kernels.scheduled.steps import Array, Step


def _offers(step: Step) -> Iterable[tuple[Array, Array]]:
    """Each result, with an operand that it could overwrite. XLA's loops are taken to, whenever the sizes agree."""
    if step.replacement:
        return step.replacement.overwritable
    if step.node is None or step.node.opcode != "fusion" or step.node.message.fusion_kind == "kCustom":
        return ()
    return ((a, b) for a, b in itertools.product(step.writes, step.reads) if a.type[:2] == b.type[:2])


class Lives:
    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self._first: dict[Array, int] = {}  # Of those that a step writes.
        self._last: dict[Array, int] = {}
        for position, step in enumerate(steps):
            self._first.update(dict.fromkeys(step.writes, position))
            self._last.update(dict.fromkeys((*step.reads, *step.writes), position))
        self._joined: dict[Array, list[Array]] = {}  # All that share memory, where a step of ours has added to that.
        self.taken = {result: operand for position in range(len(steps)) for result, operand in self._taken(position)}

    def memory(self, array: Array) -> list[Array]:
        return self._joined.get(array, array.memory)

    def _can_take(self, result: Array, operand: Array, position: int) -> bool:
        """The operand's memory must be ours to give, and the result's must be free from when the operand is written."""
        if self._last[operand] != position or result.home is not result or result.type.space != operand.type.space:
            return False
        given = [each for each in self.memory(operand) if each in self._last]
        if any(each not in self._first or self._last[each] > position for each in given):
            return False
        start = min(self._first[each] for each in given)
        earlier = (each for each in self.memory(result) if self._first.get(each, -1) < position)
        is_free = all(self._last.get(each, -1) < start for each in earlier)
        return is_free and not any(self._steps[self._first[each]].is_pinned for each in given)

    def _taken(self, position: int) -> Iterator[tuple[Array, Array]]:
        step, used = self._steps[position], set[Array]()
        for result, operand in _offers(step):
            if used.isdisjoint((result, operand)) and self._can_take(result, operand, position):
                both = [*self.memory(result), *self.memory(operand)]
                used.update(both)
                self._joined |= dict.fromkeys(both if step.replacement else (), both)  # XLA may yet choose otherwise.
                yield result, operand

    def peak(self) -> int:
        """Without the parameters, or results in their memory."""
        homes: dict[Array, Array] = {}
        ends: dict[Array, int] = {}
        for array in self._first:
            below = self.taken.get(array, array.home)
            home = homes[array] = homes.get(below, below)
            ends[home] = max(ends.get(home, 0), self._last[array])
        changes = [0] * (len(self._steps) + 1)
        for home, end in ends.items():
            if home in self._first and not (len(home.memory) > 1 and self._is_given(home, end)):
                changes[self._first[home]] += home.type.nbytes
                changes[end + 1] -= home.type.nbytes
        return max(itertools.accumulate(changes))

    def _is_given(self, home: Array, end: int) -> bool:
        return end == len(self._steps) - 1 and any(each.origin is None for each in home.memory)
