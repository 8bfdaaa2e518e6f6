"""The Linen layers."""

import dataclasses
import numbers
import warnings
from typing import Any, Self

import flax.linen as nn
from flax.linen.normalization import GroupNorm, LayerNorm, RMSNorm  # Not from `nn`, where a user may rebind them.
from flax.typing import Dtype, Initializer
from jax.typing import ArrayLike

from fusednorm.flax_layers import layer
from fusednorm.kernels.api import validation
from fusednorm.kernels.api.grouping import Activation

__all__ = ["FusedGroupNorm", "FusedLayerNorm", "FusedRMSNorm"]


def _parameters(module: LayerNorm | RMSNorm | GroupNorm, shape: list[int], scale_offset: float) -> tuple[Any, Any]:
    scale = bias = None
    # In Flax's order, because each parameter's random key depends on how many came before it.
    if module.use_scale:
        scale_init = layer.scale_initializer(module.scale_init, scale_offset)
        scale = module.param("scale", scale_init, shape, module.param_dtype)
    if not isinstance(module, RMSNorm) and module.use_bias:
        bias = module.param("bias", module.bias_init, shape, module.param_dtype)
    return scale, bias


def run_fused(
    module: LayerNorm | RMSNorm,
    x: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    residual: layer.Residual = layer.UNSET,
    promote_stats: bool = True,
    scale_offset: float = 0.0,
    **options: Any,
) -> Any:
    """The body of `__call__`, for a fused layer or for one of Flax's own."""
    x = validation.array("x", x)
    scale, bias = _parameters(module, [x.shape[axis] for axis in layer.feature_axes(module, x.shape)], scale_offset)
    return layer.apply(
        module,
        x,
        scale,
        bias,
        mask=mask,
        residual=residual,
        center=isinstance(module, LayerNorm),
        promote_stats=promote_stats and module.force_float32_reductions,
        scale_offset=scale_offset,
        **options,
    )


class _ChecksArguments:
    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Catches other libraries' habits. Only here are the arguments as the user wrote them, and not a clone's."""
        fields = getattr(cls, "__dataclass_fields__", {})
        if foreign := [name for name in ("num_features", "rngs") if name in kwargs and name not in fields]:
            raise TypeError(
                f"{cls.__qualname__} is a Linen module and takes no {' or '.join(foreign)}. "
                "For NNX, import the class from fusednorm.flax_layers.nnx."
            )
        if args and isinstance(args[0], numbers.Integral) and int(args[0]) >= 1 and "num_groups" not in fields:
            warnings.warn(
                f"{cls.__qualname__}({args[0]}) sets epsilon to {args[0]}, not the width, which a Linen layer takes "
                f"from its input. Write {cls.__qualname__}(), or epsilon={args[0]} if you mean it.",
                stacklevel=2,
            )
        return super().__new__(cls)

    def __post_init__(self) -> None:
        layer.check_arguments(self)
        super().__post_init__()  # type: ignore[misc]


class FusedLayerNorm(_ChecksArguments, LayerNorm):
    """`flax.linen.LayerNorm` on fused kernels, with the same arguments, parameters and automatic name.

    Attributes:
        scale_init: None starts the scale at `1 - scale_offset`.
        promote_stats: Sum in at least f32. False, like `force_float32_reductions=False`, sums the forward's rows in
            the input's dtype.
        scale_offset: Added to the scale, in f32. Gemma uses 1.
        residual_dtype: The dtype of the sum in a call with `residual=`. None gives that of `x + residual`.
        implementation: "triton", "pallas" or "xla" forces that back end. None picks the best for the platform.
        interpret: Run the kernel's source on the CPU, slowly, with its memory accesses checked.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> y, variables = FusedLayerNorm().init_with_output(jax.random.key(0), jnp.array([1.0, 3.0]))
        >>> y.round(3).tolist(), sorted(variables["params"])
        ([-1.0, 1.0], ['bias', 'scale'])
    """

    scale_init: Initializer | None = None  # type: ignore[assignment]
    promote_stats: bool = dataclasses.field(default=True, kw_only=True)
    scale_offset: float = dataclasses.field(default=0.0, kw_only=True)
    residual_dtype: Dtype | None = dataclasses.field(default=None, kw_only=True)
    implementation: str | None = dataclasses.field(default=None, kw_only=True)
    interpret: bool = dataclasses.field(default=False, kw_only=True)

    @nn.compact
    def __call__(self, x: ArrayLike, *, mask: ArrayLike | None = None, residual: layer.Residual = layer.UNSET) -> Any:
        """The norm of x. With `residual=`, even None, the pair of the norm of `x + residual` and that sum."""
        return run_fused(self, x, mask=mask, residual=residual, **layer.fused_options(self))


class FusedRMSNorm(_ChecksArguments, RMSNorm):
    """`flax.linen.RMSNorm` on fused kernels, with the same arguments, parameters and automatic name.

    `round_before_scale` rounds the normalized row to the result's dtype before scaling it, as Llama does. The other
    arguments are those of `FusedLayerNorm`.
    """

    scale_init: Initializer | None = None  # type: ignore[assignment]
    promote_stats: bool = dataclasses.field(default=True, kw_only=True)
    scale_offset: float = dataclasses.field(default=0.0, kw_only=True)
    residual_dtype: Dtype | None = dataclasses.field(default=None, kw_only=True)
    implementation: str | None = dataclasses.field(default=None, kw_only=True)
    interpret: bool = dataclasses.field(default=False, kw_only=True)
    round_before_scale: bool = dataclasses.field(default=False, kw_only=True)

    @nn.compact
    def __call__(self, x: ArrayLike, *, mask: ArrayLike | None = None, residual: layer.Residual = layer.UNSET) -> Any:
        """The norm of x. With `residual=`, even None, the pair of the norm of `x + residual` and that sum."""
        return run_fused(self, x, mask=mask, residual=residual, **layer.fused_options(self))


class FusedGroupNorm(_ChecksArguments, GroupNorm):
    """`flax.linen.GroupNorm` on fused kernels, with the same arguments, parameters and automatic name.

    `activation` is an elementwise function, such as `nn.silu`, that runs inside the kernels. The other new arguments
    are those of `FusedLayerNorm`.
    """

    scale_init: Initializer | None = None  # type: ignore[assignment]
    activation: Activation | None = dataclasses.field(default=None, kw_only=True)
    promote_stats: bool = dataclasses.field(default=True, kw_only=True)
    scale_offset: float = dataclasses.field(default=0.0, kw_only=True)
    implementation: str | None = dataclasses.field(default=None, kw_only=True)
    interpret: bool = dataclasses.field(default=False, kw_only=True)

    @nn.compact
    def __call__(self, x: ArrayLike, *, mask: ArrayLike | None = None) -> Any:
        x = validation.array("x", x)
        scale, bias = _parameters(self, list(x.shape[-1:]), self.scale_offset)
        groups = {"num_groups": self.num_groups, "group_size": self.group_size}
        promote_stats = self.promote_stats and self.force_float32_reductions
        return layer.apply_to_groups(self, x, scale, bias, mask, promote_stats=promote_stats, **groups)


# Linen names an unnamed layer after `__name__`, and checkpoints and initial values depend on that name.
# Pickle goes by `__qualname__`, which stays ours.
FusedGroupNorm.__name__ = GroupNorm.__name__
FusedLayerNorm.__name__ = LayerNorm.__name__
FusedRMSNorm.__name__ = RMSNorm.__name__
