"""Occupancy, loads in flight, access widths and instruction counts, worked out from a compiled kernel."""

import collections
import dataclasses
import math

from fusednorm.kernels.backends.machine_code import arithmetic, sass
from fusednorm.kernels.ir.device import Gpu

_REGISTERS_PER_SM = 65536
_RESERVED_SHARED_BYTES = 1024  # Per program.
_ACCESS_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16, "256": 32}


@dataclasses.dataclass(frozen=True)
class CompiledKernel:
    name: str
    sass: str  # The disassembly.
    registers: int  # Per thread.
    spilled_bytes: int  # The stack frame, per thread.
    shared_bytes: int  # Per program.
    threads: int  # Per program.
    programs: int
    bytes_in_flight: int  # The activation loads that one program has outstanding while it waits.
    tile_elements: int  # The elements, padding too, that a program covers in one pass over its code.
    lanes_used: float  # The share of those that lie inside a row.
    elements: int  # That all of the programs cover.
    moved_bytes: int  # Of the launch's inputs and outputs.


@dataclasses.dataclass(frozen=True)
class KernelStats:
    programs_per_sm: int  # That fit at once, and that the grid has.
    occupancy: float
    bytes_in_flight_per_sm: int
    loads: dict[int, int]  # Instructions on global memory, by bytes a thread. Parameters count too.
    stores: dict[int, int]
    instructions_per_element: float  # On the usual path through the code.
    commonest_opcodes: dict[str, float]  # On that path, for each element.
    shares: dict[str, float]  # Of the time of its bytes: for issue slots, each pipe, and encoded waits.
    arithmetic_share: float  # The largest of those.


def resident_programs(kernel: CompiledKernel, gpu: Gpu) -> int:
    warps = kernel.threads // 32
    # Each quarter of an SM has its own registers, given out 256 at a time.
    warps_by_registers = _REGISTERS_PER_SM // 4 // (math.ceil(kernel.registers / 8) * 256) * 4
    return min(
        min(gpu.warps_per_sm, warps_by_registers) // warps,
        (gpu.shared_memory + _RESERVED_SHARED_BYTES) // (kernel.shared_bytes + _RESERVED_SHARED_BYTES),
        32 if gpu.warps_per_sm == 64 else 16,
    )


def _accesses(code: list[sass.Instruction], opcodes: tuple[str, ...], bulk: tuple[str, ...]) -> dict[int, int]:
    widths = [
        16 if each.opcode in bulk else next((_ACCESS_BYTES[m] for m in each.modifiers if m in _ACCESS_BYTES), 4)
        for each in code
        if each.opcode in opcodes + bulk
    ]
    return dict(sorted(collections.Counter(widths).items()))


def analyse(kernel: CompiledKernel, gpu: Gpu) -> KernelStats:
    code = sass.instructions(kernel.sass)
    path, per_thread = sass.usual_path(code), kernel.tile_elements * kernel.lanes_used / kernel.threads
    programs = min(resident_programs(kernel, gpu), math.ceil(kernel.programs / gpu.sm_count))
    warps = programs * kernel.threads // 32
    shares = arithmetic.shares(path, per_thread * kernel.moved_bytes / kernel.elements, warps, gpu)
    opcodes = collections.Counter(each.opcode for each in path)
    return KernelStats(
        programs_per_sm=programs,
        occupancy=warps / gpu.warps_per_sm,
        bytes_in_flight_per_sm=programs * kernel.bytes_in_flight,
        loads=_accesses(code, sass.LOADS, sass.BULK_LOADS),
        stores=_accesses(code, sass.STORES, sass.BULK_STORES),
        instructions_per_element=len(path) / per_thread,
        commonest_opcodes={opcode: round(count / per_thread, 2) for opcode, count in opcodes.most_common(8)},
        shares={limit: round(share, 3) for limit, share in shares.items()},
        arithmetic_share=max(shares.values()),
    )
