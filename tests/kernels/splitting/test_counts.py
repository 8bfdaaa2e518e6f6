"""Split reductions, counted for an H100."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import fusednorm
from fusednorm.bench.workloads import shapes
from fusednorm.kernels import backends, offline
from fusednorm.kernels.backends import triton as triton_backend
from fusednorm.kernels.ir.device import H100
from tests.kernels.fusion.support import count, training

pytestmark = [pytest.mark.gpu_compiler, pytest.mark.usefixtures("rewriter")]
SLOW, BF16 = pytest.mark.slow, jnp.bfloat16


def flax_with_silu(variables, x):
    return nn.silu(nn.GroupNorm(dtype=BF16).apply(variables, x))


WAYS = {"layer": fusednorm.FusedGroupNorm(dtype=BF16, activation=nn.silu).apply, "fuse": fusednorm.fuse(flax_with_silu)}
each_way = pytest.mark.parametrize(
    "function", [pytest.param(f, id=n, marks=[SLOW] * (n == "layer")) for n, f in WAYS.items()]
)
IMAGES = [(8, 64, 64, 640), (8, 32, 32, 1280), (1, 1024, 1024, 128), (3, 97, 61, 960)]


def arguments_of(layer, shape):
    x = jax.ShapeDtypeStruct(shape, BF16)
    return jax.eval_shape(layer.init, jax.random.key(0), x), x


def both_phases(function, arguments):
    return count(function, *arguments), count(training(function), arguments, arguments[1])


@each_way
@pytest.mark.parametrize("shape", [(8, 128, 128, 320), *(pytest.param(s, marks=SLOW) for s in IMAGES)], ids=str)
@pytest.mark.sweep
def test_group_norm_with_silu(function, shape):
    arguments, tensor = arguments_of(nn.GroupNorm(), shape), 2 * np.prod(shape)
    forward, step = both_phases(function, arguments)
    assert len(forward.launches) == len(forward.kernels) == 3 and 3 <= forward.bytes / tensor <= 3.1
    assert len(step.launches) <= 8 and len(step.kernels) == 6 and 8 <= step.bytes / tensor <= 8.25
    with jax.default_device(offline.devices()[0]):
        calls = shapes.calls_in(jax.make_jaxpr(training(function))(arguments, arguments[1]), H100)
    kernels = [kernel for call in calls for kernel in triton_backend.compiled_kernels(backends.at_full_width(call))]
    assert [kernel.spilled_bytes for kernel in kernels] == [0] * 6


@pytest.mark.parametrize(
    ("norm", "shape", "axes", "features"),
    [
        pytest.param("LayerNorm", (4, 128, 128, 128), (1, 2), -1, marks=SLOW),
        pytest.param("RMSNorm", (4, 128, 128, 128), (1, 2), -1, marks=SLOW),
        pytest.param("LayerNorm", (4, 128, 128, 128), (1, 2, 3), -1, marks=SLOW),
        pytest.param("LayerNorm", (16, 32, 32, 128), (1, 2, 3), (1, 2, 3), marks=SLOW),
        pytest.param("LayerNorm", (4, 128, 128, 128), (2, 3), 1, marks=SLOW),
        pytest.param("LayerNorm", (64, 16, 16, 128), (1, 2, 3), (1, 2, 3), marks=SLOW),
        pytest.param("LayerNorm", (8, 65536), -1, -1, marks=SLOW),
        pytest.param("RMSNorm", (16, 2**21), -1, -1, marks=SLOW),
    ],
    ids=str,
)
@pytest.mark.sweep
def test_huge_rows_move_no_more_than_flax(norm, shape, axes, features):
    options = dict(dtype=BF16, reduction_axes=axes, feature_axes=features)
    flax, ours = getattr(nn, norm)(**options), getattr(fusednorm, f"Fused{norm}")(**options)
    arguments = arguments_of(flax, shape)
    before = both_phases(flax.apply, arguments)
    for function in (ours.apply, fusednorm.fuse(flax.apply)):
        after = both_phases(function, arguments)
        assert after[1].kernels and all(a.bytes <= 1.03 * b.bytes for a, b in zip(after, before, strict=True))


@pytest.mark.parametrize(
    ("way", "side", "kernels"),
    [("fuse", 7, 0), ("layer", 2, 0), pytest.param("layer", 7, 6, marks=SLOW), pytest.param("fuse", 8, 6, marks=SLOW)],
)
def test_small_images(way, side, kernels):
    arguments = arguments_of(nn.GroupNorm(), (64, side, side, 2048))
    step = count(training(WAYS[way]), arguments, arguments[1])
    assert len(step.kernels) == kernels
    assert not kernels or step.bytes < count(training(flax_with_silu), arguments, arguments[1]).bytes


@SLOW
@pytest.mark.parametrize(
    ("function", "kind"), [(WAYS["layer"], AxisType.Auto), (WAYS["fuse"], AxisType.Explicit)], ids=WAYS
)
def test_a_sharded_batch_adds_no_gather(function, kind):
    mesh = jax.sharding.Mesh(np.array(offline.devices()), "data", (kind,))
    variables, x = arguments_of(nn.GroupNorm(), (64, 128, 128, 320))
    variables = jax.tree.map(lambda leaf: leaf.update(sharding=NamedSharding(mesh, P())), variables)
    x = x.update(sharding=NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        step = count(training(function), (variables, x), x)
    assert len(step.kernels) == 6 and step.collectives == ("all-reduce",) and step.bytes <= 8.25 * 2 * x.size / 8
