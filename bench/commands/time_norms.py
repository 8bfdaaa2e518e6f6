"""`time`, for the norms alone: the forward, the backward and the training step, beside Flax, peers and a copy."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fusednorm.bench import accuracy
from fusednorm.bench.accuracy import Case, Error, periodic
from fusednorm.bench.output import results
from fusednorm.bench.output.results import OURS, Row
from fusednorm.bench.timing import measure
from fusednorm.bench.timing.budget import OUT_OF_TIME, Budget
from fusednorm.bench.timing.machine import Machine
from fusednorm.bench.timing.measure import Runner
from fusednorm.bench.workloads import contestants, selection, shapes, torch_peers
from fusednorm.bench.workloads.contestants import PHASES, Entry, UnavailableError
from fusednorm.bench.workloads.selection import Selection, Workload
from fusednorm.kernels.ops.operands import Arrays
from fusednorm.kernels.rules import backends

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
    case: Case  # In its mode.


def _resized(workload: Workload, elements: int, factor: int = 1) -> Workload:
    case = workload.case
    smaller = selection.case_of(selection.operation(case), elements // case.width // 4 * 4 * factor, case.width)
    return Workload("", dataclasses.replace(case, shape=smaller.shape, param_shape=smaller.param_shape))


def workloads(chosen: Selection, machine: Machine, short: bool = False) -> list[Workload]:
    """A CPU gets fewer and smaller ones. Its plain norms come in f32 too, and at ten times the rows."""
    if machine.gpu or chosen.shapes:
        return chosen.workloads(shapes.HEADLINE if short else shapes.WORKLOADS)
    few = shapes.HEADLINE if short else {name: shapes.WORKLOADS[name] for name in _ON_CPU}
    both_dtypes = dataclasses.replace(chosen, dtypes=chosen.dtypes or ("float32", "bfloat16"))
    plain = [w for w in both_dtypes.workloads(few) if w.name in shapes.PLAIN]
    fused = [w for w in chosen.workloads(few) if w.name not in shapes.PLAIN]
    grown = [_resized(workload, _CPU_ELEMENTS, factor) for workload in plain for factor in (1, 10)]
    return grown + [_resized(workload, _CPU_ELEMENTS) for workload in fused]


def _contestants(case: Case, chosen: Selection, machine: Machine) -> list[Contestant]:
    """The most wanted first, since time may run out: our first mode, the peers, and then our other modes."""
    names = chosen.implementations or ((*backends.BACKENDS, *PEERS) if machine.gpu else ("xla",))
    modes = chosen.in_modes(case, selection.ALL_MODES if machine.gpu else ("default",))
    ours = [Contestant(name, mode) for mode in modes for name in names if name in OURS]
    peers = [Contestant(name, case) for name in PEERS if name in names]
    rest = sorted(ours + peers, key=lambda c: c.name not in PEERS and c.case != modes[0])
    return [Contestant(name, case) for name in BASELINES] + rest


def _is_essential(contestant: Contestant, field: Sequence[Contestant]) -> bool:
    """The baselines, and each of our back ends in its first mode."""
    return contestant.name not in PEERS and contestant == next(c for c in field if c.name == contestant.name)


def _enter(contestant: Contestant, inputs: Sequence[Arrays], machine: Machine, pool: Executor) -> Entry:
    name, case = contestant
    if name in ("flax", "tokamax"):
        inputs = [contestants.with_vectors(case, values) for values in inputs]
    match name:
        case "copy":
            return contestants.enter_copy(case, len(inputs) - 1, pool)
        case "flax":
            for_backward = contestants.flax_forward(case, save_sums=True)
            return contestants.enter(contestants.flax_forward(case), inputs, pool, for_backward)
        case "tokamax":
            return contestants.enter(contestants.tokamax_forward(case), inputs, pool)
        case "torch":
            return torch_peers.enter(torch_peers.compiled_forward(case), inputs)
        case "liger":
            return torch_peers.enter(torch_peers.liger_forward(case), inputs)
    if machine.gpu is None and name in backends.BACKENDS:
        raise UnavailableError("its kernels need a GPU, and the interpreter's speed means nothing")
    if machine.gpu and (reason := selection.obstacle(name, case, machine.gpu)):
        raise UnavailableError(reason)
    return contestants.enter(accuracy.forward(case, **selection.backend_options(name, machine.interpret)), inputs, pool)


def _checked(contestant: Contestant, runner: Runner, inputs: periodic.Inputs) -> Row:
    outputs = runner.outputs()
    if contestant.name == "copy":
        return results.ok()
    if contestant.name in OURS:
        return accuracy.verdict(inputs.errors(outputs, contestant.case))
    parameter_shape = contestant.case.types["scale"][0]
    outputs |= {name: outputs[name].reshape(parameter_shape) for name in ("dscale", "dbias") if name in outputs}
    return accuracy.verdict({name: Error(error.value, _PEER_BOUND) for name, error in inputs.errors(outputs).items()})


def _outcomes(field: Sequence[Contestant], machine: Machine, share: Budget) -> measure.Outcomes:
    case, least = field[0].case, shapes.least_bytes(field[0].case)
    racing_seconds = min(share.left / 20, 2)
    inputs = periodic.Inputs(case)
    sets = inputs.for_timing(measure.copies(math.prod(case.shape) * jnp.dtype(case.dtype).itemsize, machine))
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
                machine.raise_if_lost(f"{contestant.name} on {case}")

    for phase in PHASES:
        runners, outcomes = {}, dict(absent)
        for contestant, entry in entries.items():
            try:
                runners[contestant] = entry(phase)
                outcomes[contestant] = _checked(contestant, runners[contestant], inputs)
                outcomes[contestant] |= measure.work_done(runners[contestant], least[phase], machine)
            except Exception as error:
                outcomes[contestant] = results.failed(error)
                machine.raise_if_lost(f"{contestant.name} on {case}")
        runners = {key: runner for key, runner in runners.items() if outcomes[key]["status"] == "ok"}
        timed = measure.race(runners, least[phase], machine, racing_seconds)
        yield phase, {key: outcome | timed.get(key, {}) for key, outcome in outcomes.items()}


def rows(workload: Workload, chosen: Selection, machine: Machine, share: Budget) -> Iterator[list[Row]]:
    """Those of each phase in turn."""
    field, least = _contestants(workload.case, chosen, machine), shapes.least_bytes(workload.case)

    def described(phase: str, outcomes: dict[Contestant, Row]) -> list[Row]:
        roof, flax = (outcomes[baseline].get("microseconds") for baseline in field[: len(BASELINES)])
        found = []
        for contestant in field:
            row = {"kind": "time", **workload.fields(), "phase": phase, "implementation": contestant.name}
            row |= {"mode": selection.mode(contestant.case), "bytes": least[phase], **outcomes[contestant]}
            if own := row.get("microseconds"):
                row["gb_per_s"] = least[phase] / own / 1e3
                row |= {"roof_share": roof and roof / own, "speedup": flax and flax / own}
            found.append(row)
        return found

    # The inputs and outputs, the copy's own, and as much again for temporaries.
    reason = OUT_OF_TIME if share.spent else machine.too_large(3 * least["training"])
    with jax.enable_x64(workload.case.uses_f64):
        found = _outcomes(field, machine, share)
        yield from itertools.starmap(described, measure.every_phase(found, PHASES, field, reason))
    torch_peers.release_memory()
