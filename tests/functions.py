"""Compares a fused function with the function itself, and makes sure that kernels ran."""

import contextlib
import logging

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fusednorm import fuse
from fusednorm.bench.accuracy import paths
from fusednorm.kernels import offline
from fusednorm.kernels.hlo import traffic
from tests.compiling import folded

INTERPRETED = {"implementation": "triton", "interpret": True}


def normal(*shape, seed=0, dtype="float32"):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(jnp.dtype(dtype))


def rms(x, scale=1.0):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale


def is_float(leaf):
    return jnp.issubdtype(leaf.dtype, jnp.floating)


def with_gradients(function):
    """The results, and the gradient of each floating argument for fixed cotangents."""

    def both(*arguments):
        results, pull = jax.vjp(function, *arguments)
        leaves, tree = jax.tree.flatten(results)
        cotangents = [
            normal(*y.shape, seed=100 + i, dtype=y.dtype) if is_float(y) else np.zeros(y.shape, jax.dtypes.float0)
            for i, y in enumerate(leaves)
        ]
        return results, [g for g in jax.tree.leaves(pull(tree.unflatten(cotangents))) if g.dtype != jax.dtypes.float0]

    return both


def assert_close(got, want, tolerance=3e-5, floor=0.0):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), path
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert np.linalg.norm(a - b) <= tolerance * (np.linalg.norm(b) + floor), path


@contextlib.contextmanager
def decisions():
    """Gains the record of each reduction that the pass decides on meanwhile."""
    found, handler, logger = [], logging.Handler(), logging.getLogger("fusednorm")
    handler.emit = lambda entry: found.extend(filter(None, [getattr(entry, "decision", None)]))
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(min(logging.INFO, logger.getEffectiveLevel()))
    try:
        yield found
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def merged(function, *arguments, whole=False):
    """The results of a function with a forced `fuse` in it. Some reduction must merge, and with `whole` each."""
    with decisions() as found:
        results = jax.jit(lambda *arguments: function(*arguments))(*arguments)
    assert any(record.kernel for record in found), list(map(str, found))
    assert not whole or {record.outcome for record in found} == {"merged"}, list(map(str, found))
    return results


def run_on_kernels(function, *arguments):
    """The function's results. Fails if any forward or backward of a layer took the reference."""
    with paths.recorded(kinds=("forward", "backward")) as taken:
        results = jax.jit(lambda *arguments: function(*arguments))(*arguments)
    assert taken and all(path.startswith("triton") for path in taken), taken
    return results


def check(function, *arguments, whole=False, tolerance=3e-5, transform=with_gradients, backend=INTERPRETED):
    """Holds the transformed function, as one program under `fuse`, to its unfused values."""
    got = merged(fuse(transform(function), **backend), *arguments, whole=whole)
    assert_close(got, folded(transform(function), *arguments), tolerance)


def count(function, *arguments):
    return traffic.count(offline.compile_for(function, *arguments))


def training(function):
    """A function from the arguments and the cotangents, to the results and the gradients."""

    def step(arguments, cotangents):
        results, pull = jax.vjp(function, *arguments)
        results, cotangents = lax.optimization_barrier((results, cotangents))
        return results, [g for g in jax.tree.leaves(pull(cotangents)) if g.dtype != jax.dtypes.float0]

    return step
