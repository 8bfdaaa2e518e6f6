"""`time`, for a norm or a neighbourhood alone: each phase, beside Flax, peers and a copy."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import NamedTuple

import jax

from fusednorm.bench import accuracy
from fusednorm.bench.accuracy import Error, paths, periodic
from fusednorm.bench.output import results
from fusednorm.bench.output.results import OURS, Row
from fusednorm.bench.timing import measure
from fusednorm.bench.timing.budget import OUT_OF_TIME, Budget
from fusednorm.bench.timing.machine import Machine
from fusednorm.bench.timing.measure import Runner
from fusednorm.bench.workloads import contestants, selection, shapes, sites, torch_peers
from fusednorm.bench.workloads.contestants import Entry, UnavailableError
from fusednorm.bench.workloads.selection import Selection, Subject, Workload
from fusednorm.bench.workloads.sites import Site
from fusednorm.kernels import backends
from fusednorm.kernels.ir import device
from fusednorm.kernels.ir.operands import Arrays

BASELINES = ("copy", "flax")
PEERS = ("tokamax", "liger", "torch")
# Others round where they like. This bound only makes sure that they compute the same function.
_PEER_BOUND = 5e-2
# Of a workload's time. The rest is for the last contestant's overrun, XLA's compiler and the timing itself.
_ENTERING_SHARE = 0.5
_ON_CPU = ("Llama 3 8B", "GPT-2", "Llama 3 8B, residual", "AlphaFold 3 pairs, axis 0", "Flux, per sample")
# At ten times this, XLA's temporaries stay under the 32 MiB from which glibc maps fresh pages on every call.
_CPU_ELEMENTS = 2**17


class Contestant(NamedTuple):
    name: str
    subject: Subject  # In its mode.


def _resized(workload: Workload, elements: int, factor: int = 1) -> Workload:
    case = workload.case
    smaller = selection.case_of(selection.operation(case), elements // case.width // 4 * 4 * factor, case.width)
    return Workload("", dataclasses.replace(case, shape=smaller.shape, param_shape=smaller.param_shape))


def workloads(chosen: Selection, machine: Machine, short: bool = False) -> list[Workload]:
    """The workloads to time. A CPU gets a few small ones, with plain norms also in f32 and at ten times the rows."""
    if machine.gpu or chosen.shapes:
        return chosen.workloads(shapes.HEADLINE if short else shapes.WORKLOADS)
    few = shapes.HEADLINE if short else {name: shapes.WORKLOADS[name] for name in _ON_CPU}
    both_dtypes = dataclasses.replace(chosen, dtypes=chosen.dtypes or ("float32", "bfloat16"))
    plain = [w for w in both_dtypes.workloads(few) if w.name in shapes.PLAIN]
    fused = [w for w in chosen.workloads(few) if w.name not in shapes.PLAIN]
    grown = [_resized(workload, _CPU_ELEMENTS, factor) for workload in plain for factor in (1, 10)]
    return grown + [_resized(workload, _CPU_ELEMENTS) for workload in fused]


def _contestants(subject: Subject, chosen: Selection, machine: Machine) -> list[Contestant]:
    """The field, most wanted first, since time may run out: our first mode, the peers, then our other modes."""
    if isinstance(subject, Site):
        return [Contestant(name, subject) for name in (*BASELINES, *chosen.in_models)]
    names = chosen.implementations or ((*backends.BACKENDS, *PEERS) if machine.gpu else ("xla",))
    cases = chosen.in_modes(subject.case, selection.ALL_MODES if machine.gpu else ("default",))
    modes = [Workload(subject.name, case) for case in cases]
    ours = [Contestant(name, mode) for mode in modes for name in names if name in OURS]
    peers = [Contestant(name, subject) for name in PEERS if name in names]
    rest = sorted(ours + peers, key=lambda c: c.name not in PEERS and c.subject != modes[0])
    return [Contestant(name, subject) for name in BASELINES] + rest


def _is_essential(contestant: Contestant, field: Sequence[Contestant]) -> bool:
    """Whether it is a baseline, or one of our back ends in its first mode."""
    return contestant.name not in PEERS and contestant == next(c for c in field if c.name == contestant.name)


def _enter_other(name: str, subject: Subject, inputs: Sequence[Arrays], pool: Executor) -> Entry:
    if name == "copy":
        return contestants.enter_copy(subject.least_bytes(), len(inputs) - 1, pool)
    if isinstance(subject, Site):
        return contestants.enter(subject.unfused(), inputs, pool, contestants.saving_sums(subject.unfused()))
    case = subject.case
    if name in ("flax", "tokamax"):
        inputs = [contestants.with_vectors(case, values) for values in inputs]
    match name:
        case "flax":
            for_backward = contestants.flax_forward(case, save_sums=True)
            return contestants.enter(contestants.flax_forward(case), inputs, pool, for_backward)
        case "tokamax":
            return contestants.enter(contestants.tokamax_forward(case), inputs, pool)
        case "torch":
            return torch_peers.enter(torch_peers.compiled_forward(case), inputs)
    return torch_peers.enter(torch_peers.liger_forward(case), inputs)


def _enter(contestant: Contestant, inputs: Sequence[Arrays], machine: Machine, pool: Executor) -> Entry:
    name, subject = contestant
    if name not in OURS:
        return _enter_other(name, subject, inputs, pool)
    if machine.gpu is None and name in backends.BACKENDS:
        raise UnavailableError("its kernels need a GPU, and the interpreter's speed means nothing")
    if reason := subject.obstacle(name, machine.gpu or device.INTERPRETED):
        raise UnavailableError(reason)
    forward = subject.forward(**selection.backend_options(name, machine.interpret))
    # `fuse` does not change what a forward saves, so its backward needs the same help as Flax's.
    is_as_written = isinstance(subject, Site) and not subject.place.by_hand
    return contestants.enter(forward, inputs, pool, contestants.saving_sums(forward) if is_as_written else None)


def _checked(contestant: Contestant, runner: Runner, inputs: periodic.Inputs | sites.Inputs) -> Row:
    outputs = runner.outputs()
    name, subject = contestant
    if name == "copy":
        return results.ok()
    if isinstance(subject, Site):
        errors, is_ours = inputs.errors(outputs), paths.has_kernel(runner.path)
    elif is_ours := name in OURS:
        assert isinstance(inputs, periodic.Inputs)
        errors = inputs.errors(outputs, subject.case)
    else:
        parameter_shape = subject.case.types["scale"][0]
        outputs |= {key: outputs[key].reshape(parameter_shape) for key in ("dscale", "dbias") if key in outputs}
        errors = inputs.errors(outputs)
    loose = {key: Error(error.value, max(error.bound, _PEER_BOUND)) for key, error in errors.items()}
    path = {"path": runner.path} if isinstance(subject, Site) else {}
    return accuracy.verdict(errors if is_ours else loose) | path


def _outcomes(field: Sequence[Contestant], machine: Machine, share: Budget) -> measure.Outcomes:
    subject = field[0].subject
    least, inputs = subject.least_bytes(), subject.inputs()
    racing_seconds = min(share.left / 20, 2)
    sets = inputs.for_timing(contestants.rotation(subject.structs(), machine))
    entries: dict[Contestant, Entry] = {}
    absent: dict[Contestant, Row] = {}
    entering = share.share(_ENTERING_SHARE)
    with ThreadPoolExecutor() as pool:  # It ends before any timing starts, as XLA's autotuner runs kernels too.
        for contestant in field:
            try:
                if entering.spent and not _is_essential(contestant, field):
                    raise UnavailableError(OUT_OF_TIME)
                entries[contestant] = _enter(contestant, sets, machine, pool)
            except UnavailableError as reason:
                absent[contestant] = results.skipped(str(reason))
            except Exception as error:
                absent[contestant] = results.failed(error)
                machine.raise_if_lost(f"{contestant.name} on {subject}")

    for phase in subject.phases:
        runners, outcomes = {}, dict(absent)
        for contestant, entry in entries.items():
            try:
                runners[contestant] = entry(phase)
                outcomes[contestant] = _checked(contestant, runners[contestant], inputs)
                outcomes[contestant] |= measure.work_done(runners[contestant], least[phase], machine)
            except Exception as error:
                outcomes[contestant] = results.failed(error)
                machine.raise_if_lost(f"{contestant.name} on {subject}")
        runners = {key: runner for key, runner in runners.items() if outcomes[key]["status"] == "ok"}
        timed = measure.race(runners, least[phase], machine, racing_seconds)
        yield phase, {key: outcome | timed.get(key, {}) for key, outcome in outcomes.items()}


def rows(subject: Subject, chosen: Selection, machine: Machine, share: Budget) -> Iterator[list[Row]]:
    """The rows of each phase in turn."""
    field, least = _contestants(subject, chosen, machine), subject.least_bytes()

    def described(phase: str, outcomes: dict[Contestant, Row]) -> list[Row]:
        roof, flax = (outcomes[baseline].get("microseconds") for baseline in field[: len(BASELINES)])
        found = []
        for contestant in field:
            row = {"kind": f"{subject.kind_prefix}time", **subject.fields(), "phase": phase}
            row |= {"implementation": contestant.name, "mode": contestant.subject.mode, "bytes": least[phase]}
            row |= outcomes[contestant]
            if own := row.get("microseconds"):
                row["gb_per_s"] = least[phase] / own / 1e3
                row |= {"roof_share": roof and roof / own, "speedup": flax and flax / own}
            found.append(row)
        return found

    reason = OUT_OF_TIME if share.spent else subject.misfit or machine.too_large(subject.timing_bytes())
    with jax.enable_x64(subject.uses_f64):
        found = _outcomes(field, machine, share)
        yield from itertools.starmap(described, measure.every_phase(found, subject.phases, field, reason))
    torch_peers.release_memory()
