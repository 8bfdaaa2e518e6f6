"""Slices whose start is found as the program runs, and results that are written into the array that joins them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusednorm
from fusednorm import fuse
from fusednorm.bench.workloads import blocks
from fusednorm.bench.workloads.neighbourhoods import NEIGHBOURHOODS
from fusednorm.kernels import offline
from fusednorm.kernels.ir.device import H100
from tests import machine_code
from tests.functions import normal, rms, training
from tests.kernels.fuse import support
from tests.kernels.fuse.support import SMALL_GPU

pytestmark = [*support.MARKS, pytest.mark.machine_code]
SLOW, VERSIONS = pytest.mark.slow, pytest.mark.versions


def _channels_first(x, scale):
    return nn.LayerNorm(dtype=x.dtype, use_bias=False, reduction_axes=0, feature_axes=0).apply(
        {"params": {"scale": scale}}, x
    )


def by_index(x, scales, order):
    return lax.scan(lambda x, index: (_channels_first(x, scales[index]), None), x, order)[0]


def test_parameters_that_a_loop_indexes_gain_as_those_that_it_scans():
    x, scales = jax.ShapeDtypeStruct((128, 384, 384), jnp.bfloat16), jax.ShapeDtypeStruct((4, 128), jnp.float32)
    indexed = support.decided(offline.lower(fuse(lambda *arrays: by_index(*arrays, jnp.arange(4))), x, scales))
    assert indexed.after.bytes < 0.7 * indexed.before.bytes


@VERSIONS
@pytest.mark.parametrize(
    "order",
    [np.int32([2, -1, 9, 0]), pytest.param(np.uint32([1, 2**32 - 2, 0, 3]), marks=SLOW)],
    ids=["negative and past the end", "past 31 bits"],
)
def test_a_start_that_is_looked_up(order, monkeypatch):
    monkeypatch.setenv("FUSEDNORM_IMPLEMENTATION", "triton")

    def function(x, scales, order):
        return lax.scan(
            lambda x, i: (nn.silu(jax.nn.standardize(x)) * lax.dynamic_index_in_dim(scales, i), None), x, order
        )[0]

    arrays = normal(24, 128), normal(4, 128), order
    program = machine_code.Executable(fuse(function), *arrays, gpu=SMALL_GPU)
    assert "start_of_a_slice" in program.compiled.as_text()
    support.assert_close(program(*arrays).results, jax.jit(function)(*arrays), 2e-5)


def split_features(shape, devices, gpu=H100):
    """Two norms' training step, whose features lie on several devices, and whose scales are whole on each."""
    place, mesh = NEIGHBOURHOODS["two_norms"], jax.sharding.Mesh(np.array(offline.devices(gpu)[:devices]), "model")
    specs = {1: jax.P(), 3: jax.P(None, None, "model")}
    types = tuple(t.update(sharding=jax.NamedSharding(mesh, specs[t.ndim])) for t in place.types_at(shape).values())
    return lambda wrap: training(wrap(place.function)), types, (types[0],) * 2


@SLOW
def test_a_scale_that_is_sliced_by_the_devices_number():
    before, after = support.counts(*split_features((16384, 8192), 8))
    assert after.bytes < 0.9 * before.bytes

    step_of, *types = split_features((64, 256), 2, SMALL_GPU)
    types = jax.tree.map(lambda t: t.update(dtype=jnp.float32), types)
    leaves, tree = jax.tree.flatten(types)
    arrays = tree.unflatten(normal(*t.shape, seed=k) for k, t in enumerate(leaves))
    assert support.run_both(step_of, *arrays, types=types, bound=1e-4)


def projection(norm, heads):
    def function(x, q_scale, k_scale):
        q, k, v = (part.reshape(*x.shape[:2], -1, 128) for part in jnp.split(x, 128 * np.cumsum(heads[:2]), -1))
        return blocks.rope(norm(q, q_scale)), blocks.rope(norm(k, k_scale)), v

    return function


@SLOW
@pytest.mark.parametrize(
    ("norm", "heads", "wrap"),
    [
        pytest.param(rms, (2, 2, 2), fuse, id="one kernel", marks=VERSIONS),
        pytest.param(fusednorm.rms_norm, (4, 1, 1), support.as_it_is, id="our layers, with fewer heads of keys"),
    ],
)
def test_the_gradients_of_q_and_k_are_written_into_their_projections(norm, heads, wrap):
    function, arguments = projection(norm, heads), (normal(2, 24, 128 * sum(heads)), normal(128), normal(128, seed=1))
    cotangents = tuple(normal(*y.shape, seed=k) for k, y in enumerate(jax.eval_shape(function, *arguments)))
    program = machine_code.Executable(training(wrap(function)), arguments, cotangents, gpu=SMALL_GPU)
    assert any(result.size == arguments[0].size for call in program.calls for result in call.results)
    support.assert_close(
        program(arguments, cotangents).results, jax.jit(training(function))(arguments, cotangents), 1e-4
    )
