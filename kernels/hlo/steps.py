"""A computation as steps that read and write arrays, and which of those arrays may lie in the same memory.

XLA has already decided what it updates in place, and may rely on the schedule for that. So wherever two arrays might
share memory, this says that they do.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Protocol

from fusednorm.kernels.hlo.program import Computation, Index, Node, Type, leaves, local

VIEWS = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element")  # They launch nothing.
_FORWARDS = ("opt-barrier", "add-dependency")
_HOLDING = ("async-start", "all-gather-start", "collective-permute-start")
_IN_PLACE = ("dynamic-update-slice", "scatter", "sort", "custom-call")
_LIBRARIES = ("__cublas", "__cudnn", "triton_kernel_call", "mosaic_gpu")


@dataclasses.dataclass(eq=False, repr=False)
class Array:
    type: Type
    origin: "Step | None" = None  # As XLA had it. None for a parameter or a constant.
    index: Index = ()
    holder: Node | None = None  # An instruction whose result is this array alone.
    readers: list["Step"] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.writer, self.memory, self.home = self.origin, [self], self  # `home` is the first array in its allocation.
        self.over = self  # The array that it is written over.

    def share(self, other: "Array", surely: bool = False) -> None:
        """Notes that the two may lie in the same memory, or `surely` do. `memory` lists all that may."""
        if surely:
            self.home, self.over = other.home, other
        if self.memory is not other.memory:
            fewer, more = sorted((self.memory, other.memory), key=len)
            more += fewer
            for array in fewer:
                array.memory = more


class Replacement(Protocol):
    """A kernel of ours, as far as memory goes."""

    @property
    def overwritable(self) -> list[tuple[Array, Array]]:
        """Each result, with an operand whose memory it could take."""

    @property
    def partial_sums(self) -> list[Array]: ...


@dataclasses.dataclass(eq=False, repr=False)
class Step:
    node: Node | None  # None for the computation's end, and for a step of ours.
    reads: list[Array]
    writes: list[Array] = dataclasses.field(default_factory=list)
    is_pinned: bool = False  # It talks to other devices or streams, or is not understood, so it never moves.
    follows: list["Step"] = dataclasses.field(default_factory=list)  # By control edges.
    precedes: list["Step"] = dataclasses.field(default_factory=list)
    replacement: Replacement | None = None  # For a step of ours, what it runs.

    @property
    def instruction(self) -> Node:
        """The node of a step that is known to be XLA's."""
        assert self.node is not None
        return self.node

    @property
    def changes_memory(self) -> bool:
        return self.node is None or self.node.opcode not in _FORWARDS


def updated_parameter(result: Node) -> Node | None:
    """The parameter that a fusion's result is, once a part of it has been replaced."""
    if result.behind("bitcast").opcode != "dynamic-update-slice":
        return None
    source = result.behind("bitcast", "dynamic-update-slice")
    return source if source.opcode == "parameter" else None


def _alike(first: Iterable[Array], second: Iterable[Array]) -> Iterator[tuple[Array, Array]]:
    return ((a, b) for a, b in itertools.product(first, second) if a.type.nbytes == b.type.nbytes)


def _is_pinned(node: Node) -> bool:
    if node.opcode == "custom-call":
        return node.message.has_side_effect or not node.message.target.startswith(_LIBRARIES)
    return node.opcode not in ("fusion", "copy", *_FORWARDS)


class Steps:
    def __init__(self, computation: Computation, caller: Node | None) -> None:
        self.computation = computation
        self.arrays: dict[Node, dict[Index, Array]] = {}
        self.of_node: dict[Node, Step] = {}
        for node in computation.in_order:
            self.arrays[node] = self._viewed(node) if node.opcode in VIEWS else self._launched(node)
            if (whole := self.arrays[node].get(())) and whole.holder is None:
                whole.holder = node
        self.end = self._reading(None, [computation.root], is_pinned=True)
        self._add_control_edges()
        self._share_with_the_caller(caller)

    def operand(self, step: Step, number: int) -> Array:
        assert step.node is not None
        return self.arrays[step.node.operands[number]][()]

    def _viewed(self, node: Node) -> dict[Index, Array]:
        inputs = [self.arrays[operand] for operand in node.operands]
        match node.opcode:
            case "bitcast":
                return inputs[0]
            case "tuple":
                return {(k, *index): array for k, arrays in enumerate(inputs) for index, array in arrays.items()}
            case "get-tuple-element":
                return {index[1:]: array for index, array in inputs[0].items() if index[0] == node.message.tuple_index}
        return {index: Array(Type.of(shape), index=index) for index, shape in leaves(node.message.shape)}

    def _reading(self, node: Node | None, operands: list[Node], is_pinned: bool) -> Step:
        reads = dict.fromkeys(array for operand in operands for array in self.arrays[operand].values())
        step = Step(node, list(reads), is_pinned=is_pinned)
        for array in reads:
            array.readers.append(step)
        return step

    def _launched(self, node: Node) -> dict[Index, Array]:
        step = self.of_node[node] = self._reading(node, node.operands, _is_pinned(node))
        results = {index: Array(Type.of(shape), step, index) for index, shape in leaves(node.message.shape)}
        if node.opcode in _HOLDING:  # Its first result is its operands, which are in use until its end reads that.
            operands = (array for operand in node.operands for array in self.arrays[operand].values())
            results |= dict(zip([index for index in results if index[0] == 0], operands, strict=True))
        elif node.opcode == "copy-start":  # Its second result is its operand.
            results[(1,)] = self.operand(step, 0)
        step.writes = [array for array in results.values() if array.origin is step]
        for result, operand in self._in_place(node, results):
            result.share(operand, surely=True)
        true_results = [array for array in step.writes if node.opcode not in _HOLDING or array.index[0] == 1]
        for result, operand in _alike(true_results, step.reads) if self._may_be_in_place(node) else ():
            result.share(operand)
        if node.opcode.endswith(("-start", "-update")):
            results |= {(-1, k): array for k, array in enumerate(step.reads)}
        return results

    def _in_place(self, node: Node, results: dict[Index, Array]) -> Iterator[tuple[Array, Array]]:
        inputs = [self.arrays[operand] for operand in node.operands]
        for alias in node.message.aliases:
            pair = results.get(tuple(alias.output_index)), inputs[alias.operand : alias.operand + 1]
            if pair[0] and pair[1] and (operand := pair[1][0].get(tuple(alias.operand_index))):
                yield pair[0], operand
        if node.opcode in ("while", *_FORWARDS):
            yield from ((array, inputs[0][index]) for index, array in results.items())
        elif node.opcode.endswith("-done") and node.operands[0].opcode in _HOLDING:
            yield from ((array, inputs[0][1, *index]) for index, array in results.items() if (1, *index) in inputs[0])
        elif node.opcode == "copy-done":
            yield results[()], inputs[0][(0,)]
        elif node.opcode == "fusion":
            for array, result in zip(results.values(), node.called[0].results, strict=False):
                if parameter := updated_parameter(result):
                    yield array, inputs[parameter.message.parameter_number][()]

    @staticmethod
    def _may_be_in_place(node: Node) -> bool:
        if node.opcode != "fusion":
            return node.opcode not in ("while", "copy", "custom-call", *_FORWARDS)
        known = [result.behind("bitcast") for result in node.called[0].results if updated_parameter(result)]
        others = (each for each in node.called[0].with_opcode(*_IN_PLACE) if each not in known)
        return any(each.opcode != "custom-call" or each.message.aliases for each in others)

    def _add_control_edges(self) -> None:
        """Links the steps. An edge from a view comes from its arrays' writers, and one to it goes to their readers."""
        place = {node: index for index, node in enumerate(self.computation.in_order)}
        for node in self.computation.nodes.values():
            for earlier in (self.computation.nodes[local(number)] for number in node.message.control_ids):
                writers = [array.writer for array in self.arrays[earlier].values() if array.writer]
                readers = [
                    s for a in self.arrays[node].values() for s in a.readers if s.node and place[s.node] > place[node]
                ]
                pair = (
                    ([self.of_node[n]] if n in self.of_node else steps)
                    for n, steps in ((earlier, writers), (node, readers))
                )
                for first, second in itertools.product(*pair):
                    second.follows.append(first)
                    first.precedes.append(second)

    def _share_with_the_caller(self, caller: Node | None) -> None:
        results, nodes = self.arrays[self.computation.root], self.computation.with_opcode("parameter")
        parameters = {node.message.parameter_number: self.arrays[node] for node in nodes}
        pairs: Iterable[tuple[Array, Array]]
        if caller is None:  # Donated arguments.
            aliases = self.computation.program.message.aliases.entries
            pairs = ((results[tuple(a.output_index)], parameters[a.operand][tuple(a.operand_index)]) for a in aliases)
        elif caller.opcode == "while":
            pairs = ((results[index], array) for index, array in parameters[0].items() if index in results)
        else:
            pairs = _alike(results.values(), (array for arrays in parameters.values() for array in arrays.values()))
        for result, parameter in pairs:
            result.share(parameter)
