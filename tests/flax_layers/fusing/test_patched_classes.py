"""`fuse_norms` on classes that someone has rebound or decorated."""

import functools
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from fusednorm import fuse_norms
from tests import processes
from tests.flax_layers.support import (
    APIS,
    NORMS,
    around_one,
    assert_close,
    assert_identical,
    count_norms,
    distinct_parameters,
    layer_class,
    normal,
)

X = 3 + normal((4, 8))  # Far from zero, where the two norms differ.
KEY = jax.random.key(0)
MODULES = {"linen": nn, "nnx": nnx}


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("api", APIS)
def test_a_rebound_name_changes_nothing(api, norm, monkeypatch):
    class Subclass(layer_class(api, norm, fused=False)):
        pass

    size = {"num_features": 8, "rngs": nnx.Rngs(0)} if api == "nnx" else {}
    layers = [cls(**size, **distinct_parameters(norm)) for cls in (layer_class(api, norm, fused=False), Subclass)]

    def run(model):
        return model(X) if api == "nnx" else model.init_with_output(KEY, X)

    def fused(layer):
        model = fuse_norms(layer, round_before_scale=True)
        return run(model), count_norms(lambda: run(model)), getattr(model, "round_before_scale", None)

    before = list(map(fused, layers))
    for name in NORMS:
        monkeypatch.setattr(MODULES[api], name, layer_class(api, name, fused=True))
    for layer, (results, *about) in zip(layers, before, strict=True):
        found, *found_about = fused(layer)
        assert found_about == about and about[0] == {"fused": 1, "flax": 0}
        assert_identical(found, results)
        assert_close(found, run(layer))


REBOUND_FIRST = """
import flax.linen as nn, jax, numpy as np
from flax import nnx

x = np.float32([[1, 2, 6]])
layers = [nn.LayerNorm(), nn.RMSNorm(), *(cls(3, rngs=nnx.Rngs(0)) for cls in (nnx.LayerNorm, nnx.RMSNorm))]
for module in nn, nnx:
    for name in "LayerNorm", "RMSNorm":
        setattr(module, name, type(name, (getattr(module, name),), {}))
layers += [nn.LayerNorm(), nnx.LayerNorm(3, rngs=nnx.Rngs(0))]

from fusednorm import fuse_norms

def run(model):
    return model(x) if isinstance(model, nnx.Module) else model.init_with_output(jax.random.key(0), x)[0]

for layer in layers:
    assert "fusednorm_forward" in str(jax.make_jaxpr(lambda: run(fuse_norms(layer)))()), layer
    np.testing.assert_allclose(run(fuse_norms(layer)), run(layer), rtol=1e-5)
"""


@pytest.mark.slow
def test_names_that_were_rebound_before_the_import():
    processes.run(REBOUND_FIRST)


def with_config(cls):
    original = cls.__init__

    @functools.wraps(original)
    def init(self, *args, **kwargs):
        self.config = {"width": kwargs["width"]}
        original(self, *args, **kwargs)

    cls.__init__ = init
    return cls


@with_config
class Configured(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x):
        return nn.LayerNorm(scale_init=around_one)(nn.Dense(self.config["width"])(x))


WAYS_IN = {
    "apply": lambda convert, model, v: convert(model).apply(v, X),
    "pickle": lambda convert, model, v: pickle.loads(pickle.dumps(convert(model))).apply(v, X),
    "a bound child's clone": lambda convert, model, v: (
        convert(nn.Sequential([model])).bind({"params": {"layers_0": v["params"]}}).layers[0].unbind()[0].apply(v, X)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS_IN.values(), ids=WAYS_IN)
def test_a_wrapped_init_still_runs(way):
    model = Configured(width=4)
    variables = model.init(KEY, X)
    assert fuse_norms(model).config == model.config
    assert count_norms(lambda: way(fuse_norms, model, variables)) == {"fused": 1, "flax": 0}
    assert_close(way(fuse_norms, model, variables), model.apply(variables, X))


@pytest.mark.others
def test_a_diffusers_model():
    from diffusers import FlaxUNet2DConditionModel

    model = FlaxUNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        block_out_channels=(32,),
        layers_per_block=1,
        cross_attention_dim=8,
    )
    arguments = normal((1, 4, 4, 4)), jnp.ones(1, int), normal((1, 3, 8))
    types = jax.eval_shape(model.init, KEY, *arguments)
    variables = jax.tree.map(lambda leaf: normal(leaf.shape) / 4, types)
    fused = fuse_norms(model)
    assert fused.config.block_out_channels == (32,)
    assert count_norms(fused.apply, variables, *arguments)["fused"] == 6
    assert_close(*(jax.jit(each.apply)(variables, *arguments).sample for each in (fused, model)), 1e-4)
