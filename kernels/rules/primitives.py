"""The three primitives, and their rules for autodiff and `vmap`.

The JVP of `forward` binds `tangent`, whose transpose is `backward`, and the reverse. So `grad` runs the fused backward
and `jvp` still works, which `custom_vjp` can't offer. Higher orders differentiate the reference.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from fusednorm.kernels.ops import array_types, reference
from fusednorm.kernels.ops.operands import Arrays, Operand, full_shape, unit_axes
from fusednorm.kernels.ops.spec import Kind, NormSpec, Operation
from fusednorm.kernels.rules import lowering

_KINDS: tuple[Kind, ...] = ("forward", "tangent", "backward")
PRIMITIVES = {kind: Primitive(f"fusednorm_{kind}") for kind in _KINDS}


def operation(kind: Kind, spec: NormSpec, arrays: Arrays, results: Iterable[Operand]) -> Operation:
    return Operation(kind, spec, tuple(Operand.of_norm(name, a.dtype) for name, a in arrays.items()), tuple(results))


def bind(kind: Kind, spec: NormSpec, arrays: Arrays, results: Sequence[Operand]) -> Arrays:
    op = operation(kind, spec, arrays, results)
    values = PRIMITIVES[kind].bind(*array_types.vary_together(list(arrays.values())), op=op)
    return {result.name: value for result, value in zip(results, values, strict=True)}


def _abstract_eval(*avals: jax.core.ShapedArray, op: Operation) -> list[jax.core.ShapedArray]:
    return [array_types.result_type(avals, result) for result in op.results]


def _forward_jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, op: Operation) -> tuple[list, list]:
    arrays = op.named(primals)
    spec = dataclasses.replace(op.spec, differentiated=True)
    outputs = bind("forward", spec, arrays, op.results)
    kept = {"x": outputs.get("total", arrays["x"])}
    if "scale" in arrays:
        kept["scale"] = arrays["scale"]
    moving = {f"d{name}": t for name, t in op.named(tangents).items() if type(t) is not ad.Zero}
    moved = bind("tangent", spec, kept | moving, [Operand.of_norm(f"d{r.name}", r.dtype) for r in op.results])
    return list(outputs.values()), [array_types.fit(moved[f"d{name}"], jax.typeof(y)) for name, y in outputs.items()]


def _reference_jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, op: Operation) -> tuple[list, list]:
    moving = {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}

    def evaluate(moved: dict[int, jax.Array]) -> list[jax.Array]:
        return reference.evaluate(op, *(moved.get(i, primal) for i, primal in enumerate(primals)))

    _, moved = jax.jvp(evaluate, ({i: primals[i] for i in moving},), (moving,))
    return PRIMITIVES[op.kind].bind(*primals, op=op), moved


def _transpose(cotangents: Sequence[Any], *operands: Any, op: Operation) -> list[jax.Array | None]:
    """Each of `tangent` and `backward` takes the other's results, under the same names."""
    named = op.named(operands)
    wanted = {name: a.aval.to_ct_aval() for name, a in named.items() if ad.is_undefined_primal(a)}
    arrays = {operand.name: named[operand.name] for operand in op.operands if not operand.gradient_of}
    given = {r.name: ct for r, ct in zip(op.results, cotangents, strict=True) if type(ct) is not ad.Zero}
    if not given:
        return [None] * len(operands)

    if op.kind == "backward":
        # The whole shape is the operands', which the cotangents alone may not span.
        full = full_shape(wanted.get(name, a).shape for name, a in named.items())
        arrays["x"] = jnp.broadcast_to(arrays["x"], full)
        values = bind(
            "tangent", op.spec, arrays | given, [Operand.of_norm(name, a.dtype) for name, a in wanted.items()]
        )
    else:
        given = {"dy": ad.instantiate_zeros(cotangents[0])} | given
        results = {name: Operand.of_norm(name, aval.dtype, unit_axes(aval.shape)) for name, aval in wanted.items()}
        if (
            "dx" in results
            and "dresidual" in results
            and results["dx"]._replace(name="dresidual", gradient_of="residual") == results["dresidual"]
        ):
            del results["dresidual"]  # One store serves both.
        values = bind("backward", op.spec, arrays | given, list(results.values()))
        if "dresidual" in wanted and "dresidual" not in results:
            values["dresidual"] = values["dx"]
    return [array_types.fit(values[name], wanted[name]) if name in wanted else None for name in named]


def _batch(operands: Sequence[jax.Array], dims: Sequence[int | None], *, op: Operation) -> tuple[list, list[int]]:
    """The new axis stays where the largest mapped operand has it, and operands without it broadcast."""
    mapped = [(operand, dim) for operand, dim in zip(operands, dims, strict=True) if dim is not None]
    _, position = min(mapped, key=lambda pair: len(unit_axes(pair[0].shape)))
    if op.spec.axes[0] < position <= op.spec.axes[-1]:
        position = op.spec.axes[0]  # Kernels need the normalized axes adjacent.

    def shifted(axes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(axis + (axis >= position) for axis in axes)

    arrays = {
        name: jnp.expand_dims(operand, position) if dim is None else jnp.moveaxis(operand, dim, position)
        for name, operand, dim in zip(op.named(dims), operands, dims, strict=True)
    }
    spec = dataclasses.replace(op.spec, axes=shifted(op.spec.axes))
    results = bind(op.kind, spec, arrays, [r._replace(broadcast=shifted(r.broadcast)) for r in op.results])
    return list(results.values()), [position] * len(results)


for _kind, _primitive in PRIMITIVES.items():
    _primitive.multiple_results = True
    _primitive.def_impl(functools.partial(xla.apply_primitive, _primitive))
    _primitive.def_abstract_eval(_abstract_eval)
    batching.primitive_batchers[_primitive] = _batch
    mlir.register_lowering(_primitive, functools.partial(lowering.lower, on_cuda=False))
    mlir.register_lowering(_primitive, functools.partial(lowering.lower, on_cuda=True), platform="cuda")
    if _kind == "forward":
        ad.primitive_jvps[_primitive] = _forward_jvp
    else:
        ad.primitive_jvps[_primitive] = _reference_jvp
        ad.primitive_transposes[_primitive] = _transpose
