"""`time`, for whole blocks and for a decoding step, before and after the swap or `fuse`."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from fusednorm.bench import accuracy
from fusednorm.bench.accuracy import paths, twins
from fusednorm.bench.output import results
from fusednorm.bench.output.results import Row
from fusednorm.bench.timing import measure
from fusednorm.bench.timing.budget import OUT_OF_TIME, Budget
from fusednorm.bench.timing.machine import Machine
from fusednorm.bench.timing.measure import Runner
from fusednorm.bench.workloads import block_models, models, selection, shapes
from fusednorm.bench.workloads.block_models import BlockConfig
from fusednorm.bench.workloads.models import FLAX, Config
from fusednorm.bench.workloads.selection import Selection
from fusednorm.kernels.tuner import timers

CPU_SHAPE, CPU_DECODE_SHAPE = (256, 256), (1, 128)


class Job(NamedTuple):
    model: str  # "block" or "decode".
    config: Config | BlockConfig
    wall_clock: bool  # As a user runs it: with XLA's defaults, from the call to the result.

    def __str__(self) -> str:
        if isinstance(self.config, BlockConfig):
            return f"{self.layers} blocks of {self.config}"
        name = "transformer block" if self.model == "block" else f"decoding step of {self.layers} layers"
        return f"{name} {self.config}"

    @property
    def layers(self) -> int:
        if isinstance(self.config, BlockConfig):
            return block_models.LAYERS
        return 1 if self.model == "block" else models.DECODE_LAYERS

    @property
    def phases(self) -> tuple[str, ...]:
        return ("forward", "training") if self.model == "block" else ("forward",)

    def build(self, variant: str, **backend: Any) -> models.Model:
        model = self.config.build(variant, **backend)
        return model if isinstance(self.config, BlockConfig) else models.repeated(model, self.layers)


def _outcomes(job: Job, field: list[tuple[str, str]], machine: Machine, seconds: float) -> measure.Outcomes:
    values = models.inputs(job.config, job.build("flax"))
    for phase in job.phases:
        compiled, taken = {}, {}
        with ThreadPoolExecutor() as pool:
            for key in field:
                forward = job.build(key[0], **selection.backend_options(key[1], machine.interpret)).forward
                step, arguments = shapes.in_phase(phase, forward, values)
                with paths.recorded() as taken[key]:
                    compiled[key] = measure.compile_later(pool, step, arguments, for_timing=not job.wall_clock)
        expected = compiled[FLAX].result()(arguments)
        runners: dict[tuple[str, str], Runner] = {}
        outcomes = {}
        for key in field:
            try:
                runner = Runner([functools.partial(compiled[key].result(), arguments)] * 2)
                outcomes[key] = accuracy.verdict(twins.errors(runner.outputs(), expected, job.config.bound))
                runners |= {key: runner} if outcomes[key]["status"] == "ok" else {}
            except Exception as error:
                outcomes[key] = results.failed(error)
        # One call is a sample: a block streams far more than a cache holds.
        outcomes |= measure.race(runners, 10 * machine.rotation_bytes or 1, machine, seconds)
        programs = {key: None if compiled[key].exception() else compiled[key].result() for key in field}
        found = {key: paths.with_merged(paths.summary(taken[key]), programs[key]) for key in field}
        yield phase, {key: outcomes[key] | {"path": found[key]} for key in field}


def rows(job: Job, chosen: Selection, machine: Machine, share: Budget) -> Iterator[list[Row]]:
    """The rows of each phase in turn."""
    config = job.config
    about: Row = {"kind": f"{config.kind_prefix}block_time"}
    if job.wall_clock:
        machine = dataclasses.replace(machine, timer=timers.wall_clock)
        about = {"kind": "wall_time", "model": job.model, "layers": job.layers}
    names = [name for name in chosen.in_models if machine.gpu or name in ("default", "xla")]
    field = config.field(names)

    def described(phase: str, outcomes: dict[tuple[str, str], Row]) -> list[Row]:
        found, flax = [], outcomes[FLAX].get("microseconds")
        for (variant, name), outcome in outcomes.items():
            row = {**about, **config.fields(), "phase": phase, "variant": variant, "implementation": name}
            found.append(
                row | outcome | ({"speedup": flax / own} if flax and (own := outcome.get("microseconds")) else {})
            )
        return found

    reason = OUT_OF_TIME if share.spent else config.misfit or machine.too_large(config.needed_bytes(job.layers))
    with jax.enable_x64(config.uses_f64):
        found = _outcomes(job, field, machine, min(share.left / 20, 2))
        yield from itertools.starmap(described, measure.every_phase(found, job.phases, field, reason))
