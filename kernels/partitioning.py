"""Splits a call over devices: rows stay where they are, and only sums over split axes are communicated."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.interpreters import mlir

from fusednorm.kernels import backends, jax_compat, reference, staging, tuning
from fusednorm.kernels.partitioner_compat import SHARDS, CallbackSlots, Tiling, emit_partitioned
from fusednorm.kernels.spec import Call, Operation, Tensor


def lower(ctx: mlir.LoweringRuleContext, values: Sequence[Any], op: Operation, call: Call) -> list[Any]:
    slots = CallbackSlots(ctx) if op.spec.interpret else None
    key = None if slots else _cache_key(op, call, ctx)
    return emit_partitioned(ctx, values, functools.partial(_partition, op, call, slots), _sharding_rule(call), key)


def _sharding_rule(call: Call) -> str:
    """Parameters get factors of their own along the row, or a sharded scale would split x's features."""

    def factors(tensor: Tensor) -> str:
        is_parameter = tensor.name.endswith(("scale", "bias"))
        return " ".join(
            f"{tensor.name}{axis}" if size == 1 or (is_parameter and axis in call.spec.axes) else f"axis{axis}"
            for axis, size in enumerate(tensor.shape)
        )

    return " -> ".join(", ".join(map(factors, tensors)) for tensors in (call.operands, call.results))


def _partition(
    op: Operation, call: Call, slots: CallbackSlots | None, proposed: Sequence[Tiling]
) -> tuple[Callable[..., list[jax.Array]], list[Tiling]]:
    tensors = call.operands + call.results
    leader = next((tiling for t, tiling in zip(tensors, proposed, strict=True) if t.shape == call.shape), proposed[0])

    def tiling_of(shape: Sequence[int], tiling: Tiling) -> Tiling:
        # An uneven split pads the last shard, and the padding would enter the sums.
        return tiling.coarsen([math.gcd(size, tiles) for size, tiles in zip(shape, tiling.tiles, strict=True)])

    whole = tiling_of(call.shape, leader)
    function = functools.partial(_run_shard, op, call, slots, whole)
    return function, [tiling_of(tensor.shape, whole) for tensor in tensors]


def _run_shard(
    op: Operation, call: Call, slots: CallbackSlots | None, whole: Tiling, *operands: jax.Array
) -> list[jax.Array]:
    sharers = [whole.groups(result.summed) for result in op.results]
    # A gradient stays wide until its last sum.
    results = [r._replace(dtype=op.spec.compute_dtype) if g else r for r, g in zip(op.results, sharers, strict=True)]
    local_op = dataclasses.replace(op, results=tuple(results))
    local = local_op.call(operands, call.gpu)

    def lower_shard(ctx: mlir.LoweringRuleContext, values: Sequence[Any]) -> Sequence[Any]:
        if slots:
            slots.fill_from(ctx)
        return backends.lower(ctx, values, local_op, local)

    if row_sharers := whole.groups(op.spec.axes):
        backends.settle_for_reference(op.spec, call, "the normalized axis is split over devices")
        values = reference.evaluate(local_op, *operands, row=reference.Row(None, SHARDS, row_sharers))
    else:
        values = staging.stage(lower_shard, operands, local.results)
    return [
        lax.psum(value, SHARDS, axis_index_groups=groups).astype(result.dtype) if groups else value
        for value, result, groups in zip(values, op.results, sharers, strict=True)
    ]


def _cache_key(op: Operation, call: Call, ctx: mlir.LoweringRuleContext) -> str:
    """The shards' code is not in the program that JAX hashes, so this stands for it."""
    devices = (jax_compat.device_count(ctx), tuple(ctx.module_context.platforms))
    usable = [backends.load(name).missing(call) for name in backends.BACKENDS]
    parts = (op, call, devices, usable, tuning.fingerprint(call.gpu), tuning.code_version())
    return "fusednorm-" + hashlib.sha256(repr(parts).encode()).hexdigest()
