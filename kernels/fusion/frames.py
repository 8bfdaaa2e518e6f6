"""Says how each array near a norm lies against that norm's rows x width shape, its *frame*.

An array's *span* is the frame's axes that it varies along. Its own dimensions may merge them, or add ones of size 1.
Where the norm is over the last axis alone, that axis is left out of spans and is elastic: an array may have any number
of columns, in any dimensions after the others, as the halves and pairs of RoPE do. A span is in the array's own order.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator

from fusednorm.kernels.fusion.graph import ALONG_THE_ROW, OWN_NORM, REARRANGEMENTS, SLICES, Atom, Step
from fusednorm.kernels.ir.operands import Shape
from fusednorm.kernels.norms.elementwise import FLOATS, can_hold

Span = tuple[int, ...]
Layout = list[tuple[Span, int]]  # For each dimension, the frame's axes in it, and then its factor of the columns.


@dataclasses.dataclass(frozen=True)
class Frame:
    shape: Shape
    axes: tuple[int, ...]
    permutes: bool = False  # Whether rows may be transposed, as `vmap` does between a sum and its scaling.

    @property
    def is_elastic(self) -> bool:
        return self.axes == (len(self.shape) - 1,)

    @property
    def width(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def rows(self) -> Span:
        return tuple(axis for axis, size in enumerate(self.shape) if size != 1 and axis not in self.axes)

    @property
    def along(self) -> Span:
        return () if self.is_elastic else tuple(axis for axis in self.axes if self.shape[axis] != 1)

    @property
    def whole(self) -> Span:
        return tuple(sorted(self.rows + self.along))

    def layout(self, atom: Atom, span: Span) -> Layout | None:
        left, layout = list(span), []
        for size in atom.aval.shape:
            axes = []
            while size != 1 and left and size % self.shape[left[0]] == 0:
                axes.append(left.pop(0))
                size //= self.shape[axes[-1]]
            if size != 1 and (left or not self.is_elastic):
                return None
            layout.append((tuple(axes), size))
        return None if left else layout

    def column_shape(self, atom: Atom, span: Span) -> Shape:
        return tuple(columns for _, columns in self.layout(atom, span) or ())

    def columns(self, atom: Atom, span: Span) -> int:
        return atom.aval.size // math.prod(self.shape[axis] for axis in span)

    def is_whole(self, span: Span) -> bool:
        return tuple(sorted(span)) == self.whole

    def is_wide(self, atom: Atom, span: Span) -> bool:
        return self.columns(atom, span) > 1 or not set(span).isdisjoint(self.along)

    def has_every_row(self, span: Span) -> bool:
        return set(span).issuperset(self.rows)

    def operand_shape(self, atom: Atom, span: Span) -> Shape:
        """At the frame's rank."""
        shape = [size if axis in span else 1 for axis, size in enumerate(self.shape)]
        return (*shape[:-1], shape[-1] * self.columns(atom, span))

    def spans_with_every_row(self, shape: Shape) -> Iterator[Span]:
        """For an array of that shape. Among axes of one size, it prefers those in their own places, then the last."""
        if len(shape) == len(self.shape) and not self.permutes:
            yield tuple(axis for axis in self.whole if axis in self.rows or shape[axis] != 1)
        if self.permutes:
            yield from itertools.permutations(self.rows)
        counts = range(len(self.along), -1, -1)
        parts = [part for count in counts for part in itertools.combinations(self.along, count)]
        for part in sorted(parts, key=lambda part: part != self.along[len(self.along) - len(part) :]):
            yield tuple(sorted(self.rows + part))

    def input_spans(self, step: Step, span: Span) -> list[Span] | None:
        """For a step whose outputs have that span. None if a region can't hold it."""
        layouts = [self.layout(var, span) for var in step.outputs]
        if not layouts or None in layouts or not can_hold(step.outputs):
            return None
        if step.name not in SLICES and step.outputs[0].aval.size == 0:
            return None
        spans = self._unchecked(step, span, layouts[0] or [])
        if spans is None or any(self.layout(atom, s) is None for atom, s in zip(step.inputs, spans, strict=True)):
            return None
        return spans

    def _unchecked(self, step: Step, span: Span, layout: Layout) -> list[Span] | None:
        def spanned(atom: Atom, dimensions: Shape | range) -> Span:
            pairs = zip(atom.aval.shape, dimensions, strict=True)
            return tuple(axis for size, dimension in pairs if size != 1 for axis in layout[dimension][0])

        if step.name == "broadcast_in_dim":
            return [spanned(step.inputs[0], step.params["broadcast_dimensions"])] if len(step.inputs) == 1 else None
        if step.is_reshape:
            return [span]
        if step.is_elementwise or (
            step.name == OWN_NORM and self._is_the_row(step.params["op"].spec.axes, layout, span)
        ):
            ranks_fit = all(atom.aval.ndim in (0, len(layout)) for atom in step.inputs)
            return [spanned(atom, range(atom.aval.ndim)) for atom in step.inputs] if ranks_fit else None
        if step.name == "transpose" and self.permutes:
            before = [layout[step.params["permutation"].index(dimension)] for dimension in range(len(layout))]
            moved = tuple(axis for axes, _ in before for axis in axes)
            keeps_columns = sum(columns > 1 for _, columns in layout) <= 1
            return [moved] if keeps_columns and self.layout(step.inputs[0], moved) == before else None
        if step.name in ALONG_THE_ROW and {*span} == {*self.rows} and step.outputs[0].aval.dtype.name in FLOATS:
            whole = span if self.is_elastic else self.whole
            summed = self.layout(step.inputs[0], whole)
            return [whole] if summed and self._is_the_row(step.params["axes"], summed, whole) else None
        if step.name in REARRANGEMENTS and self.is_elastic:
            places = [self._row_dimensions(atom, span) for atom in (*step.inputs, *step.outputs)]
            if places.count(places[0]) != len(places):
                return None
            # Sizes alone can't tell these from steps on the rows.
            moved = step.params["dimensions"] if step.name == "rev" else ()
            moved = (step.params["axis"],) if step.name in ("stack", "unstack") else moved
            moves_rows = any(dimension <= index for dimension in moved for index, _, _ in places[0] or ())
            return None if moves_rows else [span] * len(step.inputs)
        return None

    def _row_dimensions(self, atom: Atom, span: Span) -> list[tuple[int, Span, int]] | None:
        layout = self.layout(atom, span)
        return (
            None if layout is None else [(index, axes, columns) for index, (axes, columns) in enumerate(layout) if axes]
        )

    def _is_the_row(self, dimensions: Shape, layout: Layout, span: Span) -> bool:
        """Whether those dimensions hold all of a row, and nothing else."""
        for index, (axes, columns) in enumerate(layout):
            in_row = columns > 1 or not set(axes).isdisjoint(self.along)
            if (index in dimensions and not set(axes).isdisjoint(self.rows)) or (in_row and index not in dimensions):
                return False
        return self.is_whole(span) and (not self.is_elastic or any(columns > 1 for _, columns in layout))
