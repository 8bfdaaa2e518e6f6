"""`fuse`."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, overload

import jax
import numpy as np

from fusednorm.kernels import fusion
from fusednorm.kernels.api import validation
from fusednorm.kernels.api.normalize import run_spec
from fusednorm.kernels.fuse import marking
from fusednorm.kernels.ir import device
from fusednorm.kernels.ir.spec import XLA_SCOPE
from fusednorm.kernels.tracing import wrapping

Function = TypeVar("Function", bound=Callable[..., Any])
_NO_FUNCTION: Any = object()
_have_run: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@overload
def fuse(fn: Function, *, implementation: str | None = None, interpret: bool = False) -> Function: ...


@overload
def fuse(*, implementation: str | None = None, interpret: bool = False) -> Callable[[Function], Function]: ...


def fuse(fn: Any = _NO_FUNCTION, *, implementation: str | None = None, interpret: bool = False) -> Any:
    """`fn`, with each norm in it run as one kernel together with its elementwise neighbours. Also a decorator.

    Results and derivatives equal `fn`'s up to rounding. Put it inside `jit`, round a model, a loss or a whole step.

    Args:
        fn: Any function that JAX can trace. Arrays are traced, and other arguments stay as they are. An NNX or
            Equinox model gives a model with the same parameters.
        implementation: "triton" runs every region that has a kernel, whatever its gain. "xla" fuses nothing.
        interpret: Run every such region's source on the CPU, slowly, with its memory accesses checked.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> gated = fuse(lambda x, z: x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True)) * jax.nn.relu(z))
        >>> gated(jnp.array([-2.0, 2.0]), jnp.array([3.0, -1.0])).round().tolist()
        [-3.0, 0.0]
    """
    if validation.implementation(implementation) == "pallas":
        raise ValueError(
            "fuse's implementation must be 'triton', 'xla' or None, but got 'pallas', which runs only the plain norms. "
            "Leave it unset, or use fuse_norms."
        )
    fuser = _Fuser(implementation, validation.flag("interpret", interpret))
    if fn is _NO_FUNCTION:
        return functools.partial(fuse, implementation=implementation, interpret=interpret)
    validation.function(fn)
    return wrapping.wrap(fn, fuser)


@dataclasses.dataclass(frozen=True)
class _Fuser:
    implementation: str | None
    interpret: bool

    def __call__(self, wrapper: Any, fn: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        spec = run_spec((), np.dtype("float32"), self.implementation, self.interpret)
        if marking.can_mark(spec) and marking.stamp(fn, spec):
            return marking.call(fn, args, kwargs, spec)
        if id(wrapper) in _have_run and not spec.needs_kernel and device.target() is None:
            return fn(*args, **kwargs)  # The first call gave any warnings, and here there is nothing to gain.
        with jax.named_scope(XLA_SCOPE) if self.implementation == "xla" else contextlib.nullcontext():
            result, found = fusion.call(fn, args, kwargs, spec)
        fusion.announce(fn, found)
        _have_run[id(wrapper)] = wrapper
        return result
