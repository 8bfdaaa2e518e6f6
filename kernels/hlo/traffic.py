"""Counts launches, and the bytes that they read and write, in a program compiled for a GPU. All are for one device."""

import dataclasses
import functools
import zlib
from collections.abc import Iterable, Iterator

import jax
from google.protobuf.message import DecodeError

from fusednorm.kernels.compat import lowering_rules
from fusednorm.kernels.hlo import accesses, messages, products
from fusednorm.kernels.hlo.products import Product
from fusednorm.kernels.hlo.program import Computation, Node, Program, bits_of, leaves
from fusednorm.kernels.offline import attention

BYTES_NOTE = "fusednorm_bytes"  # On a kernel that reads only a part of an operand.
SHARE_NOTE = "fusednorm_share"  # On a kernel whose arithmetic share is known.
OPERATIONS_NOTE = "fusednorm_operations"  # On a kernel that holds matmuls.
LAUNCH_NOTE = "fusednorm_launch"  # On a merged kernel, by which its launch can be found.
UNKNOWN_TRIPS = "A loop whose length depends on the data is counted as one trip."
UNKNOWN_BRANCH = "A choice between branches is counted as the branch that moves the most bytes."
_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier", "after-all", "add-dependency"}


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
    # Its instruction, and then all that are fused in it.
    nodes: tuple[Node, ...] = dataclasses.field(default=(), compare=False, repr=False)


@dataclasses.dataclass(frozen=True)
class Traffic:
    launches: tuple[Launch, ...]  # A loop's body is listed once, and every branch is listed.
    collectives: tuple[str, ...]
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


@functools.lru_cache(maxsize=256)
def _note_in(config: bytes) -> str:
    try:
        return messages.triton_payload(lowering_rules.payload_in(config)).note.decode()
    except (ValueError, KeyError, zlib.error, DecodeError):  # It is not one of ours.
        return ""


def note_on(node: Node) -> str:
    """The note of a Triton kernel of ours. A layer's is in its payload, as XLA's partitioner drops all attributes."""
    is_triton = node.message.target.startswith("triton_kernel_call")
    return messages.attribute(node.message, LAUNCH_NOTE) or (_note_in(node.config) if is_triton else "")


def _workspace_bytes(call: Node) -> int:
    shapes = [shape for _, shape in leaves(call.message.shape)]
    is_library = call.message.target.startswith(("__cublas", "__cudnn"))
    return call.byte_sizes[-1] if is_library and len(shapes) > 1 and bits_of(shapes[-1]) == 8 else 0


def _launch(node: Node, end: Node, times: int) -> Launch:
    within, parts = tuple(node.within), accesses.bytes_moved(node, end)
    # XLA wraps a kernel in a fusion to let it read a slice in place.
    call = next((each for each in within if each.opcode == "custom-call"), node)
    target, operand_bytes = call.message.target, sum(sum(each.byte_sizes) for each in node.operands)
    ours = Product(int(messages.attribute(call.message, OPERATIONS_NOTE) or 0), "bf16")
    return Launch(
        node.message.name,
        node.operation.opcode,
        int(messages.attribute(call.message, BYTES_NOTE) or sum(parts)),
        "triton" if "triton" in target else "pallas" if "mosaic_gpu" in target else None,
        times,
        workspace_bytes=_workspace_bytes(call),
        largest_bytes=int(max(parts, default=0)),
        products=tuple(product for product in (ours, *map(products.of, within)) if product and product.operations),
        collective_bytes=max(operand_bytes, sum(end.byte_sizes))
        if any(each.is_collective for each in within)
        else None,
        arithmetic_share=float(messages.attribute(call.message, SHARE_NOTE) or 0),
        note=note_on(call),
        nodes=within,
    )


class _Counter:
    def __init__(self) -> None:
        self.assumptions: set[str] = set()

    def launches(self, computation: Computation, times: int = 1) -> Iterator[Launch]:
        # An asynchronous start lists its operands among its results, and its end has only the true ones.
        ends = {node.operands[0]: node for node in computation.nodes.values() if node.opcode.endswith("-done")}
        for node in computation.in_order:
            is_free = node.opcode in _FREE or node.opcode.endswith("-done") or node.message.target == "AllocateBuffer"
            if node.opcode == "while":
                yield from self._loop(node, times)
            elif node.opcode == "conditional":
                yield from self._choice(node, times)
            elif node.opcode == "call":
                yield from self.launches(node.called[0], times)
            elif not is_free:
                yield _launch(node, ends.get(node, node), times)

    def _loop(self, loop: Node, times: int) -> Iterator[Launch]:
        (body, condition), known = loop.called, loop.settings.get("known_trip_count")
        if known is None:
            self.assumptions.add(UNKNOWN_TRIPS)
        # XLA never runs the condition of a loop whose trips it knows.
        yield from self.launches(condition, 2 * times if known is None else 0)
        yield from self.launches(body, times if known is None else times * int(known.get("n", 0)))

    def _choice(self, choice: Node, times: int) -> Iterator[Launch]:
        self.assumptions.add(UNKNOWN_BRANCH)
        *others, largest = sorted((list(self.launches(branch, times)) for branch in choice.called), key=_total)
        yield from largest
        yield from (dataclasses.replace(launch, times=0) for branch in others for launch in branch)


def of_program(program: Program, temporary_bytes: int = 0) -> Traffic:
    counter = _Counter()
    launches = tuple(counter.launches(program.entry))
    collectives = (node.opcode.removesuffix("-start") for node in program.nodes() if node.is_collective)
    assumptions = sorted(counter.assumptions)
    if any(attention.SCOPE in node.op_name for node in program.nodes()):
        assumptions.append(attention.ASSUMPTION)
    return Traffic(launches, tuple(collectives), temporary_bytes, tuple(assumptions))


def count(compiled: jax.stages.Compiled) -> Traffic:
    memory = compiled.memory_analysis()
    return of_program(Program.of(compiled), memory.temp_size_in_bytes if memory else 0)
