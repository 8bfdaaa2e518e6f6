"""`fuse`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

import jax
import numpy as np

from fusednorm.kernels import backends, compat
from fusednorm.kernels.api import validation
from fusednorm.kernels.api.normalize import run_spec
from fusednorm.kernels.backends import choice
from fusednorm.kernels.fuse import marking
from fusednorm.kernels.fuse.running import primitive
from fusednorm.kernels.ir import device
from fusednorm.kernels.tracing import calls, wrapping

Function = TypeVar("Function", bound=Callable[..., Any])
_NO_FUNCTION: Any = object()
_OLD_JAX = f"fuse needs JAX 0.11 or newer, and this is {jax.__version__}. Upgrade JAX, or use fuse_norms or the layers"
_NO_JIT = "fuse changes only a program that is compiled. Put it inside jax.jit"


@overload
def fuse(fn: Function, *, implementation: str | None = None, interpret: bool = False) -> Function: ...


@overload
def fuse(*, implementation: str | None = None, interpret: bool = False) -> Callable[[Function], Function]: ...


def fuse(fn: Any = _NO_FUNCTION, *, implementation: str | None = None, interpret: bool = False) -> Any:
    """`fn`, with each norm in it run as one kernel together with its elementwise neighbours. Also a decorator.

    Results and derivatives equal `fn`'s up to rounding. Put it inside `jit`, round a model, a loss or a whole step.

    Args:
        fn: Any function that JAX can trace. An NNX or Equinox model gives a model with the same parameters.
        implementation: "triton" makes every merge that is legal, whatever its gain. "xla" makes none.
        interpret: Run the program that "triton" gives for an H100 on the CPU, slowly. It needs the `cost` extra.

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
    """Runs the calls of a wrapped function. A pickled model holds one, by this name."""

    implementation: str | None
    interpret: bool

    def __call__(self, fn: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        spec = run_spec((), np.dtype("float32"), self.implementation, self.interpret)
        if spec.needs_kernel and not compat.HAS_HOOK:
            raise backends.UnsupportedError(f"{_OLD_JAX}. Without implementation and interpret, fn runs as it is.")
        is_apart = spec.needs_kernel and spec.interpret
        if compat.HAS_HOOK and not is_apart and marking.stamp(fn, spec):
            return marking.call(fn, args, kwargs, spec)
        if spec.needs_kernel:
            run = functools.partial(primitive.run, spec=spec, name=marking.name_of(fn))
            return calls.through_jaxpr(fn, args, kwargs, run)
        if not choice.wants_xla(spec) and device.target() is not None:
            backends.warn_once(f"fuse is calling its function unfused: {_NO_JIT if compat.HAS_HOOK else _OLD_JAX}.")
        return fn(*args, **kwargs)
