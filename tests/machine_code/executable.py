"""Compiles a function for GPUs, and runs that very program here, instruction by instruction in its schedule.

Our kernels run in the simulator, and XLA's on the CPU. Each array has a first axis for the devices.
"""

import dataclasses
import functools
import re
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src.interpreters import mlir
from jaxlib.mlir import ir

from fusednorm.kernels import offline
from fusednorm.kernels.hlo.program import TUPLE, Type, leaves
from fusednorm.kernels.ir import device
from tests.machine_code import buffers, on_cpu, payloads, simulator
from tests.machine_code.memory import require
from tests.machine_code.simulator import Kernel

_TARGETS = r"triton_kernel_call(?:_ffi)?|mosaic_gpu_v2"


class Call(NamedTuple):
    """A place in the program that launches a kernel."""

    kernel: Kernel
    operands: tuple[jax.ShapeDtypeStruct, ...]
    results: tuple[jax.ShapeDtypeStruct, ...]
    needed: list[int]  # The results that the program goes on to use, and that the kernel must fill.
    aliases: dict[int, int]  # The operand whose memory each of these results takes.


class Launch(NamedTuple):
    kernel: Kernel
    trips: list[int]  # Of each program's main loop.


class Outcome(NamedTuple):
    results: Any  # The function's, as NumPy arrays.
    launches: list[Launch]  # On the first device, in order.


def _options(node):
    config = node.owner.program.config(node)
    if node.message.target == "triton_kernel_call":  # jax-triton 0.3 has only the bytes.
        return {"opaque": config}
    with mlir.make_ir_context():
        entries = {entry.name: entry.attr for entry in ir.DictAttr(ir.Attribute.parse(config.decode()))}
        return {name: a.value_bytes if isinstance(a, ir.StringAttr) else a.value for name, a in entries.items()}


def _types(shape):
    return [Type.of(each) for _, each in leaves(shape)]


def _structs(types):
    return tuple(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in types)


def _nested(shape, arrays):
    return tuple(_nested(each, arrays) for each in shape.tuple_shapes) if shape.element_type == TUPLE else next(arrays)


def _is_used(node, k):
    users = (each for each in node.owner.nodes.values() if node in each.operands)
    return node is node.owner.root or any(u.opcode != "get-tuple-element" or u.message.tuple_index == k for u in users)


class Executable:
    """Compiles once, for arrays or `ShapeDtypeStruct`s, which may be sharded. `edit` may spoil each kernel's PTX."""

    def __init__(self, function, *arrays, gpu=device.H100, edit=lambda ptx: ptx, donate_argnums=()):
        self._lowered = offline.lower(function, *arrays, gpu=gpu, donate_argnums=donate_argnums)
        with jax.default_device(offline.devices(gpu)[0]):
            self.compiled, self._program, self._buffers = buffers.compile_and_check(self._lowered)
        every = (node for each in self._program.computations.values() for node in each.with_opcode("custom-call"))
        kernels = (node for node in every if re.fullmatch(_TARGETS, node.message.target))
        self._calls = {node: self._read_call(node, gpu, edit) for node in kernels}
        self.calls = list(self._calls.values())
        self._runner = functools.cache(self._new_runner)

    def _read_call(self, node, gpu, edit):
        options, results = _options(node), _structs(_types(node.message.shape))
        operands = _structs(operand.type for operand in node.operands)
        if "opaque" in options:
            kernel = payloads.triton_kernel(options["opaque"])
        else:
            kernel = payloads.mosaic_kernel(tuple(options.items()), operands, results, gpu)
        require(kernel.shared_bytes <= gpu.shared_memory, f"{kernel} asks for more shared memory than there is")
        aliases = {} if node.owner not in self._program.launching() else self._buffers.shared(node)
        needed = [k for k in range(len(results)) if _is_used(node, k) and k not in aliases]
        return Call(dataclasses.replace(kernel, ptx=edit(kernel.ptx)), operands, results, needed, aliases)

    def _simulated(self, node, *arrays):
        call, types, found = self._calls[node], _types(node.message.shape), []
        laid_out = [on_cpu.in_memory(array, operand.type) for array, operand in zip(arrays, node.operands, strict=True)]
        for index in range(self._devices):
            own = [np.array(array[index], order="C") for array in laid_out]
            results = [
                own[call.aliases[k]] if k in call.aliases else np.zeros(each.size, each.dtype)
                for k, each in enumerate(types)
            ]
            trips = simulator.execute(call.kernel, own, results, needed=call.needed)
            self._launches += [Launch(call.kernel, trips)] * (index == 0)
            found.append([result.ravel().view(each.dtype) for result, each in zip(results, types, strict=True)])
        return [on_cpu.from_memory(np.stack(each), t) for each, t in zip(zip(*found, strict=True), types, strict=True)]

    def _new_runner(self, node, end):
        """For an instruction whose arrays are `end`'s."""
        if node in self._calls:
            return functools.partial(self._simulated, node)
        if node.message.target == "AllocateBuffer":
            return lambda: [np.full((self._devices, *node.type.shape), -1).astype(node.type.dtype)]
        if node.message.target.startswith(("__cublas", "__cudnn")):
            line = re.search(rf"%{re.escape(node.message.name)} = .*", self.compiled.as_text())[0]
            return on_cpu.library_call(node, line)
        return on_cpu.instruction(node, end.message.shape, self._devices)

    def _value(self, node, inputs):
        match node.opcode:
            case "tuple":
                return tuple(inputs)
            case "get-tuple-element":
                return inputs[0][node.message.tuple_index]
            case "bitcast":
                flat = np.ascontiguousarray(on_cpu.in_memory(inputs[0], node.operands[0].type))
                return on_cpu.from_memory(flat.reshape(self._devices, -1).view(node.type.dtype), node.type)
            case "copy" | "copy-start" | "opt-barrier" | "add-dependency":
                return inputs[0]
            case "partition-id":
                return np.arange(self._devices, dtype=np.uint32)
            case "call" | "async-start":
                return self._evaluated(node.called[0], inputs)
            case "fusion" if node.called[0].with_opcode("custom-call"):  # XLA lets a kernel read a slice in place.
                return self._evaluated(node.called[0], inputs)
            case "conditional":
                (choice,) = np.unique(inputs[0])
                branch = int(not choice) if choice.dtype == bool else int(choice)
                return self._evaluated(node.called[branch], [inputs[1 + branch]])
            case "while":
                (body, condition), (state,) = node.called, inputs
                while self._evaluated(condition, [state]).all():
                    state = self._evaluated(body, [state])
                return state
        if node.opcode.endswith("-done"):
            return inputs[0]
        users = (each for each in node.owner.nodes.values() if node in each.operands)
        end = next(users) if node.opcode.endswith("-start") else node
        return _nested(end.message.shape, iter(self._runner(node, end)(*inputs)))

    def _evaluated(self, computation, arguments):
        values = {}
        is_scheduled = computation.message.id in self._program.sequences
        for node in computation.in_order if is_scheduled else computation.nodes.values():
            inputs = [values[operand] for operand in node.operands]
            is_given = node.opcode == "parameter"
            values[node] = arguments[node.message.parameter_number] if is_given else self._value(node, inputs)
        return values[computation.root]

    def __call__(self, *arrays):
        executable, self._launches = self.compiled._executable, []
        constants = list(getattr(self._lowered._lowering, "const_args", ()))
        given = [*constants, *jax.tree.leaves(arrays)]
        kept = [np.asarray(given[index]) for index in sorted(executable._kept_var_idx)]
        types = [node.type for node in sorted(self._program.entry.with_opcode("parameter"), key=_parameter_number)]
        outputs, tree = jax.tree.flatten(self._lowered.out_info)
        self._devices = executable._out_shardings[0].num_devices
        shards = [
            np.stack([array[index] for index in _indices(sharding, array.shape)]).astype(of_type.dtype)
            for array, sharding, of_type in zip(kept, executable._in_shardings, types, strict=True)
        ]
        found = jax.tree.leaves(self._evaluated(self._program.entry, shards))
        results = [np.empty(output.shape, output.dtype) for output in outputs]
        for result, sharding, parts in zip(results, executable._out_shardings, found, strict=True):
            for index, part in zip(_indices(sharding, result.shape), parts, strict=True):
                result[index] = part
        return Outcome(tree.unflatten(results), self._launches)


def _parameter_number(node):
    return node.message.parameter_number


def _indices(sharding, shape):
    return map(sharding.devices_indices_map(shape).get, sharding._device_assignment)


def run(function, *arrays, **options):
    return Executable(function, *arrays, **options)(*arrays)
