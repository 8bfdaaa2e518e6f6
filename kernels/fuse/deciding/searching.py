"""Grows a group round each reduction, and merges those that are legal, pay and fit."""

import contextlib
import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from fusednorm.kernels.fuse.deciding import gains
from fusednorm.kernels.fuse.deciding.legality import Legality, check_launches
from fusednorm.kernels.fuse.deciding.memory import Budget
from fusednorm.kernels.fuse.deciding.merged import Merged, merged_of, replaced_by
from fusednorm.kernels.fuse.deciding.overlapping import Overlaps
from fusednorm.kernels.fuse.formulas import kinds, results
from fusednorm.kernels.fuse.formulas.addresses import Frame
from fusednorm.kernels.fuse.formulas.calls import Translation
from fusednorm.kernels.fuse.reasons import DeclinedError, Reason, Refusal
from fusednorm.kernels.hlo import joins
from fusednorm.kernels.hlo.program import Node
from fusednorm.kernels.hlo.steps import Array, Step
from fusednorm.kernels.ir.table import OF_A_ROW
from fusednorm.kernels.ir.values import in_order

MOST_MEMBERS = 32
MOST_SPREAD = 16  # Of a statistic, as from a group to its channels, for it still to be one.


@dataclasses.dataclass
class Attempt:
    """What stood in the way of one group."""

    members: list[Step] = dataclasses.field(default_factory=list)  # As far as it grew.
    refusal: Refusal | None = None  # Of the largest part of it that was declined.
    refused: dict[Step, Refusal] = dataclasses.field(default_factory=dict)  # The neighbours that could not join.


class Proposal(NamedTuple):
    seed: Step
    members: list[Step]
    merged: Merged
    gain: float


class Search:
    """One computation, as groups replace its steps."""

    def __init__(self, legality: Legality, budget: Budget, verdicts: gains.Verdicts) -> None:
        self.legality, self.order, self.verdicts, self._budget = legality, legality.order, verdicts, budget
        self.attempts: dict[Step, Attempt] = {}  # For each step, the largest group that it was tried in.
        self._finishing: set[Step] = set()  # XLA's steps that now finish our partial sums.
        self._overlaps, self.seeds = Overlaps(self.order), self._seeds()

    def _seeds(self) -> list[Step]:
        """The reductions of layers and under `fuse`, but for those that only go on with what a reduction left."""
        found, summaries = [], set[Array]()
        for step in self.order.steps:
            largest = max(step.reads, key=lambda array: array.type.size, default=None)
            if largest in summaries and not self.legality.obstacle(step):
                summaries.update(array for array in step.writes if array.type.size <= MOST_SPREAD * largest.type.size)
            elif self.legality.is_asked_for([step]) and kinds.frames(step):
                summaries.update(kinds.sums_of(step))
                found.append(step)
        return found

    @property
    def chosen(self) -> list[Merged]:
        return list(filter(None, map(merged_of, self.order.steps)))

    @property
    def joins(self) -> list[Node]:
        """The kernels that are left beside a group because their parts have other rows than their whole."""
        refused = (pair for attempt in self.attempts.values() for pair in attempt.refused.items())
        found = dict.fromkeys(step for step, refusal in refused if refusal.reason is Reason.LAYOUT)
        return [step.instruction for step in found if self.is_open(step) and joins.can_be_split(step)]

    def is_open(self, step: Step, with_matmuls: bool = False) -> bool:
        """Whether it is still one of XLA's steps that a group could take."""
        is_xlas = step in self.order.position and step not in self._finishing
        return is_xlas and not self.legality.obstacle(step, with_matmuls)

    def cost(self, step: Step, frame: Frame) -> float:
        if merged := merged_of(step):
            return gains.cost(merged, self.verdicts)
        of_matmuls = gains.of_xlas_matmuls(step, self.legality.target.gpu) if frame.is_for_matmuls else 0
        return max(gains.cost_as_it_is(self.legality.alone(step, frame)), of_matmuls)

    def merged(self, members: Sequence[Step], frame: Frame, dropped: Collection[Array] = ()) -> Merged:
        translation = self.legality.together(members, frame, dropped)
        build = gains.best_build(translation.call, self.verdicts)
        check_launches(merged := Merged(tuple(replaced_by(members)), frame, translation, build))
        return merged

    def neighbours(self, members: Sequence[Step], frame: Frame) -> Iterator[Step]:
        """Small kernels that pass statistics on, and then those that share the most with the group."""
        arrays = dict.fromkeys(array for member in members for array in (*member.reads, *member.writes))

        def is_large(array: Array) -> bool:
            return array.type.size >= frame.rows * max(2, frame.width / 8)

        shared: dict[Step, int] = {}
        for array in arrays:
            readers = array.readers if is_large(array) or array.writer in members else []
            for step in [array.writer, *readers]:
                if step and step not in members and self.is_open(step, frame.is_for_matmuls):
                    shared[step] = shared.get(step, 0) + (array.type.nbytes if is_large(array) else 0)
        yield from (step for step in shared if not any(map(is_large, step.reads + step.writes)))
        yield from sorted(filter(shared.get, shared), key=lambda step: -shared[step])
        if frame.is_for_matmuls:  # With channels first, XLA takes each of a norm's sums from an array of its own.
            yield from (step for step in shared if not shared[step] and step in self.seeds)

    def saves_a_pass(self, step: Step, members: Sequence[Step], frame: Frame) -> bool:
        """Whether it feeds the group, is fed by it, or reads the same activations."""
        beside = [*(array.writer for array in step.reads), *(each for array in step.writes for each in array.readers)]
        own, others = self.legality.alone(step, frame), (self.legality.alone(member, frame) for member in members)
        return any(each in members for each in beside) or any(_overlap(own, other) for other in others)

    def grown(self, seed: Step, frame: Frame, most: int) -> Attempt:
        attempt = Attempt([seed])
        while len(attempt.members) < most:
            for step in self.neighbours(attempt.members, frame):
                if refusal := self.legality.refusal_to_join(step, attempt.members, frame):
                    attempt.refused[step] = refusal
                elif self.saves_a_pass(step, attempt.members, frame):
                    attempt.refused.pop(step, None)
                    attempt.members.append(step)
                    break
            else:
                break
        return attempt

    def _may_stand_alone(self, seed: Step, frame: Frame) -> bool:
        """Whether a kernel of ours is wanted for the seed by itself, or may gain even so, by smaller partial sums."""
        written = self.legality.alone(seed, frame).outputs.values()
        is_wanted = (kinds.is_forced(seed) and not kinds.own_launch(seed)) or kinds.lacks_range(seed)
        return is_wanted or any(result.finish and result.finish.step is not seed for result in written)

    def _frames(self, seed: Step) -> list[Frame]:
        found, steps = kinds.frames(seed), self.legality.steps
        with contextlib.suppress(DeclinedError):
            found += [frame for array in seed.writes for frame in results.frame_of_both_stages(steps, array)]
        return list(dict.fromkeys(found))

    def proposal(self, seed: Step, frame: Frame, most: int = MOST_MEMBERS) -> Proposal | None:
        """The whole group if its kernel is a good one, and else the best that it was as it grew."""
        try:
            fewest = 1 if self._may_stand_alone(seed, frame) else 2
        except DeclinedError as error:
            self.attempts.setdefault(seed, Attempt(refusal=error.refusal))
            return None
        best, attempt = None, self.grown(seed, frame, most)
        for member in attempt.members:
            if len(self.attempts.setdefault(member, attempt).members) < len(attempt.members):
                self.attempts[member] = attempt
        for count in reversed(range(fewest, len(attempt.members) + 1)):
            members = sorted(attempt.members[:count], key=self.order.position.__getitem__)
            try:
                merged = self.merged(members, frame)
            except DeclinedError as error:
                attempt.refusal = attempt.refusal or error.refusal
                continue
            if frame.inner and not _uses_its_sums(merged):
                continue
            before, after = sum(self.cost(member, frame) for member in members), gains.cost(merged, self.verdicts)
            if before - after > (best.gain if best else gains.least_gain(merged, before)):
                best = Proposal(seed, members, merged, before - after)
            if after > merged.bytes:
                if before - merged.bytes > gains.least_gain(merged, before):
                    attempt.refusal = attempt.refusal or Refusal(Reason.ARITHMETIC)
            elif merged.holds_its_rows:
                break
        return best

    def take(self, replaced: Sequence[tuple[Collection[Step], Step | None]], steps: list[Step]) -> bool:
        """Takes that order, in which each new step stands for some old ones, unless it costs memory or an overlap."""
        if not self._overlaps.are_kept_by(steps):
            return False
        new = [merged for _, step in replaced if step and (merged := merged_of(step))]
        if not self._budget.admits(steps, [merged.build for merged in new]):
            return False
        self.order.replace(replaced, steps)
        self._finishing.update(r.finish.step for merged in new for r in merged.translation.outputs.values() if r.finish)
        return True

    def swap(self, old: Step, merged: Merged) -> bool:
        """Puts that kernel where the step is, if it can `take` that."""
        new = merged.as_step()
        return self.take([([old], new)], [new if step is old else step for step in self.order.steps])

    def _is_still_good(self, proposal: Proposal) -> bool:
        translation = proposal.merged.translation
        finishing = [result.finish.step for result in translation.outputs.values() if result.finish]
        is_stored = all(array.writer or not array.origin for array in translation.inputs.values())
        return is_stored and all(map(self.is_open, proposal.members)) and self.order.position.keys() >= set(finishing)

    def merge(self) -> None:
        proposals, covered = [], set[tuple[Step, Frame]]()
        for seed in (seed for seed in self.seeds if seed in self.order.position and not self.legality.obstacle(seed)):
            for frame in self._frames(seed):
                if (seed, frame) not in covered and (proposal := self.proposal(seed, frame)):
                    proposals.append(proposal)
                    covered.update((member, frame) for member in proposal.members)
        proposals.sort(key=lambda each: -each.gain)
        for planned in proposals:
            seeds = (step for step in planned.members if step in self.seeds and self.is_open(step))
            again = (self.proposal(seed, planned.merged.frame) for seed in seeds)
            is_good = self._is_still_good(planned) and self.order.places(planned.members)
            if found := planned if is_good else next(filter(None, again), None):
                self._take_what_fits(found)

    def _orders(self, proposal: Proposal, step: Step) -> Iterator[list[Step]]:
        return map(self._overlaps.filled, self.order.orders(proposal.members, step))

    def is_taken(self, proposal: Proposal) -> bool:
        step = proposal.merged.as_step()
        return any(self.take([(proposal.members, step)], each) for each in self._orders(proposal, step))

    def _take_what_fits(self, whole: Proposal) -> None:
        """A group holds all of its results at once and runs in one place, so a smaller one may do instead."""
        if self.is_taken(whole):
            return
        keeps_overlaps = any(map(self._overlaps.are_kept_by, self._orders(whole, whole.merged.as_step())))
        count = len(whole.members)
        while count > 1 and (found := self.proposal(whole.seed, whole.merged.frame, count - 1)):
            if self.is_taken(found):
                break
            count = len(found.members)
        refusal = Refusal(Reason.MEMORY if keeps_overlaps else Reason.OVERLAP)
        self.attempts |= dict.fromkeys(whole.members, Attempt(whole.members, refusal))


def _uses_its_sums(merged: Merged) -> bool:
    """False if its sums are only slabs of a sum over rows, which a kernel does better along the rows in memory."""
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
