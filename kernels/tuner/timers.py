"""Clocks. Each runs a function that waits for its own work, and returns the seconds that the work took."""

import time
from collections.abc import Callable
from typing import Any

from fusednorm.kernels.compat import cupti

Timer = Callable[[Callable[[], object]], float]
# Kernels overlap in a CUDA graph, and under programmatic dependent launch, where one starts early and waits for the one
# before. Their durations then add up to more than the time taken.
COMPILER_OPTIONS: dict[str, Any] = {"xla_gpu_enable_command_buffer": "", "xla_gpu_enable_pdl": False}


def wall_clock(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def kernels_of(work: Callable[[], object]) -> list[tuple[str, float]]:
    """The name and the milliseconds of each kernel that ran, whichever library launched it. Memcpys are not seen."""
    cupti()._cupti_init()
    try:
        work()
    finally:
        kernels = cupti()._cupti_get_timings(False)  # Stays attached: detaching CUPTI again and again can crash it.
    return kernels


def detach_cupti() -> None:
    """Stops the profiler, so that the wall clock sees launches as any other process makes them."""
    cupti()._cupti_init()
    cupti()._cupti_get_timings(True)


def device_time(work: Callable[[], object]) -> float:
    kernels = kernels_of(work)
    if not kernels or min(milliseconds for _, milliseconds in kernels) <= 0:
        raise RuntimeError(f"CUPTI saw no kernel, or lost a kernel's time: {kernels[:3]}")
    return sum(milliseconds for _, milliseconds in kernels) / 1e3
