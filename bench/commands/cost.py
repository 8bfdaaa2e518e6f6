"""`cost`: counts what compiled code will do on a GPU that need not be here. Nothing is run."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from fusednorm.bench.accuracy import paths
from fusednorm.bench.output import results, tables
from fusednorm.bench.output.report import Report
from fusednorm.bench.output.results import OURS, Row, UsageError
from fusednorm.bench.workloads import contestants, models, selection, shapes, sites
from fusednorm.bench.workloads.block_models import BlockConfig
from fusednorm.bench.workloads.models import Config
from fusednorm.bench.workloads.selection import Selection, Subject, Workload
from fusednorm.bench.workloads.shapes import Forward
from fusednorm.bench.workloads.sites import Site
from fusednorm.kernels import backends, offline
from fusednorm.kernels.backends.machine_code import kernel_stats
from fusednorm.kernels.backends.planning import noted
from fusednorm.kernels.hlo import traffic
from fusednorm.kernels.ir.device import Gpu

IMPLEMENTATIONS = (*OURS, "flax")
_PHASES = ("forward", "training")
_COMPILE_REPEATS = 3
_INTERNAL_FIELDS = ("sass", "bytes_in_flight", "tile_elements", "elements")


def _or_failure(count: Callable[[], Row]) -> Row:
    try:
        return results.ok(**count())
    except Exception as error:
        return results.failed(error)


def _traffic(program: Callable[[], tuple[Forward, dict[str, Any]]], phase: str, gpu: Gpu) -> Row:
    counted = traffic.count(offline.compile_for(*shapes.in_phase(phase, *program()), gpu=gpu))
    figures = {"launches": len(counted.launches), "fused_launches": len(counted.kernels), "bytes": counted.bytes}
    return figures | {"temporary_bytes": counted.temporary_bytes}


def _program(subject: Subject, name: str) -> tuple[Forward, dict[str, Any]]:
    if name != "flax":
        return subject.forward(**selection.backend_options(name)), subject.structs()
    if isinstance(subject, Site):
        return subject.unfused(), subject.structs()
    with_vectors = functools.partial(contestants.with_vectors, subject.case)
    return contestants.flax_forward(subject.case), jax.eval_shape(with_vectors, subject.structs())


def norm_rows(subject: Subject, name: str, gpu: Gpu) -> Iterator[Row]:
    common = {**subject.fields(), "mode": subject.mode, "implementation": name}
    reason = subject.misfit if name == "flax" else subject.obstacle(name, gpu)
    for phase in (phase for phase in _PHASES if phase in subject.phases):
        count = functools.partial(_traffic, functools.partial(_program, subject, name), phase, gpu)
        row = results.skipped(reason) if reason else _or_failure(count)
        if "bytes" in row:
            row["bytes_over_least"] = row["bytes"] / subject.least_bytes()[phase]
        yield {"kind": f"{subject.kind_prefix}cost", **common, "phase": phase, **row}
    backend = "triton" if isinstance(subject, Site) and name == "default" else name  # `fuse` has no other.
    if backend not in backends.BACKENDS or reason:
        return
    if isinstance(subject, Site):
        subject = dataclasses.replace(subject, is_forced=name != "default")
    for _, call in subject.calls(gpu):
        try:
            kernels = [
                results.ok(**dataclasses.asdict(kernel), **dataclasses.asdict(kernel_stats.analyse(kernel, gpu)))
                for kernel in backends.load(backend).compiled_kernels(call)
            ]
        except Exception as error:
            kernels = [results.failed(error)]
        about = {
            "kind": f"{subject.kind_prefix}kernel",
            **common,
            "implementation": backend,
            "phase": call.region.direction or call.kind,
        }
        about |= {"merged": call.region.is_merged, "forced": subject.is_forced} if isinstance(subject, Site) else {}
        for kernel in kernels:
            yield about | {field: value for field, value in kernel.items() if field not in _INTERNAL_FIELDS}


def block_rows(config: Config | BlockConfig, names: list[str], gpu: Gpu) -> Iterator[Row]:
    values = functools.cache(lambda: models.structs(config, config.build("flax")))

    def program(variant: str, name: str) -> tuple[Forward, dict[str, Any]]:
        return config.build(variant, **selection.backend_options(name)).forward, values()

    for phase in _PHASES:
        flax: Row = {}
        for variant, name in config.field(names):
            count = functools.partial(_traffic, functools.partial(program, variant, name), phase, gpu)
            row = results.skipped(config.misfit) if config.misfit else _or_failure(count)
            flax = flax or row
            for figure in ("bytes", "temporary_bytes"):
                if figure in row and flax.get(figure):
                    row[f"{figure}_over_flax"] = row[figure] / flax[figure]
            about = {"phase": phase, "variant": variant, "implementation": name}
            yield {"kind": f"{config.kind_prefix}block_cost", **config.fields(), **about, **row}


def compile_stack(config: Config, name: str, gpu: Gpu, variant: str = "swapped") -> Row:
    """Traces and compiles a training step anew. Only the kernel compilers' own caches survive from the last one."""
    model = models.stack(config, variant, **selection.backend_options(name))
    values = models.structs(config, models.stack(config, "flax"))
    start = time.perf_counter()
    with paths.recorded() as taken:
        compiled = offline.compile_for(shapes.training_step(model.forward), values, gpu=gpu)
    seconds = time.perf_counter() - start
    built = sum(path in backends.BACKENDS for path in taken)
    built += sum(launch.call.region.is_merged for launch in noted.launches_in(compiled))
    return {"seconds": seconds, "fused_launches": len(traffic.count(compiled).kernels), "kernels_built": built}


def stack_rows(config: Config, names: list[str], gpu: Gpu) -> Iterator[Row]:
    """Each contestant's compile time. They take turns, and the fastest counts, so that the caches are warm."""
    field = [models.FLAX, *(("swapped", name) for name in names)]
    field += [("fuse", name) for name in names if name in sites.IMPLEMENTATIONS]
    turns = [
        {key: _or_failure(functools.partial(compile_stack, config, key[1], gpu, key[0])) for key in field}
        for _ in range(_COMPILE_REPEATS)
    ]
    best = {key: min((turn[key] for turn in turns), key=lambda row: row.get("seconds", 0)) for key in field}
    for (variant, name), row in best.items():
        if "seconds" in row and "seconds" in best[models.FLAX]:
            row["seconds_over_flax"] = row["seconds"] / best[models.FLAX]["seconds"]
        about = {"layers": models.STACK_LAYERS, "variant": variant, "implementation": name}
        yield {"kind": "fuse_compile" if variant == "fuse" else "compile", **config.fields(), **about, **row}


def run(chosen: Selection, gpu: Gpu, report: Report, short: bool) -> None:
    try:
        offline.devices(gpu)
    except offline.NoGpuCompilerError as error:
        raise UsageError(" ".join(str(error).split())) from error
    built_in = shapes.HEADLINE if short else shapes.WORKLOADS
    ours = [name for name in chosen.implementations or backends.BACKENDS if name != "flax"]
    try:
        for workload in report.track("cost", chosen.workloads(built_in)):
            with jax.enable_x64(workload.uses_f64):
                report.results.add(list(norm_rows(workload, "flax", gpu)))
                for variant, backend in itertools.product(chosen.in_modes(workload.case), ours):
                    report.results.add(list(norm_rows(Workload(workload.name, variant), backend, gpu)))
        if short and not chosen.operations:
            return
        for site in report.track("cost", chosen.sites()):
            with jax.enable_x64(site.uses_f64):
                for name in ("flax", *chosen.in_models):
                    report.results.add(list(norm_rows(site, name, gpu)))
        blocks, stacks = (chosen.configs(name, models.TYPICAL_SHAPE) for name in ("block", "stack"))
        blocks = [dataclasses.replace(config, api=api) for config in blocks for api in ("linen", "nnx")]
        steps: list[tuple[str, list[Any], Callable[..., Iterator[Row]]]] = [
            ("cost of a block", [*blocks, *chosen.blocks()], block_rows),
            ("compile a stack", [config for config in stacks if config.norm == "layer_norm"], stack_rows),
        ]
        for verb, configs, rows in steps:
            for config in report.track(verb, configs):
                with jax.enable_x64(config.uses_f64):
                    report.results.add(list(rows(config, chosen.in_models, gpu)))
    finally:
        report.show(*tables.costs(report.results))
