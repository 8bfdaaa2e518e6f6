"""Rewrites a program with its regions fused, and records what became of each norm."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from fusednorm.kernels.compat import jaxprs
from fusednorm.kernels.fusion import building, finding, gains, growing, trimming, windows
from fusednorm.kernels.fusion.finding import DIFFERENTIATED, Norm
from fusednorm.kernels.fusion.frames import Frame
from fusednorm.kernels.fusion.graph import OWN_NORM, REARRANGEMENTS, Graph, Step, in_order
from fusednorm.kernels.fusion.growing import Patch
from fusednorm.kernels.fusion.replacing import Replacement
from fusednorm.kernels.ir.spec import Spec


@dataclasses.dataclass(frozen=True)
class FoundNorm:
    name: str  # The module path, or else the source line.
    shape: tuple[int, ...]
    dtype: np.dtype
    fused: bool  # Whether it runs as a kernel in training.
    reason: str  # Why it was left to XLA, in training or else in inference, and what would change that.
    kind: str = "rms_norm"
    neighbours: tuple[str, ...] = ()
    fused_in_inference: bool = False


@dataclasses.dataclass(frozen=True)
class _Place:
    path: tuple[str, ...] = ()
    obstacle: str | None = None


class Rewriter:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._equations: dict[Any, Any] = {}
        self.found: list[FoundNorm] = []

    def rewritten(self, jaxpr: Any, place: _Place = _Place()) -> Any:
        """The same object if nothing in it is fused."""
        graph, changed = Graph(jaxpr), False
        norms = {norm.seed: norm for norm in finding.norms(graph)}
        done: dict[Step, FoundNorm] = {}
        for step in in_order(graph.steps - {graph.end}):
            if step in norms:
                if step not in done:
                    changed |= self._fuse(graph, norms[step], list(norms.values()), place, done)
                self.found.append(done[step])
            else:
                changed |= self._rewrite_inside(step, place)
        return graph.as_jaxpr() if changed else jaxpr

    def _rewrite_inside(self, step: Step, place: _Place) -> bool:
        if step.is_elementwise:
            return False
        obstacle = finding.obstacle(step) or place.obstacle
        if step.name not in jaxprs.PLAIN_CALLS:
            obstacle = f"it is inside a {step.name.removesuffix('_call')}; apply fuse to the function in there"
        inner, old = _Place((*place.path, *finding.path_of(step)), obstacle), step.params
        if (params := jaxprs.with_inner(old, lambda jaxpr: self.rewritten(jaxpr, inner))) is not old:
            step.equation = step.equation.replace(params=params)
        return params is not old

    def _may_join(self, step: Step) -> bool:
        """A norm of ours that forces an implementation keeps it."""
        if step.name != OWN_NORM:
            return True
        op, spec = step.params["op"], self._spec
        forced = op.spec.implementation or ("triton" if op.spec.interpret else None)
        is_free = forced is None or (forced == "triton" and spec.needs_kernel and op.spec.interpret == spec.interpret)
        dtypes = {t.dtype.name for t in op.operands + op.results}
        return bool(op.region.plain) and is_free and not op.spec.differentiated and dtypes <= set(gains.PLAIN_DTYPES)

    def _region(self, graph: Graph, norm: Norm) -> tuple[Patch, building.Formulas] | None:
        """Where no pieces fit, it tries again without the rearrangements before the norm, and then without any."""
        rules: list[Callable[[Step, bool], bool]] = [
            lambda step, follows: True,
            lambda step, follows: follows or not _rearranges(step),
            lambda step, follows: not _rearranges(step),
        ]
        frame = Frame(norm.shape, norm.axes)
        for rule in rules:
            allows = lambda step, follows: self._may_join(step) and rule(step, follows)  # noqa: B023, E731
            largest = growing.grow(graph, norm, frame, allows)
            if largest is None and frame.is_elastic:  # Any transpose that the norm itself doesn't need is XLA's.
                largest = growing.grow(graph, norm, dataclasses.replace(frame, permutes=True), allows)
            if largest is None:
                return None
            patch = windows.with_stacking_axes(trimming.trimmed(largest))
            if formulas := building.formulas(patch, trimming.stored(patch)):
                return patch, formulas
        return None

    def _fuse(self, graph: Graph, norm: Norm, norms: list[Norm], place: _Place, done: dict[Step, FoundNorm]) -> bool:
        def record(each: Norm, reason: str | None, **fields: Any) -> None:
            name = "/".join((*place.path, *finding.path_of(each.seed))) or finding.source_line(each.seed)
            fields.setdefault("fused", False)
            about = name, each.given_shape, each.x.aval.dtype
            done[each.seed] = FoundNorm(*about, reason=reason or "", kind=each.kind, **fields)

        def leave(reason: str) -> bool:
            if norm.seed.name == OWN_NORM and reason != DIFFERENTIATED:  # It is a kernel by itself.
                in_training, in_inference = gains.of_own_norm(norm.seed)
                record(norm, in_training or in_inference, fused=not in_training, fused_in_inference=not in_inference)
            else:
                record(norm, reason)
            return False

        obstacle = finding.obstacle(norm.seed) or place.obstacle
        if reason := obstacle or gains.obstacle(norm, self._spec):
            return leave(reason)
        if norm.seed not in graph.steps or not self._may_join(norm.seed) or not (found := self._region(graph, norm)):
            return leave("something between its sum and its scaling is not arithmetic along the row")
        patch, formulas = found
        if not formulas.inputs:
            return leave("it is a constant")
        inside = [each for each in norms if each.scaling in patch.steps and each.seed in patch.steps]
        before, after = gains.neighbours(patch, inside)
        name = "_".join([*before, *(each.kind for each in inside), *after])
        replacement = Replacement(patch, formulas, name, self._spec)
        is_alone = not replacement.handed_back and all(step.is_reshape for step in patch.steps - {norm.seed})
        if norm.seed.name == OWN_NORM and is_alone and not self._spec.needs_kernel:
            return leave("it has no neighbours")
        in_training, in_inference = gains.of_region(replacement)
        if in_training:
            return leave(in_training)
        if (key := (replacement.key, not in_inference)) not in self._equations:
            try:
                self._equations[key] = replacement.equation(not in_inference)
            except Exception as error:
                return leave(f"its arrays' types don't suit a kernel ({str(error).splitlines()[0]})")
        equation = self._equations[key].replace(source_info=norm.seed.equation.source_info)
        outputs = [*replacement.stored, *replacement.handed_back]
        graph.replace(equation, replacement.inputs, outputs, replacement.users, norm.seed)
        for each in inside:
            record(each, in_inference, fused=True, neighbours=(*before, *after), fused_in_inference=not in_inference)
        return True


def _rearranges(step: Step) -> bool:
    return step.name in REARRANGEMENTS
