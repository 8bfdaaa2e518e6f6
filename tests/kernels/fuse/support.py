"""What the pass's tests share."""

import re

import jax
import numpy as np
import pytest

from fusednorm import fuse
from fusednorm.kernels import compat, offline
from fusednorm.kernels.hlo import traffic
from fusednorm.kernels.report.figures import Counts
from tests import machine_code
from tests.machine_code import buffers
from tests.machine_code.support import with_sms

MARKS = [
    pytest.mark.skipif(not compat.HAS_HOOK, reason="XLA calls no pass before JAX 0.11"),
    pytest.mark.gpu_compiler,
]
SMALL_GPU = with_sms(2)
_PARTIAL_SUMS = r"= \((.*?)\) custom-call.*fusednorm_bytes"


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


def partial_sums_bytes(compiled):
    """Of each merged kernel's results but the large ones."""
    kernels = [re.findall(r"f32\[([\d,]+)\]", each) for each in re.findall(_PARTIAL_SUMS, compiled.as_text())]
    sizes = (4 * int(np.prod(list(map(int, shape.split(","))))) for shapes in kernels for shape in shapes)
    return sum(size for size in sizes if size <= 5 * 2**20)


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
