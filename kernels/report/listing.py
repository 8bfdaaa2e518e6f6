"""Lists a program's norms, and finds out from the compiled program what the pass did with each.

Each norm, and each neighbour that it might get, is tagged with a scope. Nothing else in the program changes.
Where the program has its backward already, what was traced from the same lines as one of those is tagged too.
"""

import collections
import dataclasses
import functools
import itertools
import re
from typing import Any, NamedTuple

from jax.extend.core import jaxprs_in_params

from fusednorm.kernels.compat import jaxprs
from fusednorm.kernels.fuse import notes
from fusednorm.kernels.fusion import finding, gains, growing
from fusednorm.kernels.fusion.finding import Norm
from fusednorm.kernels.fusion.frames import Frame
from fusednorm.kernels.fusion.graph import Graph, Step, in_order
from fusednorm.kernels.fusion.rewriting import FoundNorm
from fusednorm.kernels.report import naming

Origin = tuple[int, ...]
NO_KERNEL = "the compiled program has no kernel for it that could be merged"
_PART, _GRADIENT = "part", "gradient"  # Where a neighbour's tag has its word.
_KERNEL = re.compile(r'custom_call_target="(?:triton_kernel_call|mosaic_gpu)')
_REASON = re.compile(rf'{notes.LEFT}="((?:[^"\\]|\\.)*)"')


class _Within(NamedTuple):
    """What encloses a jaxpr."""

    path: tuple[str, ...] = ()
    lines: naming.Lines = ()
    is_backward: bool = False


def _lines(jaxpr: Any, step: Step) -> naming.Lines:
    """With those of each `jit` round it, since a function that `jit` has traced once keeps its first caller's."""
    found: naming.Lines = ()
    for index in step.origin[:-1]:
        call = jaxprs.opened(jaxpr).eqns[index]
        jaxpr, found = call.params["jaxpr"], naming.lines_of(call) + found
    return naming.lines_of(step.equation) + found


class Listing:
    def __init__(self, jaxpr: Any) -> None:
        self._norms: list[FoundNorm] = []  # With every neighbour that they might get.
        self._places: list[naming.Place] = []
        self.has_backward = jaxprs.has_backward(jaxpr)
        self._backward_tags: dict[tuple, str] = {}  # By where the forward was traced. Layers in a loop share one.
        self._of_backward: list[str] = []  # For each norm, the tag of its gradient.
        self.is_listed: list[bool] = []  # Of all that are found in turn. One that a backward recomputes is not.
        self.jaxpr = self._tagged(jaxpr, _Within())
        names = naming.names(self._places)
        self.norms = [dataclasses.replace(norm, name=name) for norm, name in zip(self._norms, names, strict=True)]

    def _tagged(self, jaxpr: Any, within: _Within) -> Any:
        graph = Graph(jaxpr)
        norms = {norm.seed: norm for norm in finding.norms(graph)}
        scopes: dict[Origin, list[str]] = collections.defaultdict(list)
        params: dict[Origin, dict[str, Any]] = {}
        for step in in_order(graph.steps - {graph.end}):
            is_backward = within.is_backward or jaxprs.is_backward(step.equation)
            self.is_listed += [not is_backward] * (step in norms)
            if is_backward and (tag := self._backward_tags.get(self._traced_at(jaxpr, step))):
                scopes[step.origin].append(tag)
            elif step in norms and not is_backward:
                for each, tag in self._listed(jaxpr, graph, norms[step], within):
                    scopes[each.origin].append(tag)
            if step not in norms and not step.is_elementwise and any(jaxprs_in_params(step.params)):
                first, path = len(self._norms), (*within.path, *finding.path_of(step))
                inside = _Within(path, _lines(jaxpr, step) + within.lines, is_backward)
                new = jaxprs.with_inner(step.params, functools.partial(self._tagged, within=inside))
                if step.name in jaxprs.PLAIN_CALLS and new is not step.params:
                    params[step.origin] = new
                else:  # A rule of the user's is traced later, under its caller's scopes.
                    scopes[step.origin] += [f"{notes.TAG}{index}" for index in range(first, len(self._norms))]
        return _edited(jaxpr, scopes, params)

    @staticmethod
    def _traced_at(jaxpr: Any, step: Step) -> tuple:
        return tuple(jaxprs.user_frames(step.equation)), _lines(jaxpr, step)

    def _listed(self, jaxpr: Any, graph: Graph, norm: Norm, within: _Within) -> list[tuple[Step, str]]:
        tag, frame = f"{notes.TAG}{len(self._norms)}", Frame(norm.shape, norm.axes)
        patch = growing.grow(graph, norm, frame, lambda step, _: not jaxprs.is_backward(step.equation))
        words, parts = (gains.words(patch), in_order(patch.steps)) if patch else ({}, [])
        path = "/".join((*within.path, *finding.path_of(norm.seed)))
        self._places.append(naming.Place(path, _lines(jaxpr, norm.seed) + within.lines))
        neighbours = tuple(dict.fromkeys(words.values()))
        self._norms.append(FoundNorm("", norm.given_shape, norm.x.aval.dtype, False, "", norm.kind, neighbours))
        tags = {step: f"{tag}_{words.get(step, _PART)}" for step in parts} | dict.fromkeys(
            (norm.seed, norm.scaling), tag
        )
        own = f"{tag}_{_GRADIENT}"
        for step in (norm.scaling, *tags) if self.has_backward else ():
            kept = self._backward_tags.setdefault(
                self._traced_at(jaxpr, step), own if tags[step] == tag else tags[step]
            )
            own = kept if step is norm.scaling else own
        self._of_backward.append(own)
        return list(tags.items())

    def as_compiled(self, text: str) -> list[FoundNorm]:
        """Whether each is `fused` in that program, with what, and else why not."""
        beside: dict[str, set[str]] = collections.defaultdict(set)  # For each tag in a kernel, the tags there.
        reasons: dict[str, str] = {}
        for line in (line for line in text.splitlines() if notes.TAG in line):
            tags = re.findall(rf"{notes.TAG}\d\w*", line)
            if _KERNEL.search(line):
                for tag in tags:
                    beside[tag].update(tags)
            elif reason := _REASON.search(line):
                reasons = dict.fromkeys(tags, reason[1].replace("\\", "")) | reasons

        def outcome(number: int, norm: FoundNorm) -> FoundNorm:
            tag, of_backward = f"{notes.TAG}{number}", self._of_backward[number]
            if tag not in beside and of_backward not in beside:
                return dataclasses.replace(norm, neighbours=(), reason=reasons.get(tag, NO_KERNEL))
            stems = {tag: tag, of_backward: of_backward.removesuffix(f"_{_GRADIENT}")}
            joined = (
                w for w in norm.neighbours if any(f"{stem}_{w}" in beside.get(own, ()) for own, stem in stems.items())
            )
            return dataclasses.replace(norm, fused=True, neighbours=tuple(joined))

        return list(itertools.starmap(outcome, enumerate(self.norms)))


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
