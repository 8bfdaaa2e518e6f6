"""Finishes the gradients that a kernel left as partial sums."""

import collections
import math
import operator
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from fusednorm.kernels import compat
from fusednorm.kernels.ops.device import Gpu
from fusednorm.kernels.ops.operands import Arrays, Operand

_XLA_STRIP = 64  # The columns that XLA gives each program of a sum over rows.
_STRIPS = (32, 16, 8, 4)  # Of f32. Any others, XLA would copy out first.


def _in_strips(array: jax.Array, axes: tuple[int, ...], gpu: Gpu) -> tuple[jax.Array, tuple[int, ...]]:
    """The same sum, cut into strips of columns that are narrow enough to give every SM one.

    The layout stops XLA from undoing the transpose. It reads the strips in place, as part of the sum.
    """
    before, terms = math.prod(array.shape[: axes[0]]), math.prod(array.shape[axis] for axis in axes)
    columns = math.prod(array.shape[axes[-1] + 1 :])
    if before * terms * columns != array.size or columns == 1 or before * columns >= _XLA_STRIP * gpu.sm_count:
        return array, axes
    array = array.reshape(before, terms, columns)
    strips = [strip for strip in _STRIPS if columns % strip == 0 and array.dtype == np.float32]
    if not strips:  # XLA doesn't undo a gather either, and gives each warp a column.
        return jax.vmap(lambda column: array[:, :, column], out_axes=1)(lax.iota(np.uint32, columns)), (2,)
    strip = next((strip for strip in strips if before * columns >= strip * gpu.sm_count), strips[-1])
    return compat.row_major(array.reshape(before, terms, -1, strip).swapaxes(1, 2).reshape(-1, terms, strip)), (1,)


def finish(arrays: Arrays, results: Sequence[Operand], gpu: Gpu) -> Arrays:
    """Sums each array over the axes where it is larger than its result. Those of one shape share a launch."""
    alike = collections.defaultdict(list)
    wanted = [(result.name, result.dtype, result.stored_shape) for result in results]
    for name, dtype, shape in wanted:
        axes = tuple(axis for axis, size in enumerate(shape) if arrays[name].shape[axis] != size)
        if axes:
            # XLA fuses a cast into a sum only if that is alone.
            alike[axes, arrays[name].shape if arrays[name].dtype == dtype else name].append(name)
    summed = dict(arrays)
    for (axes, _), names in alike.items():
        operands, (over, *_) = zip(*(_in_strips(arrays[name], axes, gpu) for name in names), strict=True)
        zeros = tuple(np.zeros((), operand.dtype) for operand in operands)
        sums = lax.reduce(operands, zeros, lambda a, b: tuple(map(operator.add, a, b)), over)
        summed.update(zip(names, sums, strict=True))
    return {name: summed[name].reshape(shape).astype(dtype) for name, dtype, shape in wanted}
