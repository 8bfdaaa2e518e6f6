"""A swapped model has its twin's names, initial values, metadata and checkpoints."""

import copy
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from fusednorm import FusedLayerNorm, FusedRMSNorm
from fusednorm.flax_layers import nnx as fused_nnx
from tests.covers import VERSIONS, slow
from tests.flax_layers.support import (
    APIS,
    NORMS,
    around_one,
    assert_close,
    assert_identical,
    build,
    distinct_parameters,
    layer_class,
    normal,
)

X = normal((4, 8))


class LinenModel(nn.Module):
    fused: bool

    @nn.compact
    def __call__(self, x):
        layer_norm, rms_norm = (layer_class("linen", norm, self.fused) for norm in NORMS)
        x = layer_norm(**distinct_parameters("LayerNorm"))(nn.Dense(8)(x))
        x = nn.LayerNorm(scale_init=around_one)(x)  # Never swapped.
        x = layer_norm(use_scale=False, bias_init=around_one)(x)
        return nn.Dense(8)(rms_norm(scale_init=around_one, param_dtype=jnp.bfloat16)(x))


def make(api, fused, seed):
    """A model's parameters as plain dicts, and its output as a function of them."""
    if api == "linen":
        model = LinenModel(fused)
        return model.init(jax.random.key(seed), X), lambda variables: model.apply(variables, X)
    layer_norm, rms_norm = (layer_class("nnx", norm, fused) for norm in NORMS)
    rngs = nnx.Rngs(seed)
    graph, state = nnx.split(
        nnx.Sequential(
            layer_norm(8, **distinct_parameters("LayerNorm"), rngs=rngs),
            nnx.LayerNorm(8, scale_init=around_one, rngs=rngs),
            rms_norm(8, scale_init=around_one, param_dtype=jnp.bfloat16, rngs=rngs),
            nnx.Linear(8, 8, rngs=rngs),
        )
    )
    return nnx.to_pure_dict(state), lambda pure: nnx.merge(graph, pure)(X)


def test_unnamed_linen_layers_count_on_with_unswapped_ones():
    names = {"Dense_0", "Dense_1", "LayerNorm_0", "LayerNorm_1", "LayerNorm_2", "RMSNorm_0"}
    assert set(make("linen", True, 0)[0]["params"]) == names


@pytest.mark.versions
@pytest.mark.parametrize("api", APIS)
def test_the_same_seed_gives_the_same_model(api):
    assert_identical(make(api, True, 0)[0], make(api, False, 0)[0])


def through_bytes(saved, template, _):
    return serialization.from_bytes(template, serialization.to_bytes(saved))


def through_orbax(saved, template, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "model", saved)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "model", template)


@pytest.mark.parametrize(
    ("api", "saved_fused", "transfer"),
    [
        ("linen", True, through_bytes),
        ("nnx", False, through_bytes),
        slow("linen", False, through_orbax),
        slow("nnx", True, through_orbax),
    ],
)
def test_checkpoints_go_both_ways(api, saved_fused, transfer, tmp_path):
    saved, run_saver = make(api, saved_fused, seed=1)
    template, run_loader = make(api, not saved_fused, seed=2)
    restored = transfer(saved, template, tmp_path)
    assert_identical(restored, saved)
    assert_close(run_loader(restored), run_saver(saved))


@pytest.mark.slow
@pytest.mark.parametrize(("api", "param_dtype"), [("linen", jnp.bfloat16), ("nnx", jnp.float32)])
def test_read_only_numpy_parameters_give_the_same_bits(api, param_dtype):
    x = X.astype(jnp.bfloat16)
    options = {"param_dtype": param_dtype, "scale_offset": 1.0, **distinct_parameters("LayerNorm")}
    parameters, apply = build(api, "LayerNorm", x, **options)
    restored = jax.tree.map(lambda leaf: np.frombuffer(np.asarray(leaf).tobytes(), leaf.dtype), parameters)
    assert not any(leaf.flags.writeable for leaf in jax.tree.leaves(restored))
    expected = apply(parameters, jnp.asarray(x))
    assert_identical(apply(restored, x), expected)
    assert_identical(jax.jit(apply)(restored, x), expected)
    assert_identical(jax.jit(lambda x: apply(restored, x))(x), jax.jit(lambda x: apply(parameters, x))(x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_layers_can_be_copied_and_pickled(duplicate):
    for layer in (FusedLayerNorm(promote_stats=False), FusedRMSNorm(scale_offset=1.0)):
        assert duplicate(layer) == layer
    layer = fused_nnx.FusedRMSNorm(8, scale_offset=1.0, rngs=nnx.Rngs(0))
    assert_identical(duplicate(layer)(X), layer(X))


@pytest.mark.versions
@pytest.mark.parametrize("annotate", [nn.with_partitioning, nn.with_logical_partitioning])
def test_linen_partitioning_passes_through(annotate):
    arguments = {"scale_init": annotate(around_one, ("embed",)), "bias_init": annotate(around_one, (None,))}
    variables, ours = build("linen", "LayerNorm", X, **arguments)
    expected, theirs = build("linen", "LayerNorm", X, fused=False, **arguments)
    assert nn.get_partition_spec(variables) == {"params": {"scale": P("embed"), "bias": P(None)}}
    assert_identical(variables, expected)
    assert_close(ours(variables, X), theirs(variables, X))


@pytest.mark.slow
@pytest.mark.parametrize(
    "axis_type", [jax.sharding.AxisType.Auto, pytest.param(jax.sharding.AxisType.Explicit, marks=VERSIONS)]
)
def test_nnx_metadata_and_partitioning_pass_through(axis_type):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])
    arguments = {
        "scale_init": nnx.with_partitioning(around_one, ("model",)),
        "scale_metadata": {"decay": False},
        "bias_metadata": {"out_sharding": ("model",), "group": "norms"},
    }
    with jax.set_mesh(mesh):
        state, ours = build("nnx", "LayerNorm", X, **arguments)
        expected, theirs = build("nnx", "LayerNorm", X, fused=False, **arguments)
        x = jax.device_put(X, NamedSharding(mesh, P("data")))
        y, flax_y = jax.jit(ours)(state, x), jax.jit(theirs)(state, x)
    assert_identical(state, expected)
    assert (state["scale"].get_metadata("decay"), state["bias"].get_metadata("group")) == (False, "norms")
    assert [leaf.sharding.spec for leaf in jax.tree.leaves(state)] == [P("model")] * 2
    assert jax.typeof(y) == jax.typeof(flax_y)
    assert_close(y, flax_y)
