"""Counts launches, and the bytes that they read and write, in a program compiled for a GPU. All are for one device."""

import dataclasses
import re
from collections.abc import Iterable, Iterator

import jax

from fusednorm.kernels.hlo import accesses, hlo, products
from fusednorm.kernels.hlo.hlo import Computation, Instruction
from fusednorm.kernels.hlo.products import Product
from fusednorm.kernels.offline import attention

BYTES_NOTE = "fusednorm_bytes"  # On a kernel that reads only a part of an operand.
SHARE_NOTE = "fusednorm_share"  # On a kernel whose arithmetic share is known.
KERNEL_NOTE = "fusednorm_kernel"  # On any other Triton kernel of ours, so that its share can be found.
UNKNOWN_TRIPS = "A loop whose length depends on the data is counted as one trip."
UNKNOWN_BRANCH = "A choice between branches is counted as the branch that moves the most bytes."
_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier", "after-all", "add-dependency"}
_COLLECTIVES: tuple[str, ...] = ("all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute")
_COLLECTIVES += ("collective-broadcast", "ragged-all-to-all")


@dataclasses.dataclass(frozen=True)
class Launch:
    name: str
    opcode: str
    bytes: int  # Of its operands and results, each time.
    backend: str | None  # "triton" or "pallas" for a kernel of that kind, and None for XLA's own.
    times: int = 1  # That it runs in one call.
    workspace_bytes: int = 0  # Among its bytes: a result that cuBLAS or cuDNN is offered, and may never touch.
    largest_bytes: int = 0  # Of any one array, or of the slice of it that XLA's kernel touches.
    products: tuple[Product, ...] = ()
    collective_bytes: int | None = None  # None unless it is a collective.
    arithmetic_share: float = 0
    note: str = ""
    # Those of ours that any of its instructions is under, without their numbers.
    scopes: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)


@dataclasses.dataclass(frozen=True)
class Traffic:
    launches: tuple[Launch, ...]  # As in the program's text: a loop's body is listed once, and every branch is.
    collectives: tuple[str, ...]
    loops: int
    temporary_bytes: int
    assumptions: tuple[str, ...] = ()

    @property
    def bytes(self) -> int:
        return _total(self.launches)

    @property
    def kernels(self) -> list[str]:
        """The back end of each fused kernel."""
        return [launch.backend for launch in self.launches if launch.backend]


def _total(launches: Iterable[Launch]) -> int:
    return sum(launch.bytes * launch.times for launch in launches)


def _noted(key: str, call: Instruction) -> str:
    return next(iter(re.findall(rf'{key}="([\w.]+)', call.attributes)), "")


class _Counter:
    def __init__(self, module: hlo.Module) -> None:
        self._module = module
        self.loops = 0
        self.assumptions: set[str] = set()

    def launches(self, name: str, times: int = 1) -> Iterator[Launch]:
        computation = self._module.computations[name]
        ends = {each.operands[0]: each for each in computation.instructions.values() if each.opcode.endswith("-done")}
        for each in computation.instructions.values():
            if each.opcode == "while":
                yield from self._loop(each, times)
            elif each.opcode == "conditional":
                yield from self._choice(each, times)
            elif each.opcode == "call":
                yield from self.launches(each.callees("to_apply")[0], times)
            elif each.opcode not in _FREE and not each.opcode.endswith("-done") and each.target != "AllocateBuffer":
                # An asynchronous start lists its operands among its results, and its end has only the true ones.
                yield self._launch(computation, each._replace(arrays=ends.get(each.name, each).arrays), times)

    def _loop(self, loop: Instruction, times: int) -> Iterator[Launch]:
        self.loops += 1
        known = re.search(r'"known_trip_count":\{(?:"n":"(\d+)")?', loop.attributes)
        if not known:
            self.assumptions.add(UNKNOWN_TRIPS)
        # XLA never runs the condition of a loop whose trips it knows.
        yield from self.launches(loop.callees("condition")[0], 0 if known else 2 * times)
        yield from self.launches(loop.callees("body")[0], times * (int(known[1] or 0) if known else 1))

    def _choice(self, choice: Instruction, times: int) -> Iterator[Launch]:
        self.assumptions.add(UNKNOWN_BRANCH)
        names = choice.callees("true_computation", "false_computation", "branch_computations")
        *others, largest = sorted((list(self.launches(name, times)) for name in names), key=_total)
        yield from largest
        yield from (dataclasses.replace(launch, times=0) for branch in others for launch in branch)

    def _within(self, computation: Computation, each: Instruction) -> Iterator[tuple[Computation, Instruction]]:
        """It, and all that is fused in it or that it starts."""
        yield computation, each
        for inner in (self._module.computations[name] for name in each.callees("calls")):
            for instruction in inner.instructions.values():
                yield from self._within(inner, instruction)

    def _launch(self, computation: Computation, launch: Instruction, times: int) -> Launch:
        within = list(self._within(computation, launch))
        # XLA wraps a kernel in a fusion to let it read a slice in place.
        call = next((each for _, each in within if each.opcode == "custom-call"), launch)
        has_workspace = call.target.startswith(("__cublas", "__cudnn")) and call.arrays[1:] and call.arrays[-1][1] == 8
        parts = accesses.bytes_moved(self._module, computation, launch)
        operand_bytes = sum(computation.instructions[name].bytes for name in launch.operands)
        is_collective = any(each.opcode.removesuffix("-start") in _COLLECTIVES for _, each in within)
        return Launch(
            launch.name[1:],
            launch.opcode,
            int(_noted(BYTES_NOTE, call) or sum(parts)),
            "triton" if "triton" in call.target else "pallas" if "mosaic_gpu" in call.target else None,
            times,
            workspace_bytes=call.arrays[-1][0] if has_workspace else 0,
            largest_bytes=int(max(parts, default=0)),
            products=tuple(product for pair in within for product in products.of(*pair)),
            collective_bytes=max(operand_bytes, launch.bytes) if is_collective else None,
            arithmetic_share=float(_noted(SHARE_NOTE, call) or 0),
            note=_noted(KERNEL_NOTE, call),
            scopes=frozenset(re.findall(r"fusednorm_[a-z]+", " ".join(each.attributes for _, each in within))),
        )


def count(compiled: jax.stages.Compiled) -> Traffic:
    text, memory = compiled.as_text() or "", compiled.memory_analysis()
    module = hlo.parse(text)
    counter = _Counter(module)
    launches = tuple(counter.launches(module.entry))
    collectives = re.findall(rf" ({'|'.join(_COLLECTIVES)})(?:-start)?\(", text)
    assumptions = sorted(counter.assumptions) + [attention.ASSUMPTION] * (attention.SCOPE in text)
    temporary_bytes = memory.temp_size_in_bytes if memory else 0
    return Traffic(launches, tuple(collectives), counter.loops, temporary_bytes, tuple(assumptions))
