"""A test for each record: its kernel's value and gradient are JAX's, also at infinities, NaN and ties."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusednorm.kernels.ir.operands import Operand
from fusednorm.kernels.ir.regions import Region
from fusednorm.kernels.ir.spec import Operation, Spec
from fusednorm.kernels.ir.table import ELEMENTWISE, LOGIC, REDUCTIONS, SHIFTS
from fusednorm.kernels.ir.values import Value, apply
from fusednorm.kernels.norms import primitives
from tests import machine_code
from tests.compiling import folded
from tests.functions import run_on_kernels

F32 = np.dtype("float32")
NUMBERS = np.float32([-np.inf, -30, -2.5, -1, -0.3, -1e-4, 0, 1e-4, 0.5, 1, 1.5, 2, 7, 30, np.inf, np.nan])
ARGUMENTS = [*np.meshgrid(NUMBERS, NUMBERS), np.tile(NUMBERS[::-1], (16, 1))]  # The first two hold every pair.
ATTRIBUTES = {"cast": jnp.dtype("float8_e5m2"), "reduce_precision": (5, 4)}
ATTRIBUTES |= {"round": jnp.dtype("bfloat16"), "round_forward": jnp.dtype("float16")}
ATTRIBUTES |= {"to_integer": np.dtype("uint8"), "wrap": np.dtype("uint8")}
ATTRIBUTES |= dict.fromkeys(("to_bits", "from_bits"), jnp.dtype("float16"))
# These get their arguments as int16, and all integer results come back as floats.
OF_INTEGERS = {*SHIFTS, *(f"bit_{name}" for name in LOGIC), "wrap", "to_float", "from_bits"}
INT16 = np.dtype("int16")


def arguments_of(name):
    count = len(ELEMENTWISE[name].slopes) if name in ELEMENTWISE else 1
    if name == "to_bits":  # A NaN has many patterns.
        return [np.nan_to_num(ARGUMENTS[0], nan=1e-6)]
    return [a > 0 if name in LOGIC or (name, i) == ("select", 0) else a for i, a in enumerate(ARGUMENTS[:count])]


def in_jax(name):
    attribute = [ATTRIBUTES[name]] if name in ATTRIBUTES else []
    return lambda *arrays: ELEMENTWISE[name].reference(*arrays, *attribute)


def on_floats(name):
    def function(*arrays):
        result = in_jax(name)(*(array.astype(INT16) if name in OF_INTEGERS else array for array in arrays))
        return result.astype(F32) if result.dtype.kind in "iu" else result

    return function


def as_kernel(name, interpret):
    operands = tuple(Operand(f"x{index}", a.dtype) for index, a in enumerate(arguments_of(name)))
    loads = [operand.loads[0] for operand in operands]
    loads = [apply("to_integer", load, attribute=INT16) for load in loads] if name in OF_INTEGERS else loads
    value = apply(name, *loads, attribute=ATTRIBUTES.get(name))
    value = apply("to_float", value) if name in (*OF_INTEGERS, "to_integer", "to_bits") else value
    result = Operand("y", np.dtype(bool) if value.is_bool else F32)
    spec = Spec((1,), implementation="triton", interpret=interpret)
    op = Operation("forward", spec, Region(name, ((result, (value,)),)), operands, (result,))
    return lambda *arrays: primitives.bind(op, {t.name: a for t, a in zip(operands, arrays, strict=True)})["y"]


def with_gradients(function):
    def both(*arrays):
        y, pull = jax.vjp(function, *arrays)
        gradients = pull(jnp.full_like(y, 0.7)) if y.dtype == F32 else ()
        return y, [gradient for gradient in gradients if gradient.dtype == F32]

    return both


def interpreted(name, *arrays):
    return run_on_kernels(with_gradients(as_kernel(name, interpret=True)), *arrays)


def as_ptx(name, *arrays):
    results, launches = machine_code.run(with_gradients(as_kernel(name, interpret=False)), *arrays)
    assert launches
    return results


WAYS = [interpreted, pytest.param(as_ptx, marks=[pytest.mark.slow, pytest.mark.machine_code, pytest.mark.gpu_compiler])]


def assert_same(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("run", WAYS)
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise(name, run):
    assert_same(run(name, *arguments_of(name)), jax.jit(with_gradients(on_floats(name)))(*arguments_of(name)))


@pytest.mark.parametrize("run", WAYS)
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions(name, run):
    record = REDUCTIONS[name]
    x = np.stack([NUMBERS[1:13], np.minimum(NUMBERS[1:13], -1), NUMBERS[:12], NUMBERS[3:15]])  # Padded, and with ties.

    def function(x):
        return jnp.broadcast_to(getattr(jax.lax, record.primitive)(x, (1,))[:, None], x.shape)

    assert_same(run(name, x), folded(with_gradients(function), x))
    np.testing.assert_array_equal(in_jax(record.combiner)(x, np.float32(record.identity)), x)


@pytest.mark.versions
def test_the_records_name_what_jax_and_xla_call_them():
    for name, record in ELEMENTWISE.items():
        traced = jax.jit(on_floats(name)).trace(*arguments_of(name))
        assert record.primitive is None or [e.primitive.name for e in traced.jaxpr.eqns] == [record.primitive]
        assert record.hlo is None or f" {record.hlo}(" in traced.lower(lowering_platforms=("cuda",)).as_text("hlo"), (
            name
        )


def test_an_operation_with_no_record_is_refused():
    with pytest.raises(ValueError, match="'sin' is not"):
        Value("sin", *Operand("x", F32).loads)
