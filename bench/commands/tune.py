"""`tune`: times each back end's candidate plans, and saves those that are right and beat the built-in ones."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax

from fusednorm.bench import accuracy
from fusednorm.bench.accuracy import Case, periodic
from fusednorm.bench.output import results, tables
from fusednorm.bench.output.report import Report
from fusednorm.bench.output.results import Row, UsageError
from fusednorm.bench.timing import measure
from fusednorm.bench.timing.budget import OUT_OF_TIME, Budget
from fusednorm.bench.timing.machine import DeviceLostError, Machine
from fusednorm.bench.workloads import contestants, selection, shapes
from fusednorm.bench.workloads.selection import Selection, Workload
from fusednorm.kernels.ops.device import Gpu
from fusednorm.kernels.ops.spec import Call
from fusednorm.kernels.planning import tuning
from fusednorm.kernels.rules import backends

_WORTHWHILE = 0.98  # A smaller gain may be noise, and the built-in plans are the better tested.
_ENTERING_SHARE = 0.5  # Of a search's time. The rest is for XLA's compiler, checking and timing.
_RAGGED_ROWS = 4 * 67


class Search(NamedTuple):
    workload: Workload
    call: Call

    def __str__(self) -> str:
        return f"{self.call.kind} of {self.workload}"


class Candidate(NamedTuple):
    backend: str
    rank: int  # 0 for the built-in plan.
    fields: tuple[tuple[str, int], ...]

    @property
    def plan(self) -> dict[str, int]:
        return dict(self.fields)


def _searches(chosen: Selection, gpu: Gpu) -> list[Search]:
    """One for each key of the tuning file, on the most rows."""
    found: dict[str, Search] = {}
    for name, plain in sorted(chosen.workloads(), key=lambda workload: -math.prod(workload.case.shape)):
        for case in chosen.in_modes(plain):
            for call in selection.backend_calls(case, gpu).values():
                found.setdefault(tuning.key(call), Search(Workload(name, case), call))
    return list(found.values())


def _candidates(names: list[str], call: Call) -> list[Candidate]:
    """The back ends take turns, since time may run out."""
    lists = [
        [Candidate(name, rank, tuple(plan.items())) for rank, plan in enumerate(backends.candidate_plans(name, call))]
        for name in names
    ]
    return [candidate for turn in itertools.zip_longest(*lists) for candidate in turn if candidate]


def _race(search: Search, candidates: list[Candidate], machine: Machine, share: Budget) -> dict[Candidate, Row]:
    case, call = search.workload.case, search.call
    racing_seconds = min(share.left / 8, 2)
    inputs = periodic.Inputs(case)
    sets = inputs.for_timing(measure.copies(call.tensors["x"].nbytes, machine))
    outcomes = dict.fromkeys(candidates, results.skipped(OUT_OF_TIME))
    prepared = {}
    runners: dict[Candidate, measure.Runner] = {}
    entering = share.share(_ENTERING_SHARE)
    with ThreadPoolExecutor() as pool:
        for candidate in candidates:
            if candidate.rank == 0 or not entering.spent:
                forward = accuracy.forward(case, **selection.backend_options(candidate.backend, machine.interpret))
                with tuning.trying(call, candidate.backend, candidate.plan):
                    prepared[candidate] = contestants.prepare(call.kind, forward, sets, pool)
    for candidate, make_runner in prepared.items():
        try:
            runner = make_runner()
            outcomes[candidate] = accuracy.verdict(inputs.errors(runner.outputs()))
            runners |= {candidate: runner} if outcomes[candidate]["status"] == "ok" else {}
        except Exception as error:
            outcomes[candidate] = results.failed(error)
            machine.raise_if_lost(f"{candidate.backend} with {candidate.plan} on {search}")
    return outcomes | measure.race(runners, shapes.least_bytes(case)[call.kind], machine, racing_seconds)


def _hard_case(search: Search) -> Case:
    """Ragged rows that are far from zero, with the search's key. Under any other, the built-in plan would run."""
    case, call, rows = search.workload.case, search.call, selection.rows(search.workload.case)
    # Over an axis that is not the last, the key holds the row count's size and alignment.
    as_aligned = (2**power + math.gcd(rows, 8) for power in range(rows.bit_length()))
    for count in (min(_RAGGED_ROWS, rows + 4), *as_aligned, rows):
        ragged = selection.case_of(selection.operation(case), count, case.width)
        hard = dataclasses.replace(case, shape=ragged.shape, param_shape=ragged.param_shape, x=lambda x: 10 + x)
        if tuning.key(selection.backend_calls(hard, call.gpu)[call.kind]) == tuning.key(call):
            return hard
    raise AssertionError(f"no hard input has the key {tuning.key(call)!r}")


def _on_hard_input(search: Search, candidate: Candidate, machine: Machine) -> Row:
    """A plan serves every row count and all data, so a winner must pass more than the input that it was timed on."""
    hard = _hard_case(search)
    try:
        with jax.enable_x64(hard.uses_f64), tuning.trying(search.call, candidate.backend, candidate.plan):
            inputs = periodic.Inputs(hard)
            step = accuracy.step(hard, **selection.backend_options(candidate.backend, machine.interpret))
            return accuracy.verdict(inputs.errors(jax.jit(step)(inputs.on_device())))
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


def _rows(search: Search, names: list[str], machine: Machine, share: Budget) -> Iterator[Row]:
    case, call = search.workload.case, search.call
    key = tuning.key(call)
    common = {"kind": "tune", **search.workload.fields(), "mode": selection.mode(case), "phase": call.kind, "key": key}
    general = OUT_OF_TIME if share.spent else machine.too_large(3 * shapes.least_bytes(case)["training"])
    reasons = {name: general or selection.obstacle(name, case, call.gpu) for name in names}
    yield from (
        common | {"implementation": name} | results.skipped(reason) for name, reason in reasons.items() if reason
    )
    if not (searched := [name for name in names if not reasons[name]]):
        return
    try:
        with jax.enable_x64(case.uses_f64):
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
    try:
        for index, search in enumerate(report.track("tune", searches)):
            report.results.add(list(_rows(search, names, machine, budget.share(1 / (len(searches) - index)))))
    finally:
        report.show(*tables.tuned(report.results.of_kind("tune")), f"The plans are in {tuning.path(machine.gpu)}")
