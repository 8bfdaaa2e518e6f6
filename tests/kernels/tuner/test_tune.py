"""`tune`, with the CPU standing in for the GPU. XLA compiles each small program for one, and the simulator runs it."""

import itertools
import json
import types
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import fusednorm
from examples import tune_blocks
from fusednorm import fuse, layer_norm, tune
from fusednorm.kernels import backends, offline
from fusednorm.kernels.backends import triton as triton_backend
from fusednorm.kernels.backends.planning import noted, tuning
from fusednorm.kernels.backends.triton import candidates
from fusednorm.kernels.fuse import records
from fusednorm.kernels.fuse.reasons import Reason
from fusednorm.kernels.hlo.program import Program
from fusednorm.kernels.ir.device import Gpu
from fusednorm.kernels.report import targets
from fusednorm.kernels.tuner import contest, running, timers
from tests.functions import training
from tests.kernels.fuse import support
from tests.kernels.fuse.matmuls import programs as matmul_programs
from tests.kernels.fuse.support import SMALL_GPU
from tests.machine_code import buffers
from tests.machine_code.executable import Simulated

pytestmark = [*support.MARKS, pytest.mark.machine_code]
SLOW = pytest.mark.slow
X, W = jax.ShapeDtypeStruct((24, 128), jnp.float32), jax.ShapeDtypeStruct((128,), jnp.float32)


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """Each of XLA's programs takes 10 microseconds, and one with a merge `microseconds(launch)`. `spoil` edits PTX."""
    script = types.SimpleNamespace(microseconds=lambda launch: 5, spoil=lambda ptx: ptx, sizes=[])
    load, real, last = running.load, Gpu.of, []

    def simulated(excerpt, program, _):
        def compile_with(options):
            with mock.patch.dict(timers.COMPILER_OPTIONS, options):
                return load(excerpt, program, offline.devices(SMALL_GPU)[0])

        checked = buffers.checked(compile_with)
        merged = [launch for launch in noted.launches_in(checked[0]) if launch.call.region.is_merged]
        run = Simulated(checked, SMALL_GPU, script.spoil if merged else lambda ptx: ptx)

        def function(*arrays):
            last[:] = [script.microseconds(merged[-1]) if merged else 10]
            script.sizes.append(sum(array.size for array in arrays))
            return list(map(jnp.asarray, run.on_one_device(arrays)))

        return function

    def device_time(work):
        work()
        return last[0] / 1e6

    monkeypatch.setenv("FUSEDNORM_TUNING_DIR", str(tmp_path))
    monkeypatch.setenv("FUSEDNORM_IMPLEMENTATION", "triton")  # Or older versions would leave a small call to XLA.
    monkeypatch.setattr(targets, "local_gpu", lambda: jax.devices("cpu")[0])
    monkeypatch.setattr(targets, "for_compiling", lambda _, arrays: targets.choose(SMALL_GPU, arrays))
    monkeypatch.setattr(Gpu, "of", lambda device: SMALL_GPU if device.platform == "cpu" else real(device))
    for name, value in {"load": simulated, "_SAMPLES": 1, "_FLUSHED_BYTES": 4}.items():
        monkeypatch.setattr(running, name, value)
    monkeypatch.setattr(timers, "device_time", device_time)
    monkeypatch.setattr(timers, "detach_cupti", lambda: None)
    return script


def choices(printed):
    """The table's last column."""
    _, headings, *rows, _ = printed.splitlines()
    return [row[headings.index("Choice") :] for row in rows]


def compiled(function, *arguments):
    return offline.compile_for(lambda *arrays: function(*arrays), *arguments, gpu=SMALL_GPU)


def activated(x):
    return nn.silu(layer_norm(x)).astype(int)  # An integer has no gradient, so there is one program.


def test_with_no_gpu_it_says_so(capsys):
    tune(activated, X)
    assert "tune did nothing, because it times kernels on a CUDA GPU" in capsys.readouterr().out


@pytest.mark.parametrize("budget", [-1, float("nan"), "long"])
def test_a_bad_budget_is_refused(budget):
    with pytest.raises((ValueError, TypeError), match="budget must be"):
        tune(activated, X, budget=budget)


@pytest.mark.versions
def test_a_merge_that_is_slower_is_left_out_until_it_wins_again(gpu, capsys):
    gpu.microseconds = lambda launch: 11
    tune(activated, X, budget=0)
    assert choices(capsys.readouterr().out) == ["xla: ours is slower"]
    (record,) = records.read(Program.of(program := compiled(activated, X)))
    assert record.refusal.reason is Reason.MEASURED and noted.launches_in(program)[0].call.region.plain
    assert json.loads(tuning.path(SMALL_GPU).read_text())["version"] == 1

    gpu.microseconds = lambda launch: 9
    tune(activated, X, budget=0)
    assert choices(capsys.readouterr().out) == ["ours"]
    assert noted.launches_in(compiled(activated, X))[0].call.region.is_merged


@SLOW
def test_a_merge_whose_values_differ_is_left_out_even_with_no_clock(gpu, capsys, monkeypatch):
    monkeypatch.setattr(timers, "device_time", lambda work: 1 / 0)
    gpu.spoil = lambda ptx: ptx.replace("rsqrt.approx", "rcp.approx")
    tune(lambda x: activated(x * 3), X)
    assert set(choices(capsys.readouterr().out)) == {"xla: its values differ"}


@SLOW
def test_the_fastest_plan_is_used_afterwards(gpu, capsys, monkeypatch):
    from fusednorm.kernels.backends import triton

    every_plan = triton.candidates
    monkeypatch.setattr(triton, "candidates", lambda call: iter(list(dict.fromkeys(every_plan(call)))[:3]))

    def rank(launch):
        return backends.candidate_plans("triton", launch.call).index(vars(launch.plan))

    gpu.microseconds = lambda launch: (12, 4, 6)[rank(launch)]
    tune(activated, X)
    assert choices(capsys.readouterr().out) == ["ours, with a new plan"]
    assert list(map(rank, noted.launches_in(compiled(activated, X)))) == [1]


def _stacked(ws, x):
    def layer(x, index):
        return nn.gelu(nn.LayerNorm(use_bias=False).apply({"params": {"scale": ws[index]}}, x)), None

    return lax.scan(jax.checkpoint(layer), x, jnp.arange(3)[::-1])[0]


def _residuals(x, w):
    for _ in range(3):
        x += lax.optimization_barrier(fusednorm.rms_norm(x, w))
    return x


STEPS = {
    "stacks in a loop": (_stacked, W.update(shape=(3, 128)), X),
    "a reused array": (_residuals, X, W),
    "groups": (lambda x, w: nn.silu(fusednorm.group_norm(x, w, num_groups=4)), X.update(shape=(2, 600, 128)), W),
}


@SLOW
@pytest.mark.parametrize("name", STEPS)
def test_each_kind_of_merge_runs_by_itself_and_agrees(name, gpu, capsys):
    function, *arguments = STEPS[name]
    tune(function, *arguments, budget=0)
    found = choices(printed := capsys.readouterr().out)
    assert set(found) == {"ours"} and "backward" in printed, printed
    step = compiled(training(fuse(function)), arguments, jax.eval_shape(function, *arguments))
    keys = {tuning.key_of_size(each.call) for each in noted.launches_in(step) if each.call.region.is_merged}
    assert keys and keys <= tuning.stored(SMALL_GPU).keys()


@SLOW
def test_the_example_needs_only_a_merges_arrays(gpu, capsys):
    tune_blocks.main(["ln_mlp"], (1, 16, 256), budget=0)
    assert set(choices(capsys.readouterr().out)) == {"ours"}
    assert max(gpu.sizes) < 256 * 256, "none has a matrix"


@SLOW
def test_a_sum_that_cancels_does_not_differ(gpu, capsys):
    tune(lambda x: layer_norm(lax.stop_gradient(x) * 2).mean(-1), X, budget=0)
    assert set(choices(capsys.readouterr().out)) == {"ours"}


@SLOW
def test_it_does_not_matter_which_slice_xla_takes_outside_its_loop(gpu, capsys, monkeypatch):
    stacks, prepare = [], contest._slices_by_trip
    monkeypatch.setattr(contest, "_slices_by_trip", lambda *given: stacks.append(prepare(*given)) or stacks[-1])
    tune(lambda xs: lax.map(activated, xs), X.update(shape=(3, 24, 128)), budget=0)
    assert set(choices(capsys.readouterr().out)) == {"ours"} and 24 * 128 in stacks[0].values()


def test_a_merge_that_cannot_run_is_said_to_be_untried(gpu, capsys, monkeypatch):
    monkeypatch.setattr(running, "load", mock.Mock(side_effect=MemoryError()))
    tune(activated, X)
    assert choices(capsys.readouterr().out) == ["not tried: MemoryError:"] and not tuning.stored(SMALL_GPU)


def test_a_function_with_no_merge(gpu, capsys):
    tune(jnp.tanh, X)
    assert "no merge" in capsys.readouterr().out and not tuning.path(SMALL_GPU).exists()


@SLOW
def test_a_merge_with_matmuls_is_set_against_xlas_and_gets_another_plan(gpu, capsys):
    program = matmul_programs.Program(width=16, hidden=64, activation="gelu")
    step, types = program.step(support.as_it_is), program.types((24, 24))

    def function(*arrays):
        return step(*arrays).astype(int)

    gpu.microseconds = lambda launch: 4 if (launch.plan.chunk, launch.plan.tile_rows) == (32, 128) else 5
    with mock.patch.object(triton_backend, "candidates", lambda call: itertools.islice(candidates(call), 2)):
        tune(function, *types)
    assert choices(capsys.readouterr().out) == ["ours, with a new plan"]
    assert [launch.plan.chunk for launch in noted.launches_in(compiled(fuse(function), *types))] == [32]
