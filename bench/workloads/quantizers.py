"""A residual add and an RMSNorm, whose result goes straight into a quantizer. Only the pass fuses all of these."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from fusednorm.bench.accuracy import quantized
from fusednorm.bench.workloads import neighbourhoods
from fusednorm.bench.workloads.neighbourhoods import F32, Neighbourhood, Types

FP8, FP8_MAX = jnp.float8_e4m3fn, 448.0
_LEAST_SCALE = 2.0**-100  # For an all-zero block.


@dataclasses.dataclass(frozen=True)
class Quantizer(Neighbourhood):
    """Its function gives the residual sum, the 8-bit values, and their scales or their maximum."""

    phases: ClassVar[tuple[str, ...]] = ("forward",)  # The values go to a matmul that has its own derivative.

    def oracle(self, values: Mapping[str, Any]) -> quantized.Oracle:
        return quantized.Oracle(neighbourhoods.as_forward(self.function), values)

    def least_bytes(self, types: Types) -> dict[str, int]:
        scales = jax.eval_shape(self.function, **types)[2]
        return {"forward": super().least_bytes(types)["forward"] + scales.size * scales.dtype.itemsize}


def _normalized(x: jax.Array, r: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    h = x + r
    y: Any = nn.RMSNorm(dtype=x.dtype).apply({"params": {"scale": scale}}, h)
    return h, y.astype(F32)


def _scales(y: jax.Array, largest: float, axis: int | None = -1) -> jax.Array:
    return jnp.maximum(jnp.abs(y).max(axis, keepdims=True) / largest, _LEAST_SCALE)


def _in_fp8(y: jax.Array) -> jax.Array:
    return jnp.clip(y, -FP8_MAX, FP8_MAX).astype(FP8)


def fp8_per_token(x: jax.Array, r: jax.Array, scale: jax.Array) -> Any:
    h, y = _normalized(x, r, scale)
    scales = _scales(y, FP8_MAX)
    return h, _in_fp8(y / scales), scales


def int8_per_token(x: jax.Array, r: jax.Array, scale: jax.Array) -> Any:
    h, y = _normalized(x, r, scale)
    scales = _scales(y, 127.0)
    return h, jnp.round(y / scales).astype(jnp.int8), scales


def fp8_blocks(x: jax.Array, r: jax.Array, scale: jax.Array) -> Any:
    """DeepSeek-V3."""
    h, y = _normalized(x, r, scale)
    blocks = y.reshape(*y.shape[:-1], -1, 128)
    scales = _scales(blocks, FP8_MAX)
    return h, _in_fp8(blocks / scales).reshape(y.shape), scales


def mxfp8(x: jax.Array, r: jax.Array, scale: jax.Array) -> Any:
    """Each scale is rounded up to a power of two, of which only the exponent's byte is kept."""
    h, y = _normalized(x, r, scale)
    blocks = y.reshape(*y.shape[:-1], -1, 32)
    exponents = (_scales(blocks, FP8_MAX).view(jnp.uint32) + 0x7FFFFF) >> 23
    return h, _in_fp8(blocks / (exponents << 23).view(F32)).reshape(y.shape), exponents.astype(jnp.uint8)


def fp8_delayed(x: jax.Array, r: jax.Array, scale: jax.Array, factor: jax.Array) -> Any:
    """Its factor comes from earlier steps' maxima, as in Flax's fp8 layers."""
    h, y = _normalized(x, r, scale)
    return h, _in_fp8(y * factor), jnp.abs(y).max()


def fp8_per_tensor(x: jax.Array, r: jax.Array, scale: jax.Array) -> Any:
    """No value can be written before all are seen, so the sum is read again."""
    h, y = _normalized(x, r, scale)
    scales = _scales(y, FP8_MAX, None)
    return h, _in_fp8(y / scales), scales


QUANTIZERS = {
    function.__name__: Quantizer(function, tensors, 0, byte_tensors=1, width_multiple=block)
    for function, tensors, block in (
        (fp8_per_token, 3, 1),
        (int8_per_token, 3, 1),
        (fp8_blocks, 3, 128),
        (mxfp8, 3, 32),
        (fp8_delayed, 3, 1),
        (fp8_per_tensor, 4, 1),
    )
}
HEADLINE = ("mxfp8",)
