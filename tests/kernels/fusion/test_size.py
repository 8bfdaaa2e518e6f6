"""However large a norm's neighbourhood, `fuse` takes little work, and gives the function's values."""

import functools

import jax
import jax.numpy as jnp
import pytest

from fusednorm import fuse
from fusednorm.kernels.ir import derivatives
from tests.kernels.fusion.support import INTERPRETED, check, normal, with_gradients

X = normal(2, 8)


def many_results(x, ws):
    y = jax.nn.standardize(x)
    return [jnp.tanh(y * w + 1) for w in ws]


def test_derivatives_are_worked_out_about_once_for_each_result(monkeypatch):
    calls, tangents = [], derivatives.tangents
    monkeypatch.setattr(derivatives, "tangents", lambda *arguments: calls.append(1) or tangents(*arguments))
    jax.eval_shape(with_gradients(fuse(many_results, **INTERPRETED)), X, list(normal(14, 8)))
    assert 0 < len(calls) <= 14 + 3


def test_many_results():
    check(many_results, X, list(normal(40, 8)))


def chain(x, length):
    for index in range(length // 2):
        x = x * 1.001 + index / 1000
    return x


LONG = {
    "after": lambda x, length: chain(jax.nn.standardize(x), length),
    "before": lambda x, length: jax.nn.standardize(chain(x, length)),
}


@pytest.mark.parametrize("function", LONG.values(), ids=LONG)
def test_a_long_chain_ends_the_region_at_a_fixed_size(function):
    def left_outside(length):
        return len(jax.make_jaxpr(fuse(lambda x: function(x, length), **INTERPRETED))(X).eqns)

    assert left_outside(1200) - left_outside(340) == 1200 - 340 and left_outside(50) < 5
    check(lambda x: function(x, 340), X, tolerance=2e-4)


def test_repeated_squares_are_not_multiplied_out():
    def function(x):
        y = jnp.tanh(jax.nn.standardize(x))
        return y + functools.reduce(lambda power, _: power * power, range(40), y)

    check(function, X)
