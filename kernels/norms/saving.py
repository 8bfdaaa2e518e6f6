"""Chooses what a region's derivative reads: the fewest bytes among the forward's inputs and stored outputs.

It works everything else out again, statistics included, from rows that it has to read anyway. Only a split reduction,
where that would cost a pass over memory, saves its statistics.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

from fusednorm.kernels.ir.operands import Operand
from fusednorm.kernels.ir.spec import Operation
from fusednorm.kernels.ir.values import Value, apply, in_order, loaded_names


def without_unused(op: Operation) -> Operation:
    """An activation always stays, as the operands give the call its shape. Pallas needs all of a plain norm's."""
    used = loaded_names(itertools.chain(*op.formulas.values())) | {t.name for t in op.operands if t.is_statistic}
    if not any(operand.is_activation and operand.name in used for operand in op.operands):
        used.update([operand.name for operand in op.operands if operand.is_activation][:1])
    return op if op.region.plain else dataclasses.replace(op, operands=tuple(t for t in op.operands if t.name in used))


@functools.lru_cache(maxsize=512)
def with_statistics(forward: Operation) -> Operation:
    """As further results, which have no derivative: whatever differentiates the backward uses its whole formula."""
    outputs = [pair for pair in forward.region.outputs if not pair[0].is_statistic]
    values: list[Value] = []
    for value in in_order(itertools.chain(*(pieces for _, pieces in outputs))):
        if value.op == "norm":
            values += [apply(name, value) for name in ("center", "variance")[not value.attribute.center :]]
        values += [value] * (value.op == "sum")
    like = Operand("", forward.spec.compute_dtype, role="statistic", broadcast=forward.spec.axes)
    added = {like._replace(name=f"statistic{i}"): (apply("stop_gradient", value),) for i, value in enumerate(values)}
    region = dataclasses.replace(forward.region, outputs=(*outputs, *added.items()))
    results = (*(result for result in forward.results if not result.is_statistic), *added)
    return dataclasses.replace(forward, region=region, results=results)


@functools.lru_cache(maxsize=512)
def tangent_of(forward: Operation, moving: tuple[Operand, ...], outputs: tuple[Operand, ...]) -> Operation:
    def reading(saved: Sequence[Operand]) -> Operation:
        statistics = (result for result in forward.results if result.is_statistic)
        operands = (*saved, *statistics, *(operand.gradient() for operand in moving))
        results = tuple(output.gradient() for output in outputs)
        return without_unused(Operation("tangent", forward.spec, forward.region, operands, results))

    if forward.region.plain:
        normalized = next(
            (forward.region.as_saved(t) for t in forward.results if t.name == "total"), forward.operands[0]
        )
        names = ["scale", "epsilon"] + ["bias"] * (forward.region.plain.activation is not None)
        return reading([normalized, *(t for t in forward.operands if t.name in names)])
    # Trying every subset would double the time with each result, so each is dropped in turn if that costs nothing.
    kept = [result for result in forward.results if result.is_activation]
    best = reading([*forward.operands, *kept])
    for result in kept.copy():
        option = best
        if result in best.operands:
            option = reading([*forward.operands, *(other for other in kept if other != result)])
        if _bytes_read(option) <= _bytes_read(best):
            best = option
            kept.remove(result)
    return min(reading(forward.operands), best, key=_bytes_read)


def _bytes_read(op: Operation) -> int:
    return sum(operand.column_bytes for operand in op.operands if operand.is_activation)
