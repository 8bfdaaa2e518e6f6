"""The one entry behind every function and module: validates, freezes the options, and binds the forward."""

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from fusednorm.kernels.api import validation
from fusednorm.kernels.ops import array_types, reference
from fusednorm.kernels.ops.operands import Arrays, Operand
from fusednorm.kernels.ops.spec import NormSpec
from fusednorm.kernels.rules import backends, primitives


def promote(*dtypes: DTypeLike) -> np.dtype:
    """The common dtype by JAX's standard rules, also where the user has made promotion strict."""
    with jax.numpy_dtype_promotion("standard"):
        return jax.dtypes.canonicalize_dtype(functools.reduce(jnp.promote_types, dtypes))


def _compute_dtype(dtypes: Iterable[np.dtype]) -> np.dtype:
    # JAX promotes no 8-bit float, and f32 holds them all.
    return promote(jnp.float32, *(d for d in dtypes if d.itemsize > 2 and jnp.issubdtype(d, jnp.inexact)))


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
) -> tuple[jax.Array, jax.Array]:
    """y, and the sum that it normalizes. Without a residual that sum is x, cast to `residual_dtype` if one is given."""
    x = validation.array("x", x)
    axes = validation.axes(axis, x.shape)
    if not axes:
        raise ValueError(f"axis must name at least one axis of x, but got {axis!r}. The last axis is -1.")
    results = [Operand.of_norm("y", validation.inexact_dtype("dtype", dtype, x.dtype))]
    arrays: Arrays = {"x": x}
    total = x
    if residual is not None:
        arrays["residual"] = validation.residual(residual, x.shape)
        natural = promote(x.dtype, arrays["residual"].dtype)
        results.append(Operand.of_norm("total", validation.inexact_dtype("residual_dtype", residual_dtype, natural)))
    elif residual_dtype is not None:
        total = x.astype(validation.inexact_dtype("residual_dtype", residual_dtype, x.dtype))
        if promote(x.dtype, total.dtype) != total.dtype:  # Only a cast that rounds changes y.
            arrays["x"] = total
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
    spec = NormSpec(
        center=center,
        axes=axes,
        epsilon=0.0 if traced_epsilon else validation.epsilon(epsilon),
        compute_dtype=_compute_dtype(wide),
        use_fast_variance=bool(use_fast_variance) or not center,
        promote_stats=bool(promote_stats),
        scale_offset=validation.number("scale_offset", scale_offset),
        round_before_scale=bool(round_before_scale),
        implementation=validation.implementation(implementation),
        preferred=validation.preferred_implementation(),
        interpret=bool(interpret),
        sm_margin=validation.sm_margin(),
    )
    all_dtypes = wide + [array.dtype for array in arrays.values()]
    beyond_primitives = {
        "kernels take no mask": mask is not None,
        "kernels take no axis_name": axis_name is not None,
        "kernels take no traced epsilon": traced_epsilon,
        "kernels take no integer or complex arrays": not all(jnp.issubdtype(d, jnp.floating) for d in all_dtypes),
    }

    # Sharded parameters come to the rows, instead of splitting them.
    activations = [x, arrays.get("residual", x)]
    aligned = {name: array_types.shard_like(activations, array) for name, array in arrays.items()}
    with jax.named_scope("layer_norm" if center else "rms_norm"):
        if reason := next((reason for reason, holds in beyond_primitives.items() if holds), None):
            backends.settle_for_reference(spec, f"the norm of {x.dtype}{list(x.shape)}", reason)
            kept = None if mask is None else array_types.shard_like(activations, validation.mask(mask, x.shape))
            outputs = reference.forward(
                primitives.operation("forward", spec, arrays, results),
                aligned,
                reference.Row(kept, axis_name, axis_index_groups),
                jnp.asarray(epsilon, jnp.finfo(spec.compute_dtype).dtype) if traced_epsilon else None,
            )
        else:
            outputs = primitives.bind("forward", spec, aligned, results)
    # y is typed as jnp's arithmetic, and so Flax, would type it.
    return array_types.shard_like(list(arrays.values()), outputs["y"]), outputs.get("total", total)
