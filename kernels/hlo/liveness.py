"""How many bytes are alive at once in an order of steps, and which results can take the memory of an operand."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from fusednorm.kernels.hlo.steps import Array, Step


class Span(NamedTuple):
    """Some memory, and the first and the last step that need it."""

    nbytes: int
    start: int
    end: int

    def overlaps(self, other: "Span") -> bool:
        return self.start <= other.end and other.start <= self.end


def most_at_once(spans: Iterable[Span]) -> int:
    changes = sorted(each for nbytes, start, end in spans for each in ((start, nbytes), (end + 1, -nbytes)))
    return max(itertools.accumulate(change for _, change in changes), default=0)


def _parameters(arrays: Iterable[Array]) -> list[Array]:
    return [array for array in arrays if array.origin is None]


def _offers(step: Step) -> Iterable[tuple[Array, Array]]:
    """Each result, with an operand that it could overwrite. XLA's loops are taken to, whenever the sizes agree."""
    if step.replacement:
        return step.replacement.overwritable
    if step.node is None or step.node.opcode != "fusion" or step.node.message.fusion_kind == "kCustom":
        return ()
    return ((a, b) for a, b in itertools.product(step.writes, step.reads) if a.type[:2] == b.type[:2])


def _may_overwrite(step: Step, operand: Array) -> bool:
    """Whether XLA may give the operand's memory to a result: a loop may, and a matmul that only adds the operand."""
    if step.node is None or step.node.opcode != "fusion" or operand not in step.reads:
        return False
    multiplied = (each for dot in step.node.called[0].with_opcode("dot") for each in dot.cone())
    factors = [step.node.operands[each.message.parameter_number] for each in multiplied if each.opcode == "parameter"]
    is_factor = any(each.behind("bitcast") is operand.holder for each in factors)
    return not is_factor and any(result.type[:2] == operand.type[:2] for result in step.writes)


class Lives:
    def __init__(self, steps: Sequence[Step], apart: Collection[Array] = ()) -> None:
        """`apart` are results that are to take no operand's memory."""
        self._steps, self._apart = steps, apart
        self._first: dict[Array, int] = {}  # Of those that a step writes.
        self._last: dict[Array, int] = {}
        for position, step in enumerate(steps):
            self._first.update(dict.fromkeys(step.writes, position))
            self._last.update(dict.fromkeys((*step.reads, *step.writes), position))
        self._joined: dict[Array, list[Array]] = {}  # All that share memory, where a step of ours has added to that.
        self.taken = {result: operand for position in range(len(steps)) for result, operand in self._taken(position)}

    def memory(self, array: Array) -> list[Array]:
        return self._joined.get(array, array.memory)

    def _is_new(self, array: Array) -> bool:
        """Whether it needs memory of its own. It does if our kernel stands for a call of cuBLAS that added in place."""
        was_added = array.origin and array.origin.instruction.message.aliases and self.is_ours(array)
        return array.home is array or bool(was_added)

    def _below(self, array: Array, written: Collection[Array]) -> Array:
        return array if self._is_new(array) else array.over if array.over in written else array.home

    def _can_take(self, result: Array, operand: Array, position: int) -> bool:
        """Whether the operand's memory is ours to give, and the result's is free from when the operand is written."""
        if self._last[operand] != position or not self._is_new(result) or result.type.space != operand.type.space:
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
            is_open = result not in self._apart and used.isdisjoint((result, operand))
            if is_open and self._can_take(result, operand, position):
                both = [*self.memory(result), *self.memory(operand)]
                used.update(both)
                self._joined |= dict.fromkeys(both if step.replacement else (), both)  # XLA may yet choose otherwise.
                yield result, operand

    def is_ours(self, result: Array) -> bool:
        return self._steps[self._first[result]].replacement is not None

    def _spans(self, taken: Mapping[Array, Array]) -> dict[Array, Span]:
        """The span of each allocation but the parameters', by the first array in it."""
        homes: dict[Array, Array] = {}
        ends: dict[Array, int] = {}
        for array in self._first:
            below = taken.get(array) or self._below(array, homes)
            home = homes[array] = homes.get(below, below)
            ends[home] = max(ends.get(home, 0), self._last[array])
        return {
            home: Span(home.type.device_bytes, self._first[home], end)
            for home, end in ends.items()
            if home in self._first
        }

    def _is_result(self, span: Span) -> bool:
        return span.end == len(self._steps) - 1

    def peak(self) -> int:
        """The most bytes that are alive at once, without the parameters or the results in their memory."""
        spans = self._spans(self.taken).items()
        return most_at_once(span for home, span in spans if not (self._is_result(span) and _parameters(home.memory)))

    def allocations(self) -> tuple[list[list[Span]], list[Span]]:
        """For each result, the spans in which its memory is in use. And the spans of all other arrays.

        XLA's own kernel is free to work in place or not, so an operand that it may overwrite ends a step early.
        Our partial sums are left out: they are small, and may come on top.
        """
        ours = {result: operand for result, operand in self.taken.items() if self.is_ours(result)}
        freed = {each for result, operand in self.taken.items() if result not in ours for each in self.memory(operand)}
        partial = {each for step in self._steps if step.replacement for each in step.replacement.partial_sums}
        results, others = [], []
        for home, span in self._spans(ours).items():
            if self._is_result(span):
                results.append([span, *map(self._until_read, _parameters(self.memory(home)))])
            elif home not in partial:
                others.append(span._replace(end=span.end - 1) if home in freed else span)
        return results, others

    def _until_read(self, donated: Array) -> Span:
        last = self._last.get(donated, 0)
        return Span(donated.type.device_bytes, 0, last - 1 if _may_overwrite(self._steps[last], donated) else last)
