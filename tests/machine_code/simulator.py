"""Executes a kernel one program at a time, with a program's threads in step as the elements of NumPy arrays."""

import collections
import dataclasses
import functools
import math

import numpy as np

from tests.machine_code.instructions import Needs, decode
from tests.machine_code.memory import WARP, Fault, GlobalMemory, SharedMemory, require
from tests.machine_code.ptx import Ptx, reinterpret
from tests.machine_code.tensor_cores import Warpgroups, watching_fragments

_LARGEST_GRID = (2**31 - 1, 65535, 65535)


@dataclasses.dataclass(frozen=True)
class Kernel:
    """All that CUDA is given for a launch."""

    backend: str
    name: str
    ptx: str = dataclasses.field(repr=False)
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    # A NumPy scalar is passed as it is. An int is the place of a buffer among the operands and then the results.
    arguments: tuple[int | np.generic, ...]

    @property
    def programs(self):
        return math.prod(self.grid)


class Program:
    def __init__(self, kernel, index, memory, parameters):
        self.index, self.memory, self.parameters = index, memory, parameters
        self.shared = SharedMemory(kernel.shared_bytes)
        self.warpgroups = Warpgroups(self.shared)
        self.threads = np.arange(kernel.threads, dtype=np.int16)
        self.everyone = np.ones(
            kernel.threads, bool
        )  # Masks of all threads are this very array, which is quick to see.
        self.global_stores = collections.Counter()
        special = {"%tid.x": self.threads, "%laneid": self.threads % WARP}
        for axis, size, place in zip("xyz", kernel.grid, np.unravel_index(index, kernel.grid, order="F"), strict=True):
            special |= {f"%ctaid.{axis}": place, f"%nctaid.{axis}": size}
        self.registers = {name: np.full(kernel.threads, value, np.uint32) for name, value in special.items()}

    def put(self, name, value, active):
        if active is not self.everyone:
            old = self.registers.get(name)
            if old is None:
                old = np.full(value.nbytes, 1 if value.dtype.kind == "b" else 0xFF, np.uint8).view(value.dtype)
            dtype = old.dtype if old.itemsize > value.itemsize else value.dtype
            value = np.where(active, reinterpret(value, dtype), reinterpret(old, dtype))
        self.registers[name] = value

    def _suffice(self, threads, needs):
        if threads is self.everyone or needs is Needs.THREAD:
            return True
        warps = threads.reshape(-1, WARP)
        return needs is Needs.WARP and (warps == warps[:, :1]).all()

    def _send(self, places, at, threads):
        threads = places.get(at, False) | threads
        if threads.any():
            places[at] = self.everyone if threads.all() else threads

    def run(self, code):
        """Where threads have parted, the hindmost go first, so they join again as soon as their paths do."""
        places = {0: self.everyone}  # The threads at each instruction.
        while unfinished := places.keys() - {len(code)}:
            ready = [at for at in unfinished if self._suffice(places[at], code[at].needs)]
            require(ready, f"deadlock: only some threads reach `{code[min(unfinished)].statement}`")
            at = min(ready)
            self._advance(code, places, at, places.pop(at))
        self.shared.close()
        self.warpgroups.close()

    def _advance(self, code, places, at, here):
        """Up to the next jump, or by one instruction while the threads are apart."""
        while True:
            statement, guard, needs, execute, target = code[at]
            active, at = here, at + 1
            if guard:
                active = here & guard(self.registers)
                active = self.everyone if active.all() else active
            if not execute:
                self._send(places, target, active)
                return self._send(places, at, here & ~active)
            try:
                if active is self.everyone:
                    execute(self, active)
                elif active.any():
                    require(self._suffice(active, needs), "deadlock: its guard leaves some threads out")
                    execute(self, active)
            except Fault as fault:
                raise Fault(f"{fault}, at `{statement}`") from None
            if places:
                return self._send(places, at, here)


@functools.lru_cache(maxsize=16)
def _decoded(text, threads):
    ptx = Ptx(text, threads)
    return ptx, watching_fragments([decode(ptx, statement) for statement in ptx.statements])


def execute(kernel, operands, results, programs=None, needed=()):
    """Runs `programs`, by default the whole grid. It must then have written all of each result that is `needed`.

    Returns the trips of each program's main loop, which is how often its busiest store to global memory ran.
    """
    ptx, code = _decoded(kernel.ptx, kernel.threads)
    memory = GlobalMemory(operands, results)
    values = [value if isinstance(value, np.generic) else memory.address(value) for value in kernel.arguments]
    fits = [value.itemsize for value in values] == list(ptx.parameter_bytes.values())
    require(fits, f"{kernel} does not fit the parameters {ptx.parameter_bytes}")
    require(set(ptx.required_threads) <= {kernel.threads}, f"{kernel} was compiled for {ptx.required_threads} threads")
    require(all(0 < n <= most for n, most in zip(kernel.grid, _LARGEST_GRID, strict=True)), f"CUDA rejects {kernel}")
    trips = []
    for index in range(kernel.programs) if programs is None else programs:
        program = Program(kernel, index, memory, dict(zip(ptx.parameter_bytes, values, strict=True)))
        try:
            with np.errstate(all="ignore"):
                program.run(code)
        except Fault as fault:
            raise Fault(f"{kernel.name}, program {index}: {fault}") from None
        trips.append(max(program.global_stores.values(), default=0))
    for index in needed:
        require(memory.is_written(len(operands) + index), f"{kernel.name}: part of result {index} is never written")
    return trips
