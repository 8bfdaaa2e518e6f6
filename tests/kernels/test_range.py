"""Rows from the least normal values to the largest finite ones give the right y and gradients, on every path."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import fusednorm
from fusednorm.bench import accuracy
from fusednorm.bench.accuracy import Case
from fusednorm.bench.workloads import shapes
from fusednorm.kernels import compat, offline
from fusednorm.kernels.api.normalize import normalize
from fusednorm.kernels.backends.planning import splitting
from fusednorm.kernels.backends.triton import passes
from fusednorm.kernels.hlo import traffic
from fusednorm.kernels.ir import device
from tests import machine_code
from tests.backends import GENERAL, REFERENCE, on, over
from tests.covers import SLOW
from tests.kernels.extremes import extreme, wrong_rows
from tests.machine_code.support import BACKENDS, with_sms

pytestmark = pytest.mark.accuracy
F64 = dict(dtype="float64", param_dtype="float64")


def rms(shape, dtype="float32", **options):
    return Case(shape, dtype, center=False, **options)


def grouped(dtype="float32", **options):
    """A GroupNorm of two groups, whose slabs are uneven."""
    return Case((1, 37, 2, 4), dtype, **(dict(axes=(1, 3), param_shape=(1, 1, 2, 4)) | options))


LAYER, RMS = Case((1, 128)), rms((1, 128), "bfloat16")
NO_EPSILON, TINY_EPSILON = Case((1, 128), "bfloat16", epsilon=0), rms((1, 128), epsilon=1e-60)
NATIVE = Case((1, 256), "bfloat16", promote_stats=False, epsilon=1e-60)
TWO_PASSES = Case((1, 256), use_fast_variance=False, epsilon=1e-30)
SPLIT_ROW = rms((1, 1096), epsilon=1e-60)
# For the simulator, which takes the place of a GPU.
COMPILED = {name: {"implementation": name} for name in BACKENDS}


def each(quick, more=()):
    return [*(pytest.param(c, id=str(c)) for c in quick), *(pytest.param(c, id=str(c), marks=SLOW) for c in more)]


@pytest.fixture
def small_inputs_are_split(monkeypatch):
    monkeypatch.setattr(passes, "_SLAB", 16)
    monkeypatch.setattr(splitting, "WIDEST_STRIDED", 64)
    monkeypatch.setattr(splitting, "_WIDEST_LOOPED", 1024)


def wrong(case, run):
    """The errors over their bounds, where `run(case, values)` gives the results."""
    case, values, names = extreme(case)
    with jax.enable_x64(case.uses_f64):
        return wrong_rows(case, values, jax.device_get(run(case, values)), names)


def jitted(backend):
    return lambda case, values: jax.jit(accuracy.step(case, **backend))(values)


def simulated(function, *arrays):
    return machine_code.run(function, *arrays, gpu=with_sms(1))


@pytest.mark.parametrize(
    ("backend", "case"),
    [
        *on("reference triton pallas", LAYER),
        *on("triton", RMS, NO_EPSILON, TINY_EPSILON),
        *on("reference", NO_EPSILON, TINY_EPSILON, marks=SLOW),
        *on(
            "reference triton pallas",
            TWO_PASSES,
            NATIVE,
            rms((1, 384), "bfloat16", residual="bfloat16", epsilon=0),
            marks=SLOW,
        ),
        *on(
            "reference triton",
            Case((1, 100), **F64, epsilon=1e-300),
            Case((1, 24, 5), axes=(1,), epsilon=0),
            marks=SLOW,
        ),
        *on(
            "triton",
            rms((1, 256), "bfloat16", promote_stats=False, epsilon=0),
            rms((1, 100), **F64),
            rms((1, 20001), epsilon=1e-30),
            marks=SLOW,
        ),
    ],
)
def test_every_kind_of_row(backend, case):
    assert not wrong(case, jitted(backend))


@pytest.mark.usefixtures("small_inputs_are_split")
@pytest.mark.parametrize(
    ("backend", "case"),
    [
        *on("triton", grouped(), SPLIT_ROW),
        *on("reference", grouped(), marks=SLOW),
        *on(
            "triton",
            grouped("bfloat16", epsilon=0),
            grouped(**F64, epsilon=1e-300),
            Case((1, 1096), "bfloat16", residual="bfloat16"),
            rms((1, 70, 8), axes=(1,), param_shape=(1, 1, 8)),
            marks=SLOW,
        ),
    ],
)
def test_split_reductions(backend, case):
    assert all(splitting.split_of(call) for call in shapes.calls(case, device.H100).values())
    assert not wrong(case, jitted(backend))


@pytest.mark.slow
@pytest.mark.machine_code
@pytest.mark.gpu_compiler
@pytest.mark.usefixtures("small_inputs_are_split")
@pytest.mark.parametrize(
    ("backend", "case"),
    [*on("pallas", NO_EPSILON, TINY_EPSILON, among=COMPILED), *on("triton", NO_EPSILON, grouped(), among=COMPILED)],
)
def test_machine_code(backend, case):
    def run(case, values):
        results, launches = simulated(accuracy.step(case, implementation=backend["implementation"]), values)
        assert {launch.kernel.backend for launch in launches} == {backend["implementation"]}
        return results

    assert not wrong(case, run)


@pytest.mark.machine_code
@pytest.mark.gpu_compiler
@pytest.mark.parametrize("case", each([], [Case((1, 512)), rms((1, 512), epsilon=0)]))
def test_a_layer_that_the_pass_merges(case):
    def run(case, values):
        def step(values):
            results = accuracy.step(case)(values | {"x": -values["x"]})
            return results | {"y": -results["y"]}

        results, launches = simulated(fusednorm.fuse(step), values | {"x": -values["x"]})
        assert any("merged" in launch.kernel.name for launch in launches)
        return results | {"y": -results["y"]}

    assert not wrong(case, run)


def through_normalize(case, values, wrap=lambda norm: norm, **options):
    def norm(x, scale, bias, epsilon):
        return normalize(x, None, scale, bias, center=case.center, epsilon=epsilon, **options)[0]

    def step(values, epsilon):
        operands = values["x"], values["scale"], values.get("bias")
        y, pull = jax.vjp(wrap(lambda *arrays: norm(*arrays, case.epsilon if epsilon is None else epsilon)), *operands)
        dx, dscale, _ = pull(values["dy"])
        return {"y": y, "dx": dx, "dscale": dscale}

    return step


@pytest.mark.parametrize(
    ("backend", "case"),
    [
        *on("triton", Case((1, 96), epsilon=1e-36)),
        *on("reference", Case((1, 96), epsilon=1e-36), marks=SLOW),
        *on("reference triton", rms((1, 96), epsilon=0), marks=SLOW),
    ],
)
def test_a_traced_epsilon(backend, case):
    def run(case, values):
        return jax.jit(through_normalize(case, values, **backend))(values, np.float32(case.epsilon))

    assert not wrong(case, run)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "case"),
    [
        ("mask", Case((1, 96), epsilon=0)),
        ("mask", rms((1, 96))),
        ("axis_name", Case((1, 96))),
        ("axis_name", rms((1, 96))),
        ("sharded", Case((1, 96), epsilon=0)),
        ("sharded", rms((1, 96))),
    ],
    ids=str,
)
def test_the_references_other_rows(how, case):
    """JAX itself differentiates the first two."""
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:3]), ("model",), (jax.sharding.AxisType.Auto,))
    columns = P(None, "model")

    def run(case, values):
        if how == "mask":
            return jax.jit(through_normalize(case, values, mask=np.ones(96, bool)))(values, None)
        if how == "sharded":
            values = jax.device_put(values, NamedSharding(mesh, columns))
            return jax.jit(through_normalize(case, values, **REFERENCE))(values, None)
        wrap = lambda norm: jax.shard_map(norm, mesh=mesh, in_specs=columns, out_specs=columns)  # noqa: E731
        return jax.jit(through_normalize(case, values, wrap, axis_name="model"))(values, None)

    assert not wrong(case, run)


@SLOW
@pytest.mark.machine_code
@pytest.mark.gpu_compiler
def test_a_row_that_the_partitioner_splits_over_gpus():
    mesh = jax.sharding.Mesh(np.array(offline.devices()[:2]), ("model",), (jax.sharding.AxisType.Auto,))
    columns = NamedSharding(mesh, P(None, "model"))

    def run(case, values):
        structs = {name: struct.update(sharding=columns) for name, struct in shapes.structs(case).items()}
        return machine_code.Executable(accuracy.step(case), structs)(values)[0]

    assert not wrong(Case((1, 96), epsilon=1e-30), run)


@over(GENERAL, slow="reference")
def test_group_norm_with_an_activation_does_not_see_a_power_of_two(backend):
    def norm(x):
        return fusednorm.group_norm(x, num_groups=2, epsilon=0, activation=jax.nn.silu, **backend)

    x, dy = np.random.default_rng(0).standard_normal((2, 1, 9, 8), np.float32)
    sizes = np.float32([1, 2.0**100, 2.0**-100])[:, None, None]
    y, dx = jax.jit(lambda x, dy: (norm(x), *jax.vjp(norm, x)[1](dy)))(x * sizes, np.repeat(dy, 3, 0))
    for result in (y, dx * sizes):
        np.testing.assert_allclose(result[1:], np.repeat(result[:1], 2, 0), atol=1e-5)


@pytest.mark.parametrize(("backend", "center"), [*on("triton", True, False), *on("pallas", True, marks=SLOW)])
def test_an_ordinary_row_keeps_its_bits_beside_extreme_ones(backend, center):
    case, values, _ = extreme(Case((1, 128), center=center, epsilon=0))
    step, usual = jax.jit(accuracy.step(case, **backend)), accuracy.inputs(case)
    for name in ("x", "dy"):
        usual[name][0] = values[name][0]
    for name in ("y", "dx"):
        np.testing.assert_array_equal(step(values)[name][0], step(usual)[name][0])


@over(GENERAL)
def test_a_huge_row_with_one_value_a_step_from_the_others(backend):
    x = np.full((1, 32768), 1.1e30, np.float32)
    x[0, 7] = np.nextafter(x[0, 0], np.inf)
    y = jax.jit(lambda x: fusednorm.layer_norm(x, **backend))(x)
    np.testing.assert_allclose(y[0, 7], 32767**0.5, rtol=0.01)


@pytest.mark.machine_code
@pytest.mark.gpu_compiler
@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({}, [1e-30, 1e-3, 1, 1e18, 5e37 if compat.HAS_HOOK else 1e29]),
        pytest.param({"epsilon": 0.0}, [1e-37, 1e-25, 1, 1e18, 5e37], marks=SLOW),
        pytest.param({"epsilon": 1e-60}, [1e-37, 1e-30, 1, 1e18, 5e37], marks=SLOW),
        pytest.param(REFERENCE, [1e-30, 1e-3, 1, 1e18, 5e37], marks=SLOW),
        pytest.param({"epsilon": np.zeros(1, np.float32)}, [1e-37, 1e-26, 1, 1e18, 5e37], marks=SLOW),
    ],
    ids=["default", "no epsilon", "tiny epsilon", "forced", "traced epsilon"],
)
def test_rms_norms_inference_on_a_gpu_takes_one_pass(options, sizes):
    traced = {name: value[0] for name, value in options.items() if isinstance(value, np.ndarray)}
    case = rms((5, 4096), use_scale=False, epsilon=float((options | traced).get("epsilon", 1e-6)))
    values = accuracy.inputs(dataclasses.replace(case, x=lambda n: (n + np.sign(n)) * np.array(sizes)[:, None]))

    def norm(x, traced):
        return fusednorm.rms_norm(x, **(options | traced))

    y, launches = simulated(norm, values["x"], traced)
    assert bool(launches) == bool(traced or (not options and compat.HAS_HOOK))
    assert accuracy.errors(case, {"y": np.asarray(y)}, values)["y"].ok
    counted = traffic.count(offline.compile_for(norm, jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16), traced))
    assert len(counted.launches) == 1
