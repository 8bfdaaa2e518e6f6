"""Runs a kernel on the CPU, in Mosaic GPU's interpreter. An access out of bounds, or a race, is an error."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from fusednorm.kernels.compat import mosaic
from fusednorm.kernels.ir.operands import Operand

PARAMETERS = plgpu.InterpretGPUParams(detect_races=True)
# One thread, because the interpreter's memory is global while devices, and calls on one device, run at the same time.
# It also has none of the caller's context: the interpreter would take a mesh for GPUs that it must simulate together.
_worker = ThreadPoolExecutor(1, "fusednorm-interpreter")


def _on_the_worker(function: Callable[..., Any], *arguments: Any) -> Any:
    def run() -> Any:
        # These may be set for all threads, and the interpreter's own code needs the defaults.
        with jax.enable_x64(False), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return function(*arguments)

    return _worker.submit(run).result()


def as_host_function(
    kernel: Callable[..., Sequence[jax.Array]], operands: Sequence[Operand], results: Sequence[Operand]
) -> Callable[..., list[np.ndarray]]:
    """A kernel that was made with `interpret=PARAMETERS`, as a NumPy function for `staging.host_call`."""
    compiled = _on_the_worker(mosaic.compile_interpreted, kernel, operands, results)

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        mosaic.reset_interpreter()  # A kernel that failed has left its memory behind.
        values = compiled(*arrays)
        if mosaic.found_a_race():
            raise RuntimeError("RACE DETECTED in a Pallas kernel. The accesses are on the standard output.")
        return values

    return lambda *arrays: _on_the_worker(run, *arrays)
