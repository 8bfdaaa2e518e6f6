"""A report's parts, as lines of text."""

import collections
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from fusednorm.kernels.report.figures import Comparison, pattern, starred
from fusednorm.kernels.report.listing import Fate, FoundNorm

_LEAST_CHANGE = 0.005  # Less would not show in a step's time.
_TIMING_NOISE = 0.01


def table_lines(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _folded(rows: Iterable[Sequence[str]]) -> list[list[str]]:
    """One row for those that differ only in the numbers in their first cell, with their count after that cell."""
    groups: dict[tuple[str, ...], list[str]] = collections.defaultdict(list)
    for name, *rest in rows:
        groups[pattern(name), *rest].append(name)
    return [[starred(names), str(len(names)), *rest] for (_, *rest), names in groups.items()]


def norm_lines(norms: Sequence[FoundNorm]) -> list[str]:
    phases = [phase for phase in ("inference", "forward", "backward") if any(getattr(norm, phase) for norm in norms)]
    reasons: dict[str, int] = {}

    def cell(fate: Fate | None) -> str:
        if fate is None:
            return "-"
        return f"{fate.outcome} [{reasons.setdefault(fate.reason, len(reasons) + 1)}]" if fate.reason else fate.outcome

    def row(norm: FoundNorm) -> list[str]:
        about = [norm.name, norm.kind, f"{norm.dtype}{list(norm.shape)}", ", ".join(norm.neighbours) or "-"]
        return about + [cell(getattr(norm, phase)) for phase in phases]

    headings = ["Norm", "Count", "Kind", "Input", "Fused with", *map(str.title, phases)]
    table = table_lines([headings, *_folded(map(row, norms))])
    return [*table, *(f"[{number}] Because {reason}." for reason, number in reasons.items())]


def other_lines(phases: Mapping[str, Comparison]) -> Iterable[str]:
    rows = _folded(
        [each.name, each.kind, f"{each.dtype}{list(each.shape)}", _part(phase, each.direction), each.outcome]
        for phase, comparison in phases.items()
        for each in comparison.other_merges
    )
    return table_lines([["Other reduction", "Count", "Kind", "Input", "In", "Outcome"], *rows]) if rows else ()


def _part(phase: str, direction: str) -> str:
    return phase if phase == "inference" else direction


def cost_lines(phase: str, comparison: Comparison) -> Iterable[str]:
    title = f"Costliest launches with fuse, {_in(phase).lower()}"
    rows = [[title, "Operation", "In", "Launches", "Bytes", "Estimated time"]]
    for cost in comparison.costliest:
        time = "-" if cost.estimated_seconds is None else _milliseconds(cost.estimated_seconds)
        rows.append([cost.name, cost.operation, cost.direction, str(cost.launches), size(cost.bytes), time])
    return table_lines(rows) if comparison.costliest else ()


def size(count: float) -> str:
    power = sum(count >= 1000**power for power in range(1, 5))
    return f"{count / 1000**power:.{2 if power else 0}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def change(before: float, after: float) -> str:
    if not before:
        return "from none" if after else "0.0%"
    return re.sub(r"^[+-]0\.0%", "0.0%", f"{after / before - 1:+.1%}")


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3f} ms"


def _estimates(comparison: Comparison) -> tuple[float, float] | None:
    before, after = comparison.before.estimated_seconds, comparison.after.estimated_seconds
    return None if before is None or after is None else (before, after)


def count_lines(phases: Mapping[str, Comparison]) -> Iterator[str]:
    rows = [["", "", "Without fuse", "With fuse", "Change"]]
    for phase, comparison in phases.items():
        before, after, found = comparison.before, comparison.after, comparison.measured
        talks = before.collectives or after.collectives
        figures: list[tuple[str, Callable[[Any], str], Any]] = [
            ("measured time", _milliseconds, found and (found.seconds_before, found.seconds_after)),
            ("estimated time", _milliseconds, _estimates(comparison)),
            ("launches", str, (before.launches, after.launches)),
            ("bytes moved", size, (before.bytes, after.bytes)),
            ("temporary memory", size, (before.temporary_bytes, after.temporary_bytes)),
            ("collectives", str, talks and (before.collectives, after.collectives)),
            ("their bytes", size, talks and (before.collective_bytes, after.collective_bytes)),
        ]
        for index, (label, form, pair) in enumerate(figure for figure in figures if figure[2]):
            rows.append(["" if index else phase.title(), label, *map(form, pair), change(*pair)])
    return table_lines(rows)


def measured_lines(phases: Mapping[str, Comparison]) -> Iterator[str]:
    for phase, comparison in phases.items():
        if found := comparison.measured:
            where = "gradient" if phase == "training" else "result"
            yield (
                f"{_in(phase)} the largest difference is {found.difference:.2g}, "
                f"in a {where} that reaches {found.magnitude:.2g}."
            )


def _gains_beyond_its_norms(comparison: Comparison) -> bool:
    estimates, shares = _estimates(comparison), comparison.shares
    return bool(estimates and shares and 1 - estimates[1] / estimates[0] > shares.norms + _LEAST_CHANGE)


def share_lines(phases: Mapping[str, Comparison]) -> Iterator[str]:
    rows = [["Estimated share of the time without fuse", "Matmuls", "Norms and their neighbours", "All else"]]
    for phase, comparison in phases.items():
        if found := comparison.shares:
            rows.append([phase.title(), *(f"{share:.1%}" for share in (found.matmuls, found.norms, found.rest))])
    if rows[1:]:
        yield from table_lines(rows)
        yield "No norm kernel can give back more than the norms' share."
    if any(map(_gains_beyond_its_norms, phases.values())):
        yield "fuse gives back more, because it also merges narrow matmuls, or other reductions such as a softmax."


def caveats(phases: Mapping[str, Comparison]) -> Iterator[str]:
    if any(map(_estimates, phases.values())):
        talks = any(each.before.collectives or each.after.collectives for each in phases.values())
        yield f"Estimates come from a model of each launch{', and leave the collectives out' if talks else ''}."
    if any(each.shares and each.shares.norms_in_cache > each.shares.norms / 2 for each in phases.values()):
        yield "The norms' arrays fit in the GPU's L2 cache, which the estimate does not see. That may hide the gain."


def _in(phase: str) -> str:
    return "In the step" if phase == "step" else f"In {phase}"


def _amount(before: float, after: float, fewer: str, same: str) -> str:
    text = change(before, after)
    return same if text == "0.0%" else f"{text.lstrip('+-')} {'more' if after > before else fewer}"


def verdict(phase: str, comparison: Comparison) -> str:
    """Whether `fuse` gains: by the measured time, or else by the estimated one, or with neither by bytes."""
    before, after, found = comparison.before, comparison.after, comparison.measured
    pair, least = (float(before.bytes), float(after.bytes)), _LEAST_CHANGE
    detail = f"it moves {_amount(*pair, 'fewer', 'as many')} bytes"
    if found:
        pair, least = (found.seconds_before, found.seconds_after), _TIMING_NOISE
        detail = f"it takes {_amount(*pair, 'less', 'as much')} time"
    elif estimates := _estimates(comparison):
        pair = estimates
        detail = f"it takes {_amount(*pair, 'less', 'as much')} time, by the estimate"
    grows = {
        "more launches": after.launches > before.launches,
        "more temporary memory": after.temporary_bytes > 1.01 * before.temporary_bytes,
        "more communication": after.collective_bytes > before.collective_bytes
        or after.collectives > before.collectives,
    }
    if costs := list(filter(grows.get, grows)):
        detail += f", and needs {' and '.join(costs)}"
    more = pair[1] / pair[0] - 1 if pair[0] else 0
    return (
        f"{_in(phase)} fuse {'gains' if more <= -least else 'loses' if more >= least else 'gains nothing'}: {detail}."
    )
