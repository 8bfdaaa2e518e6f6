"""Orders the work of a kernel that holds matmuls.

Its rows have two widths. Values as wide as the norm are held whole. *Hidden* values, of any one other width, exist only
a chunk at a time, in a *sweep*: a loop that works them out, stores some, and adds their products to held sums.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from fusednorm.kernels.backends.planning.exchanges import Formula
from fusednorm.kernels.ir.operands import Operand
from fusednorm.kernels.ir.spec import Call
from fusednorm.kernels.ir.values import Pieces, Value, in_order


class Stage(NamedTuple):
    """An exchange, a sweep, or the store of one held result."""

    pieces: tuple[Pieces, ...]  # Of each of its outputs, or else the exchange's terms.
    exchange: int | None = None
    outputs: tuple[int, ...] = ()
    products: Pieces = ()  # The matmuls that sum along the hidden width.
    is_sweep: bool = False
    work: Pieces = ()  # What it loads and works out.
    kept: Pieces = ()  # The wide values that it takes over from earlier stages.
    forgets: bool = False  # Later stages then load again from the cache, and keep only the matmuls' results.

    @property
    def roots(self) -> Pieces:
        return tuple(itertools.chain(*self.pieces, *(value.arguments for value in self.products)))

    @property
    def matmuls(self) -> list[Value]:
        return [value for value in (*self.work, *self.products) if value.op == "dot"]


class Stages(NamedTuple):
    each: tuple[Stage, ...]
    hidden: frozenset[Value]
    hidden_width: int  # The norm's own, if there is no sweep.

    def is_done_with(self, operand: Operand, output: int) -> bool:
        """Whether no thread needs any of that input once that output, which lies alike, is stored in its place.

        A held output waits at a barrier, which in a sweep would stop the prefetch. So there it must need the input.
        """
        storing = next(k for k, stage in enumerate(self.each) if output in stage.outputs)
        loading = [k for k, stage in enumerate(self.each) if not set(operand.loads).isdisjoint(stage.work)]
        if not (stage := self.each[storing]).is_sweep:
            return max(loading, default=-1) <= storing
        pairs = zip(operand.loads, stage.pieces[stage.outputs.index(output)], strict=True)
        return loading == [storing] and all(load in in_order([piece], stage.kept) for load, piece in pairs)


def _hidden(call: Call, values: Iterable[Value]) -> frozenset[Value]:
    (axis,), found = call.spec.axes, set[Value]()
    for value in (value for value in values if value.is_wide):
        if value.op == "load":
            is_hidden = call.tensors[value.attribute.name].shape[axis] != call.width
        elif value.op == "dot":
            is_hidden = value.attribute.columns != call.width
        else:
            is_hidden = not found.isdisjoint(value.arguments)
        found.update([value] if is_hidden else [])
    return frozenset(found)


@functools.lru_cache(maxsize=256)
def of(call: Call, formula: Formula) -> Stages:
    """Results are stored as soon as can be, which frees registers. Sweeps come as late, so that they are few."""
    (axis,), values = call.spec.axes, in_order([*formula.summed, *formula.results])
    hidden, pieces = _hidden(call, values), iter(formula.results)
    products = [value for value in values if value.op == "dot" and value.attribute.terms != call.width]
    results = {k: tuple(itertools.islice(pieces, t.pieces)) for k, t in enumerate(call.results)}
    swept = {k: t.shape[axis] for k, t in enumerate(call.results) if t.is_wide and t.shape[axis] != call.width}
    known, stages, exchanges = set[Value](), list[Stage](), list(enumerate(formula.exchanges))

    def is_ready(roots: Iterable[Value]) -> bool:
        return not any(v not in known and (v.op == "found" or v in products) for v in in_order(roots, known))

    while results or exchanges:
        ready = [k for k in results if is_ready(results[k])]
        if held := [k for k in ready if k not in swept]:
            stage = Stage((results.pop(held[0]),), outputs=(held[0],))
        elif exchanges and is_ready(exchanges[0][1].terms):
            index, exchange = exchanges.pop(0)
            stage = Stage((exchange.terms,), index)
            known.update(exchange.found)
        else:
            summed = tuple(value for value in products if value not in known and is_ready(value.arguments))
            stage = Stage(tuple(map(results.pop, ready)), outputs=tuple(ready), products=summed, is_sweep=True)
        needed = in_order(stage.roots, known)
        work, kept = (tuple(v for v in needed if v not in known), tuple(v for v in needed if v in known and v.is_wide))
        # A backward's sums have several tiles behind them, which would all be held until it applies them.
        tiles = sum(value.is_wide and value.op in ("load", "dot") for value in in_order(stage.roots))
        forgets = stage.is_sweep or (stage.exchange is not None and call.kind == "backward" and tiles > 1)
        stages.append(stage._replace(work=work, kept=kept, forgets=forgets))
        known = {v for v in (*known, *work, *stage.products) if v not in hidden}
        known = {v for v in known if v.op == "dot" or not (forgets and v.is_wide)}
    widths = [*(value.attribute.terms for value in products), *swept.values(), call.width]
    return Stages(tuple(stages), hidden, widths[0])
