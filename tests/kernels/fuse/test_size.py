"""The pass's work grows with a kernel's operations, and not with the paths through them."""

import cProfile
import pstats

import jax
import jax.numpy as jnp
import pytest
from jax.nn import standardize

from fusednorm import fuse
from fusednorm.kernels import offline
from fusednorm.kernels.fuse import compiling, passing
from fusednorm.kernels.fuse.merged import Verdict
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


def calls_in_the_pass(function, monkeypatch):
    """Of Python functions, up to where the pass would compile a kernel. Unlike seconds, that repeats exactly."""
    profile, run = cProfile.Profile(), passing.run
    with monkeypatch.context() as patch:
        patch.setattr(passing, "run", lambda *arguments: profile.runcall(run, *arguments))
        patch.setattr(compiling, "verdict", lambda build: Verdict(False, 100))
        offline.compile_for(function, X, X)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("name", ["selects", pytest.param("tanh", marks=SLOW)])
def test_ten_times_the_operations_take_about_ten_times_the_work(name, monkeypatch):
    calls_in_the_pass(chain(LINKS[name], 2), monkeypatch)  # For what is done once in a process.
    short, long = (calls_in_the_pass(chain(LINKS[name], length), monkeypatch) for length in (8, 80))
    assert short < long < 12 * short


def test_a_kernel_that_is_far_too_long_to_gain_is_not_compiled(monkeypatch):
    compiled, verdict = [], compiling.verdict
    monkeypatch.setattr(compiling, "verdict", lambda build: compiled.append(build) or verdict(build))
    offline.compile_for(chain(LINKS["tanh"], 40), X, X)
    assert not [build for build in compiled if "tanh" in build.call.region.name]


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
