"""What a real job brings: other hosts, profiles, offloading, other GPUs, a persistent cache and exports."""

import dataclasses
import logging
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.compilation_cache import compilation_cache

from fusednorm import fuse, layer_norm
from fusednorm.kernels import offline
from fusednorm.kernels.backends.triton import support as triton_support
from fusednorm.kernels.fuse import hook, profiles
from fusednorm.kernels.fuse.deciding.searching import Search
from fusednorm.kernels.hlo import messages, traffic
from fusednorm.kernels.ir.device import B200, H100, L40S, Gpu
from fusednorm.kernels.ir.spec import Spec
from tests import compiling
from tests.functions import count
from tests.kernels.fuse import support
from tests.kernels.fuse.test_contract import SCALE, W, X, norm, rows

pytestmark = support.MARKS
SLOW, VERSIONS = pytest.mark.slow, pytest.mark.versions
GIB = 2**30
H200 = Gpu("NVIDIA H200", 90, 132)


@dataclasses.dataclass
class Device:
    """What JAX lists for a real GPU, on this host or another."""

    client: "Client"
    device_kind: str
    core_count: int
    device_memory_bytes_limit: int
    own_limit: int
    compute_capability: str = "9.0"

    def memory_stats(self):
        return {"bytes_limit": self.own_limit}


class Client:
    runtime_type = "pjrt_ifrt"

    def __init__(self, *hosts):
        self._devices = [Device(self, gpu.name, gpu.sm_count, total * GIB, limit * GIB) for gpu, total, limit in hosts]

    def devices(self):
        return self._devices


@pytest.mark.parametrize(
    ("hosts", "planned", "gib"),
    [
        ([(H200, 140, 105), (H200, 140, 60)], H200, 105),
        ([(H200, 140, 105), (H100, 79, 59)], H100, 59),
        ([(H100, 79, 59), (Gpu("NVIDIA H100 PCIe", 90, 114), 79, 59)], Gpu("NVIDIA H100 PCIe", 90, 114), 59),
    ],
    ids=["limits", "memories", "sms"],
)
def test_hosts_plan_for_the_jobs_smallest_gpu(hosts, planned, gib, monkeypatch):
    offline.devices()  # The hook is registered with its plugin.
    devices = Client(*hosts).devices()
    assert len({hook.stamp(each, Spec(())) for each in devices}) == 2
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    (stamp,) = {hook.stamp(each, Spec(())) for each in devices}
    assert hook._targets[stamp][:2] == (planned, gib * GIB)
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.9")
    assert hook._targets[hook.stamp(devices[0], Spec(()))].memory_bytes > 1.15 * gib * GIB


def profile_of(compiled):
    """What XLA's profiler gives: a time for each instruction that was launched, under the program's fingerprint."""
    text = compiled.as_text()
    fingerprint = re.search(r'fingerprint_before_lhs="(\w+)"', text)[1]
    names = re.findall(r"%([\w.-]+) = .*? (?:fusion|custom-call|all-reduce|[\w-]+-start|[\w-]+-done)\(", text)
    names += re.findall(r'scheduling_name="([\w-]+-(?:start|done).*?)"', text)  # Where XLA has renamed one since.
    return fingerprint, messages.Profile(costs=[{"name": f"{fingerprint}::{name}", "cost_us": 9} for name in names])


def profiled_step():
    def loss(x, scale, w):
        return jnp.sin(norm(x * x, scale) @ w).astype(jnp.float32).sum()

    return offline.lower(jax.grad(fuse(loss), (0, 1, 2)), X, SCALE, W)


STRICT = {"xla_gpu_pgle_accuracy_checker": "PGLE_STRICTNESS_LEVEL_ERROR"}


@VERSIONS
@pytest.mark.parametrize("given_as", ["bytes", *(pytest.param(each, marks=SLOW) for each in ("file", "folder"))])
def test_strict_scheduling_takes_a_fused_steps_own_profile(given_as, tmp_path):
    first = profiled_step().compile()
    fingerprint, profile = profile_of(first)
    (file := tmp_path / f"{fingerprint}.pbtxt").write_text(str(profile))
    path = {"xla_gpu_pgle_profile_file_or_directory_path": str(file if given_as == "file" else tmp_path)}
    options = {"fdo_profile": profile.SerializeToString()} if given_as == "bytes" else path
    second = profiled_step().compile(STRICT | options)
    assert len(traffic.count(second).kernels) == len(traffic.count(first).kernels) == 2


@SLOW
def test_strict_scheduling_takes_the_profile_of_a_sharded_loop():
    mesh = jax.sharding.Mesh(np.array(offline.devices()), "data")
    x, scale = (a.update(sharding=jax.NamedSharding(mesh, spec)) for a, spec in ((X, jax.P("data")), (SCALE, jax.P())))

    def loss(x, scale):
        layer = jax.checkpoint(lambda h, _: (h + norm(jax.nn.silu(h) * x, scale), None))
        return jax.lax.scan(layer, x, length=3)[0].astype(jnp.float32).var()

    def lowered():
        return offline.lower(jax.grad(fuse(loss), (0, 1)), x, scale)

    # On JAX 0.12.1 that pass renames collectives, which strict mode refuses with or without `fuse`.
    options = {"xla_disable_hlo_passes": "async-to-sync-converter"}
    profile = profile_of(lowered().compile(options))[1].SerializeToString()
    assert traffic.count(lowered().compile(STRICT | options | {"fdo_profile": profile})).kernels


@SLOW
def test_a_kernel_that_is_dropped_for_recomputing_gets_a_time_too(monkeypatch):
    def function(x):
        h = jnp.tanh(x)
        return layer_norm(h), layer_norm(h.reshape(-1, 256))

    monkeypatch.setattr(Search, "merge", lambda self: None)  # Or a group would take the tanh.
    first = offline.compile_for(fuse(function), X)
    assert len(traffic.count(first).launches) == 2
    offline.lower(fuse(function), X).compile(STRICT | {"fdo_profile": profile_of(first)[1].SerializeToString()})


@SLOW
def test_strict_scheduling_still_refuses_a_profile_that_lacks_a_kernel():
    _, profile = profile_of(profiled_step().compile())
    lacking = messages.Profile(costs=[cost for cost in profile.costs if "norm_forward" not in cost.name])
    with pytest.raises(jax.errors.JaxRuntimeError, match="missing instructions"):
        profiled_step().compile(STRICT | {"fdo_profile": lacking.SerializeToString()})


def test_a_kernels_time_is_shared_among_those_that_it_replaces():
    times = {"fusion": 1, profiles.name_for("fusednorm_a.0", ["x.1", "y"]): 8, "p::fusednorm_b.1--y": 3}
    given = messages.Profile(costs=[{"name": name, "cost_us": us} for name, us in times.items()])
    found = messages.Profile.FromString(profiles.completed(given.SerializeToString()))
    assert {cost.name: cost.cost_us for cost in found.costs} == times | {"x.1": 4, "y": 4, "p::y": 3}
    assert profiles.completed(b"fusednorm_ \xff") == b"fusednorm_ \xff"


@VERSIONS
def test_activations_that_are_offloaded_take_none_of_the_gpus_memory():
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[], names_which_can_be_offloaded=["h"], offload_src="device", offload_dst="pinned_host"
    )

    def loss(weights, x, scale):
        def layer(h, w):
            return norm(checkpoint_name(h, "h") @ w, scale), None

        return jax.lax.scan(jax.checkpoint(layer, policy=policy, prevent_cse=False), x, weights)[0][0, 0].astype(float)

    compiled = offline.compile_for(jax.grad(fuse(loss)), W.update(shape=(320, 1024, 1024)), rows(2**17), SCALE)
    assert compiled.memory_analysis().host_temp_size_in_bytes >= 80 * GIB and traffic.count(compiled).kernels


@SLOW
def test_an_array_on_its_way_to_the_host_counts_once():
    def step(x, scale, state):
        return norm(x, scale), jax.device_put(2 * state, jax.memory.Space.Host)

    _, after = support.counts(lambda wrap: wrap(step), X, SCALE, rows(24 * 2**19))
    assert after.kernels == 1


@pytest.mark.parametrize(
    ("gpu", "gigabytes", "merged"),
    [(H200, 40, 1), pytest.param(L40S, 20, 0, marks=SLOW), pytest.param(B200, 60, 1, marks=SLOW)],
    ids=lambda value: getattr(value, "name", None),
)
def test_an_absent_gpu_has_its_own_memory(gpu, gigabytes, merged):
    compiled = offline.compile_for(fuse(norm), rows(gigabytes * 2**19), SCALE, gpu=gpu)
    assert len(traffic.count(compiled).kernels) == merged


@SLOW
@VERSIONS
def test_arithmetic_that_would_outweigh_the_gain_is_left_on_a_b300_too(caplog):
    def function(x, scale):
        h = norm(x, scale).astype(jnp.float32)
        for _ in range(5):
            h = jnp.log1p(jnp.exp(h)) / (2 + h * h)
        return h.astype(x.dtype)

    with caplog.at_level(logging.INFO, "fusednorm"):
        compiled = offline.compile_for(fuse(function), X, SCALE, gpu=Gpu("NVIDIA B300 SXM6 AC", 103, 148))
    assert all(0 < launch.arithmetic_share <= 1 for launch in traffic.count(compiled).launches if launch.backend)
    assert "its arithmetic would take longer" in caplog.text


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Counts the programs in a new persistent cache. Each compilation reaches XLA, as in a new process."""
    monkeypatch.setattr(compiling.JAXS_COMPILE, compiling._compile)
    settings = {"jax_compilation_cache_dir": str(tmp_path), "jax_persistent_cache_min_compile_time_secs": 0}
    before = {name: getattr(jax.config, name) for name in settings}
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()
    yield lambda: len(list(tmp_path.glob("jit_*-cache")))
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def kernels_of_a_new_step(x=X):
    return len(count(fuse(lambda *arrays: norm(*arrays)), x, SCALE).kernels)


@VERSIONS
@pytest.mark.pass_fault
def test_a_program_that_a_fault_left_unmerged_is_not_cached(cached, monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="because of a fault"):
        patch.setattr(hook, "apply", lambda *_: 1 / 0)
        assert (kernels_of_a_new_step(), cached()) == (0, 0)
    assert (kernels_of_a_new_step(rows(4096)), cached()) == (1, 1)
    assert (kernels_of_a_new_step(), cached()) == (1, 2)


@pytest.mark.filterwarnings("ignore:fusednorm is running unfused")
def test_a_program_that_a_broken_installation_left_unmerged_is_not_cached(cached, monkeypatch):
    monkeypatch.setattr(triton_support, "_import_fault", lambda interpret: "the disk with Triton is away")
    assert (kernels_of_a_new_step(), cached()) == (0, 0)


@VERSIONS
def test_export_says_that_it_drops_fuse_and_its_advice_works():
    with pytest.warns(RuntimeWarning, match=r"jax.export leaves fuse\(norm\) unfused.*fuse\(exported.call\)"):
        exported = jax.export.export(jax.jit(fuse(norm)), platforms=["cuda"])(X, SCALE)
    assert "fusednorm_stamp" not in exported.mlir_module()
    assert len(count(fuse(exported.call), X, SCALE).kernels) == 1


def test_export_says_nothing_where_nothing_is_lost():
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        jax.export.export(jax.jit(fuse(norm)), platforms=["cpu"])(X, SCALE)
        jax.export.export(jax.jit(fuse(norm, implementation="xla")), platforms=["cuda"])(X, SCALE)
