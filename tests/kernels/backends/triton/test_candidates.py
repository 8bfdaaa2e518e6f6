"""The Triton plans that `tune` searches."""

import dataclasses
import re

import pytest

from fusednorm.bench.workloads import selection, shapes
from fusednorm.kernels.backends import triton as triton_backend
from fusednorm.kernels.backends.planning import tuning
from fusednorm.kernels.backends.triton import compiled_kernels, launches, plans, toolchain
from fusednorm.kernels.ir.device import H100, INTERPRETED, L40S
from tests import one_case
from tests.backends import TRITON


def call_of(kind, width, operation="layer_norm", gpu=H100):
    return shapes.calls(selection.case_of(operation, 8192, width), gpu)[kind]


@pytest.mark.parametrize(
    ("kind", "width", "fields"),
    [
        *(("backward", width, dict(programs_per_sm=n, stages=3)) for width, n in {256: 16, 768: 8, 2048: 4}.items()),
        *(("backward", width, dict(programs_per_sm=n, stages=3)) for width, n in {4096: 2, 8192: 1}.items()),
        ("forward", 128, dict(tile_rows=8, warps=4)),
        *(("backward", 128, dict(tile_rows=rows, warps=4)) for rows in (32, 64)),
        *(("forward", width, dict(tile_rows=1, warps=n)) for width, n in {768: 4, 2048: 8, 7168: 8, 8192: 16}.items()),
        ("forward", 53248, dict(evict=1)),
    ],
    ids=str,
)
def test_what_others_found_fastest_is_searched(kind, width, fields):
    assert any(fields.items() <= dataclasses.asdict(plan).items() for plan in plans.candidates(call_of(kind, width)))


@pytest.mark.usefixtures("no_plan_is_ignored")
def test_a_plan_saved_without_a_newer_field_still_applies():
    call = call_of("forward", 4096)
    saved = dict(tile_rows=2, block=2048, blocks=2, warps=8, stages=1, programs_per_sm=1, recompute=0)
    with tuning.trying(call, "triton", saved):
        assert triton_backend.plan_for(call) == plans.Plan(**saved) != next(plans.candidates(call))


@pytest.mark.slow
def test_eviction_hints_keep_a_looped_row_for_its_second_reading():
    call = call_of("forward", 53248, "rms_norm")

    def hints(plan):
        ptx = toolchain.compile_alone(*launches.describe(call, plan), H100).asm["ptx"]
        return list(dict.fromkeys(re.findall(r"ld\.global\S*(evict_\w+)", ptx)))

    built_in = triton_backend.plan_for(call)
    assert hints(built_in) == []
    assert hints(dataclasses.replace(built_in, evict=1)) == ["evict_last", "evict_first"]


@pytest.mark.slow
@pytest.mark.usefixtures("no_plan_is_ignored")
def test_published_plans_compile_and_are_right():
    case = selection.case_of("add_layer_norm", 5, 2048)
    for kind, call in shapes.calls(case, INTERPRETED).items():
        for plan in plans._Planner(call).published():
            with tuning.trying(call, "triton", dataclasses.asdict(plan)):
                assert not one_case.failures(case, **TRITON), plan
        call = call_of(kind, case.width, "add_layer_norm", L40S)  # It has the least shared memory.
        for plan in plans._Planner(call).published():
            with tuning.trying(call, "triton", dataclasses.asdict(plan)):
                assert all(kernel.shared_bytes <= L40S.shared_memory for kernel in compiled_kernels(call)), plan
