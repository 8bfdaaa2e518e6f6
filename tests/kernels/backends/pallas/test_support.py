"""Pins what the back end accepts, so that refusing can't pass for working, and checks its plans."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusednorm import rms_norm
from fusednorm.bench.accuracy import Case
from fusednorm.bench.workloads import cases, shapes
from fusednorm.kernels import backends
from fusednorm.kernels.backends import pallas as pallas_backend
from fusednorm.kernels.backends.pallas import plans
from fusednorm.kernels.backends.planning import tuning
from fusednorm.kernels.ir import device
from fusednorm.kernels.ir.regions import PlainNorm, plain_operand, plain_region
from fusednorm.kernels.ir.spec import Call, Spec
from tests.backends import HAS_PALLAS, PALLAS, pallas_calls

WIDTHS = [64, *range(128, 16384 + 1, 128)]


def refusals(case, gpu=device.H100):
    return {pallas_backend.refusal(call) for call in pallas_calls(case, gpu)} - {None}


def plain_call(kind, rows, width, dtype="bfloat16", gpu=device.H100):
    """A LayerNorm's, without the cost of tracing it."""

    x, y = (plain_operand(name, jnp.dtype(dtype)).within((rows, width)) for name in "xy")
    scale, bias = (plain_operand(name, np.dtype("float32")).within((1, width)) for name in ("scale", "bias"))
    region = plain_region(PlainNorm(center=True), (x, scale, bias), (y,))
    if kind == "forward":
        return Call(kind, Spec((1,)), region, (x, scale, bias), (y,), gpu)
    return Call(
        kind, Spec((1,)), region, (x, scale, y.gradient()), (x.gradient(), scale.gradient(), bias.gradient()), gpu
    )


def test_exactly_these_hard_cases_are_refused():
    refused = {
        (name.split(":")[0], case.dtype, case.width) for name, case in cases.all_cases().items() if refusals(case)
    }
    assert refused == {
        ("dtypes", "float64", 256),
        ("cancellation", "float64", 768),
        ("constant rows", "float32", 1000),
        ("offset and wide", "float32", 53248),
        ("padding lanes", "float32", 3),
        ("padding lanes", "float32", 17),
        ("padding lanes", "float32", 1001),
        ("ragged last tile", "float32", 32),
        ("wide rows", "bfloat16", 53248),
        ("wide rows", "float32", 65537),
        ("wide rows", "float16", 262144),
        ("first axis", "bfloat16", 128),
        ("middle axis", "bfloat16", 24),
    }


def test_only_axis_0_is_refused_among_the_workloads():
    assert [name for name, case in shapes.WORKLOADS.items() if refusals(case)] == ["AlphaFold 3 pairs, axis 0"]


@pytest.mark.parametrize(
    ("gpu", "dtype"),
    [(device.A100, "float16"), (device.L40S, "float32"), (device.H100, "bfloat16"), (device.B200, "float32")],
    ids=lambda value: getattr(value, "name", value),
)
@pytest.mark.parametrize("kind", ["forward", "backward"])
def test_exactly_these_widths_are_accepted(gpu, kind, dtype):
    tried = [*range(1, 128), *range(128, 16384 + 512, 32)]
    assert [w for w in tried if not pallas_backend.refusal(plain_call(kind, 1001, w, dtype, gpu))] == WIDTHS


def test_every_parameter_shape_that_broadcasts_is_accepted():
    shape = (2, 3, 5, 128)
    for param_shape in itertools.product(*((1, size) for size in shape)):
        assert not refusals(Case(shape, param_shape=param_shape))


def test_unless_it_was_asked_for_it_leaves_one_number_for_a_row_to_triton():
    for call in shapes.calls(Case((4, 128), param_shape=(4, 1)), device.H100).values():
        assert "only where it was asked for" in pallas_backend.refusal(backends.at_full_width(call))


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (Case((4, 1000)), "width 64 and multiples of 128 up to 16384, not 1000"),
        (Case((4, 128), "float64"), "x is float64"),
        (Case((4, 128), param_dtype="float64"), "scale is float64"),
        (Case((128, 4), axes=(0,)), "only the last axes, not (0,)"),
        (Case((2**31, 64), "bfloat16"), "below 2^31"),
        (Case((64, 2**21, 64), "bfloat16", param_shape=(1, 2**21, 64)), "below 2^31"),
    ],
    ids=str,
)
def test_a_refusal_names_the_cause_and_what_to_use(case, words):
    reasons = refusals(case)
    assert reasons and all(words in reason and "implementation='triton'" in reason for reason in reasons)


def test_sums_that_fit_nowhere_are_refused():
    call = plain_call("backward", 8, 16384, gpu=device.L40S)
    shared_x = dataclasses.replace(call, results=(call.results[1]._replace(name="dx"), *call.results[1:]))
    assert "shared memory" in pallas_backend.refusal(shared_x)


@pytest.mark.versions
def test_a_forced_call_names_the_cause():
    cause = "multiples of 128.*not 100" if HAS_PALLAS else f"JAX 0.11 or newer, and this is {jax.__version__}"
    with pytest.raises(backends.UnsupportedError, match=cause):
        rms_norm(jnp.ones((2, 100)), **PALLAS)
    assert (pallas_backend.missing(plain_call("forward", 2, 128)) is None) == HAS_PALLAS


def test_an_old_gpu_is_named():
    call = plain_call("forward", 2, 128, gpu=device.Gpu("Tesla T4", 75, 40))
    assert ("sm_75" if HAS_PALLAS else "JAX 0.11") in pallas_backend.missing(call)


@pytest.mark.parametrize("gpu", [device.L40S, device.H100], ids=lambda gpu: gpu.name)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_every_plan_covers_each_column_once_and_fits(gpu, dtype):
    for width, kind in itertools.product(WIDTHS, ["forward", "backward"]):
        call = plain_call(kind, 10_000, width, dtype, gpu)
        assert width >= 0.85 * plans.schedule(call).padded_width
        for plan in plans.candidates(call):
            schedule = plans.Schedule(call, plan)
            edges = [(chunk.start + chunk.overlap, chunk.start + chunk.size) for chunk in schedule.chunks]
            assert [start for start, _ in edges] + [width] == [0] + [end for _, end in edges]
            assert schedule.shared_bytes <= gpu.shared_memory


@pytest.mark.parametrize("kind", ["forward", "backward"])
def test_plans_do_not_depend_on_the_row_count(kind):
    for width in WIDTHS:
        few, *more = (backends.candidate_plans("pallas", plain_call(kind, rows, width)) for rows in (1, 255, 2**20))
        assert more == [few, few]
        assert len({tuple(plan.items()) for plan in few}) == len(few)


def test_a_tuned_plan_is_used_only_if_it_is_a_candidate(caplog):
    call = plain_call("backward", 64, 1024)
    built_in, tuned, *_ = backends.candidate_plans("pallas", call)
    with tuning.trying(call, "pallas", tuned):
        assert dataclasses.asdict(plans.schedule(call).plan) == tuned
    with tuning.trying(call, "pallas", tuned | {"threads_per_row": 7}), caplog.at_level("INFO", "fusednorm"):
        assert dataclasses.asdict(plans.schedule(call).plan) == built_in
    assert "ignoring the tuned pallas plan" in caplog.text
