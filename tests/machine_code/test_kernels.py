"""Both back ends' kernels as compiled for an H100, run in the simulator."""

import dataclasses
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusednorm import rms_norm
from fusednorm.bench import accuracy
from fusednorm.bench.accuracy import Case
from fusednorm.bench.workloads import shapes
from fusednorm.bench.workloads.cases import LONG_LOOPS, some_rows_offset
from fusednorm.kernels.ir import device
from tests import machine_code
from tests.covers import SLOW, VERSIONS
from tests.machine_code import simulator
from tests.machine_code.support import BACKENDS, backward_launch, with_sms

pytestmark = [pytest.mark.machine_code, pytest.mark.gpu_compiler]
ABOUT_TEN = range(8, 13)


def on(backends, *values, marks=()):
    return [
        pytest.param(backend, value, marks=marks, id=f"{backend}: {value}")
        for backend in backends.split()
        for value in values
        if backend in BACKENDS
    ]


def run_step(backend, case, values=None, sms=1, **options):
    with jax.enable_x64(case.uses_f64):
        step = accuracy.step(case, implementation=backend)
        results, launches = machine_code.run(step, values or accuracy.inputs(case), gpu=with_sms(sms), **options)
    return results, backward_launch(launches, backend).trips


def failures(case, results):
    return {name: error for name, error in accuracy.errors(case, results).items() if not error.ok}


def on_two_sms(case):
    rows, width = case.shape
    return dataclasses.replace(case, shape=(rows * 2 // device.H100.sm_count | 1, width))


@pytest.mark.parametrize(
    ("backend", "case"),
    [
        *on("triton", Case((53, 1152), "bfloat16", x=some_rows_offset), marks=[SLOW, VERSIONS]),
        *on("triton", Case((5, 13))),  # A thread has one column of a row.
        *on(
            "triton pallas",
            Case((3, 128), "float16", promote_stats=False, x=lambda normal: 300 * normal),
            Case((1, 64), "bfloat16"),
            marks=SLOW,
        ),
        *on(
            "triton",
            Case((39, 1001), center=False),
            Case((32, 3, 40), "bfloat16", center=False, axes=(0,)),
            Case((3, 24, 12), axes=(1,)),  # A thread has one column here too.
            Case((9, 64), "float64", param_dtype="float64"),
            Case((3, 65537), x=some_rows_offset),
            marks=SLOW,
        ),
        *on(
            "pallas",
            Case((53, 1152), "bfloat16", x=some_rows_offset),
            Case((21, 768), "bfloat16", residual="float32", param_shape=(21, 768), param_dtype="bfloat16"),
            marks=SLOW,
        ),
    ],
)
def test_meets_the_bounds(backend, case):
    assert not failures(case, run_step(backend, case)[0])


@pytest.mark.parametrize(
    ("backend", "case"),
    [
        *on("triton pallas", LONG_LOOPS[0]),
        *on("triton", LONG_LOOPS[1], marks=SLOW),
        *on("pallas", LONG_LOOPS[3], marks=SLOW),
    ],
)
def test_a_long_loop_on_two_sms_meets_the_bounds(backend, case):
    case = on_two_sms(case)
    results, trips = run_step(backend, case, sms=2)
    assert not failures(case, results)
    assert max(trips) in ABOUT_TEN and min(trips) < max(trips)


def blank(structs):
    return [np.zeros(struct.shape, struct.dtype) for struct in structs]


@SLOW
@pytest.mark.parametrize(("backend", "case"), [*on("triton", LONG_LOOPS[1]), *on("pallas", LONG_LOOPS[0])])
def test_a_long_loop_makes_about_ten_trips_on_an_h100_and_ends_ragged(backend, case):
    step = machine_code.Executable(accuracy.step(case, implementation=backend), shapes.structs(case))
    (call,) = (call for call in step.calls if "backward" in call.kernel.name)
    sample = [0, call.kernel.programs - 2, call.kernel.programs - 1]
    trips = simulator.execute(call.kernel, blank(call.operands), blank(call.results), sample)
    assert set(trips) <= set(ABOUT_TEN) and min(trips) < max(trips)
    rows = case.shape[0]
    assert all(rows % tile_rows for tile_rows in range(2, math.isqrt(rows) + 1))


@pytest.mark.parametrize(("backend", "center"), on("triton pallas", True, False, marks=SLOW))
def test_a_rows_bits_do_not_depend_on_its_tile(backend, center):
    case = Case((37, 128), center=center, x=some_rows_offset)
    values = accuracy.inputs(case)
    together, _ = run_step(backend, case)
    alone, _ = run_step(
        backend, Case((1, 128), center=center), values | {name: values[name][-1:] for name in ("x", "dy")}
    )
    for name in ("y", "dx"):
        np.testing.assert_array_equal(together[name][-1:], alone[name])


HUGE = (524289, 4096), (2**23 + 17, 256)


@SLOW
@pytest.mark.parametrize(("backend", "shape"), [*on("triton", HUGE[0]), *on("pallas", HUGE[1])])
def test_offsets_past_32_bits(backend, shape):
    """Only the programs that reach the last rows run, so only their pages of the buffers are ever allocated."""
    case = Case(shape, "bfloat16", center=False)
    tail = dataclasses.replace(case, shape=(2, shape[1]))
    values, results = accuracy.inputs(tail), {}
    step = machine_code.Executable(
        accuracy.step(case, implementation=backend), shapes.structs(case), gpu=with_sms(2**17)
    )
    (forward,), (backward,) = ([c for c in step.calls if kind in c.kernel.name] for kind in ("forward", "backward"))
    for call, name in ((forward, "y"), (backward, "dx")):
        operands, outputs = blank(call.operands), blank(call.results)
        for operand, value in zip(operands, (values["x"], values["scale"], values["dy"]), strict=False):
            operand.reshape(-1, shape[1])[-len(value) :] = value
        # Pallas gives the last tiles to the last programs. Triton deals tiles in turn, and these start a new round.
        simulator.execute(call.kernel, operands, outputs, [0, 1, 2, call.kernel.programs - 2, call.kernel.programs - 1])
        results[name] = outputs[0][-2:]
    if backend == "pallas":
        results["dscale"] = outputs[1][-2:].sum(0, keepdims=True)
    assert not failures(tail, results)


@VERSIONS
@pytest.mark.parametrize("backend", BACKENDS)
def test_subnormals_reach_a_kernel_and_come_back(backend):
    """JAX 0.11 flushes them while it runs a callback, and the simulator must not."""
    x, scale = np.ones((1, 128), np.float32), np.full(128, 2.0**-130, np.float32)
    y, _ = machine_code.run(lambda x, scale: rms_norm(x, scale, epsilon=0, implementation=backend), x, scale)
    np.testing.assert_array_equal(y[0].view(np.uint32), scale.view(np.uint32))


def without(opcode):
    return lambda ptx: re.sub(rf"{re.escape(opcode)}[^;]*;", "", ptx)


SPOILS = {
    "no bar.sync": (without("bar.sync"), "no barrier"),
    "no cp.async.wait_group": (without("cp.async.wait_group"), "before its wait"),
    "one group too few awaited": (
        lambda ptx: re.sub(r"(wait_group\s+)([1-9]\d*)", lambda match: f"{match[1]}{int(match[2]) + 1}", ptx),
        "before its wait",
    ),
    "no mbarrier.try_wait": (without("mbarrier.try_wait"), "before its wait"),
    "no stores": (lambda ptx: re.sub(r"(@\S+\s+)?\bst\.(?!shared)[^;]*;", "", ptx), "never written"),
}


@pytest.mark.parametrize(
    ("backend", "spoil"),
    [
        *on("triton", "no bar.sync", "no cp.async.wait_group", "one group too few awaited", "no stores"),
        *on("pallas", "no bar.sync", "no mbarrier.try_wait"),
    ],
)
def test_a_spoiled_kernel_is_caught(backend, spoil):
    edit, complaint = SPOILS[spoil]
    with pytest.raises(machine_code.Fault, match=complaint):
        run_step(backend, on_two_sms(LONG_LOOPS[0]), sms=2, edit=edit)


@SLOW
@pytest.mark.parametrize("backend", BACKENDS)
def test_kernels_run_among_other_operations_and_are_counted(backend):
    def model(x, scales, _unused, implementation):
        def layer(x, scale):
            return jnp.tanh(rms_norm(x, scale, implementation=implementation)), None

        return {"out": jax.lax.scan(layer, 2 * x, scales)[0].T}

    arrays = *np.random.default_rng(0).standard_normal((2, 3, 128), np.float32), np.zeros(1, np.float32)
    results, launches = machine_code.run(lambda *arrays: model(*arrays, backend), *arrays)
    reference, no_launches = machine_code.run(lambda *arrays: model(*arrays, "xla"), *arrays)
    assert ([launch.kernel.backend for launch in launches], no_launches) == ([backend] * 3, [])
    np.testing.assert_allclose(results["out"], model(*arrays, "xla")["out"], atol=1e-5)
    np.testing.assert_allclose(results["out"], reference["out"], atol=1e-5)
