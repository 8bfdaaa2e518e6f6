"""Decodes each statement, once, into a function of the running program and the mask of its active threads."""

import enum
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.machine_code import arithmetic
from tests.machine_code.arithmetic import TYPES
from tests.machine_code.memory import WARP, require
from tests.machine_code.ptx import Statement, names, reinterpret

_SHARED = r"\.shared(?:::cta)?"
_HINTS = r"(?:\.(?:ca|cg|cs|cv|wb|wt|nc|L[12]::evict_\w+|L1::no_allocate|L2::cache_hint|L2::\d+B))*"
_ACCESS = rf"(?:\.global|({_SHARED}))?{_HINTS}(?:\.v[24])?\.([busf]\d+)"
_MATRICES = rf"matrix\.sync\.aligned\.m8n8\.x[124](\.trans)?{_SHARED}\.b16"
_BULK_ALIGNMENT = 16
_DECODERS = []


class Needs(enum.Enum):
    """Who must reach an instruction before it runs."""

    THREAD, WARP, PROGRAM = range(3)


class Instruction(NamedTuple):
    statement: Statement
    guard: Callable | None
    needs: Needs
    execute: Callable | None  # None for a jump.
    target: int | None


def decodes(pattern, needs=Needs.THREAD):
    """The decoder gets the PTX, the pattern's groups and then the operands. The whole opcode must match."""
    return lambda decoder: _DECODERS.append((re.compile(pattern), needs, decoder)) or decoder


def decode(ptx, statement):
    guard, opcode, operands = statement
    guard = guard and ptx.source(guard, bool)
    if opcode in ("bra", "bra.uni", "ret"):
        target = ptx.labels[operands[0]] if operands else len(ptx.statements)
        return Instruction(statement, guard, Needs.THREAD, None, target)
    for pattern, needs, decoder in _DECODERS:
        if match := pattern.fullmatch(opcode):
            return Instruction(statement, guard, needs, decoder(ptx, *match.groups(), *operands), None)
    return Instruction(statement, guard, Needs.THREAD, _compute(ptx, opcode, *operands), None)


def _compute(ptx, opcode, *operands):
    if not (operation := arithmetic.operation(opcode)) or len(names(operands[0])) > 1:
        raise NotImplementedError(f"teach the simulator {opcode} {', '.join(operands)}")
    (function, dtypes), (out, *sources) = operation, operands
    sources = list(map(ptx.source, sources, dtypes))
    return lambda program, active: program.put(out, function(*[read(program.registers) for read in sources]), active)


@decodes(r"(setp\..*\.b?f16)x2")
def _compare_pairs(ptx, opcode, outs, *operands):
    """The first predicate is of the lower halves, and the second of the upper ones."""
    (function, (dtype, *_)), (a, b) = arithmetic.operation(opcode), (ptx.source(each, np.uint32) for each in operands)

    def execute(program, active):
        found = function(*(np.ascontiguousarray(read(program.registers)).view(dtype) for read in (a, b)))
        for half, out in enumerate(names(outs)):
            program.put(out, found[half::2], active)

    return execute


def _gather(ptx, operand, dtype):
    """A function from the registers to the bytes of a vector, with a row for each thread."""
    sources = [ptx.source(name, dtype) for name in names(operand)]
    return lambda registers: np.stack([read(registers) for read in sources], 1).view(np.uint8)


def _scatter(program, outs, data, dtype, active):
    """The reverse, from a row for each active thread."""
    if active is not program.everyone:
        data, some = np.zeros((active.size, data.shape[1]), np.uint8), data
        data[active] = some
    for out, column in zip(outs, np.ascontiguousarray(data.view(dtype).T), strict=True):
        program.put(out, column, active)


@decodes(r"mov\.b(16|32|64)")
def _move(ptx, bits, out, value):
    outs, size = names(out), int(bits) // 8
    if len(outs) == len(names(value)) == 1:
        read = ptx.source(names(value)[0], f"u{size}")
        return lambda program, active: program.put(outs[0], read(program.registers), active)
    read, part = _gather(ptx, value, f"u{size // len(names(value))}"), np.dtype(f"u{size // len(outs)}")
    return lambda program, active: _scatter(program, outs, read(program.registers)[active], part, active)


@decodes(r"ld\.param(?:::entry)?\.([busf]\d+)")
def _load_parameter(ptx, kind, out, address):
    def execute(program, active):
        program.put(out, reinterpret(np.full(ptx.threads, program.parameters[address[1:-1]]), TYPES[kind]), active)

    return execute


@decodes(rf"ld{_ACCESS}")
def _load(ptx, shared, kind, outs, address, _policy=None):
    outs, address = names(outs), ptx.address(address, np.uint32 if shared else np.uint64)
    size = len(outs) * TYPES[kind].itemsize

    def execute(program, active):
        addresses = address(program.registers)[active]
        if shared:
            data = program.shared.load(program.threads[active], addresses, size)
        else:
            data = program.memory.load(program.index, addresses, size)
        _scatter(program, outs, data, TYPES[kind], active)

    return execute


@decodes(rf"st{_ACCESS}")
def _store(ptx, shared, kind, address, values, _policy=None):
    address, values = ptx.address(address, np.uint32 if shared else np.uint64), _gather(ptx, values, TYPES[kind])

    def execute(program, active):
        addresses, data = address(program.registers)[active], values(program.registers)[active]
        if shared:
            program.shared.store(program.threads[active], addresses, data)
        else:
            program.memory.store(program.index, addresses, data)
            program.global_stores[execute] += 1

    return execute


def _matrix_rows(program, active, count):
    """The threads that give an address: of each warp, eight for each matrix."""
    return program.threads[active & (program.threads % WARP < 8 * count)]


@decodes(rf"ld{_MATRICES}", Needs.WARP)
def _load_matrices(ptx, transposed, outs, address):
    outs, address = names(outs), ptx.address(address, np.uint32)

    def execute(program, active):
        givers = _matrix_rows(program, active, len(outs))
        program.shared.synchronize_warps()
        matrices = program.shared.load(givers, address(program.registers)[givers], 16).view(np.uint16).reshape(-1, 8, 8)
        matrices = matrices.swapaxes(1, 2) if transposed else matrices
        by_thread = np.ascontiguousarray(matrices.reshape(-1, len(outs), WARP, 2).swapaxes(1, 2))
        _scatter(program, outs, by_thread.reshape(-1, 2 * len(outs)).view(np.uint8), np.uint32, active)

    return execute


@decodes(rf"st{_MATRICES}", Needs.WARP)
def _store_matrices(ptx, transposed, address, values):
    count, address, values = len(names(values)), ptx.address(address, np.uint32), _gather(ptx, values, np.uint32)

    def execute(program, active):
        givers = _matrix_rows(program, active, count)
        by_thread = values(program.registers)[active].view(np.uint16).reshape(-1, WARP, count, 2)
        matrices = by_thread.swapaxes(1, 2).reshape(-1, 8, 8)
        rows = np.ascontiguousarray(matrices.swapaxes(1, 2) if transposed else matrices).reshape(-1, 8)
        program.shared.synchronize_warps()
        program.shared.store(givers, address(program.registers)[givers], rows.view(np.uint8))

    return execute


@decodes(rf"cp\.async\.c[ag]{_SHARED}\.global{_HINTS}")
def _copy(ptx, destination, source, size, source_size=None, _policy=None):
    destination, source = ptx.address(destination, np.uint32), ptx.address(source, np.uint64)
    source_size, size = ptx.source(source_size or size, np.uint32), int(size, 0)

    def execute(program, active):
        sizes = source_size(program.registers)[active]
        if not ((sizes == 0) | (sizes == size)).all():
            raise NotImplementedError("teach the simulator copies that are partly zeros")
        data = np.zeros((sizes.size, size), np.uint8)
        if sizes.any():
            data[sizes > 0] = program.memory.load(program.index, source(program.registers)[active][sizes > 0], size)
        program.shared.start_copy(program.threads[active], destination(program.registers)[active], data)

    return execute


# Each thread has groups of its own, but compilers keep them all in step.
@decodes(r"cp\.async\.commit_group", Needs.PROGRAM)
def _commit_group(_ptx):
    return lambda program, _: program.shared.commit_group()


@decodes(r"cp\.async\.wait_group", Needs.PROGRAM)
def _wait_for_groups(_ptx, pending):
    return lambda program, _: program.shared.wait_for_groups(int(pending, 0))


@decodes(r"cp\.async\.bulk\.shared::(?:cta|cluster)\.global\.mbarrier::complete_tx::bytes")
def _bulk_copy(ptx, destination, source, size, mbarrier):
    sources = [ptx.address(destination, np.uint32), ptx.address(source, np.uint64)]
    sources += [ptx.source(size, np.uint32), ptx.address(mbarrier, np.uint32)]

    def execute(program, active):
        for to, origin, size, mbarrier in zip(*(read(program.registers)[active] for read in sources), strict=True):
            require(size % _BULK_ALIGNMENT == 0, "misaligned access")
            steps = np.arange(0, size, _BULK_ALIGNMENT, np.uint32)
            data = program.memory.load(program.index, origin + steps, _BULK_ALIGNMENT)
            program.shared.start_bulk_copy(to + steps, data, mbarrier)

    return execute


def _on_mbarrier(ptx, method, address, value):
    address, value = ptx.address(address, np.uint32), ptx.source(value, np.uint32)

    def execute(program, active):
        arguments = program.threads, address(program.registers), value(program.registers)
        getattr(program.shared, method)(*(argument[active] for argument in arguments))

    return execute


@decodes(rf"mbarrier\.init{_SHARED}\.b64")
def _init_mbarrier(ptx, address, arrivals):
    return _on_mbarrier(ptx, "init_mbarrier", address, arrivals)


@decodes(rf"mbarrier\.arrive\.expect_tx(?:\.release\.cta)?{_SHARED}\.b64")
def _arrive(ptx, _state, address, size):
    return _on_mbarrier(ptx, "arrive", address, size)


@decodes(rf"mbarrier\.try_wait\.parity{_SHARED}\.b64", Needs.PROGRAM)
def _wait_for_mbarrier(ptx, _done, address, parity, _patience=None):
    return _on_mbarrier(ptx, "wait_for_mbarrier", address, parity)


@decodes(r"bar\.sync|barrier\.sync(?:\.aligned)?", Needs.PROGRAM)
def _barrier(ptx, _number, threads=None):
    if threads not in (None, str(ptx.threads)):
        raise NotImplementedError(f"teach the simulator a barrier for {threads} of {ptx.threads} threads")
    return lambda program, _: program.shared.synchronize()


def _for_whole_warps(ptx, members, execute):
    members = ptx.source(members, np.int32)

    def checked(program, active):
        if (members(program.registers)[active] != -1).any():
            raise NotImplementedError("teach the simulator parts of a warp")
        execute(program, active)

    return checked


@decodes(r"bar\.warp\.sync", Needs.WARP)
def _warp_barrier(ptx, members):
    return _for_whole_warps(ptx, members, lambda program, _: program.shared.synchronize_warps())


@decodes(r"shfl\.sync\.(bfly|idx)\.b32", Needs.WARP)
def _shuffle(ptx, mode, out, value, lane, clamp, members):
    if clamp != "31" or "|" in out:
        raise NotImplementedError(f"teach the simulator a shuffle to {out} within {clamp}")
    value, lane, threads = ptx.source(value, np.uint32), ptx.source(lane, np.uint32), np.arange(ptx.threads)
    base = threads if mode == "bfly" else threads - threads % WARP

    def execute(program, active):
        program.put(out, value(program.registers)[base ^ lane(program.registers) % WARP], active)

    return _for_whole_warps(ptx, members, execute)


@decodes(r"redux\.sync\.(add|min|max|and|or|xor)\.([bus]32)", Needs.WARP)
def _reduce(ptx, name, kind, out, value, members):
    value, combine = ptx.source(value, TYPES[kind]), arithmetic.INTEGER[name]

    def execute(program, active):
        result = value(program.registers)
        for distance in (1, 2, 4, 8, 16):
            result = combine(result, result[program.threads ^ distance])
        program.put(out, result, active)

    return _for_whole_warps(ptx, members, execute)


@decodes(r"elect\.sync", Needs.WARP)
def _elect(ptx, outs, members):
    lane, is_elected = names(outs)

    def execute(program, active):
        program.put(lane, np.zeros(ptx.threads, np.uint32), active)
        program.put(is_elected, program.threads % WARP == 0, active)

    return _for_whole_warps(ptx, members, execute)


@decodes(r"fence\.proxy\.async(?:\.shared::cta)?")
def _fence_proxies(_ptx):
    """It counts only if every thread runs it."""
    return lambda program, active: program.shared.fence_proxies() if active is program.everyone else None


# Caches are not modelled, nor is the order that this fence gives.
@decodes(r"createpolicy\.fractional\.L2::evict_\w+\.b64")
@decodes(r"fence\.mbarrier_init\.release\.cluster")
def _nothing(_ptx, *_operands):
    return lambda _program, _active: None
