"""Runs one case, forward and backward, and holds each result to its bound against the oracle."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import fusednorm
from fusednorm.bench import oracle

Draw = Callable[[np.ndarray], np.ndarray]  # From standard normal values to the case's own.
Values = dict[str, np.ndarray]

# Relative L2 error: of the worst row for y, and of the whole array for gradients.
_BOUNDS = {"float64": 1e-12, "float32": 1e-5, "bfloat16": 4e-3, "float16": 6e-4}
_NATIVE_BOUNDS = {"bfloat16": 2e-2, "float16": 4e-3}
_NARROW_NATIVE_BF16_BOUND = 3e-2  # At widths up to 128.
_OFFSET_ALLOWANCE = 2e-7  # Times |mean| / std, since an f32 mean is no finer.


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


class Error(NamedTuple):
    value: float
    bound: float

    @property
    def ok(self) -> bool:
        return self.value <= self.bound  # False for NaN.


def inputs(case: Case) -> Values:
    """The operands and the cotangents, already rounded to their dtypes."""
    rng = np.random.default_rng(case.seed)
    draws: dict[str, Draw] = {"x": case.x, "dy": case.dy, "scale": case.scale, "bias": lambda normal: 0.25 * normal}
    return {
        name: draws.get(name, np.asarray)(rng.standard_normal(shape)).astype(jnp.dtype(dtype))
        for name, (shape, dtype) in case.types.items()
    }


def forward(case: Case, **backend: Any) -> Callable[[dict[str, Any]], dict[str, jax.Array]]:
    """From the operands to y, and the total if any. `backend` is the functions' `implementation` and `interpret`."""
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
        operands = {name: value for name, value in values.items() if name not in ("dy", "dtotal")}
        outputs, pull = jax.vjp(forward(case, **backend), operands)
        (gradients,) = pull({name: values[f"d{name}"] for name in outputs})
        return outputs | {f"d{name}": gradient for name, gradient in gradients.items()}

    return both


def run(case: Case, **backend: Any) -> Values:
    with jax.enable_x64(case.uses_f64):
        return jax.device_get(jax.jit(step(case, **backend))(inputs(case)))


def _normalized(case: Case, values: Values) -> np.ndarray:
    if not case.residual:
        return values["x"]
    return (values["x"].astype(np.float64) + values["residual"].astype(np.float64)).astype(jnp.dtype(case.total_dtype))


def expected(case: Case, values: Values | None = None) -> Values:
    values = inputs(case) if values is None else values
    x = _normalized(case, values)
    results = oracle.norm(
        x,
        values["dy"],
        values.get("scale"),
        values.get("bias"),
        values.get("dtotal"),
        center=case.center,
        axes=case.axes,
        epsilon=case.epsilon,
        scale_offset=case.scale_offset,
        round_before_scale_to=values["dy"].dtype if case.round_before_scale else None,
    )
    if case.residual:
        results |= {"total": x.astype(np.float64), "dresidual": results["dx"]}
    return results


def _bound(case: Case, name: str, dtype: str) -> float:
    """The looser of what the result's own dtype allows and what the sums behind it do."""
    in_f64 = "float64" in (case.dtype, case.total_dtype, case.out_dtype)
    bound = max(_BOUNDS[dtype], _BOUNDS["float64" if in_f64 else "float32"])
    if not case.promote_stats and name not in ("dbias", "total"):
        narrow_bf16 = case.total_dtype == "bfloat16" and case.width <= 128
        bound = max(bound, _NARROW_NATIVE_BF16_BOUND if narrow_bf16 else _NATIVE_BOUNDS.get(case.total_dtype, 0))
    return bound


def errors(case: Case, results: Values, values: Values | None = None) -> dict[str, Error]:
    """Of each of `results`, which were computed from `values`, by default `inputs(case)`."""
    values = inputs(case) if values is None else values
    truth = expected(case, values)
    x = _normalized(case, values).astype(np.float64)
    spread = np.sqrt(x.var(case.axes) + case.epsilon)
    allowance = case.center * _OFFSET_ALLOWANCE * float(np.max(np.abs(x.mean(case.axes)) / spread))
    found = {}
    for name, result in results.items():
        axes = case.axes if name in ("y", "total") else None
        size = truth[name]
        if name in ("dx", "dresidual") and case.width < 16:  # It nearly cancels.
            size = truth["dx_terms"] if "dtotal" not in values else np.hypot(truth["dx_terms"], truth[name])
        distance = np.sqrt(np.sum((result.astype(np.float64) - truth[name]) ** 2, axes))
        error = np.max(distance / np.maximum(np.sqrt(np.sum(size**2, axes)), np.finfo(np.float64).tiny))
        extra = 0 if name in ("dbias", "total") else allowance
        found[name] = Error(float(error), _bound(case, name, result.dtype.name) + extra)
    return found


def failures(case: Case, **backend: Any) -> dict[str, Error]:
    return {name: error for name, error in errors(case, run(case, **backend)).items() if not error.ok}
