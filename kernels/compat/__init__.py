"""Every private or version-dependent use of JAX. The modules that import `jax._src` are themselves imported late."""

import importlib
from typing import Any

import jax

HAS_MOSAIC_GPU = jax.__version_info__ >= (0, 11)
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


def row_major(array: jax.Array) -> jax.Array:
    from jax.experimental.layout import Layout, with_layout_constraint

    return with_layout_constraint(array, Layout(tuple(range(array.ndim))))


def cupti() -> Any:
    """JAX's CUPTI binding. The public wrapper takes only JAX functions, and warms the cache first."""
    from jax._src.lib import mosaic_gpu

    return mosaic_gpu._mosaic_gpu_ext
