"""The kernels share a process with other libraries, and a GPU with XLA's graphs and collectives."""

import gc
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from triton.backends.nvidia.compiler import CUDABackend

from fusednorm import add_rms_norm, layer_norm, rms_norm
from fusednorm.bench import accuracy
from fusednorm.bench.accuracy import Case
from fusednorm.bench.workloads import shapes
from fusednorm.kernels import backends, offline
from fusednorm.kernels.backends.planning import tuning
from fusednorm.kernels.backends.triton import toolchain
from fusednorm.kernels.compat import partitioner
from fusednorm.kernels.hlo import traffic
from fusednorm.kernels.ir.device import H100
from tests import one_case, processes, thunks
from tests.backends import HAS_PALLAS, KERNELS, over
from tests.covers import VERSIONS, slow

pytestmark = pytest.mark.gpu_compiler
every_back_end = pytest.mark.parametrize("name", ["triton", "pallas"][: 1 + HAS_PALLAS])
TOKEN, WEIGHTS = (jax.ShapeDtypeStruct((rows, 4096), jnp.bfloat16) for rows in (1, 4096))


def kernels(function, *arguments):
    return traffic.count(offline.compile_for(function, *arguments)).kernels


def training(case, **backend):
    return shapes.training_step(accuracy.forward(case, **backend)), shapes.structs(case)


@pytest.mark.slow
@pytest.mark.parametrize("before", [None, pytest.param("somewhere", marks=VERSIONS)])
def test_tritons_cache_variable_is_left_as_it_was(before, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", before) if before else monkeypatch.delenv("TRITON_CACHE_DIR", False)
    output = processes.run("""
import os, sys, jax, fusednorm
from fusednorm.kernels import offline
offline.lower(lambda x: fusednorm.rms_norm(x, implementation="triton"), jax.ShapeDtypeStruct((8, 8), "float32"))
print("jax_triton" in sys.modules, os.environ.get("TRITON_CACHE_DIR"))
""")
    assert output.split() == ["True", str(before)]


def decode(norm):
    def step(x, weights):
        for _ in range(6):
            x = jnp.tanh(norm(x) @ weights)
        return x

    return step


@pytest.mark.filterwarnings("error:fusednorm")
@pytest.mark.parametrize(
    "norm",
    [pytest.param(layer_norm, marks=VERSIONS), slow(lambda x: add_rms_norm(x, x * x)[0])],
    ids=["plain", "residual"],
)
def test_a_decoding_step_is_one_cuda_graph(norm):
    assert thunks.is_one_cuda_graph(decode(norm), TOKEN, WEIGHTS)
    able = [name for name in backends.BACKENDS if backends.load(name).joins_cuda_graphs()]
    assert kernels(norm, TOKEN) == able[:1]


@pytest.mark.slow
@pytest.mark.versions
@every_back_end
def test_a_back_end_knows_whether_it_joins_cuda_graphs(name):
    step = decode(lambda x: rms_norm(x, implementation=name))
    assert thunks.is_one_cuda_graph(step, TOKEN, WEIGHTS) == backends.load(name).joins_cuda_graphs()


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, jax.jit, jax.checkpoint, lambda f: lambda x: jax.lax.scan(lambda x, _: (f(x), None), x, length=2)[0]],
    ids=["plain", "jit", "remat", "scan"],
)
def test_without_graphs_only_small_undifferentiated_calls_go_to_xla(wrap, monkeypatch):
    for name in backends.BACKENDS:
        monkeypatch.setattr(backends.load(name), "joins_cuda_graphs", lambda: False)
    norm = wrap(lambda x: layer_norm(x))
    assert kernels(norm, TOKEN) == []
    assert kernels(norm, WEIGHTS) == ["triton"]
    assert kernels(jax.value_and_grad(lambda x: norm(x).var()), TOKEN)[:1] == ["triton"]


@pytest.fixture
def compiles(monkeypatch):
    seen, make_ptx = [], CUDABackend.make_ptx
    monkeypatch.setattr(CUDABackend, "make_ptx", lambda *arguments: seen.append(1) or make_ptx(*arguments))
    return seen


@pytest.mark.slow
@pytest.mark.parametrize(
    "case_at",
    [
        lambda length: Case((3, length, 640), "bfloat16", epsilon=3e-5),
        lambda length: Case((32, 512, length), "bfloat16", axes=(1,)),
    ],
    ids=["shared", "wide middle axis"],
)
def test_new_lengths_share_their_kernels(case_at, compiles):
    for length in (*range(8192, 8201), 9000, 12288, 50001):
        offline.lower(*training(case_at(length)))
    assert 2 <= len(compiles) <= 6


@pytest.mark.slow
def test_only_the_newest_kernels_are_kept(compiles, monkeypatch):
    monkeypatch.setattr(toolchain, "_KEPT_KERNELS", 2)
    for epsilon in (0.11, 0.12, 0.13, 0.13, 0.11):
        offline.lower(lambda x, epsilon=epsilon: rms_norm(x, epsilon=epsilon, implementation="triton"), TOKEN)
    assert len(compiles) == 4


@pytest.mark.versions
def test_a_sharded_call_is_forgotten_with_its_program():
    sharding = NamedSharding(jax.sharding.Mesh(np.array(offline.devices()), "rows"), P("rows"))
    callbacks = partitioner._sharding_callbacks
    before = set(callbacks)
    x = jax.ShapeDtypeStruct((88, 128), jnp.bfloat16, sharding=sharding)
    first, second = (offline.lower(lambda x: rms_norm(x, implementation="triton"), x) for _ in range(2))
    assert len(set(callbacks) - before) == 1
    del first
    gc.collect()
    assert traffic.count(second.compile()).kernels == ["triton"]
    del second
    gc.collect()
    assert not set(callbacks) - before


def test_a_sharded_calls_cache_key_covers_the_kernels_source_and_their_plans(monkeypatch):
    case = Case((88, 128), "bfloat16", center=False, use_scale=False)
    sharding = NamedSharding(jax.sharding.Mesh(np.array(offline.devices()), "rows"), P("rows"))

    def key():
        lowered = offline.lower(
            accuracy.forward(case, implementation="triton"), {"x": shapes.structs(case)["x"].update(sharding=sharding)}
        )
        return re.search(r"fusednorm-\w{64}", lowered.as_text())[0]

    plain = key()
    with tuning.trying(shapes.calls(case, H100)["forward"], "triton", {"warps": 8}):
        assert key() != plain
    assert key() == plain
    monkeypatch.setattr(tuning, "code_version", lambda: "edited")
    assert key() != plain


@pytest.mark.slow
@every_back_end
def test_the_target_comes_from_the_program_while_the_default_device_is_the_cpu(name):
    output = processes.run(
        """
import sys, jax, numpy as np, fusednorm
from fusednorm.kernels import offline
from fusednorm.kernels.hlo import traffic
from fusednorm.kernels.ir.device import A100
for count in (1, 8):
    rows = jax.NamedSharding(jax.sharding.Mesh(np.array(offline.devices(A100)[:count]), "rows"), jax.P("rows"))
    step = jax.jit(lambda x: fusednorm.rms_norm(x, implementation=sys.argv[1]))
    print(*traffic.count(step.lower(jax.ShapeDtypeStruct((64, 256), "bfloat16", sharding=rows)).compile()).kernels)
""",
        name,
    )
    assert output.split() == [name] * 2


@pytest.mark.slow
@every_back_end
@pytest.mark.parametrize(("width", "programs"), [(128, 32), (768, H100.sm_count)])
def test_the_last_sum_is_spread_over_the_chip(name, width, programs):
    """A program reads at least 16 bytes of each partial sum, which leaves 32 programs at width 128."""
    (grid,) = thunks.grids(*training(Case((2**26 // width, width), "bfloat16"), implementation=name))
    assert grid >= programs


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [Case((2**16, 770), "bfloat16"), Case((2**16, 768), "float64", param_dtype="float64")], ids=str
)
def test_the_last_sum_is_spread_at_any_width_and_dtype(case):
    with jax.enable_x64(case.uses_f64):
        (grid,) = thunks.grids(*training(case))
    assert grid >= 96


@pytest.mark.slow
@every_back_end
def test_a_margin_leaves_sms_free(name, monkeypatch):
    def programs():
        call = shapes.calls(Case((2**20, 64), "bfloat16", center=False), H100)["backward"]
        return backends.load(name).compiled_kernels(call)[0].programs

    per_sm = programs() / H100.sm_count
    monkeypatch.setenv("FUSEDNORM_SM_MARGIN", "16")
    assert programs() == per_sm * (H100.sm_count - 16)


@over(KERNELS, slow="pallas")
def test_a_margin_of_every_sm_leaves_one(backend, monkeypatch):
    monkeypatch.setenv("FUSEDNORM_SM_MARGIN", "1000")
    assert not one_case.failures(Case((70, 128)), **backend)


@pytest.mark.parametrize("text", ["-1", "1.5", "many"])
def test_a_bad_margin_is_an_error(text, monkeypatch):
    monkeypatch.setenv("FUSEDNORM_SM_MARGIN", text)
    with pytest.raises(ValueError, match=f"FUSEDNORM_SM_MARGIN must be a whole number of SMs, but got '{text}'"):
        rms_norm(jnp.ones(4))
