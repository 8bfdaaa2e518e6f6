"""`decide`: chooses which of XLA's kernels ours replace, and says why the others stay. It edits nothing.

`searching.py` grows the groups. It asks `legality.py` what is right, `gains.py` what pays, and `memory.py` what fits.
"""

import contextlib
import itertools
from collections.abc import Callable

from fusednorm.kernels.backends.planning import tuning
from fusednorm.kernels.fuse import compiling
from fusednorm.kernels.fuse.deciding import (
    explaining,
    gains,
    matmuls,
    memory,
    overlapping,
    recomputing,
    reusing,
    scheduling,
)
from fusednorm.kernels.fuse.deciding.legality import Legality, check_launches
from fusednorm.kernels.fuse.deciding.merged import merged_of
from fusednorm.kernels.fuse.deciding.searching import Search
from fusednorm.kernels.fuse.decisions import Build, Decisions, Target, Verdict
from fusednorm.kernels.fuse.formulas import kinds, strangers
from fusednorm.kernels.fuse.reasons import DeclinedError, Reason, Refusal
from fusednorm.kernels.hlo import joins
from fusednorm.kernels.hlo.liveness import Lives
from fusednorm.kernels.hlo.program import Computation, Node, Program
from fusednorm.kernels.hlo.steps import Steps

Judge = Callable[[Build], Verdict]


class _Decider:
    def __init__(self, program: Program, target: Target, judge: Judge) -> None:
        self._target, self._judge, self._verdicts = target, judge, dict[Build, Verdict]()
        self.spare_bytes = target.memory_bytes - memory.needed_bytes(program)
        self._left_twins = strangers.twins_across_borders(program)

    def new_search(self, computation: Computation, caller: Node | None, most_temporary: float | None = None) -> Search:
        legality = Legality(Steps(computation, caller), self._target, self._left_twins)
        return Search(legality, memory.Budget(legality.order.steps, self.spare_bytes, most_temporary), self._verdicts)

    def _searched(self, computation: Computation, caller: Node | None, most_temporary: float | None = None) -> Search:
        """Hopes that each kernel is a good one, judges only those that it chose, and searches again if one is not."""
        while True:
            search = self.new_search(computation, caller, most_temporary)
            matmuls.merge(search)
            search.merge()
            reusing.reuse(search)
            recomputing.recompute(search)
            if search.chosen and (left := search.legality.left_twins()):
                self._left_twins |= left
                continue
            builds = dict.fromkeys(merged.build for merged in search.chosen)
            new = {build: self._verdict(build) for build in builds if build not in self._verdicts}
            if all(map(gains.is_as_hoped, new, new.values())):
                self._make_room_for_collectives(search)
                return search

    def _verdict(self, build: Build) -> Verdict:
        if build not in self._verdicts:
            self._verdicts[build] = self._judge(build)
        return self._verdicts[build]

    def _make_room_for_collectives(self, search: Search) -> None:
        """Plans each persistent kernel that runs beside a collective for fewer SMs. A layer's is read anew for that."""
        margin = max(overlapping.margin(self._target.gpu.sm_count), self._target.spec.sm_margin)
        for step in dict.fromkeys(itertools.chain(*overlapping.beside_collectives(search.order.steps).values())):
            with contextlib.suppress(DeclinedError):
                if (old := merged_of(step)) is None and search.is_open(step) and kinds.own_launch(step):
                    old = search.merged([step], kinds.frames(step)[0])
                if old and (new := old.with_margin(margin)).programs < old.programs:
                    check_launches(new)
                    if gains.is_usable(new.build, self._verdict(new.build)):
                        search.swap(step, new)

    def planned(self, computation: Computation, caller: Node | None) -> tuple[Search, Lives]:
        """Foreseeing the temporary memory after each merge is slow, so that is done only if all take too much."""
        search = self._searched(computation, caller)
        if caller or not search.chosen or any(merged.build.is_forced for merged in search.chosen):
            return search, Lives(search.order.steps)
        most = memory.most_temporary_bytes(computation)
        if (lives := memory.in_place_within(search.order.steps, most)) is None:
            search = self._searched(computation, caller, most)
            lives = memory.in_place_within(search.order.steps, most)
        assert lives is not None
        return search, lives


def decide(program: Program, target: Target, judge: Judge = compiling.verdict) -> Decisions:
    """`judge` says how good a chosen kernel is. By default it compiles the kernel, which takes a second or two."""
    decider, records, schedules, in_the_way = _Decider(program, target, judge), [], [], []
    launching = [each for each in program.launching().items() if each[0].with_opcode("fusion", "custom-call")]
    with tuning.in_force(target.trials):
        for computation, caller in launching:
            if decider.spare_bytes < 0:  # XLA may have to rematerialize, and can't do that to our kernels.
                sizes = (target.memory_bytes - decider.spare_bytes) / 2**30, target.memory_bytes / 2**30
                refusal = Refusal(Reason.FULL_GPU, "{:.1f} of {:.0f} GiB".format(*sizes))
                records += explaining.records(decider.new_search(computation, caller), refusal)
                continue
            search, lives = decider.planned(computation, caller)
            records += explaining.records(search)
            in_the_way += search.joins
            if search.chosen:
                schedules.append(scheduling.schedule(search, lives, caller))
    return Decisions(target, tuple(records), tuple(schedules), tuple(in_the_way))


def decide_with_joins(program: Program, target: Target, judge: Judge = compiling.verdict) -> tuple[Program, Decisions]:
    """The program and its decisions. It is one with the `joins` split, if that lets merges save more bytes."""
    decisions = decide(program, target, judge)
    if decisions.joins:
        in_parts = joins.split(program, decisions.joins)
        with_parts = decide(in_parts, target, judge)
        if gains.pays_to_split((program, decisions), (in_parts, with_parts)):
            return in_parts, with_parts
    return program, decisions
