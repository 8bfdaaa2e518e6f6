"""Each command on the neighbourhoods and the blocks."""

import dataclasses
import math
import pathlib
import runpy
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from fusednorm.bench import flags
from fusednorm.bench.accuracy import unfused
from fusednorm.bench.commands import check_fuse, cost, tune
from fusednorm.bench.workloads import block_models, models, neighbourhoods, shapes
from fusednorm.bench.workloads.blocks import BLOCKS
from fusednorm.bench.workloads.narrow_models import NARROW_BLOCKS
from fusednorm.bench.workloads.neighbourhoods import NEIGHBOURHOODS, Neighbourhood
from fusednorm.bench.workloads.quantizers import QUANTIZERS
from fusednorm.bench.workloads.selection import Selection
from fusednorm.bench.workloads.shapes import PHASES
from fusednorm.bench.workloads.sites import Site
from fusednorm.kernels import backends, offline
from fusednorm.kernels.backends.planning import noted, tuning
from fusednorm.kernels.backends.triton import interpreter
from fusednorm.kernels.fuse.running import interpreting
from fusednorm.kernels.ir import device
from tests.kernels.fuse.support import NEEDS_THE_PASS

pytestmark = NEEDS_THE_PASS
SLOW = pytest.mark.slow
SMALL = "--shape 20x128 --operation silu_after"
DOCS = pathlib.Path(__file__).parents[3] / "docs"
ALL_BLOCKS = (*BLOCKS, *NARROW_BLOCKS)


def chosen(command):
    return flags.selected(flags.parse(command.split()))


@pytest.fixture
def merged(cupti, monkeypatch):
    """The pass's kernels, in the interpreter. Each takes `microseconds(launch)`, and loses a row if it `is_wrong`."""
    script = types.SimpleNamespace(microseconds=lambda launch: 5, is_wrong=lambda launch: False)
    run, call = interpreter.run, interpreting._Interpreted.__call__

    def scripted_run(launch, *arrays):
        cupti.launched.append(("triton", script.microseconds(launch) / 1e3))
        results = list(map(np.array, run(launch, *arrays)))
        if script.is_wrong(launch):
            largest = max(results, key=np.size)
            largest.reshape(-1, launch.call.width)[-1] = 0
        return results

    def afresh(self, *arrays):
        self._last = [], []
        return call(self, *arrays)

    monkeypatch.setattr(interpreter, "run", scripted_run)
    monkeypatch.setattr(interpreting._Interpreted, "__call__", afresh)
    monkeypatch.setattr(interpreting, "_recent", type(interpreting._recent)())
    return script


def is_backward(launch):
    return launch.call.region.direction == "backward"


@pytest.fixture
def images(monkeypatch):
    """A neighbourhood with shapes of its own, and two launches each way."""

    def two_passes(x, scale):
        y = jax.lax.optimization_barrier(neighbourhoods.silu_after(x, scale))
        return neighbourhoods.gelu_after(y, scale, scale)

    place = Neighbourhood(two_passes, 4, 6, shapes=((2, 3, 4, 64), (1, 2, 2, 32)), small_shape=(2, 1, 3, 32))
    monkeypatch.setitem(NEIGHBOURHOODS, "two_passes", place)
    return place


@pytest.mark.parametrize(
    ("command", "sites", "blocks"),
    [
        ("cost", sum(len(place.shapes) for place in (NEIGHBOURHOODS | QUANTIZERS).values()), len(ALL_BLOCKS)),
        ("", 5, 2),
        ("time --short --operation all_neighbourhoods all_blocks casts", 5, 1),
        ("time --operation adaln dit --shape 8x128 9x256 --dtype f16 f32", 4, 4),
        ("time --shape 8x128", 0, 0),
        ("time --operation block", 0, 0),
        ("time --mode native", 0, 0),
        ("check --implementation pallas", 0, 0),
        ("check --result-dtype f32", 0, 0),
    ],
)
def test_what_the_flags_choose(command, sites, blocks):
    assert (len(chosen(command).sites()), len(chosen(command).blocks())) == (sites, blocks)


def test_the_manual_lists_every_operation():
    manual = (DOCS / "measuring.md").read_text()
    assert [name for name in (*NEIGHBOURHOODS, *QUANTIZERS, *ALL_BLOCKS) if f"`{name}`" not in manual] == []


@pytest.mark.parametrize(("name", "arrays"), [("dropout_add", (17, 21)), ("fp8_result", (5, 9))])
def test_a_mask_or_an_fp8_result_has_one_byte_whatever_the_dtype(name, arrays):
    least = Site(name, (4096, 1024), "float32").least_bytes()
    assert (least["forward"] // 2**22, least["backward"] // 2**22) == arrays


def test_check_runs_the_kernels_and_says_what_it_cannot_run(bench):
    run = bench("check --shape 20x130 --operation add_after rope_part llama")
    assert run.status == 0 and not run.rows("check")
    ran, *skipped = run.rows("fuse_check", implementation="triton")
    assert (ran["status"], ran["path"]) == ("ok", "triton interpreted")
    assert ran["errors"].keys() >= {"y", "dx", "dr", "dscale", "dx's worst row"}
    assert [row["note"].split("multiple of ")[1][:12] for row in skipped] == ["4, not 130; ", "128, not 130"]


@pytest.mark.parametrize(("name", "note"), [("pallas", "only on Triton"), ("default", "left it to XLA")])
def test_check_never_passes_without_a_kernel(name, note, bench):
    run = bench(f"check {SMALL} --implementation {name}")
    assert run.status == 1 and note in run.rows("fuse_check", status="skipped")[0]["note"]


def test_check_finds_a_wrong_row_in_inputs_made_on_the_device(bench, merged, monkeypatch):
    monkeypatch.setattr(unfused, "SMALL", 1000)
    merged.is_wrong = is_backward
    run = bench(f"check {SMALL}")
    (row,) = run.rows("fuse_check")
    assert run.status == 1 and "dx's worst row is off" in row["note"] and "y is off" not in row["note"]


def test_a_kernel_that_does_not_compile_fails_the_check(bench, scripted):
    scripted["triton"].plans = [{"compiles": 0}]
    assert "ptxas gave up" in bench("check --operation group_norm").rows("fuse_check", status="failed")[0]["note"]


def test_a_gpu_also_checks_a_neighbourhoods_own_shapes(gpu, images):
    def shapes_on(machine):
        return [site.shape for site in check_fuse.cases(Selection(operations=("two_passes",)), machine).values()]

    assert shapes_on(gpu) == [images.small_shape]
    assert shapes_on(dataclasses.replace(gpu, gpu=device.H100)) == [images.small_shape, *images.shapes]


@SLOW
@pytest.mark.parametrize("command", ["group_norm mxfp8 dreamer", "adaln --dtype f16 f64"])
def test_each_kind_passes_its_check(command, bench):
    run = bench(f"check --operation {command}")
    assert {(row["status"], row["path"]) for row in run.rows("fuse_check")} == {("ok", "triton interpreted")}


def test_time_sets_fuse_beside_the_function_and_never_times_a_wrong_result(bench, gpu, merged):
    merged.is_wrong = is_backward
    run = bench(f"time {SMALL} --implementation triton")
    assert run.status == 1 and "fuse, triton" in run.out
    assert [row["status"] for row in run.rows("fuse_time", implementation="flax")] == ["ok"] * 3
    forward, *wrong = run.rows("fuse_time", implementation="triton")
    assert (forward["microseconds"], forward["speedup"], forward["path"]) == (5, 2, "triton interpreted")
    assert forward["bytes"] == 2 * 20 * 128 * 2 + 128 * 4
    assert [(row["status"], "microseconds" in row) for row in wrong] == [("failed", False)] * 2


def test_a_neighbourhood_on_xla_is_not_a_norm_of_ours(bench, gpu, scripted, monkeypatch):
    on_xla = dict(kind="fuse_time", operation="adaln", implementation="default", status="ok")
    skipped = dict(kind="time", operation="rms_norm", implementation="triton", status="skipped")
    monkeypatch.setattr("fusednorm.bench.commands.timing.run", lambda *_: [skipped, on_xla])
    assert bench("time").status == 1


@SLOW
def test_time_covers_every_launch_of_a_neighbourhood_at_its_own_shapes(bench, gpu, merged, images):
    run = bench("time --operation two_passes --implementation triton")
    assert run.status == 0 and "two_passes 2x3x4x64 bfloat16" in run.out
    assert [
        (row["shape"], row["phase"], row["microseconds"]) for row in run.rows("fuse_time", implementation="triton")
    ] == [(list(shape), *pair) for shape in images.shapes for pair in zip(PHASES, (10, 20, 30), strict=True)]


@SLOW
def test_a_cpu_times_the_headline_neighbourhoods(bench):
    run = bench("time --short --operation all_neighbourhoods")
    assert [row for row in run.rows("fuse_time") if row["status"] != "ok"] == []
    assert len(run.rows("fuse_time", implementation="default")) == 3 * len(neighbourhoods.HEADLINE)


def test_a_quantizer_has_only_a_forward(bench):
    rows = bench("time --operation mxfp8 --implementation default triton").rows("fuse_time")
    assert [(row["phase"], row["status"]) for row in rows] == [("forward", "ok")] * 3 + [("forward", "skipped")]
    assert rows[0]["bytes"] == 52 * 384 * 7 + 52 * 384 // 32 + 384 * 4


@pytest.mark.parametrize("name", ["mxfp8", "int8_per_token", "fp8_delayed"])
def test_a_quantizers_check_finds_a_wrong_row_or_scale(name):
    site = Site(name, (52, 384))
    inputs = site.inputs()
    right = jax.jit(site.unfused())(inputs.on_device())

    def wrong(**changed):
        return [key for key, error in inputs.errors(right | changed).items() if not error.ok]

    assert wrong() == []
    assert "y1's worst row" in wrong(y1=right["y1"].at[3, 12].set(0))
    assert wrong(y2=right["y2"] + 1) == ["the share of other scales"]


@SLOW
def test_a_block_is_timed_three_ways_and_a_wrong_one_fails(bench, gpu, merged):
    merged.is_wrong = lambda launch: launch.call.region.is_merged and is_backward(launch)
    command = "--operation ln_mlp --shape 8x128 --implementation triton"
    run = bench(f"time {command}")
    assert [(row["variant"], row.get("speedup")) for row in run.rows("fuse_block_time")] == [
        *((variant, 1) for variant in ("flax", "fuse_norms", "fuse")),
        ("flax", 1),
        ("fuse_norms", 0.5),
        ("fuse", None),
    ]
    assert run.status == 1 and "dx is off" in bench(f"check {command}").rows("fuse_check", status="failed")[0]["note"]


@SLOW
def test_tune_keeps_the_fastest_plan_that_is_right_on_ragged_rows(bench, gpu, merged, cupti, monkeypatch):
    every_plan = backends.candidate_plans

    def rank(launch):
        return every_plan("triton", launch.call).index(dataclasses.asdict(launch.plan))

    monkeypatch.setattr(backends, "candidate_plans", lambda *arguments: every_plan(*arguments)[:3])
    merged.microseconds = lambda launch: (9, 1, 3)[rank(launch)]
    merged.is_wrong = lambda launch: rank(launch) == 1 and math.prod(launch.call.shape) != 20 * 128
    run = bench("tune --shape 20x128 --operation int8_per_token")
    rows = run.rows("fuse_tune", implementation="triton")
    assert run.status == 0 and [row["status"] for row in rows] == ["ok", "failed", "ok"]

    site = Site("int8_per_token", (28, 128))
    cupti.launched.clear()
    jax.block_until_ready(jax.jit(site.forward(interpret=True))(site.inputs().on_device()))
    assert cupti.launched == [("triton", 0.003)]


@pytest.mark.parametrize(
    ("flag", "note"), [("--implementation pallas", "only on Triton"), ("--budget 1e-9", "out of time"), ("", "of 4")]
)
def test_tune_says_why_it_searched_nothing(flag, note, bench, gpu):
    run = bench(f"tune --operation rope_part --shape 8x{128 if flag else 130} {flag}")
    assert run.status == 1 and note in run.rows("fuse_tune", status="skipped")[0]["note"]


@SLOW
def test_a_hard_input_has_the_key_of_its_search():
    searches = tune._searches(Selection(operations=("gate_before", "group_norm")), device.H100)
    assert {search.subject.name for search in searches} == {"gate_before", "group_norm"}
    assert any(tune._hard_case(search).shape[1] % 2 for search in searches), "a ragged one is preferred"
    for search in searches:
        hard = tune._hard_case(search)
        assert tuning.key(search.call) in {tuning.key(call) for _, call in hard.calls(device.H100)}
        assert hard.hard


@SLOW
@pytest.mark.gpu_compiler
@pytest.mark.usefixtures("no_plan_is_ignored")
def test_tune_gives_the_pass_its_candidates_though_another_thread_compiles():
    *_, search = tune._searches(Selection(((8192, 1024),), ("gelu_after",)), device.H100)
    hard, plan = tune._hard_case(search), backends.candidate_plans("triton", search.call)[1]
    assert search.call.region.direction == "backward" and hard.hard
    with tuning.trying(search.call, "triton", plan):
        lowered = offline.lower(shapes.training_step(hard.forward()), hard.structs())
    with ThreadPoolExecutor() as pool:
        launches = noted.launches_in(pool.submit(lowered.compile).result())
    assert (plan["block"], plan["blocks"]) in [(launch.plan.block, launch.plan.blocks) for launch in launches]


@SLOW
@pytest.mark.gpu_compiler
def test_cost_counts_a_neighbourhood_before_and_after(bench):
    run = bench("cost --operation silu_after")
    flax, ours = run.rows("fuse_cost", phase="training")
    assert run.status == 0 and (flax["fused_launches"], ours["fused_launches"]) == (0, 2)
    assert 1 <= ours["bytes_over_least"] <= 1.06 < flax["bytes_over_least"]
    assert [(row["phase"], row["spilled_bytes"]) for row in run.rows("fuse_kernel")] == [
        ("forward", 0),
        ("backward", 0),
    ]


@SLOW
@pytest.mark.gpu_compiler
def test_cost_fills_the_tables_of_the_page(bench, images, monkeypatch, tmp_path):
    monkeypatch.setattr(models, "STACK_LAYERS", 2)
    monkeypatch.setattr(cost, "_COMPILE_REPEATS", 1)
    run = bench("cost --operation two_passes ln_mlp stack")
    assert run.status == 0 and len(run.rows("fuse_kernel", shape=[2, 3, 4, 64])) >= 4
    flax, swapped, fused = run.rows("fuse_block_cost", phase="training")
    assert [row["fused_launches"] for row in (flax, swapped, fused)] == [0, *[2 * block_models.LAYERS] * 2]
    assert max(fused["bytes_over_flax"], swapped["bytes_over_flax"]) < 0.7
    (stack,) = run.rows("fuse_compile")
    assert stack["fused_launches"] == 4

    page = "".join(f"<!-- {part} -->\n<!-- end -->" for part in ("neighbourhoods", "fused blocks", "stack"))
    script = runpy.run_path(str(DOCS / "results" / "update_page.py"))
    page = script["updated"](page, tmp_path / "results.json")
    assert "| `two_passes` | 1x2x2x32 |" in page and f"| {fused['bytes_over_flax']:.3f}x, " in page
    assert "| - |" not in page and f"takes {stack['seconds']:.1f} s" in page
