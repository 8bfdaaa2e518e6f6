"""The three primitives that run any region, and their rules for autodiff and `vmap`.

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
from fusednorm.kernels.compat import jaxprs
from fusednorm.kernels.ir import derivatives
from fusednorm.kernels.ir.device import INTERPRETED
from fusednorm.kernels.ir.operands import Arrays, Operand, Shape, shifted, unit_axes
from fusednorm.kernels.ir.spec import Kind, Operation
from fusednorm.kernels.ir.values import ZERO
from fusednorm.kernels.norms import lowering, saving
from fusednorm.kernels.reference import array_types

_KINDS: tuple[Kind, ...] = ("forward", "tangent", "backward")
PRIMITIVES = {kind: Primitive(f"fusednorm_{kind}") for kind in _KINDS}


def bind(op: Operation, arrays: Arrays) -> Arrays:
    """`arrays` may hold more than the operands."""
    values = PRIMITIVES[op.kind].bind(*array_types.vary_together([arrays[t.name] for t in op.operands]), op=op)
    return _by_name(op.results, values)


def _by_name(operands: Sequence[Operand], values: Sequence[Any]) -> dict[str, Any]:
    return {operand.name: value for operand, value in zip(operands, values, strict=True)}


def _abstract_eval(*avals: jax.core.ShapedArray, op: Operation) -> list[jax.core.ShapedArray]:
    is_whole_rows = op.kind == "forward" and all(t.pieces == 1 for t in op.operands + op.results)
    activations = [aval for aval, operand in zip(avals, op.operands, strict=True) if operand.is_activation]
    if op.spec.needs_kernel and is_whole_rows and all(array_types.is_sharded(a, op.spec.axes) for a in activations):
        backends.settle_for_reference(op.spec, op.call(avals, INTERPRETED), backends.SHARDED_ROW)
    return [array_types.result_type(avals, result) for result in op.call(avals, INTERPRETED).results]


def differentiate(op: Operation, arrays: Arrays, tangents: Arrays, outputs: Sequence[Operand]) -> tuple[Arrays, Arrays]:
    """A forward's results, and the tangents of `outputs` from those of the operands that move."""
    op = dataclasses.replace(op, spec=dataclasses.replace(op.spec, differentiated=True, spare=()))
    asked = [result.name for result in op.results]
    if split_of(op.call([arrays[operand.name] for operand in op.operands], INTERPRETED)):
        op = saving.with_statistics(op)
    results = bind(op, arrays)
    moving = tuple(operand for operand in op.operands if operand.name in tangents)
    known = arrays | {op.region.as_saved(result).name: results[result.name] for result in op.results}
    known |= {operand.gradient().name: operand.sliced(tangents[operand.name]) for operand in moving}
    moved = bind(saving.tangent_of(op, moving, tuple(outputs)), known) if outputs else {}
    return {name: results[name] for name in asked}, _by_name(outputs, list(moved.values()))


def _forward_jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, op: Operation) -> tuple[list, list]:
    moving = {name: t for name, t in _by_name(op.operands, tangents).items() if type(t) is not ad.Zero}
    outputs = [result for result in op.results if result.dtype != jnp.bool_ and not result.is_statistic]
    results, moved = differentiate(op, _by_name(op.operands, primals), moving, outputs)
    types = {name: jax.typeof(result).to_tangent_aval() for name, result in results.items()}
    return list(results.values()), [
        array_types.fit(moved[n], t) if n in moved else ad.Zero(t) for n, t in types.items()
    ]


def _reference_jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, op: Operation) -> tuple[list, list]:
    moving = {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}

    def evaluate(moved: dict[int, jax.Array]) -> list[jax.Array]:
        return reference.evaluate(op, *(moved.get(i, primal) for i, primal in enumerate(primals)))

    _, moved = jax.jvp(evaluate, ({i: primals[i] for i in moving},), (moving,))
    return PRIMITIVES[op.kind].bind(*primals, op=op), moved


def _distinct_gradients(op: Operation, arrays: Arrays) -> Arrays:
    """Stores no activation's gradient that is zero, or that equals a cotangent or another gradient."""
    full = op.call([arrays[operand.name] for operand in op.operands], INTERPRETED).shape
    seen = {(t.loads, t.dtype, t.interleaved, unit_axes(full)): t.name for t in op.operands if t.is_activation}
    source = {}
    for result in op.results:
        formula = op.formulas[result.name]
        if not result.is_activation:
            source[result.name] = result.name
        elif set(formula) != {ZERO}:
            source[result.name] = seen.setdefault(
                (formula, result.dtype, result.interleaved, result.broadcast), result.name
            )
    if stored := tuple(result for result in op.results if source.get(result.name) == result.name):
        arrays = arrays | bind(saving.without_unused(dataclasses.replace(op, results=stored)), arrays)
    return {name: arrays[original] for name, original in source.items()}


def _spanning(op: Operation, arrays: Arrays, full: Shape) -> tuple[Operation, Arrays]:
    if any(operand.is_activation for operand in op.operands):
        return op, arrays
    op, extent = op.with_extent(arrays, full)
    return op, arrays | {op.operands[0].name: jnp.zeros_like(extent)}


def _transpose(cotangents: Sequence[Any], *values: Any, op: Operation) -> list[jax.Array | None]:
    """Each of `tangent` and `backward` takes the other's results, under the same names."""
    arrays = _by_name(op.operands, values)
    wanted = {t: arrays[t.name].aval.to_ct_aval() for t in op.operands if ad.is_undefined_primal(arrays[t.name])}
    given = {name: ct for name, ct in _by_name(op.results, cotangents).items() if type(ct) is not ad.Zero}
    if not given:
        return [None] * len(values)
    if op.kind == "tangent" and op.region.plain:
        given = {"dy": ad.instantiate_zeros(cotangents[0])} | given
    operands = [t for t in op.operands if not t.gradient_of]
    operands += [result._replace(broadcast=()) for result in op.results if result.name in given]

    # The whole shape is the old operands', which the new ones may not span.
    full = op.call([wanted.get(t, arrays[t.name]) for t in op.operands], INTERPRETED).shape
    if op.kind == "tangent":
        results = [t._replace(broadcast=unit_axes(aval.shape)) for t, aval in wanted.items()]
        backward = Operation("backward", op.spec, op.region, tuple(operands), tuple(results))
        found = _distinct_gradients(*_spanning(backward, arrays | given, full))
    else:
        results = [t if t.is_wide else t._replace(broadcast=op.spec.axes) for t in wanted]
        tangent = Operation("tangent", op.spec, op.region, tuple(operands), tuple(results))
        found = bind(*_spanning(tangent, arrays | given, full))
        found = {t.name: jnp.broadcast_to(found[t.name], t.within(full).stored_shape) for t in results}
    return [array_types.fit(found[t.name], wanted[t]) if t in wanted and t.name in found else None for t in op.operands]


def _transpose_forward(cotangents: Sequence[Any], *values: Any, op: Operation) -> list[jax.Array | None]:
    """For `linear_transpose`. A linear function is its own derivative, at any point."""
    arrays = _by_name(op.operands, values)
    zeros = {name: ad.instantiate_zeros(ad.Zero(a.aval)) for name, a in arrays.items() if ad.is_undefined_primal(a)}
    given = {name: ct for name, ct in _by_name(op.results, cotangents).items() if type(ct) is not ad.Zero}
    if not derivatives.is_linear([piece for name in given for piece in op.formulas[name]], set(zeros)):
        raise NotImplementedError(
            f"linear_transpose needs a linear function, but {op.region.name} is not linear in {', '.join(zeros)}. "
            "Use jax.vjp."
        )

    def forward(moved: Arrays) -> Arrays:
        return {name: result for name, result in bind(op, arrays | moved).items() if name in given}

    (found,) = jax.vjp(forward, zeros)[1](given)
    return [found.get(operand.name) for operand in op.operands]


def _batch(values: Sequence[jax.Array], dims: Sequence[int | None], *, op: Operation) -> tuple[list, list[int]]:
    """The new axis stays where the largest mapped operand has it, and operands without it broadcast."""
    mapped = [(value, dim) for value, dim in zip(values, dims, strict=True) if dim is not None]
    _, position = min(mapped, key=lambda pair: len(unit_axes(pair[0].shape)))
    # Kernels need the normalized axes to stay together, and pieces or a group's channels on the last axis.
    is_grouped = op.spec.axes[-1] - op.spec.axes[0] >= len(op.spec.axes)
    stays_last = is_grouped or any(t.pieces > 1 or t.window for t in op.operands + op.results)
    if op.spec.axes[0] < position <= op.spec.axes[-1] + stays_last:
        position = op.spec.axes[0]

    moved = functools.partial(shifted, position=position)

    arrays = [
        jnp.expand_dims(value, position) if dim is None else jnp.moveaxis(value, dim, position)
        for value, dim in zip(values, dims, strict=True)
    ]
    operands = [t._replace(window=t.window and t.window._replace(axis=moved(t.window[:1])[0])) for t in op.operands]
    results = [result._replace(broadcast=moved(result.broadcast)) for result in op.results]
    spec = dataclasses.replace(op.spec, axes=moved(op.spec.axes))
    found = bind(Operation(op.kind, spec, op.region, tuple(operands), tuple(results)), _by_name(operands, arrays))
    return list(found.values()), [position] * len(found)


def _drop_unused(used: list[bool], equation: Any) -> tuple[list[bool], Any]:
    """As when `remat` needs only some of a region's outputs again. Pallas writes all of a plain norm's."""
    op = equation.params["op"]
    if not any(used):
        return [False] * len(op.operands), None
    if not op.region.plain:
        kept = [
            pair for pair, is_used in zip(zip(op.results, equation.outvars, strict=True), used, strict=True) if is_used
        ]
        results, outvars = zip(*kept, strict=True)
        equation = equation.replace(outvars=list(outvars), params={"op": dataclasses.replace(op, results=results)})
    return [True] * len(op.operands), equation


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
        jaxprs.on_dead_results(_primitive, _drop_unused)
    else:
        ad.primitive_jvps[_primitive] = _reference_jvp
        ad.primitive_transposes[_primitive] = _transpose
