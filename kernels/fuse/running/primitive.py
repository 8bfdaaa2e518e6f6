"""The primitive that runs a jaxpr as a fused program of its own, and its rules for transforms.

Its reverse-mode derivative is such a program too, with the forward and the backward in it, as a training step has.
A `custom_vjp` could give that, but would have no forward mode. Tangents come from the plain jaxpr.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, xla

from fusednorm.kernels import backends
from fusednorm.kernels.compat import jaxprs, lowering_rules, staging
from fusednorm.kernels.fuse import marking
from fusednorm.kernels.ir.spec import Spec
from fusednorm.kernels.tracing import training

_run, _tangent = Primitive("fusednorm_run"), Primitive("fusednorm_run_tangent")


def run(jaxpr: Any, arrays: Sequence[Any], spec: Spec, name: str) -> list[jax.Array]:
    """The jaxpr's results. `name` is the function's, for messages."""
    jaxpr, constants = jaxprs.with_constants_first(jaxpr)
    effects = (f"effect {type(each).__name__}" for each in jaxpr.effects if not hasattr(each, "name"))  # Not an axis.
    if spec.interpret and (found := jaxprs.first_callback(jaxpr) or next(effects, None)):
        raise backends.UnsupportedError(
            f"interpret=True compiles {name} by itself, which it can't do with the {found}. "
            "Put fuse around the parts of the function before and after that."
        )
    return _run.bind(*constants, *arrays, jaxpr=jaxpr, spec=spec, name=name)


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, jaxpr: Any, spec: Spec, name: str) -> Sequence[Any]:
    if not spec.interpret:
        return mlir.lower_fun(marking.marked(jaxpr, spec, name))(ctx, *values)
    if jaxpr.effects:
        axes = ", ".join(sorted({repr(effect.name) for effect in jaxpr.effects}))
        raise backends.UnsupportedError(
            f"interpret=True compiles {name} by itself, which it can't do with a collective over an outer axis "
            f"({axes}). Put fuse around the whole shard_map, or around the parts before and after the collective."
        )
    from fusednorm.kernels.fuse.running import interpreting  # Late, as it needs the whole pass.

    function, results = interpreting.host_function(jaxpr, spec, name), list(map(jaxprs.key_data_type, ctx.avals_out))
    bare = ctx.replace(avals_in=list(map(jaxprs.key_data_type, ctx.avals_in)), avals_out=results)
    return lowering_rules.lower_untyped(lambda *arrays: staging.host_call(function, arrays, results), bare, values)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Any, **params: Any) -> tuple[list, list]:
    moving = tuple(index for index in training.floating(jaxpr.in_avals) if type(tangents[index]) is not ad.Zero)
    found = _tangent.bind(*primals, *(tangents[index] for index in moving), jaxpr=jaxpr, moving=moving, **params)
    moved = dict(zip(training.floating(jaxpr.out_avals), found, strict=True))
    zeros = (ad.Zero(aval.to_tangent_aval()) for aval in jaxpr.out_avals)
    return _run.bind(*primals, jaxpr=jaxpr, **params), [moved.get(index, zero) for index, zero in enumerate(zeros)]


def _plain_tangent(*values: Any, jaxpr: Any, moving: tuple[int, ...], **_: Any) -> list[jax.Array]:
    primals, tangents = values[: len(jaxpr.in_avals)], values[len(jaxpr.in_avals) :]
    function = training.of_some(jaxpr, primals, moving, training.floating(jaxpr.out_avals))
    return jax.jvp(function, tuple(primals[index] for index in moving), tangents, has_aux=True)[1]


def _transpose_tangent(
    cotangents: Sequence[Any], *values: Any, jaxpr: Any, moving: tuple[int, ...], spec: Spec, name: str
) -> list[Any]:
    pairs = zip(training.floating(jaxpr.out_avals), cotangents, strict=True)
    given, primals = {index: each for index, each in pairs if type(each) is not ad.Zero}, values[: len(jaxpr.in_avals)]
    if not given:
        return [None] * len(values)
    step = training.step(jaxpr, moving, list(given))
    found = run(step, [*primals, *given.values()], dataclasses.replace(spec, differentiated=True), name)
    gradients = [*[None] * len(primals), *found[len(jaxpr.out_avals) :]]
    return [each if ad.is_undefined_primal(value) else None for each, value in zip(gradients, values, strict=True)]


def _transpose(cotangents: Sequence[Any], *values: Any, jaxpr: Any, spec: Spec, name: str) -> list[Any]:
    """The rule for `linear_transpose`, which JAX works out from the plain jaxpr."""
    linear = [index for index, value in enumerate(values) if ad.is_undefined_primal(value)]
    given = {index: each for index, each in enumerate(cotangents) if type(each) is not ad.Zero}
    function = training.of_some(jaxpr, values, linear, list(given))
    zeros = [ad.instantiate_zeros(ad.Zero(values[index].aval)) for index in linear]
    if spec.differentiated:  # JAX can't transpose a step's barrier, but a linear function is its own derivative.
        pull = jax.vjp(function, *zeros, has_aux=True)[1]
    else:
        pull = jax.linear_transpose(lambda *arrays: function(*arrays)[0], *zeros)
    found = dict(zip(linear, pull(list(given.values())), strict=True))
    return [found.get(index) for index in range(len(values))]


def _is_unmapped(axis: Any, dims: Sequence[Any], jaxpr: Any) -> bool:
    return all(dim is None for dim in dims) and all(getattr(each, "name", None) != axis.name for each in jaxpr.effects)


def _batch(axis: Any, values: Sequence[Any], dims: Sequence[Any], *, jaxpr: Any, **params: Any) -> tuple[list, list]:
    if _is_unmapped(axis, dims, jaxpr):
        return _run.bind(*values, jaxpr=jaxpr, **params), [None] * len(jaxpr.out_avals)
    mapped = jax.vmap(jaxpr_as_fun(jaxpr), tuple(dims), axis_name=axis.name, axis_size=axis.size)
    return run(jax.make_jaxpr(mapped)(*values), values, **params), [0] * len(jaxpr.out_avals)


def _tangent_jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[list, list]:
    moving = [
        index for index in training.floating(list(map(jax.typeof, primals))) if type(tangents[index]) is not ad.Zero
    ]

    def function(*moved: jax.Array) -> list[jax.Array]:
        return _plain_tangent(*(dict(enumerate(primals)) | dict(zip(moving, moved, strict=True))).values(), **params)

    return jax.jvp(function, [primals[index] for index in moving], [tangents[index] for index in moving])


def _tangent_batch(axis: Any, values: Sequence[Any], dims: Sequence[Any], **params: Any) -> tuple[list, list]:
    if _is_unmapped(axis, dims, params["jaxpr"]):
        return (found := _tangent.bind(*values, **params)), [None] * len(found)
    tangent = functools.partial(_plain_tangent, **params)
    found = jax.vmap(tangent, tuple(dims), axis_name=axis.name, axis_size=axis.size)(*values)
    return found, [0] * len(found)


def _tangent_types(*_: Any, jaxpr: Any, **__: Any) -> list[Any]:
    return [aval.to_tangent_aval() for aval in jaxpr.out_avals if jnp.issubdtype(aval.dtype, jnp.inexact)]


_run.multiple_results = _tangent.multiple_results = True
_run.def_impl(functools.partial(xla.apply_primitive, _run))
_run.def_effectful_abstract_eval(lambda *_, jaxpr, **__: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(_run, _lower)
ad.primitive_jvps[_run], ad.primitive_transposes[_run] = _jvp, _transpose
batching.fancy_primitive_batchers[_run] = _batch

_tangent.def_impl(_plain_tangent)
_tangent.def_abstract_eval(_tangent_types)
mlir.register_lowering(_tangent, mlir.lower_fun(_plain_tangent))
ad.primitive_jvps[_tangent], ad.primitive_transposes[_tangent] = _tangent_jvp, _transpose_tangent
batching.fancy_primitive_batchers[_tangent] = _tangent_batch
