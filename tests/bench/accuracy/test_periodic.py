"""The repeated inputs must catch what the oracle would catch on the whole array."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusednorm.bench import accuracy
from fusednorm.bench.accuracy import periodic
from fusednorm.bench.commands import check
from fusednorm.bench.workloads import selection, shapes
from fusednorm.kernels import offline
from fusednorm.kernels.hlo import traffic


@pytest.mark.parametrize(
    ("operation", "rows"), [*((name, 100) for name in selection.NORMS), ("rms_norm", 1), ("rms_norm", 34)]
)
def test_agrees_with_the_oracle_on_the_whole_input(operation, rows):
    case = selection.case_of(operation, rows, 32)
    inputs = periodic.Inputs(case)
    values = jax.device_get(inputs.on_device())
    assert {name: (value.shape, value.dtype.name) for name, value in values.items()} == case.types
    truth = accuracy.expected(case, values)
    dtypes = {"y": case.dtype, "total": case.dtype} | {
        f"d{name}": v.dtype for name, v in shapes.operands(values).items()
    }
    results = {name: truth[name].astype(jnp.dtype(dtype)) for name, dtype in dtypes.items() if name in truth}
    errors = inputs.errors(results)
    assert errors.keys() == results.keys()
    assert all(error.ok for error in errors.values()), errors


@functools.cache
def right_results():
    case = selection.case_of("layer_norm", 100, 32)
    inputs = periodic.Inputs(case)
    return inputs, jax.device_get(jax.jit(accuracy.step(case, implementation="xla"))(inputs.on_device()))


@pytest.mark.parametrize("value", [50, -50, np.nan])
@pytest.mark.parametrize(("name", "row"), [("y", 0), ("y", 99), ("dx", 50), ("dx", 85), ("dx", 99), ("dscale", 0)])
def test_finds_one_wrong_element(name, row, value):
    inputs, results = right_results()
    spoiled = results[name].copy()
    spoiled[row, 7] = value
    assert [found for found, error in inputs.errors(results | {name: spoiled}).items() if not error.ok] == [name]


def test_finds_rows_read_at_a_wrapped_offset():
    inputs, results = right_results()
    assert not inputs.errors({"y": np.concatenate([results["y"][:64], results["y"][:36]])})["y"].ok


def test_refuses_a_result_of_another_dtype():
    inputs, results = right_results()
    with pytest.raises(TypeError, match="y is float32"):
        inputs.errors({"y": results["y"].astype(np.float32)})


def test_timed_inputs_are_distinct_and_do_not_repeat():
    checked, *timed = right_results()[0].for_timing(2)
    assert len(np.unique(np.asarray(checked["x"], np.float32), axis=0)) == periodic.PERIOD
    assert len(np.unique(np.concatenate([np.asarray(values["x"], np.float32) for values in timed]), axis=0)) == 200
    assert len({values["dy"].unsafe_buffer_pointer() for values in timed}) == 2


@pytest.mark.slow
@pytest.mark.gpu_compiler
@pytest.mark.parametrize("case", check.PAST_INT32, ids=str)
def test_huge_cases_need_no_large_array_beyond_their_own(case):
    x = shapes.structs(case)["x"]
    assert x.size > 2**31
    inputs = periodic.Inputs(case)
    assert sum(array.nbytes for array in (*inputs._values.values(), inputs._signs)) < x.size / 100
    for function, argument in ((periodic.repeat, inputs._values), (periodic.extremes, x)):
        compiled = offline.compile_for(functools.partial(function, inputs.axis), argument, inputs._signs)
        assert traffic.count(compiled).temporary_bytes < x.size / 10
