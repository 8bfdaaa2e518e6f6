"""Every private or version-dependent use of JAX. The modules that import `jax._src` are themselves imported late."""

import contextlib
import functools
import importlib
import importlib.metadata
from typing import Any

import jax
from packaging.version import Version

HAS_MOSAIC_GPU = jax.__version_info__ >= (0, 11)
HAS_HOOK = jax.__version_info__ >= (0, 11)  # Whether XLA shows us a GPU's scheduled program.
CAPTURES_KERNELS = jax.__version_info__ >= (0, 12)  # Whether XLA can put a kernel's custom call in a CUDA graph.


def missing(module: str = "partitioner") -> str | None:
    """What stops one of those modules from importing."""
    try:
        importlib.import_module(f"{__name__}.{module}")
    except (ImportError, AttributeError) as error:
        return lacking(error)
    return None


def lacking(error: Exception) -> str:
    return (
        f"JAX {jax.__version__} lacks a part that the kernels need ({error}). Run `pip install -U fusednorm jax-triton`"
    )


@functools.cache
def refused_plugin() -> str | None:
    """jaxlib only warns about a CUDA plugin of another release, and then has nothing to launch a kernel with."""
    names = {cuda: f"jax-cuda{cuda}-plugin" for cuda in (13, 12)}
    found = {cuda: d.version for cuda, name in names.items() for d in importlib.metadata.distributions(name=name)}
    own = next((d.version for d in importlib.metadata.distributions(name="jaxlib")), None)
    if not (found and own) or Version(own).release in {Version(version).release for version in found.values()}:
        return None
    cuda, version = next(iter(found.items()))
    return (
        f"jaxlib {own} refuses {names[cuda]} {version}, as their versions must match. "
        f"Run `pip install 'jax[cuda{cuda}-local]=={version}'`"
    )


def row_major(array: jax.Array) -> jax.Array:
    from jax.experimental.layout import Layout, with_layout_constraint

    return with_layout_constraint(array, Layout(tuple(range(array.ndim))))


def declare_linear_to_jet(primitive: Any) -> None:
    with contextlib.suppress(ImportError):  # Then no user has `jet` either.
        from jax.experimental import jet

        jet.deflinear(primitive)


def cudnn_attention() -> Any:
    """The module that binds cuDNN's attention, or None if it has moved or changed."""
    with contextlib.suppress(ImportError):
        from jax._src.cudnn import fused_attention_stablehlo as module

        return module if {"dot_product_attention", "check_cudnn_version"} <= vars(module).keys() else None
    return None


def point_at(array: Any, other: jax.Array) -> None:
    """Makes the array hold the other's memory, and let go of its own. Their types and shardings must be equal."""
    array._replace_with(other)


def cupti() -> Any:
    """JAX's CUPTI binding. The public wrapper takes only JAX functions, and warms the cache first."""
    from jax._src.lib import mosaic_gpu

    return mosaic_gpu._mosaic_gpu_ext
