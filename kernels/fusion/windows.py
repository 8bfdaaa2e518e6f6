"""Lets a kernel read a slice where it lies, as Q in a fused QKV projection. XLA would copy it out first."""

import dataclasses
import math
from typing import NamedTuple

from fusednorm.kernels.fusion.graph import SLICES, Step, Var
from fusednorm.kernels.fusion.growing import Patch
from fusednorm.kernels.ir.operands import Shape, Window, shifted

_ALIGNMENT = 16  # Bytes. An unaligned window would cost narrow loads on every row.


class Source(NamedTuple):
    """Where an operand comes from."""

    var: Var
    shape: Shape  # At the frame's rank.
    window: Window | None = None


def _sliced_along(step: Step, var: Var) -> tuple[int, int] | None:
    """The one dimension that the step cuts, and where `var` starts along it."""
    if step.name != "slice":
        sizes = step.params.get("sizes") or [1] * len(step.outputs)
        return step.params["axis"], int(sum(sizes[: step.outputs.index(var)]))
    cut = [d for d, size in enumerate(step.inputs[0].aval.shape) if size != var.aval.shape[d]]
    is_simple = len(cut) == 1 and set(step.params["strides"] or ()) <= {1}
    return (cut[0], int(step.params["start_indices"][cut[0]])) if is_simple else None


def source_of(patch: Patch, var: Var) -> Source:
    frame, step = patch.frame, patch.graph.producer.get(var)
    shape = frame.operand_shape(var, patch.span(var))
    fills_rows = frame.is_wide(var, patch.span(var)) and set(frame.along) <= set(patch.span(var))
    is_in_order = list(patch.span(var)) == sorted(patch.span(var))
    if not (step and step.name in SLICES and fills_rows and is_in_order and (found := _sliced_along(step, var))):
        return Source(var, shape)
    (dimension, start), whole = found, step.inputs[0].aval.shape
    start, extent = start * math.prod(whole[dimension + 1 :]), math.prod(whole[dimension:])
    for axis in range(frame.axes[0] + 1):
        inner = math.prod(shape[axis + 1 :])
        aligned = math.gcd(start, extent) * var.aval.dtype.itemsize % _ALIGNMENT == 0
        if math.prod(shape[:axis]) == math.prod(whole[:dimension]) and aligned and math.gcd(start, extent) % inner == 0:
            window = Window(axis, start // inner, shape[axis], extent // inner)
            return Source(step.inputs[0], (*shape[:axis], window.whole, *shape[axis + 1 :]), window)
    return Source(var, shape)


def with_stacking_axes(patch: Patch) -> Patch:
    """For K of a stacked K and V, the frame gets an axis of size 1 where the stack has its own.

    The window would otherwise merge the stack's axis with the next, which XLA can't do in place if that is sharded.
    """
    for var in patch.leaves if patch.frame.rows else ():
        whole, _, window = source_of(patch, var)
        found = window and _sliced_along(patch.graph.producer[var], var)
        if window and found and window.size > 1 and var.aval.size * whole.aval.shape[found[0]] == whole.aval.size:
            patch = _with_unit_axis(patch, window.axis)
    return patch


def _with_unit_axis(patch: Patch, position: int) -> Patch:
    old, spans = patch.frame, {var: shifted(span, position) for var, span in patch.spans.items()}
    shape = (*old.shape[:position], 1, *old.shape[position:])
    frame = dataclasses.replace(old, shape=shape, axes=shifted(old.axes, position))
    return dataclasses.replace(patch, frame=frame, spans=spans)
