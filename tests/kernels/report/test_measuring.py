"""Timing and comparing, with the CPU and interpreted kernels standing in for a GPU."""

import dataclasses
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxpr_as_fun

from fusednorm import fuse, report
from fusednorm.kernels.ir.device import B200, H100, Gpu
from fusednorm.kernels.report import measuring, targets, traced
from tests.functions import normal, rms

pytestmark = pytest.mark.gpu_compiler


@pytest.fixture
def local(monkeypatch):
    """A B200 is here."""
    real = Gpu.of
    monkeypatch.setattr(targets, "local_gpu", lambda: jax.devices("cpu")[0])
    monkeypatch.setattr(Gpu, "of", lambda device: B200 if device.platform == "cpu" else real(device))
    monkeypatch.setattr(measuring, "_SAMPLE_SECONDS", 0)


def test_only_real_arrays_on_the_local_gpu_are_run(local):
    x = jnp.ones(4)
    chosen = [(None, [x, np.ones(4)]), (None, [x, jax.ShapeDtypeStruct((4,), "float32")]), (H100, [x])]
    found = [targets.choose(*arguments) for arguments in chosen]
    assert [(target.gpu, target.can_run) for target in found] == [(B200, True), (B200, False), (H100, False)]


def test_an_absent_gpu_is_not_local():
    with jax.default_device(targets.choose(H100, []).device):
        assert targets.local_gpu() is None


def test_kernels_are_timed_and_compared(local, monkeypatch):
    def interpreted(self, spec, is_fused):
        function = fuse(jaxpr_as_fun(self.jaxpr), interpret=is_fused)
        return dataclasses.replace(self, jaxpr=jax.make_jaxpr(function)(*self.jaxpr.in_avals))

    monkeypatch.setattr(traced.Traced, "marked", interpreted)
    monkeypatch.setattr(measuring, "_ROUNDS", 1)
    seconds = itertools.cycle([1e-3, 1e-3, 2e-3])  # To size the samples, and then for each version.
    monkeypatch.setattr(measuring._Loop, "seconds", lambda *_: next(seconds))
    found = report(lambda x, scale, unused: jnp.tanh(rms(x, scale)), normal(4, 96), jnp.ones(96), jnp.ones(2, int))
    for measured in (found.inference.measured, found.training.measured):
        assert 0 < measured.difference < 1e-5 * measured.magnitude
        assert (measured.seconds_before, measured.seconds_after) == (1e-3, 2e-3)
    assert "B200, and measured on it" in str(found) and "In training fuse loses: it takes" in str(found)
    assert len(re.findall(r"measured time .* ms.*\n +estimated time .* ms", str(found))) == 2


@pytest.mark.versions
def test_a_step_that_donates_is_timed_and_the_users_arrays_survive(local, monkeypatch):
    monkeypatch.setattr(measuring, "_ROUNDS", 2)
    state, unused = jnp.ones((8, 16)), jnp.ones(3)
    found = report(jax.jit(lambda state, unused: 2 * state, donate_argnums=(0, 1)), state, unused)
    assert (found.inference.measured.difference, found.inference.measured.magnitude) == (0, 2)
    assert state.sum() == 8 * 16 and unused.sum() == 3 and not state.committed


def test_the_users_arrays_survive_a_step_that_fails():
    class Program:
        input_shardings = ((None, None), {})

        def __call__(self, *given):
            raise MemoryError

    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "rows"), jax.P("rows"))
    state = jnp.arange(16.0, device=rows)
    with pytest.raises(MemoryError):
        measuring.measure([Program(), Program()], [state * 0, state], slice(None), [0, 1])
    assert (state + 1).tolist() == list(range(1, 17)) and state.sharding == rows and state.committed


@pytest.mark.parametrize(("place", "most"), [(np.asarray, 6), (jnp.asarray, 7)], ids=["on the host", "on the device"])
def test_a_donated_state_is_not_held_twice(place, most, monkeypatch):
    monkeypatch.setattr(measuring, "_SAMPLE_SECONDS", 0)
    state, held = [place(np.full((7, 13, 3), k, np.float32)) for k in range(6)], []
    compiled = jax.jit(lambda *state: [2 * each for each in state], donate_argnums=range(6)).lower(*state).compile()

    class Program:
        input_shardings = ((None,) * 6, {})

        def __call__(self, *given):
            live = (each for each in jax.live_arrays() if each.shape == (7, 13, 3) and not each.is_deleted())
            held.append(len({each.unsafe_buffer_pointer() for each in live}))
            return compiled(*given)

    assert measuring.measure([Program(), Program()], state, slice(None), range(6)).difference == 0
    assert max(held) == most and [float((each + 0).max()) for each in state] == list(range(6))


@pytest.mark.parametrize("devices", [1, 8])
def test_a_wrong_gradient_shows(local, monkeypatch, devices):
    def fused(self, spec, is_fused):
        wrong = jax.make_jaxpr(lambda x: [x + jax.lax.stop_gradient(x)])(*self.jaxpr.in_avals)
        return dataclasses.replace(self, jaxpr=wrong) if is_fused else self

    monkeypatch.setattr(traced.Traced, "marked", fused)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:devices], "rows")
    found = report(lambda x: 2 * x, jax.device_put(normal(8, 16), jax.NamedSharding(mesh, jax.P("rows"))))
    assert found.inference.measured.difference == 0 and found.devices == devices
    assert found.training.measured.difference == found.training.measured.magnitude / 2 > 0


def test_a_time_is_the_median_for_one_call(monkeypatch):
    clock, costs = [0.0], {"after": itertools.repeat(2e-3)}

    class Program(str):
        input_shardings = ((), {})

        def __call__(self):
            clock[0] += next(costs[self])
            return []

    monkeypatch.setattr(measuring.time, "perf_counter", lambda: clock[0])
    costs["before"] = itertools.chain([5.0], [1e-3] * 100, [1.0], itertools.repeat(1e-3))  # A slow start, and a pause.
    measured = measuring.measure([Program("before"), Program("after")], [], slice(None))
    assert (measured.seconds_before, measured.seconds_after) == pytest.approx((1e-3, 2e-3))


def test_only_a_new_nan_or_infinity_is_a_difference():
    before = np.float32([np.nan, -np.inf, 1, -4])
    assert measuring.difference(before, np.float32([np.nan, -np.inf, 1.5, -4])) == (0.5, 4)
    assert measuring.difference(before, np.float32([np.nan, -np.inf, np.nan, -4])) == (np.inf, 4)
