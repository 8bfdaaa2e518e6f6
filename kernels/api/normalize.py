"""The one entry behind every function and module: validates, freezes the options, and binds the forward."""

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from fusednorm.kernels import backends, reference
from fusednorm.kernels.api import validation
from fusednorm.kernels.fuse import marking
from fusednorm.kernels.ir.operands import Arrays, Operand
from fusednorm.kernels.ir.regions import PlainNorm, plain_operand, plain_region
from fusednorm.kernels.ir.spec import Operation, Spec
from fusednorm.kernels.ir.values import Value
from fusednorm.kernels.norms import primitives
from fusednorm.kernels.reference import array_types


def promote(*dtypes: DTypeLike) -> np.dtype:
    """The common dtype by JAX's standard rules, also where the user has made promotion strict."""
    with jax.numpy_dtype_promotion("standard"):
        return jax.dtypes.canonicalize_dtype(functools.reduce(jnp.promote_types, dtypes))


def compute_dtype(dtypes: Iterable[np.dtype]) -> np.dtype:
    # JAX promotes no 8-bit float, and f32 holds them all.
    return promote(jnp.float32, *(d for d in dtypes if d.itemsize > 2 and jnp.issubdtype(d, jnp.inexact)))


def run_spec(axes: tuple[int, ...], dtype: np.dtype, implementation: Any, interpret: Any) -> Spec:
    """How to run, from the user's options and what the environment says now."""
    forced, preferred = validation.implementation(implementation), validation.preferred_implementation()
    return Spec(axes, dtype, forced, preferred, validation.flag("interpret", interpret), validation.sm_margin())


def _described(name: str, array: jax.Array, spec: Spec) -> Operand:
    """The array as an operand. A parameter with one number for each row is a scalar, except for Pallas."""
    operand, is_for_pallas = plain_operand(name, array.dtype), (spec.implementation or spec.preferred) == "pallas"
    is_scalar = operand.is_parameter and not is_for_pallas and all(array.shape[axis] == 1 for axis in spec.axes)
    return operand._replace(role="scalar") if is_scalar else operand


def normalize(
    x: ArrayLike,
    residual: ArrayLike | None,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    center: bool,
    axis: int | Sequence[int] = -1,
    epsilon: float = 1e-6,
    dtype: DTypeLike | None = None,
    residual_dtype: DTypeLike | None = None,
    use_fast_variance: bool = True,
    promote_stats: bool = True,
    scale_offset: float = 0.0,
    round_before_scale: bool = False,
    implementation: str | None = None,
    interpret: bool = False,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    axis_index_groups: Any = None,
    is_grouped: bool = False,
    activation: Value | None = None,
) -> tuple[jax.Array, jax.Array]:
    """y, and the sum that it normalizes. Without a residual that sum is x, cast to `residual_dtype` if one is given."""
    x = validation.array("x", x)
    axes = validation.axes(axis, x.shape)
    if not axes:
        raise ValueError(f"axis must name at least one axis of x, but got {axis!r}. The last axis is -1.")
    results = [plain_operand("y", validation.inexact_dtype("dtype", dtype, x.dtype))]
    arrays: Arrays = {"x": x}
    total = x
    if residual is not None:
        added = validation.residual(residual, x.shape)
        results.append(plain_operand("total", validation.sum_dtype(x, added, residual_dtype)))
        arrays["residual"] = added.astype(results[1].dtype) if added.weak_type else added
    elif residual_dtype is not None:
        total = x.astype(validation.inexact_dtype("residual_dtype", residual_dtype, x.dtype))
        if total.dtype.itemsize == 1:  # A cast of x would round its gradient to 8 bits too.
            arrays["residual"] = jnp.zeros_like(x)
            results.append(plain_operand("total", total.dtype))
        elif x.dtype.itemsize > 1 and promote(x.dtype, total.dtype) != total.dtype:  # Only rounding changes y.
            arrays["x"] = total
    validation.not_a_shape(scale, tuple(x.shape[axis] for axis in axes))
    wide = [array.dtype for array in arrays.values()] + [result.dtype for result in results]
    for name, value in (("scale", scale), ("bias", bias)):
        if value is not None:
            arrays[name] = validation.parameter(name, value, x.shape, axes)
    for name, array in arrays.items():
        if jnp.iscomplexobj(array) and not jnp.issubdtype(results[0].dtype, jnp.complexfloating):
            raise ValueError(
                f"a complex {name} needs a complex result, but {name} is {array.dtype} and the result would be "
                f"{results[0].dtype}. Pass dtype={array.dtype}."
            )

    traced_epsilon = isinstance(epsilon, jax.core.Tracer)
    spec = run_spec(axes, compute_dtype(wide), implementation, interpret)
    norm = PlainNorm(
        center=center,
        epsilon=0.0 if traced_epsilon else validation.epsilon(epsilon),
        use_fast_variance=validation.flag("use_fast_variance", use_fast_variance) or not center,
        promote_stats=validation.flag("promote_stats", promote_stats),
        scale_offset=validation.number("scale_offset", scale_offset),
        round_before_scale=validation.flag("round_before_scale", round_before_scale),
        is_grouped=is_grouped,
        activation=activation,
    )
    if traced_epsilon:
        arrays["epsilon"] = validation.traced_epsilon(epsilon, x.ndim, jnp.finfo(spec.compute_dtype).dtype)
    all_dtypes = wide + [array.dtype for array in arrays.values()]
    arrays = {name: a.astype(np.uint8) if a.dtype == np.bool_ else a for name, a in arrays.items()}  # Not as masks.
    operands = tuple(_described(name, array, spec) for name, array in arrays.items())
    op = Operation("forward", spec, plain_region(norm, operands, tuple(results)), operands, tuple(results))
    beyond_primitives = {
        "kernels take no mask": mask is not None,
        "kernels take no axis_name": axis_name is not None,
        "kernels take no integer or complex arrays": not all(jnp.issubdtype(d, jnp.floating) for d in all_dtypes),
    }

    # Sharded parameters come to the rows, instead of splitting them.
    activations = [x, arrays.get("residual", x)]
    aligned = {name: array_types.shard_like(activations, array) for name, array in arrays.items()}
    with jax.named_scope(marking.scope_of_norm(norm.name, spec)):
        if reason := next((reason for reason, holds in beyond_primitives.items() if holds), None):
            backends.settle_for_reference(spec, f"the norm of {x.dtype}{list(x.shape)}", reason)
            kept = None if mask is None else array_types.shard_like(activations, validation.mask(mask, x.shape))
            evaluate = marking.without_a_primitive(reference.evaluate, spec)
            values = evaluate(op, *aligned.values(), row=reference.Row(kept, axis_name, axis_index_groups))
            outputs = {result.name: value for result, value in zip(results, values, strict=True)}
        else:
            outputs = primitives.bind(op, aligned)
    # y is typed as jnp's arithmetic, and so Flax, would type it.
    return array_types.shard_like(list(arrays.values()), outputs["y"]), outputs.get("total", total)
