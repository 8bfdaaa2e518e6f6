"""`fuse_norms` for Linen, whose layers exist only while the model runs.

The fused model is of a subclass whose methods run under an interceptor, which replaces the body of each Flax norm.
This is the only file that leans on Linen's internals: the marks on its methods, and `Scope.rewound`.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax
from flax.linen.normalization import LayerNorm, RMSNorm  # Not from `nn`, where a user may rebind them at any time.
from jax.extend.core import get_opaque_trace_state

from fusednorm.flax_layers.fusing.swapping import SwapOptions, log_swapped, logger, warn_none_swapped
from fusednorm.flax_layers.linen import run_fused

_FLAX_BODIES = (inspect.unwrap(LayerNorm.__call__), inspect.unwrap(RMSNorm.__call__))
_FLAX_SIGNATURE = inspect.signature(LayerNorm.__call__)
_METHOD_MARKS = ("method_handler_wrapped", "compact_name_scope")
_CONSTRUCTION = ("__post_init__", "setup")
# Lifted transforms make a new class each time they run, so the caches of classes need a bound.
_CACHED_CLASSES = 1024


@dataclasses.dataclass(eq=False)
class _Fusion:
    """The state of swapping, for one model class and set of options."""

    options: SwapOptions
    # Once true, a run that meets no norm may only have found them all in a `jit` cache.
    swapped_in_inner_trace: bool = False


# Part of every `jit` cache key. Without it, `nn.jit` would give the fused model and its original the same trace.
_active = jax.make_user_context(default_value=None)


@functools.lru_cache(_CACHED_CLASSES)
def _fusion_of(original: type, options: SwapOptions) -> _Fusion:
    return _Fusion(options)


def _is_flax_norm(context: Any) -> bool:
    body = context.orig_method.func
    return body in _FLAX_BODIES and inspect.unwrap(type(context.module).__call__) is body


@contextlib.contextmanager
def _intercepting(fusion: _Fusion) -> Iterator[set[tuple[str, ...]]]:
    """Runs Flax's norms fused on this thread, and collects their paths."""
    swapped: set[tuple[str, ...]] = set()
    outer_trace = get_opaque_trace_state()

    def intercept(proceed: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if not _is_flax_norm(context):
            return proceed(*args, **kwargs)
        norm = context.module
        if proceed is not context.orig_method:  # Replacing the body would skip the interceptors that the model set.
            logger.info("fuse_norms: leaving %s to an interceptor inside the model", "/".join(norm.path))
            return proceed(*args, **kwargs)
        swapped.add(norm.path)
        fusion.swapped_in_inner_trace |= get_opaque_trace_state() != outer_trace
        # By Flax's signature, so that the model gains no arguments that it lacks when unfused.
        arguments = _FLAX_SIGNATURE.bind(norm, *args, **kwargs).arguments
        options = fusion.options.for_layer(isinstance(norm, LayerNorm))
        return run_fused(norm, arguments["x"], mask=arguments.get("mask"), **options)

    with _active(fusion), nn.intercept_methods(intercept):
        yield swapped


def _modules_in(value: Any) -> Iterator[nn.Module]:
    if isinstance(value, nn.Module):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _modules_in(item)


def _fuse_submodules(module: nn.Module, fusion: _Fusion) -> None:
    """Fuses a bound model's submodules too, since in `bound.encoder(x)` none of the model's own methods runs."""
    for child in _modules_in(vars(module)):
        if child.parent is module:  # So Linen made this object for the fused model alone.
            cls: type = type(child)
            if _original(cls) is cls:
                object.__setattr__(child, "__class__", _fused_class(cls, fusion, is_root=False))
            _fuse_submodules(child, fusion)


def _fused_method(name: str, method: Callable[..., Any], fusion: _Fusion, is_root: bool) -> Callable[..., Any]:
    @nn.nowrap  # `method` does Linen's bookkeeping already.
    @functools.wraps(method)
    def fused(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _active.value is fusion:
            return method(self, *args, **kwargs)
        with _intercepting(fusion) as swapped:
            result = method(self, *args, **kwargs)
        _fuse_submodules(self, fusion)
        expects_norms = is_root and name not in _CONSTRUCTION and "_has_swapped_norms" not in vars(self)
        if swapped:
            log_swapped(self, len(swapped))
            vars(self)["_has_swapped_norms"] = True  # Its other methods need have none.
        elif expects_norms and not fusion.swapped_in_inner_trace:
            warn_none_swapped(self, stacklevel=2)
        return result

    return fused


def _original(cls: type) -> type:
    return vars(cls).get("_unfused_class", cls)


@functools.lru_cache(_CACHED_CLASSES)
def _fused_class(original: Any, fusion: _Fusion, *, is_root: bool) -> type:
    # `apply` and `init_with_output` cover `method=`, which may be any function of the model.
    names = {"apply", "init_with_output", "__post_init__"}
    names |= {name for name, member in inspect.getmembers_static(original) if _is_module_method(member)}
    namespace: dict[str, Any] = {name: _fused_method(name, getattr(original, name), fusion, is_root) for name in names}
    namespace |= {
        "_unfused_class": original,
        "__module__": original.__module__,
        "__doc__": original.__doc__,
        "__init__": original.__init__,  # Or Linen would write a new one, and lose what a decorator has added to it.
        "__hash__": original.__hash__,
        "__reduce__": nn.nowrap(lambda self: (_blank, (original, fusion.options), vars(self))),
    }
    return type(original.__name__, (original,), namespace)  # The name decides that of its parameters in a parent.


def _is_module_method(member: Any) -> bool:
    return inspect.isfunction(member) and any(hasattr(member, mark) for mark in _METHOD_MARKS)


def _root_class(original: type, options: SwapOptions) -> type:
    return _fused_class(original, _fusion_of(original, options), is_root=True)


def _blank(original: type, options: SwapOptions) -> Any:
    """An empty instance for pickle to fill, since that can't find a class made at run time by its name."""
    return object.__new__(_root_class(original, options))


def fuse(model: nn.Module, options: SwapOptions) -> nn.Module:
    fields = {field.name: getattr(model, field.name) for field in dataclasses.fields(model) if field.init}
    if model.scope is not None:  # Bound, or made inside a parent, where its name is now taken: share its variables.
        fields["parent"] = model.scope.rewound()
    return _root_class(_original(type(model)), options)(**fields)
