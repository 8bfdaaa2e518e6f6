"""Describes the launch of a kernel that holds matmuls."""

import dataclasses
import math
from collections.abc import Sequence

from fusednorm.kernels.backends.planning.geometry import Geometry
from fusednorm.kernels.backends.triton import launches
from fusednorm.kernels.backends.triton.codegen import cheaper
from fusednorm.kernels.backends.triton.codegen.source import Arrays
from fusednorm.kernels.backends.triton.launches import Fields, Job, Launch, Launcher
from fusednorm.kernels.backends.triton.matmuls import plans, source
from fusednorm.kernels.backends.triton.matmuls.plans import SweepPlan
from fusednorm.kernels.ir.operands import Operand
from fusednorm.kernels.ir.spec import Call
from fusednorm.kernels.ir.values import Value


def may_overwrite(call: Call, result: Operand, operand: Operand) -> bool:
    is_alike = result.is_activation and operand._replace(name=result.name) == result
    return is_alike and plans.stages_of(call).is_done_with(operand, call.results.index(result))


class _Launcher(Launcher):
    @property
    def row_unit(self) -> int:
        """An array with its channels first is accessed along the rows."""
        return math.gcd(self.geometry.rows, 8)

    def _reach(self, operand: Operand) -> int:
        strides, (axis,) = self.geometry.strides(operand), self.call.spec.axes
        return self.plan.tile_rows * strides.row + (operand.pieces + 1) * operand.shape[axis] * strides.column

    def _input(self, operand: Operand) -> Fields:
        is_shared = not operand.is_activation and not self.geometry.varies_by_row(operand.shape)
        return super()._input(operand) | dict(is_one_row=is_shared)

    def _output(self, outputs: Sequence[Operand], k: int) -> Fields:
        result, (axis,) = self.call.results[k], self.call.spec.axes
        overwrites = any(may_overwrite(self.call, result, operand) for operand in self.call.operands)
        return super()._output(outputs, k) | dict(
            is_maximum=bool(result.layout and result.layout.reduction == "max"),
            waits=overwrites and result.shape[axis] == self.call.width,
        )

    def _source(self, arrays: Arrays, whole: frozenset[Value]) -> str:
        stages = plans.stages_of(self.call)
        return source.write(self.name, self.formula, stages, arrays, len(self.long_groups), whole)


def describe(call: Call, plan: SweepPlan) -> Launch:
    tiles, width = math.ceil(Geometry.of(call).rows / plan.tile_rows), plans.stages_of(call).hidden_width
    outputs = [launches.written(call, result, tiles) for result in call.results]
    launcher = _Launcher(call, plan, cheaper.formula_of(call), Job(call.region.direction), is_persistent=True)
    launch = launcher.launch(call.operands, outputs, tiles)
    hidden = launch.constants | dict(width=width, block=plan.chunk, whole_blocks=int(width % plan.chunk == 0))
    has_wgmma = call.gpu.compute_capability >= 90
    return dataclasses.replace(launch, constants=launch.constants | dict(hidden=hidden, has_wgmma=has_wgmma))
