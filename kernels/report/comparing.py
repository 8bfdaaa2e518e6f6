"""Compiles a function with and without `fuse`, for inference and for training, and gathers the report."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from rich.console import Console

from fusednorm.kernels import compat
from fusednorm.kernels.backends.triton import support
from fusednorm.kernels.fuse import records
from fusednorm.kernels.fuse.reasons import Reason
from fusednorm.kernels.hlo import traffic
from fusednorm.kernels.hlo.program import Program
from fusednorm.kernels.ir import gpus
from fusednorm.kernels.ir.device import Gpu
from fusednorm.kernels.ir.spec import Spec
from fusednorm.kernels.offline import NoGpuCompilerError, attention
from fusednorm.kernels.report import figures, listing, measuring, targets
from fusednorm.kernels.report.figures import Comparison, Counts, Shares
from fusednorm.kernels.report.findings import Report
from fusednorm.kernels.report.listing.tagging import Tagging
from fusednorm.kernels.report.traced import UsersCall

_NO_TRAINING = "Training is not counted, because"


def _cannot_compile(fault: str) -> NoGpuCompilerError:
    return NoGpuCompilerError(f"report must compile the kernels, but can't. {fault}")


class _Comparer:
    def __init__(self, call: UsersCall, target: targets.Target, spec: Spec, say: Callable[[str], None]) -> None:
        """`say` shows what it is doing."""
        self._target, self._arrays, self._say = target, call.arrays, say
        with contextlib.nullcontext() if target.can_run else attention.standing_in():
            traced = call.traced()
        self._shardings, self._donated, self.is_step = traced.shardings(call.arrays), traced.donated, traced.is_step
        tagging = Tagging(traced.jaxpr)
        self.norms = tagging.norms
        self._before = self._after = dataclasses.replace(traced, jaxpr=tagging.jaxpr)
        if compat.HAS_HOOK:
            self._before = self._before.marked(spec, is_fused=False)
            self._after = self._after.marked(spec, is_fused=True)
        if self.norms and (fault := support.fault_on(target.gpu)):  # The report would blame the model for it.
            raise _cannot_compile(fault)
        self.assumptions: list[str] = []
        self.fates: dict[str, listing.Fates] = {}  # By phase.
        self.devices = 1

    def inference(self) -> Comparison:
        """Compares the program as it is. It also finds how the results are sharded, which `training` needs."""
        phase = "step" if self.is_step else "inference"
        comparison, compiled = self._compare(phase, self._before.jaxpr, self._after.jaxpr, self._shardings)
        self._result_shardings = compiled[0].output_shardings
        shardings = jax.tree.leaves((compiled[0].input_shardings, self._result_shardings))
        self.devices = max((sharding.num_devices for sharding in shardings), default=1)
        compared = slice(None if self.is_step else self._before.results)
        return self._with_times(phase, comparison, compiled, lambda: self._arrays, compared)

    def training(self) -> Comparison | None:
        before, outputs = self._before, self._before.jaxpr.out_avals
        if not before.can_train:
            self.assumptions.append(f"{_NO_TRAINING} it needs a floating argument, such as the parameters, and result.")
            return None
        self._say("differentiating")
        try:
            step = before.training()
        except (ValueError, TypeError, NotImplementedError) as error:
            self.assumptions.append(f"{_NO_TRAINING} JAX can't differentiate it: {str(error).split('. ')[0].strip()}.")
            return None
        shardings = [*self._shardings, *(self._result_shardings[index] for index in before.cotangents)]
        fused_step = step if self._after is before else self._after.training()
        comparison, compiled = self._compare("training", step, fused_step, shardings)

        def arrays() -> list[Any]:
            return self._arrays + [measuring.cotangent(outputs[index], index) for index in before.cotangents]

        return self._with_times("training", comparison, compiled, arrays, slice(len(outputs), None))

    def _with_times(
        self, phase: str, comparison: Comparison, compiled: Sequence[Any], arrays: Callable[[], list], compared: slice
    ) -> Comparison:
        if not self._target.can_run:
            return comparison
        self._say(f"{phase}: timing both versions")
        return dataclasses.replace(comparison, measured=measuring.measure(compiled, arrays(), compared, self._donated))

    def _compare(self, phase: str, plain: Any, fused: Any, shardings: list[Any]) -> tuple[Comparison, list[Any]]:
        gpu = self._target.gpu
        self._say(f"{phase}: compiling without fuse")
        first = self._target.compile(plain, shardings, self._donated)
        self._say(f"{phase}: compiling with fuse")
        second = first if fused is plain else self._target.compile(fused, shardings, self._donated)
        self._say(f"{phase}: counting")
        program, before, after = Program.of(second), traffic.count(first), traffic.count(second)
        if fault := records.read_fault(program):
            raise _cannot_compile(fault)
        self.assumptions += [*before.assumptions, *after.assumptions]
        decided = records.read(program)
        self.fates[phase] = listing.Fates(decided, after.launches)
        comparison = Comparison(
            Counts.of(before, gpu),
            Counts.of(after, gpu),
            shares=Shares.of(before, gpu),
            costliest=figures.costliest(after, gpu),
            other_merges=tuple(listing.other_merges(decided, self.norms)),
        )
        return comparison, [first, second]


def compare(name: str, function: Callable[..., Any], args: tuple, gpu: Gpu | None, spec: Spec) -> Report:
    with Console(stderr=True).status("report: tracing") as status:  # It shows only on a terminal.
        call = UsersCall(function, args)
        target = targets.choose(gpu, call.arrays)
        comparer = _Comparer(call, target, spec, lambda work: status.update(f"report: {work}"))
        inference, in_training = comparer.inference(), None if comparer.is_step else comparer.training()
    fates = comparer.fates.get("inference"), comparer.fates.get("step") or comparer.fates.get("training")
    norms = [listing.found_norm(norm, *fates) for norm in comparer.norms]
    assumptions = list(dict.fromkeys(comparer.assumptions))
    if not compat.HAS_HOOK:
        assumptions.append(f"Nothing changes, because {Reason.OLD_JAX.value}, and this is {jax.__version__}.")
    if (sheet := gpus.datasheet(target.gpu)) is None:
        assumptions.append("There is no estimate of the time, because this GPU's speeds are not known.")
    elif sheet.gpu.name != target.gpu.name:
        assumptions.append(f"The estimate takes the speeds of an {sheet.gpu.name}.")
    return Report(name, target.gpu.name, comparer.devices, norms, inference, in_training, assumptions, comparer.is_step)
