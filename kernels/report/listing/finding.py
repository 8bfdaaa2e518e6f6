"""Finds the norms in a graph.

A norm is a row's sum of squares, centred or not, whose root then scales that row. Only `report`'s list goes by this.
"""

import collections
import pathlib
from typing import NamedTuple

import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

from fusednorm.kernels.compat import jaxprs
from fusednorm.kernels.fuse import naming
from fusednorm.kernels.report.listing.graph import Atom, Graph, Var, Vertex
from fusednorm.kernels.walking import walk

OWN_NORM = "fusednorm_forward"
_FARTHEST = 64  # Between a sum and the scaling. The longest spelling that we know takes 15.

# So that a norm of ours is named after the user's line, and not after ours.
for _folder in ("kernels", "flax_layers"):
    source_info_util.register_exclusion(str(pathlib.Path(__file__).parents[3] / _folder))


class Norm(NamedTuple):
    seed: Vertex  # The sum of squares, or a norm of ours.
    scaling: Vertex
    x: Var  # What is scaled, before any centring or widening.
    squared: Var  # What is squared, likewise.
    axes: tuple[int, ...]
    center: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.seed.inputs[0].aval.shape

    @property
    def given_shape(self) -> tuple[int, ...]:
        """The shape as the user has it, before any split into groups."""
        if self.seed.name != OWN_NORM:
            return self.x.aval.shape if self.kind == "group_norm" else self.shape
        is_grouped = self.seed.params["op"].region.name == "group_norm"
        return (*self.shape[:-2], self.shape[-2] * self.shape[-1]) if is_grouped else self.shape

    @property
    def kind(self) -> str:
        if self.center and self.axes[-1] - self.axes[0] >= len(self.axes):
            return "group_norm"
        return "layer_norm" if self.center else "rms_norm"


def path_of(vertex: Vertex) -> list[str]:
    """The module path in JAX's name stack, without the scope that our own norms add."""
    names = naming.modules_among(jaxprs.scopes_of(vertex.equation))
    return names[:-1] if vertex.name == OWN_NORM else names


def _constant(graph: Graph, atom: Atom) -> float | None:
    while not isinstance(atom, Literal):
        vertex = graph.producer.get(atom)
        if vertex is None or not (vertex.is_view or vertex.name == "convert_element_type"):
            return None
        atom = vertex.inputs[0]
    return float(atom.val) if np.ndim(atom.val) == 0 else None


def _exponent(graph: Graph, vertex: Vertex) -> float | None:
    if vertex.name == "pow":
        return _constant(graph, vertex.inputs[1])
    if vertex.name == "mul" and vertex.inputs[0] is vertex.inputs[1]:
        return 2
    return (
        vertex.params["y"]
        if vertex.name == "integer_pow"
        else {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}.get(vertex.name)
    )


def passes_rows(vertex: Vertex) -> bool:
    return vertex.is_view or vertex.is_elementwise or vertex.name == "transpose"


def _same_size_sources(graph: Graph, var: Var) -> list[Var]:
    """`var` and what it is made from, element by element, the nearest first."""
    found = [var]
    for each in found:
        vertex = graph.producer.get(each)
        if vertex and passes_rows(vertex) and len(found) < _FARTHEST:
            found += [v for v in dict.fromkeys(vertex.variables) if v.aval.size == var.aval.size and v not in found]
    return found


def _squared(graph: Graph, var: Var) -> Var | None:
    """What `var` is the square of, through casts, masks and constant factors."""
    while (vertex := graph.producer.get(var)) and passes_rows(vertex):
        if _exponent(graph, vertex) == 2:
            return None if isinstance(vertex.inputs[0], Literal) else vertex.inputs[0]
        values = vertex.variables[1:] if vertex.name == "select_n" else vertex.variables
        others = [v for v in values if _constant(graph, v) is None]
        keeps_squares = vertex.is_view or vertex.name in (
            "convert_element_type",
            "select_n",
            "mul",
            "div",
            "stop_gradient",
        )
        if not keeps_squares or len(others) != 1:
            return None
        var = others[0]
    return None


def _scaling(graph: Graph, seed: Vertex, squared: Var) -> tuple[Vertex, Var] | None:
    """The vertex that multiplies or divides the row by something made from the sum's root, and that row."""
    sources = set(_same_size_sources(graph, squared))
    pending, seen = collections.deque([(seed, False)]), {seed}
    while pending and len(seen) < _FARTHEST:
        vertex, has_root = pending.popleft()
        for user in (each for each in graph.consumers(vertex) if each not in seen):
            if jaxprs.is_backward(user.equation) != jaxprs.is_backward(seed.equation):
                continue  # The norm's own gradient scales the row too, but without its centring.
            if has_root and user.name in ("mul", "div"):
                for var in user.variables:
                    if var not in vertex.outputs and not sources.isdisjoint(_same_size_sources(graph, var)):
                        return user, var
            if passes_rows(user):
                seen.add(user)
                pending.append((user, has_root or user.name == "log" or _exponent(graph, user) in (0.5, -0.5)))
    return None


def _is_a_mean(graph: Graph, difference: Vertex) -> bool:
    """Whether what it subtracts is worked out from a sum, with one number for each row."""

    def for_each_row(vertices: list[Vertex]) -> list[Vertex]:
        return [v for v in vertices if v.is_view or v.outputs[0].aval.size != difference.outputs[0].aval.size]

    above = walk(for_each_row(graph.producers(difference)[-1:]), lambda each: for_each_row(graph.producers(each)))
    return any(each.name == "reduce_sum" for each in above)


def _uncentered(graph: Graph, var: Var) -> tuple[Var, bool]:
    """The row before its widening and its centring, and whether it is centred."""
    center = False
    while (vertex := graph.producer.get(var)) and not isinstance(
        vertex.inputs[0] if vertex.inputs else Literal, Literal
    ):
        if vertex.name == "sub" and not center and vertex.inputs[0].aval.size == var.aval.size:
            center = _is_a_mean(graph, vertex)
            if not center and _constant(graph, vertex.inputs[1]) != 0:
                break
        elif not (vertex.is_view or vertex.name == "transpose") or vertex.inputs[0].aval.size != var.aval.size:
            break
        var = vertex.inputs[0]
    return var, center


def _sum_of_squares(graph: Graph, vertex: Vertex) -> tuple[Var | None, tuple[int, ...]]:
    """What it sums the squares of, and along which axes. `einsum` and `vecdot` write that as a product."""
    if vertex.name == "reduce_sum" and vertex.variables:
        return _squared(graph, vertex.inputs[0]), vertex.params["axes"]
    if vertex.name == "dot_general" and vertex.inputs[0] is vertex.inputs[1]:
        (summed, also_summed), (kept, also_kept) = vertex.params["dimension_numbers"]
        if summed == also_summed and kept == also_kept and len(summed + kept) == vertex.inputs[0].aval.ndim:
            return vertex.inputs[0], summed
    return None, ()


def _norm_at(graph: Graph, vertex: Vertex) -> Norm | None:
    if vertex.name == OWN_NORM:
        op, x = vertex.params["op"], vertex.inputs[0]
        return Norm(vertex, vertex, x, x, op.spec.axes, op.region.plain.center) if x in vertex.variables else None
    squared, axes = _sum_of_squares(graph, vertex)
    if squared is None or not axes or not (found := _scaling(graph, vertex, squared)):
        return None
    x, center = _uncentered(graph, found[1])
    return Norm(vertex, found[0], x, _uncentered(graph, squared)[0], tuple(sorted(axes)), center)


def norms(graph: Graph) -> list[Norm]:
    return [norm for vertex in graph.vertices if (norm := _norm_at(graph, vertex)) and norm.x.aval.size]
