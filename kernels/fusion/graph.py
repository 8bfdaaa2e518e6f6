"""A jaxpr as a graph that can be edited, with its `jit` calls inlined and its repeated expressions merged."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import JaxprEqn, Literal

from fusednorm.kernels.compat import jaxprs
from fusednorm.kernels.ir.table import REDUCTIONS
from fusednorm.kernels.norms import elementwise

Var: TypeAlias = Any  # JAX types their avals too loosely to be of use.
Atom: TypeAlias = Any  # A Var or a Literal.
ALONG_THE_ROW = {record.primitive: name for name, record in REDUCTIONS.items()}
SLICES = ("slice", "split", "unstack")
REARRANGEMENTS = (*SLICES, "concatenate", "stack", "rev", "tile")
OWN_NORM = "fusednorm_forward"
_LIBRARY_FUNCTIONS = ("_var", "_std", "norm", "standardize", "_mean", "_reduce_sum", "vector_norm")


@dataclasses.dataclass(eq=False)
class Step:
    equation: Any  # For its primitive, parameters and source. None for the step that returns the results.
    inputs: list[Atom]
    outputs: list[Var]
    position: tuple[float, ...]  # In an order that can be run.
    function: str = ""  # The innermost `jit` that it came from, such as "silu".
    origin: tuple[int, ...] = ()  # Its equation's place in the jaxpr, and then in each `jit` that it came from.

    @property
    def name(self) -> str:
        return self.equation.primitive.name if self.equation else "return"

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def variables(self) -> list[Var]:
        return [atom for atom in self.inputs if not isinstance(atom, Literal)]

    @functools.cached_property
    def is_elementwise(self) -> bool:
        return self.equation is not None and elementwise.understands(self.equation)

    @property
    def is_reshape(self) -> bool:
        """Whether it costs nothing, as its result is its input's memory."""
        if self.name == "broadcast_in_dim":
            return self.inputs[0].aval.size == self.outputs[0].aval.size
        return self.name == "squeeze" or (self.name == "reshape" and self.params["dimensions"] is None)

    @property
    def is_view(self) -> bool:
        """Whether its result is its input, reshaped, broadcast or widened."""
        if self.name == "convert_element_type":
            return self.is_elementwise and self.inputs[0].aval.dtype.itemsize < self.outputs[0].aval.dtype.itemsize
        return self.is_reshape or self.name in ("broadcast_in_dim", "pvary")

    def rebuilt(self) -> JaxprEqn:
        return self.equation.replace(invars=list(self.inputs), outvars=list(self.outputs))


def in_order(steps: Iterable[Step]) -> list[Step]:
    return sorted(steps, key=lambda step: step.position)


def _as_sum_of_squares(equation: Any, inputs: list[Atom]) -> Any:
    """The jaxpr for a product of each row with itself, as `einsum` and `vecdot` write it, or None."""
    if equation.primitive.name != "dot_general" or inputs[0] is not inputs[1]:
        return None
    ((summed, also_summed), (kept, also_kept)), x = equation.params["dimension_numbers"], inputs[0].aval
    result = equation.outvars[0].aval
    is_by_row = summed == also_summed and kept == also_kept == tuple(a for a in range(x.ndim) if a not in summed)
    if not is_by_row or not {x.dtype.name, result.dtype.name} <= set(elementwise.FLOATS):
        return None

    def squares(x: jax.Array) -> jax.Array:
        return jnp.square(x.astype(jnp.promote_types(x.dtype, np.float32))).sum(summed).astype(result.dtype)

    with jax.numpy_dtype_promotion("standard"):
        jaxpr = jaxprs.traced_beside(equation, squares, [x])
    return jaxprs.opened(jaxpr) if jaxpr.out_avals == [result] else None


class Graph:
    def __init__(self, jaxpr: Any) -> None:
        self._jaxpr, self._positions = jaxpr, itertools.count()
        self._steps: list[Step] = []
        self._seen: dict[Any, list[Var]] = {}
        self._masks: dict[Var, Atom] = {}  # By their casts.
        outer = jaxprs.opened(jaxpr)
        results = self._add(outer, {var: var for var in (*outer.constvars, *outer.invars)}, None, "")
        self.end = Step(None, results, [], (math.inf,))
        self.producer: dict[Var, Step] = {var: step for step in self._steps for var in step.outputs}
        effectful = [step for step in self._steps if step.equation.effects]
        self._next_effect = dict(itertools.pairwise(effectful))
        self._last_effect = {later: earlier for earlier, later in self._next_effect.items()}
        self._roots = [self.end, *effectful]
        self.users: dict[Var, set[Step]] = collections.defaultdict(set)
        self.steps = self.ancestors(self._roots)
        for step in self.steps:
            for var in step.variables:
                self.users[var].add(step)

    def _add(
        self, jaxpr: Any, atoms: dict[Var, Atom], call: Any, function: str, at: tuple[int, ...] = ()
    ) -> list[Atom]:
        def read(inner: Sequence[Atom]) -> list[Atom]:
            return [atom if isinstance(atom, Literal) else atoms[atom] for atom in inner]

        for index, equation in enumerate(jaxpr.eqns):
            origin = at if call is not None and call.primitive.name != "jit" else (*at, index)
            inputs = read(equation.invars)
            if call is not None:  # The caller's source is the user's, and JAX's own functions are traced only once.
                is_jaxs = call.primitive.name != "jit" or call.params["name"] in _LIBRARY_FUNCTIONS
                equation = jaxprs.called_from(equation, call, has_own_line=not is_jaxs)
            if jaxprs.is_plain_jit(equation):
                inner = jaxprs.opened(equation.params["jaxpr"])
                name = function if function in elementwise.ACTIVATIONS else equation.params["name"]
                outputs = self._add(inner, dict(zip(inner.invars, inputs, strict=True)), equation, name, origin)
            elif inner := _as_sum_of_squares(equation, inputs):
                outputs = self._add(inner, {inner.invars[0]: inputs[0]}, equation, function, origin)
            else:
                outputs = self._step(equation, inputs, function, origin)
            atoms.update(zip(equation.outvars, outputs, strict=True))
        return read(jaxpr.outvars)

    def _step(self, equation: JaxprEqn, inputs: list[Atom], function: str, origin: tuple[int, ...]) -> list[Var]:
        if equation.primitive.name == "convert_element_type" and not isinstance(inputs[0], Literal):
            # A masked mean counts through integers, which a region can't hold.
            inputs = [self._masks.get(inputs[0], inputs[0])]
            equation = equation.replace(invars=inputs)
        step = Step(
            equation,
            inputs,
            [core.Var(var.aval) for var in equation.outvars],
            (next(self._positions),),
            function,
            origin,
        )
        if step.name != "custom_jvp_call" and (step.is_view or step.is_elementwise or step.name in ALONG_THE_ROW):
            atoms = [
                (np.asarray(atom.val).tobytes(), atom.aval) if isinstance(atom, Literal) else atom for atom in inputs
            ]
            key = (step.name, repr(step.params), step.outputs[0].aval, *atoms)
            if key in self._seen:
                return self._seen[key]
            self._seen[key] = step.outputs
        if step.name == "convert_element_type" and inputs[0].aval.dtype == bool:
            self._masks[step.outputs[0]] = inputs[0]
        self._steps.append(step)
        return step.outputs

    def producers(self, step: Step) -> list[Step]:
        """An effect also waits for the one before."""
        before = [self._last_effect[step]] if step in self._last_effect else []
        return [self.producer[var] for var in step.variables if var in self.producer] + before

    def consumers(self, step: Step) -> list[Step]:
        after = [self._next_effect[step]] if step in self._next_effect else []
        return [user for var in step.outputs for user in self.users[var]] + after

    def ancestors(self, steps: Iterable[Step], within: Callable[[Step], bool] = lambda _: True) -> set[Step]:
        """With the steps themselves."""
        return _reached(steps, self.producers, within)

    def descendants(self, steps: Iterable[Step], within: Callable[[Step], bool]) -> set[Step]:
        return _reached(steps, self.consumers, within)

    def replace(self, equation: JaxprEqn, inputs: list[Var], replaced: list[Var], users: set[Step], near: Step) -> None:
        """Adds a step whose outputs stand for `replaced` in those users, none of which its inputs may depend on."""
        after = max([near.position, *(self.producer[var].position for var in inputs if var in self.producer)])
        batch = -next(self._positions)  # Before whatever was moved to this place earlier.
        new = Step(equation, inputs, [core.Var(var.aval) for var in replaced], (*after, batch, 0))
        self.steps.add(new)
        self.producer.update(dict.fromkeys(new.outputs, new))
        for old, var in zip(replaced, new.outputs, strict=True):
            self.users[var] = self.users[old] & users
            self.users[old] -= users
            for user in self.users[var]:
                user.inputs = [var if atom is old else atom for atom in user.inputs]
        for var in inputs:
            self.users[var].add(new)
        early = self.descendants(self.consumers(new), lambda step: step.position <= after)
        for index, step in enumerate(in_order(early), 1):
            step.position = (*after, batch, index)
        self._drop_dead([self.producer[var] for var in replaced if var in self.producer])

    def _drop_dead(self, pending: list[Step]) -> None:
        while pending:
            step = pending.pop()
            if step in self.steps and not step.equation.effects and not self.consumers(step):
                self.steps.remove(step)
                for var in step.variables:
                    self.users[var].discard(step)
                pending += self.producers(step)

    def as_jaxpr(self) -> Any:
        equations = [step.rebuilt() for step in in_order(self.steps - {self.end})]
        return jaxprs.with_body(self._jaxpr, equations, self.end.inputs)


def _reached(
    steps: Iterable[Step], neighbours: Callable[[Step], list[Step]], within: Callable[[Step], bool]
) -> set[Step]:
    found, pending = set(), list(steps)
    while pending:
        if (step := pending.pop()) not in found and within(step):
            found.add(step)
            pending += neighbours(step)
    return found
