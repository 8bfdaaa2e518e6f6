"""Compiles contestants side by side, and times them against each other."""

import functools
import math
import random
import statistics
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from fusednorm.bench.output import results
from fusednorm.bench.output.results import Row
from fusednorm.bench.timing.budget import Budget
from fusednorm.bench.timing.machine import DeviceLostError, Machine
from fusednorm.kernels.hlo import traffic
from fusednorm.kernels.tuner import timers

Key = TypeVar("Key", bound=Hashable)
Outcomes = Iterator[tuple[str, dict[Any, Row]]]  # Of each phase, by contestant.

_MOST_CALLS = 32  # In a sample. Inputs too small to fill the rotation rely on the flush before it.
_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 101
_LONGEST_NAME = 80  # Of a kernel. PyTorch's mangled ones run to several lines.


class Runner(NamedTuple):
    """One contestant, ready to run one phase."""

    # One for each set of inputs: the first to check, and the rest to time. They needn't wait for their results.
    calls: Sequence[Callable[[], Any]]
    wait: Callable[[Any], object] = jax.block_until_ready
    as_jax: Callable[[Any], Any] = lambda outputs: outputs
    program: jax.stages.Compiled | None = None
    path: str = ""  # The back ends that its norms took.

    def outputs(self) -> Any:
        return jax.block_until_ready(self.as_jax(self.calls[0]()))


def compile_later(
    pool: Executor, function: Callable[..., Any], *arguments: Any, for_timing: bool = True
) -> Future[jax.stages.Compiled]:
    """Lowers now, in this thread's contexts, and leaves XLA's part to the pool. The future holds either's error."""
    try:
        # A new function, because JAX would reuse an earlier lowering, whatever plan is in force now.
        lowered = jax.jit(lambda *values: function(*values)).lower(*arguments)
    except Exception as error:
        failure: Future[jax.stages.Compiled] = Future()
        failure.set_exception(error)
        return failure
    return pool.submit(lowered.compile, timers.COMPILER_OPTIONS if for_timing else None)


def copies(input_bytes: int, machine: Machine) -> int:
    return min(max(math.ceil(machine.rotation_bytes / input_bytes), 1), _MOST_CALLS)


def work_done(runner: Runner, least_bytes: int, machine: Machine) -> Row:
    """What one call launches and moves on a GPU, so that a contestant that is slow for some extra work shows it."""
    row: Row = {}
    if machine.timer is timers.device_time:
        launched = timers.kernels_of(lambda: runner.wait(runner.calls[0]()))
        row["kernels"] = [name[:_LONGEST_NAME] for name, _ in launched]
    if machine.gpu and runner.program:
        counted = traffic.count(runner.program)
        row["bytes_over_least"] = counted.bytes / least_bytes
        row["copy_bytes"] = sum(launch.bytes for launch in counted.launches if launch.opcode == "copy")
    return row


@functools.lru_cache(maxsize=1)
def _filler(size: int) -> jax.Array:
    return jnp.arange(size // 4, dtype=jnp.uint32)


def _sample(runner: Runner, call_bytes: int, machine: Machine) -> float:
    """Seconds for each call. It makes enough calls that the writes left in the cache at the end are under 2% of all."""
    calls = runner.calls[1:]
    count = max(len(calls), min(math.ceil(10 * machine.rotation_bytes / call_bytes), _MOST_CALLS))
    held: list[Any] = [None] * len(calls)  # So that outputs rotate too.

    def work() -> None:
        for index in range(count):
            held[index % len(calls)] = calls[index % len(calls)]()
        runner.wait(held)

    if machine.rotation_bytes:
        _filler(machine.rotation_bytes).max().block_until_ready()  # Flushes the cache.
    return machine.timer(work) / count


def every_phase(found: Outcomes, phases: Sequence[str], field: Sequence[Any], obstacle: str | None) -> Outcomes:
    """The outcomes, with a row for each contestant and phase, whatever stops the job."""
    pending, left_out = list(phases), results.skipped(obstacle or "")
    try:
        for phase, outcomes in () if obstacle else found:
            pending.remove(phase)
            yield phase, outcomes
    except DeviceLostError:
        raise
    except Exception as error:
        left_out = results.failed(error)
    yield from ((phase, dict.fromkeys(field, left_out)) for phase in pending)


def race(runners: Mapping[Key, Runner], call_bytes: int, machine: Machine, seconds: float) -> dict[Key, Row]:
    """Takes one sample of each in turn, for about `seconds` in all, so that clock drift hits all alike."""
    samples: dict[Key, list[float]] = {key: [] for key in runners}
    outcomes: dict[Key, Row] = {}
    budget = Budget(seconds)
    for round_index in range(_MOST_ROUNDS):
        if round_index >= _FEWEST_ROUNDS and budget.spent:
            break
        for key in random.Random(round_index).sample(list(samples), len(samples)):  # None always follows another.
            try:
                samples[key].append(_sample(runners[key], call_bytes, machine))
            except Exception as error:
                del samples[key]
                outcomes[key] = results.failed(error)
    for key, taken in samples.items():
        low, median, high = statistics.quantiles(taken, n=4, method="inclusive")
        outcomes[key] = results.ok(microseconds=median * 1e6, spread=(high - low) / median, samples=len(taken))
    return outcomes
