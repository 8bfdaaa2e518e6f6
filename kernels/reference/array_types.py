"""The parts of an array's type beyond shape and dtype: explicit sharding, and the manual axes that it varies over."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from fusednorm.kernels.ir.operands import Operand, Shape


def vary_together(arrays: list[jax.Array]) -> list[jax.Array]:
    """Under `shard_map`, casts all to vary over the same axes. The cast's transpose is the gradient's one `psum`."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    union = frozenset().union(*varying)
    return [
        lax.pcast(array, tuple(sorted(union - own, key=str)), to="varying") if union - own else array
        for array, own in zip(arrays, varying, strict=True)
    ]


def _partitions(aval: Any) -> tuple[Any, ...]:
    spec = aval.sharding.spec
    return tuple(getattr(spec, "partitions", None) or spec[:] or (None,) * aval.ndim)


def _joint_sharding(avals: Sequence[Any], shape: Shape) -> NamedSharding:
    """A sharding that splits each axis as the first array that splits it does, but uses no mesh axis twice."""
    partitions: list[Any] = [None] * len(shape)
    used: set[Any] = set()
    for aval in avals:
        for axis, entry in enumerate(_partitions(aval)):
            names = set(entry if isinstance(entry, tuple) else (entry,))
            if entry is not None and shape[axis] != 1 and partitions[axis] is None and not names & used:
                partitions[axis] = entry
                used |= names
    mesh = next((aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty), avals[0].sharding.mesh)
    return NamedSharding(mesh, PartitionSpec(*partitions))


def result_type(avals: Sequence[Any], result: Operand) -> jax.core.ShapedArray:
    shape = result.stored_shape
    return avals[0].update(shape=shape, dtype=result.dtype, weak_type=False, sharding=_joint_sharding(avals, shape))


def _reshard(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    own = jax.typeof(array).sharding
    return jax.sharding.reshard(array, sharding) if sharding.mesh.explicit_axes and own.spec != sharding.spec else array


def shard_like(models: Sequence[jax.Array], array: jax.Array) -> jax.Array:
    """`array`, split over explicit mesh axes as the product of `models` would be."""
    avals = [jax.typeof(model) for model in models]
    sharding = _joint_sharding(avals, array.shape)
    return _reshard(array, sharding.update(mesh=jax.typeof(array).sharding.mesh) if sharding.mesh.empty else sharding)


def unsharded(array: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """`array` with `axes` whole on every device."""
    aval = jax.typeof(array)
    return _reshard(array, _joint_sharding([aval], Operand("", aval.dtype, broadcast=axes).within(aval.shape).shape))


def fit(array: jax.Array, aval: Any) -> jax.Array:
    """Gives a tangent or a cotangent the type of its primal, by a sum where that has size 1 and else a broadcast."""
    summed = tuple(axis for axis, size in enumerate(aval.shape) if size == 1 and array.shape[axis] != 1)
    if summed:
        array = array.sum(summed, keepdims=True)
    return _reshard(jnp.broadcast_to(array, aval.shape), aval.sharding)


def is_sharded(aval: Any, axes: tuple[int, ...]) -> bool:
    """Whether its type says that one of those axes lies on several devices."""
    entries = [_partitions(aval)[axis] for axis in axes]
    names = jax.tree.leaves(entries)
    return not aval.sharding.mesh.manual_axes and any(aval.sharding.mesh.shape[name] > 1 for name in names)
