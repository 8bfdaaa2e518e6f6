"""Lowers a primitive: to the reference, to one device's kernel, or to a call that the partitioner splits."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from fusednorm.kernels import compat
from fusednorm.kernels.compat import lowering_rules
from fusednorm.kernels.ops import device
from fusednorm.kernels.ops.spec import Call, Operation, logger
from fusednorm.kernels.rules import backends


def lower(ctx: mlir.LoweringRuleContext, *values: Any, op: Operation, on_cuda: bool) -> Sequence[Any]:
    client = ctx.module_context.backend
    gpu = device.INTERPRETED if op.spec.interpret else device.target_gpu(client) if on_cuda else None
    call = op.call(ctx.avals_in, gpu or device.INTERPRETED)
    if reason := _nothing_to_fuse(call):
        logger.info("%s: xla, because %s", call, reason)
    elif reason := _no_kernel_here(ctx, call, gpu, on_cuda):
        backends.settle_for_reference(op.spec, call, reason)
    elif fault := compat.missing():
        backends.settle_for_reference(op.spec, call, fault, warning=fault)
    elif lowering_rules.device_teams(ctx).shape[1] == 1:
        return backends.lower(ctx, values, op, call)
    else:
        from fusednorm.kernels.rules import partitioning  # Late, as it needs JAX's private modules.

        return partitioning.lower(ctx, values, op, call)
    return backends.lower_reference(ctx, values, op)


def _nothing_to_fuse(call: Call) -> str | None:
    """Why the reference runs even where a kernel is forced."""
    if call.spec.implementation == "xla":
        return "it is forced"
    if call.kind == "tangent":
        return "tangents have no kernel"
    if any(size == 0 for size in call.shape):
        return "it is empty"
    return None


def _no_kernel_here(ctx: mlir.LoweringRuleContext, call: Call, gpu: device.Gpu | None, on_cuda: bool) -> str | None:
    if call.spec.preferred == "xla" and not backends.needs_kernel(call.spec):
        return "FUSEDNORM_IMPLEMENTATION prefers it"
    if lowering_rules.is_export(ctx) or any(jax.export.is_symbolic_dim(size) for size in call.shape):
        return "an exported program can't hold kernels"
    if gpu is None and on_cuda:
        return "there is no GPU to compile for; lower under jax.default_device(gpu)"
    if gpu is None:
        return "kernels need a CUDA GPU, or interpret=True to run on the CPU"
    return backends.common_refusal(call)
