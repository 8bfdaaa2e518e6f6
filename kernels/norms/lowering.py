"""Lowers a primitive: to the reference, to one device's kernel, or to a call that the partitioner splits."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from fusednorm.kernels import backends, compat
from fusednorm.kernels.backends import choice
from fusednorm.kernels.compat import lowering_rules
from fusednorm.kernels.fuse import marking
from fusednorm.kernels.ir import device
from fusednorm.kernels.ir.spec import XLA_SCOPE, Call, Operation, logger
from fusednorm.kernels.norms import launching


def lower(ctx: mlir.LoweringRuleContext, *values: Any, op: Operation, on_cuda: bool) -> Sequence[Any]:
    call = op.call(ctx.avals_in, device.INTERPRETED)
    if on_cuda and op.spec.implementation == "xla":  # The pass would merge the same reference if it were not forced.
        lowering_rules.leave_in_key(XLA_SCOPE)
    if on_cuda and op.spec.may_merge:
        marking.stamp_lowering(ctx, op.spec)
    if reason := _nothing_to_fuse(call):
        logger.info("%s: xla, because %s", call, reason)
        return launching.lower_reference(ctx, values, op)
    try:
        on_target = device.target_gpu(lowering_rules.client(ctx)) if on_cuda and not op.spec.interpret else None
        gpu = device.INTERPRETED if op.spec.interpret else on_target
        call = dataclasses.replace(call, gpu=gpu or call.gpu)
        if reason := _no_kernel_here(ctx, call, gpu, on_cuda):
            backends.settle_for_reference(op.spec, call, reason)
        elif found := choice.to_any_kernel(call):
            backends.settle_for_reference(op.spec, call, found.reason, warning=found.reason if found.is_fault else "")
            return launching.lower_reference(ctx, values, op, found.is_fault)
        else:
            return _lower_for_kernels(ctx, values, op, call)
    except AttributeError as error:
        backends.settle_for_reference(op.spec, call, compat.lacking(error), warning=compat.lacking(error))
        return launching.lower_reference(ctx, values, op, is_fault=True)
    return launching.lower_reference(ctx, values, op)


def _lower_for_kernels(ctx: mlir.LoweringRuleContext, values: Sequence[Any], op: Operation, call: Call) -> list[Any]:
    if lowering_rules.device_teams(ctx).shape[1] == 1:
        return launching.lower(ctx, values, op, call)
    from fusednorm.kernels.norms import partitioning  # Late, as it needs JAX's private modules.

    return partitioning.lower(ctx, values, op, call)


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
    if choice.wants_xla(call.spec):
        return "FUSEDNORM_IMPLEMENTATION prefers it"
    is_exported = (on_cuda or call.spec.needs_kernel) and lowering_rules.is_export(ctx)
    if is_exported or any(jax.export.is_symbolic_dim(size) for size in call.shape):
        return "an exported program can't hold kernels"
    if gpu is None and on_cuda:
        return "there is no GPU to compile for; lower under jax.default_device(gpu)"
    return None if gpu else "kernels need a CUDA GPU, or interpret=True to run on the CPU"
