"""The GPU that kernels are planned and compiled for."""

import dataclasses
import functools
from typing import Any

import jax

# KiB that one program may use, by compute capability. Every other GPU since Ampere has 99.
_SHARED_MEMORY_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}


@dataclasses.dataclass(frozen=True)
class Gpu:
    name: str
    compute_capability: int  # 90 for sm_90.
    sm_count: int

    @property
    def shared_memory(self) -> int:
        return _SHARED_MEMORY_KIB.get(self.compute_capability, 99) * 1024

    @property
    def warps_per_sm(self) -> int:
        return 64 if self.compute_capability in (80, 90, 100, 103) else 48

    @classmethod
    def of(cls, device: Any) -> "Gpu":
        major, minor = str(device.compute_capability).split(".")[:2]
        return cls(device.device_kind, int(major) * 10 + int(minor[0]), int(device.core_count))


A100 = Gpu("NVIDIA A100-SXM4-80GB", 80, 108)
H100 = Gpu("NVIDIA H100 80GB HBM3", 90, 132)
B200 = Gpu("NVIDIA B200", 100, 148)
L40S = Gpu("NVIDIA L40S", 89, 142)
GPUS = {"A100": A100, "H100": H100, "B200": B200, "L40S": L40S}

# An H100 with few SMs, so that small inputs go round the persistent loops.
INTERPRETED = Gpu("interpreter", 90, 2)


def target(client: Any = None) -> Any:
    """The CUDA device to compile for, which need not be here, or None. `client` is that of a program being lowered."""
    default = jax.config.jax_default_device
    if getattr(client, "platform", None) == "gpu" and getattr(default, "client", None) is not client:
        return (client.local_devices() or client.devices())[0]
    if getattr(default, "platform", None) == "gpu":
        return default
    return _local_device()


def _local_device() -> Any:
    try:
        return jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None


def is_absent(device: Any) -> bool:
    """Whether it can only be compiled for."""
    return device.client.runtime_type == "compile_only_runtime"


def has_other_hosts() -> bool:
    """Whether the job has several processes. They must all compile the same program, or XLA may wait for ever."""
    return jax.process_count() > 1


@functools.cache
def _models_of(client: Any) -> dict[Gpu, int]:
    sizes: dict[Gpu, list[int]] = {}
    for each in client.devices():
        sizes.setdefault(Gpu.of(each), []).append(getattr(each, "device_memory_bytes_limit", 0))
    return {gpu: min(found) for gpu, found in sizes.items()}


def peers(device: Any) -> dict[Gpu, int]:
    """The job's models of that device's architecture, with their bytes of memory, or 0 where JAX does not say.

    Every host got the same list of devices as the job started. An absent GPU that is not on that list has no peers.
    """
    real, own = _local_device() if is_absent(device) else device, Gpu.of(device)
    models = _models_of(real.client) if real else {}
    alike = {gpu: size for gpu, size in models.items() if gpu.compute_capability == own.compute_capability}
    return alike if own in alike else {}


def planned_for(device: Any) -> Gpu:
    """The device's own model. With other hosts, one that all agree on: the job's smallest, or the usual one."""
    own = Gpu.of(device)
    if not has_other_hosts():
        return own
    if models := peers(device):
        return min(models, key=lambda gpu: (gpu.sm_count, models[gpu], gpu.name))
    usual = (gpu for gpu in GPUS.values() if gpu.compute_capability == own.compute_capability)
    return next(usual, dataclasses.replace(own, name=f"sm_{own.compute_capability}"))


def target_gpu(client: Any = None) -> Gpu | None:
    found = target(client)
    return found and planned_for(found)
