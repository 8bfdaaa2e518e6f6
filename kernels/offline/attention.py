"""A stand-in for cuDNN's attention, which can be neither traced nor compiled without a GPU."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fusednorm.kernels import compat
from fusednorm.kernels.compat import compiler

SCOPE = "fusednorm_attention_stand_in"
COUNTED = "fusednorm_operations"
ASSUMPTION = "cuDNN's attention needs a GPU to compile, so it is counted as its matmuls and one pass over its arrays."
_ARGUMENTS = ("query", "key", "value", "bias", "mask")
_PATCH_LOCK = threading.RLock()
# It is in the key of JAX's trace caches, so that the user's own `jit` never replays a stand-in.
_is_standing_in = jax.make_user_context(False)


def keys_seen(keys: int, is_causal: bool, window: int | None = None) -> float:
    """How many keys an average query sees. cuDNN's window ends at the query, as a causal mask does."""
    reach = min(window or keys, keys)
    return reach - reach**2 / (2 * keys) if is_causal or window else keys


def operations(keys: float, is_backward: bool = False) -> int:
    """The operations for each element of queries that see that many keys: two matmuls forward, and four backward."""
    return round(4 * keys * (2 if is_backward else 1))


def counted(keys: float, *, is_backward: bool = False) -> contextlib.AbstractContextManager:
    """Has the estimate take a stand-in's one multiplication of the queries for attention's matmuls."""
    return jax.named_scope(f"{COUNTED}{operations(keys, is_backward)}")


def _as_wide_as(other: jax.Array, array: jax.Array) -> jax.Array:
    """The array at the other's width. In latent attention the values are narrower than the queries and keys."""
    shape = (*array.shape[:-1], other.shape[-1])
    return array if array.shape == shape else jnp.broadcast_to(array.sum(-1, keepdims=True), shape)


def _mix(
    query: jax.Array, key: jax.Array, value: jax.Array, extras: list[jax.Array], keys: float, is_backward: bool = False
) -> jax.Array:
    """Reads each element once, in plain operations, which every transform and sharding handles."""
    *batch, length, heads, width = query.shape
    pairs = key * _as_wide_as(key, value)
    if key.shape[-3] != length:
        pairs = pairs.sum(-3, keepdims=True)
    with counted(keys, is_backward=is_backward):
        grouped = query.reshape(*batch, length, key.shape[-2], heads // key.shape[-2], width) * pairs[..., None, :]
    return grouped.reshape(query.shape) + sum(extra.sum(dtype=query.dtype) for extra in extras)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _opaque(keys: float, *operands: Any) -> jax.Array:
    query, key, value, extras = lax.optimization_barrier(operands)
    return lax.optimization_barrier(_as_wide_as(value, _mix(query, key, value, extras, keys)))


def _forward(keys: float, *operands: Any) -> tuple[jax.Array, Any]:
    result = _opaque(keys, *operands)
    return result, (operands, result)


def _backward(keys: float, saved: Any, cotangent: jax.Array) -> Any:
    """It writes a gradient for each operand. With grouped heads it reads the keys and values twice."""
    ((query, key, value, extras), result), cotangent = lax.optimization_barrier((saved, cotangent))
    mixed = _mix(query * _as_wide_as(query, result) * _as_wide_as(query, cotangent), key, value, extras, keys, True)
    return *lax.optimization_barrier((mixed, key * key, value * value)), [extra * extra for extra in extras]


_opaque.defvjp(_forward, _backward)


def _attend(given: dict[str, Any], is_causal: bool, window: int | None) -> jax.Array:
    query, key, value = (jnp.asarray(given[name]) for name in ("query", "key", "value"))
    extras = [jnp.asarray(given[name], query.dtype) for name in ("bias", "mask") if given.get(name) is not None]
    # One of the two matmuls is as wide as the values.
    keys = keys_seen(key.shape[-3], is_causal, window) * (1 + value.shape[-1] / key.shape[-1]) / 2
    with jax.named_scope(SCOPE):
        return _opaque(keys, query, key, value, extras)


def _public(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if not _is_standing_in.value or options.get("implementation") != "cudnn":
        return original(*args, **options)
    sides = options.get("local_window_size")
    window = None if sides is None else 1 + (sides if isinstance(sides, int) else sides[0])
    result = _attend(dict(zip(_ARGUMENTS, args, strict=False)) | options, bool(options.get("is_causal")), window)
    return (result, lax.stop_gradient(result[..., 0])) if options.get("return_residual") else result


def _inner(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """JAX's own binding of cuDNN, which MaxText calls. Its statistics always have the heads first."""
    if not _is_standing_in.value or options.get("use_fp8"):
        return original(*args, **options)
    given = dict(zip(_ARGUMENTS, args, strict=False)) | options
    axes = (0, 2, 1, 3) if options.get("qkv_layout", "BTNH").upper() in ("BNTH", "BNSH") else (0, 1, 2, 3)
    given |= {name: given[name].transpose(axes) for name in _ARGUMENTS[:3]}
    result = _attend(given, "CAUSAL" in str(options.get("mask_type")), options.get("sliding_window_length"))
    statistics = lax.stop_gradient(result[..., 0]).swapaxes(1, 2)
    return (result.transpose(axes), statistics) if options.get("return_residual") else result.transpose(axes)


def _refuse(original: Callable[..., Any]) -> Any:
    if not _is_standing_in.value:
        return original()
    raise ValueError(
        "cuDNN's attention compiles only on a GPU, and report can't stand in for this call: it is in fp8, or its "
        "function was imported by name beforehand. Call it as jax.nn.dot_product_attention(..., "
        "implementation='cudnn'), choose another attention for the report, or use a GPU and real arrays."
    )


def add_recipe_to_jaxs_error() -> None:
    """Has the error that JAX raises with no cuDNN say how to get a model's shapes even so."""

    def check(original: Callable[..., Any]) -> Any:
        try:
            return original()
        except Exception as error:
            error.add_note(
                "To get shapes for fusednorm.report with no GPU, use fusednorm.eval_shape for jax.eval_shape."
            )
            raise

    if cudnn := compat.cudnn_attention():
        compiler.wrap(cudnn, "check_cudnn_version", check)


@contextlib.contextmanager
def standing_in() -> Iterator[None]:
    """Puts the stand-in into what this thread traces meanwhile."""
    patches: list[tuple[Any, str, Callable[..., Any]]] = [(jax.nn, "dot_product_attention", _public)]
    if cudnn := compat.cudnn_attention():
        patches += [(cudnn, "dot_product_attention", _inner), (cudnn, "check_cudnn_version", _refuse)]
    with _PATCH_LOCK, _is_standing_in(True), contextlib.ExitStack() as stack:
        for owner, name, replacement in patches:
            original = getattr(owner, name)
            stack.callback(setattr, owner, name, original)
            setattr(owner, name, functools.wraps(original)(functools.partial(replacement, original)))
        yield
