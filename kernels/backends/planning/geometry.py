"""Sees a call's arrays as groups x rows x width, with strides, so that no kernel needs a transpose or a broadcast."""

import dataclasses
import math
from typing import NamedTuple

from fusednorm.kernels.ir.operands import Operand, Shape
from fusednorm.kernels.ir.spec import Call, next_power_of_two


class Strides(NamedTuple):
    """An array's strides, in elements, and 0 where the array broadcasts."""

    groups: tuple[int, ...]
    row: int
    column: int
    start: int


def _stride(operand: Operand, axis: int) -> int:
    if operand.shape[axis] == 1:
        return 0
    return operand.layout.strides[axis] if operand.layout else math.prod(operand.stored_shape[axis + 1 :])


def strides_of(operand: Operand) -> Shape:
    return tuple(_stride(operand, axis) for axis in range(len(operand.shape)))


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The call's axes, merged into runs along which every array is either contiguous or broadcast.

    One run is the width. The one that kernels tile, and sum parameter gradients over, is the rows. Others are groups.
    """

    shape: Shape
    group_axes: tuple[tuple[int, ...], ...]
    row_axes: tuple[int, ...]  # Empty if there is one row.
    width_axes: tuple[int, ...]

    @classmethod
    def of(cls, call: Call) -> "Geometry":
        """The geometry of a call whose normalized axes are adjacent."""
        shape, width_axes = call.shape, call.spec.axes
        runs: list[tuple[int, ...]] = []
        last: list[int] | None = None  # The arrays' strides along the axis before, while a run can go on.
        for axis, size in enumerate(shape):
            if axis in width_axes or axis == call.row_axis:
                last = None
            elif size != 1:
                strides = [_stride(tensor, axis) for tensor in call.tensors.values()]
                runs.append((*runs.pop(), axis) if last == [stride * size for stride in strides] else (axis,))
                last = strides

        def suits_rows(run: tuple[int, ...]) -> tuple[int, int, int]:
            # Loads coalesce only along the last run. Otherwise prefer the one that gradients can accumulate over.
            if call.has_matmuls:  # Some of its arrays may have their channels first.
                along = sum(t.is_activation and _stride(t, run[-1]) == 1 for t in call.tensors.values())
                return along, math.prod(shape[axis] for axis in run), run[0]
            summed = sum(t.shape[run[0]] == 1 for t in call.results if t.is_parameter)
            return run[0] if run[0] > width_axes[-1] else -1, summed, math.prod(shape[axis] for axis in run)

        rows = max(runs, key=suits_rows, default=()) if call.row_axis is None else (call.row_axis,)
        return cls(shape, tuple(run for run in runs if run != rows), rows, width_axes)

    @property
    def groups(self) -> tuple[int, ...]:
        return tuple(self._size(run) for run in self.group_axes)

    @property
    def rows(self) -> int:
        return self._size(self.row_axes)

    @property
    def width(self) -> int:
        return self._size(self.width_axes)

    @property
    def rows_are_contiguous(self) -> bool:
        """Whether the normalized axes are the last."""
        return math.prod(self.shape[self.width_axes[-1] + 1 :]) == 1

    @property
    def row_class(self) -> tuple[int, int] | None:
        """All that a plan may know of the rows' number: a rough size and an alignment, if tiles run across rows."""
        return None if self.rows_are_contiguous else (min(next_power_of_two(self.rows), 8192), math.gcd(self.rows, 8))

    def varies_by_row(self, shape: Shape) -> bool:
        return any(shape[axis] != 1 for axis in self.row_axes)

    def sums_over_rows(self, result: Operand) -> bool:
        return not result.is_activation and result.repeated == 1 and not self.varies_by_row(result.shape)

    def strides(self, operand: Operand) -> Strides:
        """The strides of an operand that has the full size, or size 1, along each run."""

        def stride(run: tuple[int, ...]) -> int:
            return next((found for axis in reversed(run) if (found := _stride(operand, axis))), 0)

        start = operand.layout.start if operand.layout else 0
        column = stride(self.width_axes) or int(operand.pieces > 1)
        return Strides(tuple(map(stride, self.group_axes)), stride(self.row_axes), column, start)

    def with_full_width(self, shape: Shape) -> Shape:
        return tuple(self.shape[axis] if axis in self.width_axes else size for axis, size in enumerate(shape))

    def _size(self, run: tuple[int, ...]) -> int:
        return math.prod(self.shape[axis] for axis in run)
