"""`group_norm`'s transforms and errors, and what `fuse` makes of Flax's GroupNorm and InstanceNorm."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from fusednorm import FusedGroupNorm, group_norm, report
from tests import transforms
from tests.backends import REFERENCE, TRITON
from tests.compiling import folded
from tests.functions import assert_close, check, normal, run_on_kernels, with_gradients
from tests.kernels.fuse.support import tiers

SLOW = pytest.mark.slow
X, SCALE, BIAS = normal(2, 4, 4, 16) + 0.5, 1 + normal(16) / 4, normal(16, seed=1)
# Those that meet its saved statistics, its activation's higher derivatives, or its channels' place.
TRANSFORMS = ("jvp", "transposed vjp", "hessian", "third derivative", "vmap over x's last axis", "remat with a policy")
TRANSFORMS += ("per-example gradients of an ensemble",)


def formula(x, scale, bias, activation=jax.nn.silu, epsilon=1e-6):
    groups = x.reshape(len(x), -1, 4, x.shape[-1] // 4)
    return activation(jax.nn.standardize(groups, (1, 3), epsilon=epsilon).reshape(x.shape) * scale + bias)


def ours(backend, activation=jax.nn.silu):
    return functools.partial(group_norm, num_groups=4, activation=activation, **backend)


@pytest.mark.parametrize("name", tiers(TRANSFORMS, quick=["jvp"]))
def test_transforms(name):
    def on_tokens(norm):
        """Some transforms pass a slice of x."""
        return lambda x, scale, bias: norm(x.reshape(1, -1, x.shape[-1]), scale, bias).reshape(x.shape)

    transform, arguments = transforms.TRANSFORMS[name], transforms.arguments()
    got = run_on_kernels(transform(on_tokens(ours(TRITON))), *arguments)
    transforms.assert_close(got, folded(transform(on_tokens(formula)), *arguments), 1e-4)


def test_a_traced_epsilon_has_a_gradient():
    def function(x, epsilon, **backend):
        return group_norm(x, SCALE, num_groups=4, epsilon=epsilon, activation=jax.nn.silu, **backend)

    got = run_on_kernels(with_gradients(functools.partial(function, **TRITON)), X, jnp.float32(0.3))
    assert_close(got, with_gradients(lambda x, epsilon: formula(x, SCALE, 0, epsilon=epsilon))(X, jnp.float32(0.3)))


@pytest.mark.parametrize("style", ["auto", *(pytest.param(style, marks=SLOW) for style in ("explicit", "manual"))])
def test_a_sharded_batch(style):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit if style == "explicit" else AxisType.Auto,))
    norm = ours(TRITON)
    if style == "manual":
        norm = jax.shard_map(norm, mesh=mesh, in_specs=(P("data"), P(), P()), out_specs=P("data"))
    with jax.set_mesh(mesh):
        got = run_on_kernels(transforms.grad(norm), *jax.device_put((X, SCALE, BIAS), (P("data"), P(), P())))
    assert_close(got, transforms.grad(formula)(X, SCALE, BIAS))


@pytest.mark.parametrize("activation", [jnp.sin, jax.nn.softmax, lambda y: y * BIAS], ids=["sin", "softmax", "array"])
def test_an_activation_with_no_kernel_runs_apart(activation):
    want = with_gradients(functools.partial(formula, activation=activation))(X, SCALE, BIAS)
    assert_close(with_gradients(ours(REFERENCE, activation))(X, SCALE, BIAS), want)


@pytest.mark.parametrize("shape", [(0, 3, 8), (2, 0, 8), (8,), (3, 8)], ids=str)
def test_degenerate_shapes(shape):
    y, (dx, dscale) = with_gradients(ours({}))(normal(*shape), SCALE[:8])
    assert y.shape == dx.shape == shape and np.isfinite(dscale).all()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"num_groups": 5}, ValueError, "num_groups must divide the 16 channels, but is 5. Use one such as 4"),
        ({"num_groups": 0}, ValueError, "must divide the 16 channels, but is 0"),
        ({"num_groups": 4.0}, TypeError, "num_groups must be an int"),
        ({"num_groups": None}, ValueError, "exactly one of num_groups and group_size"),
        ({"activation": "silu"}, TypeError, "activation must be a function or None, but got 'silu'"),
        ({"activation": jax.nn.glu}, ValueError, r"must keep its input's shape \(2, 4, 4, 16\)"),
        ({"scale": (16,)}, TypeError, "as PyTorch takes it"),
        ({"scale": np.ones(4)}, ValueError, r"scale must have .* \(16,\)"),
        ({"implementation": "pallas", "interpret": True}, ValueError, "pallas"),
    ],
    ids=lambda value: (
        repr(value) if isinstance(value, dict) and "scale" not in value and "activation" not in value else ""
    ),
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        group_norm(X, **({"num_groups": 4} | arguments))


def applied(layer, x, scale, bias):
    return layer.apply({"params": {"scale": scale, "bias": bias}}, x)


FOUND = {
    "group_norm_silu": lambda *a: nn.silu(applied(nn.GroupNorm(4), *a)),
    "group_norm_relu": lambda *a: nn.relu(applied(nn.GroupNorm(4, use_fast_variance=False), *a)),
    "group_norm_sigmoid": lambda *a: nn.sigmoid(applied(nn.GroupNorm(1), *a)),
    "group_norm_tanh": lambda *a: jnp.tanh(applied(FusedGroupNorm(4), *a)),
    "layer_norm_relu": lambda *a: nn.relu(applied(nn.InstanceNorm(), *a)),
    "layer_norm_silu": lambda *a: nn.silu(applied(nn.LayerNorm(reduction_axes=(1, 2, 3)), *a)),
}


@SLOW
@pytest.mark.gpu_compiler
@pytest.mark.parametrize("name", FOUND)
def test_fuse_merges_it_though_several_axes_have_one_size(name):
    x = normal(2, 16, 16, 16) if name.startswith("layer") else X
    check(FOUND[name], x, SCALE, BIAS)


@SLOW
@pytest.mark.gpu_compiler
def test_report_lists_them():
    model = nn.Sequential([nn.GroupNorm(4), nn.silu, nn.Dense(32), nn.InstanceNorm(), nn.relu])
    x = jax.ShapeDtypeStruct((2, 48, 48, 32), jnp.float32)
    found = report(model.apply, jax.eval_shape(model.init, jax.random.key(0), x), x)
    assert [(norm.kind, norm.shape, norm.fused, norm.neighbours) for norm in found.norms] == [
        ("group_norm", x.shape, True, ("silu",)),
        ("layer_norm", x.shape, True, ("relu",)),
    ]
