"""Finishes the gradients that a kernel left as partial sums."""

import collections
import operator
from collections.abc import Sequence

import numpy as np
from jax import lax

from fusednorm.kernels.spec import Arrays, Tensor


def finish(arrays: Arrays, results: Sequence[Tensor]) -> Arrays:
    """Sums each array over the axes where it is larger than its result. Those of one shape share a launch."""
    alike = collections.defaultdict(list)
    for name, shape, dtype in results:
        axes = tuple(axis for axis, size in enumerate(shape) if arrays[name].shape[axis] != size)
        if axes:
            # XLA fuses a cast into a sum only if that is alone.
            alike[axes, arrays[name].shape if arrays[name].dtype == dtype else name].append(name)
    summed = dict(arrays)
    for (axes, _), names in alike.items():
        operands = tuple(arrays[name] for name in names)
        zeros = tuple(np.zeros((), operand.dtype) for operand in operands)
        sums = lax.reduce(operands, zeros, lambda a, b: tuple(map(operator.add, a, b)), axes)
        summed.update(zip(names, sums, strict=True))
    return {name: summed[name].reshape(shape).astype(dtype) for name, shape, dtype in results}
