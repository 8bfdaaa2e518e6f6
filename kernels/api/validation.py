"""Checks the user's arguments. Each error gives the rule, the values and the fix."""

import math
import operator
import os
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fusednorm.kernels.ir.operands import Shape

IMPLEMENTATIONS = ("triton", "pallas", "xla")
PREFERENCE_VARIABLE = "FUSEDNORM_IMPLEMENTATION"
MARGIN_VARIABLE = "FUSEDNORM_SM_MARGIN"


def array(name: str, value: Any) -> jax.Array:
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array, but got a {type(value).__name__}. Pass its values.") from error


def axes(axis: int | Iterable[int], shape: Shape, name: str = "axis") -> tuple[int, ...]:
    """The axes, sorted and non-negative. As in Flax, an axis named twice counts once."""
    try:
        given = [operator.index(a) for a in (axis if isinstance(axis, Iterable) else (axis,))]
    except TypeError:
        raise TypeError(
            f"{name} must be an int or a sequence of ints, but got {axis!r}. The last axis is -1."
        ) from None
    rank = len(shape)
    if rank == 0:
        raise ValueError("x must have an axis to normalize, but is a scalar. Pass an array of rank 1 or more.")
    if not all(-rank <= a < rank for a in given):
        raise ValueError(
            f"{name} must be an axis of x, but {axis!r} is out of range for shape {shape}. "
            f"Use values from {-rank} to {rank - 1}."
        )
    return tuple(sorted({a % rank for a in given}))


def number(name: str, value: Any) -> float:
    """A Python float, which never widens the arrays that it meets."""
    try:
        converted = None if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError):
        converted = None
    if converted is None:
        raise TypeError(f"{name} must be a real number known at trace time, but got {value!r}. Pass a Python float.")
    if not math.isfinite(converted):
        raise ValueError(f"{name} must be finite, but got {value!r}. Pass a finite float, or leave the default.")
    return converted


def flag(name: str, value: Any) -> bool:
    """The value as a bool. Text is refused, since even "no" would be true."""
    if value is not None and (np.ndim(value) or value not in (False, True)):
        raise TypeError(f"{name} must be True or False, but got {value!r}. Pass a bool.")
    return bool(value)


def epsilon(value: Any) -> float:
    converted = number("epsilon", value)
    if converted < 0:
        raise ValueError(f"epsilon must not be negative, but got {value!r}. Use a small positive value such as 1e-6.")
    return converted


def traced_epsilon(value: Any, rank: int, dtype: np.dtype) -> jax.Array:
    if jnp.size(value) != 1:
        raise TypeError(f"epsilon must be one real number, but has shape {jnp.shape(value)}. Pass a scalar.")
    return jnp.asarray(value, dtype).reshape((1,) * rank)


def function(value: Any) -> None:
    if isinstance(value, type) or not callable(value):
        given = f"the class {value.__qualname__}" if isinstance(value, type) else f"a {type(value).__name__}"
        raise TypeError(f"fn must be a function, but got {given}. Pass the function itself, and not its result.")
    if hasattr(value, "init_with_output") and getattr(value, "scope", None) is None:
        raise TypeError(f"fn must be a function, but got the Linen module {type(value).__name__}. Pass `model.apply`.")


def implementation(value: Any, source: str = "implementation") -> str | None:
    if value is not None and value not in IMPLEMENTATIONS:
        raise ValueError(
            f"{source} must be one of {', '.join(map(repr, IMPLEMENTATIONS))}, but got {value!r}. "
            "Leave it unset to get the best one for the platform."
        )
    return value


def preferred_implementation() -> str | None:
    return implementation(os.environ.get(PREFERENCE_VARIABLE) or None, PREFERENCE_VARIABLE)


def sm_margin() -> int:
    text = os.environ.get(MARGIN_VARIABLE, "").strip() or "0"
    if not text.isdecimal():
        raise ValueError(
            f"{MARGIN_VARIABLE} must be a whole number of SMs, but got {text!r}. Use one such as 16, or leave it unset."
        )
    return int(text)


def inexact_dtype(name: str, value: Any, default: np.dtype) -> np.dtype:
    """`value`, or for None the default, with integers going to f32 as in Flax."""
    if value is None:
        return default if jnp.issubdtype(default, jnp.inexact) else np.dtype("float32")
    try:
        dtype = jax.dtypes.canonicalize_dtype(value)
    except TypeError:
        dtype = None
    if dtype is None or not jnp.issubdtype(dtype, jnp.inexact):
        raise ValueError(f"{name} must be a floating dtype, but got {value!r}. Use one such as jnp.bfloat16, or None.")
    return dtype


def _broadcasts(shape: Shape, to: Shape) -> bool:
    return len(shape) <= len(to) and all(a in (1, b) for a, b in zip(shape[::-1], to[::-1], strict=False))


def parameter(name: str, value: Any, shape: Shape, normalized: tuple[int, ...]) -> jax.Array:
    """A scale or a bias, at x's rank."""
    given = array(name, value)
    rank = len(shape)
    along = tuple(shape[axis] for axis in normalized)
    if given.shape == along:
        return jnp.expand_dims(given, [axis for axis in range(rank) if axis not in normalized])
    normalizes_last = normalized == tuple(range(rank - len(normalized), rank))
    if (normalizes_last or given.ndim == rank) and _broadcasts(given.shape, shape):
        return jnp.expand_dims(given, range(rank - given.ndim))
    raise ValueError(
        f"{name} must have the normalized axes' shape {along}, or "
        f"{'' if normalizes_last else f'have rank {rank} and '}broadcast to x's shape {shape}, "
        f"but has shape {given.shape}. Reshape it, with size 1 on each axis that it does not vary along."
    )


def residual(value: Any, shape: Shape) -> jax.Array:
    given = array("residual", value)
    if given.shape != shape:
        raise ValueError(
            f"residual must have x's shape {shape}, but has shape {given.shape}. "
            "Broadcast it first, or add it to x yourself."
        )
    return given


def sum_dtype(x: jax.Array, residual: jax.Array, asked: Any) -> np.dtype:
    """The `residual_dtype` that was asked for, or that of `x + residual`, to which a weak type gives way."""
    natural = x.dtype
    try:
        with jax.numpy_dtype_promotion("standard"):
            natural = jnp.result_type(x, residual)
    except ValueError:
        if asked is None:
            raise TypeError(
                f"x and residual need a common dtype, but JAX has none for {x.dtype} and {residual.dtype}. "
                "Pass residual_dtype."
            ) from None
    return inexact_dtype("residual_dtype", asked, natural)


def not_a_shape(scale: Any, normalized: Shape) -> None:
    is_ints = isinstance(scale, tuple | list) and all(isinstance(size, int | np.integer) for size in scale)
    if is_ints and tuple(scale) == normalized:
        raise TypeError(
            f"scale must be an array, but got {scale!r}, which is the normalized shape, as PyTorch takes it. "
            "Leave it out, since axis= says what is normalized, or pass jnp.array(...) if you mean these values."
        )


def mask(value: Any, shape: Shape) -> jax.Array:
    given = array("mask", value)
    if not _broadcasts(given.shape, shape):
        raise ValueError(
            f"mask must broadcast to x's shape {shape}, but has shape {given.shape}. "
            "Reshape it, with size 1 on each axis that it does not vary along."
        )
    return jnp.broadcast_to(given.astype(bool), shape)
