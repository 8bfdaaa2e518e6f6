"""Timing and comparing, with the CPU and interpreted kernels standing in for a GPU."""

import dataclasses
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusednorm import report
from fusednorm.bench.accuracy import paths
from fusednorm.kernels.api.normalize import run_spec
from fusednorm.kernels.ir.device import B200, H100, Gpu
from fusednorm.kernels.report import measuring, program, targets
from tests.kernels.fusion.support import normal, rms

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


@pytest.mark.versions
def test_kernels_are_timed_and_compared(local, monkeypatch):
    spec = run_spec((), np.dtype("float32"), "triton", True)
    monkeypatch.setattr("fusednorm.kernels.api.reporting.run_spec", lambda *_: spec)
    monkeypatch.setattr(measuring, "_ROUNDS", 1)
    with paths.recorded() as taken:
        found = report(lambda x, scale, unused: jnp.tanh(rms(x, scale)), normal(4, 96), jnp.ones(96), jnp.ones(2, int))
    assert taken == ["triton interpreted"] * 3
    for measured in (found.inference.measured, found.training.measured):
        assert 0 < measured.difference < 1e-5 * measured.magnitude
        assert 0 < measured.seconds_before < measured.seconds_after
    assert "B200, and measured on it" in str(found) and "In training fuse loses: it takes" in str(found)
    assert len(re.findall(r"measured time .* ms.*\n +estimated time .* ms", str(found))) == 2


def test_a_step_that_donates_is_timed_and_the_users_arrays_survive(local, monkeypatch):
    monkeypatch.setattr(measuring, "_ROUNDS", 2)
    state, unused = jnp.ones((8, 16)), jnp.ones(3)
    found = report(jax.jit(lambda state, unused: 2 * state, donate_argnums=(0, 1)), state, unused)
    assert (found.inference.measured.difference, found.inference.measured.magnitude) == (0, 2)
    assert state.sum() == 8 * 16 and not unused.is_deleted()


def test_both_versions_share_one_copy_of_a_donated_state(monkeypatch):
    monkeypatch.setattr(measuring, "_SAMPLE_SECONDS", 0)
    state, held = jnp.ones((7, 13, 3)), []
    compiled = jax.jit(lambda state: [2 * state], donate_argnums=0).lower(state).compile()

    class Program:
        input_shardings = ((None,), {})

        def __call__(self, given):
            held.append(sum(each.shape == state.shape and not each.is_deleted() for each in jax.live_arrays()))
            return compiled(given)

    assert measuring.measure([Program(), Program()], [state], slice(None), [0]).difference == 0
    assert set(held) == {2}


@pytest.mark.parametrize("devices", [1, 8])
def test_a_wrong_gradient_shows(local, monkeypatch, devices):
    def fused(self, spec):
        wrong = jax.make_jaxpr(lambda x: [x + jax.lax.stop_gradient(x)])(*self.jaxpr.in_avals)
        return self if spec.implementation == "xla" else dataclasses.replace(self, jaxpr=wrong)

    monkeypatch.setattr(program.Program, "marked", fused)
    monkeypatch.setattr(program.Program, "fused", lambda self, spec: (fused(self, spec), []))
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
