"""Runs a launch on the CPU in Triton's interpreter, through its private API.

As shipped, that interpreter holds bf16 as integers, truncates casts, sums sequentially, checks no address, and in
some releases lets a NaN through `minimum`. This module mends those for the length of a run.
"""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

from fusednorm.kernels.backends.triton.constants import Constants, triton_dtype
from fusednorm.kernels.backends.triton.launches import Launch
from fusednorm.kernels.backends.triton.memory import KernelFault, Memory
from fusednorm.kernels.backends.triton.toolchain import LANGUAGE_LOCK, kernel_of

_MOST_PROGRAMS = 2**31 - 1
_MOST_THREADS = 1024
_CHAIN = 8  # A thread adds the neighbours that it loaded one after another. From there on the GPU sums as a tree.
_NARROW_FLOATS = {"bf16": jnp.bfloat16, "fp8e4nv": jnp.float8_e4m3fn, "fp8e5": jnp.float8_e5m2}
_LIBDEVICE = {name: getattr(np, name) for name in ("tanh", "log1p", "expm1", "pow", "rint", "exp2", "log2")}
_LIBDEVICE["erfc"] = np.vectorize(math.erfc, otypes=[float])
_INSTRUCTIONS = {
    "ex2.approx.ftz.f32": lambda x: _flushed(np.exp2(x)),
    "rcp.approx.ftz.f32": lambda x: _flushed(1 / _flushed(x)),
    "mov.b32": lambda x: x,
    "shl.b32": lambda x: x,  # It widens a pair of bf16.
    "cvt.rn.bf16x2.f32": lambda x: x.astype(jnp.bfloat16),
}
_Handle = interpreter.TensorHandle
_shipped_numpy_dtype = interpreter._get_np_dtype


def _numpy_dtype(dtype: Any) -> np.dtype:
    return _numpy_dtype_named(str(dtype.scalar))


@functools.cache
def _numpy_dtype_named(name: str) -> np.dtype:
    if name.startswith("pointer"):
        return np.dtype(np.uint64)
    return jnp.dtype(_NARROW_FLOATS[name]) if name in _NARROW_FLOATS else _shipped_numpy_dtype(tl.dtype(name))


def _cast(source: Any, to: Any, *_: Any) -> Any:
    data, dtype = source.data, _numpy_dtype(to.scalar)
    if to.scalar.is_fp8():  # The hardware saturates.
        data = np.clip(data, float(jnp.finfo(dtype).min), float(jnp.finfo(dtype).max))
    return _Handle(data.astype(dtype), to.scalar)


def _flushed(x: np.ndarray) -> np.ndarray:
    return np.where(abs(x) < np.finfo(x.dtype).tiny, x * 0, x)


def _assembly(text: str, _: str, tensors: list[Any], *__: Any, **___: Any) -> Any:
    if text.startswith("mul.rn"):
        return _in_numpy(np.multiply, *tensors)
    if whole := re.match(r"cvt\.r([zn])i\.([su])(\d+)\.f32", text):
        limits = np.iinfo(f"uint{whole[3]}" if whole[2] == "u" else f"int{whole[3]}")
        x = tensors[0].handle.data.astype(np.float64)
        x = np.nan_to_num(np.trunc(x) if whole[1] == "z" else np.rint(x)).clip(limits.min, limits.max)
        return _tensor(x.astype(np.int64).astype(np.int32), tl.int32)
    return _in_numpy(_INSTRUCTIONS[text.split()[0]], tensors[0].to(tl.float32))


def _in_numpy(function: Callable[..., np.ndarray], *tensors: Any) -> Any:
    data = function(*(tensor.handle.data for tensor in tensors))
    return _tensor(data.astype(tensors[0].handle.data.dtype), tensors[0].dtype)


def _tensor(data: np.ndarray, dtype: Any) -> Any:
    return tl.tensor(
        _Handle(np.atleast_1d(data), dtype), tl.block_type(dtype, list(data.shape)) if data.ndim else dtype
    )


def _reduce(tensors: Any, axis: int, combine: Callable[..., Any], keep_dims: bool = False) -> Any:
    if not isinstance(tensors, tuple):
        return _reduce((tensors,), axis, lambda a, b: (combine(a, b),), keep_dims)[0]

    def combined(left: list[np.ndarray], right: list[np.ndarray]) -> list[np.ndarray]:
        pairs = zip(left + right, tensors * 2, strict=True)
        return [result.handle.data for result in combine(*(_tensor(data, t.dtype) for data, t in pairs))]

    values = [np.moveaxis(t.handle.data, axis, 0) for t in tensors]
    chain = min(_CHAIN, len(values[0]))
    values = functools.reduce(combined, ([v[i::chain] for v in values] for i in range(chain)))
    while half := len(values[0]) // 2:
        values = combined([v[:half] for v in values], [v[half:] for v in values])
    results = [np.moveaxis(v, 0, axis) if keep_dims else v[0] for v in values]
    return tuple(_tensor(np.asarray(result), t.dtype) for result, t in zip(results, tensors, strict=True))


@functools.lru_cache(maxsize=512)
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    return interpreter.InterpretedFunction(function).rewrite()


def _range(start: Any, stop: Any = None, step: Any = 1, **_: Any) -> Iterator[Any]:
    """Yields tensors, as compiled code does, so that index arithmetic overflows where it would there."""
    dtype = getattr(start, "dtype", tl.int32)
    return (_tensor(np.array(i, _numpy_dtype(dtype)), dtype) for i in range(start, stop, step))


@contextlib.contextmanager
def _interpreting(kernel: Any, memory: Memory) -> Iterator[None]:
    def load(pointers: Any, mask: Any, other: Any, *_: Any) -> Any:
        dtype = pointers.get_element_ty()
        fill = np.zeros((), _numpy_dtype(dtype)) if other is None else other.data
        return _Handle(memory.load(pointers.data, mask.data, fill), dtype)

    builder = interpreter.interpreter_builder
    with LANGUAGE_LOCK, contextlib.ExitStack() as stack, np.errstate(all="ignore"):
        stack.callback(interpreter._patch_lang(kernel.fn).restore)
        for owner, name, replacement in (
            (interpreter, "_get_np_dtype", _numpy_dtype),
            (builder, "cast_impl", _cast),
            (builder, "create_fp_to_fp", _cast),
            (builder, "create_minnumf", lambda a, b: builder.binary_op(a, b, np.fmin)),
            (builder, "create_maxnumf", lambda a, b: builder.binary_op(a, b, np.fmax)),
            (builder, "create_masked_load", load),
            (builder, "create_masked_store", lambda to, value, mask, *_: memory.store(to.data, mask.data, value.data)),
            (builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False)),
            (tl, "reduce", _reduce),
            (tl, "range", _range),
            (tl, "inline_asm_elementwise", _assembly),
            (tl, "arange", functools.cache(tl.arange)),
            *((libdevice, name, functools.partial(_in_numpy, function)) for name, function in _LIBDEVICE.items()),
            (tl.tensor, "__index__", lambda self: self.handle.data.item()),
            (triton.JITFunction, "__call__", lambda self, *args, **kwargs: _rewritten(self.fn)(*args, **kwargs)),
        ):
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield


def check_limits(launch: Launch) -> None:
    if not 0 < launch.programs <= _MOST_PROGRAMS:
        raise KernelFault(f"CUDA takes grids of 1 to {_MOST_PROGRAMS} programs, not {launch.programs}")
    if launch.plan.warps * 32 > _MOST_THREADS:
        raise KernelFault(f"CUDA takes up to {_MOST_THREADS} threads in a program, not {launch.plan.warps * 32}")


def run_programs(launch: Launch, memory: Memory, programs: Iterable[int]) -> None:
    check_limits(launch)
    constants = Constants(launch.constants, wrap=lambda value: value)
    builder = interpreter.interpreter_builder
    kernel = kernel_of(launch.source, launch.name)
    with _interpreting(kernel, memory):
        arguments = [_tensor(np.array(size, np.int64), tl.int64) for size in launch.sizes]
        for tensor in launch.arrays:
            pointer = tl.pointer_type(triton_dtype(tensor.dtype))
            arguments.append(_tensor(np.array(memory.address(tensor.name), np.uint64), pointer))
        builder.set_grid_dim(launch.programs, 1, 1)
        for program in programs:
            builder.set_grid_idx(program, 0, 0)
            kernel(*arguments, constants)


def allocate(launch: Launch) -> dict[str, np.ndarray]:
    return {tensor.name: np.zeros(tensor.stored_shape, tensor.dtype) for tensor in launch.outputs}


def run(launch: Launch, *arrays: np.ndarray) -> list[np.ndarray]:
    """The outputs, from the inputs and then the extras. An output that is updated starts as the array before it."""
    inputs = dict(zip((t.name for t in launch.inputs + launch.extras), arrays, strict=True))
    updated = {t.name: np.array(inputs[f"{t.name}_before"]) for t in launch.outputs if f"{t.name}_before" in inputs}
    outputs = allocate(launch) | updated
    memory = Memory(inputs, outputs)
    run_programs(launch, memory, range(launch.programs))
    memory.check_complete(but=updated)
    return list(outputs.values())
