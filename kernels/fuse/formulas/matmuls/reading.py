"""The reader for a frame that may hold matmuls."""

import math
from collections.abc import Generator
from typing import Any

import numpy as np

from fusednorm.kernels.fuse.formulas import arithmetic
from fusednorm.kernels.fuse.formulas.addresses import Address, Map, NeedsAxisError, NeedsPiecesError
from fusednorm.kernels.fuse.formulas.matmuls import narrow
from fusednorm.kernels.fuse.formulas.reading import Element, Reader, Reading, in_memory_order
from fusednorm.kernels.fuse.reasons import DeclinedError, Reason
from fusednorm.kernels.hlo import starts
from fusednorm.kernels.hlo.program import Node
from fusednorm.kernels.hlo.steps import Array, Step
from fusednorm.kernels.ir.values import Load, Matrix, Value, apply, total


def _activated(x: Value, epilogue: tuple[str, ...]) -> Value:
    if "GELU" in epilogue:
        return x * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).apply("tanh") + 1.0) * 0.5
    return apply("max2", x, 0.0) if "RELU" in epilogue else x * x.apply("logistic") if "SILU" in epilogue else x


class MatmulReader(Reader):
    def remapped(self, address: Address, dimensions: Map) -> Address:
        try:
            return super().remapped(address, dimensions)
        except NeedsAxisError as needed:
            if needed.axis < len(self.frame.outer):
                raise
            raise NeedsPiecesError("it takes a matmul's columns apart") from None

    def _read(self, element: Element) -> Reading:
        step, node, address = element
        if isinstance(node, Value) or node.owner is not self.steps.computation:
            return (yield from super()._read(element))
        if node.opcode == "copy":
            return (yield from self._of_operand(step, 0, self._alongside(node.type, node.operands[0].type, address)))
        value = yield from self._of_node(step, node, address)
        return self._rounding.of_a_calls_result(self.steps.arrays[node][()], value)

    def _of_node(self, step: Step, node: Node, address: Address) -> Reading:
        call = node.operands[0] if node.opcode == "get-tuple-element" else node
        if not (matmul := narrow.of(call)):
            return (yield from super()._of_node(step, node, address))
        result, others = call.types[0], iter(range(2, len(call.operands)))
        value = (yield from self._product(step, call, matmul, address)) * matmul.alpha
        if matmul.beta:
            there = self._alongside(result, call.operands[k := next(others)].type, address)
            value += (yield from self._operand(step, call, k, there)) * matmul.beta
        if "BIAS" in matmul.epilogue:  # It runs along the innermost dimension in memory.
            length = result.shape[result.order[-1]]
            there = self.remapped(address, [(result.size // length, 0), (length, 1)])
            if self.frame.reach(there) >= call.operands[k := next(others)].type.size:
                raise DeclinedError(Reason.MATMUL, "XLA has padded its columns past its bias")
            value += yield from self._operand(step, call, k, there)
        is_before_the_activation = node is not call and node.message.tuple_index == 1
        value = arithmetic.as_stored(
            value if is_before_the_activation else _activated(value, matmul.epilogue), result.dtype
        )
        return self._rounding.of_node(call, value) if node is not call and call is not step.node else value

    def _operand(self, step: Step, call: Node, number: int, address: Address) -> Reading:
        if call is step.node:
            return (yield from self._of_operand(step, number, address))
        return (yield Element(step, call.operands[number], address))

    def _places(self, call: Node, matmul: narrow.Matmul, address: Address) -> Generator[tuple[Address, Map], Any, None]:
        """For each factor: where the first term of those sums lies, and how the others lie from there."""
        result, factors = call.types[0], [each.type for each in call.operands[:2]]
        free = [(k, a) for k, t in enumerate(factors) for a in range(len(t.shape)) if a not in matmul.contracted[k]]
        if result.shape != tuple(factors[k].shape[axis] for k, axis in free):
            raise DeclinedError(Reason.MATMUL)
        for side, factor in enumerate(factors):
            strides = [factor.strides[axis] * (k == side) for k, axis in free]
            summed = [(factor.shape[axis], factor.strides[axis]) for axis in matmul.contracted[side]]
            yield self.remapped(address, in_memory_order(result, strides)), summed

    def _product(self, step: Step, call: Node, matmul: narrow.Matmul, address: Address) -> Reading:
        frame, places = self.frame, list(self._places(call, matmul, address))
        side = int(frame.is_wide(places[1][0]))
        (row, along_the_row), (column, down_the_column) = places[1 - side], places[side]
        is_shared = frame.is_wide(column) and not any(column.strides[: len(frame.outer)])
        if frame.is_wide(row) or not is_shared or call.operands[side].type.nbytes > narrow.MOST_MATRIX_BYTES:
            raise DeclinedError(Reason.MATMUL, "its rows are not the norm's")
        terms, matrix = [], self._matrix(step, call, side)
        for piece in frame.along_a_row(math.prod(size for size, _ in along_the_row)):
            if frame.is_hidden(piece) and frame.is_hidden(column):
                raise NeedsPiecesError("a matmul has hidden values on both sides")
            down = self.remapped(piece, down_the_column)
            sizes = frame.width_at(piece), frame.width_at(column)
            # Each address has one stride, and reversals are declined.
            part = Matrix(*sizes, column.start + down.start, max(down.strides), max(column.strides))
            if 1 not in (part.down, part.across):
                raise NeedsPiecesError("it takes every other column of a matmul")
            x = yield from self._operand(step, call, 1 - side, row.plus(self.remapped(piece, along_the_row)))
            terms.append(Value("dot", x, matrix, attribute=part))
        return total(terms)

    def _matrix(self, step: Step, call: Node, number: int) -> Value:
        """Its load. XLA casts or slices it first if need be, once and not for each tile of rows."""
        node = call.operands[number]
        source: Array | starts.Told
        if call is step.node or node.behind("bitcast").opcode == "parameter":
            place = number if call is step.node else node.behind("bitcast").message.parameter_number
            source = self.steps.operand(step, place)
            if self.is_inlined(source) or source.type.dtype != node.type.dtype:
                raise DeclinedError(Reason.MATMUL, "it would work out its matrix itself")
        elif any(each.called for each in node.cone()):
            raise DeclinedError(Reason.MATMUL, "its matrix is a reduction's result")
        else:
            source = starts.Told.of(node, {n: self.stored(step, n) for n in node.cone() if n.opcode == "parameter"})
        load = Load(f"matrix {len(self.matrices)}", 0, np.dtype(node.type.dtype), False)
        return self.matrices.setdefault(source, Value("load", attribute=load))
