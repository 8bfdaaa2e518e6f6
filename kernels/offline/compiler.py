"""Compiles whole JAX programs with XLA's GPU compiler, for a GPU that is not here."""

import functools
import importlib.metadata
import importlib.resources
import math
import os
import re
from collections.abc import Callable
from typing import Any

import jax

from fusednorm.kernels import compat
from fusednorm.kernels.ir.device import H100, Gpu
from fusednorm.kernels.ir.gpus import model_of

INSTALL = "On Linux, install fusednorm's `cost` extra: pip install 'fusednorm[cost]', or '.[cost]' in a clone."
_SKIP_CHECKS = "JAX_SKIP_CUDA_CONSTRAINTS_CHECK"
_PER_HOST = 8


class NoGpuCompilerError(RuntimeError):
    pass


def _description(gpu: Gpu) -> str:
    text = importlib.resources.files("fusednorm.kernels.offline").joinpath("h100.txtpb").read_text()
    major, minor = divmod(gpu.compute_capability, 10)
    features = " feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    for field, value in {
        "cuda_compute_capability": f"{{ major: {major} minor: {minor}{features} }}",
        "core_count:": gpu.sm_count,
        "threads_per_core_limit:": gpu.warps_per_sm * 32,
        "shared_memory_per_block_optin:": gpu.shared_memory,
        "shared_memory_per_core:": gpu.shared_memory + 1024,
        "device_memory_size:": model_of(gpu).memory_gib * 2**30,
        "device_description_str:": f'"{gpu.name}"',
    }.items():
        text = re.sub(rf"\b{field} .*", f"{field} {value}", text)
    return text


def _load_plugin() -> None:
    """Loads JAX's CUDA plugin without its checks, which fail with no GPU and which its compiler doesn't need."""
    jax.devices()  # JAX starts its back ends once, and so won't try to start this one.
    before = os.environ.get(_SKIP_CHECKS)
    os.environ[_SKIP_CHECKS] = "1"
    try:
        for plugin in importlib.metadata.entry_points(group="jax_plugins"):
            if "cuda" in plugin.name:
                plugin.load().initialize()
                return
    finally:
        if before is None:
            del os.environ[_SKIP_CHECKS]
        else:
            os.environ[_SKIP_CHECKS] = before


@functools.cache
def _hosts(gpu: Gpu, count: int) -> list[Any]:
    from jax.experimental import topologies  # Late, so that nothing else depends on it.

    if fault := compat.refused_plugin():
        raise NoGpuCompilerError(f"XLA's GPU compiler can't compile kernels: {fault}.")
    options = {"platform": "cuda", "target_config": _description(gpu), "topology": f"1x{count}x{_PER_HOST}"}
    try:
        try:
            return topologies.get_topology_desc(**options).devices
        except NotImplementedError:
            _load_plugin()
            return topologies.get_topology_desc(**options).devices
    except (RuntimeError, ImportError) as error:
        raise NoGpuCompilerError(f"XLA's GPU compiler is not installed ({error}). {INSTALL}") from error


def devices(gpu: Gpu = H100, at_least: int = 1) -> list[Any]:
    """Compile-only devices, in eights. Mosaic GPU can target only one architecture in a process."""
    return _hosts(gpu, math.ceil(at_least / _PER_HOST))


def lower(function: Callable[..., Any], *arguments: Any, gpu: Gpu = H100, **options: Any) -> jax.stages.Lowered:
    """Lowers the function for that GPU, with `jit`'s `options`.

    Arguments are trees of arrays or `ShapeDtypeStruct`s. Those not sharded over `devices(gpu)` go on the first device.
    """
    first = devices(gpu)[0]

    def place(leaf: Any) -> Any:
        sharding = getattr(leaf, "sharding", None)
        if isinstance(sharding, jax.sharding.NamedSharding) and sharding.mesh.size > 1:
            return leaf
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=jax.sharding.make_single_device_sharding(first))

    with jax.default_device(first):
        return jax.jit(function, **options).lower(*jax.tree.map(place, arguments))


def compile_for(function: Callable[..., Any], *arguments: Any, gpu: Gpu = H100, **options: Any) -> jax.stages.Compiled:
    lowered = lower(function, *arguments, gpu=gpu, **options)
    with jax.default_device(devices(gpu)[0]):
        return lowered.compile()
