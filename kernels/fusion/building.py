"""Writes a patch of the graph as a region's formulas.

Steps that rearrange a row are not computed. The row is cut into pieces of one width, such that each of those steps only
says which piece is which, and so costs a kernel nothing.
"""

import collections
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jax.extend.core import Literal

from fusednorm.kernels.fusion.graph import ALONG_THE_ROW, OWN_NORM, REARRANGEMENTS, Atom, Step, Var
from fusednorm.kernels.fusion.growing import Patch
from fusednorm.kernels.ir.operands import Operand, Role
from fusednorm.kernels.ir.values import Pieces, Value, apply, constant
from fusednorm.kernels.norms import elementwise

_MOST_PIECES = 16
_STEMS = {"activation": "x", "parameter": "w", "scalar": "s"}
Columns = range | None  # Those of an array that one piece is. None if it has a single one.


class Formulas(NamedTuple):
    inputs: dict[Var, Operand]
    outputs: dict[Var, tuple[Operand, Pieces]]
    piece_width: int


class _PiecesDontFitError(Exception):
    pass


class _NeededFirstError(Exception):
    """Stands for a recursive call, which a long chain of steps would take past Python's limit."""


def _rearranged(step: Step, arrays: list[np.ndarray], shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
    """The step, on arrays that have only the column dimensions. `shapes` are its results'."""
    params, first = step.params, arrays[0]
    match step.name:
        case "slice":
            strides = params["strides"] or (1,) * first.ndim
            return [first[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]]
        case "split":
            return np.split(first, np.cumsum(params["sizes"])[:-1], params["axis"])
        case "unstack":
            return list(np.moveaxis(first, params["axis"], 0))
        case "concatenate":
            return [np.concatenate(arrays, params["dimension"])]
        case "stack":
            return [np.stack(arrays, params["axis"])]
        case "rev":
            return [np.flip(first, params["dimensions"])]
        case "tile":
            return [np.tile(first, params["reps"])]
        case "broadcast_in_dim":
            first = np.expand_dims(first, tuple(set(range(len(shapes[0]))) - set(params["broadcast_dimensions"])))
    return [np.broadcast_to(first, shapes[0])]


class _Builder:
    def __init__(self, patch: Patch, stored: list[Var], width: int, interleaved: int) -> None:
        self._patch, self._stored, self._width, self._interleaved = patch, stored, width, interleaved
        self._values: dict[tuple[Var, Columns], Value] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self.inputs: dict[Var, Operand] = {}

    def _count(self, atom: Atom) -> int:
        return self._patch.frame.columns(atom, self._patch.span(atom))

    def _name(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}{self._counts[stem] if self._counts[stem] > 1 else ''}"

    def _described(self, var: Var, stem: str, role: Role, interleaved: int) -> Operand:
        pieces, left = divmod(self._count(var), self._width) if self._count(var) > 1 else (1, 0)
        if left or pieces % interleaved or pieces > _MOST_PIECES or interleaved not in (1, 2, 4):
            raise _PiecesDontFitError
        return Operand(self._name(stem), var.aval.dtype, role=role, pieces=pieces, interleaved=interleaved)

    def _turns(self, atom: Atom) -> int:
        return 1 if self._count(atom) % (self._width * self._interleaved) else self._interleaved

    def _cut(self, atom: Atom) -> list[Columns]:
        count, turns = self._count(atom), self._turns(atom)
        if count == 1:
            return [None]
        if count % self._width:
            raise _PiecesDontFitError
        size = self._width * turns
        return [range(start + turn, start + size, turns) for start in range(0, count, size) for turn in range(turns)]

    def output(self, var: Var) -> tuple[Operand, Pieces]:
        frame = self._patch.frame
        operand = self._described(var, "y", "activation", self._turns(var))
        if not frame.is_wide(var, self._patch.span(var)):
            operand = operand._replace(role="scalar", broadcast=frame.axes)
        elif not frame.is_whole(self._patch.span(var)):
            raise _PiecesDontFitError
        return operand, tuple(self._built(var, columns) for columns in self._cut(var))

    def _load(self, var: Var, columns: Columns) -> Value:
        patch, turns = self._patch, columns.step if columns else 1
        if var not in self.inputs:
            is_wide = patch.frame.is_wide(var, patch.span(var))
            role: Role = "activation" if patch.is_activation(var) else "parameter" if is_wide else "scalar"
            self.inputs[var] = self._described(var, "mask" if var.aval.dtype == np.bool_ else _STEMS[role], role, turns)
        chunk, turn = divmod(columns.start if columns else 0, self._width * turns)
        if turn >= turns or turns != self.inputs[var].interleaved:
            raise _PiecesDontFitError
        return self.inputs[var].loads[chunk * turns + turn]

    def _value(self, atom: Atom, columns: Columns) -> Value:
        if isinstance(atom, Literal):
            if np.ndim(atom.val):
                raise _PiecesDontFitError
            return constant(atom.val)
        if (atom, columns) not in self._values:
            if self._patch.makes(atom):
                raise _NeededFirstError(atom, columns)
            self._keep(atom, columns, self._load(atom, columns))
        return self._values[atom, columns]

    def _keep(self, var: Var, columns: Columns, value: Value) -> None:
        is_rounded = var in self._stored and not value.is_bool  # The backward may read it, so all see it rounded.
        self._values[var, columns] = apply("round", value, attribute=var.aval.dtype) if is_rounded else value

    def _built(self, var: Var, columns: Columns) -> Value:
        pending: list[tuple[Var, Columns]] = [(var, columns)]
        while (var, columns) not in self._values:
            try:
                self._keep(*pending[-1], self._computed(*pending[-1]))
                pending.pop()
            except _NeededFirstError as needed:
                pending.append(needed.args)
        return self._values[var, columns]

    def _traced_back(self, step: Step, inputs: list[Atom], var: Var, columns: Columns) -> Value:
        """The value of those columns of `var`, which are among the inputs' columns."""
        counts = list(map(self._count, inputs))
        if max(counts) == 1 and len(inputs) == 1:
            return self._value(inputs[0], None)
        if counts == [self._count(var)] and step.name not in REARRANGEMENTS:
            return self._value(inputs[0], columns)
        if columns is None:
            raise _PiecesDontFitError
        frame, span, starts = self._patch.frame, self._patch.span, [0, *itertools.accumulate(counts)]
        numbered = [
            np.arange(starts[i], starts[i + 1]).reshape(frame.column_shape(a, span(a))) for i, a in enumerate(inputs)
        ]
        shapes = [frame.column_shape(output, span(output)) for output in step.outputs]
        results = _rearranged(step, numbered, shapes)
        found = results[step.outputs.index(var) % len(results)].ravel()[columns.start : columns.stop : columns.step]
        index = int(np.searchsorted(starts, found[0], "right")) - 1
        first, stride = int(found[0]) - starts[index], int(found[1] - found[0])
        if stride < 1 or found[-1] >= starts[index + 1] or np.any(np.diff(found) != stride):
            raise _PiecesDontFitError
        return self._value(inputs[index], range(first, first + self._width * stride, stride))

    def _computed(self, var: Var, columns: Columns) -> Value:
        step = self._patch.graph.producer[var]
        if step.name in ALONG_THE_ROW:
            (summed,) = step.inputs
            return apply(ALONG_THE_ROW[step.name], *(self._value(summed, piece) for piece in self._cut(summed)))
        if step.name == OWN_NORM:
            return self._own_norm(step, var, columns)
        if step.is_elementwise:
            return elementwise.value_of(
                step.equation, [self._traced_back(step, [a], var, columns) for a in step.inputs]
            )
        return self._traced_back(step, step.inputs, var, columns)

    def _own_norm(self, step: Step, var: Var, columns: Columns) -> Value:
        op, pieces = step.params["op"], self._cut(var)
        if columns not in pieces:
            raise _PiecesDontFitError
        pairs = zip(op.operands, step.inputs, strict=True)
        given = {t.name: tuple(self._traced_back(step, [atom], var, piece) for piece in pieces) for t, atom in pairs}
        formulas = op.region.plain.formulas(given, {t.name: t.dtype for t in op.operands + op.results})
        value = formulas[op.results[step.outputs.index(var)].name][pieces.index(columns)]
        return apply("round", value, attribute=var.aval.dtype)


def _ways_to_cut(patch: Patch) -> Iterator[tuple[int, int]]:
    """The widest pieces first."""
    width = patch.frame.width
    yield width, 1
    for count in range(2, _MOST_PIECES + 1) if patch.frame.is_elastic else ():
        if width % count == 0 and width > count:
            yield from ((width // count, turns) for turns in (1, 2) if count % turns == 0)


def formulas(patch: Patch, stored: list[Var]) -> Formulas | None:
    """None if no pieces fit."""
    for width, interleaved in _ways_to_cut(patch):
        builder = _Builder(patch, stored, width, interleaved)
        try:
            outputs = {var: builder.output(var) for var in stored}
        except _PiecesDontFitError:
            continue
        return Formulas(builder.inputs, outputs, width)
    return None
