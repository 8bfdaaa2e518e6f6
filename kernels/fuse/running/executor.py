"""Runs a program that was scheduled for GPUs on the CPU, one instruction at a time in its schedule.

Arrays are NumPy's, with a first axis for the devices. Each is a new one, so no instruction can spoil another's.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from fusednorm.kernels.fuse.running import libraries, on_cpu
from fusednorm.kernels.fuse.running.on_cpu import Runner
from fusednorm.kernels.hlo.program import TUPLE, Computation, Node, Program, Type


def in_memory(array: np.ndarray, of_type: Type) -> np.ndarray:
    """The array with its axes in the order in which they lie in the GPU's memory."""
    return np.transpose(array, (0, *(axis + 1 for axis in of_type.order)))


def from_memory(array: np.ndarray, of_type: Type) -> np.ndarray:
    laid_out = np.reshape(array, (len(array), *(of_type.shape[axis] for axis in of_type.order)))
    return np.transpose(laid_out, (0, *(1 + np.argsort(of_type.order).astype(int))))


def on_memory(node: Node, kernel: Runner) -> Runner:
    """A runner for a kernel whose operands and results are flat copies of one device's memory."""

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        flat = (in_memory(array[None], each.type).flatten() for array, each in zip(arrays, node.operands, strict=True))
        results = zip(kernel(*flat), node.types, strict=True)
        return [from_memory(result.reshape(1, -1).view(each.dtype), each)[0] for result, each in results]

    return run


def _nested(shape: Any, arrays: Iterator[np.ndarray]) -> Any:
    return tuple(_nested(each, arrays) for each in shape.tuple_shapes) if shape.element_type == TUPLE else next(arrays)


class Executor:
    def __init__(self, program: Program, devices: int, kernel_for: Callable[[Node], Runner]) -> None:
        """`kernel_for` gives what runs a custom call on one device, unless `libraries.py` knows it."""
        self._program, self._devices, self._kernel_for = program, devices, kernel_for
        self._runner = functools.cache(self._new_runner)
        for call in (node for node in program.nodes() if node.opcode == "custom-call"):
            self._runner(call, call)  # So that one that can't run is an error now, and not inside a callback.

    def _new_runner(self, node: Node, end: Node) -> Runner:
        """What runs an instruction on all devices. Its results are `end`'s."""
        if node.opcode.startswith(on_cpu.COLLECTIVES):
            return on_cpu.collective(node, end, self._devices)
        if node.opcode != "custom-call":
            run = on_cpu.instruction(node, end)
        elif node.message.target == "AllocateBuffer":
            run = lambda: [np.full(node.type.shape, -1).astype(node.type.dtype)]  # noqa: E731
        else:
            run = libraries.call(node) or self._kernel_for(node)

        def on_each_device(*arrays: np.ndarray) -> list[np.ndarray]:
            found = [run(*(array[0] for array in arrays))]
            for index in range(1, self._devices):
                is_a_replica = all(array[index].tobytes() == array[0].tobytes() for array in arrays)
                found.append(found[0] if is_a_replica else run(*(array[index] for array in arrays)))
            return list(map(np.stack, zip(*found, strict=True)))

        return on_each_device

    def _value(self, node: Node, inputs: list[Any]) -> Any:
        match node.opcode:
            case "tuple":
                return tuple(inputs)
            case "get-tuple-element":
                return inputs[0][node.message.tuple_index]
            case "bitcast":
                flat = np.ascontiguousarray(in_memory(inputs[0], node.operands[0].type))
                return from_memory(flat.reshape(self._devices, -1).view(node.type.dtype), node.type)
            case "copy" | "copy-start" | "opt-barrier" | "add-dependency":
                return inputs[0]
            case "partition-id":
                return np.arange(self._devices, dtype=np.uint32)
            case "call" | "async-start":
                return self._evaluated(node.called[0], inputs)
            case "fusion" if node.called[0].with_opcode("custom-call"):  # XLA lets a kernel read a slice in place.
                return self._evaluated(node.called[0], inputs)
            case "conditional":
                choice, last = _agreed(inputs[0]), len(node.called) - 1
                branch = int(not choice) if isinstance(choice, bool) else choice if 0 <= choice < last else last
                return self._evaluated(node.called[branch], [inputs[1 + branch]])
            case "while":
                (body, condition), (state,) = node.called, inputs
                while _agreed(self._evaluated(condition, [state])):
                    state = self._evaluated(body, [state])
                return state
        if node.opcode.endswith("-done"):
            return inputs[0]
        users = (each for each in node.owner.nodes.values() if node in each.operands)
        end = next(users) if node.opcode.endswith("-start") else node
        return _nested(end.message.shape, iter(self._runner(node, end)(*inputs)))

    def _evaluated(self, computation: Computation, arguments: Sequence[Any]) -> Any:
        values: dict[Node, Any] = {}
        last_users = {operand: node for node in computation.in_order for operand in node.operands}
        for node in computation.in_order:
            inputs, is_given = [values[operand] for operand in node.operands], node.opcode == "parameter"
            values[node] = arguments[node.message.parameter_number] if is_given else self._value(node, inputs)
            for operand in {each for each in node.operands if last_users[each] is node} - {computation.root}:
                del values[operand]
        return values[computation.root]

    def __call__(self, arrays: Sequence[Any], given: Sequence[Any], results: Sequence[Any]) -> list[np.ndarray]:
        """The program's results, from whole arrays. `given` are their shardings, and `results` are sharded types."""
        shards = [
            np.stack([np.asarray(array)[index] for index in _indices(sharding, np.shape(array))])
            for array, sharding in zip(arrays, given, strict=True)
        ]
        found = [np.empty(each.shape, each.dtype) for each in results]
        parts = jax.tree.leaves(self._evaluated(self._program.entry, shards))
        for whole, each, own in zip(found, results, parts, strict=True):
            for index, part in zip(_indices(each.sharding, whole.shape), own, strict=True):
                whole[index] = part
        return found


def _agreed(condition: np.ndarray) -> Any:
    if len(np.unique(condition)) > 1:
        raise NotImplementedError(
            "interpret=True runs all devices in step, but these take different branches or loop for different lengths. "
            "Put fuse around the function inside that branch or loop."
        )
    return condition[0].item()


def _indices(sharding: Any, shape: tuple[int, ...]) -> list[Any]:
    """Each device's part of an array, in the order of the program's devices."""
    return list(sharding.devices_indices_map(shape).values())
