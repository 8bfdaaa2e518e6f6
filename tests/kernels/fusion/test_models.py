"""Whole blocks and other people's models under the rewriter, counted for an H100."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from fusednorm import fuse, fuse_norms
from fusednorm.bench.accuracy import paths
from fusednorm.bench.workloads import blocks
from fusednorm.kernels import offline
from tests.flax_layers.support import equations
from tests.kernels.fusion import others
from tests.kernels.fusion.support import (
    INTERPRETED,
    assert_close,
    before_and_after,
    check,
    count,
    normal,
    rms,
    run_on_kernels,
    training,
    with_gradients,
)

pytestmark = [pytest.mark.gpu_compiler, pytest.mark.usefixtures("rewriter")]
SLOW = pytest.mark.slow
TARGETS = dict(gpt2=0.99, llama=0.975, qwen3=0.89, gemma3=0.85, mamba2=0.78, dit=1.0, dreamer=0.76, ln_mlp=0.67)


def stack(name, shape=(8, 2048, 2048), depth=2):
    model, x = blocks.Stack(name, depth), jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    return model, jax.eval_shape(model.init, jax.random.key(0), x), x


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("ln_mlp", (8, 2048, 2048)),
        *(pytest.param(name, (8, 2048, 2048), marks=SLOW) for name in ("llama", "qwen3", "mamba2", "dit")),
        *(pytest.param(name, (4, 4096, 4096), marks=SLOW) for name in ("gpt2", "gemma3", "dreamer")),
    ],
    ids=str,
)
@pytest.mark.sweep
def test_blocks_meet_their_targets(name, shape):
    model, *arguments = stack(name, shape)
    inference, step = before_and_after(model.apply, *arguments)
    assert inference[1].bytes <= 1.005 * inference[0].bytes
    assert step[1].bytes <= TARGETS[name] * step[0].bytes
    assert all(after.temporary_bytes <= 1.1 * before.temporary_bytes for before, after in (inference, step))


@SLOW
def test_our_own_layers_join_regions_too():
    model, *arguments = stack("gemma3")
    ours, theirs = (count(training(fuse(m.apply)), arguments, arguments[1]) for m in (fuse_norms(model), model))
    assert ours.kernels == theirs.kernels and ours.bytes <= 1.005 * theirs.bytes


def test_48_layers_share_their_kernels():
    model, *arguments = stack("dreamer", (2, 512, 512), depth=48)
    with paths.recorded() as taken:
        lowered = offline.lower(training(fuse(model.apply)), arguments, arguments[1])
    assert taken == ["triton"] * 2 and lowered.as_text().count("triton_kernel_call") == 96


@pytest.mark.parametrize(
    ("name", "kind"), [pytest.param("gemma3", AxisType.Auto, marks=SLOW), ("dreamer", AxisType.Explicit)], ids=str
)
def test_rows_on_eight_gpus_add_no_collective(name, kind):
    model, parameters, x = stack(name, (16, 1024, 1024), depth=1)
    mesh = jax.sharding.Mesh(np.array(offline.devices()), "rows", (kind,))
    parameters = jax.tree.map(lambda leaf: leaf.update(sharding=NamedSharding(mesh, P())), parameters)
    x = x.update(sharding=NamedSharding(mesh, P("rows")))
    with jax.set_mesh(mesh):
        before, after = (count(training(f), (parameters, x), x) for f in (model.apply, fuse(model.apply)))
    assert after.kernels and set(after.collectives) == {"all-reduce"}
    assert len(after.collectives) <= len(before.collectives) and after.bytes < before.bytes


@pytest.mark.parametrize("stacked", ["kbsnh", pytest.param("bsknh", marks=SLOW)])
def test_a_window_into_a_stack_adds_no_collective(stacked):
    def function(x, w):
        k, v = jnp.unstack(jnp.einsum(f"bsd,kdnh->{stacked}", x, w), axis=stacked.index("k"))
        return jax.nn.standardize(k), v

    mesh = jax.sharding.Mesh(np.reshape(offline.devices(), (4, 2)), ("data", "model"))
    x, w, y = (
        jax.ShapeDtypeStruct(shape, "bfloat16", sharding=NamedSharding(mesh, P(*spec)))
        for shape, spec in (
            ((8, 512, 256), ["data"]),
            ((2, 256, 4, 128), [None, None, "model"]),
            ((8, 512, 4, 128), ["data", None, "model"]),
        )
    )
    with jax.set_mesh(mesh):
        before, after = (count(training(f), (x, w), (y, y)) for f in (function, fuse(function)))
    assert after.kernels and after.collectives == before.collectives
    small = normal(2, 3, 8), normal(2, 8, 2, 16)
    (op,) = (e.params["op"] for e in equations(fuse(function, **INTERPRETED), *small) if "op" in e.params)
    assert op.operands[0].window.whole == 2
    check(function, *small)


def qk(qkv, scale, table):
    q, k, v = (part.reshape(8, 4, 2, 16) for part in jnp.split(qkv, 3, -1))
    a, b = jnp.split(rms(q, scale), 2, -1)
    return jnp.concatenate([a * table - b, b * table + a], -1), jax.nn.silu(rms(k + 1, scale * 2)) + v


@pytest.mark.versions
@pytest.mark.parametrize("style", ["auto", "explicit", "manual", "partly manual", "fuse inside"])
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
        got = run_on_kernels(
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


def test_a_split_row_falls_back_to_the_reference(monkeypatch):
    def function(x, scale):
        y = jax.nn.standardize(x) * scale
        return y / jnp.abs(y).max(-1, keepdims=True)

    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (4, 2)), ("data", "model"), (AxisType.Auto,) * 2)
    arguments = jax.device_put(normal(8, 16), NamedSharding(mesh, P("data", "model"))), normal(16)
    lowered = jax.jit(with_gradients(fuse(function, **INTERPRETED))).lower(*arguments)
    monkeypatch.setattr("fusednorm.kernels.ir.spec.Spec.needs_kernel", False)
    with paths.recorded() as taken:
        got = lowered.compile()(*arguments)
    assert set(taken) == {"xla"}
    assert_close(got, with_gradients(function)(*arguments))


@pytest.mark.others
@pytest.mark.parametrize("build", others.MODELS.values(), ids=others.MODELS)
def test_other_peoples_models_give_the_same_values(build):
    model = build(2, 5, 64, jnp.float32)
    arguments = jax.jit(model.init)()
    got = run_on_kernels(with_gradients(fuse(model.apply, **INTERPRETED)), *arguments)
    assert_close(got, jax.jit(with_gradients(model.apply))(*arguments), 1e-4, floor=1e-2)  # A key's bias has none.


@pytest.mark.others
@pytest.mark.parametrize("build", others.MODELS.values(), ids=others.MODELS)
@pytest.mark.sweep
def test_other_peoples_models_move_fewer_bytes(build):
    model = build(16, 512, 1024, jnp.bfloat16)
    inference, step = before_and_after(model.apply, *jax.eval_shape(model.init))
    assert step[1].kernels == ["triton"] * 2 * model.norms
    assert step[1].bytes < step[0].bytes and inference[1].bytes <= 1.005 * inference[0].bytes


@pytest.mark.others
@pytest.mark.parametrize("build", [others.unet_block, others.vae_block])
def test_diffusers_blocks_give_the_same_values(build):
    model = build((2, 5, 7, 64), 96, jnp.float32)
    arguments = jax.jit(model.init)()
    got = run_on_kernels(with_gradients(fuse(model.apply, **INTERPRETED)), *arguments)
    assert_close(got, jax.jit(with_gradients(model.apply))(*arguments), 1e-4, floor=1e-2)


@pytest.mark.others
@pytest.mark.parametrize(
    ("build", "shape", "channels", "dtype"),
    [
        (others.unet_block, (8, 64, 64, 320), 320, jnp.bfloat16),
        (others.unet_block, (8, 32, 32, 640), 1280, jnp.float32),
        (others.vae_block, (2, 256, 256, 128), 128, jnp.bfloat16),
    ],
)
@pytest.mark.sweep
def test_diffusers_blocks_move_fewer_bytes(build, shape, channels, dtype):
    model = build(shape, channels, dtype)
    inference, step = before_and_after(model.apply, *jax.eval_shape(model.init))
    assert step[1].kernels == ["triton"] * 6 * model.norms
    assert step[1].bytes < step[0].bytes and inference[1].bytes <= inference[0].bytes
