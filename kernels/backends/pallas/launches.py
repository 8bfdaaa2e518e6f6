"""Lays a call's arrays out for its kernel, launches it on a GPU or in the interpreter, and finishes its sums."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from fusednorm.kernels.backends.pallas import backward_kernel, forward_kernel, interpreter
from fusednorm.kernels.backends.pallas.plans import Schedule
from fusednorm.kernels.backends.pallas.tiles import Ref
from fusednorm.kernels.backends.planning import partial_sums
from fusednorm.kernels.compat import staging
from fusednorm.kernels.ir.operands import Arrays, Operand, Shape

_KERNELS: dict[str, Any] = {"forward": forward_kernel, "backward": backward_kernel}


class Buffer:
    """An array as the kernel sees it: one axis for each run of the call's axes that it has, and then the width.

    A sum over rows has a row for each program, and a result that needs any further sum is in f32 until then.
    """

    def __init__(self, schedule: Schedule, tensor: Operand) -> None:
        geometry, full = schedule.geometry, schedule.call.shape
        self._schedule, self._tensor = schedule, tensor
        self._is_partial = tensor.name in schedule.summed
        is_result = tensor in schedule.call.results
        self._runs = sorted(run for run in geometry.group_axes if is_result or tensor.shape[run[0]] != 1)
        if is_result or schedule.by_row(tensor):
            self._runs = sorted([*self._runs, geometry.row_axes])
        sizes = [math.prod(full[axis] for axis in run) for run in self._runs]
        if self._is_partial:
            sizes[self._runs.index(geometry.row_axes)] = schedule.programs_per_group
        self._summed_axes = tuple(
            index for index, run in enumerate(self._runs) if sizes[index] != 1 and tensor.shape[run[0]] == 1
        )
        dtype = np.dtype("float32") if self._summed_axes else tensor.dtype
        self.type = tensor._replace(shape=(*sizes, geometry.width), dtype=dtype)

    def select(self, ref: Ref, groups: Sequence[jax.Array], program: jax.Array) -> Ref:
        """A program's part: (rows, width), or (width,) of a parameter or a sum."""
        geometry = self._schedule.geometry
        index: dict[Shape, Any] = dict(zip(geometry.group_axes, groups, strict=True))
        index[geometry.row_axes] = program if self._is_partial else slice(None)
        return ref.at[tuple(index[run] for run in self._runs)] if self._runs else ref

    @property
    def result(self) -> Operand:
        """What is left of it after the last sum."""
        shape = tuple(1 if axis in self._summed_axes else size for axis, size in enumerate(self.type.shape))
        return self._tensor._replace(shape=shape)


class Launch:
    """One description for the GPU, the interpreter and the cost report."""

    def __init__(self, schedule: Schedule) -> None:
        call = schedule.call
        self.schedule = schedule
        self.name = f"fusednorm_{call.region.name}_{call.kind}"
        self.operands = [Buffer(schedule, tensor) for tensor in call.operands]
        self.results = [Buffer(schedule, tensor) for tensor in call.results]

    def kernel(self, interpret: Any = None) -> Callable[..., Sequence[jax.Array]]:
        schedule, source = self.schedule, _KERNELS[self.schedule.call.kind]

        def body(*refs: Ref, **shared: Any) -> None:
            # One axis, since only the first of a CUDA grid may pass 65,535.
            *groups, program = _unravel(
                lax.axis_index("program"), schedule.geometry.groups, schedule.programs_per_group
            )
            buffers = zip(self.operands + self.results, refs, strict=True)
            source.kernel(schedule, program, {b.type.name: b.select(r, groups, program) for b, r in buffers}, shared)

        kernel = plgpu.kernel(
            body,
            out_type=[jax.ShapeDtypeStruct(b.type.shape, b.type.dtype) for b in self.results],
            scratch_types=source.scratch(schedule),
            grid=(schedule.programs,),
            grid_names=("program",),
            kernel_name=self.name,
            # Every layout is spelled out. The default semantics infer them, which can take minutes on wide rows.
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
            interpret=interpret,
        )
        return jax.enable_x64(False)(kernel)  # Indices are 32-bit.


def _unravel(index: jax.Array, groups: Shape, programs_per_group: int) -> list[jax.Array]:
    digits = []
    for size in reversed((*groups, programs_per_group)[1:]):
        digits.append(lax.rem(index, size))
        index = lax.div(index, size)
    return [index, *reversed(digits)]


@functools.lru_cache(maxsize=64)
def _interpreted(schedule: Schedule) -> Callable[..., list[np.ndarray]]:
    launch = Launch(schedule)
    types = ([buffer.type for buffer in buffers] for buffers in (launch.operands, launch.results))
    return interpreter.as_host_function(launch.kernel(interpreter.PARAMETERS), *types)


def run(schedule: Schedule, arrays: Arrays) -> Arrays:
    launch = Launch(schedule)
    operands = [arrays[buffer.type.name].reshape(buffer.type.shape) for buffer in launch.operands]
    if schedule.call.spec.interpret:
        values: Sequence = staging.host_call(_interpreted(schedule), operands, [b.type for b in launch.results])
    else:
        values = launch.kernel()(*operands)
    written = {buffer.type.name: value for buffer, value in zip(launch.results, values, strict=True)}
    summed = partial_sums.finish(written, [buffer.result for buffer in launch.results], schedule.call.gpu)
    return {result.name: summed[result.name].reshape(result.shape) for result in schedule.call.results}
