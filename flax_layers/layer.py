"""What the Linen and the NNX layers share: Flax's rules for axes and dtypes, on top of `normalize`."""

import enum
import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from flax.linen import dtypes
from flax.typing import Initializer
from jax.typing import ArrayLike

from fusednorm.kernels.api import validation
from fusednorm.kernels.api.grouping import check_activation, normalize_groups
from fusednorm.kernels.api.normalize import normalize
from fusednorm.kernels.ir.operands import Shape


class Unset(enum.Enum):
    """Tells a call without `residual=` from one with `residual=None`, which returns the pair."""

    UNSET = enum.auto()


UNSET = Unset.UNSET
Residual = ArrayLike | Unset | None
FUSED_OPTIONS = ("promote_stats", "scale_offset", "residual_dtype", "implementation", "interpret", "round_before_scale")


def check_arguments(layer: Any) -> None:
    """Rejects at construction what no input could make right, so that the traceback shows the line at fault."""
    if not isinstance(layer.epsilon, jax.core.Tracer):
        validation.epsilon(layer.epsilon)
    validation.number("scale_offset", layer.scale_offset)
    validation.implementation(layer.implementation)
    for name in ("use_fast_variance", "promote_stats", "round_before_scale", "interpret"):
        validation.flag(name, getattr(layer, name, None))
    if hasattr(layer, "num_groups"):
        check_activation(layer.activation)
    for name in ("dtype", "param_dtype", "residual_dtype"):
        validation.inexact_dtype(name, getattr(layer, name, None), np.dtype("float32"))
    if isinstance(layer.reduction_axes, Iterable) and not tuple(layer.reduction_axes):
        raise ValueError(
            f"reduction_axes must name at least one axis, but got {layer.reduction_axes!r}. The last axis is -1."
        )


def scale_initializer(given: Initializer | None, scale_offset: float) -> Initializer:
    """The given initializer, or one with which the layer starts by multiplying by 1, whatever the offset."""
    if given is not None:
        return given
    start = 1 - validation.number("scale_offset", scale_offset)
    return jax.nn.initializers.ones if start == 1 else jax.nn.initializers.constant(start)


def feature_axes(layer: Any, shape: Shape) -> tuple[int, ...]:
    return validation.axes(layer.feature_axes, shape, "feature_axes")


def _along_features(name: str, parameter: ArrayLike | None, shape: Shape, axes: tuple[int, ...]) -> jax.Array | None:
    """The parameter at x's rank. NNX keeps it flat even for several feature axes, so only its size must fit."""
    if parameter is None:
        return None
    given = validation.array(name, parameter)
    wanted = [size if axis in axes else 1 for axis, size in enumerate(shape)]
    if given.size != math.prod(wanted):
        raise ValueError(
            f"{name} must have one value for each of x's {math.prod(wanted)} features (axes {axes} of shape {shape}), "
            f"but has shape {given.shape}. Build the layer with that many features, or correct feature_axes."
        )
    return given.reshape(wanted)


def _flax_options(layer: Any, *arrays: jax.Array | None) -> dict[str, Any]:
    with jax.numpy_dtype_promotion("standard"):  # Nothing is cast, so strict promotion has nothing to object to.
        dtype = dtypes.canonicalize_dtype(*arrays) if layer.dtype is None else layer.dtype
    names = ("epsilon", "use_fast_variance", "axis_name", "axis_index_groups")
    return {"dtype": dtype, **{name: getattr(layer, name) for name in names}}


def apply(
    layer: Any,
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    mask: ArrayLike | None,
    residual: Residual,
    **options: Any,
) -> Any:
    """y, or with a residual y and the sum. `layer` gives Flax's own attributes, and `options` go to `normalize`."""
    x = validation.array("x", x)
    features = feature_axes(layer, x.shape)
    scale = _along_features("scale", scale, x.shape, features)
    bias = _along_features("bias", bias, x.shape, features)
    if residual is UNSET:
        options.pop("residual_dtype", None)
    y, total = normalize(
        x,
        None if residual is UNSET else residual,
        scale,
        bias,
        axis=validation.axes(layer.reduction_axes, x.shape, "reduction_axes"),
        mask=mask,
        **_flax_options(layer, x, scale, bias),
        **options,
    )
    return y if residual is UNSET else (y, total)


def apply_to_groups(layer: Any, x: jax.Array, scale: Any, bias: Any, mask: ArrayLike | None, **options: Any) -> Any:
    (last,), pixel_axes = validation.axes(-1, x.shape), None
    if layer.reduction_axes is not None:
        axes = validation.axes(layer.reduction_axes, x.shape, "reduction_axes")
        if axes[-1] != last:
            raise ValueError(
                f"reduction_axes must include the channels, which are the last axis, but got {layer.reduction_axes!r} "
                f"for shape {x.shape}. Add -1."
            )
        pixel_axes = axes[:-1]
    scale, bias = _along_features("scale", scale, x.shape, (last,)), _along_features("bias", bias, x.shape, (last,))
    options = _flax_options(layer, x, scale, bias) | fused_options(layer) | options
    return normalize_groups(x, scale, bias, activation=layer.activation, pixel_axes=pixel_axes, mask=mask, **options)


def fused_options(layer: Any) -> dict[str, Any]:
    """The arguments that a fused layer has beyond Flax's."""
    return {name: getattr(layer, name) for name in FUSED_OPTIONS if name in vars(layer)}
