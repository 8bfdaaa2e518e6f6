"""The cheaper forms keep the bounds of docs/precision.md, row by row, with the hardware's worst approximations."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusednorm import fuse
from fusednorm.kernels import offline
from fusednorm.kernels.backends.triton.codegen import cheaper
from fusednorm.kernels.fuse import hook
from fusednorm.kernels.fuse.deciding import decide
from fusednorm.kernels.fuse.decisions import Verdict
from tests import machine_code
from tests.compiling import folded
from tests.functions import INTERPRETED, merged, normal, rms, training
from tests.kernels.fuse.support import MARKS
from tests.machine_code import arithmetic

pytestmark = MARKS
ACTIVATIONS = {
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "exact gelu": functools.partial(jax.nn.gelu, approximate=False),
    "mish": jax.nn.mish,
    "tanh": jnp.tanh,
}
BOUNDS = {"bfloat16": 4e-3, "float32": 1e-5}
# Each row's size, and its centre. The last two lie in the negative tail, where only a relative error will do.
ROWS = np.float32([*((size, 0) for size in (1e-4, 1e-3, 1e-2, 0.1, 1, 3, 10, 40)), (0.1, -2.5), (0.1, -3)])


def step(function, x, scale, size, centre, dy):
    y, pull = jax.vjp(lambda x, scale: function(x, scale, size, centre), x, scale)
    return y, *pull(dy)


def interpreted(function, *arrays):
    yield merged(fuse(functools.partial(step, function), **INTERPRETED), *arrays)


def as_ptx(function, *arrays):
    program = machine_code.Executable(functools.partial(step, fuse(function, implementation="triton")), *arrays)
    assert program.calls
    for error in (2.0**-22, -(2.0**-22)):  # Two units in the last place, the most that the PTX manual allows them.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(arithmetic, "APPROXIMATION_ERROR", error)
            yield program(*arrays).results


PTX, SLOW = [pytest.mark.machine_code, pytest.mark.slow], pytest.mark.slow


def exactly(function, *arrays):
    with jax.enable_x64(True):
        return jax.device_get(folded(functools.partial(step, function), *map(np.float64, arrays)))


def errors(got, want):
    return np.linalg.norm(np.float64(got) - want, axis=-1) / np.linalg.norm(want, axis=-1)


def after_a_norm(name):
    def function(x, scale, size, centre):
        return ACTIVATIONS[name](rms(x.astype(scale.dtype), scale) * size + centre).astype(x.dtype)

    return function


@pytest.mark.parametrize(
    ("name", "dtype", "run"),
    [
        ("gelu", "bfloat16", interpreted),
        *(pytest.param(name, "bfloat16", as_ptx, marks=PTX) for name in ACTIVATIONS),
        *(pytest.param(name, "float32", as_ptx, marks=PTX) for name in ACTIVATIONS),
    ],
)
def test_rows_of_any_size_keep_their_bounds(name, dtype, run):
    x, dy = (normal(len(ROWS), 256, seed=seed, dtype=dtype) for seed in (0, 1))
    arrays = x, 1 + normal(256) / 4, ROWS[:, :1], ROWS[:, 1:], dy
    want = exactly(after_a_norm(name), *arrays)
    for y, dx, dscale in run(after_a_norm(name), *arrays):
        assert max(*errors(y, want[0]), *errors(dx, want[1])) <= BOUNDS[dtype]
        assert errors(dscale, want[2]) <= 1e-5
        is_known = abs(want[0]) > 1e-9  # Below that, GELU's 1 + tanh cancels even in f64.
        assert dtype == "float32" or np.mean((y == want[0].astype(y.dtype))[is_known]) >= 0.99


@SLOW
@pytest.mark.machine_code
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_infinities_and_nan_are_as_unfused(name):
    centres = np.float32([[np.inf], [-np.inf], [np.nan], [1e9], [-1e9], [200], [-200]])
    x, dy = (normal(len(centres), 64, seed=seed, dtype="bfloat16") for seed in (0, 1))
    arrays = x, 1 + normal(64) / 4, np.ones_like(centres), centres, dy
    want = jax.jit(functools.partial(step, after_a_norm(name)))(*arrays)
    for got in as_ptx(after_a_norm(name), *arrays):
        for a, b in zip(got[:2], want[:2], strict=True):
            np.testing.assert_allclose(np.float32(a), np.float32(b), rtol=1e-2, atol=1e-30)


def test_the_short_erfc_keeps_the_bound_of_what_it_lacks_of_one():
    def function(x, scale, size, centre):
        return (1 - jax.lax.erfc(rms(x.astype(scale.dtype), scale) * size)).astype(x.dtype)

    x = normal(len(ROWS), 256, dtype="bfloat16")
    arrays = x, 1 + normal(256) / 4, ROWS[:, :1], ROWS[:, 1:], x
    (got,), want = interpreted(function, *arrays), exactly(function, *arrays)
    assert max(errors(got[0], want[0])) <= BOUNDS["bfloat16"]


def two_pass(x, scale, size, centre):
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-6) * scale


def flax(x, scale, size, centre):
    return nn.LayerNorm(use_bias=False).apply({"params": {"scale": scale}}, x)


@SLOW
def test_flaxs_backward_exchanges_sums_at_most_twice():
    x, scale = normal(4, 256), normal(256)
    lowered = offline.lower(training(fuse(flax, implementation="triton")), (x, scale, x, x), x)
    kernels = decide(*hook.scheduled(lowered), lambda build: Verdict()).kernels
    assert 0 < max(len(cheaper.formula_of(kernel.build.call).exchanges) for kernel in kernels) <= 2


@SLOW
@pytest.mark.parametrize("function", [flax, two_pass])
def test_constant_rows_have_exact_gradients(function):
    x = np.repeat(np.float32([[0], [3], [128], [1000]]), 256, 1)[: 4 if function is two_pass else 3]
    arrays = x, 1 + normal(256) / 4, x[:, :1], x[:, :1], normal(*x.shape)
    (got,), want = interpreted(function, *arrays), exactly(function, *arrays)
    assert max(errors(got[1], want[1])) <= 1e-5 and not np.any(got[2])
