"""Split reductions against float64 NumPy: interpreted, on a GPU, and as machine code."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusednorm import group_norm
from fusednorm.bench import accuracy
from fusednorm.bench.accuracy import Case, oracle
from fusednorm.bench.workloads import shapes
from fusednorm.kernels import backends
from fusednorm.kernels.backends.planning import splitting, tuning
from fusednorm.kernels.backends.triton import passes
from fusednorm.kernels.ir import device
from tests import machine_code, one_case
from tests.backends import GENERAL, TRITON, TRITON_KERNELS, over
from tests.functions import run_on_kernels
from tests.kernels.fuse.support import tiers
from tests.machine_code.support import with_sms

SLOW, VERSIONS = pytest.mark.slow, pytest.mark.versions


@pytest.fixture(autouse=True)
def small_inputs_are_split_too(monkeypatch):
    monkeypatch.setattr(passes, "_SLAB", 16)
    monkeypatch.setattr(splitting, "WIDEST_STRIDED", 64)
    monkeypatch.setattr(splitting, "_WIDEST_WITH_COPIES", 256)
    monkeypatch.setattr(splitting, "_WIDEST_LOOPED", 1024)


def grouped(shape, groups, dtype="float32", **options):
    """A GroupNorm, as the LayerNorm that it is."""
    shape = (*shape[:-1], groups, shape[-1] // groups)
    axes, ones = (*range(1, len(shape) - 2), len(shape) - 1), (1,) * (len(shape) - 2)
    return Case(shape, dtype, axes=axes, **({"param_shape": (*ones, *shape[-2:])} | options))


def step(case, activation=None, **backend):
    def norm(operands):
        flat = {name: array.reshape(*array.shape[:-2], -1) for name, array in operands.items()}
        names = ("epsilon", "promote_stats", "use_fast_variance", "scale_offset")
        options = {name: getattr(case, name) for name in names} | backend
        y = group_norm(**flat, num_groups=case.shape[-2], dtype=case.out_dtype, activation=activation, **options)
        return {"y": y.reshape(case.shape)}

    return shapes.training_step(norm)


def run(function, case, backend, values=None):
    with jax.enable_x64(case.uses_f64):
        runner = run_on_kernels if backend["implementation"] == "triton" else lambda f, x: jax.jit(f)(x)
        return jax.device_get(runner(function(case, **backend), values or accuracy.inputs(case)))


def failures(case, results):
    return {name: error for name, error in accuracy.errors(case, results).items() if not error.ok}


def drifting(normal):
    """Each pixel's and each channel's mean differs, so that a slab merged with the wrong weight shows."""
    return normal + np.linspace(-3, 3, normal[0].size).reshape(normal.shape[1:]) + np.arange(normal.shape[-1])


GROUP_NORMS = {
    "10 channels to a group": grouped((2, 13, 11, 40), 4, "bfloat16", x=drifting),
    "far from zero": grouped((2, 9, 15, 24), 3, x=lambda normal: 1e4 + normal),
    "3 axes": grouped((3, 131, 16), 2, x=drifting),
    "5 axes": grouped((1, 3, 5, 7, 32), 4, "float16"),
    "one group": grouped((2, 7, 9, 48), 1, x=drifting),
    "a group for each channel": grouped((2, 7, 19, 12), 12, x=drifting),
    "odd channels": grouped((2, 5, 7, 21), 3, "bfloat16"),
    "several blocks of channels": grouped((1, 3, 11, 320), 32, "bfloat16", param_dtype="bfloat16"),
    "per-sample parameters": grouped((3, 5, 9, 16), 4, param_shape=(3, 1, 1, 4, 4), scale_offset=1.0),
    "no parameters": grouped((2, 5, 9, 16), 4, use_scale=False, use_bias=False),
    "f64": grouped((2, 9, 9, 8), 2, "float64", param_dtype="float64", x=lambda normal: 1e9 + normal),
    "native": grouped((2, 9, 9, 16), 2, "bfloat16", promote_stats=False, x=lambda normal: 10 + normal),
    "two-pass": grouped((2, 9, 9, 16), 2, "float16", use_fast_variance=False, out_dtype="float32"),
}
OTHER_NORMS = {
    "over the pixels": Case((2, 9, 11, 24), "bfloat16", axes=(1, 2), param_shape=(1, 1, 1, 24), x=drifting),
    "over the pixels, with a residual": Case((2, 70, 16), axes=(1,), param_shape=(1, 1, 16), residual="bfloat16"),
    "over all but the batch": Case((2, 9, 9, 16), center=False, axes=(1, 2, 3), param_shape=(1, 1, 1, 16)),
    "a huge row": Case((3, 2176), "bfloat16", x=lambda normal: 100 + normal),
    "a huge row, with a residual": Case((2, 1096), center=False, residual="float32", round_before_scale=True),
}
CASES = {name: (step, case) for name, case in GROUP_NORMS.items()}
CASES |= {name: (accuracy.step, case) for name, case in OTHER_NORMS.items()}
USUAL = "10 channels to a group"


@over(GENERAL)
@pytest.mark.parametrize("name", tiers(CASES, quick=[USUAL, "a huge row"]))
def test_meets_the_bounds(backend, name):
    function, case = CASES[name]
    assert all(splitting.split_of(call) for call in shapes.calls(case, device.H100).values())
    assert not failures(case, run(function, case, backend))


@pytest.mark.machine_code
@pytest.mark.gpu_compiler
@pytest.mark.parametrize("name", tiers([USUAL, "odd channels", "over the pixels", "a huge row"], versions=[USUAL]))
def test_machine_code_meets_the_bounds(name):
    function, case = CASES[name]
    with jax.enable_x64(case.uses_f64):
        program = function(case, implementation="triton")
        results, launches = machine_code.run(program, accuracy.inputs(case), gpu=with_sms(1))
    forward = [launch.kernel.name for launch in launches if "forward" in launch.kernel.name]
    assert [name.rpartition("_")[2] for name in forward] == ["sums", "fold", "forward"]
    assert not failures(case, jax.device_get(results))


@SLOW
@pytest.mark.machine_code
@pytest.mark.gpu_compiler
def test_machine_code_goes_round_its_pipelines():
    case = grouped((1, 37, 41, 320), 32, "bfloat16", x=lambda normal: 30 + normal)
    results, launches = machine_code.run(step(case, implementation="triton"), accuracy.inputs(case), gpu=with_sms(3))
    # Trips are counted by stores, and so only in the second passes. The first have the same tiles and slabs.
    assert [min(launch.trips) >= 10 for launch in launches[2::3]] == [True, True]
    assert not failures(case, jax.device_get(results))


@over(GENERAL)
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=SLOW)])
def test_the_activation_sees_the_unrounded_norm_and_is_rounded_once(backend, dtype):
    case = grouped((2, 9, 15, 40), 4, dtype, x=lambda normal: 5 + normal)
    values = accuracy.inputs(case)
    options = dict(center=True, axes=case.axes, epsilon=case.epsilon, scale=values["scale"], bias=values["bias"])
    z = oracle.norm(values["x"], values["dy"], **options)["y"]
    sigmoid = 1 / (1 + np.exp(-z))
    truth = oracle.norm(values["x"], np.float64(values["dy"]) * sigmoid * (1 + z * (1 - sigmoid)), **options)
    results = run(functools.partial(step, activation=jax.nn.silu), case, backend)
    for name, exact in (("y", z * sigmoid), ("dx", truth["dx"])):
        assert np.mean(results[name] == exact.astype(jnp.dtype(dtype))) >= 0.99
    for name in ("dscale", "dbias"):
        assert np.linalg.norm(results[name] - truth[name]) <= 1e-5 * np.linalg.norm(truth[name])


@over(GENERAL)
def test_a_constant_group_gives_the_bias_and_a_bad_one_stays_alone(backend):
    case = grouped((1, 7, 11, 40), 4, epsilon=1e-12)
    values = accuracy.inputs(case)
    values["x"][..., 0, :] = 100000.7
    truth = accuracy.expected(case, values)
    values["x"][0, 2, 2, 1, 3] = np.inf
    values["x"][0, 3, 3, 2, 3] = np.nan
    results = run(step, case, backend, values)
    assert np.all((results["y"] == values["bias"])[..., 0, :]) and np.isnan(results["y"][..., 1:3, :]).all()
    for name, group in (("dx", 0), ("dx", 3), ("y", 3)):
        got, want = results[name][..., group, :], truth[name][..., group, :]
        assert np.linalg.norm(got - want) <= 1e-5 * np.linalg.norm(want)


@over(TRITON_KERNELS)
def test_a_samples_bits_do_not_depend_on_its_batch(backend):
    case = grouped((3, 9, 15, 8), 2, x=drifting)
    values = accuracy.inputs(case)
    whole = run(step, case, backend, values)
    first = run(
        step, dataclasses.replace(case, shape=(1, *case.shape[1:])), backend, {k: v[:1] for k, v in values.items()}
    )
    for name in ("y", "dx"):
        np.testing.assert_array_equal(first[name], whole[name][:1], name)


@SLOW
@pytest.mark.usefixtures("no_plan_is_ignored")
@pytest.mark.parametrize("kind", ["forward", "backward"])
def test_every_candidate_plan_is_right(kind):
    case = grouped((1, 11, 13, 80), 8, "bfloat16", x=drifting)
    call = shapes.calls(case, device.INTERPRETED)[kind]
    for plan in backends.candidate_plans("triton", call):
        with tuning.trying(call, "triton", plan):
            assert not failures(case, one_case.run(case, **TRITON)), plan
