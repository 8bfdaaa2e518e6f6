"""Finds the norms in a graph.

A norm is a row's sum of squares, centred or not, whose root then scales that row. Nothing more is recognized, and the
user's own arithmetic runs, so no spelling can be misread.
"""

import collections
import pathlib
from typing import NamedTuple

import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

from fusednorm.kernels.compat import jaxprs
from fusednorm.kernels.fusion.graph import OWN_NORM, Atom, Graph, Step, Var, in_order
from fusednorm.kernels.ir.spec import SCOPE, XLA_SCOPE

DIFFERENTIATED = "it is already differentiated; put fuse inside grad"
_MOST_STEPS = 64  # Between a sum and the scaling. The longest spelling that we know takes 15.

# So that a norm of ours is named after the user's line, and not after ours.
for _folder in ("kernels", "flax_layers"):
    source_info_util.register_exclusion(str(pathlib.Path(__file__).parents[2] / _folder))


class Norm(NamedTuple):
    seed: Step  # The sum of squares, or a norm of ours.
    scaling: Step
    x: Var  # What is squared, before any widening.
    axes: tuple[int, ...]
    center: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.seed.inputs[0].aval.shape

    @property
    def given_shape(self) -> tuple[int, ...]:
        """As the user has it, before any split into groups."""
        if self.seed.name != OWN_NORM:
            return self.x.aval.shape if self.kind == "group_norm" else self.shape
        is_grouped = self.seed.params["op"].region.name == "group_norm"
        return (*self.shape[:-2], self.shape[-2] * self.shape[-1]) if is_grouped else self.shape

    @property
    def kind(self) -> str:
        if self.center and self.axes[-1] - self.axes[0] >= len(self.axes):
            return "group_norm"
        return "layer_norm" if self.center else "rms_norm"


def obstacle(step: Step) -> str | None:
    if XLA_SCOPE in jaxprs.scopes_of(step.equation):
        return 'it is inside fuse(implementation="xla")'
    return None if jaxprs.transforms_of(step.equation).isdisjoint(("jvp", "transpose")) else DIFFERENTIATED


def path_of(step: Step) -> list[str]:
    """The module path in JAX's name stack, without the scope that our own norms add."""
    names = [
        name
        for scope in jaxprs.scopes_of(step.equation)
        for name in scope.split("/")
        if name not in ("", SCOPE, XLA_SCOPE)
    ]
    return names[:-1] if step.name == OWN_NORM else names


def source_line(step: Step) -> str:
    return source_info_util.summarize(step.equation.source_info).rpartition("/")[2]


def _constant(graph: Graph, atom: Atom) -> float | None:
    while not isinstance(atom, Literal):
        step = graph.producer.get(atom)
        if step is None or not (step.is_view or step.name == "convert_element_type"):
            return None
        atom = step.inputs[0]
    return float(atom.val) if np.ndim(atom.val) == 0 else None


def _exponent(graph: Graph, step: Step) -> float | None:
    if step.name == "pow":
        return _constant(graph, step.inputs[1])
    if step.name == "mul" and step.inputs[0] is step.inputs[1]:
        return 2
    return step.params["y"] if step.name == "integer_pow" else {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}.get(step.name)


def _passes_rows(step: Step) -> bool:
    return step.is_view or step.is_elementwise or step.name == "transpose"


def _same_size_sources(graph: Graph, var: Var) -> list[Var]:
    """`var` and what it is made from, element by element, the nearest first."""
    found = [var]
    for each in found:
        step = graph.producer.get(each)
        if step and _passes_rows(step) and len(found) < _MOST_STEPS:
            found += [v for v in dict.fromkeys(step.variables) if v.aval.size == var.aval.size and v not in found]
    return found


def _squared(graph: Graph, var: Var) -> Var | None:
    """Through casts, masks and constant factors."""
    while (step := graph.producer.get(var)) and _passes_rows(step):
        if _exponent(graph, step) == 2:
            return None if isinstance(step.inputs[0], Literal) else step.inputs[0]
        others = [v for v in step.variables[step.name == "select_n" :] if _constant(graph, v) is None]
        keeps_squares = step.is_view or step.name in ("convert_element_type", "select_n", "mul", "div", "stop_gradient")
        if not keeps_squares or len(others) != 1:
            return None
        var = others[0]
    return None


def _scaling(graph: Graph, seed: Step, squared: Var) -> tuple[Step, Var] | None:
    """The step that multiplies or divides the row by something made from the sum's root, and that row."""
    sources = set(_same_size_sources(graph, squared))
    pending, seen = collections.deque([(seed, False)]), {seed}
    while pending and len(seen) < _MOST_STEPS:
        step, has_root = pending.popleft()
        for user in in_order(set(graph.consumers(step)) - seen):
            if user.equation and jaxprs.is_backward(user.equation) != jaxprs.is_backward(seed.equation):
                continue  # The norm's own gradient scales the row too, but without its centring.
            if has_root and user.name in ("mul", "div"):
                for var in user.variables:
                    if var not in step.outputs and not sources.isdisjoint(_same_size_sources(graph, var)):
                        return user, var
            if _passes_rows(user):
                seen.add(user)
                pending.append((user, has_root or user.name == "log" or _exponent(graph, user) in (0.5, -0.5)))
    return None


def _uncentered(graph: Graph, var: Var) -> tuple[Var, bool]:
    """The row before its widening and its centring, and whether it is centred."""
    center = False
    while (step := graph.producer.get(var)) and not isinstance(step.inputs[0] if step.inputs else Literal, Literal):
        if step.name == "sub" and not center and step.inputs[0].aval.size == var.aval.size:
            above = graph.ancestors(
                graph.producers(step)[-1:], lambda s: s.outputs[0].aval.size != step.outputs[0].aval.size or s.is_view
            )
            center = any(s.name == "reduce_sum" for s in above)
            if not center and _constant(graph, step.inputs[1]) != 0:
                break
        elif not (step.is_view or step.name == "transpose") or step.inputs[0].aval.size != var.aval.size:
            break
        var = step.inputs[0]
    return var, center


def _norm_at(graph: Graph, step: Step) -> Norm | None:
    if step.name == OWN_NORM:
        op = step.params["op"]
        return Norm(step, step, step.inputs[0], op.spec.axes, "rms_norm" not in op.region.name)
    if step.name != "reduce_sum" or not step.variables or (squared := _squared(graph, step.inputs[0])) is None:
        return None
    if found := _scaling(graph, step, squared):
        x, center = _uncentered(graph, found[1])
        return Norm(step, found[0], x, tuple(sorted(step.params["axes"])), center)
    return None


def norms(graph: Graph) -> list[Norm]:
    return [norm for step in in_order(graph.steps) if (norm := _norm_at(graph, step)) and norm.x.aval.size]
