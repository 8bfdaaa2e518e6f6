"""The arithmetic of a launch's matmuls, convolutions and attention. A multiply and an add are two operations."""

import math
import re
from typing import Any, NamedTuple

from fusednorm.kernels.hlo.program import Node, bits_of
from fusednorm.kernels.offline import attention

_UNITS = {"bfloat16": "bf16", "float16": "bf16", "int8": "int8", "uint8": "int8", "float32": "tf32"}
_UNITS |= {"float64": "f64", "complex128": "f64"}
_HIGHEST = 2  # XLA's number for that precision.
# The algorithms that choose their own unit, by XLA's number: the name in a library's configuration, unit and passes.
_ALGORITHMS = {
    4: ("ALG_DOT_F16_F16_F32", "bf16", 1),
    6: ("ALG_DOT_BF16_BF16_F32", "bf16", 1),
    7: ("ALG_DOT_BF16_BF16_F32_X3", "bf16", 3),
    8: ("ALG_DOT_BF16_BF16_F32_X6", "bf16", 6),
    9: ("ALG_DOT_TF32_TF32_F32", "tf32", 1),
    10: ("ALG_DOT_TF32_TF32_F32_X3", "tf32", 3),
    11: ("ALG_DOT_F32_F32_F32", "f32", 1),
    13: ("ALG_DOT_BF16_BF16_F32_X9", "bf16", 9),
}


class Product(NamedTuple):
    operations: float
    unit: str  # Which of a GPU's rates applies: "int8", "fp8", "bf16", "tf32", "f32" or "f64".


def _in_its_unit(operations: float, node: Node, precision: dict[str, Any]) -> Product:
    """`precision` is a library call's. A matmul of XLA's has its own in its message."""
    own, operand = node.message.precision, node.operands[0]
    for number, (name, unit, passes) in _ALGORITHMS.items():
        if own.algorithm == number or precision.get("algorithm") == name:
            return Product(operations * passes, unit)
    unit = _UNITS.get(operand.type.dtype.name, "fp8" if bits_of(operand.message.shape) <= 8 else "f32")
    is_highest = _HIGHEST in own.of_operands[:1] or "HIGHEST" in precision.get("operand_precision", ())
    return Product(operations, "f32" if unit == "tf32" and is_highest else unit)


def sums_in_f32(node: Node) -> bool:
    """Whether a matmul of 16-bit floats asks for no other algorithm than one pass with sums in f32."""
    named = node.settings.get("gemm_backend_config", {}).get("precision_config", {}) if node.message.target else {}
    plain = {0: "ALG_UNSET"} | {number: name for number, (name, *how) in _ALGORITHMS.items() if how == ["bf16", 1]}
    return node.message.precision.algorithm in plain and named.get("algorithm", "ALG_UNSET") in plain.values()


def _of_convolution(node: Node) -> float:
    """The operations of a convolution. cuDNN describes each of its three by the forward's dimensions."""
    result, weights, target = node, node.operands[1], node.message.target
    if "convBackward" in target:
        result, weights = (node.operands[0], weights) if "Input" in target else (node.operands[1], node)
    features = weights.types[0].shape[node.message.convolution.kernel_output]
    return 2 * result.types[0].size * weights.types[0].size / max(1, features)


def _of_attention(node: Node) -> float:
    config = node.settings["cudnn_fmha_backend_config"]
    *queries, keys = map(int, config["intermediate_tensor_shape"]["dimensions"])
    seen = attention.keys_seen(keys, "CAUSAL" in config["mask_type"], int(config.get("sliding_window_length") or 0))
    width = (node.operands[0].type.shape[-1] + node.operands[2].type.shape[-1]) / 2
    return attention.operations(seen, "Backward" in node.message.target) * math.prod(queries) * width


def of(node: Node) -> Product | None:
    """The arithmetic of one instruction, without those that are fused in it."""
    target = node.message.target
    if node.opcode == "multiply" and (noted := re.search(rf"{attention.COUNTED}(\d+)", node.op_name)):
        return Product(int(noted[1]) * node.elements, "bf16")
    if target.startswith("__cudnn$fmha"):
        return _in_its_unit(_of_attention(node), node, {})
    if node.opcode == "convolution" or target.startswith("__cudnn$conv"):
        return _in_its_unit(_of_convolution(node), node, {})
    if target.startswith("__cublas"):
        config = node.settings.get("gemm_backend_config", {})
        axes = config.get("dot_dimension_numbers", {}).get("lhs_contracting_dimensions", ())
    elif node.opcode.endswith("dot"):
        config, axes = {}, node.message.dot.contracted or node.message.ragged_dot.dot.contracted
    else:
        return None
    terms = math.prod(node.operands[0].type.shape[int(axis)] for axis in axes)
    return _in_its_unit(2 * node.types[0].size * terms, node, config.get("precision_config", {}))
