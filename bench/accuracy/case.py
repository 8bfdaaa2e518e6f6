"""One norm with its options and its inputs, and how to run it forward and backward."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import fusednorm

Draw = Callable[[np.ndarray], np.ndarray]  # From standard normal values to the case's own.
Values = dict[str, np.ndarray]
COTANGENTS = ("dy", "dtotal")


@dataclasses.dataclass(frozen=True)
class Case:
    shape: tuple[int, ...]
    dtype: str = "float32"
    center: bool = True
    axes: tuple[int, ...] = (-1,)
    param_dtype: str = "float32"
    param_shape: tuple[int, ...] | None = None  # At x's rank. None lies along the normalized axes.
    use_scale: bool = True
    use_bias: bool = True
    out_dtype: str | None = None
    residual: str | None = None  # Its dtype.
    residual_dtype: str | None = None
    epsilon: float = 1e-6
    promote_stats: bool = True
    use_fast_variance: bool = True
    scale_offset: float = 0.0
    round_before_scale: bool = False
    x: Draw = dataclasses.field(default=lambda normal: normal, repr=False)
    dy: Draw = dataclasses.field(default=lambda normal: normal, repr=False)
    scale: Draw = dataclasses.field(default=lambda normal: 1 + 0.25 * normal, repr=False)
    seed: int = 0

    @property
    def total_dtype(self) -> str:
        return self.residual_dtype or jnp.promote_types(self.dtype, self.residual or self.dtype).name

    @property
    def result_dtype(self) -> str:
        return self.out_dtype or self.dtype

    @property
    def width(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def uses_f64(self) -> bool:
        return any(dtype == "float64" for _, dtype in self.types.values())

    @property
    def types(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and dtype of each operand and cotangent."""
        axes = [axis % len(self.shape) for axis in self.axes]
        param_shape = self.param_shape or tuple(size if axis in axes else 1 for axis, size in enumerate(self.shape))
        types = {"x": (self.shape, self.dtype), "dy": (self.shape, self.result_dtype)}
        if self.use_scale:
            types["scale"] = (param_shape, self.param_dtype)
        if self.use_bias and self.center:
            types["bias"] = (param_shape, self.param_dtype)
        if self.residual:
            types |= {"residual": (self.shape, self.residual), "dtotal": (self.shape, self.total_dtype)}
        return types

    def __str__(self) -> str:
        default = Case(self.shape)
        fields = [f.name for f in dataclasses.fields(self) if f.repr and f.name not in ("dtype", "center")]
        changed = [f"{name}={getattr(self, name)}" for name in fields if getattr(self, name) != getattr(default, name)]
        return " ".join(["layer" if self.center else "rms", self.dtype, "x".join(map(str, self.shape)), *changed])


def inputs(case: Case) -> Values:
    """The operands and the cotangents, already rounded to their dtypes."""
    rng = np.random.default_rng(case.seed)
    draws: dict[str, Draw] = {"x": case.x, "dy": case.dy, "scale": case.scale, "bias": lambda normal: 0.25 * normal}
    return {
        name: draws.get(name, np.asarray)(rng.standard_normal(shape)).astype(jnp.dtype(dtype))
        for name, (shape, dtype) in case.types.items()
    }


def forward(case: Case, **backend: Any) -> Callable[[dict[str, Any]], dict[str, jax.Array]]:
    """A function from the operands to y, and any total. `backend` is its `implementation` and `interpret`."""
    options: dict[str, Any] = dict(axis=case.axes, epsilon=case.epsilon, dtype=case.out_dtype, **backend)
    options |= dict(promote_stats=case.promote_stats, scale_offset=case.scale_offset)
    if case.center:
        options["use_fast_variance"] = case.use_fast_variance
    else:
        options["round_before_scale"] = case.round_before_scale

    def apply(operands: dict[str, Any]) -> dict[str, jax.Array]:
        if not case.residual:
            return {"y": (fusednorm.layer_norm if case.center else fusednorm.rms_norm)(**operands, **options)}
        add_norm = fusednorm.add_layer_norm if case.center else fusednorm.add_rms_norm
        y, total = add_norm(**operands, residual_dtype=case.residual_dtype, **options)
        return {"y": y, "total": total}

    return apply


def step(case: Case, **backend: Any) -> Callable[[dict[str, Any]], dict[str, jax.Array]]:
    """The forward and the backward as one function of `inputs(case)`."""

    def both(values: dict[str, Any]) -> dict[str, jax.Array]:
        operands = {name: value for name, value in values.items() if name not in COTANGENTS}
        outputs, pull = jax.vjp(forward(case, **backend), operands)
        (gradients,) = pull({name: values[f"d{name}"] for name in outputs})
        return outputs | {f"d{name}": gradient for name, gradient in gradients.items()}

    return both
