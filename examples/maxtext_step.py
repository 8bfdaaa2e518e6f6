"""MaxText's own training step, unedited, compiled for eight H100s that need not be there.

    python -m examples.maxtext_step llama qwen3

It prints a line of JSON for each configuration, with the counts before and after `fuse`. Its packages are in
`.ci/versions/others.txt`. Give it a process of its own: it mocks cloud clients, and replaces cuDNN's attention.
"""

import dataclasses
import importlib.abc
import importlib.machinery
import json
import os
import pathlib
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from jax._src.cudnn import fused_attention_stablehlo
from jax.ad_checkpoint import checkpoint_name

from fusednorm import fuse
from fusednorm.kernels import offline
from fusednorm.kernels.hlo import traffic
from fusednorm.kernels.offline import attention
from fusednorm.kernels.report.figures import Counts

barrier = jax.lax.optimization_barrier
CONFIGURATIONS = {
    "llama": {},
    "llama-explicit": dict(shard_mode="explicit"),
    "llama-tensor": dict(ici_fsdp_parallelism=2, ici_tensor_parallelism=4),
    "llama-sequence": dict(ici_fsdp_parallelism=2, ici_tensor_sequence_parallelism=4),
    "qwen3": dict(model_name="qwen3-8b"),
}
_BASE = dict(
    model_name="llama3-8b",
    override_model_config=True,
    base_num_decoder_layers=2,
    vocab_size=32768,
    per_device_batch_size=2,
    max_target_length=4096,
    attention="cudnn_flash_jax",
    remat_policy="minimal_with_context",
    packing=False,
    hardware="gpu",
    compile_topology="a3",
    compile_topology_num_slices=1,
    dataset_type="synthetic",
    run_name="count",
    log_config=False,
    skip_jax_distributed_system=True,
    enable_checkpointing=False,
    enable_goodput_recording=False,
    monitor_goodput=False,
)


class Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Mocks the packages that a step imports but never calls: data loading, logging and cloud clients."""

    def __init__(self, names: str) -> None:
        self.prefixes = tuple(f"{name}." for name in names.split())

    def find_spec(self, name: str, *_: Any) -> Any:
        return (
            importlib.machinery.ModuleSpec(name, self, is_package=True)
            if f"{name}.".startswith(self.prefixes)
            else None
        )

    def create_module(self, spec: Any) -> Any:
        return mock.MagicMock(__name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module: Any) -> None:
        pass


@jax.custom_vjp
def _attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """A stand-in for cuDNN's, which needs a GPU. It is as opaque, with the same operands and residuals."""
    q, k, v = barrier((q, k, v))
    pairs = jnp.repeat(k * v, q.shape[2] // k.shape[2], 2)
    with attention.counted(attention.keys_seen(k.shape[1], is_causal=True)):
        return barrier(q * pairs)


def _forward(q: jax.Array, k: jax.Array, v: jax.Array) -> Any:
    out = checkpoint_name(_attention(q, k, v), "context")
    return out, (q, k, v, out)


def _backward(saved: Any, cotangent: jax.Array) -> Any:
    (q, k, v, out), cotangent = barrier((saved, cotangent))
    with attention.counted(attention.keys_seen(k.shape[1], is_causal=True), is_backward=True):
        product = q * out
    return barrier((product * cotangent, k * k, v * v))


def _attention_with_statistics(q: jax.Array, k: jax.Array, v: jax.Array, **_: Any) -> Any:
    out = _attention(q, k, v)
    return out, jax.lax.stop_gradient(out[..., 0]).swapaxes(1, 2)


_attention.defvjp(_forward, _backward)
fused_attention_stablehlo.dot_product_attention = _attention_with_statistics
os.environ["DECOUPLE_GCLOUD"] = "TRUE"
sys.meta_path.insert(
    0,
    Absent(
        "maxtext.common.grain_utility maxtext.input_pipeline pathwaysutils grain tensorboardX "
        "cloud_accelerator_diagnostics tokamax drjax google.cloud.storage datasets tensorflow_datasets "
        "sentencepiece tiktoken array_record ml_goodput_measurement tensorflow_text"
    ),
)


def compiled_step(devices: Sequence[Any], wrap: Callable[..., Any] = lambda loss: loss, **options: Any) -> Any:
    """MaxText's step with those `options`, and with `wrap` round its loss function, as a user would put `fuse`."""
    from maxtext.configs import pyconfig
    from maxtext.trainers.pre_train import train, train_compile
    from maxtext.utils import maxtext_utils, sharding

    folder = tempfile.mkdtemp()
    options = _BASE | dict(base_output_directory=folder, jax_cache_dir=folder) | options
    base = pathlib.Path(pyconfig.__file__).with_name("base.yml")
    config = pyconfig.initialize(["", str(base), *(f"{name}={value}" for name, value in options.items())])
    jax.config.update("jax_enable_compilation_cache", False)
    jax.config.update("jax_remove_size_one_mesh_axis_from_type", config.remove_size_one_mesh_axis_from_type)
    kind = jax.sharding.AxisType.Explicit if options.get("shard_mode") == "explicit" else jax.sharding.AxisType.Auto
    mesh = jax.sharding.Mesh(
        np.reshape(devices, config.ici_parallelism), config.mesh_axes, (kind,) * len(config.mesh_axes)
    )
    arguments, _, state, _, model = train_compile.get_shaped_inputs(mesh, config)
    parameters, state = sharding.maybe_update_params_sharding_with_opt(config, state)
    state = sharding.build_zero1_input_state_mesh_shardings(config, state, parameters)
    step, inputs, outputs, static, donated = maxtext_utils.get_functional_train_with_signature(
        train.train_step, sharding.get_input_data_sharding(config, mesh), state, model, config, parameters
    )
    step = jax.jit(step, in_shardings=inputs, out_shardings=outputs, static_argnums=static, donate_argnums=donated)
    wrapping = mock.patch.object(train, "loss_fn", wrap(train.loss_fn))
    with (
        wrapping,
        jax.default_device(devices[0]),
        jax.set_mesh(mesh),
        linen.logical_axis_rules(config.logical_axis_rules),
    ):
        lowered = step.lower(*arguments)
    return lowered.compile()


def main(names: Sequence[str]) -> None:
    for name in names:
        found = {}
        for label, wrap in (("before", lambda loss: loss), ("after", fuse)):
            counted = traffic.count(compiled_step(offline.devices(), wrap, **CONFIGURATIONS[name]))
            found[label] = dataclasses.asdict(Counts.of(counted)) | {"kinds": sorted(counted.collectives)}
        print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or list(CONFIGURATIONS))
