"""The elementwise operations that Triton lacks, or where it differs from XLA."""

import triton
import triton.language as tl


@triton.jit
def constant(number: tl.constexpr, c: tl.constexpr) -> tl.tensor:
    return tl.full((1, 1), number, tl.int1 if number is True or number is False else c.compute_dtype)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(x)


@triton.jit
def rsqrt(x: tl.tensor) -> tl.tensor:
    return 1 / tl.sqrt(x) if x.dtype == tl.float64 else tl.rsqrt(x)  # The hardware's is good to f32 only.


@triton.jit
def logistic(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, x))


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The hardware saturates an 8-bit float. XLA overflows to NaN in e4m3, and to infinity in e5m2."""
    if dtype.primitive_bitwidth == 8:
        x = x.to(tl.float32)
        overflows = tl.abs(x) > 464 if dtype == tl.float8e4nv else tl.abs(x) >= 61440
        # Either is the code after the largest finite one.
        y = (x.to(dtype).to(tl.uint8, bitcast=True) + overflows.to(tl.uint8)).to(dtype, bitcast=True)
    else:
        y = x.to(dtype)
    return y


@triton.jit
def round(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return narrow(x, dtype).to(x.dtype)


@triton.jit
def reduce_precision(x: tl.tensor, exponent_bits: tl.constexpr, mantissa_bits: tl.constexpr) -> tl.tensor:
    """Of f32: to the nearest even, with no subnormals."""
    y = x
    if mantissa_bits < 23:
        dropped: tl.constexpr = 23 - mantissa_bits
        bits = x.to(tl.int32, bitcast=True)
        bits += (bits >> dropped & 1) + ((1 << dropped - 1) - 1)
        y = (bits >> dropped << dropped).to(tl.float32, bitcast=True)
    if exponent_bits < 8:
        bias: tl.constexpr = (1 << exponent_bits - 1) - 1
        y = tl.where(
            tl.abs(y) >= 2.0 ** (bias + 1), y * float("inf"), tl.where(tl.abs(y) < 2.0 ** (1 - bias), y * 0, y)
        )
    return tl.where(x != x, x, y)
