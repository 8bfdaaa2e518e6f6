"""`fuse_norms` for NNX, whose layers are objects that exist up front: copy the model and change their class."""

import functools
from typing import Any

from flax import nnx
from flax.nnx.nn.normalization import LayerNorm, RMSNorm  # Not from `nnx`, where a user may rebind them at any time.

from fusednorm.flax_layers.fusing.swapping import SwapOptions, log_swapped, warn_none_swapped
from fusednorm.flax_layers.nnx import FusedLayerNorm, FusedRMSNorm


@functools.cache
def _fused_class(original: type) -> type:
    """The one fused class for that class, so that fused models share a trace. A subclass keeps its other methods."""
    fused = FusedLayerNorm if issubclass(original, LayerNorm) else FusedRMSNorm
    if issubclass(fused, original):
        return fused
    namespace = {"__module__": original.__module__, "__reduce__": lambda self: (_blank, (original,), vars(self))}
    return type(original.__name__, (original, fused), namespace)


def _blank(original: type) -> Any:
    """An empty instance for pickle to fill, since that can't find a class made at run time by its name."""
    return object.__new__(_fused_class(original))


def _has_flax_call(module: nnx.Module) -> bool:
    return any(isinstance(module, flax) and type(module).__call__ is flax.__call__ for flax in (LayerNorm, RMSNorm))


def fuse(model: nnx.Module, options: SwapOptions) -> nnx.Module:
    copy = nnx.clone(model, graph=True)  # As a graph, so that a layer used twice stays one layer.
    norms = [module for _, module in nnx.iter_modules(copy, graph=True) if _has_flax_call(module)]
    for norm in norms:
        object.__setattr__(norm, "__class__", _fused_class(norm.__class__))
        settings = {"scale_offset": 0.0, "residual_dtype": None} | options.for_layer(isinstance(norm, LayerNorm))
        for name, value in settings.items():
            setattr(norm, name, value)
    if norms:
        log_swapped(model, len(norms))
    else:
        warn_none_swapped(model, stacklevel=3)
    return copy
