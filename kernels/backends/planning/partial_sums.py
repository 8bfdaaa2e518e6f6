"""Finishes the gradients that a kernel left as partial sums."""

import collections
import functools
import math
import operator
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from fusednorm.kernels import compat
from fusednorm.kernels.ir.device import Gpu
from fusednorm.kernels.ir.operands import Arrays, Operand

_XLA_STRIP = 64  # The columns that XLA gives each program of a sum over rows.
_STRIPS = (32, 16, 8, 4)  # Their widths, in f32. XLA would copy any other strip out first.


def _in_strips(array: jax.Array, axes: tuple[int, ...], gpu: Gpu, is_alone: bool) -> tuple[jax.Array, tuple[int, ...]]:
    """The same sum, cut into strips of columns that are narrow enough to give every SM one.

    XLA would undo a plain transpose. It keeps a gather or a layout, and reads the strips in place as part of the sum.
    A lone sum gets more programs from the layout, but several sums would be copied out for it.
    """
    before, terms = math.prod(array.shape[: axes[0]]), math.prod(array.shape[axis] for axis in axes)
    columns = math.prod(array.shape[axes[-1] + 1 :])
    if before * terms * columns != array.size or columns == 1 or before * columns >= _XLA_STRIP * gpu.sm_count:
        return array, axes
    strips = [strip for strip in _STRIPS if columns % strip == 0 and array.dtype == np.float32] or [1]
    strip = next((strip for strip in strips if before * columns >= strip * gpu.sm_count), strips[-1])
    array = array.reshape(before, terms, -1, strip)
    if is_alone and strip > 1:
        return compat.row_major(array.swapaxes(1, 2).reshape(-1, terms, strip)), (1,)
    take = functools.partial(lax.dynamic_index_in_dim, array, axis=2, keepdims=False)
    return jax.vmap(take, out_axes=1)(lax.iota(np.uint32, columns // strip)), (2,)


def finish(arrays: Arrays, results: Sequence[Operand], gpu: Gpu) -> Arrays:
    """Sums each array over the axes where it is larger than its result. Two of one shape share a launch."""
    alike = collections.defaultdict(list)
    wanted = [(result.name, result.dtype, result.stored_shape) for result in results]
    for name, dtype, shape in wanted:
        axes = tuple(axis for axis, size in enumerate(shape) if arrays[name].shape[axis] != size)
        if axes:
            # XLA fuses a cast into a sum only if that is alone.
            alike[axes, arrays[name].shape if arrays[name].dtype == dtype else name].append(name)
    summed = dict(arrays)
    # XLA copies the strips out if a launch has more than two sums.
    launches = [(axes, group[i : i + 2]) for (axes, _), group in alike.items() for i in range(0, len(group), 2)]
    for axes, names in launches:
        strips = [_in_strips(arrays[name], axes, gpu, len(names) == 1) for name in names]
        operands, (over, *_) = zip(*strips, strict=True)
        zeros = tuple(np.zeros((), operand.dtype) for operand in operands)
        sums = lax.reduce(operands, zeros, lambda a, b: tuple(map(operator.add, a, b)), over)
        summed.update(zip(names, sums, strict=True))
    return {name: summed[name].reshape(shape).astype(dtype) for name, dtype, shape in wanted}
