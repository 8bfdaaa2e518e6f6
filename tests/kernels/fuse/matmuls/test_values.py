"""Kernels that hold matmuls give the unfused values: as PTX in the simulator, in the interpreter, and on a GPU."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusednorm import fuse
from fusednorm.kernels.backends.planning import noted
from fusednorm.kernels.backends.triton import joins_cuda_graphs
from fusednorm.kernels.fuse.deciding import gains
from fusednorm.kernels.ir import device
from tests import machine_code
from tests.backends import HAS_GPU
from tests.kernels.fuse import support
from tests.kernels.fuse.matmuls.programs import Program
from tests.kernels.fuse.matmuls.support import (
    assert_as_near_the_truth_as_flax,
    check_values,
    simulated,
    with_matmuls,
)
from tests.machine_code.memory import Fault

pytestmark = [*support.MARKS, pytest.mark.machine_code]
SLOW, LONG = pytest.mark.slow, [pytest.mark.slow, pytest.mark.long]
PADDED = Program(width=48, hidden=200, activation="gelu", gate="apart", is_masked=True)
PROGRAMS = {
    "cuBLAS's calls in a scan": Program(width=32, hidden=128, cublas=True, stacking="scan", param_dtype="bfloat16"),
    "channels first": Program("triangle", 32),
    "a backward": Program(width=32, hidden=96, activation="silu", stacking="scan", remat=True, trains=True),
    "our layer, sharded": Program("post", 32, 128, "gelu", is_sharded=True, cublas=True, uses_our_layers=True),
}


@pytest.fixture(autouse=True)
def small_calls_too(monkeypatch):
    if not joins_cuda_graphs():  # Such a version would leave a small call to XLA.
        monkeypatch.setenv("FUSEDNORM_IMPLEMENTATION", "triton")


@pytest.mark.parametrize("gpu", [pytest.param("H100", marks=pytest.mark.versions), pytest.param("A100", marks=SLOW)])
def test_a_block_is_one_kernel_on_the_tensor_cores_and_a_nan_stays_in_its_row(gpu):
    """Its rows, its width and its hidden width all end inside a tile."""
    executable, (params, x, *rest) = simulated(PADDED, gpu)
    found, launches = executable(params, x, *rest)
    assert_as_near_the_truth_as_flax(found, PADDED, (params, x, *rest))
    (kernel,) = with_matmuls(launches)
    assert len(launches) == 1 and ("wgmma.mma_async" if gpu == "H100" else "mma.sync") in kernel.ptx

    spoiled, is_spoiled = x.copy(), np.zeros(x.shape[:-1], bool)
    spoiled[0, 3, 5], spoiled[-1, -1, -1], is_spoiled[0, 3], is_spoiled[-1, -1] = np.nan, np.inf, True, True
    again = executable(params, spoiled, *rest).results
    assert np.isnan(np.float32(again[is_spoiled])).all() and (again[~is_spoiled] == found[~is_spoiled]).all()


@SLOW
def test_our_kernel_fails_without_its_waits():
    executable, arrays = simulated(PADDED, edit=lambda ptx: re.sub(r"wgmma\.wait_group.*", "", ptx))
    with pytest.raises(Fault, match="before its wait"):
        executable(*arrays)


@SLOW
@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients(name):
    kernels = check_values(PROGRAMS[name])
    assert kernels and any("backward" in kernel.name for kernel in kernels) == PROGRAMS[name].trains


@SLOW
def test_no_matmul_runs_on_into_the_next_trip_of_a_loop():
    """Here the loop only loads hidden values, and sums their products."""

    def function(x, h, w):
        return jax.nn.standardize(x + jax.nn.relu(h) @ w)

    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape).astype(jnp.bfloat16) for shape in ((400, 32), (400, 96), (96, 32))]
    executable = machine_code.Executable(fuse(function, implementation="triton"), *arrays)
    found, launches = executable(*arrays)
    support.assert_close(found, function(*arrays), 1e-2)
    (kernel,) = with_matmuls(launches)
    assert set(re.findall(r"wgmma\.wait_group\.sync\.aligned (\d)", kernel.ptx)) == {"0"}


@SLOW
def test_sums_over_many_tiles_are_added_up_in_two_launches(monkeypatch):
    for module in ("decisions", "applying"):
        monkeypatch.setattr(f"fusednorm.kernels.fuse.{module}.FEW_SLABS", 2)
    program = Program(width=16, hidden=32, activation="silu", trains=True)
    executable, arrays = simulated(program, rows=(26, 26))
    assert "refitted_sums" in executable.compiled.as_text()
    assert_as_near_the_truth_as_flax(executable(*arrays).results, program, arrays)


@pytest.mark.parametrize("seed", [pytest.param(s, marks=SLOW if s in (9, 31, 67) else LONG) for s in range(80)])
def test_random_programs(seed):
    program, gpu = Program.drawn(seed), "A100" if seed % 4 == 3 else "H100"
    kernels = check_values(program, gpu=gpu, wrap=functools.partial(fuse, implementation="triton"))
    # XLA pads an odd width for cuBLAS, and splits the sums of so few rows if it is long.
    assert kernels or program.hidden == 165 or program.uses_our_layers


def test_interpret_runs_the_matmuls_too(monkeypatch):
    launches, note_of = [], noted.note_of
    monkeypatch.setattr(noted, "note_of", lambda launch: launches.append(launch) or note_of(launch))
    program = Program(width=32, hidden=72, activation="gelu")
    arrays = program.arrays(program.types((9, 9)))
    found = program.step(functools.partial(fuse, interpret=True))(*arrays)
    assert_as_near_the_truth_as_flax(found, program, arrays)
    assert [launch.call.has_matmuls for launch in launches] == [True]


if HAS_GPU and gains.can_hold_matmuls(device.target_gpu()):

    @pytest.mark.parametrize("seed", range(24), ids="triton-gpu-{}".format)
    def test_on_the_gpu(seed):
        drawn = Program.drawn(seed)
        program = dataclasses.replace(drawn, hidden=drawn.hidden // 8 * 8, is_sharded=False, donates=False)
        arrays = program.arrays(program.types((148, 148)))
        step = program.step(functools.partial(fuse, implementation="triton"))
        compiled = jax.jit(step, **program.options).lower(*arrays).compile()
        assert program.uses_our_layers or any(launch.call.has_matmuls for launch in noted.launches_in(compiled))
        assert_as_near_the_truth_as_flax(compiled(*arrays), program, arrays)
