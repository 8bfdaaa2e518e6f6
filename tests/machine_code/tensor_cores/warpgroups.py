"""`wgmma`. Its result is worked out at once, but until its wait nothing may use its registers or change its factors."""

from typing import NamedTuple

import numpy as np

from tests.machine_code.arithmetic import TYPES
from tests.machine_code.instructions import Needs, decodes
from tests.machine_code.memory import WARP, require
from tests.machine_code.ptx import names
from tests.machine_code.tensor_cores import descriptors, warps

_WARPS = 4  # In a warpgroup.


class _Multiplication(NamedTuple):
    accumulator: tuple[str, ...]  # Its length gives the shape.
    factor: tuple[str, ...]  # The registers of A, if it has any.
    reads: list[np.ndarray]  # Addresses in shared memory.


class _Fragments:
    """The registers of some multiplications."""

    def __init__(self, multiplications=()):
        self.accumulators, self.factors = {}, set()  # Each of the former with the length of its accumulator.
        for multiplication in multiplications:
            self.add(multiplication)

    def add(self, multiplication):
        self.accumulators |= dict.fromkeys(multiplication.accumulator, len(multiplication.accumulator))
        self.factors.update(multiplication.factor)

    def allows(self, multiplication):
        """Whether it uses these accumulators only as its own and in the same shape, which the GPU keeps in order."""
        accumulator, factor, _ = multiplication
        lengths = set(map(self.accumulators.get, accumulator))
        return lengths <= {None, len(accumulator)} and self.accumulators.keys().isdisjoint(factor)


class Warpgroups:
    """What a program has in flight. Each warpgroup has groups of its own, but compilers keep them all in step."""

    def __init__(self, shared):
        self._shared, self._groups = shared, [[]]
        self._in_flight, self._since_fence = _Fragments(), _Fragments()
        self._unfenced = None  # What other instructions have used since the last fence, once there has been one.

    def access(self, registers):
        """By any other instruction."""
        held = self._in_flight
        require(held.accumulators.keys().isdisjoint(registers), "uses the accumulator of a wgmma before its wait")
        require(held.factors.isdisjoint(registers), "uses the A registers of a wgmma before its wait")
        if self._unfenced is not None:
            self._unfenced |= registers

    def fence(self):
        self._unfenced, self._since_fence = set(), _Fragments()

    def start(self, multiplication):
        accumulator, factor, _ = multiplication
        require(self._unfenced is not None, "no wgmma.fence before the first wgmma")
        require(self._in_flight.allows(multiplication), "uses the accumulator of a wgmma before its wait")
        require(self._in_flight.factors.isdisjoint(accumulator), "uses the A registers of a wgmma before its wait")
        is_ordered = self._since_fence.allows(multiplication) and self._since_fence.factors.isdisjoint(accumulator)
        is_ordered &= self._unfenced.isdisjoint(accumulator + factor)
        require(is_ordered, "no wgmma.fence since its registers were used")
        self._groups[-1].append(multiplication)
        self._in_flight.add(multiplication)
        self._since_fence.add(multiplication)

    def commit_group(self):
        self._groups.append([])

    def wait_for_groups(self, pending):
        while len(self._groups) > pending + 1:
            for multiplication in self._groups.pop(0):
                for addresses in multiplication.reads:
                    self._shared.finish_read(addresses)
        self._in_flight = _Fragments(each for group in self._groups for each in group)

    def close(self):
        require(not any(self._groups), "a wgmma outlives its program")


def _registers(operands):
    return {name for operand in operands for name in names(operand.strip("[]").partition("+")[0])}


def watching_fragments(code):
    """The same code, in which every other instruction reports its use of a register that some wgmma has."""
    multiplications = [each.statement for each in code if each.statement.opcode.startswith("wgmma.mma_async")]
    fragments = _registers(operand for each in multiplications for operand in each.operands if operand.startswith("{"))

    def watching(instruction):
        used = fragments & _registers(instruction.statement.operands)
        if not used or instruction.statement.opcode.startswith("wgmma"):
            return instruction

        def execute(program, active):
            program.warpgroups.access(used)
            instruction.execute(program, active)

        return instruction._replace(execute=execute)

    return list(map(watching, code)) if fragments else code


def _shared_factor(ptx, operand, kind, size, transposed):
    """A function that starts to read each warpgroup's `size` by 16 matrix, and lists the addresses in `reads`."""
    descriptor = ptx.source(operand, np.uint64)

    def matrices(program, reads):
        given = descriptor(program.registers).reshape(-1, _WARPS * WARP)
        require((given == given[:, :1]).all(), "the threads of a warpgroup give different descriptors")
        reads.append(np.array([descriptors.addresses(each, size, transposed) for each in given[:, 0].tolist()]).ravel())
        data = program.shared.start_read(reads[-1]).view(TYPES[kind])
        return data.reshape(-1, 16, size).swapaxes(1, 2) if transposed else data.reshape(-1, size, 16)

    return matrices


@decodes(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.(b?f16)\.\2", Needs.PROGRAM)
def _multiply(ptx, width, kind, d, a, b, keeps_d, sign_a, sign_b, *transposes):
    width, outs, factor = int(width), tuple(names(d)), tuple(names(a)) if a.startswith("{") else ()
    require(ptx.threads % (_WARPS * WARP) == 0, "a wgmma needs whole warpgroups")
    transposes, is_negated = [bool(int(each, 0)) for each in transposes], int(sign_a, 0) * int(sign_b, 0) < 0
    read_a = warps.factor(ptx, a, kind) if factor else _shared_factor(ptx, a, kind, 64, transposes[0])
    read_b = _shared_factor(ptx, b, kind, width, transposes[-1])
    read_d, keeps_d = warps.accumulator(ptx, d), ptx.source(keeps_d, bool)

    def execute(program, active):
        registers, reads = program.registers, []
        program.warpgroups.start(_Multiplication(outs, factor, reads))
        a = (read_a(registers) if factor else read_a(program, reads)).reshape(-1, 64, 16)
        keeps = keeps_d(registers).reshape(-1, _WARPS * WARP, 1)
        require((keeps == keeps[:, :1]).all(), "the threads of a warpgroup differ on scale-d")
        d = np.where(keeps[:, :1], read_d(registers).reshape(-1, 64, width), 0)
        warps.put_accumulator(
            program, outs, warps.multiply_add(-a if is_negated else a, read_b(program, reads), d), active
        )

    return execute


@decodes(r"wgmma\.(fence|commit_group)\.sync\.aligned", Needs.PROGRAM)
def _fence_or_commit(_ptx, name):
    return lambda program, _: getattr(program.warpgroups, name)()


@decodes(r"wgmma\.wait_group\.sync\.aligned", Needs.PROGRAM)
def _wait_for_groups(_ptx, pending):
    return lambda program, _: program.warpgroups.wait_for_groups(int(pending, 0))
