"""Eight CPU devices for the sharding tests, beside a GPU if there is one."""

import os
import shutil

# Test processes share the GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if shutil.which("nvidia-smi") is None:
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
