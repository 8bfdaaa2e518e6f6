"""Compiled for an H100, a layer with bf16 input and f32 parameters is one launch."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from fusednorm import fuse_norms
from fusednorm.kernels import compat, offline
from fusednorm.kernels.hlo import traffic
from tests.covers import slow
from tests.flax_layers.support import APIS, build

pytestmark = pytest.mark.gpu_compiler
X = jax.ShapeDtypeStruct((8, 4096, 1024), jnp.bfloat16)
TENSOR_BYTES = 2 * math.prod(X.shape)


def layer(api, norm, **arguments):
    return build(api, norm, jax.ShapeDtypeStruct((1, 1, X.shape[-1]), X.dtype), **arguments)


def assert_one_kernel(function, *arguments, tensors, backend="triton"):
    counted = traffic.count(offline.compile_for(function, *arguments))
    assert [launch.backend for launch in counted.launches] == [backend]
    assert counted.bytes <= 1.03 * tensors * TENSOR_BYTES


@pytest.mark.parametrize(
    ("api", "norm", "dtype", "tensors"),
    [
        ("linen", "LayerNorm", jnp.bfloat16, 2),
        slow("nnx", "LayerNorm", None, 3),
        slow("nnx", "RMSNorm", jnp.bfloat16, 2),
    ],
)
def test_forward(api, norm, dtype, tensors):
    parameters, apply = layer(api, norm, dtype=dtype)
    assert_one_kernel(
        apply, parameters, X, tensors=tensors, backend="triton" if norm == "LayerNorm" or compat.HAS_HOOK else None
    )


@pytest.mark.slow
@pytest.mark.parametrize("api", APIS)
def test_forward_with_every_fusion(api):
    options = {"scale_offset": 1.0, "round_before_scale": True, "residual_dtype": jnp.float32}
    parameters, apply = layer(api, "RMSNorm", dtype=jnp.bfloat16, **options)
    assert_one_kernel(lambda p, x, r: apply(p, x, residual=r), parameters, X, X, tensors=5)


@pytest.mark.slow
def test_fuse_norms():
    linen = fuse_norms(nn.Sequential([nn.jit(nn.LayerNorm)(dtype=jnp.bfloat16)]))
    assert_one_kernel(linen.apply, jax.eval_shape(linen.init, jax.random.key(0), X), X, tensors=2)
    model = fuse_norms(nnx.Sequential(nnx.LayerNorm(X.shape[-1], dtype=jnp.bfloat16, rngs=nnx.Rngs(0))))
    assert_one_kernel(lambda model, x: model(x), model, X, tensors=2)


@pytest.mark.slow
@pytest.mark.parametrize(("api", "norm"), [("linen", "RMSNorm"), ("nnx", "LayerNorm")])
def test_training_step(api, norm):
    parameters, apply = layer(api, norm, dtype=jnp.bfloat16)

    def step(parameters, x, dy):
        y, pull = jax.vjp(apply, parameters, x)
        y, dy = jax.lax.optimization_barrier((y, dy))
        return y, pull(dy)

    counted = traffic.count(offline.compile_for(step, parameters, X, X))
    assert counted.kernels == ["triton"] * 2
    assert len(counted.launches) <= 4
    assert counted.bytes <= 1.06 * 5 * TENSOR_BYTES
