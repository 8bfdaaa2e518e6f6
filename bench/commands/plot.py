"""`plot`: draws saved timings as bandwidth against width, under the copy roof."""

import collections
import io
import math
import os
import pathlib
from typing import Any, NamedTuple

from fusednorm.bench.output import results
from fusednorm.bench.output.results import OURS, UsageError
from fusednorm.bench.workloads import selection
from fusednorm.bench.workloads.selection import Selection
from fusednorm.bench.workloads.shapes import PHASES

_COLOURS = {"copy": "black", "flax": "#d55e00", "triton": "#0072b2", "pallas": "#009e73", "xla": "#56b4e9"}
_COLOURS |= {"default": "#332288", "tokamax": "#cc79a7", "torch": "#e69f00", "liger": "#777777"}
_LABELS = {"copy": "copy (the roof)", "flax": "Flax", "torch": "torch.compile", "liger": "Liger"}
_LABELS |= {name: f"fusednorm {name}" for name in OURS}
_MARKERS = dict(zip(selection.MODES, "o^sD", strict=True))


class Point(NamedTuple):
    panel: str
    phase: str
    implementation: str
    mode: str
    width: int
    rows: int
    gb_per_s: float


def _points(document: dict[str, Any], chosen: Selection) -> list[Point]:
    points = []
    for row in document["rows"]:
        if row["kind"] != "time" or row["status"] != "ok":
            continue
        is_baseline = row["implementation"] in ("copy", "flax")
        filters = (
            ((row["rows"], row["width"]), chosen.shapes),
            (row["operation"], chosen.operations),
            (row["dtype"], chosen.dtypes),
            (row["implementation"], () if is_baseline else chosen.implementations),
            (row["mode"], chosen.modes or ["default"] if row["implementation"] in OURS else ()),
        )
        if all(not wanted or own in wanted for own, wanted in filters):
            panel = f"{row['operation']}, {row['dtype']}"
            labels = (panel, str(row["phase"]), str(row["implementation"]), str(row["mode"]))
            points.append(Point(*labels, int(row["width"]), int(row["rows"]), float(row["gb_per_s"])))
            if not all(0 < float(figure) < math.inf for figure in points[-1][-3:]):
                raise ValueError(f"width, rows and gb_per_s must be positive, but are {points[-1][-3:]}")
    return points


def _worth_drawing(points: list[Point], chosen: Selection) -> list[Point]:
    """The points without tiny tensors, which measure latency, or panels of one width. Flags bring both back."""
    if not chosen.shapes:
        largest = max(point.rows * point.width for point in points)
        points = [point for point in points if point.rows * point.width * 100 >= largest]
    widths = collections.defaultdict(set)
    for point in points:
        widths[point.panel].add(point.width)
    return points if chosen.operations else [point for point in points if len(widths[point.panel]) > 1] or points


def _draw(axes: Any, points: list[Point]) -> None:
    curves: dict[tuple[str, str], dict[int, float]] = collections.defaultdict(dict)
    for point in sorted(points, key=lambda point: (point.width, point.rows)):  # At each width, the most rows win.
        curves[point.implementation, point.mode][point.width] = point.gb_per_s
    for (name, mode), curve in curves.items():
        label = _LABELS.get(name, name) + ("" if mode == "default" else f", {mode}")
        style = {"linestyle": "--", "marker": "_"} if name == "copy" else {"marker": _MARKERS.get(mode, "x")}
        axes.plot(list(curve), list(curve.values()), label=label, color=_COLOURS.get(name), markersize=5, **style)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.grid(alpha=0.3)


def figure(file: pathlib.Path, chosen: Selection) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise UsageError("plot needs matplotlib. Install it, or fusednorm's `plot` extra.") from error
    document = results.load(file)
    try:
        points, machine = _points(document, chosen), document["machine"]
        title = f"Measured on {machine['device']}" + ("" if machine["gpu"] else " (not a GPU)")
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise UsageError(f"{file} is damaged ({type(error).__name__}: {error}). Run `time --json` again.") from error
    if not points:
        raise UsageError(f"{file} has no timings that match. Give the results of `time`, or fewer flags.")

    points = _worth_drawing(points, chosen)
    panels = list(dict.fromkeys(point.panel for point in points))
    drawing: Any = Figure(figsize=(11, 1 + 2.6 * len(panels)), layout="constrained")
    grid = drawing.subplots(len(panels), len(PHASES), sharey=True, squeeze=False)
    legend: dict[str, Any] = {}
    for panel, line in zip(panels, grid, strict=True):
        for phase, axes in zip(PHASES, line, strict=True):
            _draw(axes, [point for point in points if (point.panel, point.phase) == (panel, phase)])
            axes.set_title(f"{panel}: {phase}", fontsize=10)
            legend |= {curve.get_label(): curve for curve in axes.get_lines()}
        line[0].set_ylabel("GB/s")
    for axes in grid[-1]:
        axes.set_xlabel("width")
    grid[0][0].set_ylim(0, 1.08 * max(point.gb_per_s for point in points))
    drawing.suptitle(title)
    drawing.legend(list(legend.values()), list(legend), loc="outside lower center", ncols=5, frameon=False)
    return drawing


def run(file: pathlib.Path, output: pathlib.Path, chosen: Selection) -> None:
    drawing = figure(file, chosen)
    if os.path.exists(output) and os.path.samefile(file, output):
        raise UsageError(
            f"the picture must not replace the results, but {output} is the same file as {file}. "
            "Give --output another file."
        )
    kind = output.suffix[1:].lower()
    if kind not in drawing.canvas.get_supported_filetypes():
        raise UsageError(f"--output must end in an image format such as .png, .svg or .pdf, but got {output}")
    picture = io.BytesIO()  # So that a failure leaves an earlier picture whole.
    try:
        drawing.savefig(picture, format=kind, dpi=100)
    except Exception as error:  # Each format has its own needs and errors: .pgf runs LaTeX.
        cause = " ".join(str(error).split())[:200]
        raise UsageError(
            f"matplotlib can't draw {file} as .{kind} ({cause}). Give --output a .png, .svg or .pdf, "
            "or if it is one, run `time --json` again."
        ) from error
    try:
        output.write_bytes(picture.getvalue())
    except OSError as error:
        raise UsageError(f"can't write {output}: {error.strerror}. Give --output another file.") from error
