"""Tile plans: pure functions of a call's width, layout, dtypes and GPU. None depends on the number of rows."""

import dataclasses
import math
import warnings
from collections.abc import Iterator

from fusednorm.kernels import tuning
from fusednorm.kernels.geometry import Geometry
from fusednorm.kernels.spec import Call

_ACCESS_BYTES = 16


@dataclasses.dataclass(frozen=True)
class Plan:
    tile_rows: int
    block: int  # Columns in each of the tile's blocks.
    blocks: int
    warps: int
    stages: int = 1  # Of the backward's loop: the loads of `stages - 1` tiles wait in shared memory.
    programs_per_sm: int = 1  # Of the backward.

    @property
    def segment(self) -> int:
        return self.block * self.blocks

    @property
    def elements_per_thread(self) -> float:
        return self.tile_rows * self.segment / (32 * self.warps)

    @property
    def has_spare_registers(self) -> bool:
        return self.warps <= 8 and self.elements_per_thread <= 48

    def lanes_used(self, width: int) -> float:
        return width / (math.ceil(width / self.segment) * self.segment)


def _fit(width, vec, target):
    t = 1
    while width / t > target * 1.42 and t < 512:
        t *= 2
    t = max(t, min(8, 1 << max(0, (math.ceil(width / vec) - 1).bit_length())))
    return t, t * vec, math.ceil(width / (t * vec))


def built_in(call: Call) -> Plan:
    vec = 16 // call.tensors["x"].dtype.itemsize
    target = 32 if call.kind == "forward" else 16
    width = min(call.width, 16384 if call.kind == "forward" else 8192)
    t, block, blocks = _fit(width, vec, target)
    warps = max(4, t // 32)
    rows = warps * 32 // t
    while rows * block * blocks * 2 <= target * warps * 32:
        rows *= 2
    if not Geometry.of(call).rows_are_contiguous:
        rows = max(rows, 32)
    return Plan(rows, block, blocks, warps, 3, max(1, 12 // warps))


def candidates(call: Call) -> list[Plan]:
    return [built_in(call)]


def plan_for(call: Call) -> Plan:
    return built_in(call)
