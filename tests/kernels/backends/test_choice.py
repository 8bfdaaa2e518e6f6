"""Which path a call takes on CUDA, and what it says when the toolchain is unusable."""

import logging
import sys
import warnings

import jax
import jax.numpy as jnp
import pytest

from fusednorm import add_rms_norm, fuse_norms, layer_norm, rms_norm
from fusednorm.bench.workloads import blocks
from fusednorm.kernels import backends, offline
from fusednorm.kernels.backends.planning import tuning
from fusednorm.kernels.backends.triton import toolchain
from fusednorm.kernels.hlo import traffic
from fusednorm.kernels.ir import device
from fusednorm.kernels.norms import launching
from tests import processes
from tests.backends import HAS_PALLAS
from tests.covers import VERSIONS, slow

on_cuda = pytest.mark.gpu_compiler


def lowered(width=256, **options):
    x = jax.ShapeDtypeStruct((2**16, width), jnp.bfloat16)
    return offline.lower(lambda x: layer_norm(x, **options), x)


def kernels(width=256, **options):
    return traffic.count(lowered(width, **options).compile()).kernels


@pytest.fixture(autouse=True)
def forget_warnings():
    backends.warn_once.cache_clear()
    launching._first_failures.clear()


@pytest.mark.versions
@on_cuda
def test_the_default_is_triton_and_says_so(caplog):
    with caplog.at_level(logging.INFO, "fusednorm"):
        assert kernels() == ["triton"]
    assert "layer_norm forward of bfloat16[65536, 256]: triton, because" in caplog.text


@on_cuda
@pytest.mark.parametrize(
    ("preferred", "width", "want"),
    [
        ("xla", 256, []),
        pytest.param("pallas", 256, ["pallas" if HAS_PALLAS else "triton"], marks=VERSIONS),
        slow("pallas", 100, ["triton"]),
    ],
)
def test_the_environment_states_a_preference(monkeypatch, preferred, width, want):
    monkeypatch.setenv("FUSEDNORM_IMPLEMENTATION", preferred)
    assert kernels(width) == want
    assert kernels(width, implementation="triton") == ["triton"]


LONE = jax.ShapeDtypeStruct((2**12, 4096), jnp.bfloat16)
RMS_NORMS = {
    "alone": (rms_norm, 0),
    "a scale": (lambda x: rms_norm(x, x[0], scale_offset=1.0, round_before_scale=True), 0),
    "differentiated": (lambda x: jax.vjp(rms_norm, x)[0], 1),
    "a residual": (lambda x: add_rms_norm(x, x[::-1]), 1),
    "native sums": (lambda x: rms_norm(x, promote_stats=False), 1),
    "over 16384": (lambda x: rms_norm(x.reshape(-1, 32768)), 1),
    "another axis": (lambda x: rms_norm(x.reshape(128, -1), axis=0), 1),
    "forced": (lambda x: rms_norm(x, implementation="triton"), 1),
}


@on_cuda
@pytest.mark.parametrize(("function", "count"), RMS_NORMS.values(), ids=RMS_NORMS)
def test_the_default_leaves_a_lone_undifferentiated_rms_norm_to_xla(function, count):
    assert offline.lower(function, LONE).as_text().count("triton_kernel_call") == count


@on_cuda
def test_a_tuned_rms_norm_keeps_its_kernel():
    (equation,) = jax.make_jaxpr(rms_norm)(LONE).eqns
    call = equation.params["op"].call([LONE], device.H100)
    with tuning.trying(call, "triton", backends.candidate_plans("triton", call)[0]):
        assert "triton_kernel_call" in offline.lower(lambda x: rms_norm(x), LONE).as_text()


@pytest.mark.slow
@on_cuda
@pytest.mark.parametrize("name", ["dreamer", "mamba2"])
def test_the_swap_costs_an_rms_block_no_bytes_in_inference(name):
    model, x = blocks.Stack(name), jax.ShapeDtypeStruct((8, 2048, 2048), jnp.bfloat16)
    parameters = jax.eval_shape(model.init, jax.random.key(0), x)
    before, after = (traffic.count(offline.compile_for(m.apply, parameters, x)) for m in (model, fuse_norms(model)))
    assert after.bytes <= 1.03 * before.bytes


@pytest.mark.slow
@on_cuda
def test_past_the_width_limit_only_a_row_that_can_be_split_has_kernels():
    assert kernels(backends.MAX_WIDTH - 1) == ["triton"]
    assert kernels(backends.MAX_WIDTH + 8) == ["triton"] * 3
    assert kernels(backends.MAX_WIDTH + 1) == []


def break_the_compiler(monkeypatch):
    def fail(*_):
        raise RuntimeError("ptxas fell over")

    monkeypatch.setattr(toolchain, "launch_on_gpu", fail)
    return "ptxas fell over"


def age_the_gpu(monkeypatch):
    monkeypatch.setattr(device, "target_gpu", lambda client: device.Gpu("Tesla V100", 70, 80))
    return "Tesla V100"


@pytest.mark.versions
@on_cuda
@pytest.mark.parametrize("spoil", [break_the_compiler, age_the_gpu])
def test_an_unusable_toolchain_warns_once_or_raises_if_forced(monkeypatch, spoil):
    cause = spoil(monkeypatch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert kernels(100) == kernels(101) == []
    assert len([warning for warning in caught if "running unfused" in str(warning.message)]) == 1
    with pytest.raises(backends.UnsupportedError, match=cause):
        lowered(100, implementation="triton")


@pytest.mark.versions
@on_cuda
@pytest.mark.skipif(not HAS_PALLAS, reason="Mosaic GPU needs JAX 0.11")
@pytest.mark.parametrize("cause", ["ptxas fell over", "does not import"])
def test_when_pallas_takes_over_one_warning_gives_the_cause_and_triton_is_tried_again(monkeypatch, cause):
    with monkeypatch.context() as spoiled, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        break_the_compiler(spoiled) if "ptxas" in cause else spoiled.setitem(sys.modules, toolchain.__name__, None)
        assert all("mosaic_gpu" in lowered(width).as_text() for width in (128, 256))
    (message,) = (str(warning.message) for warning in caught if "fusednorm" in str(warning.message))
    assert "using its pallas kernels" in message and cause in message
    assert "triton_kernel_call" in lowered(256).as_text()


@pytest.mark.versions
@on_cuda
@pytest.mark.filterwarnings("ignore:fusednorm is")
def test_a_sharded_fallback_is_cached_under_another_key(monkeypatch, tmp_path):
    def program():
        rows = jax.NamedSharding(jax.sharding.Mesh(offline.devices(), "rows"), jax.P("rows"))
        return offline.lower(lambda x: layer_norm(x), LONE.update(sharding=rows)).as_text()

    monkeypatch.setattr(type(jax.config), "jax_compilation_cache_dir", str(tmp_path))
    healthy = program()
    assert program() == healthy
    break_the_compiler(monkeypatch)
    assert program() != healthy


@pytest.mark.slow
@on_cuda
def test_without_triton_it_imports_runs_and_gives_the_install_command():
    output = processes.run("""
import sys, warnings
sys.modules["triton"] = sys.modules["jax_triton"] = None
import jax, fusednorm
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
print(fusednorm.layer_norm(jax.numpy.array([1.0, 3.0]), epsilon=0.0).round(3))
from fusednorm.kernels import offline
warnings.showwarning = lambda message, *_: print(message)
offline.compile_for(fusednorm.layer_norm, jax.ShapeDtypeStruct((8, 100), "float32"))
""")
    assert "[-1.  1.]" in output
    assert "Triton does not import" in output and "pip install jax-triton" in output


@pytest.mark.slow
def test_importing_does_not_import_triton():
    assert processes.run("import sys, fusednorm; print('triton' in sys.modules)").strip() == "False"


@pytest.mark.parametrize(("version", "conflicts"), [("3.7.1", False), ("3.9.0", True)])
def test_an_old_jax_triton_with_a_new_triton_is_named_as_the_cause(monkeypatch, version, conflicts):
    monkeypatch.setattr(toolchain, "is_new_jax_triton", lambda: False)
    monkeypatch.setattr(toolchain.triton, "__version__", version)
    assert ("triton<3.8" in (toolchain.version_conflict() or "")) == conflicts
