"""GroupNorm, as a LayerNorm over the pixels and over each group's channels."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fusednorm.kernels.api import validation
from fusednorm.kernels.api.normalize import compute_dtype, normalize
from fusednorm.kernels.ir.spec import logger
from fusednorm.kernels.norms import elementwise

Activation = Callable[[jax.Array], jax.Array]


def group_count(channels: int, num_groups: Any, group_size: Any = None) -> int:
    if (num_groups is None) == (group_size is None):
        raise ValueError(
            f"exactly one of num_groups and group_size must be set, but they are {num_groups} and {group_size}. "
            "Set num_groups, or in a layer pass num_groups=None with group_size."
        )
    name, given = ("num_groups", num_groups) if group_size is None else ("group_size", group_size)
    try:
        count = operator.index(given)
    except TypeError:
        raise TypeError(f"{name} must be an int known at trace time, but got {given!r}. Pass a Python int.") from None
    if count <= 0 or channels % count:
        divisors = [d for d in range(1, min(channels, 64) + 1) if channels % d == 0] or [1]
        raise ValueError(
            f"{name} must divide the {channels} channels, but is {count}. Use one such as "
            f"{min(divisors, key=lambda d: abs(d - count))}, and check that the channels are the last axis."
        )
    return count if group_size is None else max(1, channels // count)


def check_activation(activation: Any) -> None:
    if activation is not None and (isinstance(activation, type) or not callable(activation)):
        raise TypeError(f"activation must be a function or None, but got {activation!r}. Pass one such as jax.nn.silu.")


def normalize_groups(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    num_groups: int | None,
    group_size: int | None = None,
    activation: Activation | None = None,
    pixel_axes: tuple[int, ...] | None = None,
    mask: ArrayLike | None = None,
    **options: Any,
) -> jax.Array:
    """The entry behind `group_norm` and its layers. `options` go to `normalize`."""
    x = validation.array("x", x)
    (last,) = validation.axes(-1, x.shape)
    groups = group_count(x.shape[-1], num_groups, group_size)
    check_activation(activation)
    validation.not_a_shape(scale, x.shape[-1:])

    def grouped(array: jax.Array) -> jax.Array:
        is_shared = array.shape[-1] != x.shape[-1]
        return array.reshape(*array.shape[:-1], *((1, 1) if is_shared else (groups, x.shape[-1] // groups)))

    scale, bias = (
        None if value is None else grouped(validation.parameter(name, value, x.shape, (last,)))
        for name, value in (("scale", scale), ("bias", bias))
    )
    dtype = validation.inexact_dtype("dtype", options.get("dtype"), x.dtype)
    wide = jax.ShapeDtypeStruct(x.shape, compute_dtype([x.dtype, dtype]))
    is_module = hasattr(activation, "init_with_output")  # Linen's can't make its parameters in another trace.
    formula = None if activation is None or is_module else elementwise.template_of(activation, wide)
    y, _ = normalize(
        grouped(x),
        None,
        scale,
        bias,
        center=True,
        is_grouped=True,
        activation=formula,
        axis=(*(range(1, last) if pixel_axes is None else pixel_axes), last + 1),
        mask=None if mask is None else grouped(validation.mask(mask, x.shape)),
        **options,
    )
    y = y.reshape(x.shape)
    if activation is None or formula is not None:
        return y
    logger.info("group_norm's activation %r runs apart, because it is not only arithmetic on each number", activation)
    activated = activation(y)
    if getattr(activated, "shape", None) != y.shape:
        raise ValueError(
            f"activation must keep its input's shape {y.shape}, but gave {jax.tree.map(jnp.shape, activated)}. "
            "Apply it to the result yourself."
        )
    return activated.astype(y.dtype)
