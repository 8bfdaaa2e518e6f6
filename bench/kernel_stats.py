"""Occupancy, loads in flight, access widths and instruction counts, worked out from a compiled kernel."""

import collections
import dataclasses
import math
import re

from fusednorm.kernels.compiled import CompiledKernel
from fusednorm.kernels.device import Gpu

_REGISTERS_PER_SM = 65536
_RESERVED_SHARED_BYTES = 1024  # Per program.
_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)")
_ACCESS_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16, "256": 32}
_LOADS, _STORES = ("LDG", "LD", "LDGSTS"), ("STG", "ST")
_BULK_LOADS, _BULK_STORES = ("UTMALDG", "UBLKCP"), ("UTMASTG",)  # They move multiples of 16 bytes.


@dataclasses.dataclass(frozen=True)
class KernelStats:
    programs_per_sm: int  # That fit at once, and that the grid has.
    occupancy: float
    bytes_in_flight_per_sm: int
    loads: dict[int, int]  # Instructions on global memory, by bytes a thread. Parameters count too.
    stores: dict[int, int]
    instructions_per_element: float  # Of the whole code, rare paths and set-up included, so an upper bound.


def resident_programs(kernel: CompiledKernel, gpu: Gpu) -> int:
    warps = kernel.threads // 32
    # Each quarter of an SM has its own registers, given out 256 at a time.
    warps_by_registers = _REGISTERS_PER_SM // 4 // (math.ceil(kernel.registers / 8) * 256) * 4
    return min(
        min(gpu.warps_per_sm, warps_by_registers) // warps,
        (gpu.shared_memory + _RESERVED_SHARED_BYTES) // (kernel.shared_bytes + _RESERVED_SHARED_BYTES),
        32 if gpu.warps_per_sm == 64 else 16,
    )


def _accesses(instructions: list[list[str]], opcodes: tuple[str, ...], bulk: tuple[str, ...]) -> dict[int, int]:
    widths = [
        16 if opcode in bulk else next((_ACCESS_BYTES[m] for m in modifiers if m in _ACCESS_BYTES), 4)
        for opcode, *modifiers in instructions
        if opcode in opcodes + bulk
    ]
    return dict(sorted(collections.Counter(widths).items()))


def analyse(kernel: CompiledKernel, gpu: Gpu) -> KernelStats:
    instructions = [name.split(".") for name in _INSTRUCTION.findall(kernel.sass) if name != "NOP"]
    programs = min(resident_programs(kernel, gpu), math.ceil(kernel.programs / gpu.sm_count))
    return KernelStats(
        programs_per_sm=programs,
        occupancy=programs * kernel.threads / 32 / gpu.warps_per_sm,
        bytes_in_flight_per_sm=programs * kernel.bytes_in_flight,
        loads=_accesses(instructions, _LOADS, _BULK_LOADS),
        stores=_accesses(instructions, _STORES, _BULK_STORES),
        instructions_per_element=len(instructions) * kernel.threads / (kernel.tile_elements * kernel.lanes_used),
    )
