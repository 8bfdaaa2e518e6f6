"""Writes new instructions and a new order into a module's message."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fusednorm.kernels.hlo import messages
from fusednorm.kernels.hlo.program import TUPLE, Computation, Index, Node, Program, Type, local
from fusednorm.kernels.hlo.steps import VIEWS
from fusednorm.kernels.walking import walk

# XLA's reduction emitter aborts the process unless one block of threads can take all of a result's terms.
_MOST_TERMS_DOWN_A_COLUMN, _MOST_TERMS_ALONG_A_ROW = 32 * 128, 1024 * 16
LAST_START = 2**31 - 1  # That `start_of_a_slice` can give.


def most_slabs(are_adjacent: bool) -> int:
    """How many slabs `with_sum_of_slabs` may be given, by whether one result's terms lie together in memory."""
    return _MOST_TERMS_ALONG_A_ROW if are_adjacent else _MOST_TERMS_DOWN_A_COLUMN


def _in_order(instructions: Mapping[int, Any], roots: Iterable[int]) -> list[Any]:
    """Those instructions and all that they need, each after its operands."""
    return [instructions[each] for each in walk(roots, lambda number: map(local, instructions[number].operand_ids))]


class Editor:
    """Makes a changed copy of a program's message."""

    def __init__(self, program: Program) -> None:
        # Numbers go on from those of an earlier edit, so that names stay apart.
        self.program, self._serial = program, itertools.count(len(list(program.nodes())))
        self._ids = itertools.count(max(program.computations) + 1)
        self._computations = {number: each.message for number, each in program.computations.items()}
        self._sequences = {number: list(sequence.ids) for number, sequence in program.sequences.items()}
        self._numbers = itertools.count(
            1 + max(local(each.id) for computation in self._computations.values() for each in computation.instructions)
        )

    def adopt(self, instruction: Any, computation_id: int, operands: Iterable[int], stem: str = "") -> Any:
        """Gives it a name and an id of its own."""
        instruction.name = f"{stem or 'fusednorm_' + instruction.opcode}.{next(self._serial)}"
        instruction.metadata.ClearField("scheduling_name")
        instruction.id, instruction.operand_ids[:] = computation_id << 32 | next(self._numbers), operands
        return instruction

    def _new(self, number: int, opcode: str, of_type: Type, *operands: Any, **fields: Any) -> Any:
        instruction = messages.Instruction(opcode=opcode, shape=of_type.message(), **fields)
        return self.adopt(instruction, number, (operand.id for operand in operands))

    def _add(self, number: int, instructions: Sequence[Any], like: Computation, is_fusion: bool) -> None:
        self._computations[number] = messages.Computation(
            name=f"fusednorm_part.{number}",
            id=number,
            instructions=instructions,
            root_id=instructions[-1].id,
            is_fusion=is_fusion,
            execution_thread=like.message.execution_thread,
        )

    def _scalar(self, number: int, dtype: np.dtype, value: float) -> Any:
        scalar = Type(dtype, (), ())
        literal = {"shape": scalar.message(), f"{'f' if dtype.kind == 'f' else 's'}{8 * dtype.itemsize}": [value]}
        return self._new(number, "constant", scalar, literal=literal)

    def _combiner(self, opcode: str, dtype: np.dtype, like: Computation) -> int:
        number, scalar = next(self._ids), Type(dtype, (), ())
        terms = [self._new(number, "parameter", scalar, parameter_number=k) for k in range(2)]
        self._add(number, [*terms, self._new(number, opcode, scalar, *terms)], like, is_fusion=False)
        self._sequences[number] = [each.id for each in self._computations[number].instructions]
        return number

    def _fusion(self, number: int, instructions: Sequence[Any], like: Computation) -> Any:
        self._add(number, instructions, like, is_fusion=True)
        kind = "kInput" if any(each.opcode == "reduce" for each in instructions) else "kLoop"
        return messages.Instruction(
            opcode="fusion", shape=instructions[-1].shape, called_ids=[number], fusion_kind=kind
        )

    def _with_its_cone(self, root: Node, number: int, parameters: Sequence[Node | None]) -> dict[Node, Any]:
        """Copies of that fused instruction and all that it needs, for a computation with those parameters."""
        new: dict[Node, Any] = {}
        for node in root.cone():
            new[node] = self.adopt(
                messages.copy_of(node.message), number, (new[operand].id for operand in node.operands)
            )
            if node.opcode == "parameter":
                new[node].parameter_number = parameters.index(node)
        return new

    def update_with(self, part: Node, whole: Type, corner: Sequence[int]) -> tuple[Any, list[int]]:
        """A fusion that writes that fused instruction into its first operand, and the old numbers of its others."""
        number, parameters = next(self._ids), [node for node in part.cone() if node.opcode == "parameter"]
        given, new = self._new(number, "parameter", whole), self._with_its_cone(part, number, [None, *parameters])
        places = [self._scalar(number, np.dtype("int32"), each) for each in corner]
        updated = self._new(number, "dynamic-update-slice", whole, given, new[part], *places)
        fusion = self._fusion(number, [given, *new.values(), *places, updated], part.owner)
        return fusion, [node.message.parameter_number for node in parameters]

    def by_itself(self, node: Node, parameters: Sequence[Node]) -> Any:
        """A fusion that works that instruction out from those parameters of its own fusion."""
        number = next(self._ids)
        return self._fusion(number, list(self._with_its_cone(node, number, parameters).values()), node.owner)

    def start_of_a_slice(self, place: Node, parameters: Sequence[Node]) -> Any:
        """A fusion that works that integer out from those parameters of its own fusion, as the nearest int32."""
        number = next(self._ids)
        new = self._with_its_cone(place, number, parameters)
        wide, narrow = (Type(np.dtype(name), (), ()) for name in ("int64", "int32"))
        low, high = (self._scalar(number, wide.dtype, each) for each in (0, LAST_START))
        widened = self._new(number, "convert", wide, new[place])
        clamped = self._new(number, "clamp", wide, low, widened, high)
        last = [low, high, widened, clamped, self._new(number, "convert", narrow, clamped)]
        return self._fusion(number, [*new.values(), *last], place.owner)

    def refitted_sums(self, given: Type, wanted: Type, like: Computation) -> Any:
        """A fusion that turns a flat array of slabs into another number of slabs, which have the same sum."""
        number, times = next(self._ids), math.ceil(given.size / wanted.size)
        body = [self._new(number, "parameter", given), zero := self._scalar(number, given.dtype, 0)]
        padding = {"dimensions": [{"high": times * wanted.size - given.size}]}
        body.append(self._new(number, "pad", given._replace(shape=(times * wanted.size,)), *body, padding=padding))
        if times > 1:
            body.append(self._new(number, "bitcast", Type(given.dtype, (times, wanted.size), (0, 1)), body[-1]))
            summing = {"dimensions": [0], "called_ids": [self._combiner("add", given.dtype, like)]}
            body.append(self._new(number, "reduce", given._replace(shape=(wanted.size,)), body[-1], zero, **summing))
        return self._fusion(number, [*body, self._new(number, "bitcast", wanted, body[-1])], like)

    def with_sum_of_slabs(self, result: Node, summing: Node, partial: Type, axis: int) -> tuple[int, list[int]]:
        """A fused computation for one result of another, where the sum of its first parameter's slabs replaces a sum.

        A maximum stays a maximum. Also gives the numbers that its other parameters had.
        """
        adder, number = self._combiner(summing.called[0].root.opcode, partial.dtype, result.owner), next(self._ids)
        first = [
            self._new(number, "parameter", partial),
            self._scalar(number, partial.dtype, 0 if summing.called[0].root.opcode == "add" else -math.inf),
        ]
        wide = summing.type._replace(dtype=partial.dtype)
        first.append(self._new(number, "reduce", wide, *first, dimensions=[axis], called_ids=[adder]))
        if wide != summing.type:
            first.append(self._new(number, "convert", summing.type, first[-1]))
        new, kept = {summing: first.pop()}, list[int]()
        for node in (node for node in result.cone(until=summing) if node is not summing):
            new[node] = self.adopt(
                messages.copy_of(node.message), number, (new[operand].id for operand in node.operands)
            )
            if node.opcode == "parameter":
                kept.append(node.message.parameter_number)
                new[node].parameter_number = len(kept)
        self._add(number, [*first, *new.values()], result.owner, is_fusion=True)
        return number, kept

    def rewrite(self, computation: Computation, instructions: list[Any], root_id: int) -> None:
        new = messages.Computation()
        new.CopyFrom(computation.message)
        new.ClearField("instructions")
        new.instructions.extend(instructions)
        new.root_id = root_id
        self._computations[new.id], self._sequences[new.id] = new, [each.id for each in instructions]

    def finish(self, entry: Computation | None = None) -> Any:
        """The new module's message, without the computations that nothing calls any more. It may get a new entry."""

        def called(number: int) -> Iterator[int]:
            return (each for instruction in self._computations[number].instructions for each in instruction.called_ids)

        module = messages.copy_of(self.program.message)
        if entry:
            module.entry_id = entry.message.id
            module.ClearField("aliases")
            self._computations[module.entry_id].ClearField("signature")
        live = {number: self._computations[number] for number in walk([module.entry_id], called)}
        module.ClearField("computations")
        module.computations.extend(live.values())
        module.schedule.ClearField("entries")
        for number in (number for number in live if number in self._sequences):
            module.schedule.entries.add(computation_id=number, sequence={"ids": self._sequences[number]})
        return module


class Rewrite:
    """One computation, launch by launch. Instructions that launch nothing are put just before their first user."""

    def __init__(self, editor: Editor, computation: Computation) -> None:
        self.editor, self._computation = editor, computation
        self._instructions = {node.id: messages.copy_of(node.message) for node in computation.nodes.values()}
        self._launches: list[int] = []
        self._results: dict[int, dict[Index, int]] = {}  # What stands for each array of an instruction that is gone.

    def add(self, instruction: Any, operands: Iterable[int], stem: str = "") -> Any:
        self.editor.adopt(instruction, self._computation.message.id, operands, stem)
        self._instructions[local(instruction.id)] = instruction
        if instruction.opcode not in VIEWS:
            self._launches.append(local(instruction.id))
        return instruction

    def view(self, opcode: str, operand: int, shape: Any, **fields: Any) -> int:
        return self.add(messages.Instruction(opcode=opcode, shape=shape, **fields), [operand]).id

    def keep(self, node: Node) -> Any:
        self._launches.append(node.id)
        return self._instructions[node.id]

    def stand_in(self, node: Node, index: Index, new_id: int) -> None:
        self._results.setdefault(node.id, {})[index] = new_id

    def _renamed(self) -> dict[int, int]:
        """The new id of each instruction that is gone. A tuple that is used whole is built again."""
        renamed = {number: results[()] for number, results in self._results.items() if () in results}
        for node in self._computation.with_opcode("get-tuple-element"):
            if new_id := self._results.get(node.operands[0].id, {}).get((node.message.tuple_index,)):
                renamed[node.id] = new_id
        for number, results in self._results.items():
            shape = self._instructions[number].shape
            if shape.element_type == TUPLE and len(results) == len(shape.tuple_shapes):
                whole = messages.Instruction(opcode="tuple", shape=shape)
                renamed[number] = self.add(whole, (results[index] for index in sorted(results))).id
        return renamed

    def finish(self, control_edges: Mapping[int, Sequence[int]]) -> None:
        """Hands the computation to the editor. `control_edges` gives each launch's predecessors."""
        renamed, root_id = self._renamed(), self._computation.message.root_id
        for instruction in self._instructions.values():
            instruction.operand_ids[:] = [renamed.get(local(number), number) for number in instruction.operand_ids]
            instruction.control_ids[:] = control_edges.get(instruction.id, ())
        root_id = renamed.get(local(root_id), root_id)
        parameters = [node.id for node in self._computation.with_opcode("parameter")]
        ordered = _in_order(self._instructions, [*parameters, *self._launches, local(root_id)])
        if [local(each.id) for each in ordered if each.opcode not in VIEWS] != self._launches:
            raise AssertionError("a launch would run before its operands, or one that was replaced is still needed")
        self.editor.rewrite(self._computation, ordered, root_id)
