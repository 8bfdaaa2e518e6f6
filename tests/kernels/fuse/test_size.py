"""The pass's work grows with a kernel's operations, and not with the paths through them."""

import cProfile
import pstats

import jax
import jax.numpy as jnp
import pytest
from jax.nn import standardize

from fusednorm import fuse
from fusednorm.kernels import offline
from fusednorm.kernels.fuse import hook
from fusednorm.kernels.fuse.deciding import decide
from fusednorm.kernels.fuse.decisions import Verdict
from tests.kernels.fuse import support

pytestmark = [*support.MARKS, pytest.mark.timeout(120)]
SLOW, X = pytest.mark.slow, jax.ShapeDtypeStruct((64, 256, 512), jnp.bfloat16)
LINKS = {
    "tanh": lambda h, r, i: h + 0.1 * jnp.tanh(h),
    "selects": lambda h, r, i: jnp.where(r > i / 7, h, -h),
}


def chain(link, length):
    def function(x, r):
        h = standardize(x + r)
        for index in range(length):
            h = link(h, r, index)
        return h, x + r

    return fuse(function)


def calls_in_the_pass(function):
    """How many Python functions it calls to decide. Unlike seconds, that repeats exactly."""
    profile, scheduled = cProfile.Profile(), hook.scheduled(offline.lower(function, X, X))
    profile.runcall(decide, *scheduled, lambda build: Verdict(arithmetic_share=100))
    return pstats.Stats(profile).total_calls


@SLOW
@pytest.mark.parametrize("name", LINKS)
def test_ten_times_the_operations_take_about_ten_times_the_work(name):
    calls_in_the_pass(chain(LINKS[name], 2))  # For what is done once in a process.
    short, long = (calls_in_the_pass(chain(LINKS[name], length)) for length in (8, 80))
    assert short < long < 12 * short


def test_a_kernel_that_is_far_too_long_to_gain_is_not_compiled():
    judged, scheduled = [], hook.scheduled(offline.lower(chain(LINKS["tanh"], 40), X, X))
    assert decide(*scheduled, lambda build: judged.append(build) or Verdict()).records
    assert not [build for build in judged if "tanh" in build.call.region.name]


@SLOW
def test_stochastic_depth_for_each_sample():
    """Its random bits are a chain of hundreds of operations, each of which reads the last two."""

    def loss(w, x, keys):
        def sample(x, key):
            return x + jax.random.bernoulli(jax.random.split(key)[0], 0.9) * (standardize(x) @ w)

        return jax.vmap(sample)(x, keys).astype(jnp.float32).var()

    keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0), 64))
    before, after = support.counts(lambda wrap: jax.grad(wrap(loss), (0, 1)), X.update(shape=(512, 512)), X, keys)
    assert after.bytes < before.bytes
