"""Model blocks in plain Flax and jnp, for counting. Attention is a stand-in that moves what a fused one moves."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from fusednorm.kernels.offline.attention import counted, keys_seen

BF16, F32 = jnp.bfloat16, jnp.float32
barrier = jax.lax.optimization_barrier


def dense(width: int, bias: bool = False) -> nn.Dense:
    return nn.Dense(width, use_bias=bias, dtype=BF16, param_dtype=BF16)


def rms(x: jax.Array) -> jax.Array:
    return nn.RMSNorm(dtype=BF16)(x)


def layer(x: jax.Array, affine: bool = True) -> jax.Array:
    return nn.LayerNorm(dtype=BF16, use_scale=affine, use_bias=affine)(x)


def rope(x: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angle = jnp.arange(x.shape[1], dtype=F32)[:, None, None] * 1e4 ** (-jnp.arange(half, dtype=F32) / half)
    cos, sin = barrier((jnp.cos(angle), jnp.sin(angle)))
    a, b = jnp.split(x.astype(F32), 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def attention(
    h: jax.Array, on_heads: Callable[[jax.Array], jax.Array] = lambda x: x, bias: bool = False, is_causal: bool = True
) -> jax.Array:
    q, k, v = (dense(h.shape[-1], bias)(h).reshape(*h.shape[:2], -1, 128) for _ in range(3))
    q, k, v = barrier((on_heads(q), on_heads(k), v))
    with counted(keys_seen(h.shape[1], is_causal)):
        mixed = q * k
    return dense(h.shape[-1], bias)(barrier(mixed + v).reshape(h.shape))


def swiglu(h: jax.Array) -> jax.Array:
    return dense(h.shape[-1])(nn.silu(dense(3 * h.shape[-1])(h)) * dense(3 * h.shape[-1])(h))


def mlp(h: jax.Array) -> jax.Array:
    return dense(h.shape[-1], True)(nn.gelu(dense(4 * h.shape[-1], True)(h)))


def gpt2(x: jax.Array) -> jax.Array:
    x += attention(layer(x), bias=True)
    return x + mlp(layer(x))


def llama(x: jax.Array) -> jax.Array:
    x += attention(rms(x), rope)
    return x + swiglu(rms(x))


def qwen3(x: jax.Array) -> jax.Array:
    x += attention(rms(x), lambda heads: rope(rms(heads)))
    return x + swiglu(rms(x))


def gemma3(x: jax.Array) -> jax.Array:
    x += rms(attention(rms(x), lambda heads: rope(rms(heads))))
    return x + rms(swiglu(rms(x)))


def mamba2(x: jax.Array) -> jax.Array:
    h = rms(x)
    mixed, gate = barrier(dense(2 * x.shape[-1])(h)), dense(2 * x.shape[-1])(h)
    return x + dense(x.shape[-1])(rms(mixed * nn.silu(gate)))


def dit(x: jax.Array) -> jax.Array:
    for branch in (lambda h: attention(h, bias=True, is_causal=False), mlp):
        scale, shift, gate = (dense(x.shape[-1])(x[:, :1]) for _ in range(3))
        x += gate * branch(layer(x, affine=False) * (1 + scale) + shift)
    return x


def dreamer(x: jax.Array) -> jax.Array:
    return nn.silu(rms(dense(x.shape[-1])(x)))


def ln_mlp(x: jax.Array) -> jax.Array:
    return nn.gelu(layer(dense(x.shape[-1], True)(x)))


def narrow_mlp(x: jax.Array) -> jax.Array:
    return x + dense(x.shape[-1], True)(nn.relu(dense(4 * x.shape[-1], True)(layer(x))))


def narrow_swiglu(x: jax.Array) -> jax.Array:
    return x + swiglu(layer(x))


BLOCKS = {f.__name__: f for f in (gpt2, llama, qwen3, gemma3, mamba2, dit, dreamer, ln_mlp)}
NARROW_BLOCKS = {f.__name__: f for f in (narrow_mlp, narrow_swiglu)}  # For rows of about 128.


class Stack(nn.Module):
    block: str
    depth: int = 2

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(self.depth):
            x = (BLOCKS | NARROW_BLOCKS)[self.block](x)
        return x
