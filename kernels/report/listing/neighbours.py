"""Finds the equations that a norm consists of, and the elementwise work beside it, which gets words such as "gate"."""

import itertools
from collections.abc import Collection, Container

from fusednorm.kernels.compat import jaxprs
from fusednorm.kernels.report.listing.finding import Norm, passes_rows
from fusednorm.kernels.report.listing.graph import ACTIVATIONS, Graph, Var, Vertex
from fusednorm.kernels.walking import walk

_FARTHEST = 128  # Equations that are looked at in each direction, so that the time is linear.
_JOINING = ("concatenate", "stack", "rev")
_REARRANGING = (*_JOINING, "slice", "split", "unstack", "tile")
_WORDS = {"tanh": "tanh", "erf": "gelu", "erfc": "gelu", "logistic": "sigmoid", "exp": "exp", "reduce_max": "max"}


class Surroundings:
    def __init__(self, graph: Graph, norm: Norm) -> None:
        self._graph, self._norm = graph, norm

    def _is_activation(self, var: Var) -> bool:
        """Whether it has about as many numbers as the norm's input, and is no broadcast of fewer."""
        while (maker := self._graph.producer.get(var)) and maker.is_view and maker.variables:
            var = maker.variables[0]
        return getattr(var.aval, "size", 0) * 4 >= self._norm.x.aval.size

    def _activations(self, vertex: Vertex) -> list[Var]:
        return list(filter(self._is_activation, vertex.variables))

    def parts(self) -> list[Vertex]:
        """The norm's own equations, from its input to its scale and its bias."""
        graph, norm = self._graph, self._norm
        own = [norm.scaling]
        while len(users := graph.consumers(own[-1])) == 1 and len(own) < _FARTHEST and norm.scaling is not norm.seed:
            is_affine = (
                users[0].name in ("mul", "add", "convert_element_type") and len(self._activations(users[0])) == 1
            )
            if not (is_affine or users[0].is_view):
                break
            own += users
        inputs, steps = {graph.producer.get(var) for var in (norm.x, norm.squared)}, itertools.count()

        def within(vertex: Vertex) -> list[Vertex]:
            makers = (maker for maker in graph.producers(vertex) if maker not in inputs and next(steps) < _FARTHEST)
            found = (each for each in makers if passes_rows(each) or each.name == "reduce_sum" or each is norm.seed)
            # An activation from elsewhere is a neighbour's.
            return [each for each in found if vertex in own[:1] or vertex not in own or not self._activations(each)]

        return [norm.seed] if norm.scaling is norm.seed else walk([norm.seed, *own], within)

    def neighbours(
        self, parts: Collection[Vertex], of_any_norm: Container[Vertex], inputs: Container[Var]
    ) -> dict[Vertex, str]:
        """Each equation beside those parts, with its word or "". It stops at other norms, and at their `inputs`."""
        graph, steps = self._graph, itertools.count()

        def may_join(vertex: Vertex) -> bool:
            is_by_rows = passes_rows(vertex) or vertex.name in (*_REARRANGING, "reduce_max")
            is_free = vertex not in of_any_norm and not jaxprs.is_backward(vertex.equation)
            return is_by_rows and is_free and bool(self._activations(vertex)) and next(steps) < 2 * _FARTHEST

        def before(vertex: Vertex) -> list[Vertex]:
            given = (
                var for var in vertex.variables if var in graph.producer and (vertex in parts or var not in inputs)
            )
            return list(filter(may_join, map(graph.producer.__getitem__, given)))

        def after(vertex: Vertex) -> list[Vertex]:
            return list(filter(may_join, graph.consumers(vertex)))

        found = set(walk(walk(parts, after), before)).difference(parts)
        sources: dict[Var, frozenset[Var]] = {}  # The activations from outside that each is made from.
        words = {}
        for vertex in sorted(found, key=lambda each: each.origin):
            given = [sources.get(var, frozenset([var])) for var in self._activations(vertex)]
            sources |= dict.fromkeys(vertex.outputs, frozenset().union(*given))
            words[vertex] = _word(vertex, given)
        return words


def _word(vertex: Vertex, sources: list[frozenset[Var]]) -> str:
    name = jaxprs.custom_jvp_of(vertex.equation).name if vertex.name == "custom_jvp_call" else vertex.name
    if activation := next((each for each in (vertex.function, name) if each in ACTIVATIONS), None):
        return activation
    if name == "convert_element_type" and vertex.outputs[0].aval.dtype.name.startswith("float8"):
        return "fp8"
    if any(var.aval.dtype == bool for each in sources for var in each) and name == "select_n":
        return "mask"
    if name in ("add", "sub", "mul") and len(sources) == 2 and sources[0] != sources[1]:
        return "gate" if name == "mul" else "add"
    return "rotate" if name in _JOINING else _WORDS.get(name, "")
