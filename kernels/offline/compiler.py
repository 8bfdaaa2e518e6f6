"""Compiles whole JAX programs with XLA's GPU compiler, for a GPU that is not here."""

import functools
import importlib.resources
import re
from collections.abc import Callable
from typing import Any

import jax

from fusednorm.kernels.ops.device import H100, Gpu


class NoGpuCompilerError(RuntimeError):
    pass


def _description(gpu: Gpu) -> str:
    text = importlib.resources.files("fusednorm.kernels.offline").joinpath("h100.txtpb").read_text()
    major, minor = divmod(gpu.compute_capability, 10)
    features = " feature_extension: ACCELERATED_FEATURES" * (major >= 9)
    for field, value in {
        "cuda_compute_capability": f"{{ major: {major} minor: {minor}{features} }}",
        "core_count:": gpu.sm_count,
        "threads_per_core_limit:": gpu.warps_per_sm * 32,
        "shared_memory_per_block_optin:": gpu.shared_memory,
        "shared_memory_per_core:": gpu.shared_memory + 1024,
        "device_description_str:": f'"{gpu.name}"',
    }.items():
        text = re.sub(rf"\b{field} .*", f"{field} {value}", text)
    return text


@functools.cache
def devices(gpu: Gpu = H100) -> list[Any]:
    """Eight compile-only devices. XLA can target only one architecture in a process."""
    from jax.experimental import topologies  # Late, so that nothing else depends on it.

    try:
        return topologies.get_topology_desc(platform="cuda", target_config=_description(gpu), topology="1x1x8").devices
    except (RuntimeError, NotImplementedError) as error:
        raise NoGpuCompilerError(
            f"XLA's GPU compiler is not installed ({error}). On Linux, install fusednorm's `cost` extra."
        ) from error


def lower(function: Callable[..., Any], *arguments: Any, gpu: Gpu = H100) -> jax.stages.Lowered:
    """Arguments are trees of arrays or `ShapeDtypeStruct`s. Those not sharded over `devices(gpu)` go on the first."""
    first = devices(gpu)[0]

    def place(leaf: Any) -> Any:
        sharding = getattr(leaf, "sharding", None)
        if isinstance(sharding, jax.sharding.NamedSharding) and sharding.mesh.size > 1:
            return leaf
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=jax.sharding.make_single_device_sharding(first))

    with jax.default_device(first):
        return jax.jit(function).lower(*jax.tree.map(place, arguments))


def compile_for(function: Callable[..., Any], *arguments: Any, gpu: Gpu = H100) -> jax.stages.Compiled:
    lowered = lower(function, *arguments, gpu=gpu)
    with jax.default_device(devices(gpu)[0]):
        return lowered.compile()
