"""Sharded functions and other people's models keep their values under an interpreted `fuse`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from fusednorm import fuse
from tests.functions import INTERPRETED, assert_close, merged, normal, rms, with_gradients
from tests.kernels.fuse import others
from tests.kernels.fuse.support import MARKS, tiers

pytestmark = MARKS


def qk(qkv, scale, table):
    q, k, v = (part.reshape(8, 4, 2, 16) for part in jnp.split(qkv, 3, -1))
    a, b = jnp.split(rms(q, scale), 2, -1)
    return jnp.concatenate([a * table - b, b * table + a], -1), jax.nn.silu(rms(k + 1, scale * 2)) + v


STYLES = ("auto", "explicit", "manual", "partly manual", "fuse inside")


@pytest.mark.parametrize("style", tiers(STYLES, quick=["auto"], versions=["explicit", "fuse inside"]))
def test_sharded_values(style):
    kind = AxisType.Explicit if style == "explicit" else AxisType.Auto
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (4, 2)), ("data", "model"), (kind, kind))
    arguments = normal(8, 4, 96), normal(16), normal(8)

    def local(qkv, scale, table):
        return qk(jnp.tile(qkv, (8 // len(qkv), 1, 1)), scale, table)[1][: len(qkv)] + rms(qkv[..., None, :16], scale)

    function = qk if style in ("auto", "explicit") else local
    names = {"data"} if style == "partly manual" else {"data", "model"}
    mapped = jax.shard_map(mesh=mesh, in_specs=(P("data"), P(), P()), out_specs=P("data"), axis_names=names)
    fused = mapped(fuse(local, **INTERPRETED)) if style == "fuse inside" else None
    function = function if function is qk else mapped(local)
    with jax.set_mesh(mesh):
        placed = jax.device_put(arguments, (P("data"), P(), P()))
        got = merged(
            jax.grad(
                lambda *a: sum((y**3).sum() for y in jax.tree.leaves((fused or fuse(function, **INTERPRETED))(*a))),
                (0, 1, 2),
            ),
            *placed,
        )
        want = jax.jit(jax.grad(lambda *a: sum((y**3).sum() for y in jax.tree.leaves(function(*a))), (0, 1, 2)))(
            *placed
        )
    assert_close(got, want)
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want)


@pytest.mark.slow
def test_a_row_that_is_split_over_devices():
    def function(x, scale):
        y = jax.nn.standardize(x) * scale
        return y / jnp.abs(y).max(-1, keepdims=True)

    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("data", "model"), (AxisType.Explicit,) * 2)
    x, scale = normal(8, 16), normal(16)
    with jax.set_mesh(mesh):
        got = merged(fuse(function, **INTERPRETED), *jax.device_put((x, scale), (P("data", "model"), P("model"))))
    assert_close(got, function(x, scale))
    assert got.sharding.spec == P("data", "model")


@pytest.mark.others
@pytest.mark.parametrize("build", others.MODELS.values(), ids=others.MODELS)
def test_other_peoples_models_give_the_same_values(build):
    model = build(2, 5, 64, jnp.float32)
    arguments = jax.jit(model.init)()
    got = merged(fuse(with_gradients(model.apply), **INTERPRETED), *arguments)
    assert_close(got, jax.jit(with_gradients(model.apply))(*arguments), 1e-4, floor=1e-2)  # A key's bias has none.


@pytest.mark.others
@pytest.mark.parametrize("build", [others.unet_block, others.vae_block])
def test_diffusers_blocks_give_the_same_values(build):
    model = build((2, 5, 7, 64), 96, jnp.float32)
    arguments = jax.jit(model.init)()
    got = merged(fuse(with_gradients(model.apply), **INTERPRETED), *arguments)
    assert_close(got, jax.jit(with_gradients(model.apply))(*arguments), 1e-4, floor=1e-2)
