"""What a lowering rule needs to know and do. None of it imports a private module, as the reference uses it too."""

import contextlib
import contextvars
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

HOST_TARGET = "fusednorm_host"
_host_functions: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("fusednorm_host", default=None)


def is_export(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def client(ctx: mlir.LoweringRuleContext) -> Any:
    return ctx.module_context.backend


def platforms(ctx: mlir.LoweringRuleContext) -> Sequence[str]:
    return ctx.module_context.platforms


def device_teams(ctx: mlir.LoweringRuleContext) -> np.ndarray:
    """Device numbers, with a row for each set that the partitioner splits the operands over.

    That is one row of all devices, or under `shard_map` a row for each index along the manual axes.
    """
    context = ctx.module_context.axis_context
    if not isinstance(context, mlir.SPMDAxisContext):
        return np.arange(getattr(context, "num_devices", 1))[None]
    devices = np.arange(context.mesh.size).reshape(context.mesh.axis_sizes)
    manual = [axis for axis, name in enumerate(context.mesh.axis_names) if name in context.manual_axes]
    return np.moveaxis(devices, manual, range(len(manual))).reshape(math.prod(devices.shape[a] for a in manual), -1)


def keeping_f64(avals: Sequence[Any]) -> Any:
    """A context with f64 on if those types need it. Lowering can come outside the user's `enable_x64` block."""
    return jax.enable_x64(jax.config.jax_enable_x64 or any(aval.dtype == np.float64 for aval in avals))


@contextlib.contextmanager
def untyped(avals: Sequence[Any]) -> Iterator[None]:
    """Traces with no mesh."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())), keeping_f64(avals):
        yield


@contextlib.contextmanager
def apart(avals: Sequence[Any]) -> Iterator[None]:
    """Traces a program of its own, though XLA calls back amid the user's."""
    with jax.core.eval_context(), jax.set_mesh(None), untyped(avals):
        yield


def payload(lowered: jax.stages.Lowered) -> bytes:
    """What the one Triton call in a program hands to the runtime."""
    found = []

    def visit(operation: Any) -> Any:
        attributes = operation.attributes
        if operation.name == "stablehlo.custom_call":
            is_typed = "mhlo.backend_config" in attributes
            found.append(attributes["mhlo.backend_config"]["opaque"] if is_typed else attributes["backend_config"])
        return mlir.ir.WalkResult.ADVANCE

    lowered.compiler_ir().operation.walk(visit)  # type: ignore[union-attr]
    return found[0].value_bytes


def payload_in(config: bytes) -> bytes:
    """The same, from the call's configuration in XLA's program. Before jax-triton 0.4 that was the payload itself."""
    if not config.startswith(b"{"):
        return config
    with mlir.ir.Context():
        return mlir.ir.StringAttr(mlir.ir.DictAttr(mlir.ir.Attribute.parse(config.decode()))["opaque"]).value_bytes


def bare_type(array: Any) -> jax.core.ShapedArray:
    return jax.core.ShapedArray(array.shape, array.dtype)


def with_result_shardings(ctx: mlir.LoweringRuleContext, values: Sequence[Any]) -> list[Any]:
    """Tells XLA of the explicit shardings in the results' types."""
    shardings = [aval.sharding for aval in ctx.avals_out]
    if not (shardings and shardings[0].mesh.explicit_axes):
        return list(values)
    with jax.sharding.use_abstract_mesh(shardings[0].mesh), keeping_f64(ctx.avals_out):
        typed = ctx.replace(avals_in=ctx.avals_out, tokens_out=None)
        return list(mlir.lower_fun(lambda *arrays: jax.sharding.reshard(list(arrays), shardings))(typed, *values))


def lower_untyped(function: Callable[..., Any], ctx: mlir.LoweringRuleContext, values: Sequence[Any]) -> list[Any]:
    """Lowers `function` on bare shapes and dtypes, so that back ends need know nothing of meshes."""
    with untyped([*ctx.avals_in, *ctx.avals_out]):
        bare = ctx.replace(avals_in=list(map(bare_type, ctx.avals_in)))
        results = mlir.lower_fun(function)(bare, *values)
    ctx.set_tokens_out(bare.tokens_out)
    return with_result_shardings(ctx, results)


def lower_as(function: Callable[..., Any], jaxpr: Any, ctx: mlir.LoweringRuleContext, values: Sequence[Any]) -> Any:
    """Lowers `function` with the types of that jaxpr, whatever the caller's say."""
    return mlir.lower_fun(function)(ctx.replace(avals_in=jaxpr.in_avals, avals_out=jaxpr.out_avals), *values)


def annotate(call: Any, name: str, text: str) -> None:
    """Leaves a note on an operation or a module, which shows in the compiled program."""
    key, notes = "mhlo.frontend_attributes", {name: mlir.ir.StringAttr.get(text, call.context)}
    others = {note.name: note.attr for note in call.attributes[key]} if key in call.attributes else {}
    call.attributes[key] = mlir.ir.DictAttr.get(others | notes, call.context)


def has_note(module: Any, name: str) -> bool:
    attributes, key = module.operation.attributes, "mhlo.frontend_attributes"
    return key in attributes and name in attributes[key]


def leave_in_key(text: str) -> None:
    """Makes the persistent cache's key tell that `text` stands at this place in the program. It hashes no scopes.

    This is a constant that nothing reads, so XLA drops it at once.
    """
    mlir.ir_constant(np.uint32(zlib.crc32(text.encode())))


@contextlib.contextmanager
def collecting_host_functions() -> Iterator[list[Any]]:
    """Lowers each callback to a call of `HOST_TARGET`, whose configuration is its function's place in this list."""
    token = _host_functions.set(found := list[Any]())
    try:
        yield found
    finally:
        _host_functions.reset(token)


def emit_callback(ctx: mlir.LoweringRuleContext, function: Callable[..., Any], values: Sequence[Any]) -> Sequence[Any]:
    if (collected := _host_functions.get()) is not None:
        collected.append(function)
        options: Any = {"backend_config": str(len(collected) - 1), "api_version": 2}
        return jax.ffi.ffi_lowering(HOST_TARGET, **options)(ctx, *values)
    avals_in: Any = ctx.avals_in
    results, _, checked = mlir.emit_python_callback(
        ctx, function, None, values, avals_in, ctx.avals_out, has_side_effect=False, returns_token=False
    )

    def keep_f64(*arrays: np.ndarray) -> Any:
        with keeping_f64(ctx.avals_out):
            return checked(*arrays)

    ctx.module_context.host_callbacks[-1] = keep_f64
    return results
