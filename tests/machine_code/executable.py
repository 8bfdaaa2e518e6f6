"""Compiles a function for GPUs, and runs that very program here, with our kernels as PTX in the simulator."""

import dataclasses
import re
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src.interpreters import mlir
from jaxlib.mlir import ir

from fusednorm.kernels import offline
from fusednorm.kernels.fuse.running.executor import Executor, on_memory
from fusednorm.kernels.ir import device
from tests.machine_code import buffers, payloads, simulator
from tests.machine_code.memory import require
from tests.machine_code.simulator import Kernel

_TARGETS = r"triton_kernel_call(?:_ffi)?|mosaic_gpu_v2"


class KernelCall(NamedTuple):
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
    launches: list[Launch]  # In order. Each device has its own, unless it only repeats the first one's.


def _options(node):
    config = node.config
    if node.message.target == "triton_kernel_call":  # jax-triton 0.3 has only the bytes.
        return {"opaque": config}
    with mlir.make_ir_context():
        entries = {entry.name: entry.attr for entry in ir.DictAttr(ir.Attribute.parse(config.decode()))}
        return {name: a.value_bytes if isinstance(a, ir.StringAttr) else a.value for name, a in entries.items()}


def _structs(types):
    return tuple(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in types)


def _is_used(node, k):
    users = (each for each in node.owner.nodes.values() if node in each.operands)
    return node is node.owner.root or any(u.opcode != "get-tuple-element" or u.message.tuple_index == k for u in users)


class Simulated:
    """A program that `buffers.checked` gave. `edit` may spoil each kernel's PTX."""

    def __init__(self, checked, gpu, edit):
        self.compiled, self._program, self._buffers = checked
        kernels = (node for node in self._program.nodes() if re.fullmatch(_TARGETS, node.message.target))
        self._calls = {node: self._read_call(node, gpu, edit) for node in kernels}
        self.calls = list(self._calls.values())
        self._devices = self.compiled._executable._out_shardings[0].num_devices
        self._executor = Executor(self._program, self._devices, self._simulated)

    def _read_call(self, node, gpu, edit):
        options, results = _options(node), _structs(node.types)
        operands = _structs(operand.type for operand in node.operands)
        if "opaque" in options:
            kernel = payloads.triton_kernel(options["opaque"])
        else:
            kernel = payloads.mosaic_kernel(tuple(options.items()), operands, results, gpu)
        require(kernel.shared_bytes <= gpu.shared_memory, f"{kernel} asks for more shared memory than there is")
        aliases = {} if node.owner not in self._program.launching() else self._buffers.shared(node)
        needed = [k for k in range(len(results)) if _is_used(node, k) and k not in aliases]
        return KernelCall(dataclasses.replace(kernel, ptx=edit(kernel.ptx)), operands, results, needed, aliases)

    def _simulated(self, node):
        call = self._calls[node]

        def launch(*arrays):
            own = [array.reshape(operand.shape) for array, operand in zip(arrays, call.operands, strict=True)]
            results = [
                own[call.aliases[k]] if k in call.aliases else np.zeros(each.size, each.dtype)
                for k, each in enumerate(call.results)
            ]
            self._launches.append(Launch(call.kernel, simulator.execute(call.kernel, own, results, needed=call.needed)))
            return results

        return on_memory(node, launch)

    def on_one_device(self, arrays):
        self._launches = []
        results = self._executor._evaluated(self._program.entry, [np.array(array)[None] for array in arrays])
        return [each[0] for each in jax.tree.leaves(results)]


class Executable(Simulated):
    """Compiles once, for arrays or `ShapeDtypeStruct`s, which may be sharded."""

    def __init__(self, function, *arrays, gpu=device.H100, edit=lambda ptx: ptx, **options):
        self._lowered = offline.lower(function, *arrays, gpu=gpu, **options)
        with jax.default_device(offline.devices(gpu)[0]):
            super().__init__(buffers.compile_and_check(self._lowered), gpu, edit)

    def __call__(self, *arrays):
        executable, self._launches = self.compiled._executable, []
        given = [*getattr(self._lowered._lowering, "const_args", ()), *jax.tree.leaves(arrays)]
        kept = [given[index] for index in sorted(executable._kept_var_idx)]
        outputs, tree = jax.tree.flatten(self._lowered.out_info)
        pairs = zip(outputs, executable._out_shardings, strict=True)
        types = [jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=sharding) for each, sharding in pairs]
        return Outcome(tree.unflatten(self._executor(kept, executable._in_shardings, types)), self._launches)


def run(function, *arrays, **options):
    return Executable(function, *arrays, **options)(*arrays)
