"""The three primitives that run a layer's norm, and their rules for autodiff and `vmap`.

The JVP of `forward` binds `tangent`, whose transpose is `backward`, and the reverse. So `grad` runs the fused backward
and `jvp` still works, which `custom_vjp` can't offer. Higher orders differentiate the reference.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from fusednorm.kernels import backends, reference
from fusednorm.kernels.backends.planning.splitting import split_of
from fusednorm.kernels.ir.device import INTERPRETED
from fusednorm.kernels.ir.operands import Arrays, Operand, full_shape, shifted, unit_axes
from fusednorm.kernels.ir.spec import Kind, Operation
from fusednorm.kernels.ir.values import ZERO, apply, in_order
from fusednorm.kernels.norms import lowering
from fusednorm.kernels.reference import array_types

_KINDS: tuple[Kind, ...] = ("forward", "tangent", "backward")
PRIMITIVES = {kind: Primitive(f"fusednorm_{kind}") for kind in _KINDS}


def bind(op: Operation, arrays: Arrays) -> Arrays:
    """The operation's results by name. `arrays` may hold more than its operands."""
    values = PRIMITIVES[op.kind].bind(*array_types.vary_together([arrays[t.name] for t in op.operands]), op=op)
    return _by_name(op.results, values)


def _by_name(operands: Sequence[Operand], values: Sequence[Any]) -> dict[str, Any]:
    return {operand.name: value for operand, value in zip(operands, values, strict=True)}


def _abstract_eval(*avals: jax.core.ShapedArray, op: Operation) -> list[jax.core.ShapedArray]:
    activations = [aval for aval, operand in zip(avals, op.operands, strict=True) if operand.is_activation]
    is_forced_forward = op.spec.needs_kernel and op.kind == "forward"
    if is_forced_forward and all(array_types.is_sharded(aval, op.spec.axes) for aval in activations):
        backends.settle_for_reference(op.spec, op.call(avals, INTERPRETED), backends.SHARDED_ROW)
    return [array_types.result_type(avals, result) for result in op.call(avals, INTERPRETED).results]


@functools.lru_cache(maxsize=512)
def _with_statistics(forward: Operation) -> Operation:
    """The forward with its statistics as further results. Whatever differentiates the backward works them out again."""
    norms = [value for value in in_order(forward.region.formulas["y"]) if value.op == "norm"]
    names = ("center", "variance") if forward.norm.center else ("variance",)
    values = [apply(name, norm) for norm in norms for name in names]
    like = Operand("", forward.spec.compute_dtype, role="statistic", broadcast=forward.spec.axes)
    added = {like._replace(name=f"statistic{i}"): (apply("stop_gradient", value),) for i, value in enumerate(values)}
    region = dataclasses.replace(forward.region, outputs=(*forward.region.outputs, *added.items()))
    return dataclasses.replace(forward, region=region, results=(*forward.results, *added))


def _saved(forward: Operation) -> tuple[Operand, ...]:
    """What a derivative reads of the forward: the array that was normalized, as x, some parameters, and statistics."""
    x = next((t._replace(name="x") for t in forward.results if t.name == "total"), forward.operands[0])
    names = ("scale", "epsilon") if forward.norm.activation is None else ("scale", "epsilon", "bias")
    return x, *(t for t in forward.operands if t.name in names), *(t for t in forward.results if t.is_statistic)


def _forward_jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, op: Operation) -> tuple[list, list]:
    forward = dataclasses.replace(op, spec=dataclasses.replace(op.spec, differentiated=True))
    # A backward finds the statistics from rows that it reads anyway. In a split reduction that would cost a pass.
    if split_of(op.call(primals, INTERPRETED)) and not any(result.is_statistic for result in op.results):
        forward = _with_statistics(forward)
    arrays = _by_name(op.operands, primals)
    arrays |= bind(forward, arrays)
    arrays["x"] = arrays.get("total", arrays["x"])

    moving = {t.gradient(): given for t, given in zip(op.operands, tangents, strict=True) if type(given) is not ad.Zero}
    wanted = tuple(result.gradient() for result in op.results if not result.is_statistic)
    tangent = Operation("tangent", forward.spec, forward.region, (*_saved(forward), *moving), wanted)
    moved = bind(tangent, arrays | {t.name: given for t, given in moving.items()})

    def tangent_of(result: Operand) -> Any:
        aval = jax.typeof(arrays[result.name]).to_tangent_aval()
        return ad.Zero(aval) if result.is_statistic else array_types.fit(moved[result.gradient().name], aval)

    return [arrays[result.name] for result in op.results], list(map(tangent_of, op.results))


def _reference_jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, op: Operation) -> tuple[list, list]:
    moving = {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}

    def evaluate(moved: dict[int, jax.Array]) -> list[jax.Array]:
        return reference.evaluate(op, *(moved.get(i, primal) for i, primal in enumerate(primals)))

    _, moved = jax.jvp(evaluate, ({i: primals[i] for i in moving},), (moving,))
    return PRIMITIVES[op.kind].bind(*primals, op=op), moved


def _distinct_gradients(op: Operation, arrays: Arrays) -> Arrays:
    """Runs a backward, but stores no activation's gradient that is zero or that equals another, as dresidual may."""
    first_alike: dict[Any, str] = {}
    source = {}
    for result in op.results:
        formula = op.formulas[result.name]
        if not result.is_activation:
            source[result.name] = result.name
        elif formula != (ZERO,):
            source[result.name] = first_alike.setdefault((formula, result.dtype, result.broadcast), result.name)
    if stored := tuple(result for result in op.results if source.get(result.name) == result.name):
        arrays = bind(dataclasses.replace(op, results=stored), arrays)
    return {name: arrays[original] for name, original in source.items()}


def _transpose(cotangents: Sequence[Any], *values: Any, op: Operation) -> list[jax.Array | None]:
    """Transposes `tangent` into `backward`, or the reverse. Each takes the other's results, under the same names."""
    arrays = _by_name(op.operands, values)
    wanted = {t: arrays[t.name].aval.to_ct_aval() for t in op.operands if ad.is_undefined_primal(arrays[t.name])}
    given = {name: ct for name, ct in _by_name(op.results, cotangents).items() if type(ct) is not ad.Zero}
    if not given:
        return [None] * len(values)
    if op.kind == "tangent":
        given = {"dy": ad.instantiate_zeros(cotangents[0])} | given
    operands = [t for t in op.operands if not t.gradient_of]
    operands += [result._replace(broadcast=()) for result in op.results if result.name in given]

    if op.kind == "tangent":
        results = tuple(t._replace(broadcast=unit_axes(aval.shape)) for t, aval in wanted.items())
        found = _distinct_gradients(Operation("backward", op.spec, op.region, tuple(operands), results), arrays | given)
    else:
        found = bind(Operation("tangent", op.spec, op.region, tuple(operands), tuple(wanted)), arrays | given)
        # The whole shape is the old operands', which the new ones may not span.
        full = full_shape(wanted.get(t, arrays[t.name]).shape for t in op.operands)
        found = {t.name: jnp.broadcast_to(found[t.name], t.within(full).shape) for t in wanted}
    return [array_types.fit(found[t.name], wanted[t]) if t in wanted and t.name in found else None for t in op.operands]


def _transpose_forward(cotangents: Sequence[Any], *values: Any, op: Operation) -> list[jax.Array | None]:
    """The rule for `linear_transpose`, which is the VJP at zero if the forward is linear."""
    arrays = _by_name(op.operands, values)
    zeros = {name: ad.instantiate_zeros(ad.Zero(a.aval)) for name, a in arrays.items() if ad.is_undefined_primal(a)}
    given = {name: ct for name, ct in _by_name(op.results, cotangents).items() if type(ct) is not ad.Zero}
    if "y" in given and not (zeros.keys() <= {"scale", "bias"} and op.norm.activation is None):
        raise NotImplementedError(
            f"linear_transpose needs a linear function, but {op.region.name} is not linear in {', '.join(zeros)}. "
            "Use jax.vjp."
        )

    def forward(moved: Arrays) -> Arrays:
        return {name: result for name, result in bind(op, arrays | moved).items() if name in given}

    (found,) = jax.vjp(forward, zeros)[1](given)
    return [found.get(operand.name) for operand in op.operands]


def _batch(values: Sequence[jax.Array], dims: Sequence[int | None], *, op: Operation) -> tuple[list, list[int]]:
    """The rule for `vmap`. The new axis stays where the largest mapped operand has it, and the others broadcast."""
    mapped = [(value, dim) for value, dim in zip(values, dims, strict=True) if dim is not None]
    _, position = min(mapped, key=lambda pair: len(unit_axes(pair[0].shape)))
    # Kernels need the normalized axes to stay together, and a group's channels on the last axis.
    first, last = op.spec.axes[0], op.spec.axes[-1]
    is_grouped = last - first >= len(op.spec.axes)
    if first < position <= (last + 1 if is_grouped else last):
        position = first
    arrays = [
        jnp.expand_dims(value, position) if dim is None else jnp.moveaxis(value, dim, position)
        for value, dim in zip(values, dims, strict=True)
    ]
    results = tuple(result._replace(broadcast=shifted(result.broadcast, position)) for result in op.results)
    spec = dataclasses.replace(op.spec, axes=shifted(op.spec.axes, position))
    found = bind(dataclasses.replace(op, spec=spec, results=results), _by_name(op.operands, arrays))
    return list(found.values()), [position] * len(found)


for _kind, _primitive in PRIMITIVES.items():
    _primitive.multiple_results = True
    _primitive.def_impl(functools.partial(xla.apply_primitive, _primitive))
    _primitive.def_abstract_eval(_abstract_eval)
    batching.primitive_batchers[_primitive] = _batch
    mlir.register_lowering(_primitive, functools.partial(lowering.lower, on_cuda=False))
    mlir.register_lowering(_primitive, functools.partial(lowering.lower, on_cuda=True), platform="cuda")
    if _kind == "forward":
        ad.primitive_jvps[_primitive] = _forward_jvp
        ad.primitive_transposes[_primitive] = _transpose_forward
    else:
        ad.primitive_jvps[_primitive] = _reference_jvp
        ad.primitive_transposes[_primitive] = _transpose
