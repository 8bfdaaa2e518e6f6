"""Flax's own transforms around the layers: the same parameters, values and gradients as around Flax's, and fused."""

import functools

import flax.linen as nn
import jax
import pytest
from flax import nnx

from fusednorm import FusedLayerNorm, FusedRMSNorm
from fusednorm.flax_layers import nnx as fused_nnx
from tests.backends import REFERENCE, TRITON
from tests.covers import VERSIONS, slow
from tests.flax_layers.support import (
    assert_close,
    assert_identical,
    count_norms,
    distinct_parameters,
    normal,
    with_gradients,
)

X = normal((3, 4, 16))
OWN_PARAMETERS = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}


def each(transforms):
    """Every transform on the reference, and a loop and a map on the kernels."""
    return pytest.mark.parametrize(
        ("name", "backend"),
        [
            pytest.param("scan of remat", REFERENCE, marks=VERSIONS, id="scan of remat"),
            *(slow(name, REFERENCE, id=name) for name in transforms if name != "scan of remat"),
            *(slow(name, TRITON, id=f"{name}, kernels") for name in ("scan of remat", "vmap over parameters")),
        ],
    )


class Step(nn.Module):
    norm: type

    @nn.compact
    def __call__(self, x, _):
        return x + self.norm()(x), None


def linen_class_in(transform, **arguments):
    return lambda module, norm, x: transform(norm.func, **arguments)(**norm.keywords)(x)


LINEN = {
    "jit": linen_class_in(nn.jit),
    "remat": linen_class_in(nn.remat, policy=jax.checkpoint_policies.nothing_saveable),
    "vmap over parameters": linen_class_in(nn.vmap, **OWN_PARAMETERS),
    "vmap over rows": linen_class_in(nn.vmap, variable_axes={"params": None}, split_rngs={"params": False}),
    "scan of remat": lambda module, norm, x: nn.scan(nn.remat(Step), length=2, **OWN_PARAMETERS)(norm)(x, None)[0],
    "vjp": lambda module, norm, x: nn.vjp(lambda layer, x: layer(x), norm(), x)[1](x**2)[1],
}


@each(LINEN)
def test_linen(name, backend):
    def model(cls, **options):
        class Model(nn.Module):
            @nn.compact
            def __call__(self, x):
                return LINEN[name](self, functools.partial(cls, **distinct_parameters("LayerNorm"), **options), x)

        return Model()

    ours, theirs = model(FusedLayerNorm, **backend), model(nn.LayerNorm)
    variables = jax.jit(ours.init)(jax.random.key(0), X)
    assert_identical(variables, jax.jit(theirs.init)(jax.random.key(0), X))
    assert count_norms(ours.apply, variables, X) == {"fused": 1, "flax": 0}
    assert_close(with_gradients(ours.apply)(variables, X), with_gradients(theirs.apply)(variables, X))


@pytest.mark.parametrize("transform", [nn.jit, nn.remat])
@pytest.mark.parametrize("residual", [None, X[::-1]], ids=["first block", "later block"])
def test_linen_transforms_pass_the_residual_on(transform, residual):
    variables = FusedRMSNorm().init(jax.random.key(0), X)
    expected = FusedRMSNorm().apply(variables, X, residual=residual)
    assert_close(transform(FusedRMSNorm)().apply(variables, X, residual=residual), expected)


def call(layer, x):
    return layer(x)


def add_call(layer, x):
    return x + layer(x)


# Whether the layer has a stack of parameters, and how to run it.
NNX = {
    "jit": (False, nnx.jit(call)),
    "remat": (False, nnx.remat(call)),
    "vmap over parameters": (True, nnx.vmap(call)),
    "vmap over rows": (False, nnx.vmap(call, in_axes=(None, 0))),
    "scan of remat": (True, nnx.scan(nnx.remat(add_call), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)),
    "grad": (False, nnx.grad(lambda layer, x: (layer(x) * x).sum(), argnums=(0, 1))),
    "cond": (False, lambda layer, x: nnx.cond(x.sum() != 0, call, lambda layer, x: x, layer, x)),
}


@each(NNX)
def test_nnx(name, backend):
    stacked, run = NNX[name]

    def model(cls, **options):
        def create(key):
            return cls(16, **distinct_parameters("RMSNorm"), **options, rngs=nnx.Rngs(key))

        key = jax.random.key(0)
        graph, state = nnx.split(nnx.vmap(create)(jax.random.split(key, 3)) if stacked else create(key))
        return state, lambda state, x: run(nnx.merge(graph, state), x)

    (state, ours), (expected, theirs) = model(fused_nnx.FusedRMSNorm, **backend), model(nnx.RMSNorm)
    assert_identical(state, expected)
    assert count_norms(ours, state, X) == {"fused": 1, "flax": 0}
    assert_close(with_gradients(ours)(state, X), with_gradients(theirs)(state, X))
