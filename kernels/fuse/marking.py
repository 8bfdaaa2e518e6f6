"""Calls a function as it is, under the mark that the pass looks for.

A named scope reaches each of the function's kernels, and its derivatives'. But the cache's key has no scopes, and the
hook is not told the GPU. So a primitive that computes nothing stamps the program as it is lowered.
"""

import contextlib
import hashlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from fusednorm.kernels import backends, compat
from fusednorm.kernels.backends import choice
from fusednorm.kernels.backends.triton import support
from fusednorm.kernels.compat import jaxprs, lowering_rules
from fusednorm.kernels.ir import device
from fusednorm.kernels.ir.spec import FORCED_SCOPE, LAYER_SCOPE, SCOPE, XLA_SCOPE, Spec

_NOT_EXPORTED = (
    "jax.export leaves fuse({}) unfused: an exported program holds no kernels of ours, so that it runs without "
    "fusednorm. To merge its norms where it is loaded, call jax.jit(fuse(exported.call))."
)


class _Mark(NamedTuple):
    spec: Spec
    function: str
    scope: str


def _lower_elsewhere(ctx: mlir.LoweringRuleContext, x: Any, *, mark: _Mark) -> Sequence[Any]:
    _unless_forced(mark, "kernels need a CUDA GPU, or interpret=True to run on the CPU")
    return [x]


def _unless_forced(mark: _Mark, obstacle: str | None) -> None:
    if obstacle and mark.spec.needs_kernel:
        backends.settle_for_reference(mark.spec, f"fuse({mark.function})", obstacle)


def _lower_for_cuda(ctx: mlir.LoweringRuleContext, x: Any, *, mark: _Mark) -> Sequence[Any]:
    module, is_fused = ctx.module_context.module.operation, mark.scope.endswith(SCOPE)
    if lowering_rules.is_export(ctx):
        _unless_forced(mark, "an exported program can't hold kernels")
        if is_fused:
            warnings.warn(_NOT_EXPORTED.format(mark.function), RuntimeWarning, stacklevel=1)
        return [x]
    if (found := device.target(lowering_rules.client(ctx))) is None:
        _unless_forced(mark, "there is no GPU to compile for; lower under jax.default_device(gpu)")
        return [x]
    if mark.spec.needs_kernel:
        _unless_forced(mark, support.fault_on(device.planned_for(found)))
    # So that two programs that differ only in what is marked, or in where a mark ends, get different keys.
    digest = hashlib.sha256(repr((mark.function, mark.scope)).encode()).hexdigest()
    lowering_rules.annotate(module, f"fusednorm_mark_{digest[:12]}", "")
    lowering_rules.leave_in_key(digest)
    if is_fused or mark.scope == LAYER_SCOPE:
        stamp_lowering(ctx, mark.spec)
    return [x]


def stamp_lowering(ctx: mlir.LoweringRuleContext, spec: Spec) -> None:
    """Stamps the program that is being lowered for CUDA, if the pass can run on it."""
    if compat.HAS_HOOK and not lowering_rules.is_export(ctx) and (found := device.target(lowering_rules.client(ctx))):
        from fusednorm.kernels.fuse import hook  # Late, as only a GPU needs the pass.

        lowering_rules.annotate(ctx.module_context.module.operation, hook.STAMP, hook.stamp(found, spec))


def _identity(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.def_impl(lambda x, mark: x)
    primitive.def_abstract_eval(lambda x, mark: x)
    batching.defvectorized(primitive)
    compat.declare_linear_to_jet(primitive)
    mlir.register_lowering(primitive, _lower_elsewhere)
    mlir.register_lowering(primitive, _lower_for_cuda, platform="cuda")
    return primitive


def _transposed(cotangent: Any, _: Any, *, mark: _Mark) -> list[Any]:
    _stamp.bind(False, mark=mark)
    return [cotangent]


# One stays in the program though nothing reads it. The other follows a result into a backward that is compiled apart.
# It leaves values and cotangents the very arrays that they were, or JAX might return or save one of them twice.
_stamp, _stamp_of_result = _identity("fusednorm_stamp"), _identity("fusednorm_stamp_of_result")
ad.primitive_jvps[_stamp_of_result] = lambda x, t, mark: (x[0], _stamp_of_result.bind(*t, mark=mark))
ad.primitive_transposes[_stamp_of_result] = _transposed
jaxprs.on_dead_results(_stamp, lambda used, equation: ([True], equation))


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__qualname__", type(function).__name__)


def _scope(spec: Spec) -> str:
    if choice.wants_xla(spec):
        return XLA_SCOPE
    return f"{FORCED_SCOPE}/{SCOPE}" if spec.needs_kernel else SCOPE


def stamp(function: Callable[..., Any], spec: Spec) -> bool:
    """Stamps the program that is being traced, and says whether there is one, as there is under `jit`."""
    return isinstance(_stamp.bind(False, mark=_Mark(spec, name_of(function), _scope(spec))), jax.core.Tracer)


def _stamped(result: Any, mark: _Mark, done: dict[int, Any]) -> Any:
    if type(result) is tuple:
        return tuple(_stamped(each, mark, done) for each in result)
    if type(result) in (list, dict) and id(result) not in done:
        items = {
            key: _stamped(result[key], mark, done) for key in (result if type(result) is dict else range(len(result)))
        }
        is_same = all(new is result[key] for key, new in items.items())
        return result if is_same else items if type(result) is dict else list(items.values())
    is_traced = isinstance(result, jax.core.Tracer) and isinstance(result.aval, jax.core.ShapedArray)
    if is_traced and id(result) not in done and jnp.issubdtype(result.dtype, jnp.floating):
        done[id(result)] = _stamp_of_result.bind(result, mark=mark)
    return done.get(id(result), result)


def scope_of_norm(name: str, spec: Spec) -> str:
    """The scope for a norm of ours, which lets the pass into it and its derivatives, or keeps it out."""
    if spec.may_merge:
        return f"{LAYER_SCOPE}/{name}"
    return f"{XLA_SCOPE}/{name}" if spec.implementation == "xla" else name


def without_a_primitive(evaluate: Callable[..., Any], spec: Spec) -> Callable[..., Any]:
    """`evaluate`, which is a layer's norm, with the mark that the lowering of a primitive would leave."""
    if spec.implementation != "xla" and not spec.may_merge:
        return evaluate
    scope = LAYER_SCOPE if spec.may_merge else XLA_SCOPE
    return lambda *args, **kwargs: call(evaluate, args, kwargs, spec, scope)


def call(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any], spec: Spec, scope: str = "") -> Any:
    """The function's result, worked out under the mark, or under that scope. The caller has called `stamp`."""
    mark = _Mark(spec, name_of(function), scope or _scope(spec))
    with jax.named_scope(mark.scope):
        result = function(*args, **kwargs)
    given = {id(each): each for each in (*args, *kwargs.values())}
    with contextlib.suppress(TypeError, ValueError):  # Nothing says that the arguments are pytrees.
        given |= {id(leaf): leaf for leaf in jax.tree.leaves((args, kwargs))}
    return _stamped(result, mark, given)


def marked(jaxpr: Any, spec: Spec, name: str = "fn", scope: str = "") -> Callable[..., list[jax.Array]]:
    """A function of the jaxpr's inputs that stamps its program, and runs the jaxpr under the mark or that scope."""
    mark = _Mark(spec, name, scope or _scope(spec))

    def function(*arrays: jax.Array) -> list[jax.Array]:
        _stamp.bind(False, mark=mark)
        with jax.named_scope(mark.scope):
            return jaxpr_as_fun(jaxpr)(*arrays)

    return function
