"""Puts a scope, its tag, round each norm of a jaxpr and round each of its neighbours. Nothing else changes.

Tags reach the compiled program, and so the pass's records. Where the jaxpr has its backward already, what was traced
from the same lines as a tagged equation is tagged too.
"""

import collections
import functools
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import jaxprs_in_params

from fusednorm.kernels.compat import jaxprs
from fusednorm.kernels.fuse.naming import TAG
from fusednorm.kernels.report.listing import finding, names
from fusednorm.kernels.report.listing.finding import Norm
from fusednorm.kernels.report.listing.graph import Graph, Origin, Vertex
from fusednorm.kernels.report.listing.neighbours import Surroundings


class Tagged(NamedTuple):
    name: str
    kind: str
    shape: tuple[int, ...]
    dtype: np.dtype
    neighbours: tuple[str, ...]  # All that it might get. Each has a tag that is one of these, with its word after it.
    tags: tuple[str, ...]  # Its own, and that of its backward if that is traced already.


class _Within(NamedTuple):
    """What encloses a jaxpr."""

    path: tuple[str, ...] = ()
    lines: names.Lines = ()
    is_backward: bool = False

    def and_then(self, jaxpr: Any, vertex: Vertex) -> "_Within":
        return _Within(
            (*self.path, *finding.path_of(vertex)),
            _lines(jaxpr, vertex) + self.lines,
            self.is_backward or jaxprs.is_backward(vertex.equation),
        )


def _lines(jaxpr: Any, vertex: Vertex) -> names.Lines:
    """Its lines and those of each `jit` round it, since a function that is traced once keeps its first caller's."""
    found: names.Lines = ()
    for index in vertex.origin[:-1]:
        call = jaxprs.opened(jaxpr).eqns[index]
        jaxpr, found = call.params["jaxpr"], names.lines_of(call) + found
    return names.lines_of(vertex.equation) + found


def _traced_at(jaxpr: Any, vertex: Vertex) -> tuple:
    """What a backward's equation has in common with its forward's. Layers with no paths, in a loop, share it."""
    return tuple(jaxprs.user_frames(vertex.equation)), _lines(jaxpr, vertex), tuple(finding.path_of(vertex))


class Tagging:
    def __init__(self, jaxpr: Any) -> None:
        self._norms: list[Tagged] = []
        self._places: list[names.Place] = []
        self.has_backward = jaxprs.has_backward(jaxpr)
        self._backward_tags: dict[tuple, str] = {}  # By `_traced_at`.
        self.jaxpr = self._tagged(jaxpr, _Within())
        self.norms = [
            norm._replace(name=name) for norm, name in zip(self._norms, names.names(self._places), strict=True)
        ]

    def _tagged(self, jaxpr: Any, within: _Within) -> Any:
        graph = Graph(jaxpr)
        norms = {norm.seed: (norm, Surroundings(graph, norm).parts()) for norm in finding.norms(graph)}
        taken, inputs = {each for _, parts in norms.values() for each in parts}, {n.x for n, _ in norms.values()}
        scopes: dict[Origin, list[str]] = collections.defaultdict(list)
        params: dict[Origin, dict[str, Any]] = {}
        for vertex in graph.vertices:
            if within.is_backward or jaxprs.is_backward(vertex.equation):  # A norm that it recomputes is not listed.
                if tag := self._backward_tags.get(_traced_at(jaxpr, vertex)):
                    scopes[vertex.origin].append(tag)
            elif vertex in norms:
                norm, parts = norms[vertex]
                words = Surroundings(graph, norm).neighbours(set(parts), taken, inputs)
                for each, tag in self._listed(jaxpr, norm, parts, words, within.and_then(jaxpr, vertex)).items():
                    scopes[each.origin].append(tag)
            if any(jaxprs_in_params(vertex.params)) and not vertex.is_elementwise:
                first, inside = len(self._norms), within.and_then(jaxpr, vertex)
                new = jaxprs.with_inner(vertex.params, functools.partial(self._tagged, within=inside))
                if vertex.name in jaxprs.PLAIN_CALLS and new is not vertex.params:
                    params[vertex.origin] = new
                else:  # A rule of the user's is traced later, under its caller's scopes.
                    scopes[vertex.origin] += [norm.tags[0] for norm in self._norms[first:]]
        return _edited(jaxpr, scopes, params)

    def _listed(
        self, jaxpr: Any, norm: Norm, parts: list[Vertex], words: dict[Vertex, str], at: _Within
    ) -> dict[Vertex, str]:
        """Adds the norm to the list, and gives the tag of each of its equations."""
        own = of_backward = f"{TAG}{len(self._norms)}"
        tags = dict.fromkeys(parts, own) | {vertex: f"{own}_{word or 'beside'}" for vertex, word in words.items()}
        if self.has_backward:
            of_backward = self._backward_tags.setdefault(_traced_at(jaxpr, norm.scaling), f"{own}b")
            for vertex, tag in tags.items():
                self._backward_tags.setdefault(_traced_at(jaxpr, vertex), tag.replace(own, f"{own}b"))
        self._places.append(names.Place("/".join(at.path), at.lines))
        neighbours, both = tuple(dict.fromkeys(filter(None, words.values()))), tuple(dict.fromkeys((own, of_backward)))
        self._norms.append(Tagged("", norm.kind, norm.given_shape, norm.x.aval.dtype, neighbours, both))
        return tags


def _edited(jaxpr: Any, scopes: dict[Origin, list[str]], params: dict[Origin, dict[str, Any]], at: Origin = ()) -> Any:
    edits = [origin for origin in (*filter(scopes.get, scopes), *params) if origin[: len(at)] == at]
    if not edits:
        return jaxpr
    equations = list(jaxprs.opened(jaxpr).eqns)
    for index in dict.fromkeys(origin[len(at)] for origin in edits):
        equation, here = equations[index], (*at, index)
        if jaxprs.is_plain_jit(equation):
            params[here] = equation.params | {"jaxpr": _edited(equation.params["jaxpr"], scopes, params, here)}
        equation = equation.replace(params=params.pop(here, equation.params))
        equations[index] = jaxprs.with_scopes(equation, dict.fromkeys(scopes.get(here, ())))
    return jaxprs.with_body(jaxpr, equations, jaxprs.opened(jaxpr).outvars)
