"""Finds how each result lies in a frame for matmuls, where channels may be first and the rows in any order.

A wrong guess gives no wrong formula. It leads to a matmul or a sum that does not line up, or does the work twice.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

from fusednorm.kernels.fuse.formulas import kinds, results
from fusednorm.kernels.fuse.formulas.addresses import NeedsWidthError
from fusednorm.kernels.fuse.formulas.reading import Reader
from fusednorm.kernels.fuse.formulas.results import Result
from fusednorm.kernels.fuse.reasons import DeclinedError
from fusednorm.kernels.hlo.program import Node
from fusednorm.kernels.hlo.steps import Array
from fusednorm.kernels.ir.values import Value, in_order

_MOST_ORDERS = 6  # All those of three axes.


def _runs(array: Array, rows: int) -> Iterator[int]:
    """How many of its rows may lie together, by its own type first and then by those of what it is made from."""
    assert array.origin is not None
    source = kinds.source_of(array)
    cone = source.cone() if isinstance(source, Node) and array.origin.instruction.opcode == "fusion" else []
    computed = (node.type for node in reversed(cone) if node.opcode != "parameter")
    for each in (array.type, *computed):
        sizes = [each.shape[axis] for axis in each.order]
        channels = (k for k in reversed(range(len(sizes))) if sizes[k] > 1 and sizes[k] * rows == each.size)
        yield from (math.prod(sizes[k + 1 :]) for k in channels)
    inner = (math.prod(frame.inner) for frame in kinds.frames(array.origin) if frame.rows == rows)
    yield from (1, *inner, rows)


def _as_it_lies(reader: Reader, array: Array, known: set[Value]) -> Result:
    """The result in the order of rows that has the most in common with the `known` values."""
    frame, failures, found = reader.frame, list[DeclinedError](), list[Result]()
    orders = itertools.permutations(range(len(frame.outer)))
    tried = list(itertools.islice(orders, _MOST_ORDERS if known else 1))
    for run in dict.fromkeys(_runs(array, frame.rows)):
        for order in tried:
            reader.frame = dataclasses.replace(frame, run=run, order=order)
            try:
                found.append(results.read(reader, array))
            except DeclinedError as failure:
                failures.append(failure)
        if found:
            return min(found, key=lambda result: len(set(in_order(result.pieces.values())) - known))
    raise next((each for each in failures if isinstance(each, NeedsWidthError)), failures[0])


def read(reader: Reader, arrays: Sequence[Array]) -> list[Result]:
    """The latest come first, since the most leads to them."""
    found, known = list[Result](), set[Value]()
    for array in reversed(arrays):
        found.insert(0, _as_it_lies(reader, array, known))
        known.update(in_order(found[0].pieces.values()))
    return found
