"""Writes what a release's users may have stored, and the interface that they wrote against.

At that release, run `python -m tests.releases.record FOLDER`.
"""

import dataclasses
import inspect
import json
import os
import pathlib
import sys

import flax.linen as nn
import jax
from flax import serialization

import fusednorm
from fusednorm.bench import cli
from fusednorm.bench.workloads import selection
from fusednorm.bench.workloads.neighbourhoods import NEIGHBOURHOODS
from fusednorm.bench.workloads.sites import Site
from fusednorm.flax_layers import nnx as fused_nnx
from fusednorm.kernels import backends
from fusednorm.kernels.backends.planning import tuning
from fusednorm.kernels.ir import device
from tests.releases import models
from tests.releases.models import X


def signatures():
    def described(function):
        def default(value):
            return repr(value) if isinstance(value, bool | int | float | str | type | None) else type(value).__name__

        parameters = inspect.signature(function).parameters.values()
        return [[p.name, p.kind.name, None if p.default is p.empty else default(p.default)] for p in parameters]

    public = {f"{m.__name__}.{name}": getattr(m, name) for m in (fusednorm, fused_nnx) for name in m.__all__}
    public |= {f"{name}.__call__": value.__call__ for name, value in public.items() if inspect.isclass(value)}
    return {name: described(value.__init__ if inspect.isclass(value) else value) for name, value in public.items()}


def linen_model():
    return nn.Sequential([nn.Dense(8), fusednorm.FusedLayerNorm(scale_init=nn.initializers.normal(1.0))])


def _tune():
    """Each back end's last candidate, which stands for a measured winner, and one plan that no release has had."""
    choices = {}
    for operation, width in (("rms_norm", 4096), ("add_layer_norm", 768), ("layer_norm_axis0", 128)):
        for call in selection.backend_calls(selection.case_of(operation, 16384, width), device.H100).values():
            able = [name for name in backends.BACKENDS if not backends.load(name).refusal(call)]
            plans = {name: backends.candidate_plans(name, call)[-1] for name in able}
            choices[tuning.key(call)] = tuning.Choice("pallas" if width == 768 else None, plans)
    sites = [Site(name, place.shapes[0]) for name, place in NEIGHBOURHOODS.items()]
    for _, call in (found for site in sites for found in site.calls(device.H100)):
        choices[tuning.key(call)] = tuning.Choice(None, {"triton": backends.candidate_plans("triton", call)[-1]})
    call = selection.backend_calls(selection.case_of("layer_norm", 16384, 512), device.H100)["forward"]
    invalid = dataclasses.asdict(backends.load("triton").plans.Plan(3, 5, 7, 4))
    tuning.save(device.H100, choices | {tuning.key(call): tuning.Choice(None, {"triton": invalid})})


def main(folder):
    folder = pathlib.Path(folder)
    os.environ["FUSEDNORM_TUNING_DIR"] = str(folder)
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in signatures().items())
    (folder / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    models.write(folder)
    y, variables = linen_model().init_with_output(jax.random.key(0), X)
    (folder / "checkpoint.msgpack").write_bytes(serialization.to_bytes({"variables": variables, "y": y}))
    cli.main(f"time --shape 8x128 8x256 --operation rms_norm silu_after ln_mlp --json {folder}/results.json".split())
    _tune()


if __name__ == "__main__":
    main(sys.argv[1])
