"""Finds a step's distinct merges, searches the plans of each, and stores what won."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from rich.console import Console
from rich.progress import Progress

from fusednorm.kernels import compat
from fusednorm.kernels.backends import choice
from fusednorm.kernels.backends import triton as triton_backend
from fusednorm.kernels.backends.planning import tuning
from fusednorm.kernels.backends.planning.tuning import Choice
from fusednorm.kernels.backends.triton import support
from fusednorm.kernels.compat import lowering_rules
from fusednorm.kernels.fuse import compiling, hook, naming
from fusednorm.kernels.fuse.deciding import decide_with_joins, gains
from fusednorm.kernels.fuse.decisions import Build, Kernel, Schedule, Target
from fusednorm.kernels.fuse.reasons import Reason
from fusednorm.kernels.fuse.verifying import VerificationError
from fusednorm.kernels.hlo.program import Program
from fusednorm.kernels.ir import device
from fusednorm.kernels.ir.spec import Spec, logger
from fusednorm.kernels.offline import attention
from fusednorm.kernels.report import targets
from fusednorm.kernels.report.text import table_lines
from fusednorm.kernels.report.traced import UsersCall
from fusednorm.kernels.tuner import running, timers
from fusednorm.kernels.tuner.contest import Contest

_NOISE = 1.02  # A time must differ by more, to count as another.
_HEADINGS = ["Merge", "Kernel", "Shape", "XLA, us", "Ours, us", "Plans", "Difference", "Choice"]


class Merge(NamedTuple):
    kernel: Kernel
    schedule: Schedule
    target: Target


def _lowered(call: UsersCall, target: targets.Target, spec: Spec) -> Iterator[jax.stages.Lowered]:
    """The programs that `report` compares. The one without `fuse` has merges too, if it has our layers."""
    with contextlib.nullcontext() if target.can_run else attention.standing_in():
        traced = call.traced()
    shardings, versions = traced.shardings(call.arrays), [traced.marked(spec, is_fused) for is_fused in (False, True)]
    yield from (target.lower(each.jaxpr, shardings, traced.donated) for each in versions)
    if traced.is_step or not traced.can_train:
        return
    try:
        steps = [each.training() for each in versions]
    except (ValueError, TypeError, NotImplementedError) as error:
        logger.info("tune: training is left out, because JAX can't differentiate it: %s", error)
        return
    of_results = [None] * traced.results
    if any(each is not None and each.num_devices > 1 for each in shardings):
        of_results = target.compile(versions[0].jaxpr, shardings, ()).output_shardings
    yield from (target.lower(step, [*shardings, *(of_results[k] for k in traced.cotangents)], ()) for step in steps)


def _in_short(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0][:200]


class _Tuner:
    def __init__(self, local: Any, budget: float) -> None:
        self._local, self._gpu, self._deadline = local, device.Gpu.of(local), time.monotonic() + budget
        self.rows: dict[str, list[str]] = {}  # By `key_of_size`.
        self._planned: set[str] = set()  # By `key`. The largest merge chooses the plan for all that share it.

    def pending(self, programs: list[tuple[Program, Target]]) -> list[Merge]:
        """The merges that are still to be tried, largest first. What lost in an earlier search gets another turn."""
        lost = (key for key, each in tuning.stored(self._gpu).items() if each.backend == "xla" and key not in self.rows)
        trials, found = dict.fromkeys(lost, Choice(None, {})), dict[str, Merge]()
        for program, target in programs:
            for schedule in decide_with_joins(program, target._replace(trials=trials))[1].schedules:
                found |= {tuning.key_of_size(k.build.call): Merge(k, schedule, target) for k in schedule.kernels}
        merges = (merge for key, merge in found.items() if key not in self.rows)
        return sorted(merges, key=lambda merge: -sum(merge.kernel.moved_bytes))

    def _searched(self, merge: Merge, deadline: float) -> tuple[list[str], dict[str, Choice]]:
        """The table's figures, and what to store."""
        contest, (call, plan) = Contest(*merge, self._local), merge.kernel.build
        lost, tried = {tuning.key_of_size(call): Choice("xla", {})}, 1
        try:
            distance = contest.distance(best := contest.ours(plan))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                raise
            return ["-", "-", "1", "-", f"xla: ours failed with {_in_short(error)}"], lost
        if distance > contest.bound:
            return ["-", "-", "1", f"{distance:.1e}", "xla: its values differ"], lost
        others = [] if tuning.key(call) in self._planned else dict.fromkeys(triton_backend.candidates(call))
        for other in (each for each in others if each != merge.kernel.build.plan):
            if time.monotonic() >= deadline:
                break
            if not gains.is_usable(build := Build(call, other), compiling.verdict(build)):
                continue
            with contextlib.suppress(VerificationError):
                rival, tried = contest.ours(other), tried + 1
                if (own := contest.distance(rival)) <= contest.bound:
                    old, new = running.race([best, rival], self._local)
                    plan, best, distance = (other, rival, own) if new * _NOISE < old else (plan, best, distance)
        theirs, ours = running.race([contest.theirs, best], self._local)
        is_slower = ours > theirs * _NOISE
        choices = lost if is_slower else {tuning.key_of_size(call): Choice("triton", {})}
        is_new = plan != merge.kernel.build.plan
        if is_new:
            choices[tuning.key(call)] = Choice("triton", {"triton": dataclasses.asdict(plan)})
        self._planned.add(tuning.key(call))
        verdict = "xla: ours is slower" if is_slower else "ours, with a new plan" if is_new else "ours"
        return [f"{theirs * 1e6:.1f}", f"{ours * 1e6:.1f}", str(tried), f"{distance:.1e}", verdict], choices

    def settle(self, merge: Merge, left: int) -> None:
        """Tries one of so many merges in its share of the time, and stores the outcome at once."""
        call, now = merge.kernel.build.call, time.monotonic()
        try:
            with lowering_rules.apart(call.operands):
                figures, choices = self._searched(merge, now + (self._deadline - now) / left)
        except Exception as error:  # One merge that can't run here, as for lack of memory, need not stop the others.
            logger.info("tune: %s did not run", merge.kernel, exc_info=error)
            figures = ["-"] * 4 + [f"not tried: {_in_short(error)}"]
        else:
            tuning.save(self._gpu, choices)
        about = [naming.place(merge.kernel.subject), repr(merge.kernel).removeprefix("fusednorm_merged_")]
        self.rows[tuning.key_of_size(call)] = [*about, "x".join(map(str, call.shape)), *figures]


def _obstacle(local: Any, spec: Spec) -> str | None:
    if local is None:
        return "it times kernels on a CUDA GPU, and JAX finds none here. `report` gives an estimate without one"
    if not compat.HAS_HOOK:
        return f"{Reason.OLD_JAX.value}, and this is {jax.__version__}"
    if choice.wants_xla(spec):
        return "FUSEDNORM_IMPLEMENTATION=xla turns all merges off"
    if device.has_other_hosts():
        return "this job has several processes. Tune in one, with shapes on a mesh of CPU devices, and share the file"
    return support.fault_on(device.Gpu.of(local))


def tune(function: Callable[..., Any], args: tuple, spec: Spec, budget: float) -> str:
    """Tunes the call's merges, and gives the text that says what came of it."""
    if obstacle := _obstacle(local := targets.local_gpu(), spec):
        return f"tune did nothing, because {obstacle}."
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task, call = progress.add_task("tune: compiling", total=None), UsersCall(function, args)
        lowered = _lowered(call, targets.for_compiling(local, call.arrays), spec)
        programs = [hook.scheduled(each) for each in lowered if lowering_rules.has_note(each.compiler_ir(), hook.STAMP)]
        tuner = _Tuner(local, budget)
        # Where a merge loses, the pass may make a smaller one, which has to be tried too.
        while merges := tuner.pending(programs):
            total = len(tuner.rows) + len(merges)
            for merge in merges:
                progress.update(task, description=f"tune: {merge.kernel}", completed=len(tuner.rows), total=total)
                tuner.settle(merge, total - len(tuner.rows))
    if not tuner.rows:
        return "tune found no merge in this function. `report` says why."
    with contextlib.suppress(Exception):  # If it never started, each row says why.
        timers.detach_cupti()
    gpu = device.Gpu.of(local)
    lines = table_lines([_HEADINGS, *tuner.rows.values()])
    return "\n".join(
        [f"Measured on an {gpu.name}, one merge at a time:", *lines, f"Choices are kept in {tuning.path(gpu)}."]
    )
