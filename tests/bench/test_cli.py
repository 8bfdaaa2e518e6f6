import os
import pathlib
import subprocess
import sys

import pytest

from fusednorm.bench import cli, flags
from fusednorm.bench.commands import time_norms
from fusednorm.bench.output import results
from fusednorm.bench.workloads.selection import Selection
from fusednorm.kernels import backends

ROOT = pathlib.Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("time --shape 4096", "ROWSxWIDTH"),
        ("time --shape 0x128", "both positive"),
        ("time --shape 8x8x8", "'8x8x8'"),
        ("time --dtype int8", "bfloat16"),
        ("time --budget nan", "positive number of seconds"),
        ("time --implementation cudnn", "triton"),
        ("time --impl triton", "unrecognized"),
        ("time --mode native --dtype f32", "native needs bfloat16"),
        ("time --json no/such/folder.json", "can't write"),
        ("check --operation block", "layer_norm"),
        ("check --operation adaln_per_token --dtype f64", "Add --shape"),
        ("tune --residual-dtype f32 --operation rms_norm", "Add add_layer_norm or add_rms_norm"),
        ("tune --result-dtype int8", "bfloat16"),
        ("tune --operation llama", "all_neighbourhoods"),
        ("time --operation adaln --mode native", "only the plain norms take --mode native"),
        ("cost --operation all_blocks --result-dtype f32", "only the plain norms take --result-dtype float32"),
        ("cost --gpu V100", "H100"),
        ("--budget 5 cost", "no --budget"),
        ("plot", "--json"),
        ("plot --json absent.json", "can't read"),
        ("speed", "check"),
    ],
)
def test_a_bad_flag_gets_one_line(command, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli.main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("fusednorm-bench: error: ") and message in line


@pytest.mark.slow
def test_no_arguments_checks_and_then_times(bench, scripted, tmp_path):
    run = bench("--budget 1e-9")
    assert run.status == 1 and "Nothing was measured" in run.out and run.document["complete"]
    kinds = list(dict.fromkeys(row["kind"] for row in run.document["rows"]))
    assert kinds == ["check", "fuse_check", "time", "fuse_time", "block_time", "fuse_block_time", "wall_time"]
    assert {row["implementation"] for row in run.rows("check", status="ok")} == {*backends.BACKENDS, "default"}
    assert run.document["command"] == "fusednorm-bench --budget 1e-9"
    assert results.load(tmp_path / "results.json") == run.document


@pytest.mark.slow
def test_no_arguments_passes_once_something_is_timed(bench, scripted, monkeypatch):
    chosen = Selection(((2, 128),), ("rms_norm",), modes=("default",), implementations=("default",))
    monkeypatch.setattr(flags, "selected", lambda options: chosen)
    run = bench("")
    assert run.status == 0 and run.rows("check", status="ok") and run.rows("time", status="ok")


@pytest.mark.slow
def test_no_arguments_on_a_gpu_enters_every_contestant(bench, gpu, scripted):
    run = bench("--budget 1e-9")
    expected = {*time_norms.BASELINES, *backends.BACKENDS, *time_norms.PEERS}
    assert {row["implementation"] for row in run.rows("time")} == expected
    assert "No CUDA GPU" not in run.out


def test_the_file_is_strict_json_even_when_a_result_is_nan(bench, scripted):
    scripted["triton"].spoil = lambda call, plan, values: next(iter(values.values())).fill(float("nan"))
    run = bench("check --shape 2x128 --operation rms_norm --mode default --implementation triton")
    assert run.rows("check", status="failed")[0]["errors"]["y"] == {"value": None, "bound": 4e-3}


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["bench", "-m fusednorm.bench"])
def test_runs_from_a_checkout(launcher):
    command = [sys.executable, *f"{launcher} check --shape 2x8 --operation rms_norm --implementation default".split()]
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "JAX_PLATFORMS")}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "2 passed" in done.stdout and "Traceback" not in done.stderr
