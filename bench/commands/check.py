"""`check`: holds each back end to the accuracy bounds, forward and backward."""

import collections
import itertools
import math
import os
import random
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import NamedTuple

import jax

from fusednorm.bench import accuracy
from fusednorm.bench.accuracy import Case, Error, paths, periodic
from fusednorm.bench.commands import check_fuse
from fusednorm.bench.commands.check_fuse import Started
from fusednorm.bench.output import results, tables
from fusednorm.bench.output.report import Report
from fusednorm.bench.output.results import OURS, Row
from fusednorm.bench.timing import measure
from fusednorm.bench.timing.budget import OUT_OF_TIME, Budget
from fusednorm.bench.timing.machine import Machine
from fusednorm.bench.workloads import cases, selection, shapes, sites
from fusednorm.bench.workloads.block_models import BlockConfig
from fusednorm.bench.workloads.selection import Selection
from fusednorm.bench.workloads.sites import Site
from fusednorm.kernels import backends
from fusednorm.kernels.ir import device

PAST_INT32 = (
    Case((524289, 4096), "bfloat16"),
    Case((2**23 + 16, 256), "bfloat16", center=False),
    Case((128, 2**24 + 2**18), "bfloat16", axes=(0,)),
)
_LARGEST_ON_HOST = 2**20  # Elements. Past it the oracle sees only a few rows, which the device repeats.
_KERNEL_WEIGHT = 4  # A kernel back end's share of the time, against the reference's.


class Job(NamedTuple):
    label: str
    case: Case | Site | BlockConfig
    urgent: bool = False  # Runs whatever the budget.

    def __str__(self) -> str:
        return self.label


def _varied_first(jobs: list[Job]) -> list[Job]:
    """One of each kind before a second of any, so that a short budget still covers the most ground."""
    kinds = collections.defaultdict(list)
    for job in random.Random(0).sample(jobs, len(jobs)):
        kinds[job.label.split(":")[0]].append(job)
    return [job for turn in itertools.zip_longest(*kinds.values()) for job in turn if job]


def _jobs(chosen: Selection, with_huge: bool, with_long_loops: bool = False) -> list[Job]:
    if chosen.shapes:
        shaped = [
            case for workload in chosen.workloads() for case in chosen.in_modes(workload.case, selection.ALL_MODES)
        ]
        return [Job(f"given shape: {case}", case) for case in shaped]
    huge = [Job(f"past 2^31 elements: {case}", case, urgent=True) for case in PAST_INT32 if with_huge]
    long = [Job(f"long loop: {case}", case, urgent=True) for case in cases.LONG_LOOPS if with_long_loops]
    jobs = _varied_first([Job(*pair) for pair in cases.all_cases().items()])
    jobs[0] = jobs[0]._replace(urgent=True)  # No back end goes wholly unchecked.
    return [job for job in jobs + long + huge if isinstance(job.case, Case) and chosen.admits(job.case)]


def _fuse_jobs(chosen: Selection, machine: Machine) -> list[Job]:
    found = check_fuse.cases(chosen, machine).items()
    return [Job(label, case, urgent=index == 0) for index, (label, case) in enumerate(found)]


def _is_periodic(case: Case) -> bool:
    return math.prod(case.shape) > _LARGEST_ON_HOST and selection.rows(case) > periodic.PERIOD


def _start(job: Job, name: str, machine: Machine, pool: Executor) -> Started:
    case = job.case
    if not isinstance(case, Case):
        return check_fuse.start(case, name, machine, pool)
    held_at_once = shapes.least_bytes(case)["training"]
    obstacle = selection.obstacle(name, case, machine.gpu or device.INTERPRETED)
    if reason := obstacle or machine.too_large(held_at_once):
        return results.skipped(reason), None
    step = accuracy.step(case, **selection.backend_options(name, machine.interpret))
    with jax.enable_x64(case.uses_f64), paths.recorded() as taken:
        compiled = measure.compile_later(pool, step, shapes.structs(case), for_timing=False)
    return {"path": paths.summary(taken)}, lambda: _errors(case, compiled.result())


def _errors(case: Case, step: jax.stages.Compiled) -> dict[str, Error]:
    if _is_periodic(case):
        inputs = periodic.Inputs(case)
        return inputs.errors(step(inputs.on_device()))
    values = accuracy.inputs(case)
    return accuracy.errors(case, jax.device_get(step(values)), values)


def _finish(job: Job, row: Row, find_errors: Callable[[], dict[str, Error]]) -> Row:
    with jax.enable_x64(job.case.uses_f64):
        errors = find_errors()
    # Skipped only now, so that a compiler's error shows.
    if not isinstance(job.case, Case) and not paths.has_kernel(row["path"]):
        return results.skipped(check_fuse.UNFUSED)
    return accuracy.verdict(errors) | {"errors": {name: error._asdict() for name, error in errors.items()}}


def _rows(name: str, jobs: Sequence[Job], machine: Machine, report: Report, budget: Budget) -> Iterator[Row]:
    """A row for each job. XLA compiles a few ahead on spare cores, except beside the interpreter."""
    ahead = 0 if machine.interpret else min((os.cpu_count() or 1) // 2, 8)
    started: collections.deque[tuple[Job, Row, Callable[[], dict[str, Error]] | None]] = collections.deque()

    def finish_oldest() -> Row:
        job, row, find_errors = started.popleft()
        try:
            row |= _finish(job, row, find_errors) if find_errors else {}
        except Exception as error:
            row |= results.failed(error)
        kind = "check" if isinstance(job.case, Case) else "fuse_check"
        return {"kind": kind, "implementation": name, "case": job.label, **row}

    with ThreadPoolExecutor(ahead + 1) as pool:
        for job in report.track(f"check {name}:", jobs):
            if budget.spent and not job.urgent:
                started.append((job, results.skipped(OUT_OF_TIME), None))
            else:
                started.append((job, *_start(job, name, machine, pool)))
            if len(started) > ahead:
                yield finish_oldest()
        while started:
            yield finish_oldest()


class Section(NamedTuple):
    title: str
    implementation: str
    jobs: list[Job]


def _sections(chosen: Selection, machine: Machine) -> list[Section]:
    sections = []
    if chosen.workloads():
        for name in chosen.implementations or [name for name in OURS if machine.gpu or name != "xla"]:
            kernels_on_gpu = machine.gpu is not None and name in backends.BACKENDS
            jobs = _jobs(chosen, with_huge=kernels_on_gpu, with_long_loops=kernels_on_gpu and not machine.interpret)
            if not jobs:
                raise results.UsageError(
                    "no built-in case has that operation, dtype and mode. Add --shape to make one."
                )
            sections.append(Section(name, name, jobs))
    if jobs := _fuse_jobs(chosen, machine):
        names = list(chosen.implementations) or (["triton"] if machine.interpret else ["default", "triton"])
        able = [name for name in names if name in sites.IMPLEMENTATIONS]
        sections += [Section(f"fuse on {name}", name, jobs) for name in able or names]
    return sections


def run(chosen: Selection, machine: Machine, report: Report, budget: Budget) -> None:
    sections = _sections(chosen, machine)
    weights = [_KERNEL_WEIGHT if section.implementation in backends.BACKENDS else 1 for section in sections]
    for index, (title, name, jobs) in enumerate(sections):
        rows = []
        try:
            for row in _rows(name, jobs, machine, report, budget.share(weights[index] / sum(weights[index:]))):
                rows.append(row)
                report.results.add([row])
                if row["status"] == "failed":
                    machine.raise_if_lost(f"{name} on {row['case']}")
        finally:
            report.show(*tables.checks(title, rows))


def passed(rows: Sequence[Row], chosen: Selection) -> bool:
    """Whether nothing failed, and each back end that was asked for by name ran something."""
    ran = {row["implementation"] for row in rows if row["status"] == "ok"}
    return bool(ran) and ran >= set(chosen.implementations) and all(row["status"] != "failed" for row in rows)
