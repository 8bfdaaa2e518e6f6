"""`time`, for a whole transformer block and for a decoding step, before and after the swap."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fusednorm.bench import accuracy
from fusednorm.bench.accuracy import Error, paths, periodic
from fusednorm.bench.output import results
from fusednorm.bench.output.results import Row
from fusednorm.bench.timing import measure, timers
from fusednorm.bench.timing.budget import OUT_OF_TIME, Budget
from fusednorm.bench.timing.machine import Machine
from fusednorm.bench.timing.measure import Runner
from fusednorm.bench.workloads import models, selection, shapes
from fusednorm.bench.workloads.models import Config
from fusednorm.bench.workloads.selection import Selection

CPU_SHAPE, CPU_DECODE_SHAPE = (256, 256), (1, 128)
_BOUND = 3e-2  # On the distance from Flax's block. Both round to 16 bits a dozen times.
_FLAX = ("flax", "flax")


class Job(NamedTuple):
    model: str  # "block" or "decode".
    config: Config
    wall_clock: bool  # As a user runs it: with XLA's defaults, from the call to the result.

    def __str__(self) -> str:
        name = "transformer block" if self.model == "block" else f"decoding step of {self.layers} layers"
        return f"{name} {self.config}"

    @property
    def layers(self) -> int:
        return 1 if self.model == "block" else models.DECODE_LAYERS

    @property
    def phases(self) -> tuple[str, ...]:
        return ("forward", "training") if self.model == "block" else ("forward",)

    def build(self, variant: str, **backend: Any) -> models.Model:
        return models.repeated(models.block(self.config, variant, **backend), self.layers)


@jax.jit
def _distance(found: Any, expected: Any) -> jax.Array:
    """Over a whole tree, since some gradients, such as the key bias's, are only rounding noise."""

    def squared(tree: Any) -> Any:
        return sum(jnp.sum(leaf.astype(jnp.float32) ** 2) for leaf in jax.tree.leaves(tree))

    return jnp.sqrt(squared(jax.tree.map(jnp.subtract, found, expected)) / squared(expected))


def _outcomes(job: Job, field: list[tuple[str, str]], machine: Machine, seconds: float) -> measure.Outcomes:
    x, dy = (periodic.random_like(jnp.zeros_like(job.config.x), seed) for seed in (0, 1))
    values = {"x": x, "params": job.build("flax").init(), "dy": dy}
    for phase in job.phases:
        arguments = shapes.operands(values) if phase == "forward" else values
        compiled, taken = {}, {}
        with ThreadPoolExecutor() as pool:
            for key in field:
                forward = job.build(key[0], **selection.backend_options(key[1], machine.interpret)).forward
                step = forward if phase == "forward" else shapes.training_step(forward)
                with paths.recorded() as taken[key]:
                    compiled[key] = measure.compile_later(pool, step, arguments, for_timing=not job.wall_clock)
        expected = compiled[_FLAX].result()(arguments)
        runners: dict[tuple[str, str], Runner] = {}
        outcomes = {}
        for key in field:
            try:
                runner = Runner([functools.partial(compiled[key].result(), arguments)] * 2)
                found = runner.outputs()
                errors = {name: Error(float(_distance(found[name], expected[name])), _BOUND) for name in expected}
                outcomes[key] = accuracy.verdict(errors)
                runners |= {key: runner} if outcomes[key]["status"] == "ok" else {}
            except Exception as error:
                outcomes[key] = results.failed(error)
        # One call is a sample: a block streams far more than a cache holds.
        outcomes |= measure.race(runners, 10 * machine.rotation_bytes or 1, machine, seconds)
        yield phase, {key: outcomes[key] | {"path": ", ".join(dict.fromkeys(taken[key]))} for key in field}


def rows(job: Job, chosen: Selection, machine: Machine, share: Budget) -> Iterator[list[Row]]:
    """Those of each phase in turn."""
    config = job.config
    about: Row = {"kind": "block_time"}
    if job.wall_clock:
        machine = dataclasses.replace(machine, timer=timers.wall_clock)
        about = {"kind": "wall_time", "model": job.model, "layers": job.layers}
    names = [name for name in chosen.in_models if machine.gpu or name in ("default", "xla")]
    field = [_FLAX] + [(variant, name) for name in names for variant in models.VARIANTS[1:]]

    def described(phase: str, outcomes: dict[tuple[str, str], Row]) -> list[Row]:
        found, flax = [], outcomes[_FLAX].get("microseconds")
        for (variant, name), outcome in outcomes.items():
            row = {**about, **config.fields(), "phase": phase, "variant": variant, "implementation": name}
            found.append(
                row | outcome | ({"speedup": flax / own} if flax and (own := outcome.get("microseconds")) else {})
            )
        return found

    # 12 square matrices a layer, room for two sets of one layer's gradients, and some 30 activations.
    matrices = 12 * (job.layers + 2) * config.width**2 * jnp.dtype(config.param_dtype).itemsize
    needed = matrices + 30 * config.x.size * config.x.dtype.itemsize
    reason = OUT_OF_TIME if share.spent else machine.too_large(needed)
    with jax.enable_x64("float64" in (config.dtype, config.param_dtype)):
        found = _outcomes(job, field, machine, min(share.left / 20, 2))
        yield from itertools.starmap(described, measure.every_phase(found, job.phases, field, reason))
