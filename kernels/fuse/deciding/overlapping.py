"""The collectives that XLA runs beside other kernels. Ours keep them hidden, and leave them room on the GPU."""

import functools
from collections.abc import Sequence

from fusednorm.kernels.fuse.deciding.merged import merged_of
from fusednorm.kernels.hlo import accesses
from fusednorm.kernels.hlo.ordering import Order
from fusednorm.kernels.hlo.program import Node
from fusednorm.kernels.hlo.steps import Step

_SLACK = 1 / 32  # Of a new kernel's bytes, for its partial sums and for statistics.
# A collective of so few bytes takes microseconds. XLA hides a scale's gradient behind dx, which one kernel can't do.
_SMALL_BYTES = 2**20
_MOST_PASSED = 32  # Steps, by a kernel that moves up.
_COLLECTIVES_SMS = 32  # NCCL takes one for each of its channels, and by default has no more than so many.


def margin(sm_count: int) -> int:
    """The SMs that a persistent kernel leaves to a collective. Waiting for one of them could double its time."""
    return min(_COLLECTIVES_SMS, sm_count // 4)


def beside_collectives(steps: Sequence[Step]) -> dict[Step, list[Step]]:
    """For the start of each collective, the kernels that run before it ends."""
    found: dict[Step, list[Step]] = {}
    in_flight: dict[Node, list[Step]] = {}
    for step in steps:
        if step.node and step.node.opcode.endswith("-done"):
            in_flight.pop(step.node.operands[0], None)
        elif step.node and step.node.starts_a_collective:
            in_flight[step.node] = found[step] = []
        elif step.changes_memory:
            for beside in in_flight.values():
                beside.append(step)
    return found


def _bytes(step: Step) -> float:
    if merged := merged_of(step):
        return merged.bytes
    is_a_kernel = step.node and step.node.opcode in ("fusion", "custom-call", "copy")
    return float(sum(accesses.bytes_moved(step.instruction, step.instruction))) if is_a_kernel else 0


class Overlaps:
    """Work beside a collective may go, but may not move to where the step would wait for it, unless that is small."""

    def __init__(self, order: Order) -> None:
        self._order, self._bytes = order, functools.cache(_bytes)
        self._hidden = [start for start, beside in beside_collectives(order.steps).items() if beside]
        self._guarded = [start for start in self._hidden if sum(start.instruction.byte_sizes) > _SMALL_BYTES]

    def _exposed(self, steps: Sequence[Step]) -> list[float]:
        """The bytes that are moved outside each collective's time, and then outside all of theirs."""
        found, total = beside_collectives(steps), sum(map(self._bytes, steps))
        covers = [found[start] for start in self._guarded]
        return [total - sum(map(self._bytes, each)) for each in (*covers, set().union(*covers))]

    def are_kept_by(self, steps: Sequence[Step]) -> bool:
        if not self._guarded:
            return True
        slack = _SLACK * sum(self._bytes(step) for step in steps if step not in self._order.position)
        pairs = zip(self._exposed(self._order.steps), self._exposed(steps), strict=True)
        return all(new <= old + slack for old, new in pairs) and all(map(beside_collectives(steps).get, self._guarded))

    def filled(self, steps: list[Step]) -> list[Step]:
        """That order, with the next kernel that is free to move put beside each collective that is now alone."""
        found = beside_collectives(steps) if self._hidden else {}
        busy, position = set().union(*found.values()), self._order.position
        for start in (start for start in self._hidden if not found[start]):
            place = steps.index(start) + 1
            done = set(steps[:place])
            if position.keys() >= set(steps[place:]):  # Then the new step has done the work of those that are gone.
                done |= position.keys() - set(steps)
            later = (
                s for s in steps[place : place + _MOST_PASSED] if s in position and s not in busy and self._bytes(s)
            )
            if step := next((s for s in later if not s.is_pinned and done.issuperset(self._order.earlier(s))), None):
                steps = [*steps[:place], step, *(each for each in steps[place:] if each is not step)]
                busy.add(step)
        return steps
