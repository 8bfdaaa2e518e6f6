"""The order of a computation's steps, and where one step may stand for several."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from fusednorm.kernels.hlo.steps import Array, Step, Steps
from fusednorm.kernels.walking import walk

_MOST_MOVED = 32  # XLA chose its order to hide collectives and save memory.


class Order:
    def __init__(self, steps: Steps) -> None:
        self._set([*steps.of_node.values(), steps.end])
        self.moves_local_copies = False  # That may cost their overlap with other kernels, so it takes a large gain.

    def _is_fixed(self, step: Step) -> bool:
        return step.is_pinned and not (self.moves_local_copies and step.node and step.node.is_a_local_copy)

    def _set(self, steps: list[Step]) -> None:
        self.steps, self.position = steps, {step: index for index, step in enumerate(steps)}

    def conflicts(self, step: Step) -> Iterator[Step]:
        """Those that it must not pass, for a control edge, or since one writes memory that the other touches."""
        yield from step.follows + step.precedes
        for array in step.reads:
            writers = (each.writer for each in array.memory if each.writer)
            yield from (writer for writer in writers if writer.changes_memory or writer is array.writer)
        for array in step.writes:
            for each in array.memory if step.changes_memory else [array]:
                yield from [*each.readers, each.writer] if each.writer else each.readers

    def earlier(self, step: Step) -> list[Step]:
        """The steps that it must stay after."""
        return [other for other in self.conflicts(step) if self.position[other] < self.position[step]]

    def _later(self, step: Step) -> list[Step]:
        return [other for other in self.conflicts(step) if self.position[other] > self.position[step]]

    def _dragged(
        self, members: Collection[Step], bound: Callable[[Step], list[Step]], is_in_the_way: Callable[[int], bool]
    ) -> list[Step] | None:
        """The steps that must move with the members. None if they can't, or if a path leaves them and returns."""
        moved: set[Step] = set()

        def dragging(step: Step) -> list[Step]:
            moved.add(step)
            is_stuck = step in members or self._is_fixed(step) or len(moved) > _MOST_MOVED
            return [] if is_stuck else [each for each in bound(step) if each in members or stands_in_the_way(each)]

        def stands_in_the_way(step: Step) -> bool:
            return step not in members and is_in_the_way(self.position[step])

        found = walk((other for member in members for other in bound(member) if stands_in_the_way(other)), dragging)
        if len(found) > _MOST_MOVED or any(step in members or self._is_fixed(step) for step in found):
            return None
        return sorted(found, key=self.position.__getitem__)

    def places(self, members: Collection[Step]) -> list[tuple[int, list[Step], list[Step]]]:
        """Where the members could all run: before which position, and which steps then go just before and just after.

        Those that move the fewest come first.
        """
        own = [self.position[member] for member in members]
        needed = [self.position[s] + 1 for member in members for s in self.earlier(member) if s not in members]
        needing = [self.position[s] for member in members for s in self._later(member) if s not in members]
        found = (self._at(members, p) for p in dict.fromkeys((max([min(own), *needed]), min([max(own), *needing]))))
        return sorted(filter(None, found), key=lambda each: len(each[1]) + len(each[2]))

    def _at(self, members: Collection[Step], place: int) -> tuple[int, list[Step], list[Step]] | None:
        before = self._dragged(members, self.earlier, place.__le__)
        after = self._dragged(members, self._later, place.__gt__)
        return None if before is None or after is None else (place, before, after)

    def orders(self, members: Collection[Step], merged: Step) -> Iterator[list[Step]]:
        """With `merged` in one of the `places`, or else where a member is, as beside a collective."""
        in_a_members = filter(None, (self._at(members, self.position[member]) for member in members))
        for place, before, after in itertools.chain(self.places(members), in_a_members):
            gone = {*members, *before, *after}
            head, tail = ([s for s in part if s not in gone] for part in (self.steps[:place], self.steps[place:]))
            yield [*head, *before, merged, *after, *tail]

    def can_read(self, step: Step, array: Array) -> bool:
        """Whether the array is written by the time of that step, and nothing may have overwritten it."""
        written = self.position[array.writer] if array.writer else -1
        others = (each.writer for each in array.memory if each.writer and each.writer.changes_memory)
        is_intact = array in step.reads or not any(
            written < self.position[each] < self.position[step] for each in others
        )
        return written < self.position[step] and is_intact

    def replace(self, replaced: Sequence[tuple[Collection[Step], Step | None]], steps: list[Step]) -> None:
        """Takes that order, in which each new step stands for some old ones."""
        for members, merged in replaced:
            for member in members:
                for array in member.reads:
                    array.readers.remove(member)
                for array in member.writes:
                    array.writer = None
            _pass_edges_on(members, merged)
            if merged:
                for array in merged.reads:
                    array.readers.append(merged)
                for array in merged.writes:
                    array.writer = merged
        self._set(steps)


def _pass_edges_on(members: Collection[Step], merged: Step | None) -> None:
    """Gives the members' control edges to `merged`, or with none joins what came before them to what came after."""

    def outside(steps: Iterable[Step]) -> list[Step]:
        return list(dict.fromkeys(step for step in steps if step not in members))

    earlier = outside(step for member in members for step in member.follows)
    later = outside(step for member in members for step in member.precedes)
    if merged:
        merged.follows, merged.precedes = earlier, later
    for step in earlier:
        step.precedes = outside([*step.precedes, *([merged] if merged else later)])
    for step in later:
        step.follows = outside([*step.follows, *([merged] if merged else earlier)])
