"""Values and types at the edges: each gives the right result, alone and in a merged kernel."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fusednorm import add_layer_norm, add_rms_norm, fuse, layer_norm, rms_norm
from fusednorm.bench import accuracy
from fusednorm.bench.accuracy import Case, oracle
from fusednorm.flax_layers.nnx import FusedLayerNorm
from tests.backends import EVERY, TRITON, TRITON_KERNELS, on, over
from tests.compiling import folded
from tests.covers import SLOW
from tests.functions import assert_close, merged, normal, run_on_kernels, with_gradients
from tests.kernels.fuse.support import NEEDS_THE_PASS

pytestmark = pytest.mark.accuracy
either_norm = pytest.mark.parametrize("center", [True, False], ids=["layer", "rms"])


def seeded(examples):
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


def norm_of(center, **options):
    return functools.partial(layer_norm if center else rms_norm, **options)


def y_and_dx(norm):
    def step(x, dy):
        y, pull = jax.vjp(norm, x)
        return y, pull(dy)[0]

    return jax.jit(step)


def truth(x, dy, center, epsilon=1e-6):
    options = dict(center=center, axes=(1,), epsilon=epsilon, scale_offset=0.0, round_before_scale_to=None)
    results = oracle.norm(x, dy, None, None, None, **options)
    return results["y"], results["dx"]


def row_errors(got, want):
    return np.linalg.norm(np.float64(got) - want, axis=1) / np.linalg.norm(want, axis=1)


@over(EVERY)
@either_norm
def test_a_row_whose_squares_overflow_is_right_and_one_with_an_infinity_is_nan(backend, center):
    x, dy = normal(4, 4096) * np.float32([[1], [1e18], [1], [1e16]]), normal(4, 4096, seed=1)
    want = truth(x, dy, center)
    x[0, 5] = np.inf
    for got, right in zip(y_and_dx(norm_of(center, **backend))(x, dy), want, strict=True):
        assert np.isnan(got[0]).all() and max(row_errors(got, right)[1:]) < 1e-5


@over(EVERY)
@either_norm
@pytest.mark.parametrize(
    ("dtype", "bound"),
    [("float32", 1e-5), *(pytest.param(*p, marks=pytest.mark.slow) for p in [("bfloat16", 4e-3), ("float16", 6e-4)])],
)
def test_magnitudes_over_the_whole_range(backend, center, dtype, bound):
    info, norm = jnp.finfo(dtype), jax.jit(norm_of(center, dtype="float32", **backend))
    # XLA flushes f32's subnormals, so a row's differences must stay above them.
    bottom, top = max(info.minexp + 10, np.finfo(np.float32).minexp + 24), np.log2(float(info.max)) - 3

    @seeded(3)
    @given(st.floats(0, 1))
    def check(offset):
        powers = np.linspace(bottom, top - 1, 16) + offset
        x = (normal(16, 128) * 2.0 ** powers[:, None]).astype(info.dtype)
        assert max(row_errors(norm(x), truth(x, x, center)[0])) <= bound

    check()


@over(EVERY)
@pytest.mark.parametrize("width", [768, pytest.param(5120, marks=pytest.mark.slow)])
def test_constant_rows(backend, width):
    step, dy = y_and_dx(norm_of(True, epsilon=1e-12, **backend)), normal(8, width)

    @seeded(3)
    @given(
        st.lists(
            st.floats(width=32, allow_nan=False, allow_infinity=False, allow_subnormal=False), min_size=7, max_size=7
        )
    )
    def check(values):
        x = np.repeat(np.float32([100000.7, *values])[:, None], width, 1)
        y, dx = step(x, dy)
        assert not np.asarray(y).any() and max(row_errors(dx, truth(x, dy, True, 1e-12)[1])) < 1e-5

    check()


@pytest.mark.parametrize("has_residual", [True, False])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e3m4"])
@pytest.mark.parametrize(("add_norm", "norm"), [(add_rms_norm, rms_norm), (add_layer_norm, layer_norm)])
def test_an_8_bit_sum_is_rounded_as_astype_does(add_norm, norm, dtype, has_residual):
    @jax.jit
    def step(x):
        (y, total), pull = jax.vjp(lambda x: add_norm(x, x * 0 if has_residual else None, residual_dtype=dtype), x)
        return y, total, pull((x[::-1] * 1e-6, jnp.zeros_like(total)))[0]

    plain = y_and_dx(norm)

    @seeded(10)
    @given(st.lists(st.floats(-1, 1, width=32), min_size=3, max_size=3))
    def check(shares):
        x = np.float32([0.67, *shares, 1e-4, 0.01]) * float(jnp.finfo(dtype).max)
        (y, total, dx), rounded = step(x), np.float32(x.astype(jnp.dtype(dtype)))
        np.testing.assert_array_equal(np.float32(total), rounded)
        assert_close((y, dx), plain(rounded, x[::-1] * 1e-6), 1e-4)

    check()
    x = np.float32([300, 1, 2, 3])
    assert add_norm(x, x * 0 if has_residual else None, residual_dtype="float8_e4m3fn")[1].tolist() == [288, 1, 2, 3]


def test_an_8_bit_residual_is_added_in_the_dtype_asked_for():
    x = normal(2, 8)
    eight = x.astype(jnp.float8_e4m3fn)
    assert_close(add_rms_norm(x, eight, residual_dtype="float32"), add_rms_norm(x, np.float32(eight)))


@pytest.mark.parametrize("wide", [False, True], ids=["x32", "x64"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("number", [1.001, 2])
def test_a_weakly_typed_residual_gives_way(dtype, number, wide):
    with jax.enable_x64(wide):
        x, weak = jnp.asarray(normal(2, 128, dtype=dtype)), jnp.full((2, 128), number)
        layer = FusedLayerNorm(128, rngs=nnx.Rngs(0), promote_dtype=lambda arrays, dtype: arrays)
        for add_norm in (functools.partial(add_rms_norm, **TRITON), lambda x, weak: add_layer_norm(weak, x)):
            assert jax.eval_shape(add_norm, x, weak)[1].dtype == dtype
        assert jax.eval_shape(lambda x, weak: layer(x, residual=weak), x, weak)[1].dtype == dtype
        assert_close(add_rms_norm(x, weak), (rms_norm(x + weak), x + weak), 0)


@pytest.mark.parametrize(
    ("backend", "center", "width", "param_dtype"),
    [
        *on("triton", (True, 256, "bfloat16")),
        *on("triton", (True, 16384, "float32"), marks=SLOW),
        *on("pallas", (False, 256, "bfloat16"), marks=SLOW),
    ],
)
def test_a_rows_bits_do_not_depend_on_its_batch_with_per_sample_parameters(backend, center, width, param_dtype):
    case = Case((4, 3, width), center=center, param_shape=(4, 1, width), param_dtype=param_dtype, use_bias=False)
    values = accuracy.inputs(case)
    whole = jax.jit(accuracy.step(case, **backend))(values)
    for samples, tokens in ((1, 3), (2, 1)):
        part = jax.jit(accuracy.step(case, **backend))({k: v[:samples, :tokens] for k, v in values.items()})
        for name in ("y", "dx"):
            np.testing.assert_array_equal(part[name], whole[name][:samples, :tokens], name)


@over(TRITON_KERNELS)
@either_norm
def test_a_traced_epsilon_is_fused_and_has_a_gradient(backend, center):
    def function(x, scale, epsilon, **backend):
        return (layer_norm if center else rms_norm)(x, scale, epsilon=epsilon, **backend)

    def formula(x, scale, epsilon):
        x -= center * x.mean(-1, keepdims=True)
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + epsilon) * scale

    arguments = jnp.asarray(normal(37, 96)), normal(96), jnp.float32(0.3)
    want = folded(with_gradients(formula), *arguments)
    assert_close(run_on_kernels(with_gradients(functools.partial(function, **backend)), *arguments), want)


@SLOW
@NEEDS_THE_PASS
@pytest.mark.gpu_compiler
def test_a_merged_layer_keeps_its_answers_on_huge_infinite_and_constant_rows():
    x, dy = normal(4, 768) * np.float32([[1], [1e18], [0], [1e-18]]), normal(4, 768, seed=1)
    x[2] = 100000.7
    want = truth(-x, -dy, True, 1e-12)
    x[0, 5] = np.inf
    y, dx = merged(fuse(y_and_dx(lambda x: -layer_norm(-x, epsilon=1e-12)), **TRITON), x, dy)
    assert np.isnan(y[0]).all() and np.isnan(dx[0]).all() and not np.asarray(y[2]).any()
    assert max(*row_errors(-y[1::2], want[0][1::2]), *row_errors(-dx[1:], want[1][1:])) < 1e-5


def test_an_nnx_layers_array_epsilon_is_fused():
    layer, x = FusedLayerNorm(96, epsilon=jnp.float32(0.3), rngs=nnx.Rngs(0), **TRITON), normal(3, 96)
    assert_close(run_on_kernels(lambda layer: layer(x), layer), layer_norm(x, epsilon=0.3))
