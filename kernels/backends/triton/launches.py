"""Describes the launches of a call. The GPU, the interpreter and the cost report all consume these descriptions."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from fusednorm.kernels.backends.planning import exchanges
from fusednorm.kernels.backends.planning.exchanges import Exchange, Formula
from fusednorm.kernels.backends.planning.geometry import Geometry
from fusednorm.kernels.backends.triton import plans
from fusednorm.kernels.backends.triton.codegen import cheaper, contraction, source
from fusednorm.kernels.backends.triton.plans import Plan
from fusednorm.kernels.ir import rescaling
from fusednorm.kernels.ir.operands import Layout, Operand, Shape
from fusednorm.kernels.ir.spec import Call
from fusednorm.kernels.ir.values import Value, in_order, is_exact, loaded_names

_INT32_LIMIT = 2**31
_ROWS, _ROW_PROGRAMS = range(2)  # The first of the sizes that arrive at run time. Long groups follow.
_LONGEST_CONSTANT_GROUP = 256  # Heads and batches are seldom longer, and dividing by a constant is cheaper.
_WIDEST_UNMASKED = 128
# As in the skeleton.
_ONCE, _EARLY, _LATE = range(3)
_SUM, _MEAN, _SPREAD, _MAX, _SQUARES = range(5)
Fields = dict[str, Any]  # Of the `Constants` that a kernel gets.


class Scaled(NamedTuple):
    """A constant times sizes that are known only at run time."""

    factor: int
    by: tuple[int, ...] = ()


class GridAxis(NamedTuple):
    size: Scaled
    period: Scaled  # How many programs in a row have the same index along it.
    is_outermost: bool
    is_reversed: bool


class Job(NamedTuple):
    name: str
    is_reversed: bool = False  # It starts with the last sample's last rows.
    slabs_last: bool = False  # Whatever their shapes say, partial sums lie with those of each column together.
    means: tuple[int, ...] = ()  # The outputs that keep a mean. The one after each keeps the squares about it.
    moments: tuple[int, ...] = ()  # Those, and the outputs that keep the sum of their terms' squares.
    may_grow: bool = False  # Whether tiny terms of those need a factor, as huge ones do.


@dataclasses.dataclass(frozen=True)
class Launch:
    name: str
    job: Job
    call: Call
    source: str
    programs: int
    plan: Plan
    sizes: tuple[int, ...]  # The kernel's first arguments.
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    constants: Fields
    options: dict[str, Any]  # For the compiler.
    may_flush: bool  # Subnormals, in the maths library.
    extras: tuple[Operand, ...] = ()  # Between the inputs and the outputs: counters, and arrays that are updated.

    @property
    def arrays(self) -> tuple[Operand, ...]:
        return self.inputs + self.extras + self.outputs


def describe(call: Call, plan: Plan) -> list[Launch]:
    """The launches of a call that is not split. An output that is larger than its result holds partial sums."""
    if call.kind == "forward":
        return [one_tile_each(call, plan, Job("forward"))]
    launches, inputs, formula = [], call.operands, cheaper.formula_of(call)
    if plan.segment < call.width and formula.exchanges:
        found = exchanges.needed_later(formula)
        scalar = Operand("", call.spec.compute_dtype, role="scalar", broadcast=call.spec.axes).within(call.shape)
        stored = tuple(scalar._replace(name=f"{value.attribute[0]}{i}") for i, value in enumerate(found))
        first, formula = exchanges.in_two_launches(formula, {v: t.loads[0] for v, t in zip(found, stored, strict=True)})
        launches.append(Launcher(call, plan, first, Job("statistics")).launch(inputs, stored, _tiles(call, plan)))
        inputs += stored
    job = Job(call.region.direction or "backward")
    return [*launches, persistent(call, plans.for_few_rows(call, plan), formula, job, inputs)]


def _tiles(call: Call, plan: Plan) -> int:
    return math.ceil(Geometry.of(call).rows / plan.tile_rows)


def one_tile_each(call: Call, plan: Plan, job: Job) -> Launch:
    return Launcher(call, plan, cheaper.formula_of(call), job).launch(call.operands, call.results, _tiles(call, plan))


def persistent(
    call: Call, plan: Plan, formula: Formula, job: Job, inputs: Sequence[Operand], row_programs: int | None = None
) -> Launch:
    """A launch whose programs walk over the tiles. By default there are as many as the GPU holds at once."""
    geometry, segments = Geometry.of(call), math.ceil(call.width / plan.segment)
    resident = call.persistent_sms * plan.programs_per_sm
    programs = row_programs or max(1, min(_tiles(call, plan), resident // (segments * math.prod(geometry.groups))))
    for result in filter(geometry.sums_over_rows, call.results):
        if result.layout and result.layout.slabs:
            groups = zip(geometry.group_axes, geometry.groups, strict=True)
            fitting, left = divmod(result.layout.slabs, math.prod(n for run, n in groups if run[0] in result.broadcast))
            if not (result.layout.can_be_refitted and (left or call.spec.sm_margin)):
                programs = max(1, fitting)
    outputs = [written(call, result, programs) for result in call.results]
    return Launcher(call, plan, formula, job, is_persistent=True).launch(inputs, outputs, programs, segments)


def written(call: Call, result: Operand, programs: int) -> Operand:
    """The result as a launch leaves it, in which so many programs each take their share of the rows."""
    geometry, sizes = Geometry.of(call), enumerate(zip(result.shape, call.shape, strict=True))
    shape = tuple(own if axis in call.spec.axes else full for axis, (own, full) in sizes)
    shape = _with_size(shape, geometry.row_axes, programs) if geometry.sums_over_rows(result) else shape
    if result.layout:
        return _in_slabs(result, shape)
    return result if shape == result.shape else result._replace(shape=shape, dtype=call.spec.compute_dtype)


def _in_slabs(result: Operand, shape: Shape) -> Operand:
    """The result with a partial sum for each place along the axes where `shape` is larger."""
    assert result.layout is not None
    strides, slabs = list(result.layout.strides), 1
    for axis in reversed([axis for axis, size in enumerate(shape) if size != result.shape[axis]]):
        strides[axis], slabs = slabs * result.layout.slab, slabs * shape[axis]
    layout = result.layout._replace(strides=tuple(strides), size=result.layout.size * slabs)
    if layout.slabs_last:
        pairs = zip(strides, result.shape, strict=True)
        layout = layout._replace(strides=tuple(stride * (slabs if size > 1 else 1) for stride, size in pairs))
    return result._replace(shape=shape, layout=layout)


def _with_size(shape: Shape, run: tuple[int, ...], size: int) -> Shape:
    return tuple(old if axis not in run else size if axis == run[0] else 1 for axis, old in enumerate(shape))


def _bare(operands: Sequence[Operand]) -> tuple[Operand, ...]:
    """The operands with only what a kernel's source depends on, so that other shapes share that source."""
    layouts = (t.layout and Layout((), 0, 0, t.layout.moves) for t in operands)
    pairs = zip(operands, layouts, strict=True)
    return tuple(Operand(t.name, t.dtype, role=t.role, pieces=t.pieces, layout=layout) for t, layout in pairs)


def _exchange_constants(each: Exchange, call: Call) -> Fields:
    how, has_covariance = each.statistics, bool(each.v)
    center = bool(how and how.center)
    wanted = [center, bool(how), has_covariance, has_covariance and center]  # The sums of d, d^2, v * d and v.
    return dict(
        pieces=len(each.x),
        count=len(each.x) * call.width,
        center=center,
        may_grow=each.may_grow,
        use_fast_variance=not how or how.use_fast_variance,
        sum_dtype=how.native if how and how.native is not None else call.spec.compute_dtype,
        has_covariance=has_covariance,
        places=tuple(sum(wanted[:k]) if wanted[k] else -1 for k in range(4)),
        sums=len(each.sums),
        maxima=len(each.maxima),
        needs_mask=tuple(term in each.maxima or not exchanges.is_zero_in_padding(term) for term in each.terms),
    )


class Launcher:
    def __init__(self, call: Call, plan: Plan, formula: Formula, job: Job, is_persistent: bool = False) -> None:
        self.call, self.plan, self.formula, self.geometry = call, plan, formula, Geometry.of(call)
        self.name = f"fusednorm_{call.region.name}_{job.name}"
        self.job, self.is_persistent = job, is_persistent
        groups = zip(self.geometry.group_axes, self.geometry.groups, strict=True)
        self.long_groups = {run: size for run, size in groups if size > _LONGEST_CONSTANT_GROUP}
        self.in_exchanges = loaded_names(formula.summed)

    def _when(self, operand: Operand) -> int:
        """When to load it: as late as can be without a second wait on memory, since a tile takes registers."""
        geometry, plan = self.geometry, self.plan
        streamed = operand.is_activation or geometry.varies_by_row(operand.shape)
        if self.is_persistent and not streamed:
            return _ONCE
        if operand.name in self.in_exchanges or not self.formula.exchanges or plan.segment < geometry.width:
            return _EARLY
        if self.is_persistent:  # A prefetched tile waits in shared memory.
            return _LATE if plan.stages > 1 or not operand.is_activation else _EARLY
        # A shared parameter comes from the cache, and other programs hide that wait, if there are any.
        programs = math.ceil(geometry.rows / plan.tile_rows) * math.prod(geometry.groups)
        lonely = programs <= self.call.gpu.sm_count and plan.has_spare_registers
        is_early = operand.is_activation or lonely or (streamed and plans.can_hold_parameters(self.call, plan))
        return _EARLY if is_early else _LATE

    def _array(self, operand: Operand) -> Fields:
        """Where an input or an output lies. A stride grows with each size inside it that arrives at run time."""
        geometry = self.geometry
        strides = geometry.strides(operand)
        if not geometry.row_axes and operand.is_activation:
            # Triton lays a tile out by its alignment, which sets the order of the sums. So a lone row claims a batch's.
            strides = strides._replace(row=geometry.width * operand.pieces)
        rows = math.prod(operand.shape[axis] for axis in geometry.row_axes)
        runs = [(geometry.row_axes, _ROWS if rows == geometry.rows else _ROW_PROGRAMS)]
        runs += [(run, index) for index, run in enumerate(self.long_groups, 2)]
        variable = [] if operand.layout else runs

        def scaled(stride: int, run: tuple[int, ...]) -> Scaled:
            inside = [(inner, by) for inner, by in variable if inner and run and inner > run and stride]
            sizes = {by: math.prod(operand.shape[axis] for axis in inner) for inner, by in inside}
            sizes = {by: size for by, size in sizes.items() if size > 1}
            return Scaled(stride // math.prod(sizes.values()), tuple(sizes))

        return dict(
            groups=tuple(map(scaled, strides.groups, geometry.group_axes)),
            row=scaled(strides.row, geometry.row_axes),
            column=scaled(strides.column, geometry.width_axes),
            start=strides.start,
            pieces=operand.pieces,
            turns=operand.interleaved,
            repeated=operand.repeated,
            is_wide=operand.is_wide,
        )

    def _input(self, operand: Operand) -> Fields:
        geometry = self.geometry
        is_short_of_registers = self.call.region.plain or self.plan.recompute
        is_exchanged = operand.name in self.in_exchanges
        is_shared = not operand.is_activation and not geometry.varies_by_row(operand.shape)
        return self._array(operand) | dict(
            when=self._when(operand),
            is_bool=operand.dtype == bool,
            stays_integer=operand.dtype.kind in "iu",
            is_streamed=operand.is_activation,
            widens_pairs=operand.is_activation and operand.dtype.name == "bfloat16" and not is_short_of_registers,
            is_one_row=is_shared and not (operand.is_wide and geometry.rows_are_contiguous and operand.repeated == 1),
            is_recomputed=bool(self.plan.recompute) and plans.can_recompute(operand) and is_exchanged,
        )

    def _output(self, outputs: Sequence[Operand], k: int) -> Fields:
        is_summed = self.is_persistent and self.geometry.sums_over_rows(self.call.tensors[outputs[k].name])
        place = dict(row=Scaled(1), column=Scaled(1, (_ROW_PROGRAMS,))) if is_summed and self.job.slabs_last else {}
        keeps = _MEAN if k in self.job.means else _SPREAD if k - 1 in self.job.means else _SUM
        keeps = _SQUARES if keeps == _SUM and k in self.job.moments else keeps
        keeps = _MAX if (layout := outputs[k].layout) and layout.reduction == "max" else keeps
        gaps = (layout and layout.gaps) or (0,) * outputs[k].pieces
        first = sum(before.pieces for before in outputs[:k])
        return self._array(outputs[k]) | place | dict(first=first, is_summed=is_summed, keeps=keeps, gaps=gaps)

    def _grid(self, row_programs: int, column_programs: int) -> tuple[int, Fields]:
        """Numbers the programs in memory order, so that those running together touch neighbouring addresses."""
        geometry = self.geometry
        sizes = {run: Scaled(size) for run, size in zip(geometry.group_axes, geometry.groups, strict=True)}
        sizes |= {run: Scaled(1, (index,)) for index, run in enumerate(self.long_groups, 2)}
        sizes |= {geometry.row_axes: Scaled(1, (_ROW_PROGRAMS,)), geometry.width_axes: Scaled(column_programs)}
        outermost = min(run for run, size in sizes.items() if size != Scaled(1))
        axes, period = {}, Scaled(1)
        for run in sorted(sizes, reverse=True):
            axes[run] = GridAxis(
                sizes[run], period, run == outermost, self.job.is_reversed and run in geometry.group_axes
            )
            period = Scaled(period.factor * sizes[run].factor, period.by + sizes[run].by)
        groups = tuple(axes[run] for run in geometry.group_axes)
        named = dict(groups=groups, row_programs=axes[geometry.row_axes], column_programs=axes[geometry.width_axes])
        return math.prod(geometry.groups) * row_programs * column_programs, named

    def _may_contract(self) -> bool:
        """Whether a product and a sum may become one instruction, which rounds once."""
        call = self.call
        if call.region.is_merged:
            # An exact value may be worked out for an exchange and again for the results, and must come out the same.
            values = in_order([*self.formula.summed, *self.formula.results])
            if any(value.is_wide and is_exact(value) for value in values):
                return False
        # With one column each, threads would add their own exact product to another's rounded one, and so disagree.
        is_vectorized = self.geometry.rows_are_contiguous and call.width % plans.vector_of(call) == 0
        return is_vectorized or self.plan.blocks > 1 or not self.formula.exchanges

    @property
    def row_unit(self) -> int:
        """Where accesses run across rows, the rows' number sets their width."""
        geometry, vector = self.geometry, plans.vector_of(self.call)
        return 1 if geometry.rows_are_contiguous or geometry.rows % vector else vector

    def _reach(self, operand: Operand) -> int:
        """A bound on the offsets within a tile."""
        plan, strides, k = self.plan, self.geometry.strides(operand), operand.pieces
        return plan.tile_rows * strides.row + (plan.segment + (k - 1) * self.geometry.width) * k * strides.column

    def _source(self, arrays: source.Arrays, whole: frozenset[Value]) -> str:
        inputs, extras, outputs = arrays
        return source.write(self.name, self.formula, inputs, outputs, len(self.long_groups), extras, whole)

    def launch(
        self, inputs: Sequence[Operand], outputs: Sequence[Operand], row_programs: int, column_programs: int = 1
    ) -> Launch:
        call, plan, geometry, formula = self.call, self.plan, self.geometry, self.formula
        used = self.in_exchanges | loaded_names(formula.results)
        inputs = [operand for operand in inputs if operand.name in used]
        programs, grid = self._grid(row_programs, column_programs)
        reach, row_unit = max(map(self._reach, (*inputs, *outputs))), self.row_unit
        written = tuple(self._output(outputs, k) for k in range(len(outputs)))
        constants: Fields = grid | dict(
            inputs=tuple(map(self._input, inputs)),
            outputs=written,
            summed=tuple(k for k, output in enumerate(written) if output["is_summed"]),
            exchanges=tuple(_exchange_constants(each, call) for each in formula.exchanges),
            compute_dtype=call.spec.compute_dtype,
            limits=rescaling.limits(call.spec.compute_dtype),
            may_grow=self.job.may_grow,
            offset_dtype="int32" if reach < _INT32_LIMIT else "int64",
            row_dtype="int32" if geometry.rows < _INT32_LIMIT // 2 else "int64",  # A pipeline counts past the end.
            row_unit=row_unit,
            # Wide strided rows take three kernels, which is too many to compile with and without masks.
            is_ragged=geometry.rows % plan.tile_rows != 0 or bool(geometry.row_class and call.width > _WIDEST_UNMASKED),
            is_persistent=self.is_persistent,
            is_reversed=self.job.is_reversed,
            width=geometry.width,
            stored_width=geometry.width if any(output.is_wide for output in outputs) else 1,
            tile_rows=plan.tile_rows,
            block=plan.block,
            blocks=plan.blocks,
            segment=plan.segment,
            whole_blocks=((geometry.width - 1) % plan.segment + 1) // plan.block,
            stages=plan.stages,
            read_again="evict_last" if plan.evict else "",
            read_last="evict_first" if plan.evict else "",
        )
        blocks = range(plan.blocks if plans.finishes_by_blocks(call, plan) else 0)
        alone = (dict(blocks=1, whole_blocks=int(i < constants["whole_blocks"])) for i in blocks)
        constants["each_block"] = tuple(constants | each for each in alone)
        moves = [move for t in (*inputs, *outputs) if t.layout for move in t.layout.moves]
        wanted = {move.counter for move in moves} | {f"{t.name}_before" for t in outputs}
        extras = tuple(t for t in call.operands if t.name in wanted)
        whole = contraction.kept_whole(formula) if call.region.is_merged else frozenset()
        text = self._source((_bare(inputs), _bare(extras), _bare(outputs)), whole)
        sizes = (geometry.rows // row_unit, row_programs, *self.long_groups.values())
        options: dict[str, Any] = {"enable_fp_fusion": self._may_contract()}
        if self.is_persistent and not call.region.plain and plan.threads * plan.programs_per_sm <= 256:
            options["maxnreg"] = 255  # Or ptxas may spill a little to make room for programs that never come.
        arrays, may_flush = (tuple(inputs), tuple(outputs)), cheaper.may_flush(formula)
        return Launch(
            self.name, self.job, call, text, programs, plan, sizes, *arrays, constants, options, may_flush, extras
        )
