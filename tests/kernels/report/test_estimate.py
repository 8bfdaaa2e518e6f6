"""The estimate against timings that others published, and its arithmetic against figures worked out by hand.

published_timings.csv is from the tuning data of tokamax 0.0.18 (Google DeepMind, Apache-2.0). Each figure is the median
of five sums of kernel times, for XLA's own code. It has all of the LayerNorms but one of four numbers, and of the other
programs evenly spaced ones, in order of time. Even rows are fitted to, and odd rows are held out.
"""

import csv
import dataclasses
import functools
import itertools
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fusednorm import fuse
from fusednorm.kernels import offline
from fusednorm.kernels.hlo import products, traffic
from fusednorm.kernels.hlo.products import Product
from fusednorm.kernels.ir import gpus
from fusednorm.kernels.ir.device import B200, GPUS, H100
from fusednorm.kernels.offline import attention
from fusednorm.kernels.report import estimate
from fusednorm.kernels.report.figures import Counts
from tests.kernels.fuse import saved
from tests.processes import ROOT

pytestmark = pytest.mark.gpu_compiler
F32, BF16, VERSIONS = jnp.float32, jnp.bfloat16, pytest.mark.versions
S = jax.ShapeDtypeStruct
with pathlib.Path(__file__).with_name("published_timings.csv").open() as file:
    PUBLISHED = list(csv.DictReader(file))


def _normalized(axis, x, scale, bias):
    centered = x.astype(F32) - (mean := x.astype(F32).mean(axis, keepdims=True))
    rstd = lax.rsqrt(jnp.square(centered).mean(axis, keepdims=True) + 1e-6)
    return (centered * rstd * scale + bias).astype(x.dtype), mean, rstd


def _backward(x, dy, scale, mean, rstd):
    xhat, dy = (x.astype(F32) - mean) * rstd, dy.astype(F32)
    v, rows = dy * scale, tuple(range(x.ndim - 1))
    dx = (v - (v * xhat).mean(-1, keepdims=True) * xhat - v.mean(-1, keepdims=True)) * rstd
    return dx.astype(x.dtype), (dy * xhat).sum(rows), dy.sum(rows)


def _gated(activation, x, weights):
    both = jnp.einsum("...k,kjn->...jn", x, weights, precision="BF16_BF16_F32")
    gate, value = jnp.split(lax.collapse(both, -2).astype(F32), 2, -1)
    return (activation(gate) * value).astype(x.dtype)


def _cross_entropy(x, weights, labels):
    wanted = jax.nn.one_hot(labels, weights.shape[1], dtype=x.dtype)
    return (-wanted * jax.nn.log_softmax(x @ weights)).sum(-1, dtype=F32).mean()


def _struct(text):
    return S(tuple(map(int, re.findall(r"\d+", text.partition("[")[2]))), BF16 if text.startswith("bf16") else F32)


def _program(case):
    x, name = _struct(case["x"]), case["program"]
    if name == "gated_linear_unit":
        return functools.partial(_gated, getattr(jax.nn, case["option"])), x, _struct(case["weights"])
    if name == "cross_entropy":
        return _cross_entropy, x, _struct(case["weights"]), S(x.shape[:1], jnp.int32)
    axis = int(case["option"]) % x.ndim
    parameter = S([size if each == axis else 1 for each, size in enumerate(x.shape)], F32)
    if name == "layer_norm_backward":
        return _backward, x, x, parameter, *[S((*x.shape[:-1], 1), F32)] * 2
    return lambda *arrays: _normalized(axis, *arrays)[: 3 if "saving" in name else 1], x, parameter, parameter


@functools.cache
def compiled_cases():
    """Each one's launches, its GPU's datasheet, and its published seconds."""
    found = []
    for case in PUBLISHED:
        (sheet,) = (each for each in gpus.DATASHEETS if each.gpu.name == case["gpu"])
        launches = traffic.count(offline.compile_for(*_program(case), gpu=sheet.gpu)).launches
        found.append((launches, sheet, float(case["microseconds"]) * 1e-6))
    return found


def errors(cases, fit):
    return np.array([sum(estimate.seconds(each, sheet, fit) for each in own) / real - 1 for own, sheet, real in cases])


@pytest.mark.slow
def test_the_constants_are_the_best_for_half_of_the_published_cases():
    grid = itertools.product(np.arange(50, 101, 2) / 100, np.arange(30, 101, 2) / 100, np.arange(1, 9) * 1e-6)
    fits = itertools.starmap(estimate.Fit, grid)
    best = min(fits, key=lambda fit: np.abs(np.log1p(errors(compiled_cases()[::2], fit))).sum())
    assert best == pytest.approx(estimate.FITTED)


@pytest.mark.slow
def test_the_manual_gives_the_error_on_the_other_half():
    large = [case for case in compiled_cases()[1::2] if sum(each.bytes for each in case[0]) >= 64e6]
    found = errors(large, estimate.FITTED)
    assert np.median(np.abs(found)) <= 0.15
    row = f"| {len(large)} | {np.median(np.abs(found)):.0%} | {found.min():+.0%} | {found.max():+.0%} |"
    assert row in (ROOT / "docs" / "report.md").read_text()
    moved = np.array([sum(each.bytes for each in case[0]) for case in large])
    assert np.abs(found[moved >= 1e9]).max() <= 0.16 and moved[[found.argmin(), found.argmax()]].max() < 150e6


def operations(function, *arguments, gpu=H100):
    found = {}
    for launch in traffic.count(offline.compile_for(function, *arguments, gpu=gpu)).launches:
        for each in launch.products:
            found[each.unit] = found.get(each.unit, 0) + each.operations * launch.times
    return found


@VERSIONS
@pytest.mark.parametrize(
    ("dtype", "precision", "unit"),
    [(BF16, None, "bf16"), (F32, None, "tf32"), (F32, "highest", "f32"), (F32, "BF16_BF16_F32", "bf16")],
)
def test_a_matmuls_operations(dtype, precision, unit):
    def function(x, w):
        return jnp.einsum("bkm,bkn->bmn", x, w, precision=precision)

    assert operations(function, S((3, 512, 256), dtype), S((3, 512, 1024), dtype)) == {unit: 2 * 3 * 512 * 256 * 1024}


@pytest.mark.parametrize(("dtype", "result", "unit"), [("int8", "int32", "int8"), ("float8_e4m3fn", "float32", "fp8")])
def test_an_8_bit_matmuls_operations(dtype, result, unit):
    x = S((1024, 1024), dtype)
    assert operations(lambda x, w: jnp.dot(x, w.T, preferred_element_type=result), x, x) == {unit: 2 * 1024**3}


@VERSIONS
def test_a_convolution_and_each_of_its_gradients_take_as_many():
    def step(x, w):
        convolve = functools.partial(lax.conv_general_dilated, window_strides=(2, 2), padding="SAME")
        y, pull = jax.vjp(functools.partial(convolve, dimension_numbers=("NHWC", "HWIO", "NHWC")), x, w)
        return pull(y)

    forward = 2 * (4 * 16 * 16 * 128) * (3 * 3 * 64)
    found = operations(step, S((4, 32, 32, 64), BF16), S((3, 3, 64, 128), BF16))
    assert found == {"bf16": pytest.approx(3 * forward, rel=0.1)}  # XLA may pad.


@VERSIONS
@pytest.mark.parametrize("is_causal", [False, True])
def test_the_stand_in_for_attention_has_its_matmuls(is_causal):
    def step(q, k):
        with attention.standing_in():
            attend = functools.partial(jax.nn.dot_product_attention, is_causal=is_causal, implementation="cudnn")
            y, pull = jax.vjp(attend, q, k, k)
        return y, pull(q)

    batch = 4 + is_causal  # Programs that differ only in a scope are compiled once.
    matmul = 2 * batch * 8 * 512 * 512 * 64 / (1 + is_causal)
    assert operations(step, S((batch, 512, 8, 64), BF16), S((batch, 512, 2, 64), BF16)) == {"bf16": 6 * matmul}


@pytest.mark.parametrize(("value_width", "window", "keys"), [(128, None, 256), (192, 128, 112)])
@pytest.mark.slow
def test_the_stand_in_takes_narrower_values_and_a_window(value_width, window, keys):
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    def step(q, v):
        with attention.standing_in():
            options = {"mask_type": cudnn.MaskType.CAUSAL, "sliding_window_length": window}
            y, pull = jax.vjp(functools.partial(cudnn.dot_product_attention, **options), q, q, v)
        return y, pull(v)

    found = operations(step, S((2, 512, 8, 192), BF16), S((2, 512, 8, value_width), BF16))
    assert found == {"bf16": pytest.approx(3 * 2 * (2 * 8 * 512) * keys * (192 + value_width), rel=1e-3)}


@pytest.mark.parametrize(("window", "keys"), [(None, 256), (128, 112)])
def test_cudnns_own_attention_has_as_many(window, keys):
    from jax._src.cudnn import fused_attention_stablehlo as cudnn
    from jax._src.interpreters import mlir

    with mlir.make_ir_context():
        sizes, options = (4, 8, 512, 512, mlir.ir.BF16Type.get()), (1.0, 0, 0.0, cudnn.MaskType.CAUSAL, 0, window, 1)
        config = cudnn.create_dot_product_attention_backend_config(*sizes, *options, False, is_bwd=False)
    program = saved.parsed(
        "HloModule m\nENTRY main {\n  q = bf16[4,512,8,64]{3,2,1,0} parameter(0)\n"
        "  ROOT y = bf16[4,8,512,64]{3,1,2,0} custom-call(q, q, q), "
        f'custom_call_target="__cudnn$fmhaSoftmax", backend_config={config}\n}}'
    )
    assert products.of(program.entry.root) == Product(2 * 2 * 4 * 8 * 512 * keys * 64, "bf16")


def test_a_launch_takes_the_longest_of_its_times():
    sheet, fit = gpus.datasheet(H100), estimate.Fit(0.5, 0.25, 1e-6)

    def seconds(**fields):
        return estimate.seconds(dataclasses.replace(traffic.Launch("", "", 3_350_000, None, 3), **fields), sheet, fit)

    assert seconds() == pytest.approx(3 * 2e-6) and seconds(bytes=8) == pytest.approx(3 * 1e-6)
    assert seconds(products=(Product(989e6, "bf16"),) * 2) == pytest.approx(3 * 8e-6)
    assert seconds(arithmetic_share=3.0) == pytest.approx(3 * 3.35e-6)
    assert seconds(collective_bytes=8) == 0


def test_every_listed_gpu_has_its_own_speeds_and_an_unknown_one_none():
    assert [gpus.datasheet(gpu).gpu for gpu in GPUS.values()] == list(GPUS.values())
    assert gpus.datasheet(dataclasses.replace(H100, name="NVIDIA H800")).gpu == H100
    assert gpus.datasheet(dataclasses.replace(H100, compute_capability=120)) is None


@pytest.mark.slow
@pytest.mark.parametrize("implementation", [None, "triton"])
def test_a_kernel_with_much_arithmetic_takes_longer_than_its_bytes(implementation):
    def function(x):
        return jax.nn.gelu(jax.nn.standardize(x.astype(F32)).astype(BF16), approximate=False)

    def backward(x, dy):
        return jax.vjp(fuse(function, implementation=implementation), x)[1](dy)

    counts = Counts.of(traffic.count(offline.compile_for(backward, *[S((16384, 4096), BF16)] * 2, gpu=B200)), B200)
    assert counts.kernels and counts.estimated_seconds > 1.01 * counts.bytes / (8e12 * estimate.FITTED.of_bandwidth)
