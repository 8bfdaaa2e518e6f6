"""Chooses what a region's derivative reads: the fewest bytes among the forward's inputs and stored outputs.

It works everything else out again, statistics included, from rows that it has to read anyway.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

from fusednorm.kernels.ops.operands import Operand
from fusednorm.kernels.ops.spec import Operation
from fusednorm.kernels.ops.values import loaded_names


def without_unused(op: Operation) -> Operation:
    """An activation always stays, as the operands give the call its shape. Pallas needs all of a plain norm's."""
    used = loaded_names(itertools.chain(*op.formulas.values()))
    if not any(operand.is_activation and operand.name in used for operand in op.operands):
        used.update([operand.name for operand in op.operands if operand.is_activation][:1])
    return op if op.region.plain else dataclasses.replace(op, operands=tuple(t for t in op.operands if t.name in used))


@functools.lru_cache(maxsize=512)
def tangent_of(forward: Operation, moving: tuple[Operand, ...], outputs: tuple[Operand, ...]) -> Operation:
    def reading(saved: Sequence[Operand]) -> Operation:
        operands = (*saved, *(operand.gradient() for operand in moving))
        results = tuple(output.gradient() for output in outputs)
        return without_unused(Operation("tangent", forward.spec, forward.region, operands, results))

    if forward.region.plain:
        normalized = forward.region.as_saved(forward.results[1]) if forward.results[1:] else forward.operands[0]
        return reading([normalized, *(t for t in forward.operands if t.name in ("scale", "epsilon"))])
    stored = [result for result in forward.results if result.is_activation]
    subsets = (subset for count in range(len(stored) + 1) for subset in itertools.combinations(stored, count))
    options = (reading([*forward.operands, *subset]) for subset in subsets)
    return min(options, key=lambda op: sum(t.column_bytes for t in op.operands if t.is_activation))
