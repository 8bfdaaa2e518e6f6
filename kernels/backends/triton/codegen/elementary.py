"""The elementwise operations that Triton lacks, or where it differs from XLA or is slow."""

import math

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def constant(number: tl.constexpr, c: tl.constexpr) -> tl.tensor:
    return tl.full((1, 1), number, tl.int1 if number is True or number is False else c.compute_dtype)


@triton.jit
def moved(
    counter: tl.tensor,
    sign: tl.constexpr,
    offset: tl.constexpr,
    wrap: tl.constexpr,
    last: tl.constexpr,
    stride: tl.constexpr,
) -> tl.tensor:
    place = tl.load(counter) * sign + offset
    return tl.minimum(tl.maximum(tl.where(place < 0, place + wrap, place), 0), last).to(tl.int64) * stride


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def rsqrt(x: tl.tensor) -> tl.tensor:
    return 1 / tl.sqrt(x) if x.dtype == tl.float64 else tl.rsqrt(x)  # The hardware's is good to f32 only.


@triton.jit
def _instruction(text: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(text, "=r,r", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def rounded_product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a * b. Neither LLVM nor ptxas contracts an instruction that names its rounding."""
    a, b = tl.broadcast(a, b)
    if a.dtype == tl.float64:
        y = tl.inline_asm_elementwise("mul.rn.f64 $0, $1, $2;", "=d,d,d", [a, b], tl.float64, is_pure=True, pack=1)
    elif a.dtype == tl.float32:
        y = tl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=r,r,r", [a, b], tl.float32, is_pure=True, pack=1)
    else:
        y = a * b  # Of integers.
    return y


@triton.jit
def _exp2(x: tl.tensor) -> tl.tensor:
    """2^x in one instruction. Like `_inverse`, it flushes subnormals, and is within 2 units in the last place."""
    return _instruction("ex2.approx.ftz.f32 $0, $1;", x)


@triton.jit
def _inverse(x: tl.tensor) -> tl.tensor:
    return _instruction("rcp.approx.ftz.f32 $0, $1;", x)


@triton.jit
def logistic(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x)) if x.dtype == tl.float64 else _inverse(1 + _exp2(x * -_LOG2_E))


@triton.jit
def gaussian(x: tl.tensor) -> tl.tensor:
    return _exp2(x * -_LOG2_E * x)


@triton.jit
def short_erfc(x: tl.tensor, gaussian_of_x: tl.tensor) -> tl.tensor:
    """erfc(x). The polynomial is 1 at 0, and has the least relative error up to 9.3, where erfc ends."""
    t = _inverse(1 + 0.435 * tl.abs(x))
    high = (-0.15056832 * t + 0.38046405) * t + 0.013761787
    tail = (((high * t + 0.2729813) * t + 0.23744556) * t + 0.24591565) * t * gaussian_of_x
    return tl.where(x < 0, 2 - tail, tail)


@triton.jit
def tanh_of_softplus(x: tl.tensor) -> tl.tensor:
    e = _exp2(x * _LOG2_E)
    n = e * (e + 2)
    return tl.where(x > 9, 1.0, n * _inverse(n + 2))  # Exactly 1, as a slope multiplies what it lacks of that by x.


@triton.jit
def round_unstored(x: tl.tensor) -> tl.tensor:
    """x rounded to bf16, as an f32: the packed conversion with a zero low half, which is four times as fast."""
    return _instruction("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", x)


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, x))


@triton.jit
def widen(x: tl.tensor, a: tl.constexpr, c: tl.constexpr) -> tl.tensor:
    if a.widens_pairs and x.shape[1] > 1:  # A conversion would take two instructions for the upper bf16 of a pair.
        pair: tl.constexpr = "shl.b32 $0, $2, 16;\nand.b32 $1, $2, 0xffff0000;"
        x = tl.inline_asm_elementwise(pair, "=&r,=r,r", [x], tl.float32, is_pure=True, pack=2)
    return x.to(c.compute_dtype)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """x in that dtype. As in XLA, e4m3 overflows to NaN and e5m2 to infinity, though the hardware saturates."""
    if dtype.is_fp8() and x.dtype != dtype:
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
def converted(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return x.to(dtype)


@triton.jit
def to_integer(x: tl.tensor, dtype: tl.constexpr, instruction: tl.constexpr) -> tl.tensor:
    """x as an integer, saturated and 0 for a NaN, as in XLA. Triton's own cast leaves both undefined."""
    return tl.inline_asm_elementwise(instruction, "=r,r", [x], tl.int32, is_pure=True, pack=1).to(dtype)


@triton.jit
def to_bits(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return narrow(x, dtype).to(tl.core.get_int_dtype(dtype.primitive_bitwidth, signed=True), bitcast=True)


@triton.jit
def from_bits(x: tl.tensor, dtype: tl.constexpr, c: tl.constexpr) -> tl.tensor:
    return x.to(dtype, bitcast=True).to(tl.float64 if dtype == tl.float64 else tl.float32).to(c.compute_dtype)


@triton.jit
def _shifted(x: tl.tensor, amount: tl.tensor, is_left: tl.constexpr, keeps_sign: tl.constexpr) -> tl.tensor:
    """x shifted. As in XLA, an amount that is too large or negative shifts every bit out."""
    bits: tl.constexpr = x.dtype.primitive_bitwidth
    unsigned: tl.constexpr = tl.core.get_int_dtype(bits, signed=False)
    dtype: tl.constexpr = tl.core.get_int_dtype(bits, signed=keeps_sign)
    own, by = x.to(dtype), tl.minimum(amount.to(unsigned), tl.full((1, 1), bits - 1, unsigned)).to(dtype)
    y = (own << by if is_left else own >> by).to(x.dtype)
    return y if keeps_sign else tl.where(amount.to(unsigned) < bits, y, tl.full((1, 1), 0, x.dtype))


@triton.jit
def shift_left(x: tl.tensor, amount: tl.tensor) -> tl.tensor:
    return _shifted(x, amount, True, False)


@triton.jit
def shift_right_logical(x: tl.tensor, amount: tl.tensor) -> tl.tensor:
    return _shifted(x, amount, False, False)


@triton.jit
def shift_right_arithmetic(x: tl.tensor, amount: tl.tensor) -> tl.tensor:
    return _shifted(x, amount, False, True)


@triton.jit
def block_max(x: tl.tensor, size: tl.constexpr) -> tl.tensor:
    return tl.reduce(tl.reshape(x, (x.shape[0], x.shape[1] // size, size)), 2, maximum)


@triton.jit
def spread(x: tl.tensor, size: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.broadcast_to(x[:, :, None], (x.shape[0], x.shape[1], size)), (x.shape[0], x.shape[1] * size))


@triton.jit
def reduce_precision(x: tl.tensor, exponent_bits: tl.constexpr, mantissa_bits: tl.constexpr) -> tl.tensor:
    """An f32 rounded to so many bits: to the nearest even, with no subnormals."""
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
