"""`mma`, and how a warp's registers hold 16 rows of a matrix, which `wgmma` shares.

A matrix is cut into blocks of 8 by 8. Lane i has elements 2i and 2i + 1 of each, and blocks go down before across.
"""

import numpy as np

from tests.machine_code.arithmetic import TYPES
from tests.machine_code.instructions import Needs, decodes
from tests.machine_code.memory import WARP
from tests.machine_code.ptx import names


def _registers(ptx, operand, dtype):
    sources = [ptx.source(name, dtype) for name in names(operand)]
    return lambda registers: np.array([read(registers) for read in sources])


def factor(ptx, operand, kind, rows=16):
    """A function from the registers to each warp's `rows` by 16 matrix."""
    read, warps = _registers(ptx, operand, np.uint32), ptx.threads // WARP

    def matrices(registers):
        blocks = read(registers).view(TYPES[kind]).reshape(2, rows // 8, warps, 8, 8)
        return blocks.transpose(2, 1, 3, 0, 4).reshape(warps, rows, 16)

    return matrices


def accumulator(ptx, operand):
    """A function from the registers to each warp's 16 rows of f32."""
    read, warps = _registers(ptx, operand, np.float32), ptx.threads // WARP
    return lambda registers: (
        read(registers).reshape(-1, 2, 2, warps, 8, 4).transpose(3, 1, 4, 0, 5, 2).reshape(warps, 16, -1)
    )


def put_accumulator(program, outs, matrices, active):
    by_register = matrices.reshape(active.size // WARP, 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4)
    for out, value in zip(outs, by_register.reshape(-1, active.size), strict=True):
        program.put(out, value, active)


def multiply_add(a, b, c):
    """Both factors have K last. The 16 exact products and `c` are added in f64, and rounded once to the nearest f32.

    The manual leaves the order and the rounding open.
    """
    return (a.astype(np.float64) @ b.astype(np.float64).swapaxes(1, 2) + c).astype(np.float32)


@decodes(r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(b?f16)\.\1\.f32", Needs.WARP)
def _multiply(ptx, kind, outs, a, b, c):
    outs, sources = names(outs), (factor(ptx, a, kind), factor(ptx, b, kind, rows=8), accumulator(ptx, c))

    def execute(program, active):
        put_accumulator(program, outs, multiply_add(*[read(program.registers) for read in sources]), active)

    return execute
