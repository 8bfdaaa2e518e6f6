"""Grows a group round each reduction, and merges those that gain."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from fusednorm.kernels.fuse.formulas import arithmetic, calls, kinds, results
from fusednorm.kernels.fuse.formulas.addresses import Frame, UnreadableError
from fusednorm.kernels.fuse.formulas.calls import Translation
from fusednorm.kernels.fuse.formulas.rounding import KernelsRounding, Rounding
from fusednorm.kernels.fuse.merged import Build, Merged, Verdict, bytes_as_they_are
from fusednorm.kernels.hlo import packing
from fusednorm.kernels.hlo.liveness import Lives
from fusednorm.kernels.hlo.ordering import Order
from fusednorm.kernels.hlo.program import Node
from fusednorm.kernels.hlo.steps import Array, Step, Steps
from fusednorm.kernels.ir.device import Gpu
from fusednorm.kernels.ir.spec import Spec
from fusednorm.kernels.ir.table import OF_A_ROW
from fusednorm.kernels.ir.values import in_order

_MOST_MEMBERS = 32
_MOST_SPREAD = 16  # Of a statistic, as from a group to its channels, for it still to be one.
_LEAST_GAIN = 1 / 16  # Of a group's bytes. Less may be lost to a kernel's own pace, and is not worth its compiling.
_MEMORY_SLACK = 1.01  # For statistics, which may live a little longer.
NO_GAIN = "XLA's kernels already move as few bytes"
_HAS_A_TWIN = "another kernel must round exactly as it does"


class Proposal(NamedTuple):
    seed: Step
    members: list[Step]
    merged: Merged
    gain: float


class Merger:
    """One computation, as groups replace its steps."""

    def __init__(
        self,
        steps: Steps,
        spec: Spec,
        gpu: Gpu,
        verdicts: Mapping[Build, Verdict],
        most_temporary_bytes: float | None,
        left_twins: Collection[Node],
    ) -> None:
        """`left_twins` are kernels that must stay XLA's, and their twins with them."""
        self.steps, self.order, self._spec, self._gpu, self._verdicts = steps, Order(steps), spec, gpu, verdicts
        self.most_bytes = Lives(self.order.steps).peak() * _MEMORY_SLACK
        self._most_temporary_bytes = most_temporary_bytes
        self.reasons: dict[Step, str] = {}  # Why a seed was left.
        self.finishing: set[Step] = set()  # XLA's steps that now finish our partial sums.
        self._left_twins, self.obstacle = left_twins, functools.cache(self._obstacle)
        self._alone: dict[tuple[Step, Frame], Translation | UnreadableError] = {}
        self.seeds = self._seeds()

    def _seeds(self) -> list[Step]:
        """Not the kernels that only go on with what a reduction left."""
        found, summaries = [], set[Array]()
        for step in self.order.steps:
            largest = max(step.reads, key=lambda array: array.type.size, default=None)
            if largest in summaries and not self.obstacle(step):
                summaries.update(array for array in step.writes if array.type.size <= _MOST_SPREAD * largest.type.size)
            elif kinds.is_marked(step) and kinds.frames(step):
                summaries.update(kinds.sums_of(step))
                found.append(step)
        return found

    @functools.cached_property
    def _rounding(self) -> Rounding:
        return Rounding(self.steps)

    @functools.cached_property
    def _held_back(self) -> set[Step]:
        return self._rounding.twins.held_back(lambda step: step.node in self._left_twins or self._own_obstacle(step))

    def left_twins(self) -> set[Node]:
        """The kernels that are still XLA's, though a twin of theirs is not. If there are any, this plan is wrong."""
        left = self._rounding.twins.left_behind(self.order.position) if self.seeds else []
        return {step.node for step in left if step.node}

    def _obstacle(self, step: Step) -> str | None:
        return self._own_obstacle(step) or (
            _HAS_A_TWIN if step.node in self._left_twins or step in self._held_back else None
        )

    def _own_obstacle(self, step: Step) -> str | None:
        if not kinds.is_marked(step):
            return "it is outside fuse"
        if not all(itertools.starmap(arithmetic.can_reinterpret, kinds.reinterpretations(self.steps, step))):
            return "it packs or unpacks an array's bits"
        return kinds.obstacle(step)

    def is_open(self, step: Step) -> bool:
        """Whether it is still one of XLA's steps that a group could take."""
        return step in self.order.position and step not in self.finishing and not self.obstacle(step)

    def _translated(self, members: Sequence[Step], frame: Frame, dropped: Collection[Array] = ()) -> Translation:
        def is_inlined(array: Array) -> bool:
            return array in dropped or array.writer in members or (array.origin is not None and array.writer is None)

        written = (array for member in members for array in member.writes if array not in dropped)
        outputs = [array for array in written if any(reader not in members for reader in array.readers)]
        if not outputs:
            raise UnreadableError("nothing reads its results")
        old = replaced_by(members)
        spec = dataclasses.replace(self._spec, differentiated=any(map(kinds.is_differentiated, old)))
        rounding = KernelsRounding(self._rounding, outputs)
        setting = calls.Setting(spec, self._gpu, kinds.direction(old), any(map(kinds.has_derivatives, old)), rounding)
        translation = calls.translate(self.steps, frame, outputs, is_inlined, setting)
        if not rounding.repeated.issubset(old):
            raise UnreadableError("it would work out again a value whose last bit matters")
        return translation

    def alone(self, step: Step, frame: Frame) -> Translation:
        if (step, frame) not in self._alone:
            try:
                self._alone[step, frame] = self._translated([step], frame)
            except UnreadableError as failure:
                self._alone[step, frame] = failure
        if isinstance(found := self._alone[step, frame], UnreadableError):
            raise UnreadableError(str(found))
        return found

    def cost(self, step: Step, frame: Frame) -> float:
        return step.replacement.cost if step.replacement else bytes_as_they_are(self.alone(step, frame))

    def merged(self, members: Sequence[Step], frame: Frame, dropped: Collection[Array] = ()) -> Merged:
        """`dropped` are arrays that it is to work out, though they are stored as yet."""
        old = replaced_by(members)
        if self._rounding.twins.would_split_a_sum(old):
            raise UnreadableError(_HAS_A_TWIN)
        translation = self._translated(members, frame, dropped)
        for finish in filter(None, (result.finish for result in translation.outputs.values())):
            # What follows a sum over rows stays XLA's work, in the kernel that finishes the sum.
            after = finish.result.cone(until=finish.summing) if finish.step in old else []
            if any(node.opcode == "parameter" for node in after):
                raise UnreadableError("it goes on to use a sum over rows")
            if any(map(self._rounding.is_fragile_arithmetic, after)):
                raise UnreadableError(_HAS_A_TWIN)
        return Merged.of(old, frame, translation, self._verdicts)

    def _neighbours(self, members: Sequence[Step], frame: Frame) -> Iterator[Step]:
        """Small kernels that pass statistics on, and then those that share the most with the group."""
        arrays = dict.fromkeys(array for member in members for array in (*member.reads, *member.writes))

        def is_large(array: Array) -> bool:
            return array.type.size >= frame.rows * max(2, frame.width / 8)

        shared: dict[Step, int] = {}
        for array in arrays:
            readers = array.readers if is_large(array) or array.writer in members else []
            for step in [array.writer, *readers]:
                if step and step not in members and self.is_open(step):
                    shared[step] = shared.get(step, 0) + array.type.nbytes * is_large(array)
        yield from (step for step in shared if not any(map(is_large, step.reads + step.writes)))
        yield from sorted(filter(shared.get, shared), key=lambda step: -shared[step])

    def _can_join(self, step: Step, members: Sequence[Step], frame: Frame) -> bool:
        group = [*members, step]
        if not self.order.places(group):
            return False
        try:
            written = [result for member in group for result in self.alone(member, frame).outputs.values()]
        except UnreadableError:
            return False
        beside = [*(array.writer for array in step.reads), *(each for array in step.writes for each in array.readers)]
        is_fed = any(each in members for each in beside)
        if not (is_fed or any(_overlap(self.alone(step, frame), self.alone(member, frame)) for member in members)):
            return False
        unreadable = (result.array for result in written if result.slab or result.updates)
        return not any(reader in group for array in unreadable for reader in array.readers)

    def _grown(self, seed: Step, frame: Frame, most: int) -> list[Step]:
        members = [seed]
        while len(members) < most:
            joining = (step for step in self._neighbours(members, frame) if self._can_join(step, members, frame))
            if not (step := next(joining, None)):
                break
            members.append(step)
        return members

    def _has_two_stages(self, seed: Step, frame: Frame) -> bool:
        """Then a kernel of ours may gain even alone, by smaller partial sums."""
        written = self.alone(seed, frame).outputs.values()
        return any(result.finish and result.finish.step is not seed for result in written)

    def _frames(self, seed: Step) -> list[Frame]:
        found = kinds.frames(seed)
        with contextlib.suppress(UnreadableError):
            found += [frame for array in seed.writes for frame in results.frame_of_both_stages(self.steps, array)]
        return list(dict.fromkeys(found))

    def _proposal(self, seed: Step, frame: Frame, most: int = _MOST_MEMBERS) -> Proposal | None:
        """The whole group if its kernel is a good one, and else the best that it was as it grew."""
        best, reason = None, None
        try:
            self.alone(seed, frame)
        except UnreadableError as failure:
            self.reasons.setdefault(seed, str(failure))
            return None
        grown = self._grown(seed, frame, most)
        for count in range(len(grown), 0 if self._has_two_stages(seed, frame) else 1, -1):
            members = sorted(grown[:count], key=self.order.position.__getitem__)
            try:
                merged = self.merged(members, frame)
            except UnreadableError as failure:
                reason = reason or str(failure)
                continue
            if frame.inner and not _uses_its_sums(merged):
                continue
            before = sum(self.cost(member, frame) for member in members)
            if before - merged.cost > (best.gain if best else before * _LEAST_GAIN):
                best = Proposal(seed, members, merged, before - merged.cost)
            if merged.verdict.slowdown > 1:
                reason = reason or "its arithmetic would take longer than the bytes that it saves"
            elif merged.holds_its_rows:
                break
        self.reasons[seed] = reason or NO_GAIN
        return best

    def take(self, replaced: Sequence[tuple[Collection[Step], Step | None]], steps: list[Step]) -> bool:
        """Unless that order would need more memory."""
        if Lives(steps).peak() > self.most_bytes:
            return False
        if self._most_temporary_bytes is not None and not packing.within(steps, self._most_temporary_bytes):
            return False
        self.order.replace(replaced, steps)
        for merged in (step.replacement for _, step in replaced if step):
            self.finishing.update(r.finish.step for r in merged.translation.outputs.values() if r.finish)
        return True

    def _is_still_good(self, proposal: Proposal) -> bool:
        translation = proposal.merged.translation
        finishing = [result.finish.step for result in translation.outputs.values() if result.finish]
        is_stored = all(array.writer or not array.origin for array in translation.inputs.values())
        return is_stored and all(map(self.is_open, proposal.members)) and self.order.position.keys() >= set(finishing)

    def merge(self) -> None:
        proposals, covered = [], set[tuple[Step, Frame]]()
        for seed in self.seeds:
            if obstacle := self.obstacle(seed):
                self.reasons[seed] = obstacle
            for frame in () if obstacle else self._frames(seed):
                if (seed, frame) not in covered and (proposal := self._proposal(seed, frame)):
                    proposals.append(proposal)
                    covered.update((member, frame) for member in proposal.members)
        proposals.sort(key=lambda each: -each.gain)
        for planned in proposals:
            seeds = (step for step in planned.members if step in self.seeds and self.is_open(step))
            again = (self._proposal(seed, planned.merged.frame) for seed in seeds)
            is_good = self._is_still_good(planned) and self.order.places(planned.members)
            if found := planned if is_good else next(filter(None, again), None):
                self._take_what_fits(found)

    def _take_what_fits(self, whole: Proposal) -> None:
        """A group holds all of its results at once, so a smaller one may need less memory."""
        found: Proposal | None = whole
        while found:
            step = found.merged.as_step()
            if any(self.take([(found.members, step)], each) for each in self.order.orders(found.members, step)):
                break
            found = (
                self._proposal(whole.seed, whole.merged.frame, len(found.members) - 1) if found.members[1:] else None
            )
        self.reasons |= dict.fromkeys(
            filter(self.order.position.__contains__, whole.members), "it would take more memory"
        )


def _uses_its_sums(merged: Merged) -> bool:
    """Or they are only slabs of a sum over rows, which a kernel does better along the rows in memory."""
    call = merged.build.call
    wide = (piece for result in call.results if result.is_wide for piece in call.formulas[result.name])
    return any(value.op in OF_A_ROW for value in in_order(wide))


def _overlap(first: Translation, second: Translation) -> bool:
    """Whether they read some of the same activations, and not only other parts of one array, as Q and K are."""

    def rows(translation: Translation) -> Iterator[tuple[Array, int, int]]:
        for t in translation.call.operands:
            if t.is_activation and t.layout:
                yield translation.inputs[t.name], t.layout.start, t.layout.start + t.pieces * translation.call.width

    pairs = itertools.product(rows(first), rows(second))
    return any(a is b and start < other_end and other < end for (a, start, end), (b, other, other_end) in pairs)


def replaced_by(members: Sequence[Step]) -> list[Step]:
    """XLA's steps that they are, or stand for."""
    return [old for member in members for old in (member.replacement.replaced if member.replacement else [member])]
