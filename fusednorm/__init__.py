"""Fused LayerNorm and RMSNorm for JAX and Flax. The NNX layers are in `fusednorm.flax_layers.nnx`."""

from fusednorm.flax_layers.casting import cast_params
from fusednorm.flax_layers.fusing import fuse_norms
from fusednorm.flax_layers.linen import FusedLayerNorm, FusedRMSNorm
from fusednorm.kernels.functions import add_layer_norm, add_rms_norm, layer_norm, rms_norm

__all__ = [
    "FusedLayerNorm",
    "FusedRMSNorm",
    "add_layer_norm",
    "add_rms_norm",
    "cast_params",
    "fuse_norms",
    "layer_norm",
    "rms_norm",
]
