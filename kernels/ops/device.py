"""The GPU that kernels are planned and compiled for."""

import dataclasses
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
    try:
        return jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None


def target_gpu(client: Any = None) -> Gpu | None:
    found = target(client)
    return found and Gpu.of(found)
