"""Fused LayerNorm, RMSNorm and GroupNorm for JAX and Flax. The NNX layers are in `fusednorm.flax_layers.nnx`."""

import sys

from fusednorm.flax_layers.casting import cast_params
from fusednorm.flax_layers.fusing import fuse_norms
from fusednorm.flax_layers.linen import FusedGroupNorm, FusedLayerNorm, FusedRMSNorm
from fusednorm.kernels.api.functions import add_layer_norm, add_rms_norm, group_norm, layer_norm, rms_norm
from fusednorm.kernels.api.fusing import fuse
from fusednorm.kernels.api.reporting import eval_shape, report, tune

__all__ = [
    "FusedGroupNorm",
    "FusedLayerNorm",
    "FusedRMSNorm",
    "add_layer_norm",
    "add_rms_norm",
    "cast_params",
    "eval_shape",
    "fuse",
    "fuse_norms",
    "group_norm",
    "layer_norm",
    "report",
    "rms_norm",
    "tune",
]

# A pickled model names its functions and classes by their modules, so those that a release had stay importable.
for _released, _now in {
    "flax_layers.fusing_linen": "flax_layers.fusing.linen",
    "flax_layers.swapping": "flax_layers.fusing.swapping",
    "kernels.functions": "kernels.api.functions",
}.items():
    _package, _name = f"{__name__}.{_released}".rsplit(".", 1)
    sys.modules[f"{_package}.{_name}"] = vars(sys.modules[_package])[_name] = sys.modules[f"{__name__}.{_now}"]
