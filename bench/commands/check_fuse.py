"""`check`, for `fuse`: which neighbourhoods and blocks to run, and what to hold them to."""

import dataclasses
from collections.abc import Callable
from concurrent.futures import Executor

import jax

from fusednorm.bench.accuracy import Error, paths, twins
from fusednorm.bench.output import results
from fusednorm.bench.output.results import Row
from fusednorm.bench.timing import measure
from fusednorm.bench.timing.machine import Machine
from fusednorm.bench.workloads import block_models, models, selection, shapes, sites
from fusednorm.bench.workloads.block_models import BlockConfig
from fusednorm.bench.workloads.selection import Selection
from fusednorm.bench.workloads.sites import Site
from fusednorm.kernels.ir import device

Started = tuple[Row, Callable[[], dict[str, Error]] | None]  # Its row, and what completes that by running it.
UNFUSED = "fuse left it to XLA, so there is nothing to check; the fusednorm logger says why"


def cases(chosen: Selection, machine: Machine) -> dict[str, Site | BlockConfig]:
    """By label. On a GPU the small ones come first, so that a short budget still meets every neighbourhood."""
    small = [dataclasses.replace(site, hard=True) for site in chosen.sites(small=True)]
    large = [] if machine.interpret or chosen.shapes else chosen.sites()
    return {
        **{f"neighbourhood: {site}": site for site in small + large},
        **{f"block: {config}": config for config in chosen.blocks(small=True)},
    }


def _start_site(site: Site, name: str, machine: Machine, pool: Executor) -> Started:
    if reason := site.obstacle(name, machine.gpu or device.INTERPRETED) or machine.too_large(site.timing_bytes()):
        return results.skipped(reason), None
    step = site.step(**selection.backend_options(name, machine.interpret))
    with paths.recorded() as taken:
        compiled = measure.compile_later(pool, step, site.structs(), for_timing=False)
    inputs = site.inputs()
    row = {"path": paths.summary(taken)}

    def errors() -> dict[str, Error]:
        row["path"] = paths.with_merged(row["path"], compiled.result())
        return inputs.errors(compiled.result()(inputs.on_device()))

    return row, errors


def _start_block(config: BlockConfig, name: str, machine: Machine, pool: Executor) -> Started:
    unforced = sites.obstacle_to_forcing(machine.gpu or device.INTERPRETED) if name != "default" else None
    if reason := config.misfit or unforced or machine.too_large(config.needed_bytes(block_models.LAYERS)):
        return results.skipped(reason), None
    flax, fused = config.build("flax"), config.build("fuse", **selection.backend_options(name, machine.interpret))
    types = models.structs(config, flax)
    with paths.recorded() as taken:
        steps = [
            measure.compile_later(pool, shapes.training_step(m.forward), types, for_timing=False) for m in (fused, flax)
        ]

    row = {"path": paths.summary(taken)}

    def errors() -> dict[str, Error]:
        row["path"] = paths.with_merged(row["path"], steps[0].result())
        values = models.inputs(config, flax)
        found, expected = (step.result()(values) for step in steps)
        return twins.errors(found, expected, config.bound)

    return row, errors


def start(case: Site | BlockConfig, name: str, machine: Machine, pool: Executor) -> Started:
    """Lowers it now, and leaves XLA's part to the pool."""
    if name not in sites.IMPLEMENTATIONS:
        return results.skipped(sites.ONLY_TRITON), None
    with jax.enable_x64(case.uses_f64):
        if isinstance(case, Site):
            return _start_site(case, name, machine, pool)
        return _start_block(case, name, machine, pool)
