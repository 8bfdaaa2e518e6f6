"""Makes one call of the generator out of the arrays that a group writes, and the loads that those need."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fusednorm.kernels.fuse.decisions import Prepared
from fusednorm.kernels.fuse.formulas import arithmetic, blocks, kinds, recognizing, results
from fusednorm.kernels.fuse.formulas.addresses import (
    MOST_MATMUL_PIECES,
    Address,
    Frame,
    NeedsAxisError,
    NeedsPiecesError,
    NeedsWidthError,
)
from fusednorm.kernels.fuse.formulas.matmuls import results as matmul_results
from fusednorm.kernels.fuse.formulas.matmuls.reading import MatmulReader
from fusednorm.kernels.fuse.formulas.reading import Reader, Sources
from fusednorm.kernels.fuse.formulas.results import Result
from fusednorm.kernels.fuse.formulas.rounding import KernelsRounding
from fusednorm.kernels.fuse.reasons import DeclinedError, Reason
from fusednorm.kernels.hlo.starts import Told
from fusednorm.kernels.hlo.steps import Array, Steps
from fusednorm.kernels.ir.device import Gpu
from fusednorm.kernels.ir.operands import Layout, Operand, Role, full_shape
from fusednorm.kernels.ir.regions import Region
from fusednorm.kernels.ir.spec import Call, Spec
from fusednorm.kernels.ir.table import OF_A_ROW
from fusednorm.kernels.ir.values import Pieces, Value, in_order, rewritten

_CUTS = ((1, 1), (2, 1), (2, 2), (4, 1), (4, 2), (8, 1), (8, 2))  # Into so many pieces, of which so many take turns.
_SHARING = 256  # An array of which so many rows share each number stays in the cache, however it lies.
_STEMS = {"activation": "x", "parameter": "w", "scalar": "s"}
_WORDS = {"logistic": "sigmoid", "tanh": "tanh", "erf": "erf", "erfc": "erf", "max": "max", "exp": "exp"}
_WORDS |= {"block_max": "blocks", "dot": "matmul"}
_WORDS |= dict.fromkeys(("norm", "rsqrt", "sqrt"), "norm")


class Setting(NamedTuple):
    spec: Spec
    gpu: Gpu
    direction: str
    has_derivatives: bool  # These hold more values for each column, which the backward's plans allow for.
    rounding: KernelsRounding


class Translation(NamedTuple):
    call: Call
    inputs: dict[str, Array]
    outputs: dict[str, Result]
    prepared: dict[str, Prepared]


class _Builder:
    def __init__(self, reader: Reader, found: Sequence[Result]) -> None:
        self._frame, self._counts = reader.frame, collections.Counter[str]()
        self.axis = len(reader.frame.outer)
        self.shape = (*reader.frame.outer, reader.frame.width, *reader.frame.inner)
        self.dtype = np.dtype("float64" if np.dtype("float64") in reader.dtypes else "float32")
        self.operands: list[Operand] = []
        self.arrays: dict[str, Array] = {}  # Those of the operands, and those that are prepared from.
        self.prepared: dict[str, Prepared] = {}
        self._counters: dict[Array | Told, str] = {}
        self.loads: dict[Value, Value] = {}

        used = set(in_order(value for result in found for value in result.pieces.values()))
        views: dict[tuple[Array, Address], list[tuple[int, Value]]] = collections.defaultdict(list)
        for (array, address), load in reader.loads.items():
            view = views[array, address._replace(start=0)]
            if load in used:
                view.append((address.start, load))
        for (array, address), starts in views.items():
            starts.sort(key=lambda pair: pair[0])
            is_one = starts and self._turns(address, [start for start, _ in starts])
            for pieces in [starts] if is_one else [[pair] for pair in starts]:
                self._add_input(array, address, pieces)
        for source, load in reader.matrices.items():
            if load in used:
                self._add_matrix(source, load)

    def _name(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}{self._counts[stem] if self._counts[stem] > 1 else ''}"

    def _along(self, address: Address) -> tuple[int, int]:
        """The stride between stored numbers of a row, and how many columns share each."""
        if self._frame.is_hidden(address):
            return address.strides[-1], 1
        pairs = list(zip(self._frame.columns, address.strides[self._frame.column_axes], strict=True))
        repeated, stride, span = 1, 0, 1
        for size, own in reversed(pairs):
            if not (stride or own):
                repeated *= size
            elif own == (stride := stride or own) * span:
                span *= size
            else:
                raise NeedsPiecesError("an array repeats or skips along its rows")
        return stride, repeated if stride else 1

    def _turns(self, address: Address, starts: Sequence[int]) -> int | None:
        """How many of these pieces take turns, if they lie as those of one operand do."""
        stride, repeated = self._along(address)
        has_pieces = stride and repeated == 1 and not self._frame.inner
        for turns in () if not has_pieces else (1,) if self._frame.is_for_matmuls else (1, 2):
            unit, width = stride // turns, self._frame.width_at(address)
            wanted = [starts[0] + (k // turns * turns * width + k % turns) * unit for k in range(len(starts))]
            if list(starts) == wanted and not (stride % turns or len(starts) % turns):
                return turns
        return 1 if len(starts) == 1 else None

    def _gaps(self, address: Address, starts: Sequence[int]) -> tuple[int, ...]:
        """As in `Layout`, for pieces that lie in several runs of one length. Empty if they don't."""
        for length in (n for n in range(len(starts), 0, -1) if len(starts) % n == 0):
            runs = [[start - starts[k] for start in starts[k : k + length]] for k in range(0, len(starts), length)]
            if all(run == runs[0] for run in runs) and (turns := self._turns(address, runs[0])):
                reach = length * self._frame.width_at(address) * self._along(address)[0] // turns
                gaps = (starts[k - k % length] - starts[0] - k // length * reach for k in range(len(starts)))
                return tuple(gaps) if len(runs) > 1 else ()
        return ()

    def _described(self, name: str, dtype: np.dtype, address: Address, starts: Sequence[int], size: int) -> Operand:
        if not (turns := self._turns(address, starts)):
            raise DeclinedError(Reason.LAYOUT, "it writes a row in scattered pieces")
        (stride, repeated), axes = self._along(address), self._frame.column_axes
        inner = address.strides[axes.stop :][: len(self._frame.inner)]
        strides = (*address.strides[: axes.start], stride // turns, *inner)
        full = (*self._frame.outer, self._frame.width_at(address), *self._frame.inner)
        shape = tuple(size if stride else 1 for size, stride in zip(full, strides, strict=True))
        role: Role = "scalar" if not stride else "activation" if shape == full and repeated == 1 else "parameter"
        is_large = role != "scalar" and math.prod(shape) > self._frame.width * max(
            repeated, self._frame.rows // _SHARING
        )
        if is_large and strides[-1] > 1 and not (self._frame.is_for_matmuls or blocks.fits(self._frame, repeated)):
            raise NeedsPiecesError("it walks an array across its memory")
        moves = tuple(move._replace(counter=self._counter(move.counter)) for move in address.moves)
        return Operand(
            self._name(name or _STEMS[role]),
            dtype,
            shape,
            role,
            broadcast=tuple(axis for axis, stride in enumerate(strides) if not stride),
            pieces=len(starts),
            interleaved=turns,
            repeated=repeated,
            layout=Layout(strides, starts[0], size, moves),
        )

    def _extra(self, name: str, dtype: np.dtype, size: int) -> None:
        layout = Layout((0,) * len(self.shape), 0, size)
        self.operands.append(Operand(name, dtype, (1,) * len(self.shape), "scalar", layout=layout))

    def _take(self, name: str, source: Array | Told, is_a_matrix: bool = False) -> None:
        if isinstance(source, Array):
            self.arrays[name] = source
        else:
            names = {node: f"{name}_from_{k}" for k, node in enumerate(source.arrays)}
            self.arrays |= {names[node]: array for node, array in source.arrays.items()}
            self.prepared[name] = Prepared(source.place, names, is_a_matrix)

    def _add_matrix(self, source: Array | Told, load: Value) -> None:
        size, name = (source if isinstance(source, Array) else source.place).type.size, self._name("matrix")
        shape, layout = (*(1 for _ in self.shape[1:]), size), Layout((0,) * len(self.shape), 0, size)
        self.operands.append(Operand(name, load.attribute.dtype, shape, "matrix", layout=layout))
        (self.loads[load],) = self.operands[-1].loads
        self._take(name, source, is_a_matrix=True)

    def _counter(self, counter: Array | Told) -> str:
        if counter in self._counters:
            return self._counters[counter]
        name = self._counters[counter] = self._name("counter")
        self._take(name, counter)
        if isinstance(counter, Told):
            self._extra(name, np.dtype("int32"), 1)
        else:
            self._extra(name, counter.type.dtype, counter.type.size)
        return name

    def _add_input(self, array: Array, address: Address, pieces: Sequence[tuple[int, Value]]) -> None:
        operand = self._described("", array.type.dtype, address, [start for start, _ in pieces], array.type.size)
        self.operands.append(operand)
        self.arrays[operand.name] = array
        self.loads.update(zip((load for _, load in pieces), operand.loads, strict=True))

    def output(self, result: Result) -> tuple[Operand, Pieces]:
        addresses = sorted(result.pieces, key=lambda address: address.start)
        dtype = self.dtype if result.finish else result.array.type.dtype
        if len({address._replace(start=0) for address in addresses}) > 1 or (result.slab and dtype != self.dtype):
            raise DeclinedError(Reason.LAYOUT, "it sums in a narrow dtype, or writes a row in scattered pieces")
        starts = [address.start for address in addresses]
        gaps = self._gaps(addresses[0], starts) if result.updates else ()
        starts = [start - gap for start, gap in zip(starts, gaps, strict=True)] if gaps else starts
        operand = self._described("y", dtype, addresses[0], starts, result.size)
        assert operand.layout is not None
        if result.updates:
            self.arrays[f"{operand.name}_before"] = result.updates
            self._extra(f"{operand.name}_before", result.updates.type.dtype, result.updates.type.size)
        values = tuple(result.pieces[address] for address in addresses)
        if operand.repeated > 1 and (result.slab or not blocks.fits(self._frame, operand.repeated)):
            raise DeclinedError(Reason.LAYOUT, "it writes one number for several columns")
        is_rounded = arithmetic.is_float(dtype) and dtype.itemsize < self.dtype.itemsize
        values = tuple(_stored(value, dtype) for value in values) if is_rounded else values
        layout = operand.layout._replace(slab=result.slab, slabs=result.slabs, slabs_last=result.slabs_last, gaps=gaps)
        if result.finish:
            layout = layout._replace(reduction=str(kinds.reduction_of(result.finish.summing)))
        return operand._replace(layout=layout), values


def _stored(value: Value, dtype: np.dtype) -> Value:
    is_rounded_already = value.op == "round_forward" and value.attribute == dtype
    return Value("round", value.arguments[0] if is_rounded_already else value, attribute=dtype)


def _name(roots: Pieces) -> str:
    words = dict.fromkeys(_WORDS[value.op] for value in in_order(roots) if value.op in _WORDS)
    return "_".join(["merged", *words])


def _translated(reader: Reader, arrays: Sequence[Array], setting: Setting) -> Translation:
    spec, gpu, direction, has_derivatives, _ = setting
    found = (
        matmul_results.read(reader, arrays)
        if reader.frame.is_for_matmuls
        else [results.read(reader, a) for a in arrays]
    )
    builder = _Builder(reader, found)
    outputs, formulas = zip(*map(builder.output, found), strict=True)
    roots = rewritten(tuple(itertools.chain(*formulas)), builder.loads)
    roots = recognizing.with_functions(roots) if builder.dtype.itemsize == 4 else roots
    pieces = iter(blocks.narrowed(roots, [output.repeated for output in outputs for _ in range(output.pieces)]))
    stored = tuple((output, tuple(itertools.islice(pieces, output.pieces))) for output in outputs)

    # With nothing to exchange, programs that stay keep each column's parameters, and need not work them out again.
    is_persistent = any(result.slab for result in found) or not any(value.op in OF_A_ROW for value in in_order(roots))
    spec = dataclasses.replace(spec, axes=(builder.axis,), compute_dtype=builder.dtype)
    region = Region(_name(roots), stored, direction=direction)
    operands = tuple(builder.operands)
    if full_shape(operand.shape for operand in operands) != builder.shape:  # A call takes its shape from its operands.
        operands = (Operand("extent", builder.dtype, builder.shape, "scalar"), *operands)
    call = Call("backward" if is_persistent or has_derivatives else "forward", spec, region, operands, outputs, gpu)
    written = {output.name: result for output, result in zip(outputs, found, strict=True)}
    return Translation(call, builder.arrays, written, builder.prepared)


def _hidden_widths(frame: Frame, failures: Sequence[NeedsPiecesError]) -> Iterator[Frame]:
    """Frames for matmuls to try in turn, with the lengths of the rows that did not fit so far, and then their parts."""
    tried, width = set[int](), 1
    while width:
        tried.add(width)
        yield dataclasses.replace(frame, hidden=(width,))
        lengths = [each.length for each in failures if isinstance(each, NeedsWidthError)]
        widths = (n // k for k in range(1, MOST_MATMUL_PIECES + 1) for n in lengths if n % k == 0)
        width = next((each for each in widths if each not in tried), 0)


def _cuts(frame: Frame) -> Iterator[Frame]:
    for count, turns in _CUTS:
        if count == 1 or (frame.width % count == 0 and frame.width > count and not frame.inner):
            yield Frame(frame.outer, (frame.width // count,), frame.inner, turns)


def translate(steps: Steps, frame: Frame, arrays: Sequence[Array], sources: Sources, setting: Setting) -> Translation:
    """One call that writes those arrays, with its rows cut into the fewest pieces that will do."""
    failures, reader = list[NeedsPiecesError](), MatmulReader if frame.is_for_matmuls else Reader
    for cut in _hidden_widths(frame, failures) if frame.is_for_matmuls else _cuts(frame):
        while True:
            try:
                return _translated(reader(steps, cut, sources, setting.rounding), arrays, setting)
            except NeedsAxisError as needed:
                cut = cut.split(needed.axis, needed.inner)
            except NeedsPiecesError as failure:
                failures.append(failure)
                break
    raise failures[0]
