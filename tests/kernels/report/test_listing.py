"""`report` lists every spelling of a norm with its neighbours, and nothing that only looks like one."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import fusednorm
from fusednorm.bench.workloads.neighbourhoods import NEIGHBOURHOODS
from fusednorm.kernels.report.listing import names
from fusednorm.kernels.report.listing.tagging import Tagging
from tests.functions import normal, rms

pytestmark = pytest.mark.versions  # They depend on the primitives that JAX's functions trace to.
X, SCALE = normal(2, 3, 24) + 0.5, normal(24)
KEEP = dict(axis=-1, keepdims=True)


def listed(function, *arguments):
    return Tagging(jax.make_jaxpr(function)(*arguments)).norms


def flax(layer):
    return lambda x, scale: layer.apply({"params": {"scale": scale}}, x)


RMS = {
    "flax": flax(nn.RMSNorm()),
    "rsqrt": rms,
    "division": lambda x, s: s * (x / jnp.sqrt(jnp.square(x).mean(**KEEP) + 1e-6)),
    "reciprocal": lambda x, s: x * jnp.reciprocal(jnp.sqrt((x**2).mean(**KEEP))) * (1 + s),
    "power": lambda x, s: x * (jnp.power(x, 2.0).mean(**KEEP) + 1e-6) ** -0.5 * s,
    "epsilon outside": lambda x, s: x / (jnp.sqrt((x * x).mean(-1))[..., None] + 0.1) * s,
    "clamped L2": lambda x, s: x / jnp.maximum(jnp.linalg.norm(x, **KEEP), 5.0) * s,
    "stop_gradient": lambda x, s: x * lax.stop_gradient(lax.rsqrt((x * x).sum(**KEEP))) * s,
    "scale first": lambda x, s: (x * s) * lax.rsqrt((x * x / 24).sum(**KEEP)),
    "magnitude": lambda x, s: x * lax.rsqrt((jnp.abs(x) ** 2).mean(**KEEP)) * s,
    "einsum": lambda x, s: x * lax.rsqrt(jnp.einsum("...d,...d->...", x, x) / 24)[..., None] * s,
    "vecdot": lambda x, s: x / jnp.sqrt(jnp.vecdot(x, x))[..., None] * s,
    "logarithm": lambda x, s: x * jnp.exp(-0.5 * jnp.log((x * x).mean(**KEEP))) * s,
    "ours": lambda x, s: fusednorm.rms_norm(x, s, scale_offset=1.0) + 1,
}
LAYER = {
    "flax": flax(nn.LayerNorm(use_bias=False)),
    "flax, two passes": flax(nn.LayerNorm(use_bias=False, use_fast_variance=False)),
    "flax, masked": lambda x, s: nn.LayerNorm(use_bias=False).apply({"params": {"scale": s}}, x, mask=SCALE > -1),
    "var": lambda x, s: (x - x.mean(**KEEP)) * lax.rsqrt(x.var(**KEEP) + 1e-5) * s,
    "unbiased std": lambda x, s: (x - x.mean(**KEEP)) / (x.std(ddof=1, **KEEP) + 1e-3) * s,
    "standardize": lambda x, s: jax.nn.standardize(x) * s,
    "middle axis": lambda x, s: jax.nn.standardize(x, 1) * s,
    "two axes": lambda x, s: jax.nn.standardize(x, (1, 2)) * s,
    "ours": lambda x, s: fusednorm.layer_norm(x, s, s) + 1,
}
LAYER["under vmap"] = jax.vmap(jax.vmap(lambda x, s: (x - x.mean()) / x.std() * s, (0, None)), (1, None), 1)


@pytest.mark.parametrize(
    ("kind", "function"),
    [pytest.param(k, f, id=f"{k}: {n}") for k, fs in (("rms_norm", RMS), ("layer_norm", LAYER)) for n, f in fs.items()],
)
def test_spellings(kind, function):
    assert [(norm.kind, norm.neighbours) for norm in listed(function, X, SCALE)] == [(kind, ())]


NEAR_MISSES = {
    "softmax": lambda x: jax.nn.softmax(x * x),
    "L1": lambda x: x / jnp.abs(x).sum(**KEEP),
    "no root": lambda x: x / (x * x).sum(**KEEP),
    "cubes": lambda x: x * lax.rsqrt(jnp.abs((x**3).sum(**KEEP))),
    "another array": lambda x: jnp.cumsum(x, 1) * lax.rsqrt((x * x).sum(**KEEP)),
    "root added": lambda x: x + jnp.sqrt((x * x).sum(**KEEP)),
    "a length": lambda x: jnp.linalg.norm(x, axis=-1),
    "a dot product": lambda x: x * lax.rsqrt(jnp.abs((x * x[::-1]).sum(**KEEP))),
}


@pytest.mark.parametrize("function", NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_a_near_miss_is_not_listed(function):
    assert listed(function, X) == []


NEIGHBOURS = {
    "casts": [()],
    "silu_after": [("silu",)],
    "exact_gelu_after": [("gelu",)],
    "gate_before": [("silu", "gate")],
    "dropout_add": [("mask", "add")],
    "two_norms": [("add",), ("add",)],
    "rope_halves": [("rotate",)],
    "fp8_result": [("fp8",)],
    "group_silu": [("silu",)],
}


@pytest.mark.parametrize("name", NEIGHBOURS)
def test_neighbours(name):
    place = NEIGHBOURHOODS[name]
    found = listed(lambda arrays: place.function(**arrays), place.types_at(place.small_shape))
    assert [norm.neighbours for norm in found] == NEIGHBOURS[name]


def test_a_residual_stream_is_not_followed_past_another_norm():
    def function(x, z):
        h = jnp.tanh(x)
        h = h + lax.optimization_barrier(rms(h))
        return rms(h)

    assert [norm.neighbours for norm in listed(function, X, X)] == [("tanh",), ("add",)]


def test_our_own_norms_are_named_after_the_users_lines():
    def function(x):
        y = fusednorm.layer_norm(x)
        return fusednorm.layer_norm(lax.optimization_barrier(y))

    first, second = listed(function, X)
    assert first.name.startswith("test_listing.py:") and first.name != second.name


def test_a_scope_with_a_transforms_name_is_only_a_name():
    assert [norm.name for norm in listed(jax.named_scope("transpose(x)")(rms), X)] == ["transpose(x)"]


def test_an_empty_batch_has_no_norm():
    assert listed(rms, X[:0]) == []


def test_names():
    def named(*places):
        return names.names([names.Place(path, tuple(lines.split())) for path, lines in places])

    assert named(("a", "x y"), ("b", "x y"), ("", "x y")) == ["a", "b", "x"]
    assert named(("", "norm one main"), ("", "norm two main"), ("", "norm two other")) == ["one", "two #1", "two #2"]
    assert named(("shared", "x one"), ("shared", "x two")) == ["shared at one", "shared at two"]
