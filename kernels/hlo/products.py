"""The arithmetic of a launch's matmuls, convolutions and attention. A multiply and an add are two operations."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from fusednorm.kernels.hlo.hlo import Computation, Instruction
from fusednorm.kernels.offline import attention

_UNITS = {"bf16": "bf16", "f16": "bf16", "s8": "int8", "u8": "int8", "f32": "tf32", "f64": "f64", "c128": "f64"}
_FULL_PRECISION = re.compile(r'operand_precision=\{highest|"HIGHEST"|dot_f32_f32_f32|ALG_DOT_F32_F32_F32')
_BY_ALGORITHM = re.compile(r"(?:algorithm=dot|ALG_DOT)_(b?f16|tf32)_\w+?_f32(?:_x(\d))?\b", re.I)


class Product(NamedTuple):
    operations: float
    unit: str  # Which of a GPU's rates applies: "int8", "fp8", "bf16", "tf32", "f32" or "f64".


def _numbers(pattern: str, text: str) -> list[int]:
    found = re.search(pattern, text)
    return list(map(int, re.findall(r"\d+", found[1]))) if found else []


def _product(operations: float, element: str, attributes: str) -> Product:
    if algorithm := _BY_ALGORITHM.search(attributes):
        return Product(operations * int(algorithm[2] or 1), "tf32" if algorithm[1].lower() == "tf32" else "bf16")
    unit = "fp8" if element.startswith(("f8", "f4")) else _UNITS.get(element, "f32")
    return Product(operations, "f32" if unit == "tf32" and _FULL_PRECISION.search(attributes) else unit)


def _of_convolution(each: Instruction, operands: list[Instruction]) -> float:
    """cuDNN describes each of its three by the forward's dimensions."""
    result, weights = each, operands[1]
    if "convBackward" in each.target:
        result, weights = (operands[0], weights) if "Input" in each.target else (operands[1], each)
    labels = re.findall(r"dim_labels=\w+_(\w+)->", each.attributes)[0]
    return 2 * math.prod(result.shape) * math.prod(weights.shape) / max(1, weights.shape[labels.index("o")])


def _operations(each: Instruction, operands: list[Instruction]) -> float:
    if each.target.startswith("__cudnn$fmha"):
        *queries, keys = _numbers(r'"intermediate_tensor_shape":.*?"dimensions": ?\[(.*?)\]', each.attributes)
        window = _numbers(r'"sliding_window_length": ?"?(\d+)', each.attributes)
        seen = attention.keys_seen(keys, "CAUSAL" in each.attributes, *window)
        width = (operands[0].shape[-1] + operands[2].shape[-1]) / 2
        return attention.operations(seen, "Backward" in each.target) * math.prod(queries) * width
    if each.opcode == "convolution" or each.target.startswith("__cudnn$conv"):
        return _of_convolution(each, operands)
    if each.opcode.endswith("dot") or each.target.startswith("__cublas"):
        axes = _numbers(r'lhs_contracting_dim(?:s=\{|ensions": ?\[)(.*?)[\]}]', each.attributes)
        return 2 * math.prod(each.shape) * math.prod(operands[0].shape[axis] for axis in axes)
    return 0


def of(computation: Computation, each: Instruction) -> Iterator[Product]:
    """Of one instruction, without those that are fused in it."""
    operands = [computation.instructions[name] for name in each.operands]
    if each.opcode == "multiply" and (noted := re.search(rf"{attention.COUNTED}(\d+)", each.attributes)):
        yield Product(int(noted[1]) * each.elements, "bf16")
    elif operations := _operations(each, operands):
        yield _product(operations, operands[0].element, each.attributes)
