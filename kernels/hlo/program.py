"""A view of a module's message, with its instructions linked and their types in NumPy's terms."""

import functools
import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fusednorm.kernels.hlo import messages
from fusednorm.kernels.walking import walk

TUPLE = 13
_HOST_SPACE = 5  # XLA's number for the host's memory, in a layout.
_NAMES = dict(enumerate(("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"), 1))
_NAMES |= {10: "float16", 11: "float32", 12: "float64", 15: "complex64", 16: "bfloat16", 18: "complex128"}
_DTYPES = {number: jnp.dtype(name) for number, name in (_NAMES | {19: "float8_e5m2", 20: "float8_e4m3fn"}).items()}
_OPAQUE = np.dtype("V1")  # Tokens, and the narrow types that no kernel of ours takes.
# The bits of the types that have no dtype here, where that is not 8.
_OTHER_BITS = {14: 0, 17: 0, 21: 4, 22: 4, 26: 2, 27: 2, 30: 1, 31: 1, 32: 4}
_LITERALS = {"bool": "pred", "uint8": "u8", "int8": "s8", "int16": "s16", "int32": "s32", "int64": "s64"}
_LITERALS |= {"uint16": "u16", "uint32": "u32", "uint64": "u64"}
_LITERALS |= {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}
_COLLECTIVES = {"all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute"}
_COLLECTIVES |= {"collective-broadcast", "ragged-all-to-all"}
Index = tuple[int, ...]  # Of an array within nested tuples.


class Type(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    order: tuple[int, ...]  # The dimensions as they lie in memory, outermost first.
    space: int = 0

    @classmethod
    def of(cls, shape: Any) -> "Type":
        dtype = _OPAQUE if any(shape.dynamic) else _DTYPES.get(shape.element_type, _OPAQUE)
        order = tuple(shape.layout.minor_to_major)[::-1] or tuple(range(len(shape.dimensions)))
        return cls(dtype, tuple(shape.dimensions), order, shape.layout.memory_space)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def device_bytes(self) -> int:
        """What it takes of the GPU's memory, which is nothing if it is offloaded."""
        return 0 if self.space == _HOST_SPACE else self.nbytes

    @property
    def strides(self) -> tuple[int, ...]:
        inside = [self.order[self.order.index(axis) + 1 :] for axis in range(len(self.shape))]
        return tuple(math.prod(self.shape[axis] for axis in axes) for axes in inside)

    def message(self) -> Any:
        number = next(number for number, dtype in _DTYPES.items() if dtype == self.dtype)
        layout = {"minor_to_major": self.order[::-1], "memory_space": self.space}
        return messages.Shape(element_type=number, dimensions=self.shape, layout=layout)


def leaves(shape: Any, index: Index = ()) -> Iterator[tuple[Index, Any]]:
    if shape.element_type != TUPLE:
        yield index, shape
    for position, inner in enumerate(shape.tuple_shapes):
        yield from leaves(inner, (*index, position))


def bits_of(shape: Any) -> int:
    """The bits of one of an array's elements."""
    dtype = _DTYPES.get(shape.element_type)
    return _OTHER_BITS.get(shape.element_type, 8) if dtype is None else 8 * dtype.itemsize


def local(number: int) -> int:
    """An instruction's id within its computation. The upper half, where it is given, is the computation's."""
    return number & 0xFFFFFFFF


class Node:
    """An instruction."""

    def __init__(self, message: Any, owner: "Computation") -> None:
        self.message, self.owner, self.opcode, self.id = message, owner, str(message.opcode), local(message.id)

    def __repr__(self) -> str:
        return self.message.name

    @functools.cached_property
    def operands(self) -> list["Node"]:
        return [self.owner.nodes[local(number)] for number in self.message.operand_ids]

    @functools.cached_property
    def called(self) -> list["Computation"]:
        return [self.owner.program.computations[number] for number in self.message.called_ids]

    @functools.cached_property
    def type(self) -> Type:
        return Type.of(self.message.shape)

    @property
    def types(self) -> list[Type]:
        """Those of each of its results."""
        return [Type.of(shape) for _, shape in leaves(self.message.shape)]

    @functools.cached_property
    def elements(self) -> int:
        """How many numbers all of its results hold."""
        return sum(math.prod(shape.dimensions) for _, shape in leaves(self.message.shape))

    @functools.cached_property
    def byte_sizes(self) -> list[int]:
        """The bytes of each of its results."""
        return [math.prod(shape.dimensions) * bits_of(shape) // 8 for _, shape in leaves(self.message.shape)]

    @property
    def op_name(self) -> str:
        """The scopes and transforms that JAX traced it under, and its primitive."""
        return self.message.metadata.op_name

    @property
    def operation(self) -> "Node":
        """The instruction that it starts on another stream, or else itself."""
        return self.called[0].root if self.opcode == "async-start" else self

    @property
    def is_collective(self) -> bool:
        return self.opcode.removesuffix("-start") in _COLLECTIVES

    @property
    def within(self) -> list["Node"]:
        """It, and all that is fused in it or that it starts."""
        inner = self.called[0].nodes.values() if self.opcode in ("fusion", "async-start") else ()
        return [self, *(each for node in inner for each in node.within)]

    @property
    def starts_a_collective(self) -> bool:
        return self.opcode.endswith("-start") and any(node.is_collective for node in self.within)

    @property
    def is_a_local_copy(self) -> bool:
        """Whether it starts or ends a fusion on another stream that keeps to this GPU, as a loop's slices do."""
        start = self.operands[0] if self.opcode == "async-done" else self
        if start.opcode != "async-start" or start.operation.opcode != "fusion" or start.starts_a_collective:
            return False
        return not any(node.opcode == "custom-call" or any(t.space for t in node.types) for node in start.within)

    @functools.cached_property
    def config(self) -> bytes:
        """Its back end's configuration, which newer versions keep in a table."""
        payload = self.message.payload
        if payload.HasField("id"):
            return self.owner.program.message.payloads[payload.id]
        return payload.value or self.message.backend_config

    @property
    def settings(self) -> dict[str, Any]:
        """The configuration of a loop or of a library's call."""
        return json.loads(self.config or "{}")

    @property
    def number(self) -> Any:
        """The value of a constant with one element, or None."""
        if self.opcode != "constant" or self.type.size != 1 or self.type.dtype.name not in _LITERALS:
            return None
        held = getattr(self.message.literal, _LITERALS[self.type.dtype.name])
        return np.frombuffer(held, self.type.dtype)[0].item() if isinstance(held, bytes) else held[0]

    @property
    def known_number(self) -> Any:
        """Its `number`, even if another kernel casts that and passes it in, as on an A100 for a bf16 sum's 0."""
        node = self.behind("convert", "bitcast")
        if node.opcode == "parameter" and (fusion := node.owner.program.fusions.get(node.owner)):
            return fusion.operands[node.message.parameter_number].known_number
        return node.called[0].root.known_number if node.opcode == "fusion" else node.number

    @property
    def description(self) -> bytes:
        """What it does to its operands, without its name and its place in the program."""
        bare = messages.copy_of(self.message)
        for field in ("name", "id", "operand_ids", "metadata"):
            bare.ClearField(field)
        return bare.SerializeToString()

    @property
    def reinterprets(self) -> bool:
        """Whether it takes its operand's bits as another dtype."""
        return self.opcode in ("bitcast", "bitcast-convert") and self.type.dtype != self.operands[0].type.dtype

    def behind(self, *opcodes: str) -> "Node":
        """What it is made from, by any number of those operations on their first operands."""
        node = self
        while node.opcode in opcodes and not node.reinterprets:
            node = node.operands[0]
        return node

    def cone(self, until: "Node | None" = None) -> list["Node"]:
        """It and all that it needs, each after its operands."""
        return walk([self], lambda node: () if node is until else node.operands)


class Computation:
    def __init__(self, message: Any, program: "Program") -> None:
        self.message, self.program = message, program

    @functools.cached_property
    def nodes(self) -> dict[int, Node]:
        """Each after its operands."""
        return {local(each.id): Node(each, self) for each in self.message.instructions}

    @property
    def root(self) -> Node:
        return self.nodes[local(self.message.root_id)]

    @property
    def parameters(self) -> list[Node]:
        return sorted(self.with_opcode("parameter"), key=lambda node: node.message.parameter_number)

    @property
    def results(self) -> list[Node]:
        return self.root.operands if self.root.opcode == "tuple" else [self.root]

    def result_at(self, index: Index) -> Node:
        """The instruction that gives that array. One such as an argmax gives several."""
        node = self.root
        for position in index:
            node = node.operands[position] if node.opcode == "tuple" else node
        return node

    def with_opcode(self, *opcodes: str) -> list[Node]:
        return [node for node in self.nodes.values() if node.opcode in opcodes]

    @property
    def in_order(self) -> list[Node]:
        """Its instructions as they are scheduled. A fusion's have no schedule, and come after their operands."""
        if self.message.id not in self.program.sequences:
            return list(self.nodes.values())
        return [self.nodes[local(number)] for number in self.program.sequences[self.message.id].ids]


class Program:
    def __init__(self, serialized: bytes) -> None:
        self.message = messages.Module.FromString(serialized)
        self.computations = {each.id: Computation(each, self) for each in self.message.computations}
        self.sequences = {entry.computation_id: entry.sequence for entry in self.message.schedule.entries}
        self.entry = self.computations[self.message.entry_id]

    @classmethod
    def of(cls, compiled: jax.stages.Compiled) -> "Program":
        """The program as it will run."""
        executable: Any = compiled.runtime_executable()
        return cls(executable.hlo_modules()[0].as_serialized_hlo_module_proto())

    def nodes(self) -> Iterator[Node]:
        return (node for computation in self.computations.values() for node in computation.nodes.values())

    @functools.cached_property
    def fusions(self) -> dict[Computation, Node]:
        return {node.called[0]: node for node in self.nodes() if node.opcode == "fusion"}

    def launching(self) -> dict[Computation, Node | None]:
        """The computations whose instructions are launched one by one, each with an instruction that calls it."""

        def callers(computation: Computation) -> list[Node]:
            return computation.with_opcode("while", "conditional", "call")

        reached = walk([self.entry], lambda each: (called for node in callers(each) for called in node.called))
        inner = {called: node for each in reversed(reached) for node in callers(each) for called in node.called}
        return {self.entry: None, **inner}

    def stack(self, node: Node) -> Iterator[tuple[str, int]]:
        """The files and lines where it was traced, innermost first."""
        stacks, number = self.message.stacks, node.message.metadata.stack_frame_id
        while 0 < number <= len(stacks.frames):
            frame = stacks.frames[number - 1]
            location = stacks.locations[frame.location_id - 1]
            yield stacks.files[location.file_id - 1], location.line
            number = frame.parent_id if frame.parent_id < number else 0
