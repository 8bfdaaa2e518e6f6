"""Compiles a function with and without `fuse`, for inference and for training, and gathers the report."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from fusednorm.kernels.backends.triton import support
from fusednorm.kernels.compat import jaxprs
from fusednorm.kernels.fuse import marking
from fusednorm.kernels.fusion.rewriting import FoundNorm
from fusednorm.kernels.hlo import traffic
from fusednorm.kernels.ir.device import Gpu
from fusednorm.kernels.ir.spec import Spec
from fusednorm.kernels.offline import attention
from fusednorm.kernels.report import estimate, fallbacks, listing, measuring, program, targets
from fusednorm.kernels.report.figures import Comparison, Counts, Shares
from fusednorm.kernels.report.findings import Report
from fusednorm.kernels.report.program import Call, Program

_NO_TRAINING = "Training is not counted, because"


def _updated(old: FoundNorm, new: FoundNorm, field: str) -> FoundNorm:
    """Inference comes first. Training's reason counts for more, and its neighbours come in the program's order too."""
    if field == "fused_in_inference":
        return dataclasses.replace(new, fused=False, fused_in_inference=new.fused)
    neighbours = max(new.neighbours, old.neighbours, key=len)
    return dataclasses.replace(old, fused=new.fused, neighbours=neighbours, reason=new.reason or old.reason)


class _Comparer:
    def __init__(self, call: Call, target: targets.Target, spec: Spec) -> None:
        self._target, self._arrays = target, call.arrays
        self._is_merged = marking.can_mark(spec)
        with contextlib.nullcontext() if target.can_run else attention.standing_in():
            traced = call.traced()
        given, donated = jaxprs.jit_options(traced.jaxpr)
        self._shardings = [given.get(index, getattr(each, "sharding", None)) for index, each in enumerate(call.arrays)]
        self._donated = sorted(donated)
        with jax.default_device(target.device), fallbacks.recorded():
            self._listing = listing.Listing(traced.jaxpr)
            tagged = dataclasses.replace(traced, jaxpr=self._listing.jaxpr)
            self._before = tagged.marked(dataclasses.replace(spec, implementation="xla", interpret=False))
            self._after, self.norms = (
                (tagged.marked(spec), self._listing.norms) if self._is_merged else self._rewritten(traced, spec)
            )
        if self._is_merged and self.norms and (fault := support.fault_on(target.gpu)):  # A cache hit would hide it.
            raise fallbacks.cannot_compile(fault)
        self.is_step = bool(donated) or self._listing.has_backward
        self.assumptions: list[str] = []
        self.devices = 1

    def _rewritten(self, traced: Program, spec: Spec) -> tuple[Program, list[FoundNorm]]:
        after, found = traced.fused(spec)
        pairs = zip(itertools.compress(found, self._listing.is_listed), self._listing.norms, strict=True)
        return after, [dataclasses.replace(norm, name=listed.name) for norm, listed in pairs]

    def inference(self) -> Comparison:
        """Of the program as it is."""
        both = self._before.jaxpr, self._after.jaxpr
        comparison, compiled = self._compare(both, self._shardings, "fused_in_inference")
        if self.is_step:
            self.norms = [dataclasses.replace(norm, fused=norm.fused_in_inference) for norm in self.norms]
        self._result_shardings = compiled[0].output_shardings
        shardings = jax.tree.leaves((compiled[0].input_shardings, self._result_shardings))
        self.devices = max((sharding.num_devices for sharding in shardings), default=1)
        if not self._target.can_run:
            return comparison
        measured = measuring.measure(
            compiled, self._arrays, slice(None if self.is_step else self._before.results), self._donated
        )
        return dataclasses.replace(comparison, measured=measured)

    def training(self) -> Comparison | None:
        """After `inference`, which finds how the results are sharded."""
        before = self._before
        if not (before.cotangents and program.floating(before.jaxpr.in_avals)):
            self.assumptions.append(f"{_NO_TRAINING} it needs a floating argument, such as the parameters, and result.")
            return None
        try:
            with jax.default_device(self._target.device):
                step = before.training()
        except (ValueError, TypeError, NotImplementedError) as error:
            self.assumptions.append(f"{_NO_TRAINING} JAX can't differentiate it: {str(error).split('. ')[0].strip()}.")
            return None
        with jax.default_device(self._target.device):
            fused_step = self._after.training()
        shardings = [*self._shardings, *(self._result_shardings[index] for index in before.cotangents)]
        comparison, compiled = self._compare((step, fused_step), shardings, "fused")
        if not self._target.can_run:
            return comparison
        cotangents = [measuring.cotangent(before.jaxpr.out_avals[index], index) for index in before.cotangents]
        measured = measuring.measure(compiled, self._arrays + cotangents, slice(len(before.jaxpr.out_avals), None))
        return dataclasses.replace(comparison, measured=measured)

    def _compare(self, both: Sequence[Any], shardings: list[Any], field: str) -> tuple[Comparison, list[Any]]:
        compiled = [self._target.compile(both[0], shardings, self._donated)]
        with fallbacks.recorded() as left:
            compiled.append(self._target.compile(both[1], shardings, self._donated))
        counted = list(map(traffic.count, compiled))
        before, after = (Counts.of(each, self._target.gpu) for each in counted)
        self.assumptions += [*counted[0].assumptions, *counted[1].assumptions]
        if self._is_merged:
            found = self._listing.as_compiled(compiled[1].as_text() or "")
            self.norms = [
                _updated(old, fallbacks.explained(new, left), field) for old, new in zip(self.norms, found, strict=True)
            ]
        else:
            norms = [fallbacks.corrected(norm, field, left, len(counted[1].kernels)) for norm in self.norms]
            self.assumptions += [fallbacks.AMBIGUOUS] * bool(counted[1].kernels and norms != self.norms)
            self.norms = norms
        return Comparison(before, after, shares=Shares.of(counted[0], self._target.gpu)), compiled


def compare(name: str, function: Callable[..., Any], args: tuple, gpu: Gpu | None, spec: Spec) -> Report:
    call = Call(function, args)
    target = targets.choose(gpu, call.arrays)
    comparer = _Comparer(call, target, spec)
    inference, training = comparer.inference(), None if comparer.is_step else comparer.training()
    assumptions = list(dict.fromkeys(comparer.assumptions))
    if (sheet := estimate.datasheet(target.gpu)) is None:
        assumptions.append("There is no estimate of the time, because this GPU's speeds are not known.")
    elif sheet.gpu.name != target.gpu.name:
        assumptions.append(f"The estimate takes the speeds of an {sheet.gpu.name}.")
    return Report(
        name, target.gpu.name, comparer.devices, comparer.norms, inference, training, assumptions, comparer.is_step
    )
