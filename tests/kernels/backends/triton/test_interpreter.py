"""The interpreter catches what a GPU would punish, and shows what the kernels really touch."""

import dataclasses

import numpy as np
import pytest
import triton
import triton.language as tl

from fusednorm.bench import accuracy
from fusednorm.bench.accuracy import Case
from fusednorm.bench.workloads import shapes
from fusednorm.kernels import backends
from fusednorm.kernels.backends import triton as triton_backend
from fusednorm.kernels.backends.planning import tuning
from fusednorm.kernels.backends.triton import interpreter, launches, plans
from fusednorm.kernels.backends.triton.memory import KernelFault, Memory
from fusednorm.kernels.ir.device import H100, INTERPRETED
from tests import one_case
from tests.backends import TRITON
from tests.covers import side_by_side

ONE = launches.Scaled(1)


def last_launch(case, kind):
    call = shapes.calls(case, INTERPRETED)[kind]
    return launches.describe(call, triton_backend.plan_for(call))[-1]


def blank_inputs(launch):
    """Untouched pages of zeros take no memory."""
    return {tensor.name: np.zeros(tensor.shape, tensor.dtype) for tensor in launch.inputs}


@pytest.mark.versions
@pytest.mark.parametrize(
    ("constants", "changes", "message"),
    [
        ({}, {"sizes": (8, 2)}, "out of bounds: load of element 5120 of x"),
        ({}, {"programs": 1}, "of y is never stored"),
        ({"row_programs": launches.GridAxis(ONE, ONE, False, False)}, {}, "stored twice"),
        ({}, {"programs": 2**31}, "CUDA takes grids"),
        ({}, {"plan": plans.Plan(1, 1024, 1, warps=64)}, "CUDA takes up to 1024 threads"),
    ],
)
def test_faults_are_caught(constants, changes, message):
    call = shapes.calls(Case((5, 1024), "bfloat16"), INTERPRETED)["forward"]
    (launch,) = launches.describe(call, plans.Plan(tile_rows=4, block=256, blocks=4, warps=4))
    launch = dataclasses.replace(launch, constants=launch.constants | constants, **changes)
    with pytest.raises(KernelFault, match=message):
        interpreter.run(launch, *blank_inputs(launch).values())


@pytest.mark.parametrize("kind", ["forward", "backward"])
def test_each_activation_is_moved_once(kind):
    launch = last_launch(Case((37, 1152), "bfloat16", residual="bfloat16"), kind)
    memory = Memory(blank_inputs(launch), interpreter.allocate(launch))
    interpreter.run_programs(launch, memory, range(launch.programs))
    moved = [count for name, count in memory.bytes_moved.items() if not name.endswith(("scale", "bias"))]
    assert moved == [37 * 1152 * 2] * 4


@pytest.mark.parametrize("kind", ["forward", "backward"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((524289, 4096), 1), ((2**23 + 16, 256), 1), ((32, 2**26 + 2**23), 0)], ids=str
)
def test_offsets_past_32_bits(shape, axis, kind):
    case = Case(shape, "bfloat16", axes=(axis,), use_scale=False, use_bias=False)
    call = shapes.calls(case, H100)[kind]
    # With a program for each tile, the last program alone takes the last row.
    (launch,) = launches.describe(call, dataclasses.replace(triton_backend.plan_for(call), programs_per_sm=2**24))
    last = (-1, slice(None)) if axis == 1 else (slice(None), -1)
    row = dataclasses.replace(case, shape=(shape[axis],), axes=(0,))
    inputs, outputs = blank_inputs(launch), interpreter.allocate(launch)
    for name, array in inputs.items():
        array[last] = accuracy.inputs(row)[name]
    interpreter.run_programs(launch, Memory(inputs, outputs), [launch.programs - 1])
    errors = accuracy.errors(row, {name: array[last] for name, array in outputs.items()})
    assert errors and all(error.ok for error in errors.values())


@pytest.mark.versions
def test_triton_is_left_as_it_was():
    launch = last_launch(Case((2, 8)), "forward")
    owners = (tl, tl.core, tl.tensor, tl.dtype, triton.JITFunction)
    before = [dict(vars(owner)) for owner in owners]
    interpreter.run(launch, *blank_inputs(launch).values())
    for owner, was in zip(owners, before, strict=True):
        assert [name for name, value in was.items() if vars(owner).get(name) is not value] == []


@pytest.mark.slow
@pytest.mark.usefixtures("no_plan_is_ignored")
@pytest.mark.parametrize(
    "case", [Case((21, 768), "bfloat16"), Case((1, 26000), "bfloat16"), Case((24, 40), axes=(0,))], ids=str
)
def test_every_candidate_plan_is_right(case):
    forward, backward = calls = shapes.calls(case, INTERPRETED).values()
    for first, second in side_by_side(*(backends.candidate_plans("triton", call) for call in calls)):
        with tuning.trying(forward, "triton", first), tuning.trying(backward, "triton", second):
            assert not one_case.failures(case, **TRITON), (first, second)
