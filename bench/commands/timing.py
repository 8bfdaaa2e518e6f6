"""`time`: shares the budget among the workloads and the models."""

from fusednorm.bench.commands import time_block, time_norms
from fusednorm.bench.commands.time_block import Job
from fusednorm.bench.output import tables
from fusednorm.bench.output.report import Report
from fusednorm.bench.output.results import OURS, Row
from fusednorm.bench.timing.budget import Budget
from fusednorm.bench.timing.machine import Machine
from fusednorm.bench.workloads import models
from fusednorm.bench.workloads.selection import Selection, Subject
from fusednorm.bench.workloads.sites import Site
from fusednorm.kernels.tuner import timers

IMPLEMENTATIONS = (*OURS, "flax", *time_norms.PEERS)
_MODEL_WEIGHT = 2  # Against a norm alone. XLA autotunes its matmuls.
_SITE_WEIGHT = 0.5  # A neighbourhood has no peers and no modes.


def _model_jobs(chosen: Selection, machine: Machine) -> list[Job]:
    """The models to time. Those by the wall clock come last, since CUPTI is detached for them."""
    blocks = chosen.configs("block", models.TYPICAL_SHAPE if machine.gpu else time_block.CPU_SHAPE)
    steps = chosen.configs("decode", models.DECODE_SHAPE if machine.gpu else time_block.CPU_DECODE_SHAPE)
    return [
        *(Job("block", config, wall_clock=False) for config in blocks),
        *(Job("block", config, wall_clock=False) for config in chosen.blocks(small=not machine.gpu)),
        *(Job("decode", config, wall_clock=True) for config in steps),
        *(Job("block", config, wall_clock=True) for config in blocks if machine.gpu),
    ]


def run(chosen: Selection, machine: Machine, report: Report, budget: Budget, short: bool = False) -> list[Row]:
    jobs: list[Subject | Job] = [*time_norms.workloads(chosen, machine, short)]
    if chosen.operations or not short:
        jobs += [*chosen.sites(small=not machine.gpu), *_model_jobs(chosen, machine)]
    weights = [_MODEL_WEIGHT if isinstance(job, Job) else _SITE_WEIGHT if isinstance(job, Site) else 1 for job in jobs]
    first, attached = len(report.results.rows), machine.timer is timers.device_time
    for index, job in enumerate(report.track("time", jobs)):
        share = budget.share(weights[index] / sum(weights[index:]))
        before = len(report.results.rows)
        wall_clock = isinstance(job, Job) and job.wall_clock
        if wall_clock and attached:
            timers.detach_cupti()
            attached = False
        try:
            if isinstance(job, Job):
                phases = time_block.rows(job, chosen, machine, share)
            else:
                phases = time_norms.rows(job, chosen, machine, share)
            for rows in phases:
                report.results.add(rows)
                if any(row["status"] == "failed" for row in rows):
                    machine.raise_if_lost(str(job))
        finally:
            table = tables.block_times if isinstance(job, Job) else tables.times
            clock = "wall clock time with XLA's defaults" if wall_clock else f"{machine.timer_name} time"
            report.show(*table(f"{job}: {clock}", report.results.rows[before:]))
    timed = report.results.of_kind("time")
    report.show(tables.time_summary(machine.name, timed + report.results.of_kind("fuse_time")), tables.growth(timed))
    return report.results.rows[first:]
