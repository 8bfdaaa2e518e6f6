"""Fused LayerNorm and RMSNorm for JAX and Flax."""

from fusednorm.kernels.functions import add_layer_norm, add_rms_norm, layer_norm, rms_norm

__all__ = ["add_layer_norm", "add_rms_norm", "layer_norm", "rms_norm"]
