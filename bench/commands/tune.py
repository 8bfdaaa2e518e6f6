"""`tune`: times each back end's candidate plans, and saves those that are right and beat the built-in ones."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from fusednorm.bench import accuracy
from fusednorm.bench.output import results, tables
from fusednorm.bench.output.report import Report
from fusednorm.bench.output.results import Row, UsageError
from fusednorm.bench.timing import measure
from fusednorm.bench.timing.budget import OUT_OF_TIME, Budget
from fusednorm.bench.timing.machine import DeviceLostError, Machine
from fusednorm.bench.workloads import contestants, selection, shapes
from fusednorm.bench.workloads.selection import Selection, Subject, Workload
from fusednorm.bench.workloads.sites import NO_KERNEL, Site
from fusednorm.kernels import backends
from fusednorm.kernels.backends.planning import tuning
from fusednorm.kernels.ir import device
from fusednorm.kernels.ir.device import Gpu
from fusednorm.kernels.ir.spec import Call

_WORTHWHILE = 0.98  # A smaller gain may be noise, and the built-in plans are the better tested.
_ENTERING_SHARE = 0.5  # Of a search's time. The rest is for XLA's compiler, checking and timing.


class Search(NamedTuple):
    subject: Subject
    phase: str  # What is timed. It may make other calls too.
    call: Call

    def __str__(self) -> str:
        return f"{self.call.kind} of {self.subject}"


class Candidate(NamedTuple):
    backend: str
    rank: int  # 0 for the built-in plan.
    fields: tuple[tuple[str, int], ...]

    @property
    def plan(self) -> dict[str, int]:
        return dict(self.fields)


def _sites(chosen: Selection, gpu: Gpu) -> list[Site]:
    """The sites, with the kernels of a plain `fuse` unless Triton was named."""
    is_forced = "triton" in chosen.implementations or gpu == device.INTERPRETED
    return [dataclasses.replace(site, is_forced=is_forced) for site in chosen.sites()]


def _options(search: Search, candidate: Candidate, machine: Machine) -> dict[str, Any]:
    is_default = search.call.region.is_merged and not search.call.spec.needs_kernel
    return selection.backend_options("default" if is_default else candidate.backend, machine.interpret)


def _searches(chosen: Selection, gpu: Gpu) -> list[Search]:
    """One for each key of the tuning file, on the most rows."""
    found: dict[str, Search] = {}
    plain = sorted(chosen.workloads(), key=lambda workload: -math.prod(workload.case.shape))
    subjects: list[Subject] = [Workload(own.name, case) for own in plain for case in chosen.in_modes(own.case)]
    subjects += sorted(
        (site for site in _sites(chosen, gpu) if not site.misfit), key=lambda site: -math.prod(site.shape)
    )
    for subject in subjects:
        for phase, call in subject.calls(gpu):
            found.setdefault(tuning.key(call), Search(subject, phase, call))
    return list(found.values())


def _candidates(names: list[str], call: Call) -> list[Candidate]:
    """The back ends take turns, since time may run out."""
    lists = [
        [Candidate(name, rank, tuple(plan.items())) for rank, plan in enumerate(backends.candidate_plans(name, call))]
        for name in names
    ]
    return [candidate for turn in itertools.zip_longest(*lists) for candidate in turn if candidate]


def _race(search: Search, candidates: list[Candidate], machine: Machine, share: Budget) -> dict[Candidate, Row]:
    subject, phase, call = search
    racing_seconds = min(share.left / 8, 2)
    inputs = subject.inputs()
    sets = inputs.for_timing(contestants.rotation(subject.structs(), machine))
    outcomes = dict.fromkeys(candidates, results.skipped(OUT_OF_TIME))
    prepared = {}
    runners: dict[Candidate, measure.Runner] = {}
    entering = share.share(_ENTERING_SHARE)
    with ThreadPoolExecutor() as pool:
        for candidate in candidates:
            if candidate.rank == 0 or not entering.spent:
                forward = subject.forward(**_options(search, candidate, machine))
                with tuning.trying(call, candidate.backend, candidate.plan):
                    prepared[candidate] = contestants.prepare(phase, forward, sets, pool)
    for candidate, make_runner in prepared.items():
        try:
            runner = make_runner()
            outcomes[candidate] = accuracy.verdict(inputs.errors(runner.outputs()))
            runners |= {candidate: runner} if outcomes[candidate]["status"] == "ok" else {}
        except Exception as error:
            outcomes[candidate] = results.failed(error)
            machine.raise_if_lost(f"{candidate.backend} with {candidate.plan} on {search}")
    return outcomes | measure.race(runners, subject.least_bytes()[phase], machine, racing_seconds)


def _hard_case(search: Search) -> Subject:
    """One with the search's key. Under any other, the built-in plan would run."""
    key = tuning.key(search.call)
    for hard in search.subject.hard_cases():
        if any(tuning.key(call) == key for _, call in hard.calls(search.call.gpu)):
            return hard
    raise AssertionError(f"no hard input has the key {key!r}")


def _on_hard_input(search: Search, candidate: Candidate, machine: Machine) -> Row:
    """A plan serves every row count and all data, so a winner must pass more than the input that it was timed on."""
    hard, backend = _hard_case(search), _options(search, candidate, machine)
    try:
        with jax.enable_x64(hard.uses_f64), tuning.trying(search.call, candidate.backend, candidate.plan):
            inputs = hard.inputs()
            values = inputs.on_device()
            if search.phase == "forward" and isinstance(hard, Site):  # Training may make other calls.
                return accuracy.verdict(inputs.errors(jax.jit(hard.forward(**backend))(shapes.operands(values))))
            # Another gradient among the results could change XLA's kernels, and with them the pass's.
            step = (
                shapes.training_step(hard.forward(**backend)) if search.call.region.is_merged else hard.step(**backend)
            )
            return accuracy.verdict(inputs.errors(jax.jit(step)(values)))
    except Exception as error:
        return results.failed(error)


def _best(search: Search, backend: str, outcomes: dict[Candidate, Row], machine: Machine) -> Candidate | None:
    """Marks in `outcomes` the fast plans that turn out wrong."""
    timed = [c for c, outcome in outcomes.items() if c.backend == backend and outcome["status"] == "ok"]
    for candidate in sorted(timed, key=lambda c: outcomes[c]["microseconds"] * (1 if c.rank else _WORTHWHILE)):
        if candidate.rank == 0 or (verdict := _on_hard_input(search, candidate, machine))["status"] == "ok":
            return candidate
        outcomes[candidate] = verdict
    return None


def _choose(
    best: list[Candidate], outcomes: dict[Candidate, Row], searched: list[str], old: tuning.Choice
) -> tuning.Choice:
    """`best` is in the default order. What this run did not compare stays as it was."""
    plans = {name: plan for name, plan in old.plans.items() if name not in searched}
    plans |= {candidate.backend: candidate.plan for candidate in best if candidate.rank}
    if len(searched) < 2 or not best:
        return tuning.Choice(old.backend, plans)
    fastest = min(best, key=lambda c: outcomes[c]["microseconds"] * (_WORTHWHILE if c == best[0] else 1))
    return tuning.Choice(None if fastest.backend == searched[0] else fastest.backend, plans)


def _about(subject: Subject) -> Row:
    return {"kind": f"{subject.kind_prefix}tune", **subject.fields(), "mode": subject.mode}


def _rows(search: Search, names: list[str], machine: Machine, share: Budget) -> Iterator[Row]:
    subject, phase, call = search
    key = tuning.key(call)
    common = _about(subject) | {"phase": phase, "key": key}
    general = OUT_OF_TIME if share.spent else machine.too_large(subject.timing_bytes())
    reasons = {name: general or subject.obstacle(name, call.gpu) for name in names}
    yield from (
        common | {"implementation": name} | results.skipped(reason) for name, reason in reasons.items() if reason
    )
    if not (searched := [name for name in names if not reasons[name]]):
        return
    try:
        with jax.enable_x64(subject.uses_f64):
            outcomes = _race(search, _candidates(searched, call), machine, share)
    except DeviceLostError:
        raise
    except Exception as error:
        yield from (common | {"implementation": name} | results.failed(error) for name in searched)
        return
    best = [candidate for name in searched if (candidate := _best(search, name, outcomes, machine))]
    choice = _choose(best, outcomes, searched, tuning.stored(call.gpu).get(key, tuning.Choice(None, {})))
    _save(call.gpu, {key: choice})
    for candidate, outcome in outcomes.items():
        row = {"implementation": candidate.backend, "plan": candidate.plan, "built_in": candidate.rank == 0}
        yield common | row | outcome | {"best": candidate in best, "preferred": choice.backend == candidate.backend}


def _save(gpu: Gpu, choices: dict[str, tuning.Choice]) -> None:
    try:
        tuning.save(gpu, choices)
    except OSError as error:
        raise UsageError(
            f"can't write {tuning.path(gpu)}: {error.strerror or error}. Set FUSEDNORM_TUNING_DIR to another folder."
        ) from error


def run(chosen: Selection, machine: Machine, report: Report, budget: Budget) -> None:
    if machine.gpu is None:
        raise UsageError(f"tune times kernels on a CUDA GPU, and JAX sees only {machine.name}. `cost` needs no GPU.")
    _save(machine.gpu, {})  # Finds out now, and not after the search, whether it can.
    names = [name for name in backends.BACKENDS if name in (chosen.implementations or backends.BACKENDS)]
    searches = _searches(chosen, machine.gpu)
    for_sites = ["triton"] if "triton" in names else names  # Another gets a row that says why not.
    fields = [for_sites if isinstance(search.subject, Site) else names for search in searches]
    try:
        for site in _sites(chosen, machine.gpu):
            if site.misfit or not site.calls(machine.gpu):
                skipped = results.skipped(site.obstacle("triton", machine.gpu) or NO_KERNEL)
                report.results.add([_about(site) | {"phase": "training", "implementation": "triton"} | skipped])
        for index, search in enumerate(report.track("tune", searches)):
            share = budget.share(len(fields[index]) / sum(map(len, fields[index:])))
            report.results.add(list(_rows(search, fields[index], machine, share)))
    finally:
        report.show(*tables.tuned(report.results.rows), f"The plans are in {tuning.path(machine.gpu)}")
