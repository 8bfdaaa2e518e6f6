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

FOLDER = pathlib.Path(__file__).parent
PAGE = FOLDER.parent / "benchmarks.md"
COST, CPU = FOLDER / "cost-h100.json", FOLDER / "time-cpu.json"
SHARES = {name: FOLDER / f"shares-{name.lower()}.json" for name in ("H100", "B200")}
_OVER_FLAX = "{bytes_over_flax:.3f}x, {temporary_bytes_over_flax:.3f}x"
_OVER_LEAST = "{bytes_over_least:.2f}x in {launches}"
# What each table shows. The files have the rest.
_NORMS = ("Llama 3 8B", "Llama 3 8B, residual", "GPT-2", "Flux, per sample")
_NEIGHBOURHOODS = ("gelu_after", "gate_before", "rope_halves", "qkv_slices", "group_silu", "group_norm")
_QUANTIZERS = ("int8_per_token", "mxfp8", "fp8_per_tensor")
_BLOCKS = ("llama", "gemma3", "dreamer", "ln_mlp")
_SHARES = ("layer_norm", "gelu_after", "exact_gelu_after")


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


def _span(form: str, values: Iterable[float]) -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(map(form.format, ordered[:1] + ordered[-1:])))


def _shown(rows: Iterable[Row], field: str, names: Sequence[str]) -> list[Row]:
    """The last row for each of those names. A run that has none of them is shown whole."""
    by_name = {row[field]: row for row in rows}
    return [by_name[name] for name in names if name in by_name] or list(by_name.values())


def _programs(cost: dict[str, Any]) -> str:
    columns = [(phase, name) for phase in ("forward", "training") for name in ("flax", "triton")]
    lines = []
    for first in _shown(_rows(cost, "cost"), "workload", _NORMS):
        found = (_rows(cost, "cost", workload=first["workload"], phase=p, implementation=n) for p, n in columns)
        title = "{workload}: `{operation}` {rows}x{width}".format(**first)
        lines.append([title, *(_cell(_OVER_LEAST, rows) for rows in found)])

    def of_large(form: str, field: str, kind: str, **fields: Any) -> str:
        return _span(form, (r[field] for r in _rows(cost, kind, **fields) if r["rows"] * r["width"] * 2 >= 64e6))

    flax, triton, pallas = (
        of_large("{:.2f}", "bytes_over_least", "cost", phase="training", implementation=name)
        for name in ("flax", "triton", "pallas")
    )
    return (
        f"{_table(['Workload', *(f'{name.title()} {phase}' for phase, name in columns)], lines)}\n\n"
        f"Over all workloads of 64 MB or more, training moves {flax} times the least bytes in Flax, {triton} on Triton "
        f"and {pallas} on Pallas. Our kernels spill {of_large('{}', 'spilled_bytes', 'kernel')} bytes."
    )


def _blocks(cost: dict[str, Any]) -> str:
    rows = _rows(cost, "block_cost", variant="swapped")
    return (
        "Matmuls and attention move nearly all of a transformer block's bytes. With our layers, a block of width 4096 "
        f"moves {_span('{:.2f}', (row['bytes_over_flax'] for row in rows))} times Flax's bytes."
    )


def _neighbourhoods(cost: dict[str, Any], of_quantizers: bool = False) -> str:
    phases = ("forward",) if of_quantizers else ("forward", "training")
    columns = [(phase, name) for phase in phases for name in ("flax", "default")]
    own = [row for row in _rows(cost, "fuse_cost") if (row["operation"] in QUANTIZERS) == of_quantizers]
    lines = []
    for first in _shown(own, "operation", _QUANTIZERS if of_quantizers else _NEIGHBOURHOODS):
        same = {field: first[field] for field in ("operation", "shape", "dtype")}
        found = (_rows(cost, "fuse_cost", phase=phase, implementation=name, **same) for phase, name in columns)
        cells = [_cell(_OVER_LEAST, rows) for rows in found]
        lines.append([f"`{first['operation']}`", "x".join(map(str, first["shape"])), *cells])
    headings = (f"{'Unfused' if name == 'flax' else 'Fused'} {phase}" for phase, name in columns)
    return _table(["Operation", "Shape", *headings], lines)


def _shares() -> str:
    documents = [results.load(file) for file in SHARES.values()]
    rows = [[*_rows(each, "kernel", mode="default"), *_rows(each, "fuse_kernel", merged=True)] for each in documents]

    def cell(found: list[Row], operation: str, phase: str) -> str:
        own = [row for row in found if (row["operation"], row["phase"]) == (operation, phase) and not row.get("forced")]
        return f"{max(row['arithmetic_share'] for row in own):.2f}" if own else "left to XLA"

    columns = [
        (name, found, phase) for name, found in zip(SHARES, rows, strict=True) for phase in ("forward", "backward")
    ]
    lines = [[f"`{name}`", *(cell(found, name, phase) for _, found, phase in columns)] for name in _SHARES]
    table = _table(["Kernel", *(f"{name} {phase}" for name, _, phase in columns)], lines)
    files = " and ".join(f"[{file.name}]({FOLDER.name}/{file.name})" for file in SHARES.values())
    return f"{table}\n\nThe commands and versions are in {files}."


def _fused_blocks(cost: dict[str, Any]) -> str:
    columns = [(variant, phase) for variant in ("fuse_norms", "fuse") for phase in ("forward", "training")]
    lines = [
        [
            f"`{block}`",
            *(_cell(_OVER_FLAX, _rows(cost, "fuse_block_cost", block=block, variant=v, phase=p)) for v, p in columns),
        ]
        for block in (row["block"] for row in _shown(_rows(cost, "fuse_block_cost"), "block", _BLOCKS))
    ]
    return _table(["Block", *(f"`{variant}`, {phase}" for variant, phase in columns)], lines)


def _stack(cost: dict[str, Any]) -> str:
    flax, ours = _rows(cost, "compile")
    return (
        f"With warm kernel caches, a training step of {ours['layers']} identical layers traces and compiles in "
        f"{flax['seconds']:.1f} s with Flax's norms and {ours['seconds']:.1f} s with our layers "
        f"(measured on {cost['machine']['device']})."
    ) + "".join(f" Under `fuse` it takes {row['seconds']:.1f} s." for row in _rows(cost, "fuse_compile"))


def _fallback(cpu: dict[str, Any]) -> str:
    phases, lines = ("forward", "backward", "training"), []
    for operation in dict.fromkeys(row["operation"] for row in _rows(cpu, "time")):
        own = _rows(cpu, "time", operation=operation, implementation="xla")
        cells = (_span("{:.2f}x", (1 / row["speedup"] for row in own if row["phase"] == phase)) for phase in phases)
        lines.append([f"`{operation}`", *cells, f"{max(row['spread'] for row in own):.0%}"])
    return _table(["Operation", *map(str.title, phases), "Widest spread"], lines)


def updated(page: str, cost_file: pathlib.Path = COST) -> str:
    cost, cpu = results.load(cost_file), results.load(CPU)
    parts = {
        "cost source": _source(cost, "Counted from code compiled for an"),
        "programs": _programs(cost),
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
