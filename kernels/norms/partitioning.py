"""Splits a call over devices: rows stay where they are, and only sums over split axes are communicated."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import mlir

from fusednorm.kernels import backends, reference
from fusednorm.kernels.backends.planning import tuning
from fusednorm.kernels.compat import lowering_rules, staging
from fusednorm.kernels.compat.partitioner import SHARDS, CallbackSlots, emit_partitioned, raise_plainly
from fusednorm.kernels.ir.operands import Operand, stored
from fusednorm.kernels.ir.spec import Call, Operation
from fusednorm.kernels.norms import launching
from fusednorm.kernels.norms.tiling import Tiling


def lower(ctx: mlir.LoweringRuleContext, values: Sequence[Any], op: Operation, call: Call) -> list[Any]:
    slots = CallbackSlots(ctx) if op.spec.interpret else None
    shards = _Shards(op, call, lowering_rules.device_teams(ctx).tolist(), slots)
    key = None if slots else shards.cache_key(lowering_rules.platforms(ctx), lowering_rules.client(ctx))
    if op.spec.needs_kernel:
        raise_plainly(backends.UnsupportedError)
    return emit_partitioned(ctx, values, shards.partition, _sharding_rule(call), key)


def _sharding_rule(call: Call) -> str:
    """The rule by which the partitioner passes shardings between the call's arrays.

    Parameters get factors of their own along the row, or a sharded scale would split x's features. Gradients follow x,
    and so need no gather.
    """

    def factors(tensor: Operand) -> str:
        is_apart = tensor.is_parameter and not tensor.gradient_of
        return " ".join(
            f"{tensor.name}{axis}" if size == 1 or (is_apart and axis in call.spec.axes) else f"axis{axis}"
            for axis, size in enumerate(tensor.shape)
        )

    return " -> ".join(", ".join(map(factors, tensors)) for tensors in (call.operands, call.results))


@dataclasses.dataclass(frozen=True)
class _Shards:
    op: Operation
    call: Call
    teams: list[list[int]]
    slots: CallbackSlots | None

    def cache_key(self, platforms: Sequence[str], client: Any) -> str:
        """A digest of all that the shards' code depends on, since that code is not in the program that JAX hashes."""
        faults = [backends.load(name).missing(self.call) for name in backends.BACKENDS]
        if jax.config.jax_compilation_cache_dir:  # Or a passing failure's fallback would stay on disk for good.
            faults.append(launching.first_that_compiles(self.call, client))
        parts = (self, list(platforms), faults, tuning.fingerprint(self.call.gpu), tuning.code_version())
        return "fusednorm-" + hashlib.sha256(repr(parts).encode()).hexdigest()

    def partition(self, proposed: Sequence[np.ndarray]) -> tuple[Callable[..., list[jax.Array]], list[np.ndarray]]:
        tensors, shape = self.call.operands + self.call.results, self.call.shape
        # An uneven split pads the last shard, and the padding would enter the sums.
        even = [Tiling(devices).evenly_for(tensor.shape) for tensor, devices in zip(tensors, proposed, strict=True)]
        full = [tiling for tensor, tiling in zip(tensors, even, strict=True) if tensor.shape == shape] or even
        # Follow the array whose rows are split most: slicing the others is free, and gathering it is not.
        tiling = max(full, key=lambda tiling: math.prod(tiling.whole_along(self.op.spec.axes).tiles))
        if len(self.teams) > 1:
            tiling = self._summable_by_teams(tiling)

        def function(*operands: jax.Array) -> list[jax.Array]:
            with lowering_rules.untyped(tensors):  # XLA calls back under the user's mesh.
                return self._run_shard(tiling, operands)

        return function, [tiling.evenly_for(tensor.shape).devices for tensor in tensors]

    def _summable_by_teams(self, tiling: Tiling) -> Tiling:
        """A tiling whose sums span whole teams, since XLA renumbers their devices in a partly manual `shard_map`."""
        tiling = tiling.whole_along(self.op.spec.axes)
        for result in self.op.results:
            if tiling.shards_along(result.summed_axes(self.op.spec.axes)) < math.prod(tiling.tiles):
                tiling = tiling.whole_along(result.summed_axes(self.op.spec.axes))
        return tiling

    def _run_shard(self, tiling: Tiling, operands: Sequence[jax.Array]) -> list[jax.Array]:
        spec = self.op.spec
        partial = [result for result in self.op.results if tiling.shards_along(result.summed_axes(spec.axes)) > 1]
        # A gradient stays wide until its last sum.
        results = tuple(r._replace(dtype=spec.compute_dtype) if r in partial else r for r in self.op.results)
        op = dataclasses.replace(self.op, results=results)
        call = op.call(operands, self.call.gpu)

        def lower_shard(ctx: mlir.LoweringRuleContext, values: Sequence[Any]) -> Sequence[Any]:
            if self.slots:
                self.slots.fill_from(ctx)
            return launching.lower(ctx, values, op, call)

        if tiling.shards_along(spec.axes) > 1:
            backends.settle_for_reference(spec, self.call, backends.SHARDED_ROW)
            groups = tiling.groups(spec.axes)
            places = np.argsort(np.ravel(groups)) % len(groups[0])
            row = reference.Row(None, SHARDS, groups, jnp.asarray(places)[lax.axis_index(SHARDS)])
            values = reference.evaluate(op, *operands, row=row)
        else:
            values = staging.stage(lower_shard, operands, stored(call.results))
        pairs = zip(values, self.op.results, strict=True)
        return [self._sum_shards(tiling, value, result) if result in partial else value for value, result in pairs]

    def _sum_shards(self, tiling: Tiling, value: jax.Array, result: Operand) -> jax.Array:
        if len(self.teams) > 1:
            value = lax.psum(value, SHARDS, axis_index_groups=self.teams) / tiling.copies
        else:
            value = lax.psum(value, SHARDS, axis_index_groups=tiling.groups(result.summed_axes(self.op.spec.axes)))
        return value.astype(result.dtype)
