"""What `fuse_norms` has in common for Linen and NNX: its options, and what it tells the user."""

import dataclasses
import warnings
from typing import Any

from fusednorm.kernels.api import validation
from fusednorm.kernels.ir.spec import logger


@dataclasses.dataclass(frozen=True)
class SwapOptions:
    """The fused layers' options that leave a model's parameters and calls with the meaning they had."""

    promote_stats: bool = True
    implementation: str | None = None
    interpret: bool = False
    round_before_scale: bool = False

    @classmethod
    def of(cls, options: dict[str, Any]) -> "SwapOptions":
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in options if name not in known]:
            raise TypeError(
                f"fuse_norms takes the options {', '.join(known)}, but got {', '.join(unknown)}. "
                "To change what a layer computes, write FusedLayerNorm or FusedRMSNorm in the model."
            )
        validation.implementation(options.get("implementation"))
        for name in options.keys() - {"implementation"}:
            validation.flag(name, options[name])
        return cls(**options)

    def for_layer(self, center: bool) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not (center and name == "round_before_scale")}


def log_swapped(model: object, count: int) -> None:
    layers = "layer" if count == 1 else "layers"
    logger.info("fuse_norms: swapped %d norm %s in %s", count, layers, type(model).__name__)


def warn_none_swapped(model: object, stacklevel: int) -> None:
    warnings.warn(
        f"fuse_norms swapped no layers in {type(model).__name__}: it met no Flax LayerNorm or RMSNorm with Flax's own "
        "__call__. If the model defines its own norm, call fusednorm.layer_norm or fusednorm.rms_norm there.",
        stacklevel=stacklevel + 1,
    )
