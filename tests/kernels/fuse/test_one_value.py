"""A value has one value: programs that go wrong where two of its readers see different bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.nn import log_softmax, softmax, standardize

from fusednorm import fuse, layer_norm
from tests import machine_code
from tests.functions import normal, rms, training
from tests.kernels.fuse import support
from tests.kernels.fuse.support import SMALL_GPU, merged_names

pytestmark = [*support.MARKS, pytest.mark.machine_code]
SLOW, BF16, F32 = pytest.mark.slow, jnp.bfloat16, np.float32


def both(function, *arrays, merges=True):
    """The fused and the unfused results, each from the program that a GPU would run."""
    found, launches = machine_code.run(fuse(function), *arrays, gpu=SMALL_GPU)
    assert merged_names(launches) or not merges
    wanted, _ = machine_code.run(function, *arrays, gpu=SMALL_GPU)
    return (jax.tree.map(np.float64, each) for each in (found, wanted))


def assert_as_unfused(function, *arrays, bound=None, merges=True):
    found, wanted = both(function, *arrays, merges=merges)
    assert all(np.isfinite(each).all() for each in jax.tree.leaves(wanted))
    support.assert_close(found, wanted, bound or (1e-2 if arrays[0].dtype == BF16 else 1e-5))
    return found


@SLOW
def test_a_softmax_down_a_masked_column():
    x = np.array(normal(2100, 32))
    x[:, 5] = -1e10
    found = assert_as_unfused(lambda x: softmax(x / 0.7, axis=0), x)
    np.testing.assert_allclose(found[:, 5], 1 / 2100, rtol=1e-5)


@SLOW
def test_a_softmax_of_huge_values():
    assert_as_unfused(lambda x: softmax(x / 0.7, axis=0), 9e8 * normal(2500, 32))


def _masked(rows=96):
    mask = np.array(normal(rows, 128, seed=1)) > 0
    mask[::7] = False
    return normal(rows, 128, dtype=BF16), mask, normal(rows, 128, dtype=BF16, seed=2)


def test_the_loss_and_gradient_of_a_softmax_with_fully_masked_rows():
    def loss(x, mask, target):
        return jnp.square((softmax(jnp.where(mask, x, -1e9) * 0.088) * target).astype(F32)).sum()

    assert_as_unfused(jax.value_and_grad(loss), *_masked(), bound=2e-2)


@SLOW
def test_a_log_softmax_far_from_zero():
    assert_as_unfused(lambda x: (log_softmax(x / 0.07), x.sum(-1)), (2000 + 30 * normal(96, 128)).astype(BF16))


def _normed(x, y, w, b):
    return standardize(x + y) * w + b


def _with_the_sum(function):
    """With a second result, as a residual stream is. XLA would do the function alone in one kernel."""
    return lambda x, y, w, b: (function(x, y, w, b), x + y)


def _norms_arrays(dtype):
    shapes = (512, 128), (512, 128), (128,), (128,)
    return [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def _unit(h):
    return jnp.sqrt((h - h.min(-1, keepdims=True)) / jnp.ptp(h, -1, keepdims=True))


AT_AN_EXTREME = {
    "a root of the range": _unit,
    "a logarithm down the columns": lambda h: jnp.log(h - h.min(0) + 1e-6),
    "a root after both are scaled": lambda h: jnp.sqrt(h.max(-1, keepdims=True) * 0.3 - h * 0.3),
    "a root of one less a quotient": lambda h: jnp.sqrt(1 - jnp.abs(h) / jnp.abs(h).max(-1, keepdims=True)),
    "a root of squares": lambda h: jnp.sqrt(jnp.abs(h).max(-1, keepdims=True) ** 2 - h**2),
    "a scaled root": lambda h: jnp.sqrt((1 - jnp.abs(h) * (1 / jnp.abs(h).max(-1, keepdims=True))) / 2),
    "a negated maximum": lambda h: jnp.sqrt(h + (-h).max(-1, keepdims=True)),
}


@SLOW
@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("name", AT_AN_EXTREME)
def test_the_extreme_element_is_at_no_distance(name, dtype):
    bound = 2e-2 if dtype == BF16 else 1e-3
    function = _with_the_sum(lambda *arrays: AT_AN_EXTREME[name](_normed(*arrays)))
    assert_as_unfused(function, *_norms_arrays(dtype), bound=bound)


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("norm", [_normed, lambda x, y, w, b: layer_norm(x + y, w, b) * w], ids=["theirs", "ours"])
def test_each_row_has_a_maximum(norm, dtype, monkeypatch):
    monkeypatch.setenv("FUSEDNORM_IMPLEMENTATION", "triton")  # Or JAX 0.11 leaves a small forward to XLA.

    def function(*arrays):
        h = norm(*arrays)
        return h - h.max(-1, keepdims=True) == 0

    (found, _), (wanted, _) = both(_with_the_sum(function), *_norms_arrays(dtype))
    assert found.any(-1).all() and np.mean(found != wanted) < 1e-3


@SLOW
def test_a_softmax_whose_maximum_is_saved_for_its_backward():
    def loss(x, y, w, b, temperature):
        h = _normed(x, y, w, b)
        e = jnp.exp((h - checkpoint_name(lax.stop_gradient(h.max(-1, keepdims=True)), "peak")) / temperature)
        return (e / e.sum(-1, keepdims=True) * y).astype(F32).sum()

    x, y, w, b = _norms_arrays(BF16)
    saving = jax.checkpoint(loss, policy=jax.checkpoint_policies.save_only_these_names("peak"))
    offsets = (2000 + 30 * b.astype(F32)).astype(BF16)
    assert_as_unfused(jax.value_and_grad(saving, (0, 2)), x, y, w, offsets, np.array(0.01, BF16), bound=2e-2)


@SLOW
def test_twins_that_all_become_ours_agree():
    """XLA's backward works y out again, and looks for the element that equals the forward's maximum."""
    function = training(lambda x, w: (y := x * w + 0.3) / y.max(-1, keepdims=True))
    arrays = (normal(48, 256), normal(256)), normal(48, 256, seed=1)
    support.assert_close(*both(function, *arrays), 1e-4)


def _in_a_branch(x, y, w, b):
    n = standardize(x + y)
    peak = (n * w + b).max(-1, keepdims=True)
    return lax.cond(jnp.abs(x[0, 0]) >= 0, lambda: jnp.sqrt(peak - (n * w + b)), lambda: n)


def _behind_a_barrier(x, y, w, b):
    n = standardize(x + y)
    n, peak, w, b = lax.optimization_barrier((n, (n * w + b).max(-1, keepdims=True), w, b))
    return 1 / ((n * w + b == peak) * (2 + jnp.sin(y))).sum(-1)


@pytest.mark.parametrize("function", [pytest.param(_in_a_branch, marks=SLOW), _behind_a_barrier])
def test_a_maximum_that_meets_its_value_beyond_a_border(function):
    assert_as_unfused(_with_the_sum(function), *_norms_arrays(F32), bound=1e-3, merges=False)


def test_a_compensated_update_keeps_what_the_sum_lost():
    def update(p, c, g):
        u = c - 1e-3 * rms(g)
        t = p + u
        return t, u - (t - p)

    p, g = normal(64, 256, dtype=BF16), normal(64, 256, dtype=BF16, seed=1)
    (t, lost), (wanted_t, wanted_lost) = both(update, p, jnp.zeros_like(p), g, merges=False)
    support.assert_close(t + lost - np.float64(p), wanted_t + wanted_lost - np.float64(p), 1e-2)
    assert np.abs(lost).mean() > 3e-4


@pytest.mark.parametrize("exponent", [0.5, pytest.param(-0.5, marks=SLOW)])
def test_a_power_of_a_half_is_not_quite_a_root(exponent):
    x = np.abs(np.array(normal(24, 128)))
    x[:, :4] = -np.inf, -0.0, np.inf, -1
    found, wanted = both(lambda x, y: x**exponent * jnp.abs(standardize(y)), x, normal(24, 128, seed=1))
    np.testing.assert_allclose(found, wanted, rtol=1e-3)
    np.testing.assert_array_equal(np.signbit(found[:, :3]), np.signbit(wanted[:, :3]))


def test_a_product_that_underflows_is_not_above_zero():
    tiny = (1e-5 * normal(24, 128)).astype(np.float16)
    found, wanted = both(lambda x, y: jnp.where(x * x > 0, 7, standardize(y)), tiny, normal(24, 128, seed=1))
    assert (wanted != 7).all()
    support.assert_close(found, wanted, 1e-5)
