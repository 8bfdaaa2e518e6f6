"""Eight CPU devices for the sharding tests, and a GPU too with JAX_PLATFORMS=cuda,cpu."""

import os

# Test processes share the GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.pop("FUSEDNORM_IMPLEMENTATION", None)
os.environ["FUSEDNORM_TUNING_DIR"] = os.devnull  # Holds no plans, and can't be written to.

import jax
import pytest

from fusednorm.kernels.planning import tuning

jax.config.update("jax_num_cpu_devices", 8)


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
