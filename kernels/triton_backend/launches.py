"""Describes the launches of a call. The GPU, the interpreter and the cost report all consume these descriptions."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from fusednorm.kernels.ops.operands import Operand, Shape
from fusednorm.kernels.ops.spec import Call
from fusednorm.kernels.planning.geometry import Geometry, Strides
from fusednorm.kernels.triton_backend import backward_kernel, forward_kernel
from fusednorm.kernels.triton_backend.plans import Plan

_INT32_LIMIT = 2**31
_ONE, _ROWS, _ROW_PROGRAMS = range(3)  # As `tiles.run_time_sizes` returns them.


class Scaled(NamedTuple):
    """A constant times a size that is known only at run time."""

    factor: int
    by: int = _ONE


class GridAxis(NamedTuple):
    size: Scaled
    period: Scaled  # How many programs in a row have the same index along it.
    is_outermost: bool


@dataclasses.dataclass(frozen=True)
class Launch:
    kernel: Any
    programs: int
    plan: Plan
    sizes: tuple[int, int]  # The kernel's first arguments.
    inputs: tuple[Operand | None, ...]  # In the kernel's order, with None for an argument that it won't touch.
    outputs: tuple[Operand | None, ...]
    constants: dict[str, Any]


def describe(call: Call, plan: Plan) -> list[Launch]:
    """In order. A gradient that is larger than its result holds partial sums, for the caller to add up."""
    geometry, tensors = Geometry.of(call), dict(call.tensors)
    tiles = math.ceil(geometry.rows / plan.tile_rows)
    if call.kind == "forward":
        # A load after the sums waits a second time. That shows on streamed parameters, and with no programs to hide it.
        streamed = any(geometry.varies_by_row(t.shape) for t in call.operands if t.is_parameter)
        lonely = tiles * math.prod(geometry.groups) <= call.gpu.sm_count and plan.has_spare_registers
        constants = {"parameters_first": streamed or lonely}
        return [_launch(forward_kernel.fusednorm_forward, call, plan, tensors, ("y", "total"), (tiles, 1), constants)]

    launches = []
    segments = math.ceil(geometry.width / plan.segment)
    if segments > 1:
        shape = _with_size(call.shape, geometry.width_axes, backward_kernel.STATISTICS.value)
        tensors["statistics"] = Operand("statistics", call.spec.compute_dtype, shape, "parameter")
        kernel = backward_kernel.fusednorm_statistics
        launches.append(_launch(kernel, call, plan, tensors, ("statistics",), (tiles, 1), {}))

    resident = call.persistent_sms * plan.programs_per_sm
    row_programs = max(1, min(tiles, resident // (segments * math.prod(geometry.groups))))
    constants = {"sums_dscale": False, "sums_dbias": False}
    constants["scale_by_row"] = "scale" in tensors and geometry.varies_by_row(tensors["scale"].shape)
    for result in call.results:
        summed = constants[f"sums_{result.name}"] = result.is_parameter and not geometry.varies_by_row(result.shape)
        written = _with_size(call.shape, geometry.row_axes, row_programs) if summed else call.shape
        if written != result.shape:
            tensors[result.name] = result._replace(shape=written, dtype=call.spec.compute_dtype)
    outputs, grid = ("dx", "dresidual", "dscale", "dbias"), (row_programs, segments)
    return [*launches, _launch(backward_kernel.fusednorm_backward, call, plan, tensors, outputs, grid, constants)]


def _with_size(shape: Shape, run: tuple[int, ...], size: int) -> Shape:
    return tuple(old if axis not in run else size if axis == run[0] else 1 for axis, old in enumerate(shape))


def _strides(geometry: Geometry, tensor: Operand) -> Any:
    """`Strides` of `Scaled`: those of axes outside the rows grow with the number of rows or of partial sums."""
    strides = geometry.strides(tensor.shape)
    if not geometry.row_axes and not tensor.is_parameter:
        # Triton lays a tile out by its alignment, and that sets the order of the sums. So a lone row claims a batch's.
        strides = strides._replace(row=geometry.width)
    rows = math.prod(tensor.shape[axis] for axis in geometry.row_axes)

    def scaled(stride: int, run: tuple[int, ...]) -> Scaled:
        if rows == 1 or not stride or run >= geometry.row_axes:
            return Scaled(stride)
        return Scaled(stride // rows, _ROWS if rows == geometry.rows else _ROW_PROGRAMS)

    groups: Any = tuple(map(scaled, strides.groups, geometry.group_axes))
    return Strides(groups, Scaled(strides.row), scaled(strides.column, geometry.width_axes))  # type: ignore[arg-type]


def _grid(geometry: Geometry, row_programs: int, column_programs: int) -> tuple[int, dict[str, Any]]:
    """Numbers the programs in memory order, so that those running together touch neighbouring addresses."""
    sizes = dict(zip(geometry.group_axes, map(Scaled, geometry.groups), strict=True))
    sizes |= {geometry.row_axes: Scaled(1, _ROW_PROGRAMS), geometry.width_axes: Scaled(column_programs)}
    outermost = min(run for run, size in sizes.items() if size != Scaled(1))
    axes, period = {}, Scaled(1)
    for run in sorted(sizes, reverse=True):
        axes[run] = GridAxis(sizes[run], period, run == outermost)
        period = Scaled(period.factor * sizes[run].factor, period.by or sizes[run].by)
    return period.factor * row_programs, {
        "groups": tuple(axes[run] for run in geometry.group_axes),
        "row_programs": axes[geometry.row_axes],
        "column_programs": axes[geometry.width_axes],
    }


def _row_unit(geometry: Geometry) -> int:
    """Where accesses run across rows, the rows' number sets their width. Few cases, as each is a kernel of its own."""
    return 1 if geometry.rows_are_contiguous else next(unit for unit in (8, 4, 1) if geometry.rows % unit == 0)


def _launch(
    kernel: Any,
    call: Call,
    plan: Plan,
    tensors: dict[str, Operand],
    outputs: Sequence[str],
    grid: tuple[int, int],
    constants: dict[str, bool],
) -> Launch:
    geometry, spec = Geometry.of(call), call.spec
    inputs = kernel.arg_names[2 : -1 - len(outputs)]
    programs, grid_axes = _grid(geometry, *grid)
    strides = {name: _strides(geometry, tensors[name]) if name in tensors else None for name in (*inputs, *outputs)}
    in_elements = [geometry.strides(tensors[name].shape) for name in strides if name in tensors]
    reach = max(plan.tile_rows * s.row + plan.segment * s.column for s in in_elements)
    last_segment = (geometry.width - 1) % plan.segment + 1
    return Launch(
        kernel,
        programs,
        plan,
        (geometry.rows // _row_unit(geometry), grid[0]),
        tuple(map(tensors.get, inputs)),
        tuple(map(tensors.get, outputs)),
        dict(
            center=spec.center,
            epsilon=spec.epsilon,
            use_fast_variance=spec.use_fast_variance,
            scale_offset=spec.scale_offset,
            round_before_scale=spec.round_before_scale,
            compute_dtype=spec.compute_dtype,
            sum_dtype=call.sum_dtype,
            normalized_dtype=call.normalized_dtype,
            offset_dtype="int32" if reach < _INT32_LIMIT else "int64",
            row_dtype="int32" if geometry.rows < _INT32_LIMIT // 2 else "int64",  # A pipeline counts past the end.
            row_unit=_row_unit(geometry),
            is_ragged=geometry.rows % plan.tile_rows != 0 or not geometry.rows_are_contiguous,
            rows_are_contiguous=geometry.rows_are_contiguous,
            width=geometry.width,
            tile_rows=plan.tile_rows,
            block=plan.block,
            blocks=plan.blocks,
            segment=plan.segment,
            whole_blocks=last_segment // plan.block,
            stages=plan.stages,
            recompute=plan.recompute,
            read_again="evict_last" * plan.evict,
            read_last="evict_first" * plan.evict,
            **grid_axes,
            **strides,
            **constants,
        ),
    )
