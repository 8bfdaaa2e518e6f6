"""A norm whose result goes into a quantizer: what that moves, and its values as PTX."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.linen import fp8_ops
from jax import lax

import fusednorm
from examples import smollm2
from fusednorm import fuse
from fusednorm.bench.workloads.quantizers import FP8, QUANTIZERS
from fusednorm.bench.workloads.sites import Site
from fusednorm.kernels import offline
from fusednorm.kernels.backends import triton as triton_backend
from fusednorm.kernels.backends.planning import noted
from fusednorm.kernels.fuse import compiling
from fusednorm.kernels.fuse.decisions import Build
from fusednorm.kernels.fuse.formulas import meetings
from fusednorm.kernels.hlo import traffic
from tests import machine_code
from tests.backends import HAS_GPU
from tests.functions import normal, training
from tests.kernels.fuse import support
from tests.kernels.fuse.support import SMALL_GPU, merged_names

pytestmark = support.MARKS
SLOW, VERSIONS, OTHERS, BF16 = pytest.mark.slow, pytest.mark.versions, pytest.mark.others, jnp.bfloat16
X = jax.ShapeDtypeStruct((16384, 4096), BF16)


def qwix_form(qtype, block=None, channelwise_axes=(0,)):
    def quantize(y):
        import qwix

        found = qwix.quantize(y, qtype, channelwise_axes=channelwise_axes, tiled_axes=block and {1: block})
        return found.qvalue, found.scale

    return quantize


def flax_form(y):
    return fp8_ops.quantize(y, FP8, lax.optimization_barrier(jnp.float32(0.02)), y.dtype), jnp.abs(y).max()


FORMS = {
    "fp8 for each token": qwix_form(FP8),
    "int8 for each token": qwix_form(jnp.int8),
    "fp8 in blocks": qwix_form(FP8, 128),
    "mxfp8": qwix_form("mxfp8", 32),
    "fp8 delayed": flax_form,
    "fp8 for the tensor": qwix_form(FP8, channelwise_axes=()),
}


def after(norm, quantize):
    def function(x, r, scale):
        h = x + r
        return h, *quantize(norm(dtype=x.dtype).apply({"params": {"scale": scale, "bias": 0.1 * scale}}, h))

    return function


def assert_good_kernels(compiled):
    launches = noted.launches_in(compiled)
    assert launches
    for launch in launches:
        verdict = compiling.verdict(Build(launch.call, triton_backend.plan_for(launch.call)))
        assert not verdict.spills and verdict.arithmetic_share <= 0.8


@pytest.mark.parametrize("name", [pytest.param(n, marks=VERSIONS if n == "mxfp8" else SLOW) for n in QUANTIZERS])
def test_the_benchmarks_forms_move_the_least(name):
    site = Site(name, X.shape)
    compiled = offline.compile_for(site.forward(), site.structs())
    assert 1 <= traffic.count(compiled).bytes / site.least_bytes()["forward"] <= 1.05
    assert_good_kernels(compiled)


@OTHERS
@pytest.mark.parametrize("name", FORMS)
def test_other_peoples_forms_move_the_least(name):
    norm = nn.LayerNorm if "token" in name else nn.RMSNorm
    compiled = offline.compile_for(fuse(after(norm, FORMS[name])), X, X, X.update(shape=(4096,), dtype=jnp.float32))
    counted = traffic.count(compiled)
    assert counted.bytes <= 1.05 * (9 if "tensor" in name else 7) * X.size and counted.temporary_bytes < X.size / 16
    assert_good_kernels(compiled)


class Blocks(nn.Module):
    dot_general_cls: type | None = None

    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            dense = nn.Dense(x.shape[-1], use_bias=False, dtype=x.dtype, dot_general_cls=self.dot_general_cls)
            x = x + dense(nn.RMSNorm(dtype=x.dtype)(x))
        return x


def quantized_blocks(name):
    if name == "flax":
        return Blocks(nn.Fp8DirectDotGeneralOp)
    import qwix

    if name == "ptq":
        return qwix.quantize_model(
            Blocks(), qwix.PtqProvider([qwix.QuantizationRule(weight_qtype="int8", act_qtype="int8")])
        )
    rule = qwix.QtRule(weight_qtype=FP8, act_qtype=FP8, bwd_qtype=jnp.float8_e5m2)
    return qwix.quantize_model(Blocks(), qwix.QtProvider([rule]))


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=SLOW if n == "flax" else OTHERS) for n in ("flax", "qt", "ptq")]
)
def test_two_quantized_blocks(name):
    model = quantized_blocks(name)
    arguments = jax.eval_shape(model.init, jax.random.key(0), X), X
    if name == "ptq":
        before, after = support.counts(lambda wrap: wrap(model.apply), *arguments)
    else:
        before, after = support.counts(lambda wrap: training(wrap(model.apply)), arguments, X)
    assert after.bytes <= 0.85 * before.bytes


def as_ptx(function, *arrays):
    """With and without `fuse`, each as it is compiled for the GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEDNORM_IMPLEMENTATION", "triton")  # Or JAX 0.11 leaves a small forward to XLA.
        found, launches = machine_code.run(fuse(function), *arrays, gpu=SMALL_GPU)
    assert any("max" in name or "blocks" in name for name in merged_names(launches))
    return found, machine_code.run(function, *arrays, gpu=SMALL_GPU)[0]


def places(values):
    """Along the line of all that their dtype holds."""
    bits = np.asarray(values).view(np.int8).astype(int)
    return bits if values.dtype == np.int8 else np.where(bits < 0, -(bits & 127), bits)


def assert_quantized_alike(found, wanted, unrounded, rounding):
    """`unrounded` gives the values before their last rounding, in f64, from the unfused scales."""
    (h, values, scales), (wanted_h, wanted_values, wanted_scales) = found, wanted
    np.testing.assert_array_equal(np.float32(h), np.float32(wanted_h))
    np.testing.assert_allclose(np.float32(scales), np.float32(wanted_scales), rtol=rounding)
    a, b = np.float64(values), np.float64(wanted_values)
    np.testing.assert_array_equal(np.isnan(a), np.isnan(b))
    differs = (a != b) & ~np.isnan(a)
    assert np.abs(places(values) - places(wanted_values))[differs].max(initial=0) <= 1 and differs.mean() < 0.05
    np.testing.assert_allclose(unrounded(np.float64(wanted_scales))[differs], (a + b)[differs] / 2, rtol=2 * rounding)


def check_form(function, x, r, scale, *factor, center=False, fixed=None):
    def unrounded(scales):
        with np.errstate(all="ignore"):
            h = np.float64(x + r)
            h -= center * h.mean(-1, keepdims=True)
            y = h / np.sqrt(np.square(h).mean(-1, keepdims=True) + 1e-6) * scale + center * 0.1 * scale
            scales = np.exp2(scales - 127) if found[2].dtype == np.uint8 else scales
            return y / fixed if fixed else (y.reshape(scales.size, -1) / scales.reshape(-1, 1)).reshape(y.shape)

    found, wanted = as_ptx(function, x, r, scale, *factor)
    assert_quantized_alike(found, wanted, unrounded, 2**-7 if x.dtype == BF16 else 1e-5)


def check_benchmarks_form(name, x, r, scale):
    factor = [np.float32(50)] if name == "fp8_delayed" else []  # Which makes the outliers overflow.
    check_form(QUANTIZERS[name].function, x, r, scale, *factor, fixed=0.02 * len(factor))


def hard_rows(dtype, is_finite):
    x, r = np.array(normal(37, 384)), np.array(normal(37, 384, seed=1))
    x[1], r[1], x[2, 128:256], r[2, 128:256] = 0, 0, 0, 0
    x[3, 200], x[4], r[4], x[36, 383] = -3000, 1e-30 * x[4], 0, 500
    if not is_finite:
        x[5, 7], x[6, 300], x[7] = np.nan, np.inf, 1e30 * x[7]
    return x.astype(dtype), r.astype(dtype), 1 + np.array(normal(384)) / 4


@pytest.mark.machine_code
@pytest.mark.parametrize(
    ("name", "dtype", "is_finite"),
    [
        *(pytest.param(name, BF16, False, marks=VERSIONS) for name in ("mxfp8", "int8_per_token")),
        pytest.param("fp8_delayed", BF16, True, marks=VERSIONS),
        *(pytest.param(name, np.float32, "tensor" in name, marks=SLOW) for name in QUANTIZERS),
    ],
)
def test_zeros_outliers_overflow_nan_and_a_ragged_tile(name, dtype, is_finite):
    check_benchmarks_form(name, *hard_rows(dtype, is_finite))


@functools.cache
def real_rows():
    """The residual stream after one of SmolLM2's layers, as two terms, and the next norm's scale."""
    from tokenizers import Tokenizer  # Beside other people's models it is an older one than the example takes.

    model, variables = smollm2.load(jnp.float32)
    tokens = np.array(
        [Tokenizer.from_file(smollm2.download("tokenizer.json")).encode(smollm2.TEXT.read_text()).ids[:41]]
    )
    first = model.clone(config=dataclasses.replace(model.config, num_hidden_layers=13))
    capture = {"capture_intermediates": lambda module, _: isinstance(module, smollm2.Layer)}
    found = jax.jit(lambda v: first.apply(v, tokens, **capture))(variables)[1]["intermediates"]
    r, h = (np.asarray(found[f"layers_{index}"]["__call__"][0][0]) for index in (11, 12))
    (scale,) = variables["params"]["layers_13"]["input_layernorm"].values()
    assert np.abs(h).max() > 1000 * np.median(np.abs(h))
    return h - r, r, np.asarray(scale)


@OTHERS
@pytest.mark.machine_code
@pytest.mark.parametrize("name", FORMS)
def test_smollm2s_activations(name):
    norm, dtype = (nn.LayerNorm, np.float32) if name in ("fp8 for each token", "fp8 delayed") else (nn.RMSNorm, BF16)
    x, r, scale = (each[..., : 512 if "blocks" in name else None] for each in real_rows())  # Its width is 4.5 blocks.
    options = {"center": norm is nn.LayerNorm, "fixed": 0.02 * ("delayed" in name)}
    check_form(after(norm, FORMS[name]), x.astype(dtype), r.astype(dtype), scale, **options)


def _blocks(y, size=32):
    return y.reshape(*y.shape[:-1], -1, size)


def _with_zero_point(y):
    low, high = _blocks(y).min(-1, keepdims=True), _blocks(y).max(-1, keepdims=True)
    return (_blocks(y) - low) / (high - low), low, y.min(-1)


MAXIMA = {
    "minima": _with_zero_point,
    "two sizes of block": lambda y: (_blocks(y) / _blocks(y).max(-1, keepdims=True), _blocks(y, 128).max(-1)),
    "scales that lie block by block": lambda y: (y, _blocks(y).max(-1).T),
    "a sum of blocks' maxima": lambda y: y * (_blocks(y).max(-1, keepdims=True) * _blocks(y)).sum((1, 2))[:, None],
    "each column's maximum, below zero": lambda y: (y, (y - 9).max(0)),
    "the whole array's, below zero": lambda y: (y, (y - 9).max()),
}


def _in_blocks(y):
    scales = jnp.abs(_blocks(y)).max(-1, keepdims=True) / 127
    return jnp.round(_blocks(y) / scales).astype(jnp.int8), scales


@SLOW
@pytest.mark.parametrize(
    ("norm", "quantize"), [(fusednorm.FusedRMSNorm, _in_blocks), (fusednorm.FusedLayerNorm, flax_form)]
)
def test_our_own_layers_get_their_quantizer(norm, quantize):
    compiled = offline.compile_for(fuse(after(norm, quantize)), X, X, X.update(shape=(4096,), dtype=jnp.float32))
    assert traffic.count(compiled).bytes <= 1.05 * 7 * X.size


@SLOW
@pytest.mark.machine_code
@pytest.mark.parametrize("name", MAXIMA)
def test_maxima(name):
    assert support.run_both(lambda wrap: wrap(lambda x: MAXIMA[name](jax.nn.standardize(x))), normal(83, 384))


@pytest.mark.machine_code
@pytest.mark.parametrize("dtype", [pytest.param(d, marks=SLOW) for d in ("int8", "uint16", "int32", "uint32")])
def test_integers_are_exact(dtype):
    def function(x, j, noise):
        i = (x * 2.0 ** (8 * j.itemsize - 2)).astype(dtype)  # Some saturate.
        shifts = (lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic)
        mixed = jnp.where(i < j, jnp.minimum(-i, j) * j, (i | 5) - ~j) ^ sum(f(i, (j & 63) - 9) for f in shifts)
        is_large = jax.nn.standardize(noise) > 0.1
        return jnp.where(is_large, mixed, i), jnp.where(is_large, mixed.astype(jnp.int16), 1)

    x, limits = np.array(normal(24, 128)) * 3, np.iinfo(dtype)
    x[0, :3] = np.nan, np.inf, -np.inf
    arrays = x, np.random.default_rng(0).integers(limits.min, limits.max, x.shape, dtype), normal(24, 128, seed=1)
    program = machine_code.Executable(fuse(function), *arrays, gpu=SMALL_GPU)
    assert len(traffic.count(program.compiled).launches) == len(program.calls) == 1
    for found, wanted in zip(program(*arrays).results, jax.jit(function)(*arrays), strict=True):
        np.testing.assert_array_equal(found, wanted)


def _pairs(y):
    return jnp.stack([jnp.clip(y[:, ::2] * 300, -448, 448).astype(FP8), y[:, 1::2].astype(FP8)], -1)


CASTS = {
    "through an integer": lambda y: ((y * 100).astype(jnp.int8) - 3).astype(BF16),
    "through its bits": lambda y: ((y * 100).astype(jnp.int8) & 15).astype(BF16),
    "pairs of which one is clipped": _pairs,
}


@SLOW
@pytest.mark.machine_code
@pytest.mark.parametrize("name", CASTS)
def test_casts(name):
    def function(x):
        return CASTS[name](jax.nn.standardize(x.astype(jnp.float32)).astype(BF16))

    x = normal(24, 256, dtype=BF16)
    found, launches = machine_code.run(fuse(function), x, gpu=SMALL_GPU)
    wanted, _ = machine_code.run(function, x, gpu=SMALL_GPU)
    assert merged_names(launches) and np.mean(np.float32(found) != np.float32(wanted)) < 0.01


@pytest.mark.parametrize(("whole", "word"), [(jnp.ceil, "ceil"), pytest.param(jnp.round, "rint", marks=SLOW)])
def test_kernels_that_each_work_out_a_power_of_two_are_merged_together_or_not_at_all(whole, word, monkeypatch):
    """XLA finds the scale again beside the sine, which no group can take."""

    def function(x, angles):
        y = jax.nn.standardize(x)
        largest = jnp.abs(y).max(-1, keepdims=True)
        scale = jnp.exp2(whole(jnp.log2(largest / 448)))
        return (y / scale).astype(FP8), jnp.sin(angles) * scale

    def replaced(rows):
        compiled = offline.compile_for(fuse(function), *(X.update(shape=(rows, n)) for n in (1024, 64)))
        return [launch.source for launch in noted.launches_in(compiled) if word in launch.source]

    assert not replaced(8192)
    monkeypatch.setattr(meetings, "at_jumps", lambda numbering: [])
    assert replaced(8200)


if HAS_GPU:

    @pytest.mark.parametrize("name", QUANTIZERS, ids="triton-gpu-{}".format)
    def test_on_the_gpu(name):
        site = Site(name, (4 * 4099, 1152), hard=True)
        inputs = site.inputs()
        compiled = jax.jit(site.forward()).lower(site.structs()).compile()
        assert traffic.count(compiled).kernels
        assert all(error.ok for error in inputs.errors(compiled(inputs.on_device())).values())
