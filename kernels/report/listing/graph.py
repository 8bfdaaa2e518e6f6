"""A jaxpr as a graph, with its `jit` calls inlined and its repeated expressions merged."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from jax.extend import core
from jax.extend.core import JaxprEqn, Literal

from fusednorm.kernels.compat import jaxprs
from fusednorm.kernels.norms import elementwise
from fusednorm.kernels.walking import walk

Var: TypeAlias = Any  # JAX types their avals too loosely to be of use.
Atom: TypeAlias = Any  # A Var or a Literal.
Origin = tuple[int, ...]  # An equation's place in the jaxpr, and then in each `jit` that it came from.
ACTIVATIONS = ("silu", "sigmoid", "relu", "softplus", "mish")  # Each is a function of JAX's.
_LIBRARY_FUNCTIONS = ("_var", "_std", "norm", "standardize", "_mean", "_reduce_sum", "vector_norm")


@dataclasses.dataclass(eq=False)
class Vertex:
    equation: Any  # For its primitive, parameters and source.
    inputs: list[Atom]
    outputs: list[Var]
    function: str  # The innermost `jit` that it came from, or an activation's round that.
    origin: Origin

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def variables(self) -> list[Var]:
        return [atom for atom in self.inputs if not isinstance(atom, Literal)]

    @functools.cached_property
    def is_elementwise(self) -> bool:
        return elementwise.understands(self.equation)

    @property
    def is_view(self) -> bool:
        """Whether its result is its input, reshaped, broadcast or widened."""
        if self.name == "convert_element_type":
            return self.is_elementwise and self.inputs[0].aval.dtype.itemsize < self.outputs[0].aval.dtype.itemsize
        return self.name in ("reshape", "squeeze", "broadcast_in_dim", "pvary")


class Graph:
    def __init__(self, jaxpr: Any) -> None:
        self._all: list[Vertex] = []
        self._seen: dict[Any, list[Var]] = {}
        outer = jaxprs.opened(jaxpr)
        results = self._add(outer, {var: var for var in (*outer.constvars, *outer.invars)}, None, "")
        self.producer: dict[Var, Vertex] = {var: vertex for vertex in self._all for var in vertex.outputs}
        last = [self.producer[atom] for atom in results if not isinstance(atom, Literal) and atom in self.producer]
        live = set(walk(last + [vertex for vertex in self._all if vertex.equation.effects], self.producers))
        self.vertices = [vertex for vertex in self._all if vertex in live]  # In the program's order.
        self._users: dict[Var, list[Vertex]] = collections.defaultdict(list)
        for vertex in self.vertices:
            for var in dict.fromkeys(vertex.variables):
                self._users[var].append(vertex)

    def _add(self, jaxpr: Any, atoms: dict[Var, Atom], call: Any, function: str, at: Origin = ()) -> list[Atom]:
        def read(inner: Sequence[Atom]) -> list[Atom]:
            return [atom if isinstance(atom, Literal) else atoms[atom] for atom in inner]

        for index, equation in enumerate(jaxpr.eqns):
            origin, inputs = (*at, index), read(equation.invars)
            if call is not None:  # The caller's source is the user's, and JAX's own functions are traced only once.
                equation = jaxprs.called_from(
                    equation, call, has_own_line=call.params["name"] not in _LIBRARY_FUNCTIONS
                )
            if jaxprs.is_plain_jit(equation):
                inner = jaxprs.opened(equation.params["jaxpr"])
                name = function if function in ACTIVATIONS else equation.params["name"]
                outputs = self._add(inner, dict(zip(inner.invars, inputs, strict=True)), equation, name, origin)
            else:
                outputs = self._outputs(equation, inputs, function, origin)
            atoms.update(zip(equation.outvars, outputs, strict=True))
        return read(jaxpr.outvars)

    def _outputs(self, equation: JaxprEqn, inputs: list[Atom], function: str, origin: Origin) -> list[Var]:
        vertex = Vertex(equation, inputs, [core.Var(var.aval) for var in equation.outvars], function, origin)
        if vertex.name != "custom_jvp_call" and (
            vertex.is_view or vertex.name == "reduce_sum" or vertex.is_elementwise
        ):
            atoms = ((np.asarray(a.val).tobytes(), a.aval) if isinstance(a, Literal) else a for a in inputs)
            key = (vertex.name, repr(vertex.params), vertex.outputs[0].aval, *atoms)
            if self._seen.setdefault(key, vertex.outputs) is not vertex.outputs:
                return self._seen[key]
        self._all.append(vertex)
        return vertex.outputs

    def producers(self, vertex: Vertex) -> list[Vertex]:
        return [self.producer[var] for var in vertex.variables if var in self.producer]

    def consumers(self, vertex: Vertex) -> list[Vertex]:
        return [user for var in vertex.outputs for user in self._users[var]]
