"""Where a report's programs are compiled: on the local GPU, which can run them, or for an absent one."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from fusednorm.kernels import offline
from fusednorm.kernels.ir import device
from fusednorm.kernels.ir.device import Gpu
from fusednorm.kernels.offline import relocation


def _is_placed(sharding: Any) -> bool:
    """Any other array is moved to where the program needs it."""
    return isinstance(sharding, jax.NamedSharding) or (sharding is not None and sharding.num_devices > 1)


@dataclasses.dataclass(frozen=True)
class Target:
    gpu: Gpu
    device: Any
    can_run: bool

    def lower(self, jaxpr: Any, shardings: Sequence[Any], donated: Sequence[int]) -> jax.stages.Lowered:
        if not self.can_run:
            return relocation.lower_jaxpr(jaxpr, shardings, self.gpu, donated)
        kept = [sharding if _is_placed(sharding) else None for sharding in shardings]
        with jax.default_device(self.device):
            return jax.jit(jaxpr_as_fun(jaxpr), in_shardings=kept, donate_argnums=donated).lower(*jaxpr.in_avals)

    def compile(self, jaxpr: Any, shardings: Sequence[Any], donated: Sequence[int]) -> jax.stages.Compiled:
        lowered = self.lower(jaxpr, shardings, donated)
        with jax.set_mesh(None), jax.default_device(self.device):
            return lowered.compile()


def local_gpu() -> Any:
    found = device.target()
    return found if found is not None and not device.is_absent(found) else None


def _can_run(array: Any, local: Any) -> bool:
    if isinstance(array, jax.Array) and _is_placed(array.sharding):
        return array.is_fully_addressable and all(each.client is local.client for each in array.devices())
    return not isinstance(array, jax.ShapeDtypeStruct)


def choose(gpu: Gpu | None, arrays: Sequence[Any]) -> Target:
    if gpu is None and (local := local_gpu()):
        gpu = Gpu.of(local)
        if all(_can_run(array, local) for array in arrays):
            return Target(gpu, local, can_run=True)
    gpu = gpu or device.H100
    return Target(gpu, offline.devices(gpu)[0], can_run=False)


def for_compiling(local: Any, arrays: Sequence[Any]) -> Target:
    """The local GPU, even for shapes, so that XLA picks the kernels that it will run. Other meshes get absent ones."""
    placed = [each.sharding for each in arrays if _is_placed(getattr(each, "sharding", None))]
    is_abstract = any(isinstance(getattr(each, "mesh", None), jax.sharding.AbstractMesh) for each in placed)
    if not is_abstract and all(each.client is local.client for sharding in placed for each in sharding.device_set):
        return Target(Gpu.of(local), local, can_run=True)
    return choose(Gpu.of(local), arrays)
