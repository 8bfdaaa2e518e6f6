"""Counts from the compiled kernels: spills, access widths, loads in flight and shared memory."""

import dataclasses
import math
import re

import pytest

from fusednorm.bench.accuracy import Case
from fusednorm.bench.workloads import shapes
from fusednorm.kernels.backends import triton as triton_backend
from fusednorm.kernels.backends.machine_code import kernel_stats
from fusednorm.kernels.backends.triton import inspection, launches, plans, toolchain
from fusednorm.kernels.ir.device import A100, B200, H100, L40S
from tests.covers import SLOW, VERSIONS, slow

either_norm = pytest.mark.parametrize("center", [True, False], ids=["layer", "rms"])


def rows_of(width, center):
    return Case((math.ceil(2**25 / width), width), "bfloat16", center)  # 64 MiB, where partial sums weigh most.


def check_counts(case, gpu, most_share=math.inf):
    for call in shapes.calls(case, gpu).values():
        plan = launches.describe(call, triton_backend.plan_for(call))[-1].plan
        for kernel in triton_backend.compiled_kernels(call):
            stats = kernel_stats.analyse(kernel, gpu)
            assert kernel.spilled_bytes == 0, (str(call), plan)
            assert kernel.shared_bytes <= gpu.shared_memory
            if kernel.name.endswith("_backward"):
                assert kernel_stats.resident_programs(kernel, gpu) >= plan.programs_per_sm, (str(call), plan)
            if math.prod(case.shape) * 2 >= 64 * 2**20:
                assert stats.bytes_in_flight_per_sm >= 32 * 1024, (str(call), plan)
                assert stats.arithmetic_share <= most_share, (str(call), stats.commonest_opcodes)

            # Enough wide accesses for the whole tile. Only f32 parameters, partial sums and statistics are narrower.
            pieces = plan.elements_per_thread * 2 / 16
            assert stats.loads[16] >= pieces * (1 if call.kind == "forward" else 2) and min(stats.loads) >= 4
            assert kernel.name.endswith("_statistics") or stats.stores[16] >= pieces
            assert min(stats.stores) >= (16 if call.kind == "forward" else 4)
            if case.axes == (-1,) and plan.segment >= call.width:
                assert set(stats.loads) == {16}


@pytest.mark.parametrize(
    "name",
    [
        "Llama 3 8B",
        pytest.param("GPT-3 175B", marks=[SLOW, VERSIONS]),  # Triton 3.6 would spill here.
        slow("GPT-2"),
        slow("SigLIP So400m"),
        slow("AlphaFold 3 pairs"),
        slow("AlphaFold 3 pairs, axis 0"),
        slow("Wan 14B, per token"),
    ],
)
def test_benchmark_shapes(name):
    check_counts(shapes.WORKLOADS[name], H100, most_share=0.6)


@pytest.mark.slow
def test_the_widest_residual_backward_does_not_spill():
    check_counts(dataclasses.replace(rows_of(16384, center=False), residual="bfloat16"), H100, most_share=0.6)


@pytest.mark.slow
def test_a_spill_is_counted():
    call = shapes.calls(Case((4096, 16384), "float32", center=False), H100)["forward"]
    (launch,) = launches.describe(call, plans.Plan(tile_rows=4, block=16384, blocks=1, warps=32))
    assert inspection.compiled_kernel(launch).spilled_bytes > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "width",
    [
        5120,  # The backward joins two programs.
        16256,  # The forward finishes by blocks, and the backward reads its rows twice.
    ],
)
def test_a_sample_of_widths(width):
    check_counts(rows_of(width, center=True), H100, most_share=1 if width > 12288 else 0.6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "name"),
    [(A100, "Llama 3.1 405B"), (B200, "GPT-2"), (L40S, "Llama 3 8B, residual")],
    ids=lambda value: getattr(value, "name", value),
)
def test_other_gpus(gpu, name):
    check_counts(shapes.WORKLOADS[name], gpu)


@either_norm
@pytest.mark.parametrize("width", [768, 1152, 1536, 2560, 3072, 5120, 5376, 7168, 12288])
def test_model_widths_waste_few_lanes(width, center):
    for call in shapes.calls(rows_of(width, center), H100).values():
        assert triton_backend.plan_for(call).lanes_used(width) >= 0.85


@pytest.mark.slow
@either_norm
def test_bytes_of_the_launches_at_every_width(center):
    for width in range(128, 16384 + 1, 128):
        case = rows_of(width, center)
        moved = 0
        for call in shapes.calls(case, H100).values():
            for launch in launches.describe(call, triton_backend.plan_for(call)):
                tensors = launch.inputs + launch.outputs
                moved += sum(t.nbytes * (2 if t.name in ("dscale", "dbias") else 1) for t in tensors)
        # Past 12288 LayerNorm's backward reads its rows twice, and before that its partial sums grow.
        most = 1.06 if not center or width <= 8192 else 1.09 if width <= 12288 else 1.41
        assert moved <= most * shapes.least_bytes(case)["training"], width


@pytest.mark.parametrize("width", [64, 1001, 4096, 20000])
def test_plans_do_not_depend_on_the_row_count(width):
    for kind in ("forward", "backward"):
        calls = [shapes.calls(Case((rows, width), "bfloat16"), H100)[kind] for rows in (1, 255, 10**6)]
        assert len({triton_backend.plan_for(call) for call in calls}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("promote_stats", [True, False])
def test_native_sums_compile_to_bf16_additions(promote_stats):
    case = dataclasses.replace(shapes.WORKLOADS["GPT-2"], promote_stats=promote_stats)
    (kernel,) = triton_backend.compiled_kernels(shapes.calls(case, H100)["forward"])
    assert bool(re.search(r"H(ADD|FMA)2\S*\.BF16", kernel.sass)) != promote_stats


@pytest.mark.slow
def test_a_lone_row_is_summed_in_the_layout_of_a_batch():
    def layout_of_sums(rows):
        call = shapes.calls(Case((rows, 100), "bfloat16"), H100)["forward"]
        (launch,) = launches.describe(call, triton_backend.plan_for(call))
        ttgir = toolchain.compile_alone(launch, H100).asm["ttgir"]
        name = re.search(r"\}\) : \(tensor<\w+, (#blocked\d*)>", ttgir)[1]
        return re.search(rf"{name} = (.*)", ttgir)[1]

    assert layout_of_sums(1) == layout_of_sums(255) == layout_of_sums(512)
