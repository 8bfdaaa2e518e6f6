"""Tile plans: pure functions of a call's width, layout, dtypes and GPU.

The thresholds come from the registers, spills and instructions of compiled kernels, as `fusednorm-bench cost` reports
them. Where the normalized axes are the last, no plan depends on the number of rows, so neither do a row's bits.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from fusednorm.kernels.ops.spec import Call, next_power_of_two
from fusednorm.kernels.planning.geometry import Geometry
from fusednorm.kernels.planning.tuning import choose_plan

_ACCESS_BYTES = 16
_CACHE_LINE_THREADS = 8  # So many accesses fill a cache line.
_STRIDED_THREADS = 4  # So many fill the 64 bytes that HBM transfers at a time.
_LEAST_THREADS = 128  # A warp for each of an SM's four schedulers.
_LEAST_LANES_USED = 0.85
_MOST_BLOCKS = 16  # More compile slowly, and make long chains of native sums.
# What others measured to be fastest on an H100, each up to a width.
_QUACK_PROGRAMS_PER_SM = {256: 16, 1024: 8, 2048: 4, 4096: 2, 8192: 1}
_HELION_WARPS = {1536: 4, 7168: 8, math.inf: 16}
_TOKAMAX_TILE_ROWS = {"forward": (8,), "backward": (32, 64)}  # At width 128, on 4 warps.


@dataclasses.dataclass(frozen=True)
class Plan:
    tile_rows: int
    block: int  # Columns in each of the tile's blocks.
    blocks: int
    warps: int
    stages: int = 1  # Of the backward's loop: the loads of `stages - 1` tiles wait in shared memory.
    programs_per_sm: int = 1  # Of the backward.
    recompute: int = 0  # 1 makes the backward spend 4 instructions an element to save registers.
    evict: int = 0  # 1 makes the forward tell the caches which of its inputs it won't read again.

    @property
    def segment(self) -> int:
        return self.block * self.blocks

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def elements_per_thread(self) -> float:
        return self.tile_rows * self.segment / self.threads

    @property
    def has_spare_registers(self) -> bool:
        return self.warps <= 8 and self.elements_per_thread <= 40

    def lanes_used(self, width: int) -> float:
        return width / (math.ceil(width / self.segment) * self.segment)


def _at_width(choices: Mapping[Any, int], width: int) -> int:
    return next(choice for widest, choice in choices.items() if width <= widest)


class _Planner:
    def __init__(self, call: Call) -> None:
        self.call, self.geometry = call, Geometry.of(call)
        self.backward = call.kind == "backward"
        self.contiguous = self.geometry.rows_are_contiguous
        self.sizes = {name: tensor.dtype.itemsize for name, tensor in call.tensors.items()}
        self.by_row = {name for name, tensor in call.tensors.items() if self.geometry.varies_by_row(tensor.shape)}
        self.partial_sums = sum(t.is_parameter and t.name not in self.by_row for t in call.results)
        self.vector = _ACCESS_BYTES // min(t.dtype.itemsize for t in call.tensors.values() if not t.is_parameter)
        self.most_rows, alignment = self.geometry.row_class or (0, call.width)
        self.aligned = alignment % self.vector == 0
        self.streamed = [t for t in call.operands if not t.is_parameter or t.name in self.by_row]
        self.word = call.spec.compute_dtype.itemsize // 4  # Registers for a number.
        # Eight warps is the most that leaves each thread 255 registers, which the backward's partial sums need.
        self.most_threads = 256 if self.backward else 512
        # Fewer spread each row's shuffles over too little work, and more leave too few warps to hide them.
        self.usual_elements = (24 if self.backward else 32) // self.word
        if not self.backward and sum(not t.is_parameter for t in call.operands) > 1 and call.gpu.warps_per_sm < 64:
            self.usual_elements //= 2  # Here ptxas would spill a little of two inputs to fit another program.

    def fits(self, plan: Plan) -> bool:
        """Whether what a thread holds while the sums are exchanged leaves room for addresses and temporaries."""
        if self.backward:
            x_dy_and_g = (self.sizes["x"] + self.sizes["dy"]) / 4 if plan.recompute else 3 * self.word
            held = (
                x_dy_and_g + (1 + self.partial_sums) * self.word + (plan.stages == 1) * self.sizes.get("dtotal", 0) / 4
            )
            # LayerNorm's extra sums leave no room for another input, or for masks on both rows and columns.
            two_masks = plan.tile_rows > 1 and plan.segment != self.call.width
            budget = 184.0 if self.call.spec.center and ("dtotal" in self.sizes or two_masks) else 192.0
        else:
            held = self.word + sum(t.dtype.itemsize for t in self.streamed if t.is_parameter) / 4
            budget = 48 if plan.warps == 16 else 160
        if not (self.aligned and self.contiguous):
            budget *= 0.7  # Every element has a register of its own, or every thread the statistics of several rows.
        return held * plan.elements_per_thread <= budget

    def tile(self, row_threads: int, elements: int) -> Plan:
        """`row_threads` on each row, with as many blocks as the width takes, and rows for about `elements` a thread."""
        width = self.call.width
        if self.contiguous:
            block = min(row_threads * self.vector, next_power_of_two(width))
            threads = max(_LEAST_THREADS, row_threads)
            rows = threads * self.vector // block
        else:  # Here a thread's 16 bytes run across rows.
            rows = min(_STRIDED_THREADS * self.vector, self.most_rows)
            block = min(row_threads * max(1, self.vector // rows), next_power_of_two(width))
            threads = max(_LEAST_THREADS, block * rows // self.vector)
        blocks = math.ceil(width / block)
        while 2 * rows * block * blocks <= elements * threads and (self.contiguous or rows < self.most_rows):
            rows *= 2
        return Plan(rows, block, blocks, threads // 32)

    def pipelined(self, plan: Plan) -> Plan:
        """Fills in how the backward's loop runs."""
        if not self.backward:
            return plan
        if plan.tile_rows == 1 and plan.warps == 4 and self.partial_sums * plan.segment > 8192:
            # Two programs on an SM would write partial sums worth over 6% of a 64 MB step. One adds its two first.
            plan = dataclasses.replace(plan, tile_rows=2, warps=8)
        # As many threads as are sure to fit, if ptxas gives each up to 128, 168 or 255 registers.
        load = plan.elements_per_thread * self.word if self.contiguous else math.inf
        programs = max(1, (512 if load <= 8 else 384 if load <= 16 else 256) // plan.threads)
        tile_bytes = plan.tile_rows * plan.segment * sum(t.dtype.itemsize for t in self.streamed)
        # Three times bandwidth x latency, which is 16 KiB an SM on an H100, less on an A100 and twice that on a B200.
        wanted = (96 if self.call.gpu.compute_capability in (100, 103) else 48) * 1024
        buffers = min(1 + math.ceil(wanted / (programs * tile_bytes)), 8)  # One is in use while the others fill.
        scratch = 2048 + plan.tile_rows * plan.block * 4 * self.word  # For reductions, and a block's change of layout.
        buffers = min(buffers, (self.call.gpu.shared_memory // programs - scratch) // tile_bytes)
        # Asynchronous copies need aligned addresses, and a single buffer overlaps nothing.
        stages = buffers + 1 if self.aligned and buffers > 1 else 1
        plan = dataclasses.replace(plan, stages=stages, programs_per_sm=programs)
        return dataclasses.replace(plan, recompute=int(self.aligned and not self.fits(plan)))

    def resident(self, elements: int) -> Iterator[Plan]:
        """The plans that hold whole rows in registers."""
        for power in range(self.most_threads.bit_length()):
            plan = self.pipelined(self.tile(1 << power, elements))
            fills_threads = plan.blocks == 1 or plan.tile_rows * plan.block >= plan.threads * self.vector
            if plan.threads <= self.most_threads and plan.blocks <= _MOST_BLOCKS and fills_threads and self.fits(plan):
                yield plan

    def looped(self, threads: int, blocks: int) -> Plan:
        one_block = self.tile(threads if self.contiguous else threads // _STRIDED_THREADS, 0)
        return self.pipelined(dataclasses.replace(one_block, blocks=blocks))

    def shortcomings(self, plan: Plan) -> tuple[float, ...]:
        """The worst first."""
        lanes_used = plan.lanes_used(self.call.width)
        splits_lines = self.contiguous and plan.blocks > 1 and plan.block < _CACHE_LINE_THREADS * self.vector
        unusual = abs(math.log(plan.elements_per_thread / self.usual_elements))
        # Small programs wait less at barriers, and with one row for each thread no parameter is loaded twice.
        return max(0, _LEAST_LANES_USED - lanes_used), splits_lines, unusual, plan.warps, -lanes_used, -plan.blocks

    def best(self) -> Plan:
        if resident := list(self.resident(self.usual_elements)):
            return min(resident, key=self.shortcomings)
        # Few large programs keep the forward's rows in L2 for their second reading.
        return self.looped(128, 2 if self.contiguous else 4) if self.backward else self.looped(512, 2)

    def published(self) -> Iterator[Plan]:
        """Other libraries' choices, fitted to these kernels."""
        width, best = self.call.width, self.best()
        if not self.backward:
            yield dataclasses.replace(best, evict=1)
        if not self.contiguous:
            return
        if 64 < width <= 128:
            yield from (self.pipelined(Plan(rows, 128, 1, 4)) for rows in _TOKAMAX_TILE_ROWS[self.call.kind])
        if self.backward and width <= max(_QUACK_PROGRAMS_PER_SM):
            programs = _at_width(_QUACK_PROGRAMS_PER_SM, width)
            # With the built-in tile, and with the one that needs the fewest registers and so lets most of them in.
            for plan in (best, min(self.resident(self.vector), key=lambda p: p.elements_per_thread, default=best)):
                yield dataclasses.replace(plan, programs_per_sm=programs, stages=min(plan.stages, 3))  # Two buffers.
        if not self.backward and 2 * width >= _LEAST_THREADS * self.vector:  # Narrower rows leave loads too small.
            warps = _at_width(_HELION_WARPS, width)
            block = min(32 * warps * self.vector, next_power_of_two(width))
            if self.fits(plan := Plan(1, block, math.ceil(width / block), warps)):
                yield plan

    def alternatives(self) -> Iterator[Plan]:
        best = self.best()
        if self.backward:
            yield dataclasses.replace(best, stages=min(best.stages, 3), programs_per_sm=best.programs_per_sm + 1)
            yield dataclasses.replace(best, stages=1, programs_per_sm=2 * best.programs_per_sm)
            yield dataclasses.replace(best, recompute=1 - best.recompute)
        for elements in (self.vector, self.usual_elements, 8 * self.vector):
            yield from sorted(self.resident(elements), key=self.shortcomings)[:4]
        if best.segment < self.call.width:
            yield from (self.looped(threads, blocks) for threads in (128, 256, self.most_threads) for blocks in (1, 2))


def candidates(call: Call) -> Iterator[Plan]:
    """The built-in plan, then others worth timing."""
    planner = _Planner(call)
    return itertools.chain([planner.best()], planner.published(), planner.alternatives())


def plan_for(call: Call) -> Plan:
    return choose_plan("triton", call, candidates(call))
