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
from tests.functions import count, training

pytestmark = pytest.mark.gpu_compiler
SLOW, BF16 = pytest.mark.slow, jnp.bfloat16


def flax_with_silu(variables, x):
    return nn.silu(nn.GroupNorm(dtype=BF16).apply(variables, x))


LAYER = fusednorm.FusedGroupNorm(dtype=BF16, activation=nn.silu).apply


def arguments_of(layer, shape):
    x = jax.ShapeDtypeStruct(shape, BF16)
    return jax.eval_shape(layer.init, jax.random.key(0), x), x


def both_phases(function, arguments):
    return count(function, *arguments), count(training(function), arguments, arguments[1])


@SLOW
@pytest.mark.parametrize("shape", [(1, 1024, 1024, 128), (3, 97, 61, 960)], ids=str)
def test_group_norm_with_silu(shape):
    arguments, tensor = arguments_of(nn.GroupNorm(), shape), 2 * np.prod(shape)
    forward, step = both_phases(LAYER, arguments)
    assert len(forward.launches) == len(forward.kernels) == 3 and 3 <= forward.bytes / tensor <= 3.1
    assert len(step.launches) <= 8 and len(step.kernels) == 6 and 8 <= step.bytes / tensor <= 8.25
    with jax.default_device(offline.devices()[0]):
        calls = shapes.calls_in(jax.make_jaxpr(training(LAYER))(arguments, arguments[1]), H100)
    kernels = [kernel for call in calls for kernel in triton_backend.compiled_kernels(backends.at_full_width(call))]
    assert [kernel.spilled_bytes for kernel in kernels] == [0] * 6


@pytest.mark.parametrize(
    ("norm", "shape", "axes", "features"),
    [
        pytest.param("LayerNorm", (4, 128, 128, 128), (1, 2), -1, marks=SLOW),
        pytest.param("LayerNorm", (4, 128, 128, 128), (1, 2, 3), -1, marks=SLOW),
        pytest.param("LayerNorm", (16, 32, 32, 128), (1, 2, 3), (1, 2, 3), marks=SLOW),
        pytest.param("LayerNorm", (4, 128, 128, 128), (2, 3), 1, marks=SLOW),
        pytest.param("RMSNorm", (16, 2**21), -1, -1, marks=SLOW),
    ],
    ids=str,
)
def test_huge_rows_move_no_more_than_flax(norm, shape, axes, features):
    options = dict(dtype=BF16, reduction_axes=axes, feature_axes=features)
    flax, ours = getattr(nn, norm)(**options), getattr(fusednorm, f"Fused{norm}")(**options)
    arguments = arguments_of(flax, shape)
    before, after = (both_phases(layer.apply, arguments) for layer in (flax, ours))
    assert after[1].kernels and all(a.bytes <= 1.03 * b.bytes for a, b in zip(after, before, strict=True))


@SLOW
@pytest.mark.parametrize(("side", "kernels"), [(2, 0), (7, 6)])
def test_small_images(side, kernels):
    """The layer's own launches. The pass may still merge the reference's."""
    arguments = arguments_of(nn.GroupNorm(), (64, side, side, 2048))
    step = count(training(LAYER), arguments, arguments[1])
    assert sum("merged" not in launch.name for launch in step.launches if launch.backend) == kernels
    assert not kernels or step.bytes < count(training(flax_with_silu), arguments, arguments[1]).bytes


@SLOW
def test_a_sharded_batch_adds_no_gather():
    mesh = jax.sharding.Mesh(np.array(offline.devices()), "data", (AxisType.Auto,))
    variables, x = arguments_of(nn.GroupNorm(), (64, 128, 128, 320))
    variables = jax.tree.map(lambda leaf: leaf.update(sharding=NamedSharding(mesh, P())), variables)
    x = x.update(sharding=NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        step = count(training(LAYER), (variables, x), x)
    assert len(step.kernels) == 6 and step.collectives == ("all-reduce",) and step.bytes <= 8.25 * 2 * x.size / 8
