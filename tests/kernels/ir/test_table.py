"""A check of each record: its kernel's value and gradient are JAX's, also at infinities, NaN and ties.

Many operations share a kernel, as results of their own, and a failure lists those that are wrong.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusednorm.kernels import backends
from fusednorm.kernels.ir import derivatives
from fusednorm.kernels.ir.device import H100
from fusednorm.kernels.ir.operands import Operand
from fusednorm.kernels.ir.regions import Region
from fusednorm.kernels.ir.spec import Call, Spec
from fusednorm.kernels.ir.table import ELEMENTWISE, LOGIC, REDUCTIONS, SHIFTS
from fusednorm.kernels.ir.values import ZERO, Value, apply
from tests import machine_code

F32, INT16 = np.dtype("float32"), np.dtype("int16")
NUMBERS = np.float32([-np.inf, -30, -2.5, -1, -0.3, -1e-4, 0, 1e-4, 0.5, 1, 1.5, 2, 7, 30, np.inf, np.nan])
A, B = np.meshgrid(NUMBERS, NUMBERS)  # They hold every pair.
ARRAYS = {"a": A, "b": B, "third": np.tile(NUMBERS[::-1], (16, 1)), "p": A > 0, "q": B > 0}
ARRAYS |= {"no_nan": np.nan_to_num(A, nan=1e-6), "dy": np.full_like(A, 0.7)}
# Any other operation takes a, or a and b. A NaN has many patterns of bits.
ARGUMENTS = dict.fromkeys(LOGIC, ("p", "q")) | {"select": ("p", "b", "third"), "to_bits": ("no_nan",)}
ATTRIBUTES = {"cast": jnp.dtype("float8_e5m2"), "reduce_precision": (5, 4)}
ATTRIBUTES |= {"round": jnp.dtype("bfloat16"), "round_forward": jnp.dtype("float16")}
ATTRIBUTES |= {"to_integer": np.dtype("uint8"), "wrap": np.dtype("uint8")}
ATTRIBUTES |= dict.fromkeys(("to_bits", "from_bits"), jnp.dtype("float16"))
# These get their arguments as int16, and all integer results come back as floats.
OF_INTEGERS = {*SHIFTS, *(f"bit_{name}" for name in LOGIC), "wrap", "to_float", "from_bits"}


def arguments_of(name):
    return ARGUMENTS.get(name, ("a", "b"))[: len(ELEMENTWISE[name].slopes)]


def load(name):
    return Operand(name, ARRAYS[name].dtype).loads[0]


def in_jax(name, *arrays):
    attribute = [ATTRIBUTES[name]] if name in ATTRIBUTES else []
    arrays = [array.astype(INT16) if name in OF_INTEGERS else array for array in arrays]
    result = ELEMENTWISE[name].reference(*arrays, *attribute)
    return result.astype(F32) if result.dtype.kind in "iu" else result


def as_formula(name):
    loads = [load(argument) for argument in arguments_of(name)]
    loads = [apply("to_integer", each, attribute=INT16) for each in loads] if name in OF_INTEGERS else loads
    value = apply(name, *loads, attribute=ATTRIBUTES.get(name))
    return apply("to_float", value) if name in (*OF_INTEGERS, "to_integer", "to_bits") else value


def interpreted(function, *arrays):
    return jax.jit(functools.partial(function, True))(*arrays)


def as_ptx(function, *arrays):
    results, launches = machine_code.run(functools.partial(function, False), *arrays)
    assert launches
    return results


WAYS = [interpreted, pytest.param(as_ptx, marks=[pytest.mark.slow, pytest.mark.machine_code, pytest.mark.gpu_compiler])]


def check(run, formulas, arrays, expected):
    """Runs the formulas, by name, as the results of one kernel."""
    operands = tuple(Operand(name, array.dtype, array.shape) for name, array in arrays.items())
    results = tuple(Operand(name, expected[name].dtype, operands[0].shape) for name in formulas)
    region = Region("table", tuple((result, (formulas[result.name],)) for result in results))

    def kernel(interpret, *values):
        call = Call("forward", Spec((1,), interpret=interpret), region, operands, results, H100)
        return dict(zip(formulas, backends.run(backends.load("triton"), call, *values), strict=True))

    found, wrong = run(kernel, *arrays.values()), []
    for name in formulas:
        got, want = np.broadcast_arrays(found[name], expected[name])
        if (differs := ~np.isclose(got, want, rtol=1e-5, atol=1e-7, equal_nan=True)).any():
            wrong.append(f"{name} is {got[differs][0]}, not {want[differs][0]}, at {np.argwhere(differs)[0]}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("run", WAYS)
def test_values(run):
    def values(arrays):
        return {f"y_{name}": in_jax(name, *map(arrays.get, arguments_of(name))) for name in ELEMENTWISE}

    check(run, {f"y_{name}": as_formula(name) for name in ELEMENTWISE}, ARRAYS, jax.jit(values)(ARRAYS))


@pytest.mark.parametrize("run", WAYS)
def test_gradients(run):
    moving = {
        f"d{name}_by_{argument}": (name, argument)
        for name, record in ELEMENTWISE.items()
        for argument in arguments_of(name)
        if not record.gives_bool and ARRAYS[argument].dtype == F32
    }

    def formula(name, argument):
        return derivatives.cotangents({as_formula(name): load("dy")}).get(load(argument), ZERO)

    def gradient(arrays, name, argument):
        _, pull = jax.vjp(functools.partial(in_jax, name), *map(arrays.get, arguments_of(name)))
        return pull(arrays["dy"])[arguments_of(name).index(argument)]

    expected = jax.jit(lambda arrays: {key: gradient(arrays, *pair) for key, pair in moving.items()})(ARRAYS)
    check(run, {key: formula(*pair) for key, pair in moving.items()}, ARRAYS, expected)


@pytest.mark.parametrize("run", WAYS)
def test_reductions(run):
    """The rows are padded, one is all negative, and two are not finite."""
    x = np.stack([NUMBERS[1:13], np.minimum(NUMBERS[1:13], -1), NUMBERS[:12], NUMBERS[4:]])
    expected = {f"y_{name}": getattr(np, name)(x, 1, keepdims=True) for name in REDUCTIONS}
    check(run, {f"y_{name}": apply(name, load("a")) for name in REDUCTIONS}, {"a": x}, expected)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_reduction_repeats_its_combiner(name):
    x = NUMBERS[1:13]
    combined = functools.reduce(functools.partial(in_jax, REDUCTIONS[name]), x)
    np.testing.assert_allclose(combined, getattr(np, name)(x), rtol=1e-5)


@pytest.mark.versions
def test_the_records_name_what_jax_and_xla_call_them():
    for name, record in ELEMENTWISE.items():
        traced = jax.jit(functools.partial(in_jax, name)).trace(*map(ARRAYS.get, arguments_of(name)))
        assert record.primitive is None or [e.primitive.name for e in traced.jaxpr.eqns] == [record.primitive], name
        text = traced.lower(lowering_platforms=("cuda",)).as_text("hlo")
        assert record.hlo is None or f" {record.hlo}(" in text, name


def test_an_operation_with_no_record_is_refused():
    with pytest.raises(ValueError, match="'sin' is not"):
        Value("sin", load("a"))
