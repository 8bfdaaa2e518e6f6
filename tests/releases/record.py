"""Writes what a release's users may have stored, and the interface that they wrote against.

Run it with that release on the path: `python tests/releases/record.py tests/releases/COMMIT`.
"""

import dataclasses
import functools
import inspect
import json
import os
import pathlib
import pickle
import sys

import flax.linen as nn
import jax
import numpy as np
from flax import nnx, serialization

import fusednorm
from fusednorm.bench import cli
from fusednorm.flax_layers import nnx as fused_nnx

X = np.random.default_rng(0).standard_normal((3, 8), np.float32)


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


def _pickles():
    functions = [getattr(fusednorm, name) for name in fusednorm.__all__ if name.islower()]
    callables = {
        "function": functools.partial(fusednorm.layer_norm, epsilon=0.5),
        "nnx layer": fused_nnx.FusedRMSNorm(8, scale_offset=1.0, epsilon=0.5, rngs=nnx.Rngs(0)),
        "nnx model": fusednorm.fuse_norms(nnx.Sequential(nnx.LayerNorm(8, epsilon=0.5, rngs=nnx.Rngs(0)))),
    }
    modules = {
        "linen layer": fusednorm.FusedRMSNorm(0.5, round_before_scale=True),
        "linen model": fusednorm.fuse_norms(nn.Sequential([nn.LayerNorm(0.5)]), promote_stats=False),
    }
    results = {name: function(X) for name, function in callables.items()}
    results |= {name: module.init_with_output(jax.random.key(0), X)[0] for name, module in modules.items()}
    return {"functions": functions, "objects": callables | modules, "results": jax.device_get(results)}


def _tune():
    """Each back end's last candidate, which stands for a measured winner, and one plan that no release has had."""
    from fusednorm.bench import selection
    from fusednorm.kernels import backends, device, tuning

    choices = {}
    for operation, width in (("rms_norm", 4096), ("add_layer_norm", 768), ("layer_norm_axis0", 128)):
        for call in selection.backend_calls(selection.case_of(operation, 16384, width), device.H100).values():
            able = [name for name in backends.BACKENDS if not backends.load(name).refusal(call)]
            plans = {name: backends.load(name).candidate_plans(call)[-1] for name in able}
            choices[tuning.key(call)] = tuning.Choice("pallas" if width == 768 else None, plans)
    call = selection.backend_calls(selection.case_of("layer_norm", 16384, 512), device.H100)["forward"]
    invalid = dataclasses.asdict(backends.load("triton").plans.Plan(3, 5, 7, 4))
    tuning.save(device.H100, choices | {tuning.key(call): tuning.Choice(None, {"triton": invalid})})


if __name__ == "__main__":
    folder = pathlib.Path(sys.argv[1])
    os.environ["FUSEDNORM_TUNING_DIR"] = str(folder)
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in signatures().items())
    (folder / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (folder / "objects.pickle").write_bytes(pickle.dumps(_pickles()))
    y, variables = linen_model().init_with_output(jax.random.key(0), X)
    (folder / "checkpoint.msgpack").write_bytes(serialization.to_bytes({"variables": variables, "y": y}))
    cli.main(f"time --shape 8x128 8x256 --operation rms_norm --json {folder}/results.json".split())
    _tune()
