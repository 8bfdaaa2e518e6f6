"""Derivatives under an interpreted `fuse` that a first-order test on whole arrays would miss."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusednorm
from fusednorm import fuse
from tests.backends import TRITON_KERNELS, over
from tests.functions import INTERPRETED, assert_close, check, merged, normal, rms
from tests.kernels.fuse.support import MARKS

pytestmark = [*MARKS, pytest.mark.slow]
X, Z, SCALE = jnp.asarray(normal(2, 5, 32)), normal(2, 5, 32, seed=1), normal(32)


def test_a_row_that_is_broadcast_along_one_of_its_axes_is_summed_whole():
    def function(a):
        x = jnp.broadcast_to(a[:, None], (2, 3, 8))
        return (x * jax.lax.rsqrt((x * x).mean((1, 2), keepdims=True))).sum((1, 2))

    np.testing.assert_allclose(merged(fuse(function, **INTERPRETED), np.ones((2, 8), np.float32)), 24, 1e-6)
    check(function, normal(2, 8))


NORMS = {
    "theirs": lambda x: x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 0.5),
    "ours": lambda x: fusednorm.rms_norm(x, epsilon=0.5),
}
AFTER = {
    "summed": lambda y, s, w: (y + w).sum(-1),
    "stored": lambda y, s, w: (y, jnp.tanh(y) * s),
    "stored and summed": lambda y, s, w: (y * w, (y * y).sum(-1)),
}


@over(TRITON_KERNELS)
@pytest.mark.parametrize(
    ("norm", "after", "w"),
    [("theirs", "summed", SCALE), ("ours", "stored", Z), ("ours", "stored and summed", SCALE)],
    ids=["summed", "stored", "both"],
)
def test_a_row_that_is_one_number(backend, norm, after, w):
    def twice(function):
        def gradient(*arguments):
            return jax.grad(lambda *a: sum(jnp.sin(y).sum() for y in jax.tree.leaves(function(*a))), (0, 1))(*arguments)

        return lambda *a: (function(*a), gradient(*a), jax.grad(lambda s: gradient(s, a[1])[0].sum())(a[0]))

    def function(s, w):
        return AFTER[after](NORMS[norm](jnp.broadcast_to(s, X.shape)), s, w / 8)

    check(function, normal(2, 5, 1), w, transform=twice, backend=backend, tolerance=2e-4)


@pytest.mark.parametrize("norm", [fusednorm.layer_norm, jax.nn.standardize], ids=["ours", "theirs"])
def test_a_norm_of_a_constant(norm):
    def function(x):
        return x @ (norm(jnp.zeros((32, 32))) + 1)

    assert_close(fuse(function, **INTERPRETED)(X), function(X))


@jax.custom_jvp
def rounded(x):
    return jnp.round(x)


rounded.defjvp(lambda primals, tangents: (rounded(*primals), tangents[0] * rounded(*primals) * primals[0]))


def derivative(order, function):
    """Along one number, so that the program stays small."""

    def along(f):
        return lambda t: jax.jvp(f, (t,), (np.float32(1),))[1]

    def of_a_factor(t):
        return function(X[0, :1], t).sum()

    for _ in range(order - 1):
        of_a_factor = along(of_a_factor)
    return jax.grad(of_a_factor)


@pytest.mark.parametrize(("activation", "order"), [(rounded, 1), (rounded, 3)])
def test_a_custom_jvp_keeps_its_rule_at_any_order(activation, order):
    def function(x, t):
        return activation(rms(x) * t)

    got, want = (derivative(order, f)(np.float32(0.7)) for f in (fuse(function, **INTERPRETED), function))
    assert abs(want) > 0.1
    np.testing.assert_allclose(got, want, rtol=2e-4)


@pytest.mark.parametrize("primal", [jnp.round], ids=["other"])
def test_a_rule_that_finds_the_value_its_own_way_is_followed(primal):
    scaled = jax.custom_jvp(lambda x: x)
    scaled.defjvp(lambda primals, tangents: (primal(*primals), 0.1 * tangents[0]))

    def function(x, t):
        return scaled(rms(x) * t) ** 2

    for order in (1, 2):
        got, want = (derivative(order, f)(np.float32(0.7)) for f in (fuse(function, **INTERPRETED), function))
        np.testing.assert_allclose(got, want, rtol=2e-4)


@pytest.mark.versions
def test_linear_transpose_where_the_norms_input_is_used_again():
    def function(w):
        h = X @ normal(32, 32)
        return (jax.nn.standardize(h) * w) @ h.mT

    got, want = (jax.linear_transpose(f, SCALE)(normal(2, 5, 5)) for f in (fuse(function, **INTERPRETED), function))
    assert_close(got, want)


LINEAR = {
    "a scale": (lambda w: jax.nn.standardize(X) * w, SCALE),
    "our norm's scale": (lambda w: fusednorm.layer_norm(X, w), SCALE),
    "a gate, summed": (lambda z: (jnp.where(X > 0, z, -z) * rms(X) / 2).sum(-1), Z),
}


@pytest.mark.parametrize(("function", "like"), LINEAR.values(), ids=LINEAR)
def test_linear_transpose(function, like):
    cotangent, fused = normal(*jax.eval_shape(function, like).shape, seed=2), fuse(function, **INTERPRETED)
    got = jax.linear_transpose(jax.jit(fused), like)(cotangent)
    assert_close(got, jax.vjp(function, like)[1](cotangent))


def test_a_rule_that_is_not_linear_is_followed():
    clipped = jax.custom_jvp(lambda x: x)
    clipped.defjvp(lambda xs, ts: (xs[0], jnp.clip(ts[0], -0.1, 0.1)))
    check(lambda x: clipped(rms(x)), normal(2, 8), transform=lambda f: lambda x: jax.jvp(f, (x,), (x * x,)))
