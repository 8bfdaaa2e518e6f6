"""One merge as small programs: XLA's kernels as they were, and ours with any plan. Both take the same random arrays."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fusednorm.kernels.backends.triton.plans import Plan
from fusednorm.kernels.fuse.applying import apply
from fusednorm.kernels.fuse.decisions import Build, Decisions, Entry, Kernel, Output, Partial, Schedule, Target
from fusednorm.kernels.fuse.verifying import verify
from fusednorm.kernels.hlo.excerpts import Excerpt
from fusednorm.kernels.hlo.program import Program
from fusednorm.kernels.hlo.steps import Array, Step, Steps
from fusednorm.kernels.tuner import running
from fusednorm.kernels.tuner.running import Runner
from fusednorm.kernels.walking import walk

# The relative L2 distance that rounding explains, by the bytes of the narrowest float on the way.
_BOUNDS = {1: 0.1, 2: 0.03, 4: 1e-3, 8: 1e-9}
_LEAST_SUM = 0.05  # Of terms near 1. A smaller one has cancelled, and may be all rounding.


def _random(array: Array, seed: int, is_large: bool) -> jax.Array:
    """Values that are valid whatever the array means: a small one may hold variances, and an integer an index."""
    key, dtype, shape = jax.random.key(seed), array.type.dtype, (array.type.size,)
    if not jnp.issubdtype(dtype, jnp.floating):
        return jax.random.bernoulli(key, 0.8, shape).astype(dtype)
    return (jax.random.normal(key, shape) if is_large else jax.random.uniform(key, shape) + 0.5).astype(dtype)


@jax.jit
def _distance(found: jax.Array, wanted: jax.Array, least: float) -> jax.Array:
    """Relative L2, where `wanted` is finite, as if its elements' size were at least `least`."""
    found, wanted = (each.astype(np.float64 if each.dtype == np.float64 else np.float32) for each in (found, wanted))
    counts = jnp.isfinite(wanted)
    unit = jnp.maximum(jnp.max(jnp.abs(wanted), where=counts, initial=0), 1e-30)
    gap, size = (jnp.linalg.norm(jnp.where(counts, each, 0) / unit) for each in (found - wanted, wanted))
    return gap / jnp.maximum(jnp.maximum(size, 1), least * math.sqrt(wanted.size) / unit)


def _slices_by_trip(steps: Steps, taken: Sequence[Step]) -> dict[Array, int]:
    """The stacks that XLA indexes by its loop's trips and not by a counter, each with the size of a slice.

    Outside the loop the two sides may take different slices. So all slices are made alike, or are compared as one.
    """
    found = {}
    for step in taken:
        for node in step.instruction.within[1:]:
            whole = node.operands[0].behind("bitcast") if node.opcode.startswith("dynamic-") and node.config else node
            if whole is not node and whole.opcode == "parameter":
                part = node.operands[1] if node.opcode == "dynamic-update-slice" else node
                found[steps.operand(step, whole.message.parameter_number).home] = part.type.size
    return found


class Contest:
    def __init__(self, kernel: Kernel, schedule: Schedule, target: Target, device: Any) -> None:
        self._kernel, self._target, self._device = kernel, target, device
        self._steps = steps = Steps(schedule.computation, schedule.caller)
        self._inputs = {name: steps.arrays[node][()] for name, node in kernel.inputs.items()}
        finishing = (each.partial.fusion for each in kernel.outputs.values() if each.partial)
        self._finishing = [node for node in dict.fromkeys(finishing) if node not in kernel.replaced]
        taken = self._in_order([steps.of_node[node] for node in (*kernel.replaced, *self._finishing)])
        self._outputs = {name: self._array_of(each) for name, each in kernel.outputs.items()}
        self._excerpt = Excerpt(steps, taken, list(self._inputs.values()), list(self._outputs.values()))
        self._slices = _slices_by_trip(steps, taken)
        self._arrays = self._consistent_arrays(taken, schedule)
        self.theirs = self._runner(self._excerpt, self._excerpt.program, self._arrays)
        self._wanted = self.theirs.results()
        dtypes = [each.dtype for step in taken for node in step.instruction.within for each in node.types]
        self.bound = _BOUNDS[min(each.itemsize for each in dtypes if jnp.issubdtype(each, jnp.floating))]

    def _in_order(self, some: Sequence[Step]) -> list[Step]:
        return [step for step in self._steps.of_node.values() if step in some]

    def _array_of(self, output: Output) -> Array:
        if output.partial and output.partial.fusion is not output.origin:
            return self._steps.arrays[output.partial.fusion][()]
        return self._steps.arrays[output.origin][output.place]

    def _runner(self, excerpt: Excerpt, program: Program, arrays: Mapping[Array, jax.Array]) -> Runner:
        return Runner(running.load(excerpt, program, self._device), [arrays[each] for each in excerpt.inputs], excerpt)

    def _consistent_arrays(self, taken: Sequence[Step], schedule: Schedule) -> dict[Array, jax.Array]:
        """The inputs. Where one side loads a value and the other works it out, XLA's kernels for it run first."""
        kept = {self._steps.arrays[o.origin][o.place] for kernel in schedule.kernels for o in kernel.outputs.values()}

        def unstored_from(step: Step) -> list[Step]:
            origins = (array.origin for array in step.reads if array not in kept)
            return [each for each in origins if each and each.node not in schedule.awaits]

        earlier = walk(taken, unstored_from)
        read = {array for step in earlier for array in step.reads}
        only_ours = (array.origin for array in self._inputs.values() if array not in read and array.origin)
        constants = (a.origin for a in read if a.origin and a.origin.instruction.known_number is not None)
        first = self._in_order(
            [step for step in walk([*taken, *only_ours, *constants], unstored_from) if step not in taken]
        )
        needed = [array for array in self._excerpt.inputs if array.origin in first]
        prelude = Excerpt(self._steps, first, [], needed) if needed else None
        arrays, size = {}, math.prod(self._kernel.build.call.shape)
        with jax.default_device(self._device):
            for seed, array in enumerate(dict.fromkeys([*self._excerpt.inputs, *(prelude.inputs if prelude else ())])):
                if array in self._excerpt.updated:  # So that only what is written counts in a distance.
                    arrays[array] = jnp.zeros(array.type.size, array.type.dtype)
                elif array not in needed:
                    arrays[array] = _random(array, seed, is_large=array.type.size * 2 >= size)
        arrays |= self._runner(prelude, prelude.program, arrays).results() if prelude else {}
        stacks = {array: self._slices[array.home] for array in arrays if array.home in self._slices}
        return arrays | {array: jnp.resize(arrays[array][:part], (array.type.size,)) for array, part in stacks.items()}

    def _in_the_excerpt(self, build: Build) -> Kernel:
        """The kernel with that build. It writes over no input, so that it can run again and again."""
        kernel, own = self._kernel, self._excerpt.node_for
        written = {operand.name: operand for operand in build.launches[-1].outputs}

        def output(name: str, old: Output) -> Output:
            wanted, layout, partial = build.call.tensors[name].layout, written[name].layout, old.partial
            assert wanted and layout
            if partial:
                partial = Partial(own(partial.fusion), own(partial.result), own(partial.summing), partial.slabs_last)
            return old._replace(
                origin=own(old.origin),
                overwrites=old.overwrites if old.overwrites == f"{name}_before" else None,
                partial=partial,
                is_refitted=wanted.can_be_refitted and layout.size != old.type.size,
            )

        return Kernel(
            build,
            tuple(map(own, kernel.replaced)),
            {name: self._excerpt.holder_of(array) for name, array in self._inputs.items()},
            {name: output(name, each) for name, each in kernel.outputs.items()},
            (0,) * len(build.launches),
            own(kernel.subject),
            {
                name: each._replace(place=own(each.place), inputs={own(n): k for n, k in each.inputs.items()})
                for name, each in kernel.prepared.items()
            },
        )

    def ours(self, plan: Plan) -> Runner:
        """It raises `VerificationError` if the plan does not suit the arrays."""
        program = self._excerpt.program
        kernel = self._in_the_excerpt(Build(self._kernel.build.call, plan))
        entries: tuple[Entry, ...] = (kernel, *map(self._excerpt.node_for, self._finishing))
        decisions = Decisions(self._target, (), (Schedule(program.entry, None, entries, dict.fromkeys(entries, ())),))
        verify(program, decisions)
        return self._runner(self._excerpt, Program(apply(program, decisions)), self._arrays)

    def distance(self, ours: Runner) -> float:
        """How far its results are from XLA's, at most. A layer's partial sums count by their total."""
        found, distances = ours.results(), []
        for name, array in self._outputs.items():
            pair, operand = [found[array], self._wanted[array]], self._kernel.build.call.tensors[name]
            if (layout := operand.layout) and layout.slabs:
                pair = [each.reshape(-1, layout.slabs, layout.slab).sum(1).ravel() for each in pair]
            elif array.home in self._slices and array.type.size % self._slices[array.home] == 0:
                pair = [each.reshape(-1, self._slices[array.home]).sum(0) for each in pair]
            distances.append(_distance(*pair, 0 if operand.is_activation else _LEAST_SUM))
        return float(np.nan_to_num(np.max(distances), nan=np.inf, posinf=np.inf))
