"""Tile plans: pure functions of a call's width, layout, dtypes and GPU.

The thresholds come from the registers, spills and instructions of compiled kernels, as `fusednorm-bench cost` reports
them. Where the normalized axes are the last, no plan depends on the number of rows, so neither do a row's bits.

Plans go by a formula as it was traced, and not by its cheapest form, so that a cheaper one leaves tuned plans valid.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from fusednorm.kernels.backends.planning import exchanges
from fusednorm.kernels.backends.planning.geometry import Geometry
from fusednorm.kernels.ir.operands import Operand
from fusednorm.kernels.ir.spec import Call, next_power_of_two
from fusednorm.kernels.ir.table import ELEMENTWISE
from fusednorm.kernels.ir.values import in_order, loaded_names

_ACCESS_BYTES = 16
_CACHE_LINE_THREADS = 8  # So many accesses fill a cache line.
_STRIDED_THREADS = 4  # So many fill the 64 bytes that HBM transfers at a time.
_LEAST_THREADS = 128  # A warp for each of an SM's four schedulers.
_LEAST_LANES_USED = 0.85
_STRIPS_PER_SM = 4
_MOST_BLOCKS = 16  # More compile slowly, and make long chains of native sums.
_MOST_COLUMNS = {"forward": 32, "backward": 16}  # In one access of each piece, if a row has many.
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


def can_recompute(operand: Operand) -> bool:
    return operand.is_activation and operand.dtype.name in ("bfloat16", "float16", "float32", "float64")


def vector_of(call: Call) -> int:
    """The columns of a piece that a thread takes at a time. An 8-bit array gets half an access, to save registers."""
    activations = [t for t in call.tensors.values() if t.is_activation] or [call.largest]
    vector = max(_ACCESS_BYTES // max(2, t.dtype.itemsize) // t.interleaved for t in activations)
    pieces = max(t.pieces // (t.layout.runs if t.layout else 1) for t in activations)
    return max(1, min(vector, next_power_of_two(_MOST_COLUMNS[call.kind] // pieces + 1) // 2))


def fewest_columns(call: Call) -> int:
    """The columns that a tile's block must have, to hold a whole block of a quantizer."""
    values = in_order(call.roots)
    return max([*(v.attribute for v in values if v.op == "block_max"), *(t.repeated for t in call.results)])


def can_hold_parameters(call: Call, plan: Plan) -> bool:
    """Whether the forward has the registers to load streamed parameters before its exchanges."""
    planner = _Planner(call)
    return planner.fits(plan, sum(t.column_bytes for t in planner.streamed if t.is_parameter) / 4)


def finishes_by_blocks(call: Call, plan: Plan) -> bool:
    """Whether a LayerNorm's forward must load its parameters a block at a time, for two programs to fit on an SM."""
    if not call.region.plain or call.kind != "forward" or {result.name for result in call.results} != {"y"}:
        return False
    return call.norm.center and plan.warps == 16 and plan.elements_per_thread >= 32 and plan.segment >= call.width


def spills_if_contracted(call: Call, plan: Plan, is_old_triton: bool) -> bool:
    """Whether ptxas would spill with fused multiply-adds.

    It does in the widest backward of `add_rms_norm`, and with Triton 3.6 in LayerNorm's too.
    """
    if not (call.region.plain and plan.recompute and "dscale" in call.tensors):
        return False
    if call.norm.center:
        return is_old_triton and plan.elements_per_thread >= 48
    return plan.elements_per_thread >= 64 and "dtotal" in call.tensors


class _Planner:
    def __init__(self, call: Call, by_role: bool = False) -> None:
        self.call, self.geometry, formula = call, Geometry.of(call), exchanges.of_call(call)
        self.backward = call.kind == "backward"
        self.contiguous = self.geometry.rows_are_contiguous
        self.vector, self.fewest_columns = vector_of(call), fewest_columns(call)
        self.most_rows, alignment = self.geometry.row_class or (0, call.width)
        self.aligned = alignment % self.vector == 0
        self.word = call.spec.compute_dtype.itemsize // 4  # Registers for a number.
        self.activations = [t for t in call.operands if t.is_activation]
        by_row = {t for t in call.tensors.values() if self.geometry.varies_by_row(t.shape) and not by_role}
        self.streamed = [t for t in call.operands if t.is_activation or t in by_row]
        self.partial_sums = sum(t.pieces for t in call.results if t.is_parameter and t not in by_row)
        self.is_centered = any(each.statistics and each.statistics.center for each in formula.exchanges)

        # Registers for each column of a piece, while the sums are exchanged.
        in_exchanges, names = loaded_names(formula.summed), {t.name for t in self.activations}
        derived = [sum(not self.backward or bool(loaded_names([v]) & names) for v in held) for held in formula.held()]
        self.derived = max([*derived, 3 if self.backward else 1]) * self.word
        self.packed = sum(t.column_bytes for t in self.activations if t.name in in_exchanges) / 4
        self.waiting = sum(t.column_bytes for t in self.activations if t.name not in in_exchanges) / 4
        self.shared = max(1, sum(t.pieces for t in call.operands if t.is_parameter)) * self.word
        # Transcendental functions need temporaries, of which the plain norms have next to none.
        self.is_costly = any(ELEMENTWISE[v.op].is_costly for v in in_order(formula.results) if v.op in ELEMENTWISE)
        # How much more a column takes than in a plain norm.
        gradients = sum(t.pieces for t in call.results if t.is_parameter)
        kept = self.derived + self.shared + gradients * self.word if self.backward else self.derived + self.waiting
        self.weight = max(1.0, kept / self.word / (6 if self.backward else 1))

        # Eight warps is the most that leaves each thread 255 registers, which the backward's partial sums need.
        self.most_threads = 256 if self.backward else 512
        # Fewer spread each row's shuffles over too little work, and more leave too few warps to hide them.
        self.usual_elements = max(self.vector, int((24 if self.backward else 32) / self.word / self.weight))
        if not self.backward and len(self.activations) > 1 and call.gpu.warps_per_sm < 64:
            self.usual_elements //= 2  # Here ptxas would spill a little of two inputs to fit another program.

    def fits(self, plan: Plan, extra: float = 0) -> bool:
        """Whether what a thread holds while the sums are exchanged leaves room for addresses and temporaries."""
        if self.backward:
            held = (self.packed if plan.recompute else self.derived) + self.shared + self.partial_sums * self.word
            held += self.waiting if plan.stages == 1 else 0
            # LayerNorm's extra sums leave no room for another input, or for masks on both rows and columns.
            two_masks = plan.tile_rows > 1 and plan.segment != self.call.width
            budget = 184.0 if self.is_centered and (self.waiting or two_masks) else 192.0
            if plan.recompute and not self.call.region.plain:  # It works all its values out again at once.
                budget *= 0.63 if self.is_costly else 0.72
        else:
            held, budget = self.derived + self.waiting + extra, 48 if plan.warps == 16 else 160
        if not (self.aligned and self.contiguous):
            budget *= 0.7  # Every element has a register of its own, or every thread the statistics of several rows.
        return held * plan.elements_per_thread <= budget * (0.95 if self.is_costly else 1)

    def tile(self, row_threads: int, elements: int, vector: int) -> Plan:
        """`row_threads` on each row, with as many blocks as the width takes, and rows for about `elements` a thread."""
        width = self.call.width
        if self.contiguous:
            block = min(row_threads * vector, next_power_of_two(width))
            threads = max(_LEAST_THREADS, row_threads)
            rows = threads * vector // block
        else:  # Here a thread's 16 bytes run across rows.
            rows = min(_STRIDED_THREADS * vector, self.most_rows)
            block = min(row_threads * max(1, vector // rows), next_power_of_two(width))
            threads = max(_LEAST_THREADS, block * rows // vector)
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
        load = plan.elements_per_thread * self.word * self.weight if self.contiguous else math.inf
        load *= 1.25 if self.is_costly else 1
        programs = max(1, (512 if load <= 8 else 384 if load <= 16 else 256) // plan.threads)
        plan = self.staged(dataclasses.replace(plan, programs_per_sm=programs))
        return dataclasses.replace(plan, recompute=int(self.aligned and not self.fits(plan)))

    def staged(self, plan: Plan) -> Plan:
        tile_bytes = plan.tile_rows * plan.segment * max(1, sum(t.column_bytes for t in self.streamed))
        # Three times bandwidth x latency, which is 16 KiB an SM on an H100, less on an A100 and twice that on a B200.
        wanted = (96 if self.call.gpu.compute_capability in (100, 103) else 48) * 1024
        # One is in use as the others fill.
        buffers = min(1 + math.ceil(wanted / (plan.programs_per_sm * tile_bytes)), 8)
        turns = max(t.interleaved for t in self.call.tensors.values())
        scratch = 2048 + plan.tile_rows * plan.block * turns * 4 * self.word  # For reductions, and changes of layout.
        buffers = min(buffers, (self.call.gpu.shared_memory // plan.programs_per_sm - scratch) // tile_bytes)
        # Asynchronous copies need aligned addresses, and a single buffer overlaps nothing.
        return dataclasses.replace(plan, stages=buffers + 1 if self.aligned and buffers > 1 else 1)

    def tiles(self, elements: int) -> Iterator[Plan]:
        """The tiles that suit the call. A merged backward holds so much that it may take half an access at a time."""
        halves = self.backward and self.contiguous and not self.call.region.plain and self.vector > 1
        vectors = (self.vector, self.vector // 2) if halves else (self.vector,)
        for vector, power in itertools.product(vectors, range(self.most_threads.bit_length())):
            tile = self.tile(1 << power, elements, vector)
            fills_threads = tile.blocks == 1 or tile.tile_rows * tile.block >= tile.threads * vector
            is_within_limits = tile.threads <= self.most_threads and tile.blocks <= _MOST_BLOCKS
            if is_within_limits and fills_threads and tile.block >= self.fewest_columns:
                yield tile

    def resident(self, elements: int) -> Iterator[Plan]:
        """The plans that hold whole rows in registers."""
        return filter(self.fits, map(self.pipelined, self.tiles(elements)))

    def looped(self, threads: int, blocks: int) -> Plan:
        one_block = self.tile(threads if self.contiguous else threads // _STRIDED_THREADS, 0, self.vector)
        return self.pipelined(dataclasses.replace(one_block, blocks=blocks))

    def shortcomings(self, plan: Plan) -> tuple[float, ...]:
        """A key that sorts better plans first. Its worst faults come first."""
        lanes_used = plan.lanes_used(self.call.width)
        splits_lines = self.contiguous and plan.blocks > 1 and plan.block < _CACHE_LINE_THREADS * self.vector
        redoes_much = bool(plan.recompute) and not self.call.region.plain  # A plain norm has little to work out again.
        is_narrow = self.contiguous and plan.tile_rows * plan.block < plan.threads * self.vector
        unusual = abs(math.log(plan.elements_per_thread / self.usual_elements))
        # Small programs wait less at barriers, and with one row for each thread no parameter is loaded twice.
        faults = max(0, _LEAST_LANES_USED - lanes_used), splits_lines, redoes_much, is_narrow
        return *faults, unusual, plan.warps, -lanes_used, -plan.blocks

    def best(self) -> Plan:
        """The built-in plan.

        How threads share a row sets the order of its sums. So that goes by the arrays' roles, and not by which of them
        vary by row: with one token, a per-sample scale looks per token.
        """
        by_role = _Planner(self.call, by_role=True)
        if tiles := [tile for tile in self.tiles(self.usual_elements) if by_role.fits(by_role.pipelined(tile))]:
            return self.pipelined(min(tiles, key=lambda tile: self.shortcomings(by_role.pipelined(tile))))
        # Few large programs keep the forward's rows in L2 for their second reading.
        blocks = max(1, int((2 if self.contiguous or not self.backward else 4) / self.weight))
        return self.looped(128 if self.backward else 512 if self.weight <= 4 else 256, blocks)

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
    if call.region.is_merged and planner.contiguous and not exchanges.of_call(call).exchanges:
        return (planner.staged(plan) for plan in in_strips(call, call.width, planner.weight > 1))
    others = itertools.chain(planner.published(), planner.alternatives())
    return itertools.chain([planner.best()], (plan for plan in others if plan.block >= planner.fewest_columns))


def in_strips(call: Call, width: int, holds_much: bool) -> Iterator[Plan]:
    """Plans for sums down the columns and none along the row: each program keeps to a narrow strip."""
    vector, most = vector_of(call), next_power_of_two(width)
    # Whole cache lines, and no masks where that can be.
    fewest = min(fewest_columns(call), _LEAST_THREADS * vector)
    blocks = sorted((min(max(n * vector, fewest), most) for n in (16, 8, 4)), key=lambda b: width % b != 0)
    accesses = (1, 2) if holds_much else (2, 1, 4)  # For each thread.
    for programs, warps, count, block in itertools.product((_STRIPS_PER_SM, 8), (4, 8), accesses, blocks[:2]):
        if warps == 4 or programs == _STRIPS_PER_SM:
            yield Plan(32 * warps * vector * count // block, block, 1, warps, programs_per_sm=programs * 4 // warps)


def across_columns(call: Call) -> Plan:
    """A plan for no sums along the row. It fills the GPU with segments, and so needs few partial sums."""
    vector = vector_of(call)
    threads = min(max(next_power_of_two(call.width // (4 * call.gpu.sm_count * vector) + 1), 16), _LEAST_THREADS)
    return staged(call, Plan(_LEAST_THREADS // threads, threads * vector, 1, _LEAST_THREADS // 32, programs_per_sm=2))


def for_few_rows(call: Call, plan: Plan) -> Plan:
    """The backward's plan where its partial sums would be a real share of its bytes. A row's bits don't change.

    Joining an SM's programs into one gives the fewest partial sums that keep every SM busy.
    """
    geometry, segments = Geometry.of(call), math.ceil(call.width / plan.segment)
    summed = sum(t.pieces for t in call.results if t.is_wide and geometry.sums_over_rows(t))
    programs = call.gpu.sm_count * plan.programs_per_sm // segments
    written = programs * summed * call.width * call.spec.compute_dtype.itemsize
    share = 2 * written / sum(t.nbytes for t in call.tensors.values())
    is_in_strips = call.region.is_merged and not exchanges.of_call(call).exchanges
    if share <= (0.03 if call.region.plain else 0.01) or geometry.row_class or is_in_strips:
        return plan
    if segments > 1:
        return across_columns(call) if all(t.pieces == 1 for t in call.tensors.values()) else plan
    factor = 1 << (min(plan.programs_per_sm, max(1, 8 // plan.warps)).bit_length() - 1)
    joined = dataclasses.replace(plan, tile_rows=plan.tile_rows * factor, warps=plan.warps * factor, programs_per_sm=1)
    planner = _Planner(call)
    fills_the_gpu = geometry.rows >= joined.tile_rows * call.gpu.sm_count
    return planner.staged(joined) if fills_the_gpu and planner.fits(joined) else plan


def built_in(call: Call) -> Plan:
    return _Planner(call).best()


def staged(call: Call, plan: Plan) -> Plan:
    return _Planner(call).staged(plan)


def with_fewer_registers(call: Call, plan: Plan) -> Iterator[Plan]:
    """Plans to try in turn, where that plan spills."""
    planner = _Planner(call)
    lighter = [each for each in planner.resident(planner.vector) if each.elements_per_thread < plan.elements_per_thread]
    yield from sorted(lighter, key=planner.shortcomings)[:1]
    if planner.backward and planner.aligned and not plan.recompute and plan.segment >= call.width:
        yield dataclasses.replace(plan, recompute=1)
    if (looped := planner.looped(128 if planner.backward else 256, 1)) != plan:
        yield looped
