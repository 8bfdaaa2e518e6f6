"""The simulator's arithmetic: the corners of single instructions, and what Triton makes of common functions."""

import importlib
import math
import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import triton
import triton.language as tl
from jax._src.interpreters import partial_eval
from triton.language.extra import libdevice

from tests import machine_code
from tests.machine_code import arithmetic

ULP = 2.0**-23


@pytest.mark.parametrize(
    ("opcode", "sources", "expected"),
    [
        ("div.s32", (-7, 2), -3),
        ("rem.s64", (-7, 2), -1),
        ("div.u64", (2**64 - 1, 3), (2**64 - 1) // 3),
        ("mul.hi.s32", (-(2**31), 6), -3),
        ("mul.hi.u64", (2**63 + 1, 6), 3),
        ("mad.wide.s32", (-(2**31), 4, 1), 1 - 2**33),
        ("shl.b32", (1, 32), 0),
        ("shr.s16", (-2, 2**16), -1),
        ("shf.l.wrap.b32", (0x11223344, 0x55667788, 40), 0x66778811),
        ("shf.r.wrap.b32", (0x11223344, 0x55667788, 32), 0x11223344),
        ("bfe.s32", (0b11000, 2, 3), -2),
        ("bfe.u32", (0xF0000000, 28, 8), 15),
        ("bfi.b32", (0b101, 0xFF, 2, 2), 0xF7),
        ("prmt.b32", (0x33221180, 0x77665544, 0x7810), 0x77FF1180),
        ("fma.rn.f32", (1 + ULP, 1 - ULP, -1), -(ULP**2)),
        ("add.rz.f32", (-1, -0.75 * ULP), -1),
        ("fma.rm.f32", (-1, 1, -0.25 * ULP), -1 - ULP),
        ("mul.f32", (2.0**-126, 0.5), 2.0**-127),
        ("mul.ftz.f32", (2.0**-126, 0.5), 0),
        ("add.bf16x2", (0x3F80_4380, 0x3F80_3F80), 0x4000_4380),  # 1 + 1, and 256 + 1.
        ("min.f32", (np.nan, 1), 1),
        ("max.NaN.f32", (np.nan, 1), np.nan),
        ("setp.ne.f32", (np.nan, 1), False),
        ("setp.geu.f32", (np.nan, 1), True),
        ("cvt.rzi.s32.f32", (3e9,), 2**31 - 1),
        ("cvt.rni.s16.f32", (np.nan,), 0),
        ("cvt.rn.satfinite.e4m3x2.f32", (1e6, -1), 0x7EB8),
        ("cvt.rn.f16x2.e5m2x2", (0x3CC0,), 0x3C00_C000),
    ],
    ids=str,
)
def test_a_corner(opcode, sources, expected):
    function, dtypes = arithmetic.operation(opcode)
    with np.errstate(all="ignore"):
        result = function(*(np.array([source], dtype) for source, dtype in zip(sources, dtypes, strict=False)))
    np.testing.assert_array_equal(result.tolist(), [expected])


@triton.jit
def _sampler(x, keep, small, count, stride, gain, functions, e4m3, e5m2, rounded, positive, transposed):
    rows, columns = tl.program_id(1) * 32 + tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    at = rows * 32 + columns
    v = tl.load(x + at, at < count, other=1.0, eviction_policy="evict_first")
    size = tl.abs(v)
    values = (
        tl.exp(v),
        tl.log(size),
        libdevice.tanh(v),
        libdevice.log1p(size),
        tl.erf(v),
        tl.sqrt(size) / tl.max(size, 1)[:, None],
        tl.where(tl.load(keep + at, cache_modifier=".cg"), v * gain, tl.load(small + at).to(tl.float32)),
        ((at - 999) % count + (at.to(tl.int64) << 40) // stride).to(tl.float32),
    )
    for i in tl.static_range(8):
        tl.store(functions + i * 2048 + at, values[i], cache_modifier=".cs")
    tl.store(e4m3 + at, v.to(tl.float8e4nv))
    tl.store(e5m2 + at, v.to(tl.float8e5))
    tl.store(rounded + at, libdevice.rint(v).to(tl.int8))
    tl.store(positive + at, v > 0)
    tl.store(transposed + columns * 64 + rows, v.to(tl.bfloat16))


@pytest.mark.machine_code
@pytest.mark.gpu_compiler
@pytest.mark.versions
def test_tritons_functions_casts_and_scalar_arguments(monkeypatch, x64):
    with mock.patch.dict(os.environ):  # jax-triton changes it.
        jax_triton = importlib.import_module("jax_triton")
    # jax-triton 0.4.1's rule does not fit JAX 0.12.
    monkeypatch.delitem(partial_eval.dce_rules, jax_triton.triton_lib.triton_kernel_call_p, raising=False)
    rng, at = np.random.default_rng(0), np.arange(2048).reshape(64, 32)
    x, keep = 3 * rng.standard_normal(at.shape, np.float32), rng.random(at.shape) < 0.5
    small, count, stride = rng.integers(-128, 128, at.shape, np.int8), 2001, -(2**33) - 5

    v = np.where(at < count, x, 1).astype(np.float64)
    size = np.abs(v)
    functions = [np.exp(v), np.log(size), np.tanh(v), np.log1p(size), np.vectorize(math.erf)(v)]
    functions += [np.sqrt(size) / size.max(1, keepdims=True), np.where(keep, v * 0.5, small)]
    functions += [np.fmod(at - 999, count) - (at << 40) // -stride]
    exact = [v.astype(jnp.float8_e4m3fn), v.astype(jnp.float8_e5m2), np.rint(v).astype(np.int8), v > 0]
    expected = [np.stack(functions).astype(np.float32), *exact, v.T.astype(jnp.bfloat16)]

    def call(*arrays):
        types = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in expected]
        options = {"out_type": types, "backend_options": {"ptx_version": 81, "enable_fp_fusion": True}}
        options = options if jax_triton.__version_info__ >= (0, 4) else {"out_shape": types}
        scalars = count, stride, 0.5
        return jax_triton.triton_call(*arrays, *scalars, kernel=_sampler, grid=(1, 2), compute_capability=90, **options)

    results, _ = machine_code.run(call, x, keep, small)
    np.testing.assert_allclose(results[0], expected[0], rtol=2e-6)
    for result, wanted in zip(results[1:], expected[1:], strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)
