"""Bad input gets an error with the rule, the values and the fix."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusednorm import FusedRMSNorm, add_layer_norm, add_rms_norm, fuse_norms, layer_norm, rms_norm
from fusednorm.kernels.backends import MAX_WIDTH

X = np.ones((2, 3, 8), np.float32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"scale": np.ones(7)}, ValueError, r"scale must have .* \(8,\), or broadcast .* shape \(7,\)\. Reshape"),
        ({"bias": np.ones((2, 8))}, ValueError, r"bias must .* but has shape \(2, 8\)"),
        ({"scale": np.ones((4, 2, 3, 8))}, ValueError, r"broadcast to x's shape \(2, 3, 8\)"),
        ({"scale": np.ones(8), "axis": 1}, ValueError, r"shape \(3,\), or have rank 3 and broadcast"),
        ({"scale": "ones"}, TypeError, "scale must be an array, but got a str"),
        ({"axis": 3}, ValueError, r"3 is out of range for shape \(2, 3, 8\)\. Use values from -3 to 2"),
        ({"axis": (0, -4)}, ValueError, r"\(0, -4\) is out of range"),
        ({"axis": ()}, ValueError, "at least one axis"),
        ({"axis": 1.0}, TypeError, "axis must be an int or a sequence of ints, but got 1.0"),
        ({"x": 1.0}, ValueError, "is a scalar"),
        ({"implementation": "cuda"}, ValueError, "one of 'triton', 'pallas', 'xla', but got 'cuda'"),
        ({"epsilon": -1e-6}, ValueError, "epsilon must not be negative, but got -1e-06. Use"),
        ({"epsilon": float("nan")}, ValueError, "epsilon must be finite"),
        ({"epsilon": "1e-6"}, TypeError, "epsilon must be a real number"),
        ({"scale_offset": None}, TypeError, "scale_offset must be a real number"),
        ({"dtype": jnp.int32}, ValueError, "dtype must be a floating dtype"),
        ({"dtype": "half float"}, ValueError, "dtype must be a floating dtype"),
        ({"scale": np.ones(8, np.complex64)}, ValueError, "a complex scale needs a complex result"),
        ({"interpret": True, "axis": (0, 2), "scale": X}, ValueError, r"adjacent axes, or .*, not \(0, 2\)"),
        ({"interpret": True, "x": X.astype(np.int32)}, ValueError, "integer or complex"),
        ({"interpret": True, "x": X.astype(jnp.float8_e4m3fn)}, ValueError, "x is float8_e4m3fn"),
    ],
    ids=lambda value: ", ".join(value) if isinstance(value, dict) else "",
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        layer_norm(**({"x": X} | arguments))


@pytest.mark.parametrize("add_norm", [add_layer_norm, add_rms_norm])
def test_a_residual_of_another_shape(add_norm):
    with pytest.raises(ValueError, match=r"residual must have x's shape \(2, 3, 8\), but has shape \(3, 8\)"):
        add_norm(X, X[0])


@pytest.mark.parametrize("implementation", ["triton", "pallas"])
def test_a_forced_kernel_needs_a_gpu(implementation):
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(ValueError, match=r"CUDA GPU, or interpret=True"):
        rms_norm(X, implementation=implementation)


def test_past_the_width_limit_a_forced_kernel_refuses_without_running():
    x = jax.ShapeDtypeStruct((2, MAX_WIDTH + 1), jnp.bfloat16)
    with pytest.raises(ValueError, match=f"widths up to {MAX_WIDTH}, not {MAX_WIDTH + 1}"):
        jax.jit(lambda x: rms_norm(x, implementation="triton", interpret=True)).lower(x)


def test_a_bad_preference_in_the_environment(monkeypatch):
    monkeypatch.setenv("FUSEDNORM_IMPLEMENTATION", "fast")
    with pytest.raises(ValueError, match=r"FUSEDNORM_IMPLEMENTATION must be one of .* but got 'fast'"):
        rms_norm(X)


@pytest.mark.parametrize("shape", [(8,), [8], (3, 8)], ids=str)
@pytest.mark.parametrize("norm", [layer_norm, rms_norm, add_layer_norm, add_rms_norm])
def test_pytorchs_normalized_shape_is_not_taken_for_a_scale(norm, shape):
    arrays = (X, X) if "add" in norm.__name__ else (X,)
    with pytest.raises(TypeError, match=r"normalized shape, as PyTorch takes it\. Leave it out"):
        norm(*arrays, shape, axis=range(-len(shape), 0))


@pytest.mark.parametrize("scale", [(7,), (8.0,), np.array([8]), 8], ids=repr)
def test_any_other_number_is_a_scale(scale):
    np.testing.assert_allclose(rms_norm(X, scale), X * scale, rtol=1e-5)


def test_a_sum_with_no_dtype_asks_for_one():
    with pytest.raises(TypeError, match=r"none for float32 and float8_e4m3fn\. Pass residual_dtype"):
        add_rms_norm(X, X.astype(jnp.float8_e4m3fn))


@pytest.mark.parametrize("name", ["interpret", "promote_stats", "use_fast_variance", "round_before_scale"])
def test_a_flag_must_be_a_bool(name):
    function = layer_norm if name == "use_fast_variance" else rms_norm
    calls = [functools.partial(function, X), FusedRMSNorm]
    calls += [functools.partial(fuse_norms, nn.RMSNorm())] * (name != "use_fast_variance")
    for call in calls:
        with pytest.raises(TypeError, match=f"{name} must be True or False, but got 'no'"):
            call(**{name: "no"})
    for value in (None, 0, np.False_):
        np.testing.assert_array_equal(function(X, **{name: value}), function(X, **{name: False}))
