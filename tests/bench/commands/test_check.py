import dataclasses

import pytest

from fusednorm.bench.commands import check
from fusednorm.bench.output import results
from fusednorm.bench.timing import machine
from fusednorm.bench.workloads import cases, selection
from fusednorm.bench.workloads.selection import Selection
from fusednorm.kernels import backends
from fusednorm.kernels.ir import device

SMALL = "--shape 5x128 --operation add_layer_norm --mode default"


def test_without_a_gpu_the_kernels_run_in_the_interpreter(bench):
    run = bench(f"check {SMALL}")
    assert run.status == 0
    assert "No CUDA GPU" in run.out and f"jax {run.document['machine']['versions']['jax']}" in run.out
    assert [row["implementation"] for row in run.rows("check")] == [*backends.BACKENDS, "default"]
    for name, path in (("triton", "triton interpreted"), ("default", "xla")):
        (row,) = run.rows("check", implementation=name, status="ok", path=path)
        assert row["errors"].keys() == {"y", "total", "dx", "dresidual", "dscale", "dbias"}
        assert path in run.out


def test_a_wrong_gradient_fails_the_run(bench, scripted):
    scripted["triton"].spoil = lambda call, plan, results: results.get("dscale", results.get("y")).__imul__(1.001)
    run = bench(f"check {SMALL} --implementation triton pallas")
    assert run.status == 1
    assert [row["status"] for row in run.rows("check")] == ["failed", "ok"]
    assert "dscale is off by 0.001, over 1e-05" in run.out


def test_a_kernel_that_does_not_compile_fails_the_run(bench, scripted):
    scripted["triton"].plans = [{"compiles": 0}]
    run = bench(f"check {SMALL} --implementation triton")
    assert run.status == 1
    assert "ptxas gave up" in run.rows("check", status="failed")[0]["note"]


@pytest.mark.slow
def test_a_back_end_that_was_asked_for_must_run(bench, scripted):
    scripted["pallas"].reason = "it takes no such width"
    assert bench(f"check {SMALL}").status == 0
    run = bench(f"check {SMALL} --implementation pallas triton")
    assert run.status == 1
    assert "it takes no such width" in run.out


def test_a_short_budget_covers_every_kind_first_and_loses_no_case():
    labels = [job.label for job in check._jobs(Selection(), with_huge=False)]
    assert sorted(labels) == sorted(cases.all_cases())
    kinds = [label.split(":")[0] for label in labels]
    assert set(kinds[: len(set(kinds))]) == set(kinds)


def test_a_gpu_checks_the_huge_cases_whatever_the_budget(bench, gpu, monkeypatch):
    monkeypatch.setattr(check, "_LARGEST_ON_HOST", 4096)
    monkeypatch.setattr(check, "PAST_INT32", (selection.case_of("rms_norm", 70, 64), check.PAST_INT32[1]))
    run = bench("check --implementation triton --operation rms_norm --budget 1e-9")
    *others, small, huge = run.rows("check")
    assert run.status == 0
    assert (small["status"], small["errors"].keys()) == ("ok", {"y", "dx", "dscale"})
    assert huge["note"].startswith("too large: needs about 21.5 GB")
    assert {row["note"] for row in others if row["status"] != "ok"} == {"out of time; give a larger --budget"}


@pytest.mark.slow
@pytest.mark.parametrize(("target", "checked"), [(device.H100, ["triton", "pallas"]), (device.INTERPRETED, [])])
def test_only_a_real_gpu_checks_the_long_loops_and_whatever_the_budget(bench, gpu, monkeypatch, target, checked):
    monkeypatch.setattr(machine, "detect", lambda: dataclasses.replace(gpu, gpu=target))
    monkeypatch.setattr(check, "_start", lambda *_: (results.skipped("started"), None))
    rows = bench("check --budget 1e-9").rows("check", note="started")
    assert [(row["implementation"], row["case"]) for row in rows if row["case"].startswith("long loop")] == [
        (name, f"long loop: {case}") for name in checked for case in cases.LONG_LOOPS
    ]


@pytest.mark.slow
def test_compiling_ahead_keeps_each_case_with_its_result(bench, gpu, monkeypatch):
    monkeypatch.setattr(machine, "detect", lambda: dataclasses.replace(gpu, gpu=device.H100))
    monkeypatch.setattr(check.os, "cpu_count", lambda: 4)
    run = bench("check --implementation xla --shape 3x8 4x8 --dtype f32 f64 --operation rms_norm")
    assert [row["errors"]["y"]["bound"] for row in run.rows("check", status="ok")] == [1e-5, 1e-12] * 2


@pytest.mark.slow
@pytest.mark.parametrize("command", ["check", "time", "tune"])
def test_a_lost_device_stops_the_run_and_names_the_culprit(command, bench, gpu, scripted, monkeypatch):
    def fault(*_):
        monkeypatch.setattr(machine, "_small_kernel", fault)
        raise RuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS")

    scripted["triton"].spoil = fault
    run = bench(f"{command} {SMALL} --implementation triton pallas")
    assert run.status == 1
    assert "the device stopped working at triton" in run.err
    assert not run.document["complete"]
    assert not [row for row in run.document["rows"] if row["implementation"] == "pallas"]
