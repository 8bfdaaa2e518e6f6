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

SCOPE = "fusednorm_attention_stand_in"
COUNTED = "fusednorm_operations"
ASSUMPTION = "cuDNN's attention needs a GPU to compile, so it is counted as its matmuls and one pass over its arrays."
_ARGUMENTS = ("query", "key", "value", "bias", "mask")
_PATCH_LOCK = threading.RLock()
# It is in the key of JAX's trace caches, so that the user's own `jit` never replays a stand-in.
_is_standing_in = jax.make_user_context(False)


def operations(keys: int, is_causal: bool, is_backward: bool = False) -> int:
    """For each element of the queries. The forward has two matmuls, and the backward four."""
    return keys * (2 if is_causal else 4) * (1 + is_backward)


def counted(keys: int, is_causal: bool, is_backward: bool = False) -> contextlib.AbstractContextManager:
    """Has the estimate take a stand-in's one multiplication of the queries for attention's matmuls."""
    return jax.named_scope(f"{COUNTED}{operations(keys, is_causal, is_backward)}")


def _mix(query: jax.Array, key: jax.Array, value: jax.Array, extras: list[jax.Array], *how: bool) -> jax.Array:
    """Reads each element once, in plain operations, which every transform and sharding handles."""
    *batch, length, heads, width = query.shape
    pairs = key * value
    if key.shape[-3] != length:
        pairs = pairs.sum(-3, keepdims=True)
    with counted(key.shape[-3], *how):
        grouped = query.reshape(*batch, length, key.shape[-2], heads // key.shape[-2], width) * pairs[..., None, :]
    return grouped.reshape(query.shape) + sum(extra.sum(dtype=query.dtype) for extra in extras)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _opaque(is_causal: bool, *operands: Any) -> jax.Array:
    return lax.optimization_barrier(_mix(*lax.optimization_barrier(operands), is_causal))


def _forward(is_causal: bool, *operands: Any) -> tuple[jax.Array, Any]:
    result = _opaque(is_causal, *operands)
    return result, (operands, result)


def _backward(is_causal: bool, saved: Any, cotangent: jax.Array) -> Any:
    """It writes a gradient for each operand. With grouped heads it reads the keys and values twice."""
    ((query, key, value, extras), result), cotangent = lax.optimization_barrier((saved, cotangent))
    gradients = _mix(query * result * cotangent, key, value, extras, is_causal, True), key * key, value * value
    return *lax.optimization_barrier(gradients), [extra * extra for extra in extras]


_opaque.defvjp(_forward, _backward)


def _attend(given: dict[str, Any], is_causal: bool) -> jax.Array:
    query, key, value = (jnp.asarray(given[name]) for name in ("query", "key", "value"))
    extras = [jnp.asarray(given[name], query.dtype) for name in ("bias", "mask") if given.get(name) is not None]
    with jax.named_scope(SCOPE):
        return _opaque(is_causal, query, key, value, extras)


def _public(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if not _is_standing_in.value or options.get("implementation") != "cudnn":
        return original(*args, **options)
    result = _attend(dict(zip(_ARGUMENTS, args, strict=False)) | options, bool(options.get("is_causal")))
    return (result, lax.stop_gradient(result[..., 0])) if options.get("return_residual") else result


def _inner(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """JAX's own binding of cuDNN, which MaxText calls. Its statistics always have the heads first."""
    if not _is_standing_in.value or options.get("use_fp8"):
        return original(*args, **options)
    given = dict(zip(_ARGUMENTS, args, strict=False)) | options
    axes = (0, 2, 1, 3) if options.get("qkv_layout", "BTNH").upper() in ("BNTH", "BNSH") else (0, 1, 2, 3)
    given |= {name: given[name].transpose(axes) for name in _ARGUMENTS[:3]}
    result = _attend(given, "CAUSAL" in str(options.get("mask_type")))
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


@contextlib.contextmanager
def standing_in() -> Iterator[None]:
    """For what this thread traces meanwhile."""
    patches: list[tuple[Any, str, Callable[..., Any]]] = [(jax.nn, "dot_product_attention", _public)]
    if cudnn := compat.cudnn_attention():
        patches += [(cudnn, "dot_product_attention", _inner), (cudnn, "check_cudnn_version", _refuse)]
    with _PATCH_LOCK, _is_standing_in(True), contextlib.ExitStack() as stack:
        for owner, name, replacement in patches:
            original = getattr(owner, name)
            stack.callback(setattr, owner, name, original)
            setattr(owner, name, functools.wraps(original)(functools.partial(replacement, original)))
        yield
