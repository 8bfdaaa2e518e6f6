import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusednorm.bench.accuracy import unfused

X = np.random.default_rng(0).standard_normal((2**15, 64), np.float32).astype(jnp.bfloat16)


def oracle(x, seen=None):
    def step(values):
        (seen if seen is not None else []).append(values["x"].dtype)
        return {"y": 3 * values["x"]}

    return unfused.Oracle(step, {"x": x, "scale": np.ones(64, np.float32)})


@pytest.mark.parametrize(("x", "wide"), [(X, "float32"), (X[:9], "float64"), (X.astype("float32"), "float64")])
def test_only_small_or_wide_inputs_are_computed_in_f64(x, wide):
    seen = []
    assert all(error.ok for error in oracle(x, seen).errors({"y": 3 * x}).values())
    assert seen == [wide] and not jax.config.jax_enable_x64


@pytest.mark.parametrize(("value", "wrong"), [(0, ["y's worst row"]), (np.nan, ["y", "y's worst row"])])
def test_finds_one_wrong_row_that_the_whole_error_hides(value, wrong):
    y = 3 * X
    y[-1] = value
    assert [name for name, error in oracle(X).errors({"y": y}).items() if not error.ok] == wrong


def test_refuses_a_result_that_only_broadcasts():
    with pytest.raises(TypeError, match=r"y has shape \(1, 64\)"):
        oracle(X[:2]).errors({"y": 3 * X[:1]})
