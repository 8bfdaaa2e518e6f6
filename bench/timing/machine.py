"""The device that the benchmark runs on, and how it is timed."""

import dataclasses
import importlib.metadata
import os
import pathlib
import platform
import re
import shutil
import warnings
from typing import Any

import jax
import jax.numpy as jnp

from fusednorm.kernels.ir import device
from fusednorm.kernels.ir.device import Gpu
from fusednorm.kernels.tuner import timers

_PACKAGES = ("fusednorm", "jax", "jaxlib", "flax", "triton", "jax-triton", "tokamax", "torch", "liger-kernel")
# JAX does not tell the size of L2. This is the largest of any GPU so far; an H100 has 50 MiB.
_LARGEST_L2 = 128 * 2**20


class DeviceLostError(RuntimeError):
    pass


@dataclasses.dataclass(frozen=True)
class Machine:
    name: str
    gpu: Gpu | None = None
    timer: timers.Timer = timers.wall_clock
    rotation_bytes: int = 0  # Inputs are rotated through this much memory, so that none is still cached.
    memory_bytes: int | None = None

    @property
    def interpret(self) -> bool:
        """Whether kernels can run here only in the interpreter."""
        return self.gpu in (None, device.INTERPRETED)

    @property
    def timer_name(self) -> str:
        return "device" if self.timer is timers.device_time else "wall clock"

    def describe(self) -> dict[str, Any]:
        return {
            "device": self.name,
            "gpu": self.gpu and dataclasses.asdict(self.gpu),
            "timer": self.timer_name,
            "versions": versions(),
        }

    def too_large(self, needed_bytes: int) -> str | None:
        if self.memory_bytes is None or needed_bytes <= self.memory_bytes:
            return None
        return f"too large: needs about {needed_bytes / 1e9:.3g} GB, and the device has {self.memory_bytes / 1e9:.3g}"

    def raise_if_lost(self, culprit: str) -> None:
        """Raises after a CUDA fault, which fails all later work and must not be blamed on what comes next."""
        try:
            _small_kernel()
        except Exception as error:
            raise DeviceLostError(
                f"the device stopped working at {culprit}. Run again without it, using --implementation."
            ) from error


def _small_kernel() -> None:
    jnp.sin(jnp.ones(8)).block_until_ready()


def versions() -> dict[str, str]:
    found = {name: d.version for name in _PACKAGES for d in importlib.metadata.distributions(name=name)}
    return {"python": platform.python_version(), **found}


def has_nvidia_driver() -> bool:
    return shutil.which("nvidia-smi") is not None or os.path.exists("/dev/nvidiactl")


def cpu() -> Machine:
    info = pathlib.Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else None
    return Machine(f"{model[1] if model else platform.machine()}, {cores} cores", memory_bytes=memory)


def of_gpu(gpu: Gpu) -> Machine:
    timer = timers.device_time
    try:
        _small_kernel()
        timer(_small_kernel)
    except Exception as error:
        message = f"CUPTI can't time this GPU ({error}). Timing by the wall clock, which includes launch overhead."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        timer = timers.wall_clock
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return Machine(gpu.name, gpu, timer, 3 * _LARGEST_L2, memory)


def detect() -> Machine:
    """Finds this machine's device. Call it before anything starts JAX's back end."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs its share of the memory.
    if not has_nvidia_driver() and not jax.config.jax_platforms:
        use_only_cpu()  # Or an installed CUDA plugin prints a traceback.
    gpu = device.target_gpu()
    if gpu is not None:
        return of_gpu(gpu)
    return cpu() if jax.default_backend() == "cpu" else Machine(jax.local_devices()[0].device_kind)


def use_only_cpu() -> None:
    jax.config.update("jax_platforms", "cpu")
