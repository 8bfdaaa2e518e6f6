"""`cost`: counts what compiled code will do on a GPU that need not be here. Nothing is run."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from fusednorm.bench import accuracy
from fusednorm.bench.accuracy import paths
from fusednorm.bench.output import results, tables
from fusednorm.bench.output.report import Report
from fusednorm.bench.output.results import OURS, Row, UsageError
from fusednorm.bench.workloads import contestants, models, selection, shapes
from fusednorm.bench.workloads.models import Config
from fusednorm.bench.workloads.selection import Selection, Workload
from fusednorm.bench.workloads.shapes import Forward
from fusednorm.kernels import offline
from fusednorm.kernels.offline import kernel_stats, traffic
from fusednorm.kernels.ops import device
from fusednorm.kernels.ops.device import Gpu
from fusednorm.kernels.rules import backends

GPUS = {"A100": device.A100, "H100": device.H100, "B200": device.B200, "L40S": device.L40S}
IMPLEMENTATIONS = (*OURS, "flax")
_PHASES = ("forward", "training")
_COMPILE_REPEATS = 3
_INTERNAL_FIELDS = ("sass", "bytes_in_flight", "tile_elements")


def _or_failure(count: Callable[[], Row]) -> Row:
    try:
        return results.ok(**count())
    except Exception as error:
        return results.failed(error)


def _traffic(forward: Forward, values: dict[str, Any], phase: str, gpu: Gpu) -> Row:
    step, arguments = (
        (forward, shapes.operands(values)) if phase == "forward" else (shapes.training_step(forward), values)
    )
    counted = traffic.count(offline.compile_for(step, arguments, gpu=gpu))
    figures = {"launches": len(counted.launches), "fused_launches": len(counted.kernels), "bytes": counted.bytes}
    return figures | {"temporary_bytes": counted.temporary_bytes}


def norm_rows(workload: Workload, name: str, gpu: Gpu) -> Iterator[Row]:
    case = workload.case
    forward, values = accuracy.forward(case, **selection.backend_options(name)), shapes.structs(case)
    if name == "flax":
        forward = contestants.flax_forward(case)
        values = jax.eval_shape(functools.partial(contestants.with_vectors, case), values)
    common = {**workload.fields(), "mode": selection.mode(case), "implementation": name}
    reason = selection.obstacle(name, case, gpu)
    for phase in _PHASES:
        count = functools.partial(_traffic, forward, values, phase, gpu)
        row = results.skipped(reason) if reason else _or_failure(count)
        if "bytes" in row:
            row["bytes_over_least"] = row["bytes"] / shapes.least_bytes(case)[phase]
        yield {"kind": "cost", **common, "phase": phase, **row}
    if name not in backends.BACKENDS or reason:
        return
    for phase, call in selection.backend_calls(case, gpu).items():
        try:
            kernels = [
                results.ok(**dataclasses.asdict(kernel), **dataclasses.asdict(kernel_stats.analyse(kernel, gpu)))
                for kernel in backends.load(name).compiled_kernels(call)
            ]
        except Exception as error:
            kernels = [results.failed(error)]
        for kernel in kernels:
            published = {field: value for field, value in kernel.items() if field not in _INTERNAL_FIELDS}
            yield {"kind": "kernel", **common, "phase": phase, **published}


def block_rows(config: Config, names: list[str], gpu: Gpu) -> Iterator[Row]:
    field = [("flax", "flax")] + [(variant, name) for name in names for variant in models.VARIANTS[1:]]
    for phase in _PHASES:
        flax: Row = {}
        for variant, name in field:
            model = models.block(config, variant, **selection.backend_options(name))
            row = _or_failure(functools.partial(_traffic, model.forward, models.structs(config, model), phase, gpu))
            flax = flax or row
            for figure in ("bytes", "temporary_bytes"):
                if figure in row and flax.get(figure):
                    row[f"{figure}_over_flax"] = row[figure] / flax[figure]
            about = {"phase": phase, "variant": variant, "implementation": name}
            yield {"kind": "block_cost", **config.fields(), **about, **row}


def compile_stack(config: Config, name: str, gpu: Gpu) -> Row:
    """Traces and compiles a training step anew. Only the kernel compilers' own caches survive from the last one."""
    model = models.stack(config, "flax" if name == "flax" else "swapped", **selection.backend_options(name))
    values = models.structs(config, model)
    start = time.perf_counter()
    with paths.recorded() as taken:
        compiled = offline.compile_for(shapes.training_step(model.forward), values, gpu=gpu)
    seconds = time.perf_counter() - start
    built = sum(path in backends.BACKENDS for path in taken)
    return {"seconds": seconds, "fused_launches": len(traffic.count(compiled).kernels), "kernels_built": built}


def stack_rows(config: Config, names: list[str], gpu: Gpu) -> Iterator[Row]:
    """The contestants take turns. The fastest turn counts, and so the caches are warm."""
    turns = [
        {name: _or_failure(functools.partial(compile_stack, config, name, gpu)) for name in ["flax", *names]}
        for _ in range(_COMPILE_REPEATS)
    ]
    best = {name: min((turn[name] for turn in turns), key=lambda row: row.get("seconds", 0)) for name in turns[0]}
    for name, row in best.items():
        if "seconds" in row and "seconds" in best["flax"]:
            row["seconds_over_flax"] = row["seconds"] / best["flax"]["seconds"]
        yield {"kind": "compile", **config.fields(), "layers": models.STACK_LAYERS, "implementation": name, **row}


def run(chosen: Selection, gpu: Gpu, report: Report, short: bool) -> None:
    try:
        offline.devices(gpu)
    except offline.NoGpuCompilerError as error:
        raise UsageError(" ".join(str(error).split())) from error
    built_in = shapes.HEADLINE if short else shapes.WORKLOADS
    ours = [name for name in chosen.implementations or backends.BACKENDS if name != "flax"]
    blocks, stacks = (
        [] if short and not chosen.operations else chosen.configs(name, models.TYPICAL_SHAPE)
        for name in ("block", "stack")
    )
    try:
        for name, case in report.track("cost", chosen.workloads(built_in)):
            with jax.enable_x64(case.uses_f64):
                report.results.add(list(norm_rows(Workload(name, case), "flax", gpu)))
                for variant in chosen.in_modes(case):
                    for backend in ours:
                        report.results.add(list(norm_rows(Workload(name, variant), backend, gpu)))
        blocks = [dataclasses.replace(config, api=api) for config in blocks for api in ("linen", "nnx")]
        stacks = [config for config in stacks if config.norm == "layer_norm"]
        for verb, configs, rows in (("cost of a block", blocks, block_rows), ("compile a stack", stacks, stack_rows)):
            for config in report.track(verb, configs):
                with jax.enable_x64("float64" in (config.dtype, config.param_dtype)):
                    report.results.add(list(rows(config, chosen.in_models, gpu)))
    finally:
        report.show(*tables.costs(report.results))
