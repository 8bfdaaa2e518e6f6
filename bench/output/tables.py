"""Lays rows out for the terminal."""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from fusednorm.bench.output.results import OURS, Results, Row
from fusednorm.bench.output.results import title as title_of

Cell = Callable[[Row], str]
Parts = list[RenderableType | None]
_STYLE: dict[str, Any] = {"box": box.SIMPLE_HEAD, "collapse_padding": True, "pad_edge": False}
_LONGEST_LIST = 100  # Characters that name the rows skipped for one reason. Past it they are counted.


def _figure(field: str, form: str = "{}", unit: float = 1) -> Cell:
    return lambda row: "" if row.get(field) is None else form.format(row[field] / unit if unit != 1 else row[field])


def _who(row: Row) -> str:
    if row.get("kind", "").startswith("fuse_") and row["implementation"] in OURS:
        return _variant({"variant": "fuse"} | row)
    return row["implementation"] + ("" if row.get("mode", "default") == "default" else f", {row['mode']}")


def _variant(row: Row) -> str:
    return row["variant"] + ("" if row["implementation"] in ("flax", "default") else f", {row['implementation']}")


def _model(row: Row) -> str:
    name = row["block"] if "block" in row else f"{row['api']} {row['norm']}"
    return f"{name} {row['rows']}x{row['width']} {row['dtype']}"


def _table(title: str, rows: Iterable[Row], labels: dict[str, Cell], figures: dict[str, Cell]) -> Table | None:
    """A table of the rows, or None if there are none. It leaves out labels that repeat the line above's."""
    table = Table(title=title, title_justify="left", title_style="bold", **_STYLE)
    for heading in labels:
        table.add_column(heading, overflow="fold")
    for heading in figures:
        table.add_column(heading, justify="right", no_wrap=True)
    above: list[str] = []
    for row in rows:
        own = [cell(row) for cell in labels.values()]
        shown = ["" if own[: i + 1] == above[: i + 1] and i + 1 < len(own) else label for i, label in enumerate(own)]
        table.add_row(*map(Text, shown), *(Text(cell(row)) for cell in figures.values()))
        above = own
    table.min_width = len(title)
    return table if table.rows else None


def _ok(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if row["status"] == "ok"]


def _grouped(rows: Iterable[Row], key: Callable[[Row], Any]) -> dict[Any, list[Row]]:
    groups = collections.defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def _notes(rows: Iterable[Row], subject: Cell) -> Parts:
    """A line for each reason that rows have no figures."""
    lines: Parts = []
    unfinished = (row for row in rows if row["status"] != "ok")
    for (status, note), group in _grouped(unfinished, lambda row: (row["status"], row["note"])).items():
        subjects = list(dict.fromkeys(map(subject, group)))
        if status == "skipped" and len("".join(subjects)) > _LONGEST_LIST and len(subjects) > 1:
            subjects = [f"{subjects[0]} and {len(subjects) - 1} more"]
        lines.append(Text(f"  {status}: {'; '.join(subjects)}: {note}", "bold red" if status == "failed" else "dim"))
    return lines


def checks(name: str, rows: Sequence[Row]) -> Parts:
    def nearest(row: Row) -> str:
        result, error = max(row["errors"].items(), key=lambda pair: pair[1]["value"] / pair[1]["bound"])
        return f"{result} {error['value']:.1e} of {error['bound']:.1e}"

    table = _table(
        f"check {name}",
        _ok(rows),
        {"case": _figure("case"), "path": _figure("path")},
        {"error nearest its bound": nearest},
    )
    counts = collections.Counter(row["status"] for row in rows)
    total = Text(f"{name}: {counts['ok']} passed, {counts['failed']} failed, {counts['skipped']} skipped\n", "bold")
    return [table, *_notes(rows, _figure("case")), total]


_TIME = {"us": _figure("microseconds", "{:,.1f}"), "spread": _figure("spread", "{:.1%}")}


def times(title: str, rows: Sequence[Row]) -> Parts:
    rates = {"GB/s": _figure("gb_per_s", "{:,.1f}"), "of roof": _figure("roof_share", "{:.0%}")}
    figures = _TIME | rates | {"over Flax": _figure("speedup", "{:.2f}x")}
    if any("kernels" in row for row in rows):
        figures["launches"] = lambda row: str(len(row["kernels"]))
        figures["bytes over\nthe least"] = _figure("bytes_over_least", "{:.2f}x")
    labels = {"phase": _figure("phase"), "implementation": _who}
    if any(row.get("path") for row in rows):
        labels["path"] = _figure("path")
    copiers = ", ".join(f"{_who(row)} {row['phase']}" for row in _ok(rows) if row.get("copy_bytes"))
    warning = f"  XLA added a memcpy to {copiers}. Device time leaves it out, and the wall clock does not."
    return [
        _table(title, _ok(rows), labels, figures),
        Text(warning, "yellow") if copiers else None,
        *_notes(rows, _who),
        "",
    ]


def block_times(title: str, rows: Sequence[Row]) -> Parts:
    labels = {"phase": _figure("phase"), "variant": _variant, "path": _figure("path")}
    figures = _TIME | {"over Flax": _figure("speedup", "{:.3f}x")}
    return [_table(title, _ok(rows), labels, figures), *_notes(rows, _variant), ""]


def time_summary(device: str, rows: Sequence[Row]) -> Table | None:
    lines = []
    for title, group in _grouped(_ok(rows), title_of).items():
        peers = [row for row in group if row["implementation"] not in (*OURS, "copy", "flax")]
        ours = [row for row in group if row["implementation"] in OURS and row["mode"] == "default"]
        for name, own in _grouped(ours, _who).items():
            line = {"title": title, "name": name}
            for row in own:
                line |= {row["phase"]: row["speedup"], f"{row['phase']} roof": row["roof_share"]}
                if row["phase"] == "training" and (
                    rivals := [p["microseconds"] for p in peers if p["phase"] == "training"]
                ):
                    line["peer"] = min(rivals) / row["microseconds"]
            lines.append(line)
    figures = {f"{phase}\nof roof": _figure(f"{phase} roof", "{:.0%}") for phase in ("forward", "backward")}
    figures |= {f"{phase}\nover Flax": _figure(phase, "{:.2f}x") for phase in ("forward", "training")}
    if any("peer" in line for line in lines):
        figures["training over\nthe best peer"] = _figure("peer", "{:.2f}x")
    return _table(f"Summary, measured on {device}", lines, {"workload": _figure("title"), "": _figure("name")}, figures)


def growth(rows: Sequence[Row]) -> Table | None:
    """How the time grows, for workloads that were also timed at ten times the rows."""
    timed = {(title_of(row | {"workload": ""}), _who(row), row["phase"]): row for row in _ok(rows)}
    lines: dict[tuple[str, str], Row] = {}
    for (title, who, phase), row in timed.items():
        if larger := timed.get((title_of(row | {"workload": "", "rows": 10 * row["rows"]}), who, phase)):
            line = lines.setdefault((title, who), {"title": title, "who": who})
            line[phase] = larger["microseconds"] / row["microseconds"]
    figures = {phase: _figure(phase, "{:.1f}x") for phase in ("forward", "backward", "training")}
    return _table("Time at ten times the rows", lines.values(), {"from": _figure("title"), "": _figure("who")}, figures)


def tuned(rows: Sequence[Row]) -> Parts:
    lines = []
    for group in _grouped(_ok(rows), lambda row: (row["key"], row["implementation"])).values():
        built_in = next((row["microseconds"] for row in group if row["built_in"]), None)
        lines += [row | {"timed": len(group), "before": built_in} for row in group if row["best"]]

    def plan(row: Row) -> str:
        fields = "built-in" if row["built_in"] else " ".join(f"{name}={value}" for name, value in row["plan"].items())
        return f"{fields} (now the first choice)" if row["preferred"] else fields

    def subject(row: Row) -> str:
        return f"{_who(row)} {row['phase']} of {title_of(row)}"

    labels = {"workload": title_of, "phase": _figure("phase"), "": _who, "plan": plan}
    figures = {"plans\ntimed": _figure("timed"), "built-in\nus": _figure("before", "{:,.1f}"), "best\nus": _TIME["us"]}
    return [_table("tune", lines, labels, figures), *_notes(rows, subject)]


def _widths(field: str) -> Cell:
    return lambda row: "\n".join(f"{count}x{size}" for size, count in reversed(row[field].items()))


def _kernels(rows: Sequence[Row]) -> Parts:
    figures = {
        "regs": _figure("registers"),
        "spill\nbytes": _figure("spilled_bytes"),
        "load\nbytes": _widths("loads"),
        "store\nbytes": _widths("stores"),
        "occu-\npancy": _figure("occupancy", "{:.0%}"),
        "KiB in\nflight": _figure("bytes_in_flight_per_sm", "{:.0f}", 1024),
        "instr.\n/elem.": _figure("instructions_per_element", "{:.1f}"),
        "arith.\nshare": _figure("arithmetic_share", "{:.2f}"),
        "lanes\nused": _figure("lanes_used", "{:.0%}"),
    }
    labels = {"": _who, "kernel": lambda row: row["name"].split("_")[-1]}
    groups = _grouped(_ok(rows), title_of)
    key = "Accesses are instructions x bytes, the parameters' included. Loads in flight are those of one SM.\n"
    key += "The arithmetic share is a lower bound: the instructions' least time over the bytes' time.\n"
    tables = [_table(f"Kernels of {title}", group, labels, figures) for title, group in groups.items()]
    return [*tables, Text(key, "dim") if tables else None]


def _stacked(row: Row) -> str:
    return f"{row['layers']} blocks" if "block" in row else "A transformer block"


def costs(results: Results) -> Parts:
    programs, kernels, blocks, stacks = (
        results.of_kind(kind) + results.of_kind(f"fuse_{kind}") for kind in ("cost", "kernel", "block_cost", "compile")
    )
    phase, launches = {"phase": _figure("phase")}, {"launches": _figure("launches")}
    temporary = {"temporary\nMB": _figure("temporary_bytes", "{:,.1f}", 1e6)}
    block_figures = launches | {"moved\nMB": _figure("bytes", "{:,.0f}", 1e6)}
    block_figures |= {"moved\nover Flax": _figure("bytes_over_flax", "{:.3f}x")} | temporary
    block_figures |= {"temporary\nover Flax": _figure("temporary_bytes_over_flax", "{:.3f}x")}
    in_order = sorted(_ok(programs), key=lambda row: row["phase"])
    by_workload = [row for group in _grouped(in_order, title_of).values() for row in group]
    return [
        _table(
            "Programs",
            by_workload,
            {"workload": title_of, **phase, "": _who},
            launches | {"bytes over\nthe least": _figure("bytes_over_least", "{:.3f}x")} | temporary,
        ),
        *_kernels(kernels),
        *(
            _table(f"{_stacked(group[0])}, {title}", group, {**phase, "variant": _variant}, block_figures)
            for title, group in _grouped(_ok(blocks), _model).items()
        ),
        _table(
            "Tracing and compiling a training step on this CPU, with warm kernel caches",
            _ok(stacks),
            {"stack": lambda row: f"{row['layers']} x {_model(row)}", "": _who},
            {
                "fused\nlaunches": _figure("fused_launches"),
                "kernels\nbuilt": _figure("kernels_built"),
                "seconds": _figure("seconds", "{:.1f}"),
                "over Flax": _figure("seconds_over_flax", "{:.2f}x"),
            },
        ),
        *_notes(programs + kernels, lambda row: f"{_who(row)} on {title_of(row)}"),
        *_notes(blocks + stacks, lambda row: f"{_who(row)} in {_model(row)}"),
    ]
