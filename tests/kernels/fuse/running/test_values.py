"""Norms with neighbours of every kind give what the function gives, when every legal merge is made."""

import functools
import random

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import fusednorm
from fusednorm import fuse
from tests.backends import TRITON_KERNELS, over
from tests.compiling import folded
from tests.functions import INTERPRETED, assert_close, check, merged, normal, rms, with_gradients
from tests.kernels.fuse.support import MARKS, tiers
from tests.kernels.report import test_listing

pytestmark = MARKS
SLOW = pytest.mark.slow
X, Z, SCALE = normal(2, 5, 32), normal(2, 5, 32, seed=1), normal(32)
UNARY = {
    **{name: getattr(jax.nn, name) for name in ("relu", "silu", "gelu", "sigmoid", "softplus", "mish", "elu", "relu6")},
    **{name: getattr(jnp, name) for name in ("tanh", "abs", "negative", "expm1", "square")},
    "exact gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "leaky": jax.nn.leaky_relu,
    "erf": lax.erf,
    "log": lambda x: jnp.log(1 + x * x),
    "clip": lambda x: jnp.clip(x, -0.7, 0.9),
    "clamp": lambda x: lax.clamp(-0.7, x, 0.9),
    "power": lambda x: (jnp.abs(x) + 1) ** 1.3,
    "inverse cube": lambda x: (2 + x * x) ** -3,
    "sign": lambda x: x * jnp.sign(x) + jnp.where(jnp.isfinite(x) & ~(x > 9), 1.0, 0.0),
    "detached": lambda x: x + lax.stop_gradient(x * x),
    "centred": lambda x: x - x.mean(-1, keepdims=True),
    "over the largest": lambda x: x / jnp.abs(x).max(-1, keepdims=True),
    "softmax": lambda x: (lambda e: e / e.sum(-1, keepdims=True))(jnp.exp(x - x.max(-1, keepdims=True))),
    "halves swapped": lambda x: jnp.roll(x, x.shape[-1] // 2, -1),
}
BINARY = [
    jnp.add,
    jnp.subtract,
    jnp.multiply,
    jnp.maximum,
    jnp.minimum,
    lambda a, b: a / (2 + b * b),
    lambda a, b: jnp.where(b > 0.1, a, a * b),
]
NORMS = [rms, jax.nn.standardize, fusednorm.layer_norm, fusednorm.rms_norm]


@over(TRITON_KERNELS)
@pytest.mark.parametrize("name", tiers(UNARY, quick=("silu", "exact gelu", "softmax"), versions=("mish", "clamp")))
def test_each_operation_is_merged(backend, name):
    check(lambda x, scale: UNARY[name](rms(x, scale)), X, SCALE, whole=True, backend=backend)


@SLOW
@pytest.mark.parametrize(
    "function",
    [
        *(test_listing.RMS[name] for name in ("power", "epsilon outside", "clamped L2", "einsum", "logarithm")),
        *(test_listing.LAYER[name] for name in ("flax, masked", "unbiased std", "middle axis", "under vmap")),
    ],
)
def test_other_spellings(function):
    check(function, test_listing.X, test_listing.SCALE, tolerance=1e-4)


def over_two_axes(x):
    return x * lax.rsqrt((x * x).mean((1, 2), keepdims=True) + 0.5)


def random_function(seed):
    """With an odd seed it starts from a broadcast, which may lie along the row, and may end in a sum."""
    rng = random.Random(seed)
    shape = (rng.choice([1, 2]), rng.choice([1, 3, 7]), rng.choice([6, 16, 40, 130]))
    shapes = [shape, shape, shape[-1:], (shape[0], 1, shape[2]), (*shape[:2], 1), ()]
    norms, axes = NORMS, -1
    if seed % 2:
        shapes[:2] = rng.choice(shapes[2:]), rng.choice(shapes)
        # A row of one number has no variance, so only an epsilon of its own size leaves a gradient to compare.
        norms, axes = rng.choice(
            [([functools.partial(fusednorm.rms_norm, epsilon=0.5)], -1), ([over_two_axes], (1, 2))]
        )
    arrays = [normal(*s, seed=i + seed) for i, s in enumerate(shapes)]
    kinds = [*rng.choices("ub", k=rng.randint(0, 2)), "n", *rng.choices("uubbn", k=rng.randint(0, 3))]
    steps = [
        (k, rng.choice({"u": list(UNARY.values()), "b": BINARY, "n": norms}[k]), rng.random(), rng.random() < 0.25)
        for k in kinds
    ]
    is_summed = seed % 2 and rng.random() < 0.5

    def function(*values):
        values, current, results = list(values), jnp.broadcast_to(values[0], shape), []
        for kind, operation, choice, is_returned in steps:
            if kind == "b":
                others = [v for v in values if v is not current]
                current = operation(current, others[int(choice * len(others))])
            else:
                current = operation(current + values[1] / 4 if kind == "n" else current)
            values.append(current)
            results += [current] if is_returned else []
        return [*results, current.sum(axes) if is_summed else current]

    return function, arrays


@pytest.mark.parametrize("seed", tiers(range(10), quick=(0, 1)))
def test_random_functions(seed):
    function, arrays = random_function(seed)
    got = merged(fuse(with_gradients(function), **INTERPRETED), *arrays)
    # Fused, XLA may work a row out twice with different roundings, and its gradient then misses the maximum.
    want = folded(with_gradients(function), *arrays, xla_disable_hlo_passes="fusion")
    assert_close(got, want, 2e-4, floor=1.0)  # Some gradients cancel to nothing.


def rotated(x):
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([-b, a], -1)


def flux(x, table):
    pairs = x.reshape(*x.shape[:-1], -1, 1, 2)
    return (table[..., 0] * pairs[..., 0] + table[..., 1] * pairs[..., 1]).reshape(x.shape)


def every_two(x):
    return jnp.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)


ROPES = {
    "rotate_half": (lambda y, t: y * t + rotated(y) * t**2, (5, 32)),
    "tables joined": (lambda y, t: y * jnp.concatenate([t, t], -1) + rotated(y) * jnp.tile(t, 2), (5, 16)),
    "flux": (flux, (1, 5, 16, 2, 2)),
    "every two": (lambda y, t: y + every_two(y) * jnp.repeat(t, 2, -1), (5, 16)),
    "a quarter": (lambda y, t: jnp.concatenate([rotated(y[..., :8]) * t, y[..., 8:]], -1), (5, 8)),
    "pairs of a half": (lambda y, t: jnp.concatenate([every_two(y[..., :16]) * t, y[..., 16:]], -1), (5, 16)),
    "flipped halves": (lambda y, t: y * t + y.reshape(2, 5, 2, 16)[:, :, ::-1].reshape(y.shape), (32,)),
}


@pytest.mark.parametrize("name", tiers(ROPES, quick=["every two"]))
def test_rearranged_rows(name):
    (rope, table), norm = ROPES[name], fusednorm.layer_norm if "half" in name else rms
    check(lambda x, scale, table: rope(norm(x, scale), table), X, SCALE, normal(*table))


W = normal(32, 32) / 6
SHAPED = {
    "reversed": lambda x, z, s: rms(x, s)[..., ::-1] * z,
    "an odd slice": lambda x, z, s: rms(x, s)[..., 3:10] * 2,
    "one column": lambda x, z, s: rms(x, s) * z[..., :1],
    "some rows": lambda x, z, s: rms(x, s)[:, 1:] + z[:, :-1],
    "rows reversed": lambda x, z, s: rms(x, s)[::-1] + z,
    "joined before": lambda x, z, s: rms(jnp.concatenate([x, z], -1)),
    "rotated before": lambda x, z, s: rms(rotated(x) * z, s),
    "groups": lambda x, z, s: rms((x * jax.nn.silu(z)).reshape(2, 5, 4, 8)).reshape(x.shape) * s,
    "an ensemble": lambda x, z, s: rms(x)[None] * z[:, :1, None] * s,
    "through a matmul": lambda x, z, s: rms(x + z, s) * jax.nn.sigmoid(rms(x + z, s) @ W),
    "gated by its own sum": lambda x, z, s: rms(x + z, s) * jax.nn.sigmoid((x + z) @ W),
    "a residual stream": lambda x, z, s: x + rms(x, s) @ W + rms(x) @ W,
    "statistics returned": lambda x, z, s: (rms(x, s), (x * x).mean(-1), rms(x, s) > 0),
    "only a statistic": lambda x, z, s: (rms(x, s) * z).sum(-1),
    "over the rows": lambda x, z, s: rms(x, s) - rms(x, s).mean(1, keepdims=True),
    "a named result": lambda x, z, s: jnp.tanh(checkpoint_name(rms(x, s), "y")) * z,
    "a softmax, which has its own rule": lambda x, z, s: jax.nn.softmax(rms(x, s)) * z,
    "a barrier": lambda x, z, s: lax.optimization_barrier(rms(x, s)) * z,
    "a vector": lambda x, z, s: rms(s) * 2,
    "slices of one array": lambda x, z, s: [
        rms(part, s) for part in jnp.split(jnp.concatenate([x, z, x], -1) @ jnp.eye(96), 3, -1)[1:]
    ],
    "slices of rows": lambda x, z, s: rms(lax.optimization_barrier(x)[:, 1:4], s),
    "a table's rows": lambda x, z, s: rms(x) * z[0, 1] + z[1, 2],
    "its own scale": lambda x, z, s: rms(x, x) + x,
}


@pytest.mark.parametrize("name", tiers(SHAPED, quick=("a residual stream", "statistics returned")))
def test_shapes_and_paths_round_a_norm(name):
    got = merged(with_gradients(fuse(SHAPED[name], **INTERPRETED)), X, Z, SCALE)
    assert_close(got, folded(with_gradients(SHAPED[name]), X, Z, SCALE))


SAME_SIZES = {
    "stacked before the rows": (lambda x: jnp.stack([rms(x), x]), (2, 8)),
    "stacked among the rows": (lambda x: jnp.stack([rms(x), x], 1), (5, 2, 8)),
    "stacked after the rows": (lambda x: jnp.stack([rms(x), x], 2), (2, 2, 8)),
    "unstacked before the rows": (lambda x: rms(jnp.subtract(*jnp.unstack(x))), (2, 2, 8)),
    "unstacked among the rows": (lambda x: rms(jnp.subtract(*jnp.unstack(x, axis=1))), (3, 2, 2, 8)),
    "joined along the rows": (lambda x: jnp.concatenate([rms(x), x]), (2, 8)),
    "tiled along the rows": (lambda x: jnp.tile(rms(x), (2, 1)), (2, 8)),
    "broadcast before the rows": (lambda x: jnp.broadcast_to(rms(x), (2, 2, 8)) * normal(2, 1, 1), (2, 8)),
    "an empty neighbour": (lambda x: (rms(x), rms(x)[..., None] * jnp.ones(0)), (2, 8)),
}


@SLOW
@pytest.mark.parametrize(("function", "shape"), SAME_SIZES.values(), ids=SAME_SIZES)
def test_rows_are_not_taken_for_columns(function, shape):
    check(function, normal(*shape))


ODD_NORMS = {
    "scales the columns": (lambda x: x * lax.rsqrt((x * x).sum(-1)), normal(5, 5)),
    "axes apart": (lambda x: x * lax.rsqrt((x * x).sum((0, 2, 4), keepdims=True)), normal(2, 2, 2, 2, 2)),
    "complex": (lambda x: x / jnp.sqrt((x * x).sum(-1, keepdims=True)), X + 1j),
    "empty": (rms, X[:0]),
    "width 1": (rms, X[..., :1]),
    "constant": (lambda x: x @ (jax.nn.standardize(jnp.zeros((32, 32))) + 1), X),
}


@SLOW
@pytest.mark.parametrize(("function", "x"), ODD_NORMS.values(), ids=ODD_NORMS)
def test_what_may_have_no_kernel_keeps_its_values(function, x):
    np.testing.assert_allclose(fuse(function, **INTERPRETED)(x), function(x), rtol=1e-5, atol=1e-5)


@SLOW
def test_a_row_made_of_two_broadcasts_and_used_again():
    def function(tokens, positions, w):
        h = tokens + positions
        return h + jax.nn.standardize(h) @ w

    check(function, normal(3, 1, 8), normal(1, 5, 8), normal(8, 8))


@SLOW
def test_constants_that_print_alike_stay_apart():
    with np.printoptions(precision=2, suppress=True):
        for factor in (0.001, 0.004):
            check(lambda x, factor=factor: rms(x) * factor, normal(2, 8), transform=lambda f: f)


@SLOW
def test_many_results():
    check(lambda x, ws: [jnp.tanh(jax.nn.standardize(x) * w + 1) for w in ws], normal(2, 8), list(normal(14, 8)))


@SLOW
def test_repeated_squares_are_not_multiplied_out():
    def function(x):
        y = jnp.tanh(jax.nn.standardize(x))
        return y + functools.reduce(lambda power, _: power * power, range(12), y)

    check(function, normal(2, 8))


def test_our_own_norm_keeps_its_accurate_statistics(monkeypatch):
    monkeypatch.setenv("FUSEDNORM_IMPLEMENTATION", "triton")  # Or JAX 0.11 leaves a small forward to XLA.
    x = 1e4 + normal(4, 768)
    got = merged(fuse(lambda x: jax.nn.relu(fusednorm.layer_norm(x)), **INTERPRETED), x, whole=True)
    assert_close(got, jax.nn.relu(jax.nn.standardize(x - 1e4, epsilon=1e-6)), 2e-3)


@SLOW
def test_convolutions_beside_a_norm():
    def function(x, w):
        options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "rhs_dilation": (1, 2), "feature_group_count": 2}
        return rms(lax.conv_general_dilated(x, w, (2, 1), "SAME", **options))

    check(function, normal(2, 6, 7, 8), normal(3, 3, 4, 16), tolerance=1e-4)


@SLOW
@pytest.mark.parametrize(("name", "width"), [("mish", 1001), ("over the largest", 20000), ("halves swapped", 1002)])
def test_rows_of_any_width(name, width):
    def function(x, scale, epsilon):
        return UNARY[name](jax.nn.standardize(rms(x, scale), epsilon=epsilon) + scale)

    arguments = normal(3, width), normal(width), np.float32(0.1)
    got = merged(fuse(with_gradients(function), **INTERPRETED), *arguments)
    # Eagerly: under `jit`, XLA works the row out twice with different roundings, and its gradient misses the maximum.
    want = with_gradients(function)(*arguments)
    assert_close((got[0], got[1][:2]), (want[0], want[1][:2]), 2e-4)
    # Epsilon's gradient is one sum of random signs, so its error goes by the size of the terms that cancel.
    assert_close(got[1][2], want[1][2], 1e-5, floor=np.sqrt(3 * width))


@SLOW
@pytest.mark.parametrize(
    ("axes", "shape"),
    [(((1, 1, None), 1), (2, 5, 32)), (((1, 0, None), 0), (4, 4, 4)), (((0, 1, None), 1), (2, 5, 32))],
    ids=str,
)
def test_rows_that_vmap_transposes(axes, shape):
    def function(x, z, scale):
        h = x + z
        return h, jax.nn.silu(nn.LayerNorm(use_bias=False).apply({"params": {"scale": scale}}, h)) * z

    x, z = (np.moveaxis(normal(*shape, seed=i), 0, axes[0][i]) for i in range(2))
    check(jax.vmap(function, *axes), x, z, normal(shape[-1]), tolerance=1e-4)


def test_masks_and_integers_are_operands():
    check(
        lambda x, keep, n: rms(jnp.where(keep, x, 0)) * n.astype(x.dtype),
        X,
        Z > -1,
        np.int8(Z * 3),
        whole=True,
    )


@SLOW
def test_f64(x64):
    check(lambda x, s: jax.nn.gelu(rms(x, s) + 0.1), np.float64(X), np.float64(SCALE), tolerance=1e-12)


@pytest.mark.parametrize("dtype", tiers(["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"], ["float8_e4m3fn"]))
def test_a_cast_rounds_and_overflows_as_xlas_does(dtype):
    factors = np.float32([1e-7, 1e-3, 0.3, 3.1, 448, 463, 465, 57344, 61000, 62000, 1e5, np.inf, np.nan, 0, 17, 19])
    factors = np.concatenate([factors, -factors])

    def function(x, factors):
        y = (x * lax.rsqrt((x * x).mean(-1, keepdims=True)) * factors).astype(dtype)
        return y, y.astype(jnp.float32) * 2

    y, doubled = merged(fuse(function, **INTERPRETED), np.ones((2, 32), np.float32), factors)
    with np.errstate(over="ignore"):
        want = np.float32(factors.astype(jnp.dtype(dtype)))
    np.testing.assert_array_equal(np.float32(y[0]), want)
    if dtype.startswith("float8"):  # XLA drops a cast to 16 bits and back before the pass sees it.
        np.testing.assert_array_equal(doubled[0], 2 * want)


@SLOW
@pytest.mark.parametrize("bits", [(8, 7), (5, 10), (4, 3), (5, 23)], ids=str)
def test_reduce_precision(bits):
    def function(x, factors):
        return lax.reduce_precision(x * lax.rsqrt((x * x).mean(-1, keepdims=True)) * factors, *bits)

    arguments = np.ones((2, 32), np.float32), SCALE * np.logspace(-8, 6, 32, dtype=np.float32)
    np.testing.assert_array_equal(merged(fuse(function, **INTERPRETED), *arguments), function(*arguments))


def test_a_sum_that_is_stored_is_normalized_as_it_is_rounded():
    def function(x, r):
        h = x + r
        return h, rms(h.astype(jnp.float32))

    h, y = merged(fuse(function, **INTERPRETED), X.astype(jnp.bfloat16), Z.astype(jnp.bfloat16), whole=True)
    assert_close(y, rms(np.float32(h)), 1e-6)


@SLOW
@pytest.mark.parametrize("width", [64, 384])
def test_a_rows_bits_do_not_depend_on_its_batch(width):
    fused = fuse(lambda x, s: jax.nn.silu(rms(x + 1, s)), **INTERPRETED)

    def step(rows):
        x = normal(70, width)[:rows]
        y, pull = jax.vjp(fused, x, normal(width))
        return y[0], pull(x)[0][0]

    jax.tree.map(np.testing.assert_array_equal, step(1), step(70))


def test_the_source_can_be_printed_and_reads_like_its_formula(caplog):
    with caplog.at_level("DEBUG", "fusednorm"):
        fuse(lambda x, z: rms(x, 7.25) * jax.nn.silu(z), **INTERPRETED)(X, Z)
    assert "def fusednorm_merged_norm_sigmoid_forward(" in caplog.text and "ops.logistic(x" in caplog.text


@over(TRITON_KERNELS)
def test_functions_that_differ_only_in_an_array_that_they_close_over(backend):
    for scale in (normal(32, seed=1), jnp.asarray(normal(32, seed=2)), normal(32, seed=3)):
        assert_close(fuse(lambda x, scale=scale: rms(x, scale), **backend)(X), rms(X, scale))


ROWS, WIDE, SQUARE = normal(8, 16), normal(8, 1024), normal(64, 64)
BESIDE_A_NORM = {
    "a complex factor": (lambda a: (a @ a) * (2 + 1j), (SQUARE + 1j * SQUARE.T).astype(np.complex64)),
    "top_k": (lambda a: lax.top_k(a, 4), WIDE),
    "a long sort": (jnp.sort, normal(2**15)),
    "4-bit weights": (lambda a: a.astype(jnp.float32) * 2, np.arange(-8, 8).astype(jnp.int4)),
}


@pytest.mark.parametrize("name", tiers(BESIDE_A_NORM, quick=["a complex factor"]))
def test_the_rest_of_the_program_keeps_its_values(name):
    function, given = BESIDE_A_NORM[name]
    found, _ = merged(fuse(lambda a, x: (function(a), rms(x)), **INTERPRETED), given, ROWS)
    for got, want in zip(jax.tree.leaves(found), jax.tree.leaves(function(given)), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-3)


@pytest.mark.parametrize("transform", [lambda f: f, lambda f: lambda x: jax.jvp(f, (x,), (x,))], ids=["value", "jvp"])
def test_an_eager_vmap_with_a_mean_over_its_axis(transform):
    def function(x):
        return rms(x - lax.pmean(x, "rows"))

    got, want = (jax.vmap(transform(f), axis_name="rows")(ROWS) for f in (fuse(function, **INTERPRETED), function))
    assert_close(got, want, floor=1)


@pytest.mark.parametrize(
    ("function", "cause"),
    [(lambda x: jax.new_ref(x)[...], "with the effect"), (jnp.linalg.inv, "which only a GPU has, at test_values.py")],
)
def test_what_the_cpu_cannot_run_is_an_error_before_it_starts(function, cause):
    with pytest.raises(ValueError, match=cause):
        jax.jit(fuse(lambda x: function(rms(x)), **INTERPRETED)).lower(SQUARE)
