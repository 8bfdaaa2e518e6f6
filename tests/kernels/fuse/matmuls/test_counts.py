"""What a norm gains with its narrow matmuls, in tensors of the block's input, and where it leaves them to XLA."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

from examples import model_table
from fusednorm import fuse, report
from fusednorm.bench.workloads import pair_stack
from fusednorm.kernels import offline
from fusednorm.kernels.backends.planning import noted
from fusednorm.kernels.backends.triton import inspection
from fusednorm.kernels.fuse.deciding import matmuls
from fusednorm.kernels.ir import device
from fusednorm.kernels.report.figures import Counts
from tests.kernels.fuse import support
from tests.kernels.fuse.matmuls.programs import CUBLAS, Program
from tests.machine_code import buffers

pytestmark = support.MARKS
SLOW, LONG = pytest.mark.slow, [pytest.mark.slow, pytest.mark.long]
ROWS = (768, 768)


def decided(program, gpu=device.H100, rows=ROWS):
    types = program.types(rows, gpu)
    found = support.decided(offline.lower(program.step(fuse), *types, gpu=gpu, **program.options))
    return found, types[1].size * 2 / (2 if program.is_sharded else 1)


def with_matmuls(found):
    return [kernel for kernel in found.decisions.kernels if kernel.build.call.has_matmuls]


INFERENCE = {
    "ReLU": Program(),
    "cuBLAS's calls": Program(cublas=True),
    "GELU in an epilogue": Program(activation="gelu", cublas=True, width=96, hidden=384),
    "gated": Program(activation="silu", gate="apart", has_bias=False, norm="rms", width=64, hidden=176),
    "gated by its own half": Program(activation="exact", gate="split", cublas=True, is_masked=True),
    "a norm after its MLP": Program("post"),
    "our layer alone": Program(uses_our_layers=True, is_sharded=True),
    "our RMSNorm alone": Program(uses_our_layers=True, norm="rms", stacking="unrolled"),
    "a scan": Program(stacking="scan", param_dtype="bfloat16", cublas=True, donates=True),
}


@pytest.mark.parametrize("name", support.tiers(INFERENCE, ["ReLU", "cuBLAS's calls"], versions=["cuBLAS's calls"]))
def test_a_block_reads_its_input_and_writes_its_result(name):
    found, unit = decided(program := INFERENCE[name])
    # Of two blocks, the second also reads the first one's input, where XLA never stores their sum.
    assert found.after.bytes / unit < {"none": 2.1, "scan": 4.1, "unrolled": 5.1}[program.stacking]
    before, after = (Counts.of(each).estimated_seconds for each in (found.before, found.after))
    assert after < 0.7 * before


TRAINING = {
    "ReLU": Program(),
    "GELU with cuBLAS": Program(activation="gelu", cublas=True),
    "a norm after its MLP": Program("post", norm="rms"),
    "a scan's copies": Program(stacking="scan", param_dtype="bfloat16", cublas=True),
    "our layer, rematerialized": Program(stacking="scan", remat=True, uses_our_layers=True, is_sharded=True),
}


@SLOW
@pytest.mark.parametrize("name", [*TRAINING, "A100"])
def test_training(name):
    program = dataclasses.replace(TRAINING.get(name, Program()), trains=True)
    found, _ = decided(program, device.GPUS.get(name, device.H100))
    assert found.after.bytes < 0.7 * found.before.bytes


LEFT = {
    "512 channels": (Program(width=512, hidden=512), device.H100, ROWS),
    "f32": (Program(dtype="float32"), device.H100, ROWS),
    "Blackwell": (Program(), device.B200, ROWS),
    "a GPU with slow matmuls": (Program(), device.Gpu("NVIDIA H20", 90, 78), ROWS),
    "too few rows": (Program(), device.H100, (32, 32)),
    "a large matrix": (Program(hidden=4096), device.H100, (256, 256)),
    "too little gain": (Program(width=256, hidden=1024, cublas=True, donates=True), device.H100, ROWS),
}


@pytest.mark.parametrize("name", support.tiers(LEFT, ["Blackwell"]))
def test_xla_keeps_the_matmuls(name):
    found, _ = decided(*LEFT[name])
    assert found.decisions.records and not with_matmuls(found)


@SLOW
def test_a_softmax_is_no_norm_and_a_barrier_ends_a_group():
    def function(x, up, down):
        h = jax.lax.optimization_barrier(jax.nn.relu(jax.nn.standardize(x) @ up))
        return jax.nn.softmax(h @ down)

    types = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((2**17, 128), (128, 512), (512, 128))]
    (kernel,) = with_matmuls(support.decided(offline.lower(fuse(function), *types)))
    assert [t.shape for t in kernel.build.call.results] == [(2**17, 512)]


def layer_norm(x):
    centered = (wide := x.astype(jnp.float32)) - wide.mean(-1, keepdims=True)
    return (centered * jax.lax.rsqrt((centered * centered).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype)


def _of_gradients(function, *shapes):
    types = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]

    def step(arrays):
        y, backward = jax.vjp(fuse(function), *arrays)
        return y, backward(jnp.sin(y.astype(jnp.float32)).astype(y.dtype))

    return support.decided(offline.lower(step, types))


@SLOW
def test_matmuls_that_lead_to_a_saved_maximum_stay_xlas_where_they_are_done_again():
    """The backward compares their results with that maximum, and would divide by 0 if none were equal to it."""

    def pooled(x, up):
        return (layer_norm(x) @ up).max(1)

    function = jax.checkpoint(pooled, policy=lambda primitive, *_, **__: primitive.name == "reduce_max")
    found = _of_gradients(function, (128, 2048, 128), (128, 256))
    merged = [node.op_name for kernel in with_matmuls(found) for node in kernel.replaced if "dot" in node.op_name]
    assert found.decisions.records and all("transpose(" in name and "rematted" not in name for name in merged)


@SLOW
def test_matmuls_displace_no_better_merge(monkeypatch):
    def function(x, up, down):
        return jax.nn.softmax(layer_norm(x) @ up) @ down

    shapes = (2**18, 128), (128, 512), (512, 128)
    found = _of_gradients(function, *shapes)
    monkeypatch.setattr(matmuls, "merge", lambda search: None)
    assert found.after.bytes <= _of_gradients(function, *shapes).after.bytes


def compiled_and_checked(step_of, *types, gpu=device.H100, **options):
    """The counts before and after. No kernel spills, and the buffers and the memory are as they should be."""
    plain = offline.compile_for(step_of(support.as_it_is), *types, gpu=gpu, **options)
    fused = buffers.compile_and_check(offline.lower(step_of(fuse), *types, gpu=gpu, **options))[0]
    kernels = [inspection.compiled_kernel(each) for each in noted.launches_in(fused) if each.call.has_matmuls]
    assert kernels and not any(kernel.spilled_bytes for kernel in kernels)
    return support.within_the_contract(plain, fused)


@pytest.mark.parametrize("gpu", [pytest.param("H100", marks=SLOW), pytest.param("A100", marks=LONG)])
@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=LONG)])
def test_the_compiled_block_spills_nothing(gpu, trains):
    program, gpu = Program(trains=trains), device.GPUS[gpu]
    before, after = compiled_and_checked(program.step, *program.types(ROWS), gpu=gpu)
    assert after.bytes < 0.7 * before.bytes


def pair_cases():
    for name in pair_stack.BLOCKS:
        for trains in (False, True):
            for cublas in (False, True):
                is_in_ci = "outgoing" in name and not trains and cublas
                yield pytest.param(name, trains, cublas, marks=[] if is_in_ci else pytest.mark.long)


@pytest.mark.others
@pytest.mark.parametrize(("name", "trains", "cublas"), list(pair_cases()))
def test_alphafolds_blocks(name, trains, cublas):
    apply, params, pair, mask = pair_stack.block(name, 768)

    def step_of(wrap):
        def training(params, pair, mask, cotangent):
            y, backward = jax.vjp(lambda *inputs: wrap(apply)(*inputs, mask), params, pair)
            return y, backward(cotangent)

        return training if trains else wrap(apply)

    types, options = (params, pair, mask, pair)[: 3 + trains], {"compiler_options": CUBLAS if cublas else None}
    before, after = compiled_and_checked(step_of, *types, **options)
    if trains:
        assert after.bytes < 0.8 * before.bytes
    elif name == "pair_transition":
        assert after.bytes < 14 * pair.size * 2
    else:
        assert after.bytes < 10 * pair.size * 2 and after.estimated_seconds < 0.7 * before.estimated_seconds


@SLOW
def test_report_names_the_matmuls():
    program = Program(width=32, hidden=64)
    step = program.step(support.as_it_is)
    found = report(lambda *arrays: step(*arrays).astype(int), *program.types(ROWS), gpu="H100")
    assert [norm.neighbours for norm in found.norms] == [("matmul",)]
    assert "matmul" in found.inference.costliest[0].operation


@pytest.mark.long
@pytest.mark.others
@pytest.mark.parametrize("name", model_table.NARROW)
def test_the_readmes_rows(name):
    """If this fails, run examples/model_table.py."""
    assert model_table.narrow_row(name) in model_table.README.read_text()
