"""Reads XLA's kernels, and our layers' own, as formulas for one row.

An element is worked out from its address, back through every step, to loads. So the formulas are right however the
arrays lie, and kernels that don't walk the same elements only come out with more loads.
"""

import functools
import itertools
import math
from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fusednorm.kernels.backends.planning.geometry import strides_of
from fusednorm.kernels.fuse.formulas import arithmetic, blocks, kinds, recognizing
from fusednorm.kernels.fuse.formulas.addresses import Address, Frame, Map, NeedsPiecesError, dense_strides, remapped
from fusednorm.kernels.fuse.formulas.rounding import KernelsRounding
from fusednorm.kernels.fuse.reasons import DeclinedError, Reason
from fusednorm.kernels.hlo import editing, starts
from fusednorm.kernels.hlo.program import Node, Type
from fusednorm.kernels.hlo.steps import Array, Step, Steps
from fusednorm.kernels.ir.operands import Move, Operand
from fusednorm.kernels.ir.spec import ONE_SUM_SCOPE
from fusednorm.kernels.ir.table import OF_A_ROW, REDUCTIONS
from fusednorm.kernels.ir.values import Load, Value, apply

_MOST_ELEMENTS = 6000  # That a kernel works out for each column. It bounds the time that reading takes.
_MOST_TERMS = 4  # Of a reduction across the rows, that are simply added up.
MOST_PIECES = 16


class Element(NamedTuple):
    step: Step
    source: Node | Value  # An instruction in one of XLA's fusions, or a part of one of our own formulas.
    address: Address


class Sources(NamedTuple):
    """Where a kernel gets its values, if not where XLA's kernels do."""

    is_inlined: Callable[[Array], bool]  # Whether it works that array out.
    reused: Mapping[Node, Array]  # The instructions whose values it loads.


Reading = Generator[Element, Value, Value]  # It asks for the elements that it needs, as a recursion would be too deep.


def in_memory_order(of: Type, strides: Any) -> Map:
    return [(of.shape[axis], strides[axis]) for axis in of.order]


def kept_by(reduction: Node) -> Map:
    """From the addresses of its operand to its own."""
    operand, strides = reduction.operands[0].type, iter(reduction.type.strides)
    summed = reduction.message.dimensions
    return in_memory_order(operand, [0 if axis in summed else next(strides) for axis in range(len(operand.shape))])


def map_of(operand: Operand, shape: tuple[int, ...]) -> Map:
    """From the addresses of one of our own calls, which has that shape, to an operand's."""
    *rows, (width, stride) = zip(shape, strides_of(operand), strict=True)
    return [*rows, (width // operand.repeated, stride), (operand.repeated, 0)]


class Reader:
    def __init__(self, steps: Steps, frame: Frame, sources: Sources, rounding: KernelsRounding) -> None:
        self.frame, self.steps, self._rounding = frame, steps, rounding
        self.is_inlined, self._reused = sources
        self._values: dict[Element, Value] = {}
        self.loads: dict[tuple[Array, Address], Value] = {}
        self.matrices: dict[Array | starts.Told, Value] = {}  # The loads of what rows are multiplied by.
        self.dtypes: set[np.dtype] = set()

    def remapped(self, address: Address, dimensions: Map) -> Address:
        return remapped(address, self.frame.sizes, dimensions)

    def value(self, step: Step, source: Node | Value, address: Address) -> Value:
        pending = [(element := Element(step, source, address), self._read(element))]
        answer: Any = None
        while pending:
            try:
                needed = pending[-1][1].send(answer)
            except StopIteration as done:
                answer = self._values[pending.pop()[0]] = done.value
                continue
            if (answer := self._values.get(needed)) is None:
                pending.append((needed, self._read(needed)))
            if len(self._values) > _MOST_ELEMENTS:
                raise DeclinedError(Reason.TOO_LARGE, "it has too many operations")
        return answer

    def stored(self, step: Step, parameter: Node) -> Array:
        array = self.steps.operand(step, parameter.message.parameter_number)
        if self.is_inlined(array) or array.type.dtype != parameter.type.dtype:
            raise DeclinedError(Reason.LOOP_INDEX, "it needs an array in memory that it would work out itself")
        return array

    def _in_its_kernel(self, array: Array, address: Address) -> Address:
        launch = array.origin and kinds.own_launch(array.origin)
        if not launch:
            return address
        call, written = launch.call, launch.outputs[kinds.output_number(array)]
        wanted = call.tensors[written.name]
        if wanted.shape != tuple(
            size if wanted.is_wide or axis not in call.spec.axes else 1 for axis, size in enumerate(call.shape)
        ):
            raise DeclinedError(Reason.SUM_OVER_ROWS, "it reads a sum over rows")
        return self.remapped(address, list(zip(wanted.shape, dense_strides(call.shape), strict=True)))

    def _of_operand(self, step: Step, number: int, address: Address) -> Reading:
        assert step.node is not None
        array = self.steps.operand(step, number)
        value = yield from self._of_array(array, address)
        return arithmetic.reinterpreted(value, array.type.dtype, step.node.operands[number].type.dtype)

    def _of_array(self, array: Array, address: Address) -> Reading:
        if array.origin and self.is_inlined(array):
            source = kinds.source_of(array)
            if source is array.holder and not self.frame.is_for_matmuls:  # A call of cuBLAS, or the copy before one.
                raise DeclinedError(Reason.MATMUL)
            value = yield Element(array.origin, source, self._in_its_kernel(array, address))
            return self._rounding.of_a_calls_result(array, value) if isinstance(source, Value) else value
        if array.holder and (number := array.holder.number) is not None:
            return arithmetic.number(number, array.type.dtype)
        load = Load(str(len(self.loads)), 0, array.type.dtype, self.frame.is_wide(address))
        return self.loads.setdefault((array, address), Value("load", attribute=load))

    def _read(self, element: Element) -> Reading:
        step, node, address = element
        if isinstance(node, Value):
            return (yield from self._of_own_call(step, node, address))
        self.dtypes.add(node.type.dtype)
        if node in self._reused:
            return (yield from self._of_array(self._reused[node], address))
        return self._rounding.of_node(node, (yield from self._of_node(step, node, address)))

    def _of_node(self, step: Step, node: Node, address: Address) -> Reading:
        match node.opcode:
            case "parameter":
                return (yield from self._of_operand(step, node.message.parameter_number, address))
            case "constant":
                return arithmetic.number(node.number, node.type.dtype)
            case "bitcast" | "bitcast-convert":
                (operand,) = node.operands
                there = address if node.opcode == "bitcast" else self._alongside(node.type, operand.type, address)
                return arithmetic.reinterpreted(
                    (yield Element(step, operand, there)), operand.type.dtype, node.type.dtype
                )
            case "reduce":
                return (yield from self._reduced(step, node, address))
            case "concatenate" | "pad":
                return (yield self._part(step, node, address))
            case "broadcast" | "transpose" | "copy" | "reshape" | "slice" | "reverse" | "dynamic-slice":
                return (yield Element(step, node.operands[0], self._moved(step, node, address)))
        if node.opcode not in arithmetic.OPCODES:
            raise DeclinedError(Reason.OPERATION, f"it reads the result of a {node.opcode}")
        node, operands = arithmetic.without_widening(node)
        arguments = []
        for operand in operands:
            arguments.append((yield Element(step, operand, self._alongside(node.type, operand.type, address))))
        if node.opcode == "rsqrt" and ONE_SUM_SCOPE in node.op_name:
            return recognizing.with_a_layers_range(arguments[0], self.frame.width)
        return arithmetic.value_of(node, arguments)

    def _alongside(self, own: Type, other: Type, address: Address) -> Address:
        if not other.shape:
            return Address((0,) * len(address.strides))
        return address if own.order == other.order else self.remapped(address, in_memory_order(own, other.strides))

    def _moved(self, step: Step, node: Node, address: Address) -> Address:
        own, operand, axes = node.type, node.operands[0].type, list(node.message.dimensions)
        strides, start, moves = list(operand.strides), 0, tuple[Move, ...]()
        match node.opcode:
            case "broadcast" if operand.size == 1:
                return Address((0,) * len(address.strides))
            case "broadcast":
                strides = [strides[axes.index(axis)] if axis in axes else 0 for axis in range(len(own.shape))]
            case "transpose":
                strides = [strides[axis] for axis in axes]
            case "reshape":
                logical = own._replace(order=tuple(range(len(own.shape))))
                address = self.remapped(address, in_memory_order(own, logical.strides))
                return self.remapped(address, list(zip(operand.shape, strides, strict=True)))
            case "slice":
                start = sum(each.start * stride for each, stride in zip(node.message.slices, strides, strict=True))
                strides = [each.stride * stride for each, stride in zip(node.message.slices, strides, strict=True)]
            case "reverse":
                start = sum((own.shape[axis] - 1) * strides[axis] for axis in axes)
                strides = [-stride if axis in axes else stride for axis, stride in enumerate(strides)]
            case "dynamic-slice":
                start, moves = self.corner(step, operand, own, node.operands[1:])
        moved = self.remapped(address, in_memory_order(own, strides)).shifted(start)
        if min(moved.strides) < 0:
            raise NeedsPiecesError("it reverses an array")
        return moved._replace(moves=moves)

    def corner(self, step: Step, whole: Type, part: Type, places: list[Node]) -> tuple[int, tuple[Move, ...]]:
        """Where a dynamic slice starts."""
        start, moves = 0, list[Move]()
        for size, taken, stride, place in zip(whole.shape, part.shape, whole.strides, places, strict=True):
            if size == taken:
                continue
            match starts.counted(place):
                case None, _, offset, _:
                    start += min(max(offset, 0), size - taken) * stride
                case Node() as counter, sign, offset, wrap:
                    moves.append(Move(self.stored(step, counter), sign, offset, wrap, size - taken, stride))
                case _ if size - taken > editing.LAST_START or place.type.dtype == np.uint64:
                    raise DeclinedError(Reason.LOOP_INDEX, "a slice's start needs more than 32 bits")
                case _ if any(node.called for node in place.cone()):
                    raise DeclinedError(Reason.LOOP_INDEX, "a slice's start is a reduction's result")
                case _:
                    arrays = {node: self.stored(step, node) for node in place.cone() if node.opcode == "parameter"}
                    moves.append(Move(starts.Told.of(place, arrays), 1, 0, 0, size - taken, stride))
        return start, tuple(moves)

    def _part(self, step: Step, node: Node, address: Address) -> Element:
        """The one operand that all of those elements come from."""
        own = node.type
        for operand, spans in _spans(node):
            corner, is_inside = Address((0,) * len(address.strides)), True
            strides = list(operand.type.strides)
            for axis, span in spans.items():
                along = self.remapped(address, in_memory_order(own, np.eye(len(own.shape), dtype=int)[axis].tolist()))
                first, last = along.start, self.frame.reach(along)
                is_in_step = all(stride % span.step == 0 for stride in along.strides)
                is_outside = (
                    last < span.start or first >= span.stop or (is_in_step and (first - span.start) % span.step)
                )
                if not (is_outside or (is_in_step and first in span and last in span)):
                    raise NeedsPiecesError("it joins arrays along its rows")
                is_inside &= not is_outside
                places = (*along.strides, first - span.start)
                *steps, start = (place // span.step * strides[axis] for place in places)
                corner, strides[axis] = Address(tuple(steps), start).plus(corner), 0
            if is_inside:
                return Element(step, operand, self.remapped(address, in_memory_order(own, strides)).plus(corner))
        return Element(step, node.operands[1], Address((0,) * len(address.strides)))

    def _across(self, address: Address, kept: Map, summed: Map) -> list[Address]:
        """The pieces of the row that a reduction at that address takes."""
        if self.frame.is_wide(address):
            raise DeclinedError(Reason.SUM_OVER_ROWS, "it reads a sum that is not along its rows")
        pieces, row = self.frame.along_a_row(math.prod(size for size, _ in summed)), self.remapped(address, kept)
        if len(pieces) > MOST_PIECES:
            raise DeclinedError(Reason.LAYOUT, "it sums along longer rows too")
        if self.frame.is_hidden(pieces[0]):
            raise NeedsPiecesError("it sums along a matmul's hidden columns")
        return [row.plus(self.remapped(piece, summed)) for piece in pieces]

    def _in_a_block(self, address: Address, size: int, kept: Map, summed: Map) -> Address:
        """The terms of a reduction at that address, which a block of so many columns shares."""
        if blocks.shared_by(self.frame, address) != size or not blocks.fits(self.frame, size):
            raise NeedsPiecesError("it takes a maximum that is not along its rows or their blocks")
        (columns,) = self.frame.along_a_row(self.frame.width)
        within = self.remapped(columns, [(self.frame.width // size, 0), (size, 1)])
        return self.remapped(address, kept).plus(self.remapped(within, summed))

    def _reduced(self, step: Step, node: Node, address: Address) -> Reading:
        operand, axes = node.operands[0].type, node.message.dimensions
        kept = in_memory_order(node.type, [stride for axis, stride in enumerate(operand.strides) if axis not in axes])
        summed = [(operand.shape[axis], operand.strides[axis]) for axis in operand.order if axis in axes]
        how, size = str(kinds.reduction_of(node)), math.prod(size for size, _ in summed)
        is_wide = self.frame.is_wide(address)
        if is_wide and size <= _MOST_TERMS:  # As after a split matmul.
            offsets = itertools.product(*(range(0, size * stride, stride) for size, stride in summed))
            places = [self.remapped(address, kept).shifted(sum(each)) for each in offsets]
        elif is_wide and how != "sum":
            places = [self._in_a_block(address, size, kept, summed)]
        else:
            places = self._across(address, kept, summed)
        terms = []
        for place in places:
            term = yield Element(step, node.operands[0], place)
            terms.append(-term if how == "min" else term)
        op = "sum" if how == "sum" else "max"
        if not is_wide:
            value = Value(op, *terms)
        elif size <= _MOST_TERMS:
            value = functools.reduce(functools.partial(apply, REDUCTIONS[op]), terms)
        else:
            value = Value("block_max", *terms, attribute=size) if terms[0].is_wide else terms[0]
        return -value if how == "min" else value

    def _of_own_call(self, step: Step, value: Value, address: Address) -> Reading:
        """Reads a value of one of our layers' formulas. Every address here is one in that call's full shape."""
        launch = kinds.own_launch(step)
        assert launch is not None
        call, arguments = launch.call, []
        self.dtypes.add(call.spec.compute_dtype)
        if value.op == "load":
            number = [operand.name for operand in launch.inputs].index(value.attribute.name)
            there = self.remapped(address, map_of(launch.inputs[number], call.shape))
            if (inner := kinds.own_call(step)) and inner is not step.node:
                return (yield Element(step, inner.operands[number], there))
            return (yield from self._of_operand(step, number, there))
        places = [address]
        if value.op in OF_A_ROW:
            dense = list(zip(call.shape, dense_strides(call.shape), strict=True))
            kept = [(size, stride * (axis not in call.spec.axes)) for axis, (size, stride) in enumerate(dense)]
            address = self.remapped(address, kept)
            places = self._across(address, dense, [dense[axis] for axis in call.spec.axes])
        for index, argument in enumerate(value.arguments):
            for place in [address] if index == 0 and value.op in ("norm", "along") else places:
                arguments.append((yield Element(step, argument, place)))
        return apply(value.op, *arguments, attribute=value.attribute) if arguments else value


def _spans(node: Node) -> list[tuple[Node, dict[int, range]]]:
    """Each operand, and where it lies along the axes that it does not fill."""
    if node.opcode == "pad":
        pads = enumerate(zip(node.message.padding.dimensions, node.operands[0].type.shape, strict=True))
        spans = {
            axis: range(pad.low, pad.low + (size - 1) * (pad.interior + 1) + 1, pad.interior + 1)
            for axis, (pad, size) in pads
            if pad.low or pad.high or pad.interior
        }
        return [(node.operands[0], spans)]
    (axis,), start, found = node.message.dimensions, 0, []
    for operand in node.operands:
        found.append((operand, {axis: range(start, start := start + operand.type.shape[axis])}))
    return found
