"""One suite for every back end: the bounds on hard inputs, and the properties that bounds don't catch."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusednorm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from fusednorm.bench import accuracy
from fusednorm.bench.accuracy import Case
from fusednorm.bench.workloads import cases
from tests.backends import EVERY, GENERAL, KERNELS, accepts, over

pytestmark = pytest.mark.accuracy
either_norm = pytest.mark.parametrize("center", [True, False], ids=["layer", "rms"])


def hard_cases():
    for backend_name, backend in EVERY.items():
        for name, case in cases.all_cases().items():
            if accepts(backend, case):
                is_huge = case.width > 2**17 or (case.width > 2**15 and not (case.center and "65537" in name))
                marks = [pytest.mark.versions] * (name.startswith(("dtypes", "f16 overflow", "residual")))
                # The Mosaic GPU interpreter takes seconds a case.
                marks += [pytest.mark.slow] * (backend_name == "pallas-interpreted" and not (marks and case.center))
                marks += [pytest.mark.slow] * ("interpreted" in backend_name and is_huge)
                yield pytest.param(backend, case, id=f"{backend_name}: {name}", marks=marks)
        if backend_name.endswith("-gpu"):
            for case in cases.LONG_LOOPS:
                if accepts(backend, case):
                    yield pytest.param(backend, case, id=f"{backend_name}: long loop: {case}")


@pytest.mark.parametrize(("backend", "case"), list(hard_cases()))
@pytest.mark.sweep
def test_meets_the_bounds(backend, case):
    assert not accuracy.failures(case, **backend)


@pytest.mark.parametrize("name", ["y", "dx", "dscale", "dbias"])
def test_the_bounds_catch_a_small_error(name):
    case = Case((4, 64))
    results = accuracy.run(case)
    results[name] = results[name] * np.float32(1.0001)
    assert [found for found, error in accuracy.errors(case, results).items() if not error.ok] == [name]


@over(EVERY)
@either_norm
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_promoted_results_are_rounded_once(backend, center, dtype):
    case = Case((10, 1024), dtype, center)
    results, truth = accuracy.run(case, **backend), accuracy.expected(case)
    for name in ("y", "dx"):
        assert np.mean(results[name] == truth[name].astype(results[name].dtype)) >= 0.99


@over(EVERY)
def test_native_sums_are_a_tree_and_really_native(backend):
    case = Case((128, 4096), "bfloat16", center=False, promote_stats=False)
    operands = {name: value for name, value in accuracy.inputs(case).items() if name != "dy"}
    y = np.asarray(jax.jit(accuracy.forward(case, **backend))(operands)["y"])
    truth = accuracy.expected(case)["y"]
    assert np.linalg.norm(y.astype(np.float64) - truth) / np.linalg.norm(truth) <= 4e-3
    assert np.mean(y == truth.astype(y.dtype)) < 0.95


@over(EVERY)
def test_round_before_scale_rounds_there(backend):
    case = Case((10, 1024), "bfloat16", center=False, round_before_scale=True)
    y = accuracy.run(case, **backend)["y"]
    assert np.mean(y == accuracy.expected(case)["y"].astype(y.dtype)) >= 0.99


@over(EVERY)
@pytest.mark.parametrize("use_fast_variance", [True, False])
@pytest.mark.parametrize(("value", "dtype"), [(1000.1, "float32"), (-3.3e7, "float32"), (77.0, "bfloat16")])
def test_a_constant_row_gives_exactly_the_bias(backend, use_fast_variance, value, dtype):
    width = 896 if backend["implementation"] == "pallas" else 1000
    bias = jnp.linspace(-1, 1, width).astype(dtype)
    x = jnp.full((4, width), value, dtype)
    y = layer_norm(x, jnp.full(width, 2.0), bias, use_fast_variance=use_fast_variance, **backend)
    np.testing.assert_array_equal(y, np.broadcast_to(bias, y.shape))


@over(EVERY)
def test_a_tiny_epsilon_survives_native_f16(backend):
    bias = jnp.arange(128, dtype=jnp.float16)
    y = layer_norm(jnp.zeros((2, 128), jnp.float16), None, bias, epsilon=1e-12, promote_stats=False, **backend)
    np.testing.assert_array_equal(y, np.broadcast_to(bias, y.shape))


@over(GENERAL)
def test_a_zero_in_the_scale_still_has_a_gradient(backend):
    dscale = jax.grad(lambda scale: rms_norm(jnp.arange(1.0, 5), scale, **backend).sum())(jnp.array([0.0, 1, 1, 1]))
    assert dscale[0] == pytest.approx(0.3651, abs=1e-4)


@over(GENERAL)
@pytest.mark.parametrize("shape", [(8,), (4, 1), (0, 8), (2, 0, 8), (4, 0)], ids=str)
@either_norm
def test_degenerate_shapes(backend, shape, center):
    case = Case(shape, center=center)
    if 0 not in shape:
        assert not accuracy.failures(case, **backend)
        return
    values, results = accuracy.inputs(case), accuracy.run(case, **backend)
    assert results["y"].shape == results["dx"].shape == shape
    np.testing.assert_array_equal(results["dscale"], np.zeros_like(values["scale"]), strict=True)


@over(KERNELS)
@pytest.mark.parametrize("width", [64, 384])
def test_a_rows_bits_do_not_depend_on_its_batch(backend, width):
    # Every third row is far from zero, so the first shares its tile with rows that repeat their sums.
    case = Case((512, width), x=lambda normal: normal + 50 * (np.arange(512)[:, None] % 3 == 1))
    values = accuracy.inputs(case)
    step = jax.jit(accuracy.step(case, **backend))
    alone, *others = (step(values | {n: values[n][:rows] for n in ("x", "dy")}) for rows in (1, 255, 512))
    for other in others:
        np.testing.assert_array_equal(other["y"][0], alone["y"][0])
        np.testing.assert_array_equal(other["dx"][0], alone["dx"][0])


@over(KERNELS)
def test_the_backward_is_deterministic(backend):
    case = Case((50, 256), "bfloat16")
    jax.tree.map(np.testing.assert_array_equal, accuracy.run(case, **backend), accuracy.run(case, **backend))


@over(EVERY)
@either_norm
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_value_stays_in_its_row(backend, center, bad):
    case = Case((5, 128), center=center)
    values = accuracy.inputs(case)
    step = jax.jit(accuracy.step(case, **backend))
    clean = step(values)
    spoiled = step(values | {"x": jnp.asarray(values["x"]).at[2, 7].set(bad)})
    for name in ("y", "dx"):
        np.testing.assert_array_equal(np.delete(spoiled[name], 2, 0), np.delete(clean[name], 2, 0))
        assert np.isnan(spoiled[name][2]).any()


@over(EVERY)
def test_views_and_reused_arrays(backend):
    base = jax.random.normal(jax.random.key(0), (131, 9))

    def outputs(base, norm):
        x = base[1:129, 1:6].T
        y, pull = jax.vjp(lambda x: x + norm(x), x)
        dy = jnp.cos(x)
        return y, pull(dy)[0] + dy, x

    got = jax.jit(lambda base: outputs(base, lambda x: layer_norm(x, **backend)))(base)
    want = outputs(base, lambda x: jax.nn.standardize(x, epsilon=1e-6))
    np.testing.assert_allclose(np.stack(got), np.stack(want), atol=1e-5)


@over(EVERY)
@pytest.mark.parametrize("add_norm", [add_layer_norm, add_rms_norm])
def test_the_sum_is_rounded_to_the_residual_dtype_and_then_normalized(backend, add_norm):
    x, residual = jax.random.normal(jax.random.key(0), (2, 3, 128), jnp.bfloat16)
    norm = layer_norm if add_norm is add_layer_norm else rms_norm
    exact = np.asarray(x, np.float32) + np.asarray(residual, np.float32)
    for residual_dtype, want in ((None, exact.astype(jnp.bfloat16)), (jnp.float32, exact)):
        y, total = add_norm(x, residual, residual_dtype=residual_dtype, dtype=jnp.float32, **backend)
        np.testing.assert_array_equal(np.asarray(total), want, strict=True)
        np.testing.assert_allclose(y, norm(want, dtype=jnp.float32), atol=1e-5)


@over(EVERY)
def test_the_scale_offset_is_added_in_f32(backend):
    case = Case((2, 128), center=False, param_dtype="bfloat16", scale_offset=1, scale=lambda normal: 0.002 * normal)
    assert not accuracy.failures(case, **backend)  # In bf16, 1 + scale would be 1.


@over(GENERAL)
@pytest.mark.parametrize(
    "case",
    [
        Case((3, 4, 8), param_shape=(3, 4, 1)),
        Case((3, 4, 8), axes=(1, 2), param_shape=(1, 1, 8)),
        Case((3, 4, 8), axes=(1,), param_shape=(1, 1, 8)),
        Case((2, 3, 5, 8), param_shape=(1, 3, 1, 8)),
        Case((2, 3, 5, 8), param_shape=(2, 1, 5, 8)),
        Case((2, 1100, 40), "bfloat16", axes=(1,), residual="bfloat16"),
        Case((2, 2, 20000), "bfloat16", param_shape=(2, 1, 20000), residual="float32"),
    ],
    ids=str,
)
def test_unusual_layouts(backend, case):
    assert not accuracy.failures(case, **backend)


@over(GENERAL)
@pytest.mark.parametrize("wanted", ["x", "scale", "bias", "residual"])
def test_one_gradient_alone(backend, wanted):
    case = dataclasses.replace(Case((2, 3, 16)), residual="float32")
    values = accuracy.inputs(case)
    operands = {name: values[name] for name in ("x", "scale", "bias", "residual")}
    _, pull = jax.vjp(lambda v: accuracy.forward(case, **backend)(operands | {wanted: v}), values[wanted])
    (gradient,) = pull({"y": values["dy"], "total": values["dtotal"]})
    assert accuracy.errors(case, {f"d{wanted}": np.asarray(gradient)})[f"d{wanted}"].ok


@over(EVERY)
def test_a_nan_in_x_does_not_reach_dbias(backend):
    case = Case((2, 5120), "bfloat16")  # Wide enough for Triton's backward to recompute.
    values = accuracy.inputs(case)
    values["x"][0, 0] = np.nan
    assert np.isfinite(jax.jit(accuracy.step(case, **backend))(values)["dbias"]).all()


@over(GENERAL)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_native_sums_with_an_f64_result(backend, dtype):
    assert not accuracy.failures(Case((3, 96), dtype, out_dtype="float64", promote_stats=False), **backend)
