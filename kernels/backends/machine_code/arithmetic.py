"""A kernel's arithmetic share: the least time of its instructions, over the time of its bytes at copy speed.

It is a lower bound. It knows nothing of waits on memory, barriers, or results whose latency the compiler can't encode.
"""

import collections
from collections.abc import Sequence

from fusednorm.kernels.backends.machine_code.sass import Instruction
from fusednorm.kernels.ir.device import Gpu
from fusednorm.kernels.ir.gpus import model_of

_SCHEDULERS, _WARP = 4, 32  # Each scheduler of an SM issues one warp's instruction a clock.
# The lanes that each pipe of an SM runs in a clock.
_LANES = {"issue": _SCHEDULERS * _WARP, "float": 128, "integer": 64, "shuffle": 32, "special": 16, "double": 2}
_OTHER_LANES = {80: {"float": 64, "double": 32}, 90: {"double": 64}, 100: {"double": 64}}  # By compute capability.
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


def least_share(instructions: float, nbytes: float, gpu: Gpu) -> float:
    """The share of a kernel that issues so many instructions, summed over its threads, and moves so many bytes."""
    return instructions / _LANES["issue"] / (nbytes / model_of(gpu).bytes_per_sm_clock)


def shares(path: Sequence[Instruction], bytes_per_thread: float, warps_per_sm: int, gpu: Gpu) -> dict[str, float]:
    """The share of each limit, if a thread moves so many bytes on that path. Bandwidth is counted by the SM."""
    available = _LANES | _OTHER_LANES.get(gpu.compute_capability, {})
    lanes = collections.Counter(dict.fromkeys(available, 0) | {"issue": len(path)})
    for pipe, count in filter(None, (_PIPES.get(each.opcode) for each in path)):
        lanes[pipe] += count
    clocks = {pipe: count / available[pipe] for pipe, count in lanes.items()}
    clocks["waits"] = sum(each.wait for each in path) / (warps_per_sm * _WARP)  # Other warps run meanwhile.
    of_bytes = bytes_per_thread / model_of(gpu).bytes_per_sm_clock
    return {limit: count / of_bytes for limit, count in clocks.items()}
