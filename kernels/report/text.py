"""A report's parts, as lines of text."""

import collections
import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence

from fusednorm.kernels.fusion.rewriting import FoundNorm
from fusednorm.kernels.report.figures import Comparison

_LEAST_GAIN = 0.005  # Fewer bytes than this would not show in a step's time.
_LEAST_LOSS = 0.0005  # Whatever doesn't print as 0.0%.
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
        pattern = norm.name if is_source_line else _NUMBER.sub("0", norm.name)
        groups[dataclasses.replace(norm, name=pattern)].append(norm.name)
    for norm, names in groups.items():
        parts = zip(*map(_NUMBER.split, names), strict=True)
        yield dataclasses.replace(norm, name="".join(p[0] if len(set(p)) == 1 else "*" for p in parts)), len(names)


def norm_lines(norms: Sequence[FoundNorm]) -> list[str]:
    reasons = list(dict.fromkeys(norm.reason for norm in norms if norm.reason))
    rows = [["Norm", "Count", "Kind", "Input", "Fused with", "Inference", "Training"]]
    for norm, count in _folded(norms):
        left = f"XLA [{reasons.index(norm.reason) + 1}]" if norm.reason else "XLA"
        paths = ("kernel" if fused else left for fused in (norm.fused_in_inference, norm.fused))
        neighbours = ", ".join(norm.neighbours) if norm.fused else ""
        rows.append([norm.name, str(count), norm.kind, f"{norm.dtype}{list(norm.shape)}", neighbours or "-", *paths])
    return [*_table(rows), *(f"[{index}] Left because {reason}." for index, reason in enumerate(reasons, 1))]


def size(count: float) -> str:
    power = sum(count >= 1000**power for power in range(1, 5))
    return f"{count / 1000**power:.{2 * bool(power)}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def change(before: float, after: float) -> str:
    if not before:
        return "from none" if after else "0.0%"
    return re.sub(r"^[+-]0\.0%", "0.0%", f"{after / before - 1:+.1%}")


def count_lines(phases: Mapping[str, Comparison]) -> Iterator[str]:
    rows = [["Counted", "", "Without fuse", "With fuse", "Change"]]
    for phase, comparison in phases.items():
        for field, label in {
            "launches": "launches",
            "bytes": "bytes moved",
            "temporary_bytes": "temporary memory",
        }.items():
            pair = getattr(comparison.before, field), getattr(comparison.after, field)
            is_first = field == "launches"
            rows.append([phase.title() * is_first, label, *map(str if is_first else size, pair), change(*pair)])
    return _table(rows)


def measured_lines(phases: Mapping[str, Comparison]) -> Iterator[str]:
    rows = [["Measured", "Without fuse", "With fuse", "Change", "Largest difference"]]
    for phase, comparison in phases.items():
        if found := comparison.measured:
            pair, where = (found.seconds_before, found.seconds_after), "result" if phase == "inference" else "gradient"
            difference = f"{found.difference:.2g}, in a {where} that reaches {found.magnitude:.2g}"
            rows.append([phase.title(), *(f"{seconds * 1e3:.3f} ms" for seconds in pair), change(*pair), difference])
    return _table(rows if rows[1:] else [])


def verdict(phase: str, comparison: Comparison) -> str:
    """By time where that was measured, and else by bytes."""
    before, after, found = comparison.before, comparison.after, comparison.measured
    if found:
        more = found.seconds_after / found.seconds_before - 1
        gains, loses = more <= -_TIMING_NOISE, more >= _TIMING_NOISE
        detail = f"it takes {abs(more):.1%} {'more' if more > 0 else 'less'} time"
    else:
        more = comparison.bytes_ratio - 1
        gains, loses = more <= -_LEAST_GAIN, more >= _LEAST_LOSS
        amount = f"{abs(more):.1%} {'more' if more > 0 else 'fewer'}" if abs(more) >= _LEAST_LOSS else "as many"
        detail = f"it moves {amount} bytes"
    costs = ["more launches"] * (after.launches > before.launches)
    costs += ["more temporary memory"] * (after.temporary_bytes > 1.01 * before.temporary_bytes)
    detail += f", and needs {' and '.join(costs)}" * bool(costs)
    return f"In {phase} fuse {'gains' if gains else 'loses' if loses else 'gains nothing'}: {detail}."
