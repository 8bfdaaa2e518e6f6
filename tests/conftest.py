"""Eight CPU devices for the sharding tests, and a GPU too with JAX_PLATFORMS=cuda,cpu."""

import gc
import os

# Test processes share the GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1 " + os.environ.get("XLA_FLAGS", "")
if os.environ["JAX_PLATFORMS"] == "cpu":  # With no GPU, XLA's autotuner compiles candidates that it can't time.
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 " + os.environ["XLA_FLAGS"]
os.environ.pop("FUSEDNORM_IMPLEMENTATION", None)
os.environ["FUSEDNORM_TUNING_DIR"] = os.devnull  # Holds no plans, and can't be written to.

import jax
import pytest

from fusednorm.kernels import compat
from fusednorm.kernels.backends.planning import tuning
from fusednorm.kernels.fuse import hook
from tests import compiling, covers, pass_faults

jax.config.update("jax_num_cpu_devices", 8)
hook.report_fault = pass_faults.record


def pytest_addoption(parser):
    parser.addoption("--one-of-each-first", action="store_true", help="for a run that may be cut short")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    yield
    if config.getoption("--one-of-each-first"):  # Files take turns on each back end, and within a file its functions.
        items[:] = covers.taking_turns(items, lambda item: (item.path, item.originalname, "pallas" in item.name))
        items[:] = covers.taking_turns(items, lambda item: (item.path, "pallas" in item.name))


def pytest_collection_finish():
    gc.freeze()  # Or the collector would walk all of JAX again and again.
    gc.set_threshold(20_000)


def pytest_unconfigure():
    gc.unfreeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A fault in the pass fails the test that met it, or whose fixtures did."""
    try:
        result = yield
    except BaseException:
        if not item.get_closest_marker("pass_fault"):
            pass_faults.check()  # It is the likely cause of what the test saw.
        pass_faults.take()
        raise
    pass_faults.check(is_expected=compat.HAS_HOOK and item.get_closest_marker("pass_fault") is not None)
    return result


@pytest.fixture(autouse=True)
def compile_quickly(request):
    """LLVM's passes change how the CPU rounds, so the reference's accuracy is tested with them."""
    is_optimized = request.node.get_closest_marker("accuracy") and "reference" in request.node.name
    with pytest.MonkeyPatch.context() as patch:
        if os.environ["JAX_PLATFORMS"] == "cpu":
            patch.setattr(compiling.JAXS_COMPILE, compiling.once if is_optimized else compiling.quickly)
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def no_plan_is_ignored(monkeypatch):
    """Or a test of a plan would run the built-in one."""
    tried, used, trying, valid_plan = [], [], tuning.trying, tuning.valid_plan
    monkeypatch.setattr(tuning, "trying", lambda *arguments: tried.append(arguments[2]) or trying(*arguments))
    monkeypatch.setattr(tuning, "valid_plan", lambda *arguments: used.append(valid_plan(*arguments)) or used[-1])
    yield
    assert [plan for plan in tried if not any(plan.items() <= vars(found).items() for found in used if found)] == []
