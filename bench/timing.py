"""`time`: shares the budget among the workloads and the blocks."""

from collections.abc import Sequence

from fusednorm.bench import models, selection, tables, time_block, time_norms
from fusednorm.bench.budget import Budget
from fusednorm.bench.machine import Machine
from fusednorm.bench.report import Report
from fusednorm.bench.results import Row
from fusednorm.bench.selection import Selection, Workload

IMPLEMENTATIONS = (*selection.OURS, "flax", *time_norms.PEERS)
_BLOCK_WEIGHT = 2  # Against a norm alone. XLA autotunes its matmuls.


def run(chosen: Selection, machine: Machine, report: Report, budget: Budget) -> None:
    blocks = chosen.configs("block", models.TYPICAL_SHAPE if machine.gpu else time_block.CPU_SHAPE)
    jobs: list[Workload | models.Config] = [*time_norms.workloads(chosen, machine), *blocks]
    weights = [1 if isinstance(job, Workload) else _BLOCK_WEIGHT for job in jobs]
    for index, job in enumerate(report.track("time", jobs)):
        share = budget.share(weights[index] / sum(weights[index:]))
        before = len(report.results.rows)
        try:
            if isinstance(job, Workload):
                phases = time_norms.rows(job, chosen, machine, share)
            else:
                phases = time_block.rows(job, chosen, machine, share)
            for rows in phases:
                report.results.add(rows)
                if any(row["status"] == "failed" for row in rows):
                    machine.raise_if_lost(str(job))
        finally:
            table = tables.times if isinstance(job, Workload) else tables.block_times
            report.show(*table(str(job), report.results.rows[before:]))
    timed = report.results.of_kind("time")
    report.show(tables.time_summary(machine.name, timed), tables.growth(timed))


def passed(rows: Sequence[Row]) -> bool:
    """A peer's failure is not ours."""
    return not any(row["status"] == "failed" and row["implementation"] in selection.OURS for row in rows)
