"""Writes the stages of a kernel that holds matmuls as one function, in which each load stands where it is needed."""

from collections.abc import Sequence

from fusednorm.kernels.backends.planning.exchanges import Formula
from fusednorm.kernels.backends.planning.stages import Stage, Stages
from fusednorm.kernels.backends.triton.codegen import source
from fusednorm.kernels.backends.triton.codegen.source import ATOM, Arrays, Body, as_tuple
from fusednorm.kernels.ir.operands import Operand
from fusednorm.kernels.ir.values import Value

_IMPORT = "from fusednorm.kernels.backends.triton.matmuls import tiles\n"
_STAGES = "c.stages if tiles.PIPELINES_WGMMA or not c.has_wgmma else 1"
_LOOP = f"for column in tl.range(0, c.hidden.width, c.hidden.block, num_stages={_STAGES}):"
_HELD, _CHUNK = "at, c", "chunk, c.hidden"


class _Kernel(Body):
    def __init__(self, stages: Stages, inputs: Sequence[Operand], outputs: Sequence[Operand], whole: frozenset) -> None:
        super().__init__({t.loads[0]: t.name for t in inputs if t.is_matrix}, {}, whole)
        self._stages, self._inputs, self._outputs = stages, list(inputs), outputs
        self._products = {value for stage in stages.each for value in stage.products}
        self._loaded = set[Value]()

    def _product(self, value: Value, total: str) -> str:
        (x, matrix), how = value.arguments, value.attribute
        factors = f"{self.tensor(x)}, {self.tensor(matrix)}" + (f" + {how.start}" if how.start else "")
        blocks = [_CHUNK if value in each else _HELD for each in (self._products, self._stages.hidden)]
        return f"tiles.product({total}, {factors}, {how.down}, {how.across}, {', '.join(blocks)})"

    def _expression(self, value: Value) -> tuple[str, int]:
        is_hidden = value in self._stages.hidden
        if value.op == "dot":
            zeros = f"tiles.zeros({'c.hidden' if is_hidden else 'c'})"
            return f"tiles.awaited({self._product(value, zeros)})", ATOM
        if value.op != "load":
            return super()._expression(value)
        name, piece, *_ = value.attribute
        k = [t.name for t in self._inputs].index(name)
        # The hint also keeps the compiler from holding the first load's registers instead.
        again = "evict_first" if self._inputs[k].is_activation else "evict_last"
        eviction = again if value in self._loaded else ""
        self._loaded.add(value)
        return f'tiles.load({name}, c.inputs[{k}], {piece}, "{eviction}", {_CHUNK if is_hidden else _HELD})', ATOM

    def _store(self, stage: Stage, place: str) -> None:
        for k, pieces in zip(stage.outputs, stage.pieces, strict=True):
            output = self._outputs[k]
            self.add(values := [source.before_narrowing(piece, output.dtype) for piece in pieces])
            stored = as_tuple(list(map(self.tensor, values)))
            self.lines.append(f"tiles.store({output.name}, c.outputs[{k}], {stored}, {place})")

    def _sweep(self, stage: Stage) -> None:
        hidden, totals = self._stages.hidden, {value: self.new_name("total") for value in stage.products}
        held = [each for value in stage.work if value in hidden for each in value.arguments if each not in hidden]
        self.add([*held, *(root for root in stage.roots if root not in hidden)], named_too=held)
        self.lines += [f"{total} = tiles.zeros(c)" for total in totals.values()]
        self.lines.append(_LOOP)
        start, before = len(self.lines), dict(self.texts)
        self.lines.append("chunk = (at[0], column, at[2])")
        self.add([value for value in stage.work if value.op == "load" and value in hidden])
        self._store(stage, _CHUNK)
        for value, total in totals.items():
            self.add(value.arguments)
            product = self._product(value, total)
            is_last = value == stage.products[-1] and len(stage.matmuls) == len(totals)
            self.lines.append(f"{total} = tiles.awaited({product})" if is_last else f"{total} = {product}")
        self.lines[start:] = [f"    {line}" for line in self.lines[start:]]
        self.texts = before | {value: (total, ATOM) for value, total in totals.items()}

    def write(self, formula: Formula) -> list[str]:
        for stage in self._stages.each:
            if stage.is_sweep:
                self._sweep(stage)
            elif stage.exchange is None:
                self._store(stage, _HELD)
            else:
                self.add(stage.roots)
                found, terms = formula.exchanges[stage.exchange].found, as_tuple(list(map(self.tensor, stage.roots)))
                self.texts |= {value: (self.new_name(f"row_{value.attribute[0]}"), ATOM) for value in found}
                names = as_tuple(list(map(self.tensor, found)))
                self.lines.append(f"{names} = tiles.exchange({terms}, c.exchanges[{stage.exchange}], at, c)")
            if stage.forgets:
                self.texts = {v: text for v, text in self.texts.items() if v.op == "dot" or not v.is_wide}
        return self.lines


def write(name: str, formula: Formula, stages: Stages, arrays: Arrays, long_groups: int, whole: frozenset) -> str:
    inputs, _, outputs = arrays
    start = f"at = tiles.own_tile({as_tuple(source.sizes(long_groups))}, c)"
    lines = [start, *_Kernel(stages, inputs, outputs, whole).write(formula)]
    return source.HEADER + _IMPORT + source.kernel(name, arrays, long_groups, lines)
