"""Under `fuse`, a norm of ours that forces a back end keeps it."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import fusednorm
from fusednorm import fuse, group_norm, layer_norm, report, rms_norm
from fusednorm.flax_layers.nnx import FusedLayerNorm
from fusednorm.kernels import offline
from tests.functions import count, decisions, training
from tests.kernels.fuse import support

pytestmark = support.MARKS
SLOW, VERSIONS = pytest.mark.slow, pytest.mark.versions
X, SCALE = jax.ShapeDtypeStruct((4, 4096, 1024), jnp.bfloat16), jax.ShapeDtypeStruct((1024,), jnp.float32)
MASK = np.arange(1024) < 1000


def of_nnx(x, scale, **forced):
    layer = FusedLayerNorm(1024, dtype=x.dtype, rngs=nnx.Rngs(0), **forced)
    layer.scale[...] = scale
    return layer(x)


def of_linen(x, scale, swapped=False, mask=None, **forced):
    options, variables = {"use_bias": False, "dtype": x.dtype}, {"params": {"scale": scale}}
    if not swapped:
        return fusednorm.FusedLayerNorm(**options, **forced).apply(variables, x, mask=mask)
    return fusednorm.fuse_norms(nn.LayerNorm(**options), **forced).apply(variables, x)


NORMS = {
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "add_rms_norm": lambda x, scale, **forced: sum(fusednorm.add_rms_norm(x, x * x, scale, **forced)),
    "group_norm": functools.partial(group_norm, num_groups=32, activation=nn.silu),
    "masked": functools.partial(of_linen, mask=MASK),
    "nnx": of_nnx,
    "linen": of_linen,
    "fuse_norms": functools.partial(of_linen, swapped=True),
}
TRANSFORMS = {
    "remat": jax.checkpoint,
    "vmap": lambda f: jax.vmap(f, (0, None)),
    "scan": lambda f: lambda x, scale: jax.lax.scan(lambda h, _: (f(h, scale), None), x, length=3)[0],
    "jit": jax.jit,
}


def gated(name, implementation="xla"):
    return lambda x, scale: nn.silu(NORMS[name](x, scale, implementation=implementation))


@VERSIONS
def test_a_forward_stays_and_the_norm_beside_it_is_merged():
    def function(x, y):
        return layer_norm(x, implementation="xla"), jax.nn.standardize(y)

    assert len(count(fuse(function), X, X).kernels) == 1


@pytest.mark.parametrize("name", ["layer_norm", *(pytest.param(n, marks=SLOW) for n in NORMS if n != "layer_norm")])
def test_each_kind_stays_forward_and_backward(name):
    assert count(training(fuse(gated(name))), (X, SCALE), X).kernels == []


@SLOW
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_it_stays_under_a_transform(transform):
    assert count(training(fuse(TRANSFORMS[transform](gated("layer_norm")))), (X, SCALE), X).kernels == []


@SLOW
def test_its_tangent_stays():
    assert count(fuse(lambda *primals: jax.jvp(gated("layer_norm"), primals, primals)), X, SCALE).kernels == []


@SLOW
@pytest.mark.parametrize("spec", [jax.P(None, "data"), jax.P(None, None, "data")], ids=["rows", "features"])
def test_it_stays_when_sharded(spec):
    mesh = jax.sharding.Mesh(np.array(offline.devices()), "data")
    x, scale = X.update(sharding=jax.NamedSharding(mesh, spec)), SCALE.update(sharding=jax.NamedSharding(mesh, jax.P()))
    assert count(training(fuse(gated("layer_norm"))), (x, scale), x).kernels == []


@SLOW
@pytest.mark.parametrize(
    ("name", "backend"), [("layer_norm", "triton"), ("layer_norm", "pallas"), ("group_norm", "triton")]
)
def test_a_forced_kernel_stays(name, backend):
    function = gated(name, backend)
    alone, fused = (count(training(each), (X, SCALE), X).kernels for each in (function, fuse(function)))
    assert alone and sorted(fused) == sorted(alone)


def test_a_forced_fuse_leaves_a_masked_one_too():
    with decisions() as found:
        fuse(gated("masked"), interpret=True)(np.ones((2, 1024), "f"), np.ones(1024, "f"))
    assert found == []


@VERSIONS
@pytest.mark.parametrize("name", ["rms_norm", "masked"])
def test_the_caches_key_tells_which_norm_is_forced(name):
    """These take the reference by default too, so only their scopes differ, and the key has no scopes."""

    def text(first, second):
        return offline.lower(fuse(lambda x, s: gated(name, second)(gated(name, first)(x, s), s)), X, SCALE).as_text()

    assert len({text(first, second) for first in (None, "xla") for second in (None, "xla")}) == 4


def test_the_caches_key_tells_it_of_a_backward_that_is_compiled_apart():
    def text(implementation):
        function = fuse(gated("masked", implementation))
        saved = jax.eval_shape(lambda *a: jax.vjp(function, *a)[1], X, SCALE)
        return offline.lower(lambda pull, dy: pull(dy), saved, X).as_text()

    assert text(None) != text("xla")


def test_the_caches_key_tells_where_a_mark_ends():
    def text(inside, outside):
        return offline.lower(lambda x: outside(fuse(lambda x: inside(jnp.sin(x)))(x)), X).as_text()

    assert text(jax.nn.standardize, support.as_it_is) != text(support.as_it_is, jax.nn.standardize)


@SLOW
def test_report_says_that_it_is_forced():
    (found,) = report(gated("layer_norm"), X, SCALE).norms
    assert not (found.fused or found.fused_in_inference) and "forced" in found.reason and "fusednorm" not in found.name
