"""Occupancy, loads in flight, access widths and instruction counts, worked out from a compiled kernel."""

import collections
import dataclasses
import math
import re

from fusednorm.kernels.ops.device import Gpu

_REGISTERS_PER_SM = 65536
_RESERVED_SHARED_BYTES = 1024  # Per program.
_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)")
_ACCESS_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16, "256": 32}
_LOADS, _STORES = ("LDG", "LD", "LDGSTS"), ("STG", "ST")
_BULK_LOADS, _BULK_STORES = ("UTMALDG", "UBLKCP"), ("UTMASTG",)  # They move multiples of 16 bytes.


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


@dataclasses.dataclass(frozen=True)
class KernelStats:
    programs_per_sm: int  # That fit at once, and that the grid has.
    occupancy: float
    bytes_in_flight_per_sm: int
    loads: dict[int, int]  # Instructions on global memory, by bytes a thread. Parameters count too.
    stores: dict[int, int]
    instructions_per_element: float  # On the usual path through the code.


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


def _usual_path(sass: str) -> int:
    """The instructions in the loops over global memory, or with no such loop in the whole kernel.

    Loops that touch no global memory repeat the sums on rows far from zero, or wait. They count only if the first
    round of sums is in one.
    """
    labels: dict[str, int] = {}
    opcodes: list[str] = []
    loops: list[range] = []
    for line in sass.splitlines():
        if label := re.match(r"(\.L_\w+):", line):
            labels[label[1]] = len(opcodes)
        elif (instruction := _INSTRUCTION.search(line)) and instruction[1] != "NOP":
            opcodes.append(instruction[1].split(".")[0])
            target = re.search(r"BRA.*\((\.L_\w+)\)", line)
            # Code after the last EXIT is out of line, and its jumps back are returns.
            if target and target[1] in labels and "EXIT" not in opcodes[labels[target[1]] :]:
                loops.append(range(labels[target[1]], len(opcodes)))
    accesses = {i for i, opcode in enumerate(opcodes) if opcode in _LOADS + _STORES + _BULK_LOADS + _BULK_STORES}
    streaming = {i for loop in loops if accesses.intersection(loop) for i in loop}
    rare = {i for loop in loops if not accesses.intersection(loop) for i in loop}
    path = streaming or set(range(len(opcodes)))
    sums_elsewhere = any(opcodes[i] == "SHFL" for i in path - rare)
    return len(path - rare if sums_elsewhere else path)


def analyse(kernel: CompiledKernel, gpu: Gpu) -> KernelStats:
    instructions = [name.split(".") for name in _INSTRUCTION.findall(kernel.sass) if name != "NOP"]
    programs = min(resident_programs(kernel, gpu), math.ceil(kernel.programs / gpu.sm_count))
    return KernelStats(
        programs_per_sm=programs,
        occupancy=programs * kernel.threads / 32 / gpu.warps_per_sm,
        bytes_in_flight_per_sm=programs * kernel.bytes_in_flight,
        loads=_accesses(instructions, _LOADS, _BULK_LOADS),
        stores=_accesses(instructions, _STORES, _BULK_STORES),
        instructions_per_element=_usual_path(kernel.sass) * kernel.threads / (kernel.tile_elements * kernel.lanes_used),
    )
