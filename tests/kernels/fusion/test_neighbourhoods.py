"""The neighbourhoods of real models: interpreted, as machine code, and counted for an H100."""

import jax
import jax.numpy as jnp
import pytest

from fusednorm import fuse
from fusednorm.bench.workloads import neighbourhoods
from fusednorm.bench.workloads.neighbourhoods import NEIGHBOURHOODS
from fusednorm.kernels.backends import triton as triton_backend
from fusednorm.kernels.backends.machine_code import kernel_stats
from fusednorm.kernels.ir.device import H100
from tests import machine_code
from tests.backends import TRITON_KERNELS, over
from tests.kernels.fusion.support import count, normal, run_on_kernels
from tests.machine_code.support import with_sms

SLOW, VERSIONS = pytest.mark.slow, pytest.mark.versions
pytestmark = pytest.mark.usefixtures("rewriter")


def each(*quick, also=()):
    marked = [
        pytest.param(name, marks=[VERSIONS] * (name in also) + [SLOW] * (name not in quick)) for name in NEIGHBOURHOODS
    ]
    return pytest.mark.parametrize("name", marked)


def failures(name, rows, width, run):
    place = NEIGHBOURHOODS[name]
    inputs = place.inputs(place.types(rows, width))
    cotangents = jax.tree.map(
        lambda y: normal(*y.shape, seed=1, dtype=y.dtype), jax.eval_shape(place.function, **inputs)
    )
    errors = place.errors(run(inputs, cotangents), inputs, cotangents)
    return {key: error for key, error in errors.items() if not error.ok}


def step_of(name, **backend):
    return neighbourhoods.training_step(NEIGHBOURHOODS[name].fused(**backend))


@over(TRITON_KERNELS)
@pytest.mark.parametrize("name", NEIGHBOURHOODS)
def test_values(backend, name):
    assert not failures(name, 12, 256, lambda *arrays: run_on_kernels(step_of(name, **backend), *arrays))


@pytest.mark.machine_code
@pytest.mark.gpu_compiler
@pytest.mark.parametrize("backend", ["triton"])
@each("two_norms", "rope_pairs", also=("dropout_add", "rope_pairs", "fp8_result", "gelu_after"))
@pytest.mark.sweep
def test_as_machine_code(backend, name):
    def run(*arrays):
        results, launches = machine_code.run(step_of(name, implementation=backend), *arrays, gpu=with_sms(1))
        backward = [launch for launch in launches if "backward" in launch.kernel.name]
        assert backward and len(launches) == 2 * len(backward) and max(backward[-1].trips) > 1
        return results

    assert not failures(name, 4 * 37, 384, run)


@pytest.mark.machine_code
@pytest.mark.gpu_compiler
def test_a_triton_result_takes_the_memory_of_a_matmuls():
    def function(x, w):
        return jax.nn.silu(jax.nn.standardize(x @ w))

    arrays = normal(19, 8), normal(8, 512)
    program = machine_code.Executable(fuse(function, implementation="triton"), *arrays)
    assert [call.aliases for call in program.calls] == [{0: 0}]
    assert jnp.allclose(program(*arrays).results, function(*arrays), atol=1e-4)


# The most arithmetic share on an H100, forward and backward. Any other neighbourhood may have 0.6.
SHARES = {"flax_layer_norm": (0.25, 0.35), "silu_after": (0.45, 0.45), "mish_after": (0.8, 0.8)}
SHARES |= {"gelu_after": (0.7, 0.7), "exact_gelu_after": (0.7, 0.7)}


def check_kernels(name, call):
    for kernel in triton_backend.compiled_kernels(call):
        most = SHARES.get(name, (0.6, 0.6))[call.kind == "backward"]
        assert kernel.spilled_bytes == 0, str(call)
        assert kernel.moved_bytes < 64e6 or kernel_stats.analyse(kernel, H100).arithmetic_share <= most, kernel.name


@SLOW
@pytest.mark.parametrize("width", [1024, 2048])
@pytest.mark.parametrize("name", SHARES)
@pytest.mark.sweep
def test_arithmetic_at_other_widths(name, width):
    place = NEIGHBOURHOODS[name]
    for call in place.calls(place.types(2**26 // width, width), H100):
        check_kernels(name, call)


def check_counts(name, shape):
    place = NEIGHBOURHOODS[name]
    types, fused = place.types_at(shape), place.fused()
    least = place.least_bytes(types)
    forward = count(lambda arguments: fused(**arguments), types)
    step = count(step_of(name), types, jax.eval_shape(place.function, **types))
    assert len(forward.launches) == place.launches or (name == "casts" and not forward.kernels)
    assert 0.99 * least["forward"] <= forward.bytes <= 1.03 * least["forward"]
    assert step.kernels == ["triton"] * 2 * place.launches
    # XLA joins the gradients of Q and K with V's, which moves them again.
    assert 0.99 * least["training"] <= step.bytes <= (1.4 if name == "qkv_slices" else 1.06) * least["training"]
    for call in place.calls(types, H100):
        check_kernels(name, call)


@pytest.mark.gpu_compiler
@each("gate_before", "rope_halves", also=("two_norms", "qkv_slices"))
@pytest.mark.sweep
def test_counts(name):
    check_counts(name, NEIGHBOURHOODS[name].shapes[0])


@SLOW
@pytest.mark.gpu_compiler
@pytest.mark.parametrize(
    ("name", "width"), [("gelu_after", 768), ("adaln", 1152), ("two_norms", 2560), ("gate_before", 5120)]
)
@pytest.mark.sweep
def test_counts_at_other_widths(name, width):
    check_counts(name, (32764, width))
