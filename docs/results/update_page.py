"""Rewrites the figures and the plot of docs/benchmarks.md from the results files in this folder."""

import pathlib
import re
from collections.abc import Iterable, Sequence
from typing import Any

from fusednorm.bench.commands import plot
from fusednorm.bench.output import results
from fusednorm.bench.output.results import Row
from fusednorm.bench.workloads import selection
from fusednorm.bench.workloads.quantizers import QUANTIZERS
from fusednorm.kernels.backends import BACKENDS

FOLDER = pathlib.Path(__file__).parent
PAGE = FOLDER.parent / "benchmarks.md"
COST, CPU = FOLDER / "cost-h100.json", FOLDER / "time-cpu.json"
SHARES = {name: FOLDER / f"shares-{name.lower()}.json" for name in ("H100", "B200")}
_OVER_FLAX = "{bytes_over_flax:.3f}x, {temporary_bytes_over_flax:.3f}x"


def _table(headings: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, ["---"] * len(headings), *lines))


def _rows(document: dict[str, Any], kind: str, **fields: Any) -> list[Row]:
    return [row for row in document["rows"] if ({"kind": kind, "status": "ok"} | fields).items() <= row.items()]


def _cell(form: str, rows: list[Row]) -> str:
    return "; ".join(form.format(**row) for row in rows) or "-"


def _source(document: dict[str, Any], verb: str) -> str:
    machine = document["machine"]
    versions = ", ".join(f"{name} {machine['versions'][name]}" for name in ("jax", "flax", "triton"))
    return f"{verb} {machine.get('compiled_for', machine['device'])}, with {versions}, by `{document['command']}`."


def _programs(cost: dict[str, Any]) -> str:
    columns = [(phase, name) for phase in ("forward", "training") for name in ("flax", *BACKENDS)]
    lines = []
    for first in _rows(cost, "cost", phase="forward", implementation="flax"):
        found = (_rows(cost, "cost", workload=first["workload"], phase=p, implementation=n) for p, n in columns)
        cells = [_cell("{bytes_over_least:.2f}x in {launches}", rows) for rows in found]
        lines.append(["{workload}".format(**first), "{operation} {rows}x{width}".format(**first), *cells])
    return _table(["Model", "Workload", *(f"{name.title()} {phase}" for phase, name in columns)], lines)


def _kernels(cost: dict[str, Any]) -> str:
    ranges = {
        "Registers": ("registers", 1),
        "Spilled bytes": ("spilled_bytes", 1),
        "KiB in flight per SM": ("bytes_in_flight_per_sm", 1024),
        "Instructions per element": ("instructions_per_element", 1),
        "Arithmetic share, %": ("arithmetic_share", 0.01),
        "Lanes used, %": ("lanes_used", 0.01),
    }

    def span(rows: list[Row], field: str, unit: float) -> str:
        values = [row[field] / unit for row in rows if row["rows"] * row["width"] * 2 >= 64e6]
        return " to ".join(dict.fromkeys(f"{pick(values):.0f}" for pick in (min, max) if values))

    kernels = {
        f"{n.title()} {p}": _rows(cost, "kernel", implementation=n, phase=p)
        for n in BACKENDS
        for p in ("forward", "backward")
    }
    return _table(
        ["Kernel", *ranges], ([name, *(span(rows, *r) for r in ranges.values())] for name, rows in kernels.items())
    )


def _blocks(cost: dict[str, Any]) -> str:
    columns = [(variant, phase) for variant in ("swapped", "fused add") for phase in ("forward", "training")]
    lines = [
        [
            f"{api} {norm}",
            *(_cell(_OVER_FLAX, _rows(cost, "block_cost", api=api, norm=norm, variant=v, phase=p)) for v, p in columns),
        ]
        for api, norm in dict.fromkeys((row["api"], row["norm"]) for row in _rows(cost, "block_cost"))
    ]
    return _table(["Block", *(f"{variant.capitalize()}, {phase}" for variant, phase in columns)], lines)


def _neighbourhoods(cost: dict[str, Any], of_quantizers: bool = False) -> str:
    phases = ("forward",) if of_quantizers else ("forward", "training")
    columns = [(phase, name) for phase in phases for name in ("flax", "default")]
    lines = []
    for first in _rows(cost, "fuse_cost", phase="forward", implementation="flax"):
        if (first["operation"] in QUANTIZERS) != of_quantizers:
            continue
        same = {field: first[field] for field in ("operation", "shape", "dtype")}
        found = (_rows(cost, "fuse_cost", phase=phase, implementation=name, **same) for phase, name in columns)
        cells = [_cell("{bytes_over_least:.2f}x in {launches}", rows) for rows in found]
        kernels = _rows(cost, "fuse_kernel", **same)
        most = (str(max((row[field] for row in kernels), default="-")) for field in ("registers", "spilled_bytes"))
        largest = max((row["moved_bytes"] for row in kernels), default=0)
        shares = [row["arithmetic_share"] for row in kernels if row["moved_bytes"] > largest / 10]
        share = f"{max(shares):.2f}" if shares else "-"
        lines.append([f"`{first['operation']}`", "x".join(map(str, first["shape"])), *cells, *most, share])
    headings = (f"{'Unfused' if name == 'flax' else '`fuse`'} {phase}" for phase, name in columns)
    return _table(
        [
            "Quantizer" if of_quantizers else "Neighbourhood",
            "Shape",
            *headings,
            "Most registers",
            "Spilled bytes",
            "Largest share",
        ],
        lines,
    )


def _shares() -> str:
    documents = [results.load(file) for file in SHARES.values()]
    rows = [
        [*_rows(each, "kernel", mode="default"), *_rows(each, "fuse_kernel", merged=True, forced=False)]
        for each in documents
    ]

    def cell(found: list[Row], operation: str, phase: str) -> str:
        own = (row for row in found if (row["operation"], row["phase"]) == (operation, phase))
        if not (row := max(own, key=lambda row: row["arithmetic_share"], default=None)):
            return "left to XLA"
        return f"{row['arithmetic_share']:.2f}, {max(row['shares'], key=row['shares'].get)}"

    columns = [
        (name, found, phase) for name, found in zip(SHARES, rows, strict=True) for phase in ("forward", "backward")
    ]
    lines = [
        [f"`{operation}`", *(cell(found, operation, phase) for _, found, phase in columns)]
        for operation in dict.fromkeys(row["operation"] for row in rows[0])
    ]
    table = _table(["Kernel", *(f"{name} {phase}" for name, _, phase in columns)], lines)
    return f"{table}\n\n{_source(documents[-1], 'The last two columns are counted for an')}"


def _fused_blocks(cost: dict[str, Any]) -> str:
    columns = [(variant, phase) for variant in ("fuse_norms", "fuse") for phase in ("forward", "training")]
    lines = [
        [
            f"`{block}`",
            *(_cell(_OVER_FLAX, _rows(cost, "fuse_block_cost", block=block, variant=v, phase=p)) for v, p in columns),
        ]
        for block in dict.fromkeys(row["block"] for row in _rows(cost, "fuse_block_cost"))
    ]
    return _table(["Block", *(f"`{variant}`, {phase}" for variant, phase in columns)], lines)


def _stack(cost: dict[str, Any]) -> str:
    flax, ours = _rows(cost, "compile")
    return (
        f"A training step of {ours['layers']} identical layers has {ours['fused_launches']} fused launches, built from "
        f"{ours['kernels_built']} kernels. With warm kernel caches it traces and compiles in "
        f"{ours['seconds']:.1f} s, {ours['seconds_over_flax']:.2f} times Flax's {flax['seconds']:.1f} s "
        f"(measured on {cost['machine']['device']})."
    ) + "".join(
        f" Under `fuse` it has {row['fused_launches']} launches, built from {row['kernels_built']} kernels, and takes "
        f"{row['seconds']:.1f} s, {row['seconds_over_flax']:.2f} times Flax's."
        for row in _rows(cost, "fuse_compile")
    )


def _fallback(cpu: dict[str, Any]) -> str:
    lines = []
    for first in _rows(cpu, "time", implementation="xla", phase="forward"):
        same = {field: first[field] for field in ("operation", "width", "dtype", "implementation")}
        own = _rows(cpu, "time", rows=first["rows"], **same)
        tenth = _rows(cpu, "time", rows=first["rows"] / 10, **same)
        spread = f"{max(row['spread'] for row in own):.0%}"
        growth = ", ".join(f"{a['microseconds'] / b['microseconds']:.1f}x" for a, b in zip(own, tenth, strict=False))
        lines.append([results.title(first), *(f"{1 / row['speedup']:.2f}x" for row in own), spread, growth or "-"])
    return _table(["Workload", "Forward", "Backward", "Training", "Spread", "Over a tenth of the rows"], lines)


def updated(page: str, cost_file: pathlib.Path = COST) -> str:
    cost, cpu = results.load(cost_file), results.load(CPU)
    parts = {
        "cost source": _source(cost, "Counted from code compiled for an"),
        "programs": _programs(cost),
        "kernels": _kernels(cost),
        "blocks": _blocks(cost),
        "neighbourhoods": _neighbourhoods(cost),
        "quantizers": _neighbourhoods(cost, of_quantizers=True),
        "shares": _shares(),
        "fused blocks": _fused_blocks(cost),
        "stack": _stack(cost),
        "cpu source": _source(cpu, "Measured on a CPU,"),
        "fallback": _fallback(cpu),
    }
    return re.sub(
        r"(<!-- ([\w ]+) -->\n).*?(<!-- end -->)", lambda m: f"{m[1]}\n{parts[m[2]]}\n\n{m[3]}", page, flags=re.S
    )


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
    plot.run(CPU, CPU.with_suffix(".png"), selection.Selection())
