"""Each rule of the analysis of roundings is needed: without it, one of the other tests fails."""

import collections

import jax.numpy as jnp
import numpy as np
import pytest

from fusednorm.kernels.backends.triton import launches
from fusednorm.kernels.backends.triton.codegen import contraction
from fusednorm.kernels.fuse import compiling, decisions
from fusednorm.kernels.fuse.formulas import meetings, rounding, strangers, together
from tests import compiling as programs
from tests.kernels.fuse import support
from tests.kernels.fuse import test_fragile_programs as fragile
from tests.kernels.fuse import test_one_value as directed
from tests.kernels.fuse import test_quantizers as quantizers

pytestmark = [*support.MARKS, pytest.mark.machine_code, pytest.mark.slow]


def nothing(*_):
    return set()


def seed(number):
    return lambda: fragile.test_the_values_are_the_unfused_ones(number)


def _beside_a_sine():
    test = quantizers.test_kernels_that_each_work_out_a_power_of_two_are_merged_together_or_not_at_all
    with pytest.MonkeyPatch.context() as patch:
        test(jnp.ceil, "ceil", patch)


# What is replaced and by what, and the test that then fails.
RULES = {
    "comparisons": ([(rounding, "_read_rounded", nothing)], directed.test_a_product_that_underflows_is_not_above_zero),
    "stores": (
        [(rounding.Rounding, "by_storing", nothing), (meetings, "in_operations", nothing)],
        directed.test_a_compensated_update_keeps_what_the_sum_lost,
    ),
    "meetings": ([(meetings, "in_operations", nothing)], seed(24)),
    "twins": (
        [(rounding, "Twins", lambda pairs: together.Twins([]))],
        _beside_a_sine,
    ),
    "suspects": (
        [(strangers, "in_suspect_operations", nothing)],
        lambda: directed.test_the_extreme_element_is_at_no_distance("a root of squares", np.float32),
    ),
    "borders": (
        [(strangers, "twins_across_borders", nothing)],
        lambda: directed.test_a_maximum_that_meets_its_value_beyond_a_border(directed._behind_a_barrier),
    ),
    "contraction": ([(launches, "is_exact", nothing), (contraction, "kept_whole", lambda _: frozenset())], seed(4)),
}


@pytest.fixture
def nothing_is_kept(monkeypatch):
    """No program or kernel comes from before a rule is removed, or outlasts that."""
    monkeypatch.setattr(programs, "_programs", collections.OrderedDict())
    caches = decisions._launches, compiling._launches_of
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.mark.parametrize("name", RULES)
def test_a_test_fails_without_it(name, monkeypatch, nothing_is_kept):
    patches, test = RULES[name]
    for patch in patches:
        monkeypatch.setattr(*patch)
    with pytest.raises(AssertionError):
        test()
