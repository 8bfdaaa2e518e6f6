"""Emits the call that XLA's partitioner hands back to Python, through the private half of `custom_partitioning`.

The public half needs the devices inside a lowering rule, which has none. It also names each call by an object's id, so
the user's whole program would miss the persistent compilation cache.
"""

import functools
import re
import types
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src.compiler import register_xla_runtime_error_handler
from jax._src.custom_partitioning import (
    _CUSTOM_PARTITIONING_CALL_NAME,
    _sharding_callbacks,
    sdy_sharding_rule_to_mlir,
    str_to_sdy_sharding_rule,
)
from jax._src.lib import xla_client
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from fusednorm.kernels.compat import lowering_rules

DeviceGrid = np.ndarray  # Device numbers, laid out as an array's axes and then one more for copies.
SHARDS = "fusednorm_shards"  # The axis name, over all devices, that a per-shard function may use.
# Looked up now, since a failure inside XLA's callback would be too late to fall back.
_tiled, _COPIES = xla_client.HloSharding.subgroup_with_device_ordering, xla_client.OpSharding.Type.REPLICATED
_MOST_CALLBACKS = 16  # One for each interpreted launch. A split reduction has two for each round, and a last.


def _decode(sharding: Any, rank: int, count: int) -> DeviceGrid:
    if not sharding.is_tiled():
        return np.arange(count).reshape((1,) * rank + (count,))
    return np.reshape(sharding.tile_assignment_devices(), [*sharding.tile_assignment_dimensions()[:rank], -1])


# From the tilings proposed for the operands and then the results: the per-shard function, and the tilings it needs.
Partition = Callable[[Sequence[DeviceGrid]], tuple[Callable[..., list[jax.Array]], Sequence[DeviceGrid]]]


class CallbackSlots:
    """Places for a shard's host callbacks, since XLA fixes a program's callbacks before it partitions the program."""

    def __init__(self, ctx: mlir.LoweringRuleContext) -> None:
        self._first = len(ctx.module_context.host_callbacks)
        self._callbacks: list[Any] = []
        for index in range(self._first, self._first + _MOST_CALLBACKS):
            ctx.module_context.add_host_callback(lambda *arrays, index=index: self._callbacks[index](*arrays))

    def fill_from(self, shard: mlir.LoweringRuleContext) -> None:
        """Gives the slots to the shard's callbacks. Call it before the shard emits any."""
        self._callbacks = shard.module_context.host_callbacks
        self._callbacks.extend([None] * self._first)


class _Sharding(jax.sharding.Sharding):
    def __init__(self, tiling: DeviceGrid) -> None:
        super().__init__()
        self._tiling = tiling

    def _to_xla_hlo_sharding(self, num_dimensions: int) -> Any:
        devices = np.ascontiguousarray(self._tiling, np.int64)
        return _tiled(devices, [_COPIES])


class _Partitioner:
    """Stands in for the record that `custom_partitioning` leaves for XLA's callbacks."""

    static_args = ()
    propagate_user_sharding = None

    def __init__(self, ctx: mlir.LoweringRuleContext, partition: Partition) -> None:
        self._partition = partition
        self._result_count = len(ctx.avals_out)
        teams = lowering_rules.device_teams(ctx)
        self._team_size = teams.shape[1]
        self.mesh = jax.sharding.AbstractMesh((teams.size,), (SHARDS,))
        self.in_tree = jax.tree.structure([0] * len(ctx.avals_in))
        self.out_tree = jax.tree.structure([0] * self._result_count)
        context = ctx.module_context
        self.module_context = types.SimpleNamespace(platforms=context.platforms, backend=context.backend)

    def unflatten_arg_shape(self, shape: Any, sharding: Any) -> DeviceGrid:
        return _decode(sharding, len(shape.dimensions()), self._team_size)

    def unflatten_arg_shapes(self, shapes: Sequence[Any], shardings: Sequence[Any]) -> list[DeviceGrid]:
        return list(map(self.unflatten_arg_shape, shapes, shardings))

    def partition(self, mesh: Any, operands: list[DeviceGrid], results: list[DeviceGrid]) -> tuple[Any, ...]:
        function, tilings = self._partition(operands + results)
        shardings = list(map(_Sharding, tilings))
        return mesh, function, shardings[len(operands) :], shardings[: len(operands)]

    def infer_sharding_from_operands(self, mesh: Any, operands: list[DeviceGrid], _: Any) -> list[_Sharding]:
        """The results' shardings, for which only the older GSPMD partitioner asks."""
        return self.partition(mesh, operands, operands[:1] * self._result_count)[2]


def emit_partitioned(
    ctx: mlir.LoweringRuleContext, values: Sequence[Any], partition: Partition, rule: str, key: str | None
) -> list[Any]:
    """Emits the call. `key` must cover all that the shards' code depends on, and None makes it unlike any other."""
    key = key or uuid.uuid4().hex
    # JAX holds them weakly. Programs with one key share one, which lives as long as any of them.
    partitioner = _sharding_callbacks.setdefault(key.encode(), _Partitioner(ctx, partition))
    ctx.module_context.add_keepalive(partitioner)

    result_types = [ir.RankedTensorType.get(a.shape, mlir.dtype_to_ir_type(a.dtype)) for a in ctx.avals_out]
    call = stablehlo.CustomCallOp(
        result_types,
        list(values),
        call_target_name=ir.StringAttr.get(_CUSTOM_PARTITIONING_CALL_NAME),
        api_version=mlir.i32_attr(2),
        backend_config=ir.StringAttr.get(key),
    )
    call.attributes["sdy.sharding_rule"] = sdy_sharding_rule_to_mlir(
        str_to_sdy_sharding_rule(rule), [value.type for value in values], result_types
    )
    return lowering_rules.with_result_shardings(ctx, call.results)


@functools.cache
def raise_plainly(kind: type[Exception]) -> None:
    """XLA turns an error in its callback into text, after some thirty lines of traceback. This puts the cause first."""
    both = type(kind.__name__, (jax.errors.JaxRuntimeError, kind), {"__module__": kind.__module__})

    def handler(error: Exception) -> Exception | None:
        found = re.search(rf"custom_partitioner.*^{kind.__name__}: (.*?)(?:\n\s*\n|\Z)", str(error), re.S | re.M)
        return both(found[1].strip()) if found else None

    register_xla_runtime_error_handler(handler)
