"""The launches of a split reduction, each of them the skeleton on a call of its own.

A pass over the activations takes the pixels as its rows, and sums down them as the backward does for a scale. So each
program leaves partial sums for one slab of pixels, channel by channel, since a group is seldom a power of two wide.
A fold, whose rows are the groups, finishes those. A last pass applies them, backwards, so that it starts in the cache.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fusednorm.kernels.backends.planning.splitting import Split
from fusednorm.kernels.backends.triton import launches, plans
from fusednorm.kernels.backends.triton.codegen import cheaper, statistics_apart
from fusednorm.kernels.backends.triton.launches import Job, Launch
from fusednorm.kernels.backends.triton.plans import Plan
from fusednorm.kernels.ir.operands import Arrays, Operand, Shape
from fusednorm.kernels.ir.regions import Region
from fusednorm.kernels.ir.spec import Call
from fusednorm.kernels.ir.values import Value, constant, rewrite
from fusednorm.kernels.reference import arithmetic

_SLAB = 256  # Pixels. A partial sum is written and read in f32, which is then 1.6% of a bf16 tensor.
Outputs = Mapping[Operand, Value]


def candidates(call: Call, split: Split) -> Iterator[Plan]:
    """Plans that serve all of the passes. Their `programs_per_sm` bounds the slabs of one sample."""
    return plans.in_strips(call, split.channels, call.kind != "forward")


class Passes:
    def __init__(self, call: Call, split: Split, plan: Plan) -> None:
        self._call, self._split, self._plan = call, split, plan
        self._samples, self._dtype = call.shape[: split.first_pixel_axis], call.spec.compute_dtype
        self._segments = math.ceil(split.channels / plan.segment)
        most = call.gpu.sm_count * plan.programs_per_sm // self._segments
        self._slabs = max(1, min(split.pixels // max(_SLAB, plan.tile_rows), most))
        self._operands = list(call.operands)  # In the call's own shape, like all that is added to them.
        self._names = (f"found{index}" for index in itertools.count())
        self.launches: list[Launch] = []
        self.constants: Arrays = {}

        formulas, self._known = statistics_apart.spelled_out(call)
        self._formulas = {result: formulas[result.name] for result in call.results}
        wide = {result: value for result, value in self._formulas.items() if result.is_wide}
        # The first pass stores a result that needs no statistic, such as a residual sum. Later passes read it.
        early = {t: v for t, v in wide.items() if t.is_activation and not statistics_apart.pending([v], {})}
        early = early if call.kind == "forward" else {}
        while ready := statistics_apart.ready(wide.values(), self._known):
            self._sum_and_fold(ready, early)
            wide, early = {t: v for t, v in wide.items() if t not in early}, {}

        # Sums that no wide result needs, such as an InstanceNorm's dscale, can ride with the last pass.
        self._late: dict[Value, Operand] = {}
        while pending := statistics_apart.pending(self._formulas.values(), self._known):
            ready = statistics_apart.ready(pending, self._known)
            if wide and split.first_channel_axis and ready == pending and {value.op for value in ready} == {"sum"}:
                self._late = {value: self._for_each_row(next(self._names)) for value in ready}
                break
            self._sum_and_fold(ready, {})
        if wide:
            self._apply(wide)

    def _for_each_row(self, name: str) -> Operand:
        return Operand(name, self._dtype, role="scalar", broadcast=self._call.spec.axes).within(self._call.shape)

    def _for_each_channel(self, name: str) -> Operand:
        shape = (*self._samples, 1, self._split.channels)
        return Operand(name, self._dtype, shape, "parameter", broadcast=(len(self._samples),))

    def _in_pixels(self, operand: Operand) -> Operand:
        """The operand, seen as samples x pixels x channels."""
        split, start = self._split, len(self._samples)
        size = math.prod(operand.shape[start:])
        pixels = split.pixels if size == split.pixels * split.channels and operand.is_wide else 1
        if operand.is_wide or size > 1:
            role = operand.role if operand.is_wide else "parameter"
            operand = operand._replace(role=role, repeated=1 if operand.is_wide else split.group_size)
            size = split.channels
        shape = (*operand.shape[:start], pixels, size)
        return operand._replace(shape=shape, broadcast=tuple(axis for axis in range(start + 1) if shape[axis] == 1))

    def _derived(self, operands: Sequence[Operand], outputs: Outputs, shape: Shape, **fields: int) -> Call:
        """A call that works out those values along the last axis of that shape."""
        region = Region(self._call.region.name, tuple((t, (value,)) for t, value in outputs.items()))
        spec = dataclasses.replace(self._call.spec, axes=(len(shape) - 1,))
        return Call("forward", spec, region, tuple(operands), tuple(outputs), self._call.gpu, **fields)

    def _with_known(self, outputs: Outputs) -> Outputs:
        new = rewrite(outputs.values(), self._known)
        return {operand: new[value] for operand, value in outputs.items()}

    def _pass(self, outputs: Outputs, job: Job) -> None:
        operands, outputs = list(map(self._in_pixels, self._operands)), self._with_known(outputs)
        new = rewrite(outputs.values(), {a.loads[0]: b.loads[0] for a, b in zip(self._operands, operands, strict=True)})
        outputs = {operand: new[value] for operand, value in outputs.items()}
        call = self._derived(operands, outputs, operands[0].shape, row_axis=len(self._samples))
        plan = plans.staged(call, self._plan)
        self.launches.append(launches.persistent(call, plan, cheaper.formula_of(call), job, call.operands, self._slabs))

    def _pixels_in_slabs(self) -> np.ndarray:
        """How many pixels each slab sums. The slabs take the tiles in turn."""
        tiles = np.arange(0, self._split.pixels, self._plan.tile_rows)
        return np.bincount(np.arange(tiles.size) % self._slabs, np.diff(tiles, append=self._split.pixels))

    def _sum_and_fold(self, reductions: Sequence[Value], early: Outputs) -> None:
        found = {value: self._for_each_row(next(self._names)) for value in reductions}
        names = {value: t.name for value, t in found.items()}
        terms = statistics_apart.terms(names)
        outputs = {self._for_each_channel(name): value for name, value in terms.items()}
        means = tuple(index for index, name in enumerate(terms) if name.endswith("_mean"))
        moments = tuple(index for index, name in enumerate(terms) if name.endswith(("_mean", "_squares")))
        stored = {self._in_pixels(result): value for result, value in early.items()}
        job = Job(f"{self._call.kind}_sums", slabs_last=True, means=means, moments=moments)
        self._pass(outputs | stored, job._replace(may_grow=statistics_apart.may_grow(reductions, self._dtype)))

        split, samples = self._split, self._samples
        shape = (*samples, split.groups, split.group_size * self._slabs)
        partial = {name: Operand(name, self._dtype, shape) for name in terms}
        loads = {name: operand.loads[0] for name, operand in partial.items()}
        in_slabs = self._pixels_in_slabs()
        loads["pixels"] = constant(in_slabs[0])
        if means and np.ptp(in_slabs):  # XLA would spend a launch on filling an array with one number.
            partial["pixels"] = Operand("pixels", self._dtype, (*(1 for _ in shape[1:]), shape[-1]), "parameter")
            (loads["pixels"],) = partial["pixels"].loads
            self.constants["pixels"] = jnp.asarray(np.tile(in_slabs, split.group_size).astype(self._dtype))
        folded = statistics_apart.folded(names, loads, self._call.width, self._dtype)
        results = {t._replace(shape=(*shape[:-1], 1), broadcast=(len(shape) - 1,)): folded[v] for v, t in found.items()}
        fold = self._derived(list(partial.values()), results, shape)
        self.launches.append(launches.one_tile_each(fold, plans.built_in(fold), Job(f"{self._call.kind}_fold")))
        self._operands += [*found.values(), *early]
        self._known |= {value: t.loads[0] for value, t in found.items()}
        self._known |= {value: t.loads[0] for t, value in early.items() if value.op == "round"}

    def _apply(self, results: Outputs) -> None:
        call, job = self._call, Job(self._call.kind, is_reversed=True)
        if self._split.first_channel_axis:
            outputs = {self._in_pixels(result): value for result, value in results.items()}
            late = {self._for_each_channel(t.name): statistics_apart.term(value) for value, t in self._late.items()}
            return self._pass(outputs | late, job)
        # Here a parameter's gradient is summed over the samples, so those stay the rows.
        rows = self._derived(self._operands, self._with_known(results), call.shape)
        rows = dataclasses.replace(rows, spec=dataclasses.replace(rows.spec, axes=call.spec.axes))
        plan = plans.across_columns(rows)
        self.launches.append(launches.persistent(rows, plan, cheaper.formula_of(rows), job, rows.operands))

    def _at_own_rank(self, array: jax.Array) -> jax.Array:
        """A pass's array, back in the call's axes. Slabs lie along the first of the pixels' axes."""
        start, first, shape = len(self._samples), self._split.first_channel_axis, self._call.shape
        if array.shape[start] == self._split.pixels or first is None:
            return array.reshape(*array.shape[:start], *shape[start:])
        return array.reshape(*array.shape[: start + 1], *(1,) * (first - start - 1), *shape[first:])

    def results(self, arrays: Arrays) -> Arrays:
        """The call's results, from its operands and all that the launches wrote. Some may still be partial sums."""
        call, found = self._call, {}
        late = {value: self._at_own_rank(arrays[t.name]) for value, t in self._late.items()}
        scalars = {t.loads[0]: arrays[t.name].reshape(t.shape) for t in self._operands if not t.is_wide}
        scalars = {load: array.astype(self._dtype) for load, array in scalars.items()}
        scalars |= {value: scalars[load] for value, load in self._known.items() if load in scalars}
        scalars |= {value: array.sum(call.spec.axes, keepdims=True) for value, array in late.items()}
        for result, value in self._formulas.items():
            if result.is_wide:
                found[result.name] = self._at_own_rank(arrays[result.name])
            elif value in late:
                found[result.name] = late[value]
            else:  # It has one number for each row, which XLA works out.
                each_row = arithmetic.evaluate(value, scalars, self._dtype)
                found[result.name] = jnp.broadcast_to(each_row, self._for_each_row(result.name).shape)
        return found
