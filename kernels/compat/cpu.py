"""A CPU runtime of our own. JAX's is busy while it waits for a callback, so work given to it from there could hang."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir


@functools.cache
def _devices(count: int) -> list[Any]:
    from jax._src.lib import xla_client

    return xla_client.make_cpu_client(asynchronous=False, num_devices=count).devices()


@contextlib.contextmanager
def by_itself() -> Iterator[None]:
    """Has `jit` run on that runtime, whatever the caller's settings are."""
    strictness = jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"), jax.transfer_guard("allow")
    with jax.default_device(_devices(1)[0]), jax.set_mesh(None), contextlib.ExitStack() as stack:
        for setting in strictness:
            stack.enter_context(setting)
        yield


def compiled(module: bytes, replicas: int) -> Callable[..., list[np.ndarray]]:
    """A serialized HLO module as a function. Its arrays have a first axis for the replicas."""
    from jax._src import compiler
    from jax._src.interpreters.mlir import make_ir_context
    from jax._src.lib import _jax

    devices = _devices(replicas)
    options = compiler.get_compile_options(replicas, 1, np.reshape([device.id for device in devices], (-1, 1)))
    # The GPU's casts are final. Its maxima keep a NaN, which those of the CPU's YNN library drop in JAX 0.11.
    options.env_option_overrides = [("xla_allow_excess_precision", False), ("xla_cpu_experimental_ynn_fusion_type", "")]
    debug = options.executable_build_options.debug_options  # Most instructions run once.
    debug.xla_backend_optimization_level, debug.xla_llvm_disable_expensive_passes = 0, True
    with make_ir_context():
        parsed = mlir.ir.Module.parse(_jax.mlir.hlo_to_stablehlo(module))
        executable = devices[0].client.compile_and_load(parsed, _jax.DeviceList(tuple(devices)), options)
    everywhere = jax.NamedSharding(jax.sharding.Mesh(devices, ("replicas",)), jax.P())

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        with by_itself(), jax.enable_x64():
            parts = ((array.shape[1:], list(map(jax.device_put, array, devices))) for array in arrays)
            inputs = [jax.make_array_from_single_device_arrays(shape, everywhere, each) for shape, each in parts]
            return [
                np.stack(each) for each in executable.execute_sharded(inputs).disassemble_into_single_device_arrays()
            ]

    return run
