"""`FusedGroupNorm` beside Flax's, in Linen and NNX."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from fusednorm import FusedGroupNorm
from tests.backends import TRITON
from tests.covers import slow
from tests.flax_layers import support
from tests.flax_layers.support import around_one, assert_close, assert_identical, build, normal, with_gradients
from tests.functions import run_on_kernels

either_api = pytest.mark.parametrize("api", support.APIS)
DISTINCT = {"scale_init": around_one, "bias_init": around_one}
X = normal((2, 5, 3, 12)) + 0.5


@pytest.mark.parametrize(
    ("api", "arguments"),
    [
        ("linen", {"num_groups": 3}),
        slow("nnx", {"num_groups": None, "group_size": 6, "epsilon": 0.1}),
        slow("linen", {"num_groups": None, "group_size": 12, "use_scale": False}),
        slow("nnx", {"num_groups": 12, "use_bias": False, "use_fast_variance": False}),
        slow("nnx", {"num_groups": 2, "reduction_axes": (1, 2, 3)}),
    ],
    ids=str,
)
def test_it_is_flaxs_layer(api, arguments):
    (variables, ours), (theirs, flax) = (build(api, "GroupNorm", X, fused=f, **arguments, **DISTINCT) for f in (1, 0))
    assert_identical(variables, theirs)
    assert_close(with_gradients(ours)(variables, X), with_gradients(flax)(variables, X))


@pytest.mark.slow
@pytest.mark.parametrize(("api", "axes"), [("linen", (0, 1, 2, 3)), ("nnx", (2, -1)), ("nnx", -1)], ids=str)
def test_other_reduction_axes_are_linens(api, axes):
    """Flax's NNX layer repeats its statistics along the wrong axis for these."""
    backend = TRITON if axes == (2, -1) and api == "nnx" else {}
    ours = build(api, "GroupNorm", X, num_groups=2, reduction_axes=axes, **backend)
    flax = build("linen", "GroupNorm", X, fused=False, num_groups=2, reduction_axes=axes)
    (y, (_, dx)), (want, (_, want_dx)) = (with_gradients(apply)(variables, X) for variables, apply in (ours, flax))
    assert_close((y, dx), (want, want_dx))


@either_api
def test_the_kernels_take_the_activation(api):
    options = {"num_groups": 3, **DISTINCT}
    variables, flax = build(api, "GroupNorm", X, fused=False, **options)
    _, ours = build(api, "GroupNorm", X, activation=nn.gelu, **options, **TRITON)
    assert "tanh" not in {equation.primitive.name for equation in support.equations(ours, variables, X)}
    got = run_on_kernels(with_gradients(ours), variables, X)
    assert_close(got, with_gradients(lambda *a: nn.gelu(flax(*a)))(variables, X))


@pytest.mark.slow
@either_api
def test_a_mask_takes_the_reference(api):
    mask = normal(X.shape, seed=1) > -1
    (variables, ours), (_, flax) = (build(api, "GroupNorm", X, fused=f, num_groups=3, **DISTINCT) for f in (1, 0))
    assert_close(*(with_gradients(lambda v, x, f=f: f(v, x, mask=mask))(variables, X) for f in (ours, flax)))


@pytest.mark.slow
@either_api
def test_statistics_across_devices(api):
    options = {"num_groups": 3, "axis_name": "rows", **DISTINCT}
    (variables, ours), (_, flax) = (build(api, "GroupNorm", X, fused=fused, **options) for fused in (True, False))
    assert_close(*(jax.vmap(f, (None, 1), axis_name="rows")(variables, X) for f in (ours, flax)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("api", "x", "options"),
    [
        ("linen", "bfloat16", {}),
        ("nnx", "bfloat16", {"param_dtype": jnp.bfloat16}),
        ("linen", "float32", {"dtype": jnp.float16}),
        ("nnx", "int32", {}),
    ],
    ids=str,
)
def test_dtypes_follow_flax(api, x, options):
    x = X.astype(jnp.dtype(x))
    (variables, ours), (_, flax) = (build(api, "GroupNorm", x, fused=f, num_groups=3, **options) for f in (1, 0))
    assert_close(ours(variables, x), flax(variables, x), 1e-2)


@pytest.mark.slow
@either_api
def test_data_far_from_zero_is_right_where_flax_is_not(api):
    x = 1e4 + normal((2, 16, 16, 8))
    (variables, ours), (_, flax) = (build(api, "GroupNorm", x, fused=f, num_groups=2) for f in (1, 0))
    assert abs(ours(variables, x).std() - 1) < 1e-3 < abs(flax(variables, x).std() - 1)


def test_linens_name_and_an_activation_with_parameters():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return FusedGroupNorm(3, activation=nn.PReLU(negative_slope_init=1.0))(x)

    y, variables = Block().init_with_output(jax.random.key(0), X)
    assert set(variables["params"]) == {"GroupNorm_0", "PReLU_0"}
    assert_close(y, nn.GroupNorm(3).init_with_output(jax.random.key(0), X)[0])


@either_api
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_groups": 5}, "num_groups must divide the 12 channels, but is 5"),
        ({"num_groups": None, "group_size": 5}, "group_size must divide the 12 channels, but is 5"),
        ({"num_groups": 3, "group_size": 4}, "exactly one of num_groups and group_size"),
        ({"num_groups": 3, "reduction_axes": (1, 2)}, "must include the channels"),
    ],
)
def test_bad_arguments(api, arguments, message):
    with pytest.raises(ValueError, match=message):
        variables, layer = build(api, "GroupNorm", X, **arguments)
        layer(variables, X)


def test_nnx_checks_the_number_of_channels():
    layer = support.layer_class("nnx", "GroupNorm", fused=True)(6, 3, use_scale=False, use_bias=False, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"layer's 6 channels .* shape \(2, 5, 3, 12\)"):
        layer(np.asarray(X))
