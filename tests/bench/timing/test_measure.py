import functools
import itertools
import pathlib

import jax
import pytest

from fusednorm.bench.timing import machine, measure
from fusednorm.bench.timing.machine import Machine
from fusednorm.bench.timing.measure import Runner
from fusednorm.kernels import offline
from fusednorm.kernels.ir.device import H100
from fusednorm.kernels.tuner import timers


@pytest.mark.versions
@pytest.mark.gpu_compiler
def test_jax_still_has_the_cupti_binding():
    assert timers.cupti()._cupti_init.__doc__ == "_cupti_init() -> None"
    assert timers.cupti()._cupti_get_timings.__doc__.endswith("(finalize: bool = True) -> list[tuple[str, float]]")


@pytest.mark.versions
@pytest.mark.gpu_compiler
@pytest.mark.parametrize("options", [timers.COMPILER_OPTIONS, {}], ids=["device time", "defaults"])
def test_kernels_overlap_by_default_but_not_for_device_time(options, tmp_path):
    def chain(x):
        for _ in range(6):  # XLA puts no graph round fewer than five.
            x = jax.lax.optimization_barrier(x + 1)
        return x

    lowered = offline.lower(chain, jax.ShapeDtypeStruct((4096,), "float32"))
    lowered.compile(options | {"xla_dump_to": str(tmp_path), "xla_dump_emitter_re": ".*"})
    ptx, thunks = ("".join(map(pathlib.Path.read_text, tmp_path.glob(name))) for name in ("*.ptx", "*thunk_sequence*"))
    assert ptx and thunks
    assert ("griddepcontrol" in ptx, "CommandBuffer" in thunks) == (not options, not options)


def test_device_time_adds_up_the_kernels_in_seconds(cupti):
    assert timers.device_time(lambda: cupti.launched.extend([("a", 1.5), ("b", 0.5)])) == pytest.approx(2e-3)


def test_device_time_refuses_a_lost_record_and_survives_a_failure(cupti):
    with pytest.raises(RuntimeError, match="lost a kernel's time"):
        timers.device_time(lambda: cupti.launched.extend([("a", 1.5), ("b", 0.0)]))
    with pytest.raises(ZeroDivisionError):
        timers.device_time(lambda: 1 / 0)
    assert not cupti.active


def test_a_gpu_without_cupti_is_timed_by_the_wall_clock_and_says_so(cupti):
    assert machine.of_gpu(H100).describe()["timer"] == "device"
    cupti.active = True  # As under another profiler.
    with pytest.warns(RuntimeWarning, match="wall clock"):
        assert machine.of_gpu(H100).describe()["timer"] == "wall clock"


def test_jax_leaves_gpu_memory_for_pytorch(monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE")
    seen = []
    monkeypatch.setattr(
        machine.device, "target_gpu", lambda: seen.append(machine.os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"])
    )
    machine.detect()
    assert seen == ["false"]


def test_inputs_rotate_through_three_times_the_cache(cupti):
    here, l2_of_b200 = machine.of_gpu(H100), 126 * 2**20
    for size in (13 * 10**6, 50 * 10**6, 2 * 10**8, 10**9):
        assert 3 * l2_of_b200 <= measure.copies(size, here) * size < here.rotation_bytes + size
    assert measure.copies(5120, here) == 32


def test_race_interleaves_rotates_and_takes_the_median():
    log, durations = [], {"a": iter([8, 1000, 4, 12, 16]), "b": itertools.repeat(40)}

    def timer(work):
        work()
        return next(durations[log[-1][0]]) * 1e-6

    runners = {name: Runner([functools.partial(log.append, (name, index)) for index in range(3)]) for name in "ab"}
    outcomes = measure.race(runners, 100, Machine("", timer=timer, rotation_bytes=40), seconds=0)
    assert outcomes["a"] == {
        "status": "ok",
        "microseconds": pytest.approx(3),
        "spread": pytest.approx(2 / 3),
        "samples": 5,
    }
    assert [index for _, index in log] == [1, 2, 1, 2] * 10
    rounds = {log[start][0] + log[start + 4][0] for start in range(0, 40, 8)}
    assert rounds == {"ab", "ba"}


def test_a_failure_in_a_race_spares_the_others():
    runners = {"good": Runner([None, lambda: None]), "bad": Runner([None, lambda: 1 / 0])}
    outcomes = measure.race(runners, 1, Machine(""), seconds=0)
    assert outcomes["good"]["status"] == "ok"
    assert outcomes["bad"] == {"status": "failed", "note": "ZeroDivisionError: division by zero"}
