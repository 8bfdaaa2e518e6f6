"""Runs one instruction of a GPU's program with XLA on the CPU. Arrays have a first axis for the devices."""

import functools
import itertools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import compiler
from jax._src.interpreters import mlir
from jax._src.lib import _jax
from jaxlib.mlir import ir

from fusednorm.kernels.hlo import messages
from fusednorm.kernels.hlo.program import TUPLE, Type, leaves
from tests import compiling

_COLLECTIVES = ("all-", "collective-", "reduce-scatter")
_ACTIVATIONS = {"kNone": lambda x: x, "kRelu": jax.nn.relu}
_EPILOGUES = {"DEFAULT": lambda x: x, "RELU": jax.nn.relu, "GELU": jax.nn.gelu, "SILU": jax.nn.silu}


def in_memory(array, of_type):
    return np.transpose(array, (0, *(axis + 1 for axis in of_type.order)))


def from_memory(array, of_type):
    laid_out = np.reshape(array, (len(array), *(of_type.shape[axis] for axis in of_type.order)))
    return np.transpose(laid_out, (0, *(1 + np.argsort(of_type.order).astype(int))))


def _plain(shape):
    """In the default layout."""
    if shape.element_type == TUPLE:
        return messages.Shape(element_type=TUPLE, tuple_shapes=map(_plain, shape.tuple_shapes))
    layout = {"minor_to_major": range(len(shape.dimensions))[::-1]}
    return messages.Shape(element_type=shape.element_type, dimensions=shape.dimensions, layout=layout)


class _Module:
    """One instruction with all that it calls, without what only a GPU has: fusions, layouts and bitcasts."""

    def __init__(self, node, result_shape):
        self._computations, self._numbers, self._ids = [], {}, itertools.count(1)
        body = []
        for number, operand in enumerate(node.operands):
            self._add(body, messages.Instruction(opcode="parameter", parameter_number=number), operand.message.shape)
        self._copied(body, node, list(body), result_shape)
        entry = self._finished(body, body[-1])
        self.message = messages.Module(name="one", computations=self._computations, entry_id=entry.id)
        self.message.signature.CopyFrom(entry.signature)

    def _add(self, body, instruction, shape, *operands):
        instruction.id = next(self._ids)
        instruction.name, instruction.operand_ids[:] = f"i{instruction.id}", [each.id for each in operands]
        instruction.shape.CopyFrom(_plain(shape))
        body.append(instruction)
        return instruction

    def _finished(self, body, root):
        parameters = sorted((each for each in body if each.opcode == "parameter"), key=lambda p: p.parameter_number)
        signature = dict(parameters=[p.shape for p in parameters], parameter_names=[p.name for p in parameters])
        number = len(self._computations) + 1
        made = messages.Computation(name=f"c{number}", id=number, instructions=body, root_id=root.id)
        made.signature.CopyFrom(type(made.signature)(result=root.shape, **signature))
        self._computations.append(made)
        return made

    def _called(self, computation):
        if computation not in self._numbers:
            body, new = [], {}
            for node in computation.nodes.values():
                new[node] = self._copied(body, node, [new[each] for each in node.operands], node.message.shape)
            self._numbers[computation] = self._finished(body, new[computation.root]).id
        return self._numbers[computation]

    def _copied(self, body, node, operands, shape):
        def step(opcode, operand, sizes, **fields):
            sized = messages.Shape(element_type=operand.shape.element_type, dimensions=sizes)
            return self._add(body, messages.Instruction(opcode=opcode, **fields), sized, operand)

        if node.opcode == "bitcast":
            old, new = node.operands[0].type, node.type
            value = step("transpose", operands[0], [old.shape[axis] for axis in old.order], dimensions=old.order)
            value = step("reshape", value, [new.shape[axis] for axis in new.order])
            value = step("transpose", value, new.shape, dimensions=np.argsort(new.order).astype(int))
            return self._add(body, messages.Instruction(opcode="bitcast-convert"), shape, value)
        copy = messages.Instruction.FromString(node.message.SerializeToString())
        for field in ("metadata", "backend_config", "payload", "control_ids", "attributes", "aliases", "fusion_kind"):
            copy.ClearField(field)
        if copy.HasField("channel_id"):  # The devices are replicas here.
            copy.ClearField("channel_id")
            copy.ClearField("use_global_device_ids")
        copy.opcode = "call" if node.opcode == "fusion" else node.opcode.removesuffix("-start")
        copy.called_ids[:] = map(self._called, node.called)
        return self._add(body, copy, shape, *operands)


@functools.lru_cache(maxsize=256)
def _compiled(serialized, replicas):
    devices = jax.devices("cpu")[:replicas]
    options = compiler.get_compile_options(replicas, 1, np.reshape([device.id for device in devices], (-1, 1)))
    # The GPU's casts are final. Its maxima keep a NaN, which those of the CPU's YNN library drop in JAX 0.11.
    options.env_option_overrides = [("xla_allow_excess_precision", False), ("xla_cpu_experimental_ynn_fusion_type", "")]
    with mlir.make_ir_context():
        module = ir.Module.parse(_jax.mlir.hlo_to_stablehlo(serialized))
        return compiling.quickly(devices[0].client, module, _jax.DeviceList(tuple(devices)), options, ())


def _executed(executable, arrays, count):
    """On as many replicas as the arrays have rows."""
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:count], ("replicas",))
    everywhere = jax.NamedSharding(mesh, jax.P())
    with jax.enable_x64():
        inputs = [
            jax.make_array_from_single_device_arrays(
                a.shape[1:], everywhere, list(map(jax.device_put, a, mesh.devices))
            )
            for a in arrays
        ]
        return [np.stack(each) for each in executable.execute_sharded(inputs).disassemble_into_single_device_arrays()]


def instruction(node, result_shape, devices):
    """A function from its operands to its arrays."""
    replicas = devices if node.opcode.startswith(_COLLECTIVES) else 1
    executable = _compiled(_Module(node, result_shape).message.SerializeToString(), replicas)

    def run(*arrays):
        parts = [
            _executed(executable, [a[i : i + replicas] for a in arrays], replicas) for i in range(0, devices, replicas)
        ]
        return list(map(np.concatenate, zip(*parts, strict=True)))

    return run


def _convolution(text):
    window = dict(re.findall(r"(\w+)=([\d_x-]+)", "".join(re.findall(r"window=\{(.*?)\}", text))))
    image, kernel, result = re.search(r"dim_labels=(\w+)_(\w+)->(\w+)", text).groups()
    rank = len(image) - 2

    def numbers(key, default):
        return [
            [int(n) for n in each.split("_")] for each in window.get(key, "x".join([default] * rank)).split("x") if each
        ]

    def convolve(x, w):
        reversed_axes = [kernel.index(str(axis)) for axis, (flag,) in enumerate(numbers("rhs_reversal", "0")) if flag]
        return jax.lax.conv_general_dilated(
            x,
            jnp.flip(w, reversed_axes),
            *(np.ravel(numbers("stride", "1")), list(map(tuple, numbers("pad", "0_0")))),
            *(np.ravel(numbers(key, "1")) for key in ("lhs_dilate", "rhs_dilate")),
            tuple(labels.translate(str.maketrans("bfoi", "NCOI")) for labels in (image, kernel, result)),
            int(next(iter(re.findall(r"feature_group_count=(\d+)", text)), 1)),
        )

    return convolve, [axis for axis, label in enumerate(result) if label != "f"]


def _cudnn(kind, config, text, like, a, b, bias=None, side=None):
    convolve, other_axes = _convolution(text)
    if kind == "convBackwardInput":
        (y,) = jax.linear_transpose(lambda x: convolve(x, b), like)(a)
    elif kind == "convBackwardFilter":
        (y,) = jax.linear_transpose(lambda w: convolve(a, w), like)(b)
    else:
        y = convolve(a, b)
    y = y * config["conv_result_scale"] + (0 if bias is None else jnp.expand_dims(bias, other_axes))
    return _ACTIVATIONS[config["activation_mode"]](y if side is None else y + side * config["side_input_scale"])


def _cublas(config, a, b, *others):
    axes = {key: list(map(int, value)) for key, value in config["dot_dimension_numbers"].items()}
    dimensions = [[axes[f"{side}_{role}_dimensions"] for side in ("lhs", "rhs")] for role in ("contracting", "batch")]
    y = jax.lax.dot_general(a, b, dimensions) * config["alpha_real"]
    y += config["beta"] * others[0] if config["beta"] else 0
    y += others[-1] if config["epilogue"].startswith("BIAS") else 0
    return _EPILOGUES[config["epilogue"].removeprefix("BIAS").strip("_") or "DEFAULT"](y)


def library_call(node, text):
    """One of cuBLAS or cuDNN, worked out in f32. `text` is its line in the program."""
    config, (library, kind) = json.loads(node.owner.program.config(node)), node.message.target.split("$", 1)
    result, *workspaces = (Type.of(shape) for _, shape in leaves(node.message.shape))
    if library == "__cudnn":
        like = jax.ShapeDtypeStruct(result.shape, np.float32)
        function = functools.partial(_cudnn, kind, config["cudnn_conv_backend_config"], text, like)
    else:
        function = functools.partial(_cublas, config["gemm_backend_config"])
    function = jax.jit(lambda *arrays, f=function: f(*(a.astype(np.float32) for a in arrays)).astype(result.dtype))

    def run(*arrays):
        with jax.default_device(jax.devices("cpu")[0]):
            found = np.stack([function(*each) for each in zip(*arrays, strict=True)])
        return [found, *(np.zeros((len(found), *each.shape), each.dtype) for each in workspaces)]

    return run
