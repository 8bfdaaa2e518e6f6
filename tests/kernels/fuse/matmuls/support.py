"""What the tests of narrow matmuls share."""

import dataclasses

import jax
import numpy as np

from fusednorm import fuse
from fusednorm.kernels.ir import device
from tests import machine_code
from tests.kernels.fuse.support import as_it_is

# With one SM, a few tiles of rows fill the GPU, and so the default merges them.
GPUS = {name: dataclasses.replace(device.GPUS[name], sm_count=1) for name in ("H100", "A100")}
RAGGED_ROWS = (20, 20)  # In eights, or XLA would pad them for cuBLAS.


def assert_as_near_the_truth_as_flax(found, program, arrays):
    """Each result's error against f32 is at most half as much again as that of the unfused program on the CPU."""
    wide = jax.tree.map(lambda array: array.astype(np.float32), arrays)
    with jax.default_matmul_precision("highest"):
        truth = jax.jit(dataclasses.replace(program.in_flax("float32"), param_dtype="float32").step(as_it_is))(*wide)
    unfused = jax.jit(program.in_flax().step(as_it_is))(*arrays)
    rounding = max(float(jax.numpy.finfo(dtype).eps) for dtype in (program.dtype, program.param_dtype))
    if program.activation == "relu" and program.trains:  # That share of its slopes may flip, each by a whole term.
        rounding = rounding**0.5 / 2
    for (path, ours), theirs, true in zip(
        jax.tree.leaves_with_path(found), *map(jax.tree.leaves, (unfused, truth)), strict=True
    ):
        errors = [np.linalg.norm(np.float64(each) - true) / np.linalg.norm(true) for each in (ours, theirs)]
        assert errors[0] <= 1.5 * errors[1] + rounding / 2, (jax.tree_util.keystr(path), errors)


def simulated(program, gpu="H100", rows=RAGGED_ROWS, wrap=fuse, **options):
    """The program as machine code, and its arguments."""
    types = program.types(rows, GPUS[gpu])
    executable = machine_code.Executable(program.step(wrap), *types, gpu=GPUS[gpu], **program.options, **options)
    return executable, program.arrays(types)


def with_matmuls(launches):
    return [launch.kernel for launch in launches if "matmul" in launch.kernel.name]


def check_values(program, **options):
    """Gives the kernels that held matmuls."""
    executable, arrays = simulated(program, **options)
    found, launches = executable(*arrays)
    assert_as_near_the_truth_as_flax(found, program, arrays)
    return with_matmuls(launches)
