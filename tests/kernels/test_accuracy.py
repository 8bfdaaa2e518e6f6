"""One suite for every back end: the bounds on hard inputs, and the properties that bounds don't catch."""

import dataclasses
import fnmatch

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusednorm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from fusednorm.bench import accuracy
from fusednorm.bench.accuracy import Case
from fusednorm.bench.workloads import cases
from tests import one_case
from tests.backends import EVERY, GENERAL, KERNELS, accepts, on, over
from tests.covers import SLOW, VERSIONS

pytestmark = pytest.mark.accuracy
HARD = cases.all_cases()


def named(*patterns, marks=()):
    found = [fnmatch.filter(HARD, pattern) for pattern in patterns]
    assert all(found), patterns
    return {name: marks for names in found for name in names}


def on_triton():
    """Its interpreter is cheap, so it leaves out only what repeats a path."""
    one_pass = {name: case for name, case in HARD.items() if case.use_fast_variance}
    return (
        {name: SLOW if case.width > 4096 else () for name, case in one_pass.items() if case.width <= 2**15}
        | named("dtypes: layer * 9x256", "dtypes: rms float64 *", marks=VERSIONS)
        | named(
            "constant rows: * use_fast_variance=False",
            "f16 overflow: * use_fast_variance=False",
            "padding lanes: * 5x17 use_fast_variance=False",
        )
        | named(
            "cancellation: * use_fast_variance=False",
            "leading *: * float32 * use_fast_variance=False",
            "offset and wide: * 2x53248",
            "wide rows: layer bfloat16 2x53248 *",
            "wide rows: rms float32 2x65537",
            marks=SLOW,
        )
    )


# A GPU runs every hard case. Here each costs a compile, so these stand for the rest.
ON_THE_CPU = {
    "triton-interpreted": on_triton(),
    "reference": named("dtypes: layer bfloat16 9x256", marks=VERSIONS)
    | named("cancellation: layer float32 64x768", "f32 residual stream: rms * residual=float32")
    | named(
        "dtypes: rms float16 *",
        "dtypes: rms float64 *",
        "native sums: rms bfloat16 16x4096 *",
        "f16 *: layer * promote_stats=False",
        "f16 *: rms *",
        "padding lanes: layer float32 5x17",
        "ragged last tile: rms * epsilon=0",
        "wide rows: layer float16 * promote_stats=False",
        "wide rows: rms float32 *",
        "no parameters: rms *",
        "no scale: *",
        "wide result: layer *",
        "f32 residual stream: layer * residual_dtype=float32",
        "scale offset: rms *",
        "per-sample parameters: layer *",
        "per-token parameters: rms *",
        "first axis: layer *",
        "two axes: rms *",
        "round before scale: *",
        "cancellation: * param_dtype=float64",
        "cancellation: * 16x768 promote_stats=False",
        "cancellation: layer float32 * use_fast_variance=False",
        "*: layer float32 8x4096",  # Sorted rows and outliers, which share a program.
        "*: layer bfloat16 8x4096 promote_stats=False",
        "constant rows: * 4x1000",
        "offset and wide: * 2x53248",
        marks=SLOW,
    ),
    "pallas-interpreted": named("f32 residual stream: rms * residual=float32", marks=VERSIONS)
    | named(
        "dtypes: rms float16 *",
        "native sums: rms bfloat16 16x4096 *",
        "f16 *: layer * promote_stats=False",
        "ragged last tile: rms * epsilon=0",
        "no parameters: rms *",
        "f32 residual stream: layer * residual_dtype=float32",
        "per-sample parameters: rms *",
        "per-token parameters: layer *",
        "cancellation: layer bfloat16 16x768 promote_stats=False",
        "cancellation: layer float32 * use_fast_variance=False",
        "*: layer float32 8x4096",
        "*: layer bfloat16 8x4096 promote_stats=False",
        marks=SLOW,
    ),
}


def hard_cases():
    for backend_name, backend in EVERY.items():
        if not backend_name.endswith("-gpu"):
            for name, marks in ON_THE_CPU[backend_name].items():
                yield pytest.param(backend, HARD[name], id=f"{backend_name}: {name}", marks=marks)
            continue
        for name, case in (HARD | {f"long loop: {case}": case for case in cases.LONG_LOOPS}).items():
            if accepts(backend, case):
                yield pytest.param(backend, case, id=f"{backend_name}: {name}")


@pytest.mark.parametrize(("backend", "case"), list(hard_cases()))
def test_meets_the_bounds(backend, case):
    assert not one_case.failures(case, **backend)


@pytest.mark.parametrize("name", ["y", "dx", "dscale", "dbias"])
def test_the_bounds_catch_a_small_error(name):
    case = Case((4, 64))
    results = one_case.run(case)
    results[name] = results[name] * np.float32(1.0001)
    assert [found for found, error in accuracy.errors(case, results).items() if not error.ok] == [name]


@pytest.mark.parametrize(
    ("backend", "case"),
    [
        *on("triton", Case((10, 1024), "bfloat16"), Case((10, 1024), "float16", center=False)),
        *on("reference pallas", Case((10, 1024), "bfloat16"), Case((10, 1024), "float16", center=False), marks=SLOW),
    ],
)
def test_promoted_results_are_rounded_once(backend, case):
    results, truth = one_case.run(case, **backend), accuracy.expected(case)
    for name in ("y", "dx"):
        assert np.mean(results[name] == truth[name].astype(results[name].dtype)) >= 0.99


@over(EVERY, slow="reference pallas")
def test_native_sums_are_a_tree_and_really_native(backend):
    case = Case((128, 4096), "bfloat16", center=False, promote_stats=False)
    operands = {name: value for name, value in accuracy.inputs(case).items() if name != "dy"}
    y = np.asarray(jax.jit(accuracy.forward(case, **backend))(operands)["y"])
    truth = accuracy.expected(case)["y"]
    assert np.linalg.norm(y.astype(np.float64) - truth) / np.linalg.norm(truth) <= 4e-3
    assert np.mean(y == truth.astype(y.dtype)) < 0.95


@over(EVERY, slow="reference pallas")
def test_round_before_scale_rounds_there(backend):
    case = Case((10, 1024), "bfloat16", center=False, round_before_scale=True)
    y = one_case.run(case, **backend)["y"]
    assert np.mean(y == accuracy.expected(case)["y"].astype(y.dtype)) >= 0.99


@pytest.mark.parametrize(
    ("backend", "use_fast_variance", "value", "dtype"),
    [
        *on("triton", (True, 1000.1, "float32"), (True, 77.0, "bfloat16"), (False, -3.3e7, "float32")),
        *on(
            "reference pallas",
            (True, 1000.1, "float32"),
            (True, -3.3e7, "float32"),
            (False, 77.0, "bfloat16"),
            marks=SLOW,
        ),
    ],
)
def test_a_constant_row_gives_exactly_the_bias(backend, use_fast_variance, value, dtype):
    width = 896 if backend["implementation"] == "pallas" else 1000
    bias = jnp.linspace(-1, 1, width).astype(dtype)
    x = jnp.full((4, width), value, dtype)
    y = layer_norm(x, jnp.full(width, 2.0), bias, use_fast_variance=use_fast_variance, **backend)
    np.testing.assert_array_equal(y, np.broadcast_to(bias, y.shape))


@over(EVERY, slow="reference pallas")
def test_a_tiny_epsilon_survives_native_f16(backend):
    bias = jnp.arange(128, dtype=jnp.float16)
    y = layer_norm(jnp.zeros((2, 128), jnp.float16), None, bias, epsilon=1e-12, promote_stats=False, **backend)
    np.testing.assert_array_equal(y, np.broadcast_to(bias, y.shape))


@over(GENERAL, slow="reference")
def test_a_zero_in_the_scale_still_has_a_gradient(backend):
    dscale = jax.grad(lambda scale: rms_norm(jnp.arange(1.0, 5), scale, **backend).sum())(jnp.array([0.0, 1, 1, 1]))
    assert dscale[0] == pytest.approx(0.3651, abs=1e-4)


@pytest.mark.parametrize(
    ("backend", "shape", "center"),
    [
        *on("reference triton", ((8,), True), ((4, 1), True), ((0, 8), False), ((2, 0, 8), True), ((4, 0), True)),
        *on("reference triton", ((4, 1), False), ((4, 0), False), marks=SLOW),
    ],
)
def test_degenerate_shapes(backend, shape, center):
    case = Case(shape, center=center)
    if 0 not in shape:
        assert not one_case.failures(case, **backend)
        return
    values, results = accuracy.inputs(case), one_case.run(case, **backend)
    assert results["y"].shape == results["dx"].shape == shape
    np.testing.assert_array_equal(results["dscale"], np.zeros_like(values["scale"]), strict=True)


@over(KERNELS, slow="pallas")
def test_a_rows_bits_do_not_depend_on_its_batch(backend):
    # Every third row is far from zero, so the first shares its tile with rows that repeat their sums.
    case = Case((512, 64), x=lambda normal: normal + 50 * (np.arange(512)[:, None] % 3 == 1))
    values = accuracy.inputs(case)
    step = jax.jit(accuracy.step(case, **backend))
    alone, *others = (step(values | {n: values[n][:rows] for n in ("x", "dy")}) for rows in (1, 255, 512))
    for other in others:
        np.testing.assert_array_equal(other["y"][0], alone["y"][0])
        np.testing.assert_array_equal(other["dx"][0], alone["dx"][0])


@over(KERNELS, slow="pallas")
def test_the_backward_is_deterministic(backend):
    case = Case((50, 256), "bfloat16")
    jax.tree.map(np.testing.assert_array_equal, one_case.run(case, **backend), one_case.run(case, **backend))


@pytest.mark.parametrize(
    ("backend", "center", "bad"),
    [
        *on("triton", (True, np.nan), (False, np.inf)),
        *on("reference pallas", (True, np.nan), (False, np.inf), marks=SLOW),
    ],
)
def test_a_bad_value_stays_in_its_row(backend, center, bad):
    case = Case((5, 128), center=center)
    values = accuracy.inputs(case)
    step = jax.jit(accuracy.step(case, **backend))
    clean = step(values)
    spoiled = step(values | {"x": jnp.asarray(values["x"]).at[2, 7].set(bad)})
    for name in ("y", "dx"):
        np.testing.assert_array_equal(np.delete(spoiled[name], 2, 0), np.delete(clean[name], 2, 0))
        assert np.isnan(spoiled[name][2]).any()


@over(EVERY, slow="reference pallas")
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


@pytest.mark.parametrize(
    ("backend", "add_norm"),
    [*on("triton", add_layer_norm, marks=SLOW), *on("reference pallas", add_rms_norm, marks=SLOW)],
)
def test_the_sum_is_rounded_to_the_residual_dtype_and_then_normalized(backend, add_norm):
    x, residual = jax.random.normal(jax.random.key(0), (2, 3, 128), jnp.bfloat16)
    norm = layer_norm if add_norm is add_layer_norm else rms_norm
    exact = np.asarray(x, np.float32) + np.asarray(residual, np.float32)
    for residual_dtype, want in ((None, exact.astype(jnp.bfloat16)), (jnp.float32, exact)):
        y, total = add_norm(x, residual, residual_dtype=residual_dtype, dtype=jnp.float32, **backend)
        np.testing.assert_array_equal(np.asarray(total), want, strict=True)
        np.testing.assert_allclose(y, norm(want, dtype=jnp.float32), atol=1e-5)


@over(EVERY, slow="reference pallas")
def test_the_scale_offset_is_added_in_f32(backend):
    case = Case((2, 128), center=False, param_dtype="bfloat16", scale_offset=1, scale=lambda normal: 0.002 * normal)
    assert not one_case.failures(case, **backend)  # In bf16, 1 + scale would be 1.


@pytest.mark.parametrize(
    ("backend", "case"),
    [
        *on(
            "triton",
            Case((3, 4, 8), param_shape=(3, 4, 1)),
            Case((3, 4, 8), axes=(1, 2), param_shape=(1, 1, 8)),
            Case((3, 4, 8), axes=(1,), param_shape=(1, 1, 8)),
            Case((2, 3, 5, 8), param_shape=(1, 3, 1, 8)),
            Case((2, 3, 5, 8), param_shape=(2, 1, 5, 8)),
        ),
        *on(
            "triton",
            Case((2, 1100, 40), "bfloat16", axes=(1,), residual="bfloat16"),
            Case((2, 2, 20000), "bfloat16", param_shape=(2, 1, 20000), residual="float32"),
            marks=SLOW,
        ),
        *on(
            "reference",
            Case((3, 4, 8), param_shape=(3, 4, 1)),
            Case((3, 4, 8), axes=(1,), param_shape=(1, 1, 8)),
            Case((2, 3, 5, 8), param_shape=(2, 1, 5, 8)),
            marks=SLOW,
        ),
    ],
)
def test_unusual_layouts(backend, case):
    assert not one_case.failures(case, **backend)


@over(GENERAL, slow="reference")
@pytest.mark.parametrize("wanted", ["x", "scale", "bias", "residual"])
def test_one_gradient_alone(backend, wanted):
    case = dataclasses.replace(Case((2, 3, 16)), residual="float32")
    values = accuracy.inputs(case)
    operands = {name: values[name] for name in ("x", "scale", "bias", "residual")}
    _, pull = jax.vjp(lambda v: accuracy.forward(case, **backend)(operands | {wanted: v}), values[wanted])
    (gradient,) = pull({"y": values["dy"], "total": values["dtotal"]})
    assert accuracy.errors(case, {f"d{wanted}": np.asarray(gradient)})[f"d{wanted}"].ok


@over(EVERY, slow="reference pallas")
def test_a_nan_in_x_does_not_reach_dbias(backend):
    case = Case((2, 5120), "bfloat16")  # Wide enough for Triton's backward to recompute.
    values = accuracy.inputs(case)
    values["x"][0, 0] = np.nan
    assert np.isfinite(jax.jit(accuracy.step(case, **backend))(values)["dbias"]).all()


@pytest.mark.parametrize(
    ("backend", "dtype"), [*on("triton", "bfloat16", "float16"), *on("reference", "float16", marks=SLOW)]
)
def test_native_sums_with_an_f64_result(backend, dtype):
    assert not one_case.failures(Case((3, 96), dtype, out_dtype="float64", promote_stats=False), **backend)
