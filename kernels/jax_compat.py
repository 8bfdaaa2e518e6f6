"""The private parts of JAX that lowering needs. Those for sharding are in `partitioner_compat`."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import callback, dispatch, sharding_impls
from jax._src.interpreters import mlir

apply_primitive = dispatch.apply_primitive


def is_export(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def device_teams(ctx: mlir.LoweringRuleContext) -> np.ndarray:
    """Device numbers, with a row for each set that the partitioner splits the operands over.

    That is one row of all devices, or under `shard_map` a row for each index along the manual axes.
    """
    context = ctx.module_context.axis_context
    if not isinstance(context, sharding_impls.SPMDAxisContext):
        return np.arange(getattr(context, "num_devices", 1))[None]
    devices = np.arange(context.mesh.size).reshape(context.mesh.axis_sizes)
    manual = [axis for axis, name in enumerate(context.mesh.axis_names) if name in context.manual_axes]
    return np.moveaxis(devices, manual, range(len(manual))).reshape(math.prod(devices.shape[a] for a in manual), -1)


@contextlib.contextmanager
def untyped(avals: Sequence[Any]) -> Iterator[None]:
    """Traces with no mesh. Lowering can come after the user's `enable_x64` block, so f64 turns that on again."""
    wide = any(aval.dtype == np.float64 for aval in avals)
    no_mesh = jax.sharding.AbstractMesh((), ())
    with jax.sharding.use_abstract_mesh(no_mesh), jax.enable_x64(wide or jax.config.jax_enable_x64):
        yield


def bare_type(array: Any) -> jax.core.ShapedArray:
    return jax.core.ShapedArray(array.shape, array.dtype)


def with_result_shardings(ctx: mlir.LoweringRuleContext, values: Sequence[Any]) -> list[Any]:
    return [mlir.lower_with_sharding_in_types(ctx, v, aval) for v, aval in zip(values, ctx.avals_out, strict=True)]


def lower_untyped(function: Callable[..., Any], ctx: mlir.LoweringRuleContext, values: Sequence[Any]) -> list[Any]:
    """Lowers `function` on bare shapes and dtypes, so that back ends need know nothing of meshes."""
    with untyped([*ctx.avals_in, *ctx.avals_out]):
        bare = ctx.replace(avals_in=list(map(bare_type, ctx.avals_in)))
        results = mlir.lower_fun(function)(bare, *values)
    ctx.set_tokens_out(bare.tokens_out)
    return with_result_shardings(ctx, results)


def emit_callback(ctx: mlir.LoweringRuleContext, function: Callable[..., Any], values: Sequence[Any]) -> Sequence[Any]:
    wide = any(aval.dtype == np.float64 for aval in ctx.avals_out)
    avals_in: Any = ctx.avals_in
    results, _, checked = callback.emit_python_callback(
        ctx, function, None, values, avals_in, ctx.avals_out, has_side_effect=False, returns_token=False
    )

    def keep_f64(*arrays: np.ndarray) -> Any:  # It runs on a thread that has not seen the user's `enable_x64`.
        with jax.enable_x64(wide):
            return checked(*arrays)

    ctx.module_context.host_callbacks[-1] = keep_f64
    return results
