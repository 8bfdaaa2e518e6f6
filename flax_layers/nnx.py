"""The NNX layers."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from flax.nnx.nn.normalization import GroupNorm, LayerNorm, RMSNorm  # Not from `nnx`, where they may be rebound.
from flax.typing import Axes, Dtype, Initializer, PromoteDtypeFn
from jax.typing import ArrayLike

from fusednorm.flax_layers import layer
from fusednorm.kernels.api import validation
from fusednorm.kernels.api.grouping import Activation, group_count

__all__ = ["FusedGroupNorm", "FusedLayerNorm", "FusedRMSNorm"]

_EMPTY: Mapping[str, Any] = MappingProxyType({})
_ZEROS = nnx.initializers.zeros_init()


def _construct(cls: Any, self: Any, flax_options: Mapping[str, Any] = _EMPTY, **arguments: Any) -> None:
    """The body of each constructor: hands Flax's arguments on to Flax's, and keeps the others as attributes."""
    own = {name: arguments.pop(name) for name in ("activation", *layer.FUSED_OPTIONS) if name in arguments}
    arguments, num_features = arguments | dict(flax_options), arguments["num_features"]
    # Flax would fail on these as it makes the parameters, with no word of the argument at fault.
    validation.inexact_dtype("param_dtype", arguments.get("param_dtype"), jnp.dtype("float32"))
    if isinstance(num_features, tuple | list | float) or (isinstance(num_features, int) and num_features < 0):
        raise ValueError(
            f"num_features must be the number of features, but got {num_features!r}. "
            "For several feature_axes, pass the product of their sizes."
        )
    if "num_groups" in arguments:
        group_count(num_features, arguments["num_groups"], arguments["group_size"])
    arguments["scale_init"] = layer.scale_initializer(arguments["scale_init"], own["scale_offset"])
    super(cls, self).__init__(**arguments)
    own["scale_offset"] = float(own["scale_offset"])  # An array would join the state, and so the checkpoint.
    for name, value in own.items():
        setattr(self, name, value)
    layer.check_arguments(self)


def _run_fused(
    module: "FusedLayerNorm | FusedRMSNorm", x: ArrayLike, mask: ArrayLike | None, residual: layer.Residual
) -> Any:
    center = isinstance(module, LayerNorm)
    variables = (module.scale, module.bias) if isinstance(module, LayerNorm) else (module.scale,)
    x = validation.array("x", x)
    parameters = [None if variable is None else variable[...] for variable in variables]
    options = layer.fused_options(module)
    # Flax's default only casts, which would cost a pass over memory beside a kernel that reads any dtype.
    if module.promote_dtype is not dtypes.promote_dtype:
        if residual is not layer.UNSET:  # The residual stream keeps the dtype that it has without the promotion.
            added = x if residual is None else validation.residual(residual, x.shape)
            options["residual_dtype"] = validation.sum_dtype(x, added, options["residual_dtype"])
        x, *parameters = module.promote_dtype((x, *parameters), dtype=module.dtype)  # type: ignore[assignment]
    scale, bias = parameters if center else (parameters[0], None)
    return layer.apply(module, x, scale, bias, mask=mask, residual=residual, center=center, **options)


class FusedLayerNorm(LayerNorm):
    """`flax.nnx.LayerNorm` on fused kernels, with the same arguments and state.

    Args:
        scale_init: None starts the scale at `1 - scale_offset`.
        promote_stats: Sum in at least f32. False sums the forward's rows in the input's dtype.
        scale_offset: Added to the scale, in f32. Gemma uses 1.
        residual_dtype: The dtype of the sum in a call with `residual=`. None gives that of `x + residual`.
        implementation: "triton", "pallas" or "xla" forces that back end. None picks the best for the platform.
        interpret: Run the kernel's source on the CPU, slowly, with its memory accesses checked.

    Example:
        >>> FusedLayerNorm(2, rngs=nnx.Rngs(0))(jnp.array([1.0, 3.0])).round(3).tolist()
        [-1.0, 1.0]
    """

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: float = 1e-6,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        use_bias: bool = True,
        use_scale: bool = True,
        bias_init: Initializer = _ZEROS,
        scale_init: Initializer | None = None,
        reduction_axes: Axes = -1,
        feature_axes: Axes = -1,
        axis_name: str | None = None,
        axis_index_groups: Any = None,
        use_fast_variance: bool = True,
        promote_dtype: PromoteDtypeFn = dtypes.promote_dtype,
        rngs: nnx.Rngs,
        bias_metadata: Mapping[str, Any] = _EMPTY,
        scale_metadata: Mapping[str, Any] = _EMPTY,
        promote_stats: bool = True,
        scale_offset: float = 0.0,
        residual_dtype: Dtype | None = None,
        implementation: str | None = None,
        interpret: bool = False,
    ) -> None:
        _construct(FusedLayerNorm, **locals())

    def __call__(self, x: ArrayLike, *, mask: ArrayLike | None = None, residual: layer.Residual = layer.UNSET) -> Any:
        """The norm of x. With `residual=`, even None, the pair of the norm of `x + residual` and that sum."""
        return _run_fused(self, x, mask, residual)


class FusedRMSNorm(RMSNorm):
    """`flax.nnx.RMSNorm` on fused kernels, with the same arguments and state.

    `round_before_scale` rounds the normalized row to the result's dtype before scaling it, as Llama does. The other
    arguments are those of `FusedLayerNorm`.
    """

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: float = 1e-6,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        use_scale: bool = True,
        scale_init: Initializer | None = None,
        reduction_axes: Axes = -1,
        feature_axes: Axes = -1,
        axis_name: str | None = None,
        axis_index_groups: Any = None,
        use_fast_variance: bool = True,
        promote_dtype: PromoteDtypeFn = dtypes.promote_dtype,
        rngs: nnx.Rngs,
        scale_metadata: Mapping[str, Any] = _EMPTY,
        promote_stats: bool = True,
        scale_offset: float = 0.0,
        residual_dtype: Dtype | None = None,
        implementation: str | None = None,
        interpret: bool = False,
        round_before_scale: bool = False,
    ) -> None:
        _construct(FusedRMSNorm, **locals())

    def __call__(self, x: ArrayLike, mask: ArrayLike | None = None, *, residual: layer.Residual = layer.UNSET) -> Any:
        """The norm of x. With `residual=`, even None, the pair of the norm of `x + residual` and that sum."""
        return _run_fused(self, x, mask, residual)


class FusedGroupNorm(GroupNorm):
    """`flax.nnx.GroupNorm` on fused kernels, with the same arguments and state.

    `activation` is an elementwise function, such as `nnx.silu`, that runs inside the kernels. The other new arguments
    are those of `FusedLayerNorm`.
    """

    def __init__(
        self,
        num_features: int,
        num_groups: int | None = 32,
        group_size: int | None = None,
        *,
        scale_init: Initializer | None = None,
        activation: Activation | None = None,
        promote_stats: bool = True,
        scale_offset: float = 0.0,
        implementation: str | None = None,
        interpret: bool = False,
        **flax_options: Any,
    ) -> None:
        _construct(FusedGroupNorm, **locals())

    def __call__(self, x: ArrayLike, *, mask: ArrayLike | None = None) -> Any:
        x, (scale, bias) = validation.array("x", x), (None if v is None else v[...] for v in (self.scale, self.bias))
        if x.shape[-1:] != (self.num_groups * self.group_size,):
            raise ValueError(
                f"x must have the layer's {self.num_groups * self.group_size} channels on its last axis, but has shape "
                f"{x.shape}. Build the layer with that many features, or move the channels last."
            )
        if self.promote_dtype is not dtypes.promote_dtype:
            x, scale, bias = self.promote_dtype((x, scale, bias), dtype=self.dtype)
        return layer.apply_to_groups(self, x, scale, bias, mask, num_groups=self.num_groups)
