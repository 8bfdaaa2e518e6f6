"""Compiles a function for a GPU, and runs it here: its kernels in the simulator, and all else in XLA on the CPU.

The CPU gets the module that was lowered for the GPU, with a host callback in the place of each kernel's custom call.
"""

import codecs
import dataclasses
import functools
import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src.interpreters import mlir
from jax.extend.core import Primitive
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

from fusednorm.kernels import offline
from fusednorm.kernels.ops import device
from tests.machine_code import payloads, simulator
from tests.machine_code.memory import require
from tests.machine_code.simulator import Kernel

_TARGETS = r"triton_kernel_call(?:_ffi)?|mosaic_gpu_v2"
_DTYPES = {"i1": "bool", "f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64"}
_DTYPES |= {"f8E4M3FN": "float8_e4m3fn", "f8E5M2": "float8_e5m2"}
_DTYPES |= {f"{sign}i{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}


class Call(NamedTuple):
    """A place in the program that launches a kernel."""

    kernel: Kernel
    operands: tuple[jax.ShapeDtypeStruct, ...]
    results: tuple[jax.ShapeDtypeStruct, ...]
    needed: list[int]  # The results that the program goes on to use.
    aliases: dict[int, int]  # The operand whose memory each of these results takes.


class Launch(NamedTuple):
    kernel: Kernel
    trips: list[int]  # Of each program's main loop.


class Outcome(NamedTuple):
    results: Any  # The function's, as NumPy arrays.
    launches: list[Launch]  # In the order of their calls in the program.


def _kernel_calls(module):
    found = []

    def visit(operation):
        target = operation.attributes["call_target_name"].value if operation.name == "stablehlo.custom_call" else ""
        if re.fullmatch(_TARGETS, target):
            found.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def _options(operation):
    if "mhlo.backend_config" not in operation.attributes:  # jax-triton 0.3 has only the bytes.
        return {"opaque": operation.attributes["backend_config"].value_bytes}
    entries = {entry.name: entry.attr for entry in operation.attributes["mhlo.backend_config"]}
    return {name: a.value_bytes if isinstance(a, ir.StringAttr) else a.value for name, a in entries.items()}


def _payload(operation):
    options = _options(operation)
    return options.get("opaque") or options["module"]


def _compiled_payloads(hlo):
    found = set()
    pattern = rf'custom_call_target="(?:{_TARGETS})".*?(backend_config=|opaque = |module = )"((?:[^"\\]|\\.)*)"'
    for key, text in re.findall(pattern, hlo):
        # Bare bytes have C's escapes, and those in a dictionary have MLIR's.
        escaped = text if key == "backend_config=" else re.sub(r"\\(\\)|\\", lambda m: m[0] if m[1] else r"\x", text)
        found.add(codecs.escape_decode(escaped)[0])
    return found


def _types(values):
    return tuple(jax.ShapeDtypeStruct(v.type.shape, np.dtype(_DTYPES[str(v.type.element_type)])) for v in values)


def _read_call(operation, gpu, edit):
    text = (
        str(operation.attributes["output_operand_aliases"]) if "output_operand_aliases" in operation.attributes else ""
    )
    aliases = {
        int(result or 0): int(operand) for result, operand in re.findall(r"\[(\d*)\], operand_index = (\d+)", text)
    }
    options, operands, results = _options(operation), _types(operation.operands), _types(operation.results)
    if "opaque" in options:
        kernel = payloads.triton_kernel(options["opaque"])
    else:
        kernel = payloads.mosaic_kernel(tuple(options.items()), operands, results, gpu)
    require(kernel.shared_bytes <= gpu.shared_memory, f"{kernel} asks for more shared memory than there is")
    needed = [index for index, result in enumerate(operation.results) if list(result.uses)]
    return Call(dataclasses.replace(kernel, ptx=edit(kernel.ptx)), operands, results, needed, aliases)


class Executable:
    """Compiles once, for arrays or `ShapeDtypeStruct`s on one device. `edit` may spoil each kernel's PTX."""

    def __init__(self, function, *arrays, gpu=device.H100, edit=lambda ptx: ptx):
        self._lowered = offline.lower(function, *arrays, gpu=gpu)
        with jax.default_device(offline.devices(gpu)[0]):
            compiled = _compiled_payloads(self._lowered.compile().as_text())
        operations = _kernel_calls(self._lowered.compiler_ir())
        assert compiled <= set(map(_payload, operations)), "XLA's program has kernels that its module has not"
        # Any other call was dropped as dead. The CPU can't run it, so it must be dead there too.
        self._is_live = [_payload(operation) in compiled for operation in operations]
        self.calls = [_read_call(operation, gpu, edit) for operation in itertools.compress(operations, self._is_live)]

        on_cpu = Primitive("simulated")
        on_cpu.multiple_results = True
        on_cpu.def_abstract_eval(lambda *_: [jax.core.ShapedArray(o.shape, o.dtype) for o in self._outputs])
        mlir.register_lowering(on_cpu, self._lower)
        self._outputs, self._tree = jax.tree.flatten(self._lowered.out_info)
        self._on_cpu = jax.jit(on_cpu.bind)

    def _lower(self, ctx, *values):
        context = ctx.module_context
        module = ir.Module.parse(mlir.module_to_bytecode(self._lowered.compiler_ir()))
        for place, operation in enumerate(itertools.compress(_kernel_calls(module), self._is_live)):
            index = mlir.ir_attribute(np.uint64(len(context.host_callbacks)))
            context.add_host_callback(functools.partial(self._callback, place))
            operation.attributes["call_target_name"] = ir.StringAttr.get("xla_ffi_python_cpu_callback")
            operation.attributes["api_version"] = mlir.i32_attr(1)
            operation.attributes["backend_config"] = ir.StringAttr.get("")
            operation.attributes["mhlo.backend_config"] = ir.DictAttr.get({"index": index})
        types = ir.SymbolTable(module.operation)["main"].type.results
        name = mlir.merge_mlir_modules(context.module, "for_gpu", module, dst_symtab=context.symbol_table)
        kept = sorted(self._lowered._lowering.compile_args["kept_var_idx"])
        return func.CallOp(types, name, [values[index] for index in kept]).results

    def _callback(self, place, *operands):
        call = self.calls[place]
        operands = [
            np.array(array) if index in call.aliases.values() else array for index, array in enumerate(operands)
        ]
        results = tuple(
            operands[call.aliases[index]] if index in call.aliases else np.zeros(result.shape, result.dtype)
            for index, result in enumerate(call.results)
        )
        trips = self._worker.submit(simulator.execute, call.kernel, operands, results, needed=call.needed)
        self._launches.append((place, trips))
        trips.exception()  # XLA would flatten an exception into text, so it is raised later.
        return results

    def __call__(self, *arrays):
        self._launches = []
        with ThreadPoolExecutor(1) as self._worker, jax.default_device(jax.devices("cpu")[0]):
            # JAX 0.11 runs callbacks with subnormals flushed, which a thread started from one would inherit.
            self._worker.submit(int).result()
            results = jax.device_get(self._on_cpu(*jax.tree.leaves(arrays)))
        # The first fault in time is the cause of any other.
        launches = [(place, Launch(self.calls[place].kernel, trips.result())) for place, trips in self._launches]
        launches = [launch for _, launch in sorted(launches, key=lambda pair: pair[0])]
        return Outcome(self._tree.unflatten(results), launches)


def run(function, *arrays, **options):
    return Executable(function, *arrays, **options)(*arrays)
