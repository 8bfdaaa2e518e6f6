"""Puts a region in the place of its steps.

It goes in as a `custom_jvp`, which runs the kernels when differentiated, and otherwise may run the steps as they were.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import JaxprEqn

from fusednorm.kernels.compat import jaxprs
from fusednorm.kernels.fusion import trimming, windows
from fusednorm.kernels.fusion.building import Formulas
from fusednorm.kernels.fusion.frames import Span
from fusednorm.kernels.fusion.graph import Var, in_order
from fusednorm.kernels.fusion.growing import Patch
from fusednorm.kernels.ir.operands import Arrays, Shape
from fusednorm.kernels.ir.regions import Region
from fusednorm.kernels.ir.spec import Operation, Spec
from fusednorm.kernels.norms import primitives
from fusednorm.kernels.reference import array_types


def _typed(value: jax.Array, aval: Any) -> jax.Array:
    return array_types.fit(value.reshape(aval.shape), aval)


def _in_frame_order(value: jax.Array, span: Span, shape: Shape) -> jax.Array:
    if list(span) != sorted(span):
        value = value.reshape(*(shape[axis] for axis in span), -1).transpose(*np.argsort(span), len(span))
    return jnp.reshape(value, shape)


def _in_own_order(value: jax.Array, span: Span) -> jax.Array:
    return jnp.moveaxis(value, span, sorted(span))


class Replacement:
    def __init__(self, patch: Patch, formulas: Formulas, name: str, spec: Spec) -> None:
        graph, self._patch = patch.graph, patch
        sources = {var: windows.source_of(patch, var) for var in formulas.inputs}
        operands = {var: operand._replace(window=sources[var].window) for var, operand in formulas.inputs.items()}
        whole = [var for var, t in operands.items() if t.is_wide and patch.frame.is_whole(patch.span(var))]
        if whole and not any(operand.is_activation for operand in operands.values()):  # A lone row, made from a vector.
            operands[whole[0]] = operands[whole[0]]._replace(role="activation")
        self.inputs = list(dict.fromkeys(source.var for source in sources.values()))
        self._sources = {
            operands[var].name: (self.inputs.index(s.var), patch.span(var), s.shape) for var, s in sources.items()
        }
        self.stored = list(formulas.outputs)

        # What the region's inputs are made from keeps the old steps, and all else gets its results.
        candidates = {user for var in (*self.stored, *operands) for user in graph.users[var]}
        outside = {user for step in patch.steps for user in graph.consumers(step)} - patch.steps
        kept = graph.ancestors(
            outside, lambda s: s in outside or (s in patch.steps and not set(s.outputs) & {*self.stored})
        )
        self.users = ((candidates - patch.steps) | (candidates & kept)) - patch.feeding(self.inputs, candidates)

        # In x + f(norm(x)), x is handed back, so that its other cotangent enters the backward kernel and saves an add.
        self.handed_back = [
            var
            for var, t in operands.items()
            if patch.is_activation(var)
            and not t.window
            and jnp.issubdtype(t.dtype, jnp.floating)
            and graph.users[var] & self.users
        ]
        self._again = {
            operands[var].name: operands[var]._replace(name=f"{operands[var].name}_again") for var in self.handed_back
        }
        outputs = [
            *formulas.outputs.values(),
            *((self._again[operands[var].name], operands[var].loads) for var in self.handed_back),
        ]
        wide = any(atom.aval.dtype == np.float64 for step in patch.steps for atom in (*step.variables, *step.outputs))
        spec = dataclasses.replace(
            spec, axes=patch.frame.axes, compute_dtype=np.dtype("float64" if wide else "float32")
        )
        spare = (t.name for var, t in operands.items() if t.is_activation and trimming.is_spare(patch, var, kept))
        spec = dataclasses.replace(spec, spare=tuple(spare) if len(outputs) == 1 else ())
        ordered = tuple(sorted(operands.values(), key=lambda operand: not operand.is_activation))
        results = tuple(operand for operand, _ in formulas.outputs.values())
        self.op = Operation("forward", spec, Region(name, tuple(outputs)), ordered, results)
        self._shape = (*patch.frame.shape[:-1], formulas.piece_width) if patch.frame.is_elastic else patch.frame.shape
        self._types = {t.name: jax.ShapeDtypeStruct(self._sources[t.name][2], t.dtype) for t in ordered}
        if not whole:
            self.op, extent = self.op.with_extent(self._types, self._shape)
            self._types[self.op.operands[0].name] = extent

    @property
    def operand_types(self) -> list[jax.ShapeDtypeStruct]:
        return [self._types[operand.name] for operand in self.op.operands]

    @property
    def key(self) -> Any:
        """Equal for identical layers."""
        steps = tuple((step.name, step.outputs[0].aval) for step in in_order(self._patch.steps))
        results = tuple((var.aval, self._patch.span(var)) for var in self.stored)
        return (
            self.op,
            steps,
            tuple(self._sources.items()),
            self._shape,
            tuple(var.aval for var in self.inputs),
            results,
        )

    def _as_it_was(self) -> Callable[..., list]:
        graph, inputs = self._patch.graph, set(self.inputs)
        results = [graph.producer[var] for var in self.stored]
        steps = graph.ancestors(results, lambda step: step in self._patch.steps or self._is_window(step, inputs))
        # Identical layers share these, so the path of the first must go.
        bare = [jaxprs.without_scopes(step.rebuilt()) for step in in_order(steps)]
        return jaxprs.as_function(bare, self.inputs, [*self.stored, *self.handed_back])

    def _is_window(self, step: Any, inputs: set[Var]) -> bool:
        return any(
            var in self._patch.spans and var not in inputs and not self._patch.makes(var) for var in step.outputs
        )

    def equation(self, fused_when_undifferentiated: bool) -> JaxprEqn:
        """Raises if the region's types differ from those of the steps."""
        op, sources, again, types = self.op, self._sources, self._again, [var.aval for var in self.stored]
        shape, unread = self._shape, {name: like for name, like in self._types.items() if name not in sources}
        spans = list(map(self._patch.span, (*self.stored, *self.handed_back)))

        def arranged(values: Sequence[Any]) -> Arrays:
            given = {name: (values[index], span, to) for name, (index, span, to) in sources.items()}
            return {name: _in_frame_order(*each) for name, each in given.items() if each[0] is not None}

        def operands(values: Sequence[Any]) -> Arrays:
            return arranged(values) | jax.tree.map(jnp.zeros_like, unread)

        def fused(*values: Any) -> list[jax.Array]:
            return outputs(primitives.bind(op, operands(values)), values)

        def outputs(results: Arrays, values: Sequence[Any]) -> list[jax.Array]:
            stored = map(_typed, map(_in_own_order, results.values(), spans), types)
            return [*stored, *(values[sources[name][0]] for name in again)]

        def differentiated(values: Sequence[Any], tangents: Sequence[Any]) -> tuple[list, list]:
            is_still = [isinstance(t, SymbolicZero) or t.dtype == jax.dtypes.float0 for t in tangents]
            moving = arranged([None if still else t for t, still in zip(tangents, is_still, strict=True)])
            wanted = [t for t in op.results if t.dtype != np.bool_] + [t for name, t in again.items() if name in moving]
            results, moved = primitives.differentiate(op, operands(values), moving, wanted)
            primals, found = outputs(results, values), []
            for operand, primal, span in zip((*op.results, *again.values()), primals, spans, strict=True):
                if operand.name in moved:
                    whole = jnp.broadcast_to(moved[operand.name], operand.within(shape).stored_shape)
                    found.append(_typed(_in_own_order(whole, span), jax.typeof(primal)))
                else:
                    found.append(zero_from_primal(primal, symbolic_zeros=True))
            return primals, found

        def trace(function: Callable[..., Any]) -> Any:
            return jaxprs.traced_beside(self._patch.norm.seed.equation, function, [var.aval for var in self.inputs])

        found = [aval.update(weak_type=False) for aval in trace(fused).out_avals[: len(types)]]
        if found != types:
            raise TypeError(f"its results would have the types {found}, not {types}")
        function: Any = jax.custom_jvp(fused if fused_when_undifferentiated else self._as_it_was())
        function.defjvp(differentiated, symbolic_zeros=True)
        (equation,) = trace(function).eqns
        return equation
