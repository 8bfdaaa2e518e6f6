"""How a call is cut into programs, tiles and chunks. Pure functions of the call: nothing here needs Mosaic GPU.

A program is one warpgroup. It works through tiles of whole rows, and each tile in chunks of columns. Mosaic GPU has no
masked accesses, so nothing overhangs an array: the last tile and the last chunk step back to overlap the one before.
"""

import dataclasses
import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from fusednorm.kernels.backends.planning.geometry import Geometry
from fusednorm.kernels.backends.planning.tuning import choose_plan
from fusednorm.kernels.ir.operands import Operand
from fusednorm.kernels.ir.spec import Call

THREADS = 128
# Eight threads of 16 bytes fill a 128-byte cache line.
_THREADS_PER_ROW = (8, 16, 32, 64, 128)
# Four 16-byte loads of bf16 a thread: 8 KiB in flight for each program, at few enough registers for five on an SM.
_TILE_VALUES = 32
# Past this the forward spills.
_MOST_ROW_VALUES = 128
# Below this, fewer threads to a row are worth their extra registers.
_LEAST_LANES_USED = 0.85
# A row's values that a thread works on at once. With 32 each of the scale and the bias, the forward at width 768 took
# 84 registers instead of 72, which left only 30 KiB in flight on an SM.
_CHUNK_VALUES = 16
# Each chunk's stores end in a barrier, so a backward whose running sums take no more than this doubles its chunks.
_ROOMY_REGISTERS = 64
# Of a thread's 255 registers, those that may hold running sums. The rest of the backward takes about 100.
_SUM_REGISTERS = 144
# Where a row lies within a warp, no barrier keeps its loads from being issued early, and width 1664 spilled with more.
_SUM_REGISTERS_IN_A_WARP = 104
# Two programs fit on an SM whatever registers they take, so none of a persistent grid waits for a second wave.
_PROGRAMS_PER_SM = 2
# Twice the 32 KiB that hides an H100's latency, for programs that have just emptied a stage. It leaves L1 room for
# the scale.
_STAGED_KIB = 96
# Reached only by tiles of a few rows, where there is little to gain.
_MOST_STAGES = 8
# Partial sums are written and read back. This share of the backward's bytes is 3.6% of a training step's.
_PARTIAL_SUM_SHARE = 0.06
# Barriers, the scratch of Mosaic GPU's reductions, the alignment of buffers, and what CUDA keeps for itself.
_OTHER_SHARED_BYTES = 8 * 1024
# The copy engine's limit on each side of a tile that is not one run of memory.
_WIDEST_STRIDED_COPY = 256


@dataclasses.dataclass(frozen=True)
class Plan:
    """The tunable choices. None depends on the row count, and only the first affects a row's bits."""

    threads_per_row: int
    tile_values: int  # For each thread. Narrow rows are stacked until a tile has this many.
    programs_per_sm: int = 0  # At most. 0 gives each tile its own program.
    staged_kib: int = 0  # Shared memory on each SM for tiles that are copied in ahead of their turn.


class Chunk(NamedTuple):
    start: int
    size: int
    overlap: int = 0  # Its first columns belong to the chunk before, too.


def _vector(call: Call) -> int:
    """The elements in a thread's access, so that the narrowest activation moves 16 bytes at a time."""
    return 16 // min(t.dtype.itemsize for t in call.tensors.values() if t.is_activation)


def _row_values(call: Call, threads: int) -> int:
    return math.ceil(call.width / (threads * _vector(call))) * _vector(call)


def _thread_choices(call: Call) -> list[int]:
    """The threads that may share a row, the best first."""
    usable = [
        threads
        for threads in _THREADS_PER_ROW
        if threads * _vector(call) <= call.width and _row_values(call, threads) <= _MOST_ROW_VALUES
    ]

    def cost(threads: int) -> tuple[bool, int, int]:
        values = _row_values(call, threads)
        # Fewer threads need fewer shuffles, and within a warp no barrier.
        return call.width < _LEAST_LANES_USED * values * threads, max(values, _TILE_VALUES), threads

    return sorted(usable, key=cost)


def candidates(call: Call) -> Iterator[Plan]:
    """The built-in plan, then those that differ from it in one choice."""
    threads, *other_threads = _thread_choices(call)
    built_in = Plan(threads, _TILE_VALUES)
    changes = [{"threads_per_row": other} for other in other_threads if _row_values(call, other) <= 64][:2]
    changes += [{"tile_values": n} for n in (16, 64) if 2 * _row_values(call, threads) <= max(n, _TILE_VALUES)]
    if call.kind == "backward":
        has_copy_engine = call.gpu.compute_capability >= 90
        built_in = Plan(threads, _TILE_VALUES, _PROGRAMS_PER_SM, _STAGED_KIB if has_copy_engine else 0)
        changes += [{"programs_per_sm": count} for count in (1, 3, 4)]
        changes += [{"staged_kib": kib} for kib in (0, 48, 192) if has_copy_engine]
    return (dataclasses.replace(built_in, **change) for change in ({}, *changes))


def schedule(call: Call) -> "Schedule":
    return Schedule(call, choose_plan("pallas", call, candidates(call)))


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A plan fitted to one call's rows and GPU."""

    call: Call
    plan: Plan

    @cached_property
    def geometry(self) -> Geometry:
        return Geometry.of(self.call)

    @cached_property
    def vector(self) -> int:
        return _vector(self.call)

    @cached_property
    def row_values(self) -> int:
        """How many of a row's values each of its threads holds."""
        return _row_values(self.call, self.plan.threads_per_row)

    @property
    def strip(self) -> int:
        """The columns that a row's threads cover with one access each."""
        return self.plan.threads_per_row * self.vector

    @property
    def padded_width(self) -> int:
        return self.row_values * self.plan.threads_per_row

    @cached_property
    def tile_rows(self) -> int:
        """The rows in a tile: a power of two, and never more than there are."""
        wanted = THREADS // self.plan.threads_per_row * max(1, self.plan.tile_values // self.row_values)
        return 1 << (min(wanted, self.geometry.rows).bit_length() - 1)

    @property
    def tile_values(self) -> int:
        return self.row_values * max(1, self.tile_rows * self.plan.threads_per_row // THREADS)

    @property
    def whole_tiles(self) -> int:
        return self.geometry.rows // self.tile_rows

    @property
    def is_ragged(self) -> bool:
        return self.geometry.rows % self.tile_rows != 0

    @cached_property
    def chunks(self) -> tuple[Chunk, ...]:
        is_roomy = self.call.kind == "backward" and self.tile_values * max(1, len(self.summed)) <= _ROOMY_REGISTERS
        size = self.plan.threads_per_row * _CHUNK_VALUES * (2 if is_roomy else 1)
        width = self.call.width
        whole = width - width % self.strip
        chunks = [Chunk(start, min(size, whole - start)) for start in range(0, whole, size)]
        if whole < width:
            chunks.append(Chunk(width - self.strip, self.strip, self.padded_width - width))
        return tuple(chunks)

    def by_row(self, tensor: Operand) -> bool:
        """Whether it has a row of its own for each of the call's. A single row counts, unless it is a parameter."""
        if self.geometry.rows == 1:
            return not tensor.is_parameter
        return self.geometry.varies_by_row(tensor.shape)

    @cached_property
    def summed(self) -> tuple[str, ...]:
        """The results that are sums over rows."""
        return tuple(t.name for t in self.call.results if self.geometry.rows > 1 and not self.by_row(t))

    @property
    def summed_in_shared(self) -> tuple[str, ...]:
        registers = _SUM_REGISTERS_IN_A_WARP if self.plan.threads_per_row <= 32 else _SUM_REGISTERS
        return self.summed[registers // self.tile_values :]

    @property
    def folds_rows(self) -> bool:
        """Whether the running sums have several rows, to be added up through shared memory at the end."""
        return self.tile_rows > 1 and bool(self.summed)

    @cached_property
    def staged(self) -> tuple[Operand, ...]:
        """The operands that go through shared memory, if there are `stages`."""

        def can_copy(tensor: Operand) -> bool:
            is_one_run = self.tile_rows == 1 or self.geometry.strides(tensor).row == self.call.width
            return is_one_run or self.call.width <= _WIDEST_STRIDED_COPY

        return tuple(t for t in self.call.operands if self.plan.staged_kib and self.by_row(t) and can_copy(t))

    @property
    def stage_bytes(self) -> int:
        return sum(self.tile_rows * self.call.width * t.dtype.itemsize for t in self.staged)

    @property
    def _unstaged_bytes(self) -> int:
        sums = len(self.summed_in_shared) + self.folds_rows
        return sums * self.tile_rows * self.padded_width * 4 + _OTHER_SHARED_BYTES

    @cached_property
    def _resident(self) -> int:
        """Programs on each SM. Each should have a stage to work on and one on its way."""
        fit = self.call.gpu.shared_memory // (self._unstaged_bytes + 2 * self.stage_bytes)
        count = min(self.plan.programs_per_sm, fit)
        if self.summed:
            partial_sums = 2 * len(self.summed) * self.call.width * 4 * self.call.gpu.sm_count
            moved = sum(t.nbytes for t in self.call.tensors.values())
            count = min(count, int(_PARTIAL_SUM_SHARE * moved / partial_sums))
        return max(count, 1)

    @cached_property
    def programs_per_group(self) -> int:
        if not self.plan.programs_per_sm:
            return self.whole_tiles
        share = self._resident * self.call.persistent_sms // math.prod(self.geometry.groups)
        return max(1, min(share, self.whole_tiles))

    @property
    def programs(self) -> int:
        return math.prod(self.geometry.groups) * self.programs_per_group

    @property
    def most_tiles(self) -> int:
        """The most tiles that any one program takes."""
        even, left = divmod(self.whole_tiles, self.programs_per_group)
        return even + bool(left or self.is_ragged)

    @cached_property
    def stages(self) -> int:
        if not self.staged:
            return 0
        wanted = max(2, self.plan.staged_kib * 1024 // (self._resident * self.stage_bytes))
        fit = (self.call.gpu.shared_memory // self._resident - self._unstaged_bytes) // self.stage_bytes
        return max(0, min(wanted, fit, self.most_tiles, _MOST_STAGES))

    @property
    def shared_bytes(self) -> int:
        """An upper bound on a program's shared memory."""
        return self._unstaged_bytes + self.stages * self.stage_bytes
