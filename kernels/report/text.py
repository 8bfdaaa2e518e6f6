"""A report's parts, as lines of text."""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from fusednorm.kernels.fusion.rewriting import FoundNorm
from fusednorm.kernels.report.figures import Comparison

_LEAST_CHANGE = 0.005  # Less would not show in a step's time.
_TIMING_NOISE = 0.01
_NUMBER = re.compile(r"(\d+)")


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _folded(norms: Sequence[FoundNorm]) -> Iterator[tuple[FoundNorm, int]]:
    """Norms that differ only in their paths' numbers, with a star for each number that differs."""
    groups: dict[FoundNorm, list[str]] = collections.defaultdict(list)
    for norm in norms:
        is_source_line = re.search(r":\d+", norm.name)
        pattern = re.sub(r"#\d+$", "#0", norm.name) if is_source_line else _NUMBER.sub("0", norm.name)
        groups[dataclasses.replace(norm, name=pattern)].append(norm.name)
    for norm, names in groups.items():
        parts = zip(*map(_NUMBER.split, names), strict=True)
        yield dataclasses.replace(norm, name="".join(p[0] if len(set(p)) == 1 else "*" for p in parts)), len(names)


def norm_lines(norms: Sequence[FoundNorm], is_step: bool = False) -> list[str]:
    reasons = list(dict.fromkeys(norm.reason for norm in norms if norm.reason))
    rows = [["Norm", "Count", "Kind", "Input", "Fused with", *(["Step"] if is_step else ["Inference", "Training"])]]
    for norm, count in _folded(norms):
        left = f"XLA [{reasons.index(norm.reason) + 1}]" if norm.reason else "XLA"
        paths = ("kernel" if fused else left for fused in (norm.fused_in_inference, norm.fused)[is_step:])
        neighbours = ", ".join(norm.neighbours) if norm.fused or norm.fused_in_inference else ""
        rows.append([norm.name, str(count), norm.kind, f"{norm.dtype}{list(norm.shape)}", neighbours or "-", *paths])
    return [*_table(rows), *(f"[{index}] Left because {reason}." for index, reason in enumerate(reasons, 1))]


def size(count: float) -> str:
    power = sum(count >= 1000**power for power in range(1, 5))
    return f"{count / 1000**power:.{2 * bool(power)}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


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
            rows.append([phase.title() * (index == 0), label, *map(form, pair), change(*pair)])
    return _table(rows)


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
        yield from _table(rows)
        yield "No norm kernel can give back more than the norms' share."
    if any(map(_gains_beyond_its_norms, phases.values())):
        yield "fuse gives back more, because it also merges other reductions, such as a softmax."


def caveats(phases: Mapping[str, Comparison]) -> Iterator[str]:
    if any(map(_estimates, phases.values())):
        talks = any(each.before.collectives or each.after.collectives for each in phases.values())
        yield f"Estimates come from a model of each launch{', and leave the collectives out' * talks}."
    if any(each.shares and each.shares.norms_in_cache > each.shares.norms / 2 for each in phases.values()):
        yield "The norms' arrays fit in the GPU's L2 cache, which the estimate does not see. That may hide the gain."


def _in(phase: str) -> str:
    return "In the step" if phase == "step" else f"In {phase}"


def _amount(before: float, after: float, fewer: str, same: str) -> str:
    text = change(before, after)
    return same if text == "0.0%" else f"{text.lstrip('+-')} {'more' if after > before else fewer}"


def verdict(phase: str, comparison: Comparison) -> str:
    """By the measured time, or else by the estimated one. With neither, by bytes."""
    before, after, found = comparison.before, comparison.after, comparison.measured
    pair, least = (float(before.bytes), float(after.bytes)), _LEAST_CHANGE
    detail = f"it moves {_amount(*pair, 'fewer', 'as many')} bytes"
    if found:
        pair, least = (found.seconds_before, found.seconds_after), _TIMING_NOISE
        detail = f"it takes {_amount(*pair, 'less', 'as much')} time"
    elif estimates := _estimates(comparison):
        pair = estimates
        detail = f"it takes {_amount(*pair, 'less', 'as much')} time, by the estimate"
    costs = ["more launches"] * (after.launches > before.launches)
    costs += ["more temporary memory"] * (after.temporary_bytes > 1.01 * before.temporary_bytes)
    costs += ["more communication"] * (
        after.collective_bytes > before.collective_bytes or after.collectives > before.collectives
    )
    detail += f", and needs {' and '.join(costs)}" * bool(costs)
    more = pair[1] / pair[0] - 1 if pair[0] else 0
    return (
        f"{_in(phase)} fuse {'gains' if more <= -least else 'loses' if more >= least else 'gains nothing'}: {detail}."
    )
