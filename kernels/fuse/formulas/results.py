"""What a merged kernel writes for each array: its elements, a part of it in place, or partial sums of it.

A maximum over rows is left as partial results too, and all that this says of sums holds for it.
"""

import functools
import itertools
import math
from typing import NamedTuple

from fusednorm.kernels.backends.planning.geometry import strides_of
from fusednorm.kernels.fuse.decisions import Partial
from fusednorm.kernels.fuse.formulas import arithmetic, blocks, kinds
from fusednorm.kernels.fuse.formulas.addresses import Address, Frame, Map, NeedsPiecesError, composed
from fusednorm.kernels.fuse.formulas.reading import MOST_PIECES, Reader, in_memory_order, kept_by
from fusednorm.kernels.fuse.reasons import DeclinedError, Reason
from fusednorm.kernels.hlo import joins
from fusednorm.kernels.hlo.program import Node
from fusednorm.kernels.hlo.steps import Array, Step, Steps, updated_parameter
from fusednorm.kernels.ir.table import REDUCTIONS
from fusednorm.kernels.ir.values import Value, apply
from fusednorm.kernels.walking import walk


class Finish(NamedTuple):
    """One of XLA's fusions, cut down to finish some partial sums."""

    step: Step
    result: Node
    summing: Node


class Result(NamedTuple):
    array: Array
    pieces: dict[Address, Value]
    size: int  # Of the array, or of one slab of partial sums.
    slab: int = 0  # As in `Layout`.
    slabs: int = 0
    finish: Finish | None = None
    updates: Array | None = None
    slabs_last: bool = False

    @property
    def partial(self) -> Partial | None:
        finish = self.finish
        return Partial(finish.step.instruction, finish.result, finish.summing, self.slabs_last) if finish else None


def _last_sum(result: Node) -> Node | None:
    """The one reduction that the result is an elementwise function of."""

    def elementwise_from(node: Node) -> list[Node]:
        return node.operands if node.opcode == "bitcast" or node.opcode in arithmetic.OPCODES else []

    found = [node for node in walk([result], elementwise_from) if node.opcode == "reduce"]
    if len(found) != 1 or kinds.reduction_of(found[0]) not in REDUCTIONS:
        return None
    return found[0] if sum(node.opcode == "reduce" for node in result.cone(until=found[0])) == 1 else None


def second_stage(steps: Steps, array: Array) -> Finish | None:
    """The second of the two kernels in which XLA sums many rows, if nothing else reads the first one's array."""
    step = next(iter(array.readers), steps.end)
    if len(array.readers) > 1 or not step.node or step.node.opcode != "fusion" or len(array.memory) > 1:
        return None
    root, is_by_a_layer = step.node.called[0].root, array.origin and not kinds.is_marked(array.origin)
    if not (kinds.is_marked(step) or is_by_a_layer) or kinds.is_kept_for_xla(step):
        return None
    if not (summing := _last_sum(root)) or len(step.writes) > 1 or kinds.reinterpretations(steps, step):
        return None

    def is_it(node: Node) -> bool:
        return node.opcode == "parameter" and steps.operand(step, node.message.parameter_number) is array

    is_only_summed = is_it(summing.operands[0].behind("bitcast")) and not any(map(is_it, root.cone(until=summing)))
    return Finish(step, root, summing) if is_only_summed else None


def frame_of_both_stages(steps: Steps, array: Array) -> list[Frame]:
    """A frame whose rows are whole pixels, if XLA sums each pixel's groups of channels first and then the pixels."""
    source, second = kinds.source_of(array), second_stage(steps, array)
    if not second or isinstance(source, Value):
        return []
    if {kinds.reduction_of(source := source.behind("bitcast")), kinds.reduction_of(second.summing)} != {"sum"}:
        return []
    *_, (_, by_pixel), (groups, by_group), (size, by_channel) = [(1, 1)] * 3 + composed(
        kept_by(source), kept_by(second.summing)
    )
    is_grouped = (by_pixel, by_group, by_channel) == (0, 1, 0)
    return [Frame.of(source.operands[0].type.size // (groups * size), groups * size, 1)] if is_grouped else []


def _throughout(reader: Reader, size: int) -> list[Address]:
    pieces = [reader.frame.of_each_row()] if size == reader.frame.rows else reader.frame.throughout(size)
    if len(pieces) > MOST_PIECES:
        raise DeclinedError(Reason.LAYOUT, "it writes much longer rows")
    return pieces


def _for_each_block(reader: Reader, step: Step, source: Node) -> dict[Address, Value]:
    """The formula of an array with a number for each block, which XLA may lay out by rows or by blocks."""
    frame, count = reader.frame, source.type.size // reader.frame.rows
    (element,), size = frame.throughout(frame.rows * frame.width), frame.width // count

    def laid_out(by_row: int, by_block: int) -> dict[Address, Value]:
        address = reader.remapped(element, [(frame.rows, by_row), (count, by_block), (size, 0)])
        return {address: reader.value(step, source, address)}

    try:
        return laid_out(count, 1)
    except DeclinedError:
        return laid_out(1, frame.rows)


def _summed(
    reader: Reader, terms: list[tuple[Address, Value]], size: int, over_columns: bool, how: str = "sum"
) -> dict[Address, Value]:
    by_place: dict[Address, list[Value]] = {}
    for address, term in terms:
        by_place.setdefault(address, []).append(term)
    first = next(iter(by_place))
    kept = math.prod(count for count, stride in zip(reader.frame.sizes, first.strides, strict=True) if stride)
    columns = first.strides[reader.frame.column_axes]
    if kept * len(by_place) != size or any(columns) != all(columns):
        raise DeclinedError(Reason.LAYOUT, "it sums parts of its rows")
    is_along = over_columns and not reader.frame.is_wide(first)
    combine = functools.partial(apply, REDUCTIONS[how])
    return {at: apply(how, *each) if is_along else functools.reduce(combine, each) for at, each in by_place.items()}


def _unpadded(summing: Node) -> tuple[Node, Map | None]:
    """Its operand without the zeros that XLA pads rows with to sum them in even slabs, and where it lies in those."""
    node, start = summing.operands
    pad = node.behind("bitcast")
    if pad.opcode != "pad" or pad.operands[1].known_number != start.known_number:
        return node, None
    if any(each.low or each.interior or each.high < 0 for each in pad.message.padding.dimensions):
        return node, None
    return pad.operands[0], in_memory_order(pad.operands[0].type, pad.type.strides)


def _rest_of(steps: Steps, array: Array, result: Node, summing: Node) -> Finish | None:
    second = second_stage(steps, array) if result.behind("bitcast") is summing else None
    return second if second and kinds.reduction_of(second.summing) == kinds.reduction_of(summing) else None


def _is_block_maximum(frame: Frame, summing: Node) -> bool:
    terms = summing.operands[0].type.size // summing.type.size
    adjacent = math.prod(size for size, _ in itertools.takewhile(lambda each: not each[1], kept_by(summing)[::-1]))
    return kinds.reduction_of(summing) == "max" and adjacent == terms < frame.width


def _sum_over_rows(reader: Reader, array: Array, step: Step, result: Node, summing: Node) -> Result:
    finish, kept, how = Finish(step, result, summing), kept_by(summing), str(kinds.reduction_of(summing))
    if second := _rest_of(reader.steps, array, result, summing):
        finish, kept = second, composed(kept, kept_by(second.summing))
    term, padded = _unpadded(summing)
    terms = [
        (reader.remapped(reader.remapped(piece, padded) if padded else piece, kept), reader.value(step, term, piece))
        for piece in _throughout(reader, term.type.size)
    ]
    size, columns = finish.summing.type.size, reader.frame.column_axes
    if reader.frame.is_hidden(_throughout(reader, term.type.size)[0]) and not reader.frame.is_wide(terms[0][0]):
        raise NeedsPiecesError("it sums along a matmul's hidden columns")
    if len(terms) == 1 and terms[0][0].strides[columns][:1] == (1,) and terms[0][0].strides[columns][1:] == (0,):
        # Groups of channels. Each channel keeps its own sums, and they lie together for the finish to add.
        ((address, value),), group = terms, reader.frame.columns[-1]
        strides = [1 if axis == columns.stop - 1 else stride * group for axis, stride in enumerate(address.strides)]
        pieces = _summed(reader, [(Address(tuple(strides)), value)], size * group, True, how)
        return Result(array, pieces, size * group, 1, finish=finish, slabs_last=True)
    pieces = _summed(reader, terms, size, term.type.size > reader.frame.rows, how)
    return Result(array, pieces, size, size, finish=finish)


def _is_over_rows(reader: Reader, summing: Node) -> bool:
    frame, size = reader.frame, _unpadded(summing)[0].type.size
    if summing.type.size >= frame.rows * frame.width > frame.rows:
        return False
    if size % frame.rows or summing.type.size != frame.rows or size == frame.rows:
        return size % frame.rows == 0 and summing.type.size != size
    strides = _throughout(reader, size)[0].strides
    axes = range(len(strides))
    columns = axes[len(frame.outer) :] if frame.is_for_matmuls else axes[frame.column_axes]
    in_a_row = Address(tuple(strides[axis] * (axis in columns) for axis in axes))
    return frame.is_wide(reader.remapped(in_a_row, kept_by(summing)))


def _of_own_call(reader: Reader, array: Array, step: Step, value: Value) -> Result:
    launch = kinds.own_launch(step)
    assert launch is not None
    call, written = launch.call, launch.outputs[kinds.output_number(array)]
    wanted, strides = call.tensors[written.name], strides_of(written)
    if launch.job.slabs_last and wanted.is_parameter:  # The partial sums of each column lie together.
        *samples, slabs, _ = written.shape
        strides = (*strides[: len(samples)], 1, slabs)
    pairs = enumerate(zip(written.shape, wanted.shape, strict=True))
    slabs_at = [axis for axis, (size, kept) in pairs if size != kept]
    kept = [(size, strides[axis] * (wanted.shape[axis] > 1)) for axis, size in enumerate(call.shape)]
    pieces = reader.frame.throughout(math.prod(call.shape))
    is_for_each_row = math.prod(wanted.shape) == math.prod(call.shape) // call.width == reader.frame.rows
    if len(pieces) > MOST_PIECES or not (wanted.is_wide or is_for_each_row):
        raise DeclinedError(Reason.LAYOUT, "its arrays have other rows")
    if not wanted.is_wide:
        return Result(array, {reader.remapped(pieces[0], kept): reader.value(step, value, pieces[0])}, array.type.size)
    terms = [(reader.remapped(piece, kept), reader.value(step, value, piece)) for piece in pieces]
    if wanted.shape == call.shape:
        return Result(array, dict(terms), array.type.size)
    size, slabs = math.prod(wanted.shape), math.prod(written.shape[axis] for axis in slabs_at)
    slab = strides[slabs_at[-1]] if slabs_at else size
    if slabs_at and strides[slabs_at[0]] * written.shape[slabs_at[0]] != slab * slabs:
        raise DeclinedError(Reason.SUM_OVER_ROWS, "its partial sums lie apart")
    return Result(array, _summed(reader, terms, size, True), size, slab, slabs)


def read(reader: Reader, array: Array) -> Result:
    step, source = array.origin, kinds.source_of(array)
    assert step is not None
    if isinstance(source, Value):
        return _of_own_call(reader, array, step, source)
    if parameter := updated_parameter(source):
        updating = source.behind("bitcast")
        whole, part, *places = updating.operands
        if whole.behind("bitcast") is not parameter:
            raise DeclinedError(Reason.LOOP_INDEX, "it updates an array twice")
        corner = Address((0,) * len(reader.frame.sizes), *reader.corner(step, updating.type, part.type, places))
        there = in_memory_order(part.type, updating.type.strides)
        pieces = _throughout(reader, part.type.size)
        values = {reader.remapped(piece, there).plus(corner): reader.value(step, part, piece) for piece in pieces}
        before = reader.steps.operand(step, parameter.message.parameter_number)
        if joins.continues(step, before) and reader.is_inlined(before):
            earlier = read(reader, before)
            return earlier._replace(array=array, pieces=earlier.pieces | values)
        return Result(array, values, array.type.size, updates=reader.stored(step, parameter))
    frame, summing = reader.frame, _last_sum(source)
    if summing and _is_block_maximum(frame, summing) and not _rest_of(reader.steps, array, source, summing):
        summing = None
    if summing and _is_over_rows(reader, summing):
        return _sum_over_rows(reader, array, step, source, summing)
    size, left = divmod(frame.rows * frame.width, array.type.size)
    if not left and size < frame.width and blocks.fits(frame, size):
        return Result(array, _for_each_block(reader, step, source), array.type.size)
    pieces = _throughout(reader, array.type.size)
    return Result(array, {piece: reader.value(step, source, piece) for piece in pieces}, array.type.size)
