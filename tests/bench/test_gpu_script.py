"""`.ci/gpu`, with stand-ins for Python's packages and for the passing of time."""

import itertools
import os
import pathlib
import shlex
import shutil
import subprocess
import sys

import pytest

from fusednorm.bench import flags
from fusednorm.bench.workloads.neighbourhoods import NEIGHBOURHOODS

SCRIPT = pathlib.Path(__file__).parents[2] / ".ci" / "gpu"
PASSED = "[gw0] [100%] PASSED tests/test_accuracy.py::test_cases[triton-gpu]"
PYTHON = f"""#!/bin/bash
case "$1 $2" in
  -c*) PYTHONPATH=$STAND_INS exec {shlex.quote(sys.executable)} -S "$@" ;;
  "-m pytest") eval "$PYTEST" ;;
  "-m examples.tune_blocks") echo "tuned into $FUSEDNORM_TUNING_DIR" ;;
  "-m fusednorm.bench") echo "${{*:3}}" >>"$STAND_INS/commands"; eval "$BENCH" ;;
esac
"""
# Records each limit, and cuts that of the tests short if told to.
TIMEOUT = f"""#!/bin/bash
echo "$3" >>"$STAND_INS/limits"
[[ $6 == pytest ]] && limit=${{TEST_LIMIT:-$3}}
exec {shutil.which("timeout")} "$1" "$2" "${{limit:-$3}}" "${{@:4}}"
"""


@pytest.fixture
def script(tmp_path):
    files = {"python3": PYTHON, "timeout": TIMEOUT, "commands": "", "limits": "", "jax_triton.py": ""}
    files |= {"jax.py": "__version__, devices = 0, str", "triton.py": ""}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    def run(*steps, **behaviour):
        environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "STAND_INS": str(tmp_path)}
        environment |= {"PYTEST": f"echo '{PASSED}'", "BENCH": ""} | behaviour
        done = subprocess.run([SCRIPT, tmp_path / "out", *steps], env=environment, capture_output=True, timeout=30)
        done.commands = [flags.parse(line.split()) for line in (tmp_path / "commands").read_text().splitlines()]
        done.limits = list(map(int, (tmp_path / "limits").read_text().split()))
        return done

    return run


def test_the_default_tests_checks_and_times_in_under_ten_minutes(script, tmp_path):
    done = script()
    assert done.returncode == 0
    check, norms, fused, models = done.commands
    assert (check.command, norms.command, norms.short, models.operation) == ("check", "time", True, ["block", "decode"])
    assert flags.selected(models).in_models == ["default", "triton"]
    assert fused.command == "time" and flags.selected(fused).blocks()
    assert {"adaln", "mxfp8"} <= {site.name for site in flags.selected(fused).sites()}
    assert [command.json.stem for command in done.commands] == ["check", "time", "fuse", "models"]
    # No time has passed, so the limits are the deadlines.
    assert max(done.limits) + 10 < 600
    assert all(later - earlier >= 90 for earlier, later in itertools.pairwise(done.limits[-6:]))
    assert all(command.budget < limit for command, limit in zip(done.commands, done.limits[-4:], strict=True))
    assert PASSED in (tmp_path / "out" / "log.txt").read_text()


def test_a_stuck_step_fails_the_run_and_leaves_the_rest_their_time(script):
    done = script(PYTEST="sleep 60 & wait", TEST_LIMIT="1.1")  # The worker ignores Ctrl-C, and holds the log open.
    assert done.returncode == 1 and b"Stopped at second" in done.stdout
    assert len(done.commands) == 4 and 540 < done.limits[-1] < 570


@pytest.mark.parametrize("package", ["triton", "jax_triton"])
def test_it_fails_without(package, script, tmp_path):
    (tmp_path / f"{package}.py").unlink()
    done = script()
    assert (done.returncode, done.commands) == (1, [])
    assert f"No module named '{package}'" in done.stdout.decode() and b"make wheels" in done.stdout


@pytest.mark.parametrize("output", ["", PASSED.replace("PASSED", "SKIPPED"), PASSED.replace("triton", "pallas")])
def test_it_fails_if_no_test_ran_a_triton_kernel(output, script):
    done = script("test", PYTEST=f"echo '{output}'")
    assert done.returncode == 1 and b"No test ran a Triton kernel" in done.stdout


@pytest.mark.parametrize(
    "failure", [{"PYTEST": f"echo '{PASSED}'; exit 1"}, {"BENCH": "[[ $* != *check.json* ]]"}], ids=["test", "check"]
)
def test_a_failed_step_fails_the_run_but_not_the_later_steps(failure, script):
    done = script(**failure)
    assert (done.returncode, len(done.commands)) == (1, 4)


@pytest.mark.parametrize("step", ["check", "time", "tune"])
def test_a_named_step_has_the_whole_ten_minutes(step, script):
    done = script(step, PYTEST="exit 1")
    (command,) = done.commands
    assert (done.returncode, command.command, command.json.name) == (0, step, f"{step}.json")
    assert 480 < command.budget < done.limits[-1] < 590


def test_the_fuse_step_checks_times_and_tunes_even_after_a_failure(script):
    done = script("fuse", BENCH="[[ $* != *fuse-check.json* ]]")
    assert (done.returncode, [command.command for command in done.commands]) == (1, ["check", "time", "tune"])
    for command, limit in zip(done.commands, done.limits[-3:], strict=True):
        chosen = flags.selected(command)
        assert len(chosen.sites()) >= len(NEIGHBOURHOODS) and not chosen.workloads()
        assert 60 < command.budget < limit < 590


def test_the_narrow_step_tests_checks_and_times(script, tmp_path):
    done = script("narrow", PYTEST=f"echo '{PASSED}' $*")
    assert (done.returncode, [command.command for command in done.commands]) == (0, ["check", "time"])
    assert all("pair_transition" in {each.block for each in flags.selected(c).blocks()} for c in done.commands)
    assert b"tests/kernels/fuse/matmuls -k" in done.stdout and max(done.limits) < 590


def test_the_merges_step_tunes_into_the_results(script, tmp_path):
    done = script("merges")
    assert done.returncode == 0 and f"tuned into {tmp_path / 'out'}" in done.stdout.decode()


@pytest.mark.slow
def test_the_tests_begin_with_one_of_each_kind(script, tmp_path):
    script("test", PYTEST='echo "$@" >"$STAND_INS/arguments"')
    arguments = (tmp_path / "arguments").read_text().partition(" -k ")[0].split()[5:]
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", *arguments, "-k", "triton-interpreted"]
    listed = subprocess.run(command, cwd=SCRIPT.parents[1], capture_output=True, text=True, check=True).stdout
    files = [line.partition("::")[0] for line in listed.splitlines() if "::" in line]
    assert len(files) > 140 and set(files[:12]) == set(files)
    assert {"tests/kernels/fuse/test_neighbourhoods.py", "tests/kernels/splitting/test_values.py"} <= set(files)


def test_an_unknown_step_is_refused_before_any_work(script):
    done = script("check", "speed")
    assert (done.returncode, done.limits) == (2, []) and b"not speed" in done.stderr
