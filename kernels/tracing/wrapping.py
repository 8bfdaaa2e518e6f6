"""Wraps a callable so that its calls go through a `Runner`. A model stays a model, whose parameters can be trained."""

import functools
import types
from collections.abc import Callable
from typing import Any

import jax

from fusednorm.kernels.tracing import objects
from fusednorm.kernels.tracing.trees import is_array

# Takes what is wrapped, and the arguments. It must be hashable.
Runner = Callable[[Callable[..., Any], tuple, dict[str, Any]], Any]


def wrap(fn: Any, runner: Runner) -> Any:
    is_pytree = not jax.tree_util.all_leaves([fn])
    if objects.is_instance(fn, "Pytree"):
        return _sharing_attributes(fn, _nnx_class(fn.__class__, runner, is_pytree))
    if is_pytree and any(isinstance(leaf, jax.ShapeDtypeStruct) or is_array(leaf) for leaf in jax.tree.leaves(fn)):
        return _WrappedPytree(fn, runner)
    return _wrapped_function(fn, runner)


def unwrapped(fn: Any) -> Any:
    code = _wrapped_function(unwrapped, print).__code__
    while isinstance(fn, _WrappedPytree | _WrappedNnx) or getattr(fn, "__code__", None) is code:
        fn = fn.__wrapped__
    return fn


def _wrapped_function(fn: Callable[..., Any], runner: Runner) -> Any:
    @functools.wraps(fn, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        return runner(fn, args, kwargs)

    return fused


@jax.tree_util.register_pytree_with_keys_class
class _WrappedPytree:
    """A model that is a pytree, as Equinox's are. It keeps its attributes, and its leaves keep their paths."""

    def __init__(self, model: Any, runner: Runner) -> None:
        self.__wrapped__, self._runner, self.__name__ = model, runner, getattr(model, "__name__", "fused")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._runner(self.__wrapped__, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __reduce__(self) -> tuple:
        return wrap, (self.__wrapped__, self._runner)

    def tree_flatten_with_keys(self) -> tuple[list[Any], Any]:
        children, structure = jax.tree.flatten_with_path(self.__wrapped__, lambda node: node is not self.__wrapped__)
        return [(key, child) for (key,), child in children], (structure, self._runner)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "_WrappedPytree":
        return cls(static[0].unflatten(children), static[1])


class _WrappedNnx:
    """Comes before an NNX module's own class. It adds no attribute, so the state and its checkpoints are the same."""

    _wrapping: tuple[Any, Runner]
    __name__, __eq__, __hash__ = "fused", object.__eq__, object.__hash__  # As a function's, which `jit` needs.

    def __init_subclass__(cls, pytree: bool) -> None:
        """Runs NNX's own hook, and not the user's, which may want arguments or keep a registry."""
        hook = vars(objects.loaded_nnx().Pytree)["__init_subclass__"]
        hook.__get__(None, cls)(pytree=pytree)

    @property
    def __wrapped__(self) -> Any:
        return _sharing_attributes(self, self._wrapping[0])

    def __reduce__(self) -> tuple:
        return wrap, (self.__wrapped__, self._wrapping[1])


@functools.cache
def _nnx_class(original: Any, runner: Runner, is_pytree: bool) -> type:
    """The class of a wrapped module. It is made once, so that two wrapped models share a trace."""

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return runner(types.MethodType(original.__call__, self), args, kwargs)

    namespace = {"__module__": original.__module__, "__call__": call, "_wrapping": (original, runner)}
    bases = (original,) if issubclass(original, _WrappedNnx) else (_WrappedNnx, original)
    return types.new_class(original.__name__, bases, {"pytree": is_pytree}, lambda body: body.update(namespace))


def _sharing_attributes(module: Any, other_class: type) -> Any:
    twin: Any = object.__new__(other_class)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin
