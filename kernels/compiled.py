"""A compiled kernel, as a back end reports it for `fusednorm-bench cost`."""

import dataclasses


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
