"""Eight CPU devices for the sharding tests, and a GPU too with JAX_PLATFORMS=cuda,cpu."""

import os

# Test processes share the GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.pop("FUSEDNORM_IMPLEMENTATION", None)
os.environ["FUSEDNORM_TUNING_DIR"] = os.devnull  # Holds no plans, and can't be written to.

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def no_plan_is_ignored(caplog):
    """Or a test of a plan would run the built-in one."""
    with caplog.at_level("INFO", "fusednorm"):
        yield
    assert not [record for record in caplog.get_records("call") if "ignoring the tuned" in record.getMessage()]
