"""What `mask=` leaves out reaches no gradient, whatever it is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import fusednorm
from fusednorm.flax_layers import nnx as fused_nnx
from tests.covers import slow

SHAPE = (3, 5, 8)
OPTIONS = {"LayerNorm": {}, "RMSNorm": {}, "GroupNorm": {"num_groups": 2, "activation": jax.nn.silu}}


def built(api, norm, **options):
    """The parameters, and a function of them and of the layer's arguments."""
    options |= OPTIONS[norm] | {"scale_init": jax.nn.initializers.normal(1)}
    if api == "linen":
        layer = getattr(fusednorm, f"Fused{norm}")(**options)
        return layer.init(jax.random.key(0), jnp.ones(SHAPE)), layer.apply
    graph, state = nnx.split(getattr(fused_nnx, f"Fused{norm}")(SHAPE[-1], rngs=nnx.Rngs(0), **options))
    return state, lambda state, *arrays, **named: nnx.merge(graph, state)(*arrays, **named)


def check(api, norm, dtype="float32", has_residual=False, **options):
    rng = np.random.default_rng(0)
    x, dy = (0.1 * rng.standard_normal((2, *SHAPE))).astype(jnp.dtype(dtype))
    mask = rng.random(SHAPE) < 0.7
    mask[1] = False
    parameters, apply = built(api, norm, **options)

    @jax.jit
    @jax.grad
    def gradients(inputs):
        parameters, x = inputs
        y = apply(parameters, x, mask=mask, residual=dy)[0] if has_residual else apply(parameters, x, mask=mask)
        return jnp.where(mask, y * y + y * dy, 0).sum() if not has_residual else (jnp.where(mask, y, 0) * dy).sum()

    want = jax.tree.leaves(gradients((parameters, np.where(mask, x, 0).astype(x.dtype))))
    assert all(np.isfinite(np.float32(leaf)).all() and leaf.any() for leaf in want)
    for left_out in (np.nan, np.inf, -np.inf, jnp.finfo(dtype).min):
        got = jax.tree.leaves(gradients((parameters, np.where(mask, x, left_out).astype(x.dtype))))
        for one, other in zip(got, want, strict=True):
            np.testing.assert_array_equal(np.float32(one), np.float32(other))


@pytest.mark.parametrize(
    ("api", "norm"),
    [("linen", "LayerNorm"), slow("nnx", "RMSNorm"), slow("linen", "GroupNorm"), slow("nnx", "GroupNorm")],
)
def test_gradients_equal_those_with_zeros_there(api, norm):
    check(api, norm)


@pytest.mark.slow
@pytest.mark.parametrize(("api", "norm"), [("linen", "RMSNorm"), ("nnx", "LayerNorm")])
def test_with_native_sums_and_a_residual(api, norm):
    check(api, norm, "bfloat16", has_residual=True, promote_stats=False)


@pytest.mark.slow
def test_a_nan_that_is_kept_makes_its_row_nan():
    x, mask = np.float32([[1, np.nan, 3, 4], [1, np.inf, 3, 4], [1, 2, 3, np.nan]]), np.arange(4) < 3
    for layer in (fusednorm.FusedLayerNorm(), fusednorm.FusedRMSNorm()):
        y = layer.apply(layer.init(jax.random.key(0), x), x, mask=mask)
        assert np.isnan(y[:2]).all() and np.isfinite(y[2]).all()
