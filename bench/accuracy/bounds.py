"""How far a case's results are from the oracle's, and how far they may be."""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from fusednorm.bench.accuracy import oracle
from fusednorm.bench.accuracy.case import Case, Values, inputs
from fusednorm.bench.output.results import Row, failed, ok

# Relative L2 error: of the worst row for y, and of the whole array for gradients.
_BOUNDS = {"float64": 1e-12, "float32": 1e-5, "bfloat16": 4e-3, "float16": 6e-4}
_NATIVE_BOUNDS = {"bfloat16": 2e-2, "float16": 4e-3}
_NARROW_NATIVE_BF16_BOUND = 3e-2  # At widths up to 128.
_OFFSET_ALLOWANCE = 2e-7  # Times |mean| / std, since an f32 mean is no finer.


class Error(NamedTuple):
    value: float
    bound: float

    @property
    def ok(self) -> bool:
        return self.value <= self.bound  # False for NaN.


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


def _length(values: np.ndarray, axes: tuple[int, ...] | None) -> np.ndarray:
    """The L2 norm, also of f64 values whose squares would overflow or vanish."""
    _, exponent = np.frexp(np.abs(values).max(axes, keepdims=True, initial=0))
    return np.ldexp(np.sqrt(np.sum(np.ldexp(values, -exponent) ** 2, axes, keepdims=True)), exponent)


def _distance_from_zero(case: Case, x: np.ndarray) -> float:
    """The largest |mean| / std. A constant row has none, since its mean is exact."""
    _, exponent = np.frexp(np.maximum(np.abs(x).max(case.axes, keepdims=True), np.sqrt(case.epsilon)))
    x = np.ldexp(x, -exponent)
    spread = np.hypot(x.std(case.axes, keepdims=True), np.ldexp(np.sqrt(case.epsilon), -exponent))
    is_constant = np.ptp(x, case.axes, keepdims=True) == 0
    return float(np.max(np.abs(x.mean(case.axes, keepdims=True)) / np.where(is_constant, np.inf, spread)))


def errors(case: Case, results: Values, values: Values | None = None) -> dict[str, Error]:
    """The error of each of `results`, which were computed from `values`, by default `inputs(case)`."""
    values = inputs(case) if values is None else values
    truth = expected(case, values)
    x = _normalized(case, values).astype(np.float64)
    allowance = _OFFSET_ALLOWANCE * _distance_from_zero(case, x) if case.center else 0.0
    found = {}
    for name, result in results.items():
        axes = case.axes if name in ("y", "total") else None
        size = truth[name]
        if name in ("dx", "dresidual") and case.width < 16:  # It nearly cancels.
            size = truth["dx_terms"] if "dtotal" not in values else np.hypot(truth["dx_terms"], truth[name])
        distance = _length(result.astype(np.float64) - truth[name], axes)
        error = np.max(distance / np.maximum(_length(size, axes), np.finfo(np.float64).tiny))
        extra = 0 if name in ("dbias", "total") else allowance
        found[name] = Error(float(error), _bound(case, name, result.dtype.name) + extra)
    return found


def verdict(errors: Mapping[str, Error]) -> Row:
    wrong = [
        f"{name} is off by {error.value:.2g}, over {error.bound:.2g}" for name, error in errors.items() if not error.ok
    ]
    return failed(f"wrong result: {'; '.join(wrong)}") if wrong else ok()
