"""The norms in plain jnp: the definition of what the kernels compute, and the fallback where they can't run."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fusednorm.kernels.ops.operands import Arrays, full_shape
from fusednorm.kernels.ops.rounding import native_sums, round_to, with_derivative_of
from fusednorm.kernels.ops.spec import NormSpec, Operation, sum_dtype


@dataclasses.dataclass(frozen=True)
class Row:
    """What belongs to a row besides the normalized axes: only the masked-in values, and those on other devices."""

    mask: jax.Array | None = None  # Boolean, of x's shape.
    axis_name: Hashable | None = None
    axis_index_groups: Sequence[Sequence[int]] | None = None

    def keep(self, values: jax.Array) -> jax.Array:
        return values if self.mask is None else jnp.where(self.mask, values, 0)

    def means(self, axes: tuple[int, ...], *terms: jax.Array) -> list[jax.Array]:
        sums = [self.keep(term).sum(axes, keepdims=True) for term in terms]
        return self.divide(sums, axes, terms[0].shape)

    def divide(self, sums: Sequence[jax.Array], axes: tuple[int, ...], shape: Sequence[int]) -> list[jax.Array]:
        """Means from this device's sums. As in Flax, each device's mean has the same weight whatever its mask."""
        if self.mask is None:
            width = math.prod(shape[axis] for axis in axes)
            return self._across_devices([s / jnp.asarray(width).astype(s.dtype) if width != 0 else s for s in sums])
        count = self.mask.sum(axes, keepdims=True, dtype=jnp.int32)
        means = [s / jnp.maximum(count, 1).astype(s.dtype) for s in sums]
        if self.axis_name is None:
            return means
        *means, share = self._across_devices([*means, (count > 0).astype(sums[0].dtype)])
        return [mean / jnp.where(share == 0, 1, share).astype(mean.dtype) for mean in means]

    def has_values(self, axes: tuple[int, ...]) -> jax.Array:
        assert self.mask is not None
        return self._across_devices([self.mask.any(axes, keepdims=True).astype(jnp.float32)])[0] > 0

    def _across_devices(self, means: list[jax.Array]) -> list[jax.Array]:
        if self.axis_name is None:
            return means
        return lax.pmean(means, self.axis_name, axis_index_groups=self.axis_index_groups)


WHOLE_ROW = Row()


def _abs_squared(value: jax.Array) -> jax.Array:
    return lax.square(value.real) + lax.square(value.imag) if jnp.iscomplexobj(value) else lax.square(value)


def _standardize(
    x: jax.Array, spec: NormSpec, row: Row, sums_in: np.dtype, epsilon: float | jax.Array
) -> tuple[jax.Array, jax.Array]:
    """(x - mean) * rstd, and rstd.

    LayerNorm sums the deviations from a first estimate of the mean, and corrects for that estimate's own error.
    A cheaper estimate, from a slice of the row, was slower on the CPU, so both variance methods come here.
    """
    shift = lax.stop_gradient(row.means(spec.axes, x)[0]) if spec.center else None
    if shift is not None:
        shift = round_to(shift, sums_in)
    deviations = x if shift is None else x - shift
    if shift is None:
        moments = row.means(spec.axes, _abs_squared(deviations))
    else:
        moments = row.means(spec.axes, deviations, _abs_squared(deviations))
    if sums_in != spec.compute_dtype:
        sums = native_sums(lax.stop_gradient(row.keep(deviations)), spec.axes, sums_in)
        moments = list(map(with_derivative_of, moments, row.divide(sums[-len(moments) :], spec.axes, x.shape)))

    variance = moments[-1]
    if shift is not None:
        variance = variance - _abs_squared(moments[0])
        variance = with_derivative_of(variance, jnp.maximum(variance, 0))
        deviations = x - (shift + moments[0])
    if row.mask is None:
        rstd = lax.rsqrt(variance + epsilon)
    else:  # A row with nothing in it gives the bias.
        present = row.has_values(spec.axes)
        rstd = jnp.where(present, lax.rsqrt(jnp.where(present, variance, 1) + epsilon), 0)
    rstd = rstd.astype(x.dtype)
    return deviations * rstd, rstd


def _widen(arrays: Arrays, spec: NormSpec) -> Arrays:
    wide = {name: array.astype(spec.compute_dtype) for name, array in arrays.items()}
    if "scale" in wide and spec.scale_offset:
        wide["scale"] += spec.scale_offset
    return wide


def _narrow(op: Operation, values: Arrays, arrays: Arrays) -> Arrays:
    full = full_shape(array.shape for array in arrays.values())
    results = {}
    for result in op.results:
        value, axes = jnp.broadcast_to(values[result.name], full), result.broadcast
        results[result.name] = (value.sum(axes, keepdims=True) if axes else value).astype(result.dtype)
    return results


def forward(op: Operation, arrays: Arrays, row: Row = WHOLE_ROW, epsilon: jax.Array | None = None) -> Arrays:
    """Differentiable by JAX itself. A traced `epsilon` replaces the spec's."""
    spec, dtypes = op.spec, {result.name: result.dtype for result in op.results}
    wide = _widen(arrays, spec)
    x = wide["x"]
    if "residual" in wide:
        x = round_to(x + wide["residual"], dtypes["total"])
    sums_in = sum_dtype(spec, dtypes.get("total", arrays["x"].dtype))
    y, _ = _standardize(x, spec, row, sums_in, spec.epsilon if epsilon is None else epsilon)
    if spec.round_before_scale:
        y = round_to(y, dtypes["y"])
    if "scale" in wide:
        y = y * wide["scale"]
    if "bias" in wide:
        y = y + wide["bias"]
    return _narrow(op, {"y": y, "total": x}, arrays)


def _derivative(x: jax.Array, spec: NormSpec, row: Row) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
    """The standardized x, and its Jacobian as a function. That is symmetric, so it serves both directions."""
    xhat, rstd = _standardize(x, spec, row, spec.compute_dtype, spec.epsilon)

    def jacobian(v: jax.Array) -> jax.Array:
        if not spec.center:
            return rstd * (v - xhat * row.means(spec.axes, v * xhat)[0])
        mean, along_xhat = row.means(spec.axes, v, v * xhat)
        return rstd * (v - mean - xhat * along_xhat)

    return xhat, jacobian


def tangent(op: Operation, arrays: Arrays, row: Row = WHOLE_ROW) -> Arrays:
    wide = _widen(arrays, op.spec)
    xhat, jacobian = _derivative(wide["x"], op.spec, row)
    dy = dtotal = jnp.zeros_like(xhat)
    if "dx" in wide or "dresidual" in wide:
        dtotal = dtotal + wide.get("dx", 0) + wide.get("dresidual", 0)
        dy = jacobian(dtotal) * wide.get("scale", 1)
    if "dscale" in wide:
        dy = dy + xhat * wide["dscale"]
    return _narrow(op, {"dy": dy + wide.get("dbias", 0), "dtotal": dtotal}, arrays)


def backward(op: Operation, arrays: Arrays, row: Row = WHOLE_ROW) -> Arrays:
    wide = _widen(arrays, op.spec)
    xhat, jacobian = _derivative(wide["x"], op.spec, row)
    dy = wide["dy"]
    dx = jacobian(dy * wide["scale"] if "scale" in wide else dy)
    if "dtotal" in wide:
        dx = dx + wide["dtotal"]
    return _narrow(op, {"dx": dx, "dresidual": dx, "dscale": dy * xhat, "dbias": dy}, arrays)


def evaluate(op: Operation, *operands: jax.Array, row: Row = WHOLE_ROW) -> list[jax.Array]:
    """Any of the three, on a primitive's flat operands."""
    function: Callable[..., Arrays] = {"forward": forward, "tangent": tangent, "backward": backward}[op.kind]
    return list(function(op, op.named(operands), row).values())
