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
