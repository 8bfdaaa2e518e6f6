"""The layers' constructors, and what they can do beyond Flax's."""

import functools
import inspect
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import fusednorm
from fusednorm import FusedLayerNorm, FusedRMSNorm
from fusednorm.flax_layers import nnx as fused_nnx
from tests.flax_layers.support import (
    APIS,
    NORMS,
    assert_close,
    assert_identical,
    build,
    distinct_parameters,
    equations,
    fused_specs,
    layer_class,
    normal,
    with_gradients,
)

X = normal((4, 16))
X16 = X.astype(jnp.bfloat16)


def test_public_names():
    layers = {"FusedLayerNorm", "FusedRMSNorm", "FusedGroupNorm"}
    functions = {"layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm", "cast_params", "fuse_norms"}
    assert set(fusednorm.__all__) == layers | functions | {"fuse", "report", "tune", "eval_shape", "group_norm"}
    assert set(fused_nnx.__all__) == layers


@pytest.mark.versions
@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("norm", NORMS)
def test_signatures_extend_those_of_flax(api, norm):
    ours, theirs = layer_class(api, norm, True), layer_class(api, norm, False)
    assert issubclass(ours, theirs)
    options = {"promote_stats", "scale_offset", "residual_dtype", "implementation", "interpret"}
    options |= {"round_before_scale"} if norm == "RMSNorm" else set()
    for method, added in (("__init__", options), ("__call__", {"residual"})):
        own, flax = (list(inspect.signature(getattr(cls, method)).parameters.values()) for cls in (ours, theirs))
        for got, want in zip(own, flax, strict=False):
            assert (got.name, got.kind) == (want.name, want.kind)
            assert got.default == (None if got.name == "scale_init" else want.default)
        assert {p.name: p.kind for p in own[len(flax) :]} == dict.fromkeys(added, inspect.Parameter.KEYWORD_ONLY)


@pytest.mark.parametrize("cls", [FusedLayerNorm, FusedRMSNorm])
def test_a_width_in_place_of_epsilon_warns_once_at_the_users_line(cls):
    with pytest.warns(UserWarning, match=rf"{cls.__qualname__}\(768\) sets epsilon to 768") as caught:
        jax.eval_shape(cls(768).init, jax.random.key(0), X)
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        assert [cls(1e-5).epsilon, cls(0).epsilon, cls(epsilon=768).epsilon] == [1e-5, 0, 768]


def test_nnx_arguments_to_the_linen_class_name_the_right_import():
    with pytest.raises(TypeError, match=r"takes no rngs.*fusednorm\.flax_layers\.nnx"):
        FusedLayerNorm(768, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"epsilon": -1e-5}, "epsilon must not be negative, but got -1e-05"),
        ({"epsilon": (768,)}, r"epsilon must be a real number.*\(768,\)"),
        ({"scale_offset": "1"}, "scale_offset must be a real number"),
        ({"implementation": "cuda"}, "implementation must be one of.*'cuda'"),
        ({"dtype": jnp.int32}, "dtype must be a floating dtype.*int32"),
        ({"param_dtype": jnp.int8}, "param_dtype must be a floating dtype.*int8"),
        ({"param_dtype": "bf16"}, "param_dtype must be a floating dtype.*bf16"),
        ({"residual_dtype": "fp32"}, "residual_dtype must be a floating dtype.*fp32"),
        ({"reduction_axes": ()}, "reduction_axes must name at least one axis"),
    ],
)
def test_bad_arguments_fail_at_construction(api, norm, arguments, message):
    required = {"num_features": 16, "rngs": nnx.Rngs(0)} if api == "nnx" else {}
    with pytest.raises((TypeError, ValueError), match=message):
        layer_class(api, norm, True)(**required, **arguments)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("name", ["reduction_axes", "feature_axes"])
def test_an_axis_out_of_range_is_named(api, name):
    with pytest.raises(ValueError, match=rf"{name} must be an axis of x, but 3 is out of range for shape \(4, 16\)"):
        parameters, apply = build(api, "LayerNorm", X, **{name: 3})
        apply(parameters, X)


@pytest.mark.parametrize("num_features", [(4, 16), 16.0, -1])
def test_nnx_num_features_is_one_count(num_features):
    with pytest.raises(ValueError, match="num_features must be the number of features"):
        fused_nnx.FusedLayerNorm(num_features, rngs=nnx.Rngs(0))


def test_nnx_input_of_another_width():
    with pytest.raises(ValueError, match=r"x's 16 features.*has shape \(8,\)"):
        fused_nnx.FusedRMSNorm(8, rngs=nnx.Rngs(0))(X)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("norm", NORMS)
def test_every_option_reaches_the_primitive(api, norm):
    options = {"epsilon": 0.5, "promote_stats": False, "scale_offset": 2.0, "implementation": "xla", "interpret": True}
    options |= {"use_fast_variance": False} if norm == "LayerNorm" else {"round_before_scale": True}
    parameters, apply = build(api, norm, X, **options)
    [spec] = fused_specs(apply, parameters, X)
    assert {name: getattr(spec, name) for name in options} == options
    assert spec.center == (norm == "LayerNorm")


def test_force_float32_reductions_selects_native_sums():
    for force in (True, False):
        parameters, apply = build("linen", "LayerNorm", X16, force_float32_reductions=force)
        assert [spec.promote_stats for spec in fused_specs(apply, parameters, X16)] == [force]


@pytest.mark.parametrize("api", APIS)
def test_a_forced_kernel_refuses_a_mask(api):
    parameters, _ = build(api, "LayerNorm", X)
    if api == "linen":
        forced = functools.partial(FusedLayerNorm(implementation="triton").apply, parameters)
    else:
        forced = fused_nnx.FusedLayerNorm(16, implementation="triton", rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="kernels take no mask"):
        forced(X, mask=X > 0)


@pytest.mark.parametrize(("api", "norm"), [("linen", "RMSNorm"), ("nnx", "LayerNorm")])
def test_scale_offset_starts_as_the_identity_and_leaves_a_given_initializer(api, norm):
    plain, flax = build(api, norm, X, fused=False)
    parameters, apply = build(api, norm, X, scale_offset=1.0)
    assert not jax.tree.leaves(parameters)[-1].any()
    assert_close(jax.jit(apply)(parameters, X), jax.jit(flax)(plain, X))
    assert_identical(build(api, norm, X, scale_offset=1.0, scale_init=nn.initializers.ones)[0], plain)


@pytest.mark.parametrize(("api", "norm"), [("linen", "LayerNorm"), ("nnx", "RMSNorm")])
def test_residual_equals_an_add_before_the_flax_layer(api, norm):
    residual = normal(X.shape, seed=1)
    parameters, ours = build(api, norm, X, **distinct_parameters(norm))
    _, theirs = build(api, norm, X, fused=False)
    assert_close(
        with_gradients(lambda p, x, r: ours(p, x, residual=r))(parameters, X, residual),
        with_gradients(lambda p, x, r: (theirs(p, x + r), x + r))(parameters, X, residual),
    )


@pytest.mark.parametrize("api", APIS)
def test_residual_none_returns_the_pair(api):
    parameters, apply = build(api, "RMSNorm", X16, residual_dtype=jnp.float32)
    assert_identical(apply(parameters, X16, residual=None), (apply(parameters, X16), X16.astype(np.float32)))


@pytest.mark.parametrize("api", APIS)
def test_residual_dtype_touches_only_calls_with_a_residual(api):
    parameters, apply = build(api, "RMSNorm", X, residual_dtype=jnp.bfloat16)
    assert_identical(apply(parameters, X), build(api, "RMSNorm", X)[1](parameters, X))


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("residual", "arguments", "dtypes"),
    [
        (X16, {}, ("float32", "bfloat16")),
        (X, {"param_dtype": jnp.bfloat16}, ("bfloat16", "float32")),
        (X16, {"dtype": jnp.bfloat16, "residual_dtype": jnp.float32}, ("bfloat16", "float32")),
    ],
)
def test_dtypes_of_the_pair(api, residual, arguments, dtypes):
    parameters, apply = build(api, "LayerNorm", X16, **arguments)
    assert tuple(a.dtype.name for a in jax.eval_shape(lambda: apply(parameters, X16, residual=residual))) == dtypes


@pytest.mark.slow
@pytest.mark.parametrize("norm", NORMS)
def test_nnx_calls_a_promote_dtype_of_the_users(norm):
    def through_bf16(arrays, *, dtype):
        return tuple(array.astype(jnp.bfloat16).astype(jnp.float32) for array in arrays)

    arguments = {"promote_dtype": through_bf16, **distinct_parameters(norm)}
    parameters, ours = build("nnx", norm, X, **arguments)
    assert_close(ours(parameters, X), build("nnx", norm, X, fused=False, **arguments)[1](parameters, X))
    assert jax.eval_shape(lambda: ours(parameters, X16, residual=X16))[1].dtype == jnp.bfloat16


@pytest.mark.parametrize("api", APIS)
def test_mixed_dtypes_under_strict_promotion(api):
    parameters, apply = build(api, "LayerNorm", X16)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        y, (_, dx) = jax.eval_shape(with_gradients(apply), parameters, X16)
    assert (y.dtype, dx.dtype) == (jnp.float32, jnp.bfloat16)


def test_a_traced_epsilon():
    parameters, _ = build("linen", "LayerNorm", X)
    assert_close(
        *(
            with_gradients(lambda epsilon, cls=cls: cls(epsilon).apply(parameters, X))(np.float32(0.5))
            for cls in (FusedLayerNorm, nn.LayerNorm)
        )
    )


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("epsilon", [1e-6, np.float64(1e-6)])
@pytest.mark.parametrize("x", [X, X16], ids=["f32", "bf16"])
def test_x64_mode_widens_nothing(x64, api, epsilon, x):
    parameters, apply = build(api, "LayerNorm", x, epsilon=epsilon, scale_offset=np.float64(1))
    results = [v.aval for e in equations(with_gradients(apply), parameters, x) for v in e.outvars]
    assert {result.dtype.name for result in results} == {"float32", x.dtype.name}


@pytest.mark.slow
@pytest.mark.parametrize("api", APIS)
def test_an_f64_model_gets_f64_statistics(x64, api):
    x = 1 + 1e-9 * normal((4, 16), "float64")  # Constant in f32.
    parameters, apply = build(api, "LayerNorm", x, epsilon=0.0, param_dtype=jnp.float64)
    centered = x - x.mean(-1, keepdims=True)
    assert_close(jax.jit(apply)(parameters, x), centered / centered.std(-1, keepdims=True), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("api", "x", "param_dtype", "jitted"),
    [
        ("linen", X, "bfloat16", False),
        ("linen", X16, "float64", True),
        ("nnx", X, "float16", True),
        ("nnx", X16, "float32", False),
    ],
)
def test_optax_state_keeps_its_dtypes(x64, api, x, param_dtype, jitted):
    parameters, apply = build(api, "LayerNorm", x, param_dtype=jnp.dtype(param_dtype), epsilon=np.float64(1e-6))
    optimizer = optax.sgd(0.01, momentum=0.9)

    def step(parameters, state):
        gradients = jax.grad(lambda p: (apply(p, x) ** 2).mean())(parameters)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(parameters, updates), state

    step = jax.jit(step) if jitted else step
    after = step(*step(parameters, optimizer.init(parameters)))
    assert [leaf.dtype.name for leaf in jax.tree.leaves(after)] == [param_dtype] * 4
