"""Speeds up the interpreter, which spends most of its time working out the same types again.

Triton's own operator runs once for each pair of types, and so checks them. Later calls copy its result's type.
"""

import copy
import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "and": np.bitwise_and, "or": np.bitwise_or}
_COMPARISONS = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_INTEGERS: tuple[str, ...] = ("int32", "int64")
_EXACT_IN_NUMPY = (*_INTEGERS, "fp32", "fp64")
_results: dict[Hashable, Any] = {}
_blanks: dict[Hashable, dict[str, Any]] = {}
_shipped_initialize = tl.tensor.__init__


def _kind(value: Any, dtypes: tuple[str, ...]) -> Hashable:
    """All that Triton's choice of a type depends on, or None where NumPy's arithmetic could differ."""
    if type(value) is tl.tensor:
        return (value.dtype.name, value.handle.data.shape, len(value.shape)) if value.dtype.name in dtypes else None
    if type(value) is int:
        return int if -(2**31) <= value < 2**31 else None
    return float if type(value) is float and "fp32" in dtypes and 1e-30 < abs(value) < 1e30 else None


def _remembering(name: str, function: Callable[..., np.ndarray], is_comparison: bool = False) -> Callable[..., Any]:
    checked, dtypes = getattr(tl.tensor, name), _INTEGERS if is_comparison else _EXACT_IN_NUMPY
    if name.endswith(("and__", "or__")):
        dtypes += ("int1",)

    def operator(left: Any, right: Any) -> Any:
        key = name, _kind(left, dtypes), _kind(right, dtypes)
        if None in key:
            return checked(left, right)
        if key not in _results:
            _results[key] = checked(left, right)
            return copy.copy(_results[key])
        like, result = _results[key], object.__new__(tl.tensor)
        dtype = np.int64 if is_comparison else like.handle.data.dtype
        arrays = (
            np.asarray(value.handle.data if type(value) is tl.tensor else value, dtype) for value in (left, right)
        )
        vars(result).update(vars(like), handle=TensorHandle(function(*arrays), like.handle.dtype))
        return result

    return operator


def _initialize(tensor: Any, handle: Any, of_type: Any) -> None:
    key = (of_type.scalar.name, *(of_type.shape if of_type.is_block() else ()))
    if key not in _blanks:
        _shipped_initialize(tensor, None, of_type)
        _blanks[key] = dict(vars(tensor))
    vars(tensor).update(_blanks[key], handle=handle)


def _swapped(function: Callable[..., np.ndarray], left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return function(right, left)


def methods() -> dict[str, Callable[..., Any]]:
    """Faster methods for `tl.tensor`. Ask for them once the interpreter has patched it."""
    functions: dict[str, Any] = _ARITHMETIC | {f"r{n}": functools.partial(_swapped, f) for n, f in _ARITHMETIC.items()}
    found = {f"__{name}__": _remembering(f"__{name}__", function) for name, function in functions.items()}
    found |= {f"__{name}__": _remembering(f"__{name}__", f, True) for name, f in _COMPARISONS.items()}
    return found | {"__init__": _initialize}
