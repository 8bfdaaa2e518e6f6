"""The `fusednorm-bench` command."""

import argparse
import math
import sys
from collections.abc import Sequence

from fusednorm.bench import flags
from fusednorm.bench.commands import check, cost, plot, timing, tune
from fusednorm.bench.output import report
from fusednorm.bench.output.report import Report
from fusednorm.bench.output.results import OURS, Results, Row, UsageError
from fusednorm.bench.timing import machine
from fusednorm.bench.timing.budget import Budget
from fusednorm.bench.timing.machine import DeviceLostError, Machine
from fusednorm.bench.workloads.selection import Selection
from fusednorm.kernels.backends.planning import tuning
from fusednorm.kernels.ir.device import GPUS

_GPU_CHECK_SHARE, _CPU_CHECK_SHARE = 1 / 4, 1 / 2
_FAILED, _BAD_USAGE, _INTERRUPTED = 1, 2, 130


def _introduction(options: argparse.Namespace, here: Machine) -> list[str]:
    lines = [", ".join(f"{name} {version}" for name, version in machine.versions().items())]
    if options.command == "cost":
        lines.append(f"Counted from code compiled for an {GPUS[options.gpu].name}. These are not GPU timings.")
    elif here.gpu:
        plans = len(tuning.stored(here.gpu))
        lines.append(f"{here.name}. Timer: {here.timer_name}. Tuned calls: {plans or 'none'}.")
    else:
        lines.append(
            f"No CUDA GPU, only {here.name}. Kernels are checked in the interpreter; timings are of the fallback."
        )
        if machine.has_nvidia_driver():
            lines.append("An NVIDIA driver is present. To use it, install fusednorm's cuda12 or cuda13 extra.")
    return [*lines, ""]


def _measured_ours(rows: Sequence[Row], chosen: Selection, out: Report) -> bool:
    """Whether ours ran. Where norms were wanted, a model or `fuse` alone does not count: it can run on XLA."""
    only_others = chosen.implementations and set(chosen.implementations).isdisjoint(OURS)
    ours = [row for row in rows if row["implementation"] in (chosen.implementations if only_others else OURS)]
    ran = {row["implementation"] for row in ours if row["status"] == "ok"}
    idle = [name for name in chosen.implementations if name in OURS and name not in ran]
    wanted = [row for row in ours if row["kind"] in ("time", "tune")] or ours
    if not idle and any(row["status"] == "ok" for row in wanted):
        return True
    names = ", ".join(idle or chosen.implementations) or "any norm of ours"
    out.show(f"Nothing was measured for {names}. The skipped rows say why.")
    return False


def _time(chosen: Selection, here: Machine, out: Report, budget: Budget, short: bool = False) -> bool:
    rows = timing.run(chosen, here, out, budget, short)
    ours_failed = any(row["status"] == "failed" and row["implementation"] in OURS for row in rows)
    return _measured_ours(rows, chosen, out) and not ours_failed


def _dispatch(options: argparse.Namespace, chosen: Selection, here: Machine, out: Report) -> bool:
    """Whether all is well."""
    match options.command:
        case "cost":
            cost.run(chosen, GPUS[options.gpu], out, options.short)
            return all(row["status"] != "failed" for row in out.results.rows)
        case "tune":
            tune.run(chosen, here, out, Budget(options.budget or flags.TUNE_SECONDS))
            broken = any(row["status"] == "failed" and row.get("built_in", True) for row in out.results.rows)
            return _measured_ours(out.results.rows, chosen, out) and not broken
        case "check":
            check.run(chosen, here, out, Budget(options.budget or math.inf))
            return check.passed(out.results.rows, chosen)
        case "time":
            return _time(chosen, here, out, Budget(options.budget or math.inf), options.short)
    budget = Budget(options.budget or (flags.GPU_SECONDS if here.gpu else flags.CPU_SECONDS))
    check.run(chosen, here, out, budget.share(_GPU_CHECK_SHARE if here.gpu else _CPU_CHECK_SHARE))
    checked = check.passed(out.results.rows, chosen)
    return _time(chosen, here, out, budget) and checked


def _run(arguments: list[str]) -> bool:
    options = flags.parse(arguments)
    chosen = flags.selected(options)
    if options.command == "plot":
        output = options.output or options.json.parent / f"{options.json.stem}.png"
        plot.run(options.json, output, chosen)
        print(f"Wrote {output}")
        return True
    if options.command == "cost":
        machine.use_only_cpu()
        here = machine.cpu()
        description = here.describe() | {"compiled_for": GPUS[options.gpu].name}
    else:
        here = machine.detect()
        description = here.describe()
    results = Results(flags.shareable(arguments), description, options.json)
    console = report.console()
    with report.progress_bar(console) as bar:
        out = Report(results, console, bar)
        out.show(*_introduction(options, here))
        well = _dispatch(options, chosen, here, out)
    results.finish()
    return well


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        if _run(list(sys.argv[1:] if arguments is None else arguments)):
            return 0
        status, message = _FAILED, "not everything passed; see the rows above"
    except UsageError as error:
        status, message = _BAD_USAGE, f"error: {error}"
    except DeviceLostError as error:
        status, message = _FAILED, f"error: {error}"
    except KeyboardInterrupt:
        status, message = _INTERRUPTED, "interrupted; the finished rows are above, and in the --json file if any"
    print(f"{flags.PROGRAM}: {message}", file=sys.stderr)
    return status
