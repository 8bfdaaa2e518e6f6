"""Runs one instruction of a GPU's program with XLA on the CPU."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusednorm.kernels.compat import cpu
from fusednorm.kernels.hlo import messages
from fusednorm.kernels.hlo.program import TUPLE, Computation, Node

Runner = Callable[..., Sequence[np.ndarray]]  # From an instruction's operands to its arrays.
COLLECTIVES = ("all-", "collective-", "reduce-scatter")
_ONLY_ON_A_GPU = ("metadata", "backend_config", "payload", "control_ids", "attributes", "aliases", "fusion_kind")


def _plain(shape: Any) -> Any:
    """The shape in the default layout."""
    if shape.element_type == TUPLE:
        return messages.Shape(element_type=TUPLE, tuple_shapes=map(_plain, shape.tuple_shapes))
    layout = {"minor_to_major": range(len(shape.dimensions))[::-1]}
    return messages.Shape(element_type=shape.element_type, dimensions=shape.dimensions, layout=layout)


class _Module:
    """One instruction with all that it calls, without what only a GPU has: fusions, layouts and bitcasts."""

    def __init__(self, node: Node, result_shape: Any) -> None:
        self._computations, self._numbers, self._ids = list[Any](), dict[Computation, int](), itertools.count(1)
        body: list[Any] = []
        for number, operand in enumerate(node.operands):
            self._add(body, messages.Instruction(opcode="parameter", parameter_number=number), operand.message.shape)
        entry = self._finished(body, self._copied(body, node, list(body), result_shape))
        self.message = messages.Module(name="one", computations=self._computations, entry_id=entry.id)
        self.message.signature.CopyFrom(entry.signature)

    def _add(self, body: list[Any], instruction: Any, shape: Any, *operands: Any) -> Any:
        instruction.id = next(self._ids)
        instruction.name, instruction.operand_ids[:] = f"i{instruction.id}", [each.id for each in operands]
        instruction.shape.CopyFrom(_plain(shape))
        body.append(instruction)
        return instruction

    def _finished(self, body: list[Any], root: Any) -> Any:
        parameters = sorted((each for each in body if each.opcode == "parameter"), key=lambda p: p.parameter_number)
        signature = dict(parameters=[p.shape for p in parameters], parameter_names=[p.name for p in parameters])
        number = len(self._computations) + 1
        made = messages.Computation(name=f"c{number}", id=number, instructions=body, root_id=root.id)
        made.signature.CopyFrom(type(made.signature)(result=root.shape, **signature))
        self._computations.append(made)
        return made

    def _called(self, computation: Computation) -> int:
        if computation not in self._numbers:
            body, new = list[Any](), dict[Node, Any]()
            for node in computation.nodes.values():
                new[node] = self._copied(body, node, [new[each] for each in node.operands], node.message.shape)
            self._numbers[computation] = self._finished(body, new[computation.root]).id
        return self._numbers[computation]

    def _copied(self, body: list[Any], node: Node, operands: Sequence[Any], shape: Any) -> Any:
        def moved(opcode: str, operand: Any, sizes: Sequence[int], **fields: Any) -> Any:
            sized = messages.Shape(element_type=operand.shape.element_type, dimensions=sizes)
            return self._add(body, messages.Instruction(opcode=opcode, **fields), sized, operand)

        if node.opcode == "bitcast":
            old, new = node.operands[0].type, node.type
            value = moved("transpose", operands[0], [old.shape[axis] for axis in old.order], dimensions=old.order)
            value = moved("reshape", value, [new.shape[axis] for axis in new.order])
            value = moved("transpose", value, new.shape, dimensions=np.argsort(new.order).astype(int))
            return self._add(body, messages.Instruction(opcode="bitcast-convert"), shape, value)
        copy = messages.copy_of(node.message)
        for field in (*_ONLY_ON_A_GPU, "channel_id", "use_global_device_ids"):  # The devices are replicas here.
            copy.ClearField(field)
        copy.opcode = "call" if node.opcode == "fusion" else node.opcode.removesuffix("-start")
        copy.called_ids[:] = map(self._called, node.called)
        return self._add(body, copy, shape, *operands)


_compiled = functools.lru_cache(maxsize=256)(cpu.compiled)  # Identical layers have identical instructions.


def collective(node: Node, end: Node, devices: int) -> Runner:
    """Its arrays have a first axis for the devices."""
    return _compiled(_Module(node, end.message.shape).message.SerializeToString(), devices)


def instruction(node: Node, end: Node) -> Runner:
    """A runner for one device. Its results are `end`'s."""
    run = collective(node, end, 1)
    return lambda *arrays: [each[0] for each in run(*(array[None] for array in arrays))]
