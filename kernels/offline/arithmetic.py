"""A kernel's arithmetic share: the least time of its instructions, over the time of its bytes at copy speed.

It is a lower bound. It knows nothing of waits on memory, barriers, or results whose latency the compiler can't encode.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from fusednorm.kernels.offline.sass import Instruction
from fusednorm.kernels.ops.device import Gpu

_SCHEDULERS, _WARP = 4, 32  # Each scheduler of an SM issues one warp's instruction a clock.


class Rates(NamedTuple):
    clock: float  # The boost clock, in Hz.
    copy_speed: float  # Bytes a second for each SM, taken as 90% of the datasheet's. A partition gets its SMs' part.
    lanes: dict[str, int]  # Of each pipe in an SM, a clock.


_LANES = {"issue": _SCHEDULERS * _WARP, "float": 128, "integer": 64, "shuffle": 32, "special": 16, "double": 64}
RATES = {
    80: Rates(1.41e9, 1.83e12 / 108, _LANES | {"float": 64, "double": 32}),
    89: Rates(2.52e9, 0.78e12 / 142, _LANES | {"double": 2}),
    90: Rates(1.98e9, 3.0e12 / 132, _LANES),
    100: Rates(1.965e9, 7.2e12 / 148, _LANES),
}
# With the lanes that one thread's instruction takes. Any other opcode takes only its issue slot.
_PIPES = {
    opcode: (pipe, lanes)
    for pipe, lanes, opcodes in (
        ("float", 1, "FADD FMUL FFMA"),
        ("float", 2, "FADD2 FMUL2 FFMA2"),
        ("integer", 1, "IADD3 LOP3 SHF LEA PRMT SEL ISETP IMNMX VIMNMX FSEL FSET FSETP FMNMX FMNMX3 F2FP I2FP"),
        ("shuffle", 1, "SHFL"),
        ("special", 1, "MUFU F2F F2I I2F FRND"),
        ("double", 1, "DADD DMUL DFMA DSETP"),
    )
    for opcode in opcodes.split()
}


def shares(path: Sequence[Instruction], bytes_per_thread: float, warps_per_sm: int, gpu: Gpu) -> dict[str, float]:
    """By what limits it, for a thread that moves so many bytes on that path. Empty for a GPU with no known rates."""
    if (rates := RATES.get(gpu.compute_capability)) is None:
        return {}
    lanes = collections.Counter(dict.fromkeys(rates.lanes, 0) | {"issue": len(path)})
    for pipe, count in filter(None, (_PIPES.get(each.opcode) for each in path)):
        lanes[pipe] += count
    clocks = {pipe: count / rates.lanes[pipe] for pipe, count in lanes.items()}
    clocks["waits"] = sum(each.wait for each in path) / (warps_per_sm * _WARP)  # Other warps run meanwhile.
    of_bytes = bytes_per_thread / rates.copy_speed * rates.clock
    return {limit: count / of_bytes for limit, count in clocks.items()}
