"""What the pass's tests share."""

from typing import NamedTuple

import jax
import numpy as np
import pytest

from fusednorm import fuse
from fusednorm.kernels import compat, offline
from fusednorm.kernels.fuse import hook
from fusednorm.kernels.fuse.applying import apply
from fusednorm.kernels.fuse.deciding import decide_with_joins
from fusednorm.kernels.fuse.decisions import Decisions, Verdict
from fusednorm.kernels.fuse.verifying import verify
from fusednorm.kernels.hlo import messages, traffic
from fusednorm.kernels.hlo.program import Program
from fusednorm.kernels.report.figures import Counts
from tests import machine_code
from tests.machine_code import buffers
from tests.machine_code.support import with_sms

NEEDS_THE_PASS = pytest.mark.skipif(not compat.HAS_HOOK, reason="XLA calls no pass before JAX 0.11")
MARKS = [NEEDS_THE_PASS, pytest.mark.gpu_compiler]
SMALL_GPU = with_sms(2)


def tiers(names, quick=(), versions=()):
    """Parameters for those names. All but the `quick` ones are slow."""
    assert {*quick, *versions} <= set(names)
    marks = {name: [] if name in quick else [pytest.mark.slow] for name in names}
    for name in versions:
        marks[name].append(pytest.mark.versions)
    return [pytest.param(name, marks=marks[name]) for name in names]


def as_it_is(function):
    return function


def merged_names(launches):
    return [launch.kernel.name for launch in launches if "merged" in launch.kernel.name]


def assert_close(found, wanted, bound):
    for (path, got), want in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(wanted), strict=True):
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        assert np.linalg.norm(got - want) <= bound * np.linalg.norm(want) + 1e-30, jax.tree_util.keystr(path)


def run_both(step_of, *arrays, bound=2e-5, types=None, **options):
    """Holds the fused program to the values that the CPU gives the unfused one, and gives its merged kernels."""
    program = machine_code.Executable(step_of(fuse), *(types or arrays), gpu=SMALL_GPU, **options)
    found, launches = program(*arrays)
    assert_close(found, jax.jit(step_of(as_it_is))(*arrays), bound)
    return merged_names(launches)


def applied(program, decisions):
    stand_in = messages.Instruction(opcode="custom-call", target="triton")
    return Program(apply(program, decisions, lambda build: [stand_in] * len(build.launches)))


class Decided(NamedTuple):
    decisions: Decisions
    before: traffic.Traffic
    after: traffic.Traffic


def decided(lowered):
    """What the pass makes of a stamped program if each kernel is as good as it hopes. None is compiled."""
    scheduled, target = hook.scheduled(lowered)
    program, decisions = decide_with_joins(scheduled, target, lambda build: Verdict())
    verify(program, decisions)
    return Decided(decisions, traffic.of_program(scheduled), traffic.of_program(applied(program, decisions)))


def partial_sums_bytes(compiled):
    """The bytes of each merged kernel's results, but for the large ones."""
    kernels = (node for node in Program.of(compiled).nodes() if messages.attribute(node.message, traffic.BYTES_NOTE))
    return sum(size for node in kernels for size in node.byte_sizes if size <= 5 * 2**20)


def counts(step_of, *types, **options):
    """Before and after. Also checks the buffers, and the contract's bounds."""
    plain = offline.compile_for(step_of(as_it_is), *types, **options)
    fused, _, _ = buffers.compile_and_check(offline.lower(step_of(fuse), *types, **options))
    return within_the_contract(plain, fused)


def within_the_contract(plain, fused):
    counted = traffic.count(plain), traffic.count(fused)
    before, after = map(Counts.of, counted)
    assert after.bytes <= before.bytes
    assert sorted(counted[1].collectives) == sorted(counted[0].collectives)
    assert after.temporary_bytes <= 1.05 * before.temporary_bytes + partial_sums_bytes(fused)
    return before, after
