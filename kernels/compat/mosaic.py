"""What the Pallas back end needs from JAX that is private, or that differs between releases."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import callback
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from fusednorm.kernels.compat import staging

Layout = Any  # Pallas exports no name for the base class of its layouts.


def tiled_layout(tiles: tuple[tuple[int, ...], ...], warp_dims: tuple, lane_dims: tuple) -> Layout:
    """`plgpu.Layout.TILED`, vectorized along the last axis. By itself that rejects dimensions of size 1."""
    layout = mgpu.TiledLayout(plgpu.Tiling(tiles), warp_dims, lane_dims, -1, _check_canonical=False).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


def store(ref: Any, value: jax.Array) -> None:
    """Writes a tile in whatever layout it has. Assignment does so in JAX 0.11, but later insists on a swizzled one."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


@functools.cache
def _private_cpu() -> Any:
    """A device with threads of its own. Those of JAX's may all be inside callbacks, waiting for the interpreter."""
    return xla_client.make_cpu_client(asynchronous=False, num_devices=1).devices()[0]


def _lower_numpy_callback(ctx: Any, *values: Any, **params: Any) -> Sequence[Any]:
    """`io_callback` without its copy to JAX's own CPU device. The interpreter orders its callbacks by their data."""

    def on_host(*arrays: np.ndarray) -> Any:
        # It takes its indices as ints or as JAX arrays, but not as NumPy's.
        results = params["callback"](*(int(a) if a.shape == () and a.dtype == np.int32 else a for a in arrays))
        return [np.asarray(result, aval.dtype) for result, aval in zip(results, ctx.avals_out, strict=True)]

    ctx.set_tokens_out(ctx.tokens_in)
    return callback.emit_python_callback(
        ctx, on_host, None, values, ctx.avals_in, ctx.avals_out, has_side_effect=True, returns_token=False
    )[0]


def compile_interpreted(
    kernel: Callable[..., Sequence[jax.Array]], operands: Sequence[Any], results: Sequence[Any]
) -> Callable[..., list[np.ndarray]]:
    """A NumPy function that runs `kernel`, which interprets, and never waits on the JAX runtime that calls it."""

    def lower_without_effects(ctx: mlir.LoweringRuleContext, values: Sequence[Any]) -> Sequence[Any]:
        tokens = mlir.TokenSet({callback._OrderedIOEffect: mlir.create_token()})
        return mlir.lower_fun(kernel)(ctx.replace(tokens_in=tokens), *values)

    device = _private_cpu()
    sharding = jax.sharding.make_single_device_sharding(device)
    program = jax.jit(lambda *arrays: staging.stage(lower_without_effects, arrays, results))
    traced = program.trace(*(jax.ShapeDtypeStruct(t.shape, t.dtype, sharding=sharding) for t in operands))
    rules = mlir.LoweringParameters(override_lowering_rules=((callback.io_callback_p, _lower_numpy_callback),))
    # A GPU makes every rounding that the kernel asks for. Compiling takes longer than running, so optimize little.
    options = {"xla_allow_excess_precision": False, "xla_backend_optimization_level": 0}
    compiled = traced.lower(_private_parameters=rules).compile(options)

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        return [np.array(result) for result in compiled(*jax.device_put(arrays, device))]

    return run


def found_a_race() -> bool:
    """Whether the last kernel had a race. JAX 0.12 raises by itself, but 0.11 only prints."""
    return gpu_callbacks.get_races().races_found


reset_interpreter = gpu_callbacks.reset_gpu_interpret_mode_state
