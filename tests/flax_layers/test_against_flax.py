"""The same constructor arguments and input give Flax's parameters, dtypes, values and gradients."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from tests.compiling import folded
from tests.covers import slow
from tests.flax_layers.support import (
    APIS,
    F32,
    NORMS,
    assert_close,
    assert_identical,
    build,
    distance,
    distinct_parameters,
    normal,
    with_gradients,
)

BOUNDS = {"float64": 1e-12, "float32": F32, "bfloat16": 4e-3, "float16": 6e-4}


def twins(api, norm, x, *, backend=None, **arguments):
    arguments = distinct_parameters(norm) | arguments
    parameters, ours = build(api, norm, x, **arguments, **backend or {})
    flax_parameters, theirs = build(api, norm, x, fused=False, **arguments)
    assert_identical(parameters, flax_parameters)
    return parameters, ours, theirs


def assert_same_as_flax(api, norm, x, *, mask=None, **arguments):
    parameters, *applies = twins(api, norm, x, **arguments)
    assert_close(*(with_gradients(functools.partial(apply, mask=mask))(parameters, x) for apply in applies))


def draw_case(seed, kernel):
    """With `kernel`, only what a kernel takes: adjacent axes and no mask."""
    rng = random.Random(seed)
    api, norm = APIS[seed % 2], NORMS[seed // 2 % 2]
    shape = tuple(rng.choice((5, 7, 16, 33)) for _ in range(rng.randint(1, 3)))
    rank = len(shape)

    def spell(axes):
        axes = [axis - rng.choice((0, rank)) for axis in rng.sample(axes, len(axes))]
        return axes[0] if len(axes) == 1 and rng.random() < 0.5 else tuple(axes)

    reduced = rng.sample(range(rank), rng.randint(1, rank))
    if kernel:
        reduced = list(range(min(reduced), max(reduced) + 1))
    features = reduced if rng.random() < 0.6 else rng.sample(range(rank), rng.randint(1, rank))
    floats = ["bfloat16", "float16", "float32", "float32"] + ["float64"] * 2 * (seed % 5 == 4)
    arguments = {
        "epsilon": rng.choice((1e-6, 1e-5, np.float64(1e-3), 0.1)),
        "dtype": rng.choice([None, None, None, *map(jnp.dtype, floats)]),
        "param_dtype": jnp.dtype(rng.choice(floats)),
        "use_scale": rng.random() < 0.8,
        "reduction_axes": spell(reduced),
        "feature_axes": spell(features),
        "use_fast_variance": rng.random() < 0.5,
    }
    if norm == "LayerNorm":
        arguments["use_bias"] = rng.random() < 0.8
    mask = None
    if not kernel and rng.random() < 0.25:
        mask = np.indices(shape).sum(0) % 4 != 1  # Leaves at least three values in any row.
    return api, norm, normal(shape, rng.choice(floats), seed), mask, arguments


def check_drawn_case(seed, **backend):
    """Flax gives the types. It also gives the values, but from a run in f64, so that only our error counts."""
    api, norm, x, mask, arguments = draw_case(seed, kernel=bool(backend))
    with jax.enable_x64("float64" in (x.dtype, arguments["dtype"], arguments["param_dtype"])):
        parameters, ours, theirs = twins(api, norm, x, backend=backend, **arguments)
        actual = jax.device_get(with_gradients(functools.partial(ours, mask=mask))(parameters, x))
        types = jax.eval_shape(with_gradients(functools.partial(theirs, mask=mask)), parameters, x)
        parameters = jax.device_get(parameters)
    assert jax.tree.structure(actual) == jax.tree.structure(types)
    assert [(a.shape, a.dtype) for a in jax.tree.leaves(actual)] == [(t.shape, t.dtype) for t in jax.tree.leaves(types)]

    y = actual[0]
    with jax.enable_x64(True):
        _, exact = build(api, norm, x, fused=False, **arguments | {"dtype": jnp.float64})

        def truth(parameters, x, dy):
            y, pull = jax.vjp(functools.partial(exact, mask=mask), parameters, x)
            return y, pull(dy)

        given = (parameters, x, normal(y.shape, y.dtype, seed=100))
        expected = jax.device_get(folded(truth, *jax.tree.map(lambda array: array.astype(np.float64), given)))
    floor = BOUNDS["float64" if "float64" in (x.dtype, y.dtype) else "float32"]
    for (path, got), want in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        assert distance(got, want) <= max(BOUNDS[got.dtype.name], floor), (path, api, norm, x.shape, arguments)


@pytest.mark.parametrize("seed", [0, 3, *map(slow, (1, 2, 4, 5, 9))])
def test_drawn_arguments(seed):
    check_drawn_case(seed)


@pytest.mark.parametrize("seed", [101, *map(slow, (100, *range(102, 106)))])
def test_drawn_arguments_on_the_kernels(seed):
    check_drawn_case(seed, implementation="triton", interpret=True)


@pytest.mark.parametrize(
    ("api", "reduced", "features"),
    [
        ("linen", (-1, -2), (-1, -2)),
        ("nnx", (0, 2), 1),
        slow("nnx", (-1, -2), (-1, -2)),
        slow("linen", 1, 1),
        slow("nnx", (1, 2), -1),
        slow("linen", [2, -1], ()),
        slow("nnx", [2, -1], ()),
        slow("linen", -1, 0),
    ],
)
def test_axes(api, reduced, features):
    assert_same_as_flax(api, "LayerNorm", normal((3, 5, 7)), reduction_axes=reduced, feature_axes=features)


@pytest.mark.parametrize(
    ("api", "norm", "shape"),
    [
        ("linen", "LayerNorm", (0, 8)),
        ("nnx", "RMSNorm", (4, 0)),
        slow("linen", "LayerNorm", (4, 0)),
        slow("nnx", "RMSNorm", (2, 0, 8)),
        slow("linen", "LayerNorm", (8,)),
    ],
)
def test_degenerate_shapes(api, norm, shape):
    assert_same_as_flax(api, norm, normal(shape))


@pytest.mark.slow
@pytest.mark.parametrize("api", APIS)
def test_rows_of_one_value_give_the_bias(api):
    x = normal((4, 1))
    parameters, ours, theirs = twins(api, "LayerNorm", x, use_fast_variance=False)
    actual, expected = (with_gradients(apply)(parameters, x) for apply in (ours, theirs))
    assert_close((actual[0], actual[1][0]), (expected[0], expected[1][0]))
    assert not actual[1][1].any()


@pytest.mark.parametrize(
    ("api", "dtype"), [("linen", "int32"), slow("nnx", "bool"), slow("linen", "complex64"), slow("nnx", "complex64")]
)
def test_integer_and_complex_input(api, dtype):
    x = np.round(2 * normal((4, 16)))
    x = (x + 1j * x[::-1] if dtype == "complex64" else x).astype(dtype)
    parameters, ours, theirs = twins(api, "LayerNorm", x)
    assert_close(jax.jit(ours)(parameters, x), jax.jit(theirs)(parameters, x))


@pytest.mark.parametrize("api", APIS)
def test_weakly_typed_input_takes_the_parameters_dtype(api):
    x = jnp.full((2, 8), 2.0)
    parameters, ours, theirs = twins(api, "RMSNorm", x, param_dtype=jnp.bfloat16)
    assert jax.eval_shape(ours, parameters, x).dtype == jax.eval_shape(theirs, parameters, x).dtype == jnp.bfloat16


@pytest.mark.parametrize(("api", "norm"), [("linen", "LayerNorm"), slow("nnx", "RMSNorm")])
def test_mask_that_broadcasts(api, norm):
    assert_same_as_flax(api, norm, 2 + normal((3, 4, 10)), mask=np.arange(10) % 3 != 0)


@pytest.mark.parametrize(("api", "norm"), [slow("linen", "RMSNorm"), ("nnx", "LayerNorm")])
def test_fully_masked_row_gives_the_bias_and_finite_gradients(api, norm):
    x, dy, kept = normal((3, 16)), normal((3, 16), seed=1), np.array([True, False, True])
    parameters, ours, theirs = twins(api, norm, x)

    def run(apply, x, dy):
        y, pull = jax.vjp(apply, parameters, x)
        return y, *pull(dy)

    y, dparameters, dx = jax.jit(lambda: run(functools.partial(ours, mask=kept[:, None]), x, dy * kept[:, None]))()
    assert_close((y[kept], dparameters, dx[kept]), jax.jit(lambda: run(theirs, x[kept], dy[kept]))())
    np.testing.assert_array_equal(y[1], jax.tree.leaves(parameters)[0] if norm == "LayerNorm" else 0)
    assert not dx[1].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("api", "norm", "groups", "masked"),
    [
        ("linen", "LayerNorm", None, False),
        ("linen", "RMSNorm", [[0, 1], [2, 3]], False),
        ("nnx", "LayerNorm", None, True),
        ("nnx", "RMSNorm", None, False),
    ],
)
def test_axis_name_under_shard_map(api, norm, groups, masked):
    x = normal((3, 32)) + np.arange(32, dtype=np.float32) / 8  # Each device sees another mean.
    parameters, *applies = twins(api, norm, x[:, :8], axis_name="model", axis_index_groups=groups)
    mask = np.arange(32) % 5 != 0 if masked else None
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:4]), ("model",))

    def sharded(apply):
        function = jax.shard_map(
            lambda parameters, x, mask: apply(parameters, x, mask=mask),
            mesh=mesh,
            in_specs=(P(), P(None, "model"), P("model")),
            out_specs=P(None, "model"),
            check_vma=groups is None,  # JAX can't type a mean over groups.
        )
        return with_gradients(lambda parameters, x: function(parameters, x, mask))(jax.device_get(parameters), x)

    assert_close(*map(sharded, applies))


@pytest.mark.slow
@pytest.mark.parametrize("api", APIS)
def test_axis_name_under_vmap(api):
    x = normal((4, 3, 8)) + np.arange(4, dtype=np.float32)[:, None, None]
    parameters, *applies = twins(api, "LayerNorm", x[0], axis_name="part")
    assert_close(*(with_gradients(jax.vmap(apply, (None, 0), axis_name="part"))(parameters, x) for apply in applies))
