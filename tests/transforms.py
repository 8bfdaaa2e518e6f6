"""Transforms of a function of (x, scale, bias), and the plain formulas to compare with."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import fusednorm


def arguments(width=16):
    rng = np.random.default_rng(0)
    return tuple(rng.standard_normal(shape, np.float32) + 0.5 for shape in ((4, 3, width), width, width))


def assert_close(got, want, tolerance=2e-5):
    def check(got, want):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        assert np.linalg.norm(got - want) <= tolerance * np.linalg.norm(want)

    jax.tree.map(check, got, want)


def _rms(x):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def _add_rms_norm(x, scale, bias, **backend):
    y, total = fusednorm.add_rms_norm(x, jnp.sin(x + bias), scale, **backend)
    return y + total / 2


def _add_rms_formula(x, scale, bias):
    total = x + jnp.sin(x + bias)
    return _rms(total) * scale + total / 2


NORMS = {
    "layer_norm": (fusednorm.layer_norm, lambda x, scale, bias: _rms(x - x.mean(-1, keepdims=True)) * scale + bias),
    "add_rms_norm": (_add_rms_norm, _add_rms_formula),
}


def cubic_loss(y):
    return (y**3).sum()


def grad(f):
    return jax.grad(lambda *args: cubic_loss(f(*args)), (0, 1, 2))


def _directions(args):
    return tuple(map(jnp.cos, args))


def _along(f):
    return lambda *args: jax.jvp(f, args, _directions(args))[1]


def _several(parameter):
    return jnp.stack([parameter, 2 * parameter, -parameter])


def _ensemble(f):
    return lambda x, scale, bias: jax.vmap(f, (None, 0, 0))(x, _several(scale), _several(bias))


def _scan(f):
    return lambda x, scale, bias: lax.scan(lambda h, s: (f(h, s, bias), None), x, _several(scale))[0]


def _transposed_twice(f):
    def apply(*args):
        y, pull = jax.vjp(f, *args)
        return jax.linear_transpose(pull, y)(_directions(args))

    return apply


def _dot_of_gradients(f):
    return lambda *args: sum(map(jnp.vdot, grad(f)(*args), _directions(args))) / 1000


TRANSFORMS = {
    "jit": lambda f: f,
    "grad": grad,
    "jvp": _along,
    "jvp of the bias alone": lambda f: lambda x, scale, bias: _along(lambda b: f(x, scale, b))(bias),
    "linearize": lambda f: lambda *args: jax.linearize(f, *args)[1](*_directions(args)),
    "transposed vjp": _transposed_twice,
    "jacfwd": lambda f: lambda x, *rest: jax.jacfwd(f, (0, 1))(x[0, :2], *rest),
    "jacrev": lambda f: lambda x, *rest: jax.jacrev(f, (0, 1))(x[0, :2], *rest),
    "hessian": lambda f: lambda x, *rest: jax.hessian(lambda *args: cubic_loss(f(*args)), (0, 1))(x[0, :2], *rest),
    "reverse over reverse": lambda f: grad(_dot_of_gradients(f)),
    "reverse over forward": lambda f: grad(_along(f)),
    "third derivative": lambda f: _along(grad(_dot_of_gradients(f))),
    "vmap over x": lambda f: jax.vmap(f, (0, None, None)),
    "vmap over x's second axis": lambda f: grad(jax.vmap(f, (1, None, None), 1)),
    "vmap over x's last axis": lambda f: grad(lambda x, *rest: jax.vmap(f, (2, None, None), 2)(x.mT, *rest)),
    "vmap over the bias": lambda f: grad(lambda x, scale, b: jax.vmap(f, (None, None, 1))(x, scale, _several(b).T)),
    "ensemble": _ensemble,
    "gradient of an ensemble": lambda f: grad(_ensemble(f)),
    "per-example gradients": lambda f: jax.vmap(grad(f), (0, None, None)),
    "per-example gradients of an ensemble": lambda f: _ensemble(jax.vmap(grad(f), (0, None, None))),
    "scan": lambda f: grad(_scan(f)),
    "remat": lambda f: grad(jax.remat(f)),
    "remat with a policy": lambda f: grad(_scan(jax.remat(f, policy=jax.checkpoint_policies.dots_saveable))),
    "cond": lambda f: grad(lambda x, *rest: lax.cond(x[0, 0, 0] > 0, f, lambda x, *_: x, x, *rest)),
}
