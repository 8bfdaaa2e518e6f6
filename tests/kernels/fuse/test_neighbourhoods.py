"""The neighbourhoods of real models in bf16: interpreted, as machine code, and counted for an H100."""

import flax.linen as nn
import jax.numpy as jnp
import pytest

import fusednorm
from fusednorm.bench.workloads.neighbourhoods import NEIGHBOURHOODS, as_forward
from fusednorm.bench.workloads.shapes import training_step
from fusednorm.bench.workloads.sites import Site
from fusednorm.kernels import offline
from fusednorm.kernels.backends import triton as triton_backend
from fusednorm.kernels.backends.planning import noted
from fusednorm.kernels.fuse import compiling
from fusednorm.kernels.fuse.decisions import Build
from fusednorm.kernels.hlo import traffic
from tests import machine_code
from tests.backends import TRITON_KERNELS, over
from tests.functions import merged
from tests.kernels.fuse.support import MARKS, SMALL_GPU, merged_names, tiers

pytestmark = MARKS
SLOW, BF16 = pytest.mark.slow, jnp.bfloat16
FUSED = [name for name, place in NEIGHBOURHOODS.items() if not place.by_hand]
# The most arithmetic share on an H100, forward and backward. Any other neighbourhood may have 0.6.
SHARES = {"silu_after": (0.45, 0.45), "gelu_after": (0.7, 0.7), "exact_gelu_after": (0.7, 0.7)}


def failures(name, rows, width, run):
    """`run` gives the results of a training step of that function, for some arrays."""
    site = Site(name, (rows, width))
    inputs = site.inputs()
    errors = inputs.errors(run(training_step(site.unfused()), inputs.on_device()))
    return {key: error for key, error in errors.items() if not error.ok}


@over(TRITON_KERNELS)
@pytest.mark.parametrize("name", tiers(FUSED, quick=("adaln", "two_norms")))
def test_values(backend, name):
    assert not failures(name, 12, 256, lambda step, *arrays: merged(fusednorm.fuse(step, **backend), *arrays))


AS_PTX = ("rope_halves", "rope_pairs", "exact_gelu_after", "dropout_add", "fp8_result")


@pytest.mark.machine_code
@pytest.mark.parametrize("name", tiers(AS_PTX, quick=["rope_halves"], versions=["rope_halves"]))
def test_as_machine_code(name):
    def run(step, *arrays):
        results, launches = machine_code.run(fusednorm.fuse(step), *arrays, gpu=SMALL_GPU)
        assert any("backward" in name for name in merged_names(launches))
        return results

    assert not failures(name, 4 * 37, 384, run)


def check_against_the_least(name, shape, function=None):
    place = NEIGHBOURHOODS[name]
    types, fused = place.types_at(shape), fusednorm.fuse(function or place.function)
    forward = offline.compile_for(lambda arguments: fused(**arguments), types)
    step = offline.compile_for(training_step(as_forward(fused)), Site(name, shape).structs())
    least = place.least_bytes(types)
    assert traffic.count(forward).bytes <= 1.06 * least["forward"]
    assert traffic.count(step).bytes <= 1.06 * least["training"]
    for launch in (each for each in noted.launches_in(forward) + noted.launches_in(step) if each.call.region.is_merged):
        verdict = compiling.verdict(Build(launch.call, triton_backend.plan_for(launch.call)))
        most = SHARES.get(name, (0.6, 0.6))["backward" in launch.name]
        assert not verdict.spills and verdict.arithmetic_share <= most, launch.name


# One of each kind. `fusednorm-bench cost` counts them all.
COUNTED = ("silu_after", "gelu_after", "exact_gelu_after", "gate_before", "adaln", "qkv_slices", "group_time")


@pytest.mark.parametrize("name", tiers(COUNTED, quick=["silu_after"], versions=["gelu_after"]))
def test_counts(name):
    check_against_the_least(name, NEIGHBOURHOODS[name].shapes[0])


@SLOW
def test_counts_on_one_large_image():
    check_against_the_least("group_silu", (1, 1024, 1024, 128))


ROUND_OUR_LAYERS = {
    "gelu_after": lambda x, scale, bias: nn.gelu(fusednorm.layer_norm(x, scale, bias, dtype=BF16)),
    "group_silu": lambda x, scale, bias: nn.silu(fusednorm.group_norm(x, scale, bias, num_groups=32, dtype=BF16)),
}


@SLOW
@pytest.mark.parametrize("name", ROUND_OUR_LAYERS)
def test_our_layers_get_their_neighbours(name):
    check_against_the_least(name, NEIGHBOURHOODS[name].shapes[0], ROUND_OUR_LAYERS[name])
