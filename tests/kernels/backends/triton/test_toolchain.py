"""What reaches the GPU: code that each chip takes, that keeps subnormals, and that is the same in every process."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusednorm
from fusednorm.kernels import offline
from fusednorm.kernels.hlo import traffic
from fusednorm.kernels.ir.device import GPUS
from tests import machine_code, processes
from tests.functions import rms
from tests.kernels.fuse.support import NEEDS_THE_PASS, tiers
from tests.machine_code.support import BACKENDS

pytestmark = [pytest.mark.versions, pytest.mark.gpu_compiler]


@NEEDS_THE_PASS
@pytest.mark.parametrize("name", tiers(GPUS, quick=["A100"]))
def test_fp8_results_compile(name):
    def function(x):
        return [rms(x).astype(dtype) for dtype in (jnp.float8_e4m3fn, jnp.float8_e5m2)]

    x = jax.ShapeDtypeStruct((512, 256), jnp.bfloat16)
    compiled = offline.compile_for(fusednorm.fuse(function, implementation="triton"), x, gpu=GPUS[name])
    assert len(traffic.count(compiled).kernels) == 1 or name == "A100"  # It has no fp8, so XLA keeps the casts.


@NEEDS_THE_PASS
@pytest.mark.machine_code
def test_roots_and_logarithms_keep_subnormals():
    def function(xp, x):
        squares = (x * x).sum(-1, keepdims=True)
        y, inverse = x / xp.sqrt(squares), x * squares**-0.5
        return y, inverse, y * xp.log(squares), y * squares**0.3, y * xp.ceil(squares), y * xp.floor(-squares)

    x = np.full((2, 16), 5e-21, np.float32)
    got, launches = machine_code.run(fusednorm.fuse(lambda x: function(jnp, x), implementation="triton"), x)
    assert len(launches) == 1
    np.testing.assert_allclose(got, function(np, np.float64(x)), rtol=1e-4)  # The squares have 14 bits.


@pytest.mark.machine_code
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_plain_norm_with_no_epsilon_keeps_subnormals(backend):
    x = np.full((2, 128), 5e-21, np.float32)
    got, launches = machine_code.run(lambda x: fusednorm.rms_norm(x, epsilon=0, implementation=backend), x)
    assert [launch.kernel.backend for launch in launches] == [backend]
    np.testing.assert_allclose(got, 1, rtol=1e-4)


LOWERED = """
import sys
sys.path.insert(0, sys.argv[1])
import hashlib, jax, fusednorm
from fusednorm.kernels import offline

assert fusednorm.__file__.startswith(sys.argv[1])
x = jax.ShapeDtypeStruct((512, 256), "bfloat16")
if sys.argv[2] == "later":
    offline.lower(lambda x: fusednorm.rms_norm(x, implementation="triton"), x)
for backend in sys.argv[3:]:
    text = offline.lower(lambda x: fusednorm.layer_norm(x, implementation=backend), x).as_text()
    print(backend, "custom_call" in text, hashlib.sha256(text.encode()).hexdigest())
"""


@pytest.mark.slow
def test_what_the_persistent_cache_hashes_depends_on_no_earlier_kernel_and_no_path(tmp_path):
    shutil.copytree(processes.ROOT / "fusednorm", tmp_path / "fusednorm")
    first = processes.run(LOWERED, processes.ROOT, "first", *BACKENDS)
    assert first.count("True") == len(BACKENDS)
    assert processes.run(LOWERED, tmp_path, "later", *BACKENDS) == first
