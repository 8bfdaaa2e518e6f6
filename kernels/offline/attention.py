"""A stand-in for cuDNN's attention, which can be neither traced nor compiled without a GPU."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

SCOPE = "fusednorm_attention_stand_in"
ASSUMPTION = "cuDNN's attention needs a GPU to compile, so it is counted as a pass over its operands and results."
_PATCH_LOCK = threading.RLock()
# It is in the key of JAX's trace caches, so that the user's own `jit` never replays a stand-in.
_is_standing_in = jax.make_user_context(False)


def _mix(query: jax.Array, key: jax.Array, value: jax.Array, extras: list[jax.Array]) -> jax.Array:
    """Reads each element once, in plain operations, which every transform and sharding handles."""
    *batch, length, heads, width = query.shape
    pairs = key * value
    if key.shape[-3] != length:
        pairs = pairs.sum(-3, keepdims=True)
    grouped = query.reshape(*batch, length, key.shape[-2], heads // key.shape[-2], width) * pairs[..., None, :]
    return grouped.reshape(query.shape) + sum(extra.sum(dtype=query.dtype) for extra in extras)


@jax.custom_vjp
def _opaque(*operands: Any) -> jax.Array:
    return lax.optimization_barrier(_mix(*lax.optimization_barrier(operands)))


def _forward(*operands: Any) -> tuple[jax.Array, Any]:
    result = _opaque(*operands)
    return result, (operands, result)


def _backward(saved: Any, cotangent: jax.Array) -> Any:
    """It writes a gradient for each operand. With grouped heads it reads the keys and values twice."""
    ((query, key, value, extras), result), cotangent = lax.optimization_barrier((saved, cotangent))
    gradients = _mix(query * result * cotangent, key, value, extras), key * key, value * value
    return *lax.optimization_barrier(gradients), [extra * extra for extra in extras]


_opaque.defvjp(_forward, _backward)


def _attention(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if not _is_standing_in.value or options.get("implementation") != "cudnn":
        return original(*args, **options)
    given = dict(zip(("query", "key", "value", "bias", "mask"), args, strict=False)) | options
    query, key, value = (jnp.asarray(given[name]) for name in ("query", "key", "value"))
    extras = [jnp.asarray(given[name], query.dtype) for name in ("bias", "mask") if given.get(name) is not None]
    with jax.named_scope(SCOPE):
        result = _opaque(query, key, value, extras)
        return (result, lax.stop_gradient(result[..., 0])) if options.get("return_residual") else result


@contextlib.contextmanager
def standing_in() -> Iterator[None]:
    """For what this thread traces meanwhile through the name `jax.nn.dot_product_attention`."""
    with _PATCH_LOCK, _is_standing_in(True):
        original = jax.nn.dot_product_attention
        jax.nn.dot_product_attention = functools.wraps(original)(functools.partial(_attention, original))
        try:
            yield
        finally:
            jax.nn.dot_product_attention = original
