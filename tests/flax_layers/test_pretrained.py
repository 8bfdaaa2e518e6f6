"""The example, on the real model. It needs the `examples` extra, and downloads the model from Hugging Face."""

import importlib
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusednorm import fuse_norms
from fusednorm.bench import accuracy
from tests.flax_layers.support import count_norms

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def example():
    return importlib.import_module("examples.distilgpt2")  # Here, so that collecting needs no extra.


@pytest.fixture(scope="module")
def loaded(example):
    return *example.load(jnp.bfloat16), example.tokenize(example.TEXT.read_text())


def test_perplexity(example, capsys):
    example.main([])
    flax, ours, native = map(float, re.findall(r"(\d+\.\d+)  [+-]", capsys.readouterr().out))
    assert flax < 50  # A mistake in porting the weights gives thousands.
    assert ours == pytest.approx(flax, rel=0.002)
    assert native == pytest.approx(flax, rel=0.01)


def test_every_norm_is_swapped_and_only_norms_stay_in_f32(loaded):
    model, variables, tokens = loaded
    assert count_norms(fuse_norms(model).apply, variables, tokens) == {"fused": 13, "flax": 0}
    for path, leaf in jax.tree.leaves_with_path(variables):
        assert leaf.dtype == (jnp.float32 if path[-2].key.startswith("ln_") else jnp.bfloat16), path


@pytest.fixture(scope="module")
def activations(loaded):
    """The input and the parameters of each norm. The first token's row holds the model's largest outliers."""
    model, variables, tokens = loaded

    @jax.jit
    def collect(variables):
        seen = []

        def record(proceed, args, kwargs, context):
            if isinstance(context.module, nn.LayerNorm) and context.method_name == "__call__":
                parameters = context.module.variables["params"]
                seen.append({"x": args[0], "scale": parameters["scale"][None], "bias": parameters["bias"][None]})
            return proceed(*args, **kwargs)

        with nn.intercept_methods(record):
            model.apply(variables, tokens[:16])
        return seen

    return jax.device_get(collect(variables))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("promote_stats", [True, False])
def test_real_activations_through_the_interpreted_kernels(activations, dtype, promote_stats):
    assert len(activations) == 13
    assert max(np.abs(norm["x"]).max() for norm in activations) > 256  # Its square overflows f16.
    case = accuracy.Case(activations[0]["x"].shape, dtype, epsilon=1e-5, promote_stats=promote_stats)
    step = jax.jit(accuracy.step(case, implementation="triton", interpret=True))
    for index, norm in enumerate(activations):
        values = accuracy.inputs(case) | norm | {"x": norm["x"].astype(jnp.dtype(dtype))}
        errors = accuracy.errors(case, jax.device_get(step(values)), values)
        assert all(error.ok for error in errors.values()), (index, errors)
