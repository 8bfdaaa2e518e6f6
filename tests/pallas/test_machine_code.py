"""The kernels as compiled for an H100, run in a simulator of PTX."""

import dataclasses
import re

import numpy as np
import pytest

from fusednorm.bench import accuracy, shapes
from fusednorm.bench.accuracy import Case
from fusednorm.kernels import device
from fusednorm.kernels.pallas_backend import inspection, plans
from fusednorm.kernels.pallas_backend.launch import Launch
from tests.pallas import ptx_simulator

pytestmark = pytest.mark.gpu_compiler
# One SM, so that a few rows go round the ring of stages.
SMALL = dataclasses.replace(device.H100, sm_count=1)


def parameter_order(host):
    """The compiler reorders a kernel's parameters. The host code takes each from its place in a table."""
    places = dict(re.findall(r"(%\w+) = llvm.getelementptr %\w+\[(\d+)\]", host))
    loaded_from = dict(re.findall(r"(%\w+) = llvm.load (%\w+)", host))
    return [int(places.get(loaded_from[name], 0)) for name in re.findall(r"%\w+", host[host.rindex(" args(") :])]


def simulate(schedule, arrays, programs=None, edit=lambda ptx: ptx):
    """The kernel's own results, before any last sum. What it does not write is zero."""
    launch = Launch(schedule)
    operands = [arrays[buffer.type.name] for buffer in launch.operands]
    results = [np.zeros(buffer.type.shape, buffer.type.dtype) for buffer in launch.results]
    reports = inspection.reports(schedule)
    buffers = [(operands + results)[index] for index in parameter_order(reports["host"])]
    ptx_simulator.run(edit(reports["ptx"]), buffers, programs or range(schedule.programs), schedule.shared_bytes)
    return dict(zip(launch.results, results, strict=True))


def simulate_step(case, values=None, edit=lambda ptx: ptx):
    values, results = values or accuracy.inputs(case), {}
    for call in shapes.calls(case, SMALL).values():
        arrays = values | ({"x": results["total"]} if "total" in results else {})
        written = simulate(plans.schedule(call), arrays, edit=edit)
        results |= {buffer.type.name: buffer.finish(value) for buffer, value in written.items()}
    return results


def some_rows_offset(normal):
    return normal + 30 * (np.arange(len(normal)) % 3 == 1)[:, None]


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(Case((53, 1152), "bfloat16", x=some_rows_offset), marks=pytest.mark.versions),
        Case((135, 64), "bfloat16", center=False),
        Case((3, 128), "float16", promote_stats=False, x=lambda normal: 300 * normal),
        Case((7, 2176), "bfloat16", center=False, promote_stats=False),
        *(
            pytest.param(case, marks=pytest.mark.slow)
            for case in [
                Case((1, 64), "bfloat16"),
                Case((9, 256), "bfloat16"),
                Case((19, 256), "float16", x=some_rows_offset),
                Case((1, 2560), "bfloat16"),
                Case((13, 1536), "bfloat16", x=some_rows_offset, use_fast_variance=False),
                Case((3, 17, 384), param_shape=(3, 1, 384)),
                Case((21, 768), "bfloat16", residual="float32", param_shape=(21, 768), param_dtype="bfloat16"),
                Case((9, 4096), "bfloat16", center=False, residual="bfloat16", round_before_scale=True),
                Case((5, 12160), "bfloat16", x=some_rows_offset),
                Case((3, 16384), residual="float32"),
            ]
        ),
    ],
    ids=str,
)
def test_meets_the_bounds(case):
    assert not {name: error for name, error in accuracy.errors(case, simulate_step(case)).items() if not error.ok}


@pytest.mark.parametrize("width", [128, pytest.param(1536, marks=pytest.mark.slow)])
def test_a_rows_bits_do_not_depend_on_its_tile(width):
    case = Case((37, width), x=some_rows_offset)
    values = accuracy.inputs(case)
    together = simulate_step(case)
    alone = simulate_step(Case((1, width)), values | {name: values[name][-1:] for name in ("x", "dy")})
    for name in ("y", "dx"):
        np.testing.assert_array_equal(together[name][-1:], alone[name])


@pytest.mark.parametrize("shape", [(524289, 4096), (2**23 + 17, 256)], ids=str)
def test_offsets_past_32_bits(shape):
    """Only the last program runs, so only its pages of the buffers are ever allocated."""
    case = Case(shape, "bfloat16", center=False)
    tail = dataclasses.replace(case, shape=(2, shape[1]))
    values = accuracy.inputs(tail)
    arrays = values | {name: np.zeros(shape, values[name].dtype) for name in ("x", "dy")}
    arrays["x"][-2:], arrays["dy"][-2:] = values["x"], values["dy"]
    results = {}
    # With this many SMs the backward's last program has only a few tiles.
    for call in shapes.calls(case, dataclasses.replace(device.H100, sm_count=2**17)).values():
        schedule = plans.schedule(call)
        written = simulate(schedule, arrays, [schedule.programs - 2, schedule.programs - 1])
        results |= {buffer.type.name: value[-2:] for buffer, value in written.items()}
    results["dscale"] = results["dscale"].sum(0, keepdims=True)
    assert all(error.ok for error in accuracy.errors(tail, results).values())


@pytest.mark.parametrize(
    ("removed", "complaint"), [("bar.sync", "no barrier"), ("mbarrier.try_wait", "outlives|deadlock")]
)
def test_the_simulator_notices_missing_synchronization(removed, complaint):
    with pytest.raises(AssertionError, match=complaint):
        simulate_step(Case((2, 4096), "bfloat16", center=False), edit=lambda ptx: ptx.replace(removed, "fence.x"))
