import jax
import jax.numpy as jnp
import pytest

import fusednorm
from fusednorm.bench.commands import tune
from fusednorm.bench.workloads import selection
from fusednorm.bench.workloads.selection import Selection
from fusednorm.kernels import backends
from fusednorm.kernels.backends.planning import tuning
from fusednorm.kernels.ir import device

SMALL = "tune --shape 20x128 --operation rms_norm"


def saved():
    """By "forward" and "backward"."""
    return {key.split()[1]: choice for key, choice in tuning.stored(device.INTERPRETED).items()}


@pytest.mark.slow
def test_later_calls_use_the_fastest_plan_and_back_end(bench, gpu, scripted, cupti):
    scripted["triton"].plans = [{"microseconds": n} for n in (100, 120, 80)]
    scripted["pallas"].plans = [{"microseconds": n} for n in (90, 70)]
    run = bench(SMALL)
    assert run.status == 0 and "now the first choice" in run.out
    assert [row["microseconds"] for row in run.rows("tune", phase="backward")] == [100, 90, 120, 70, 80]
    choice = tuning.Choice("pallas", {"triton": {"microseconds": 80}, "pallas": {"microseconds": 70}})
    assert saved() == {"forward": choice, "backward": choice}

    cupti.launched.clear()
    x, scale = jnp.ones((3, 7, 128), jnp.bfloat16), jnp.ones(128)
    jax.jit(lambda x, scale: fusednorm.rms_norm(x, scale, interpret=True))(x, scale).block_until_ready()
    assert cupti.launched == [("pallas", 0.07)]


@pytest.mark.slow
def test_wrong_and_broken_plans_are_not_kept(bench, gpu, scripted):
    def spoil(call, plan, results):
        if plan["microseconds"] == 1 or (plan["microseconds"] == 2 and call.shape[0] != 20):
            next(iter(results.values()))[-1] = 0

    scripted["triton"].plans = [{"microseconds": n} for n in (9, 1, 2, 3)] + [{"microseconds": 1, "compiles": 0}]
    scripted["triton"].spoil = spoil
    run = bench(f"{SMALL} --implementation triton")
    assert run.status == 0
    assert [row["status"] for row in run.rows("tune", phase="forward")] == ["ok", "failed", "failed", "ok", "failed"]
    assert list(saved().values()) == [tuning.Choice(None, {"triton": {"microseconds": 3}})] * 2


@pytest.mark.slow
def test_a_strided_winner_meets_the_hard_input(bench, gpu, scripted):
    def spoil(call, plan, results):
        if plan["microseconds"] == 1 and call.shape[1] != 64:
            next(iter(results.values()))[-1] = 0

    scripted["triton"].plans = [{"microseconds": n} for n in (9, 1, 3)]
    scripted["triton"].spoil = spoil
    bench("tune --shape 64x16 --operation layer_norm_axis0 --implementation triton")
    assert list(saved().values()) == [tuning.Choice(None, {"triton": {"microseconds": 3}})] * 2


@pytest.mark.parametrize(
    ("operation", "rows", "hard_rows"),
    [
        ("layer_norm_axis0", 589824, 4104),
        ("layer_norm_axis0", 383**2, 4097),
        ("layer_norm_axis0", 1, 1),
        ("adaln_per_token", 1, 1),
        ("adaln_per_sample", 4608, 268),
    ],
)
def test_the_hard_input_is_small_and_has_the_key_of_the_search(operation, rows, hard_rows):
    for search in tune._searches(Selection(((rows, 128),), (operation,)), device.H100):
        hard = tune._hard_case(search).case
        assert tuning.key(selection.backend_calls(hard, device.H100)[search.call.kind]) == tuning.key(search.call)
        assert selection.rows(hard) == hard_rows


@pytest.mark.slow
def test_a_model_with_an_f32_stream_and_an_f16_result_finds_its_plans(bench, gpu, scripted, cupti):
    def spoil(call, plan, results):
        if plan["microseconds"] == 1 and call.shape[0] == 20:
            results.get("dresidual", results.get("y")).fill(0)

    scripted["triton"].plans = [{"microseconds": n} for n in (9, 3, 1)]
    scripted["triton"].spoil = spoil
    flags = "--operation add_rms_norm --residual-dtype f32 --result-dtype f16 --implementation triton"
    run = bench(f"tune --shape 20x128 {flags}")
    assert {(row["residual_dtype"], row["result_dtype"]) for row in run.rows("tune")} == {("float32", "float16")}

    def step(*operands):
        outputs, pull = jax.vjp(lambda *o: fusednorm.add_rms_norm(*o, dtype=jnp.float16, interpret=True), *operands)
        return pull(outputs)

    cupti.launched.clear()
    jax.block_until_ready(jax.jit(step)(jnp.ones((7, 128), jnp.bfloat16), jnp.ones((7, 128)), jnp.ones(128)))
    assert cupti.launched == [("triton", 0.003)] * 2


def test_a_gain_within_the_noise_keeps_what_is_built_in(bench, gpu, scripted):
    scripted["triton"].plans = [{"microseconds": n} for n in (100, 99)]
    scripted["pallas"].plans = [{"microseconds": 99}]
    bench(SMALL)
    assert list(saved().values()) == [tuning.Choice(None, {})] * 2


def test_tuning_one_back_end_again_keeps_the_rest(bench, gpu, scripted):
    old = tuning.Choice("pallas", {"triton": {"microseconds": 1}, "pallas": {"microseconds": 2}})
    calls = selection.backend_calls(selection.case_of("rms_norm", 20, 128), gpu.gpu).values()
    tuning.save(gpu.gpu, {tuning.key(call): old for call in calls})
    run = bench(f"{SMALL} --implementation triton")
    assert [row["microseconds"] for row in run.rows("tune")] == [5, 5]
    assert list(saved().values()) == [tuning.Choice("pallas", {"pallas": {"microseconds": 2}})] * 2


def test_the_budget_ends_the_search(bench, gpu, scripted, monkeypatch):
    scripted["triton"].plans = [{"microseconds": n} for n in (9, 1)]
    run = bench(f"{SMALL} --budget 1e-9")
    assert run.status == 1 and {row["status"] for row in run.rows("tune")} == {"skipped"}
    assert saved() == {}
    monkeypatch.setattr(tune, "_ENTERING_SHARE", 0)
    assert [row["status"] for row in bench(f"{SMALL} --implementation triton").rows("tune")] == ["ok", "skipped"] * 2


def test_needs_a_gpu(bench, tuning_folder):
    run = bench(SMALL)
    assert run.status == 2 and "tune times kernels on a CUDA GPU" in run.err
    assert not tuning_folder.exists()


def test_says_at_once_that_it_cannot_save(bench, gpu, tuning_folder):
    tuning_folder.touch()
    run = bench(SMALL)
    assert run.status == 2 and "FUSEDNORM_TUNING_DIR" in run.err
    assert not run.rows("tune")


@pytest.mark.slow
@pytest.mark.usefixtures("no_plan_is_ignored")
@pytest.mark.parametrize("name", backends.BACKENDS)
def test_real_back_ends_run_their_candidates(name, bench, gpu, monkeypatch):
    backend = backends.load(name)
    every_plan = backends.candidate_plans
    monkeypatch.setattr(backends, "candidate_plans", lambda *arguments: every_plan(*arguments)[:2])
    run = bench(f"tune --shape 6x256 --operation rms_norm --implementation {name}")
    missing = backend.missing(selection.backend_calls(selection.case_of("rms_norm", 6, 256), gpu.gpu)["forward"])
    assert [row["status"] for row in run.rows("tune")] == (["skipped"] * 2 if missing else ["ok"] * 4)
