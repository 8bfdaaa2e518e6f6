"""Which path a call takes on CUDA, and what it says when the toolchain is unusable."""

import logging
import warnings

import jax
import jax.numpy as jnp
import pytest

from fusednorm import rms_norm
from fusednorm.kernels import offline
from fusednorm.kernels.offline import traffic
from fusednorm.kernels.ops import device
from fusednorm.kernels.rules import backends
from fusednorm.kernels.triton_backend import toolchain
from tests import processes
from tests.backends import HAS_PALLAS

on_cuda = pytest.mark.gpu_compiler
pytestmark = pytest.mark.versions


def lowered(width=256, **options):
    x = jax.ShapeDtypeStruct((2**16, width), jnp.bfloat16)
    return offline.lower(lambda x: rms_norm(x, **options), x)


def kernels(width=256, **options):
    return traffic.count(lowered(width, **options).compile()).kernels


@pytest.fixture(autouse=True)
def forget_warnings():
    backends.warn_once.cache_clear()


@on_cuda
def test_the_default_is_triton_and_says_so(caplog):
    with caplog.at_level(logging.INFO, "fusednorm"):
        assert kernels() == ["triton"]
    assert "rms_norm forward of bfloat16[65536, 256]: triton, because" in caplog.text


@on_cuda
@pytest.mark.parametrize(
    ("preferred", "width", "want"),
    [("xla", 256, []), ("pallas", 256, ["pallas" if HAS_PALLAS else "triton"]), ("pallas", 100, ["triton"])],
)
def test_the_environment_states_a_preference(monkeypatch, preferred, width, want):
    monkeypatch.setenv("FUSEDNORM_IMPLEMENTATION", preferred)
    assert kernels(width) == want
    assert kernels(width, implementation="triton") == ["triton"]


@on_cuda
def test_past_the_width_limit_the_default_takes_the_reference():
    assert kernels(backends.MAX_WIDTH) == ["triton"]
    assert kernels(backends.MAX_WIDTH + 1) == []


def break_the_compiler(monkeypatch):
    def fail(*_):
        raise RuntimeError("ptxas fell over")

    monkeypatch.setattr(toolchain, "launch_on_gpu", fail)
    return "ptxas fell over"


def age_the_gpu(monkeypatch):
    monkeypatch.setattr(device, "target_gpu", lambda client: device.Gpu("Tesla V100", 70, 80))
    return "Tesla V100"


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
offline.compile_for(fusednorm.rms_norm, jax.ShapeDtypeStruct((8, 100), "float32"))
""")
    assert "[-1.  1.]" in output
    assert "Triton does not import" in output and "pip install jax-triton" in output


def test_importing_does_not_import_triton():
    assert processes.run("import sys, fusednorm; print('triton' in sys.modules)").strip() == "False"


@pytest.mark.parametrize(("version", "conflicts"), [("3.7.1", False), ("3.9.0", True)])
def test_an_old_jax_triton_with_a_new_triton_is_named_as_the_cause(monkeypatch, version, conflicts):
    monkeypatch.setattr(toolchain, "is_new_jax_triton", lambda: False)
    monkeypatch.setattr(toolchain.triton, "__version__", version)
    assert ("triton<3.8" in (toolchain.version_conflict() or "")) == conflicts
