"""Runs a kernel on the CPU, in Mosaic GPU's interpreter. An access out of bounds, or a race, is an error."""

import threading
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from fusednorm.kernels.pallas_backend import mosaic_compat
from fusednorm.kernels.spec import Tensor

PARAMETERS = plgpu.InterpretGPUParams(detect_races=True)
# The interpreter's memory is global, while devices, and independent calls on one device, run at the same time.
_one_at_a_time = threading.Lock()


def as_host_function(
    kernel: Callable[..., Sequence[jax.Array]], operands: Sequence[Tensor], results: Sequence[Tensor]
) -> Callable[..., list[np.ndarray]]:
    """For `staging.host_call`. `kernel` was made with `interpret=PARAMETERS`."""
    compiled = mosaic_compat.compile_interpreted(kernel, operands, results)

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        with _one_at_a_time:
            mosaic_compat.reset_interpreter()  # A kernel that failed has left its memory behind.
            values = compiled(*arrays)
            if mosaic_compat.found_a_race():
                raise RuntimeError("RACE DETECTED in a Pallas kernel. The accesses are on the standard output.")
            return values

    return run
