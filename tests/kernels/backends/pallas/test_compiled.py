"""What the kernels, and whole steps around them, compile to on GPUs that are not here."""

import json
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from fusednorm import layer_norm
from fusednorm.bench import accuracy
from fusednorm.bench.accuracy import Case
from fusednorm.bench.workloads import shapes
from fusednorm.kernels import backends, offline
from fusednorm.kernels.backends import pallas as pallas_backend
from fusednorm.kernels.backends.machine_code import kernel_stats
from fusednorm.kernels.backends.planning import tuning
from fusednorm.kernels.hlo import traffic
from fusednorm.kernels.ir.device import H100
from tests.covers import pairwise_cover
from tests.processes import ROOT
from tests.transforms import TRANSFORMS, arguments, cubic_loss, grad

pytestmark = pytest.mark.gpu_compiler
slow, versions = pytest.mark.slow, pytest.mark.versions


def count(case, training=True, structs=None):
    forward, structs = accuracy.forward(case, implementation="pallas"), structs or shapes.structs(case)
    if training:
        return traffic.count(offline.compile_for(shapes.training_step(forward), structs))
    return traffic.count(offline.compile_for(forward, shapes.operands(structs)))


def kernels(case):
    return [kernel for call in shapes.calls(case, H100).values() for kernel in pallas_backend.compiled_kernels(call)]


def smallest_large(width, center=True):
    """64 MB, where the partial sums weigh the most."""
    return Case((-(-(2**25) // width), width), "bfloat16", center)


def counted_cases():
    yield pytest.param(shapes.WORKLOADS["GPT-2"], id="GPT-2")
    for name in ("Llama 3 8B, residual", "Gemma 3 4B, 1 token", "AlphaFold 3 MSA"):
        yield pytest.param(shapes.WORKLOADS[name], id=name, marks=slow)


@pytest.mark.parametrize("case", list(counted_cases()))
def test_counts(case):
    is_large = np.prod(case.shape) >= 2**25
    forward, training, least = count(case, training=False), count(case), shapes.least_bytes(case)
    assert [launch.backend for launch in forward.launches] == ["pallas"]
    assert training.kernels == ["pallas", "pallas"] and len(training.launches) <= 4
    if is_large:
        assert forward.bytes <= 1.03 * least["forward"]
        assert training.bytes <= 1.06 * least["training"]
    for kernel in kernels(case):
        stats = kernel_stats.analyse(kernel, H100)
        assert kernel.spilled_bytes == 0
        assert set(stats.loads) == set(stats.stores) == {16}
        assert stats.bytes_in_flight_per_sm >= 32 * 1024 or not is_large


@slow
@pytest.mark.parametrize(
    "case",
    [
        smallest_large(16256, center=False),
        smallest_large(9216),  # The most running sums in registers.
        Case((4096, 16256), residual="float32"),
    ],
    ids=str,
)
def test_wide_rows_do_not_spill(case):
    assert [kernel.spilled_bytes for kernel in kernels(case)] == [0, 0]


@slow
def test_native_sums_are_16_bit_instructions():
    def packed_sums(promote_stats):
        call = shapes.calls(Case((8, 4096), "bfloat16", False, promote_stats=promote_stats), H100)["forward"]
        (kernel,) = pallas_backend.compiled_kernels(call)
        return [line for line in kernel.sass.splitlines() if "BF16_V2" in line and ("HADD2" in line or "HFMA2" in line)]

    assert packed_sums(promote_stats=False) and not packed_sums(promote_stats=True)


OPTIONS = {
    "dtype": ["bfloat16", "float16", "float32"],
    "param_dtype": ["bfloat16", "float16", "float32"],
    "width": [64, 384, 1152, 4096],
    "rows": [1, 7, 2048],
    "parameters": ["shared", "per sample", "per token", "per head"],
    "residual": [None, "bfloat16", "float32"],
    "out_dtype": [None, "float32"],
    "scale_offset": [0.0, 1.0],
    **{
        name: [True, False]
        for name in ("center", "use_scale", "use_bias", "promote_stats", "use_fast_variance", "round_before_scale")
    },
}


def covering_cases():
    for options in map(dict, pairwise_cover(OPTIONS, 600)):
        rows, width = options.pop("rows"), options.pop("width")
        leading = {"shared": (1, 1), "per sample": (2, 1), "per token": (2, rows), "per head": (1, rows)}
        yield Case((2, rows, width), param_shape=(*leading[options.pop("parameters")], width), **options)


@slow
@pytest.mark.parametrize("case", list(covering_cases()), ids=str)
def test_every_pair_of_options_compiles(case):
    assert count(case).kernels == ["pallas", "pallas"]


def _gradient_of(index):
    return lambda f: jax.grad(lambda *args: cubic_loss(f(*args)), index)


def _shared_x(f):
    return grad(lambda x, scale, bias: jax.vmap(f, (None, 0, None))(scale, x.reshape(-1, scale.size), bias))


UNUSUAL_CALLS = {f"gradient {index} alone": _gradient_of(index) for index in range(3)} | {"shared x": _shared_x}
for name in ("jacrev", "gradient of an ensemble", "vmap over x's second axis", "per-example gradients of an ensemble"):
    UNUSUAL_CALLS[name] = TRANSFORMS[name]


@slow
@pytest.mark.parametrize("transform", UNUSUAL_CALLS.values(), ids=UNUSUAL_CALLS)
def test_broadcast_operands_and_subsets_of_gradients_compile(transform):
    function = transform(lambda *args: layer_norm(*args, implementation="pallas"))
    compiled = offline.compile_for(function, *arguments(128))
    assert set(traffic.count(compiled).kernels) == {"pallas"} and " while(" not in compiled.as_text()


@slow
def test_every_backward_candidate_compiles_to_its_own_kernel():
    call = shapes.calls(Case((65536, 512), "bfloat16", center=False), H100)["backward"]
    found = []
    for plan in backends.candidate_plans("pallas", call):
        with tuning.trying(call, "pallas", plan):
            (kernel,) = pallas_backend.compiled_kernels(call)
        found.append((kernel.programs, kernel.shared_bytes, len(kernel.sass.splitlines())))
    assert len(set(found)) == len(found) > 3


@slow
@versions
def test_compiles_under_the_users_strictest_settings(x64):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert (
            count(Case((3, 999, 128), "float16", promote_stats=False, param_shape=(3, 1, 128))).kernels
            == ["pallas"] * 2
        )


@slow
def test_sharded_rows_are_not_gathered():
    case = Case((8 * 4096, 1024), "bfloat16")
    mesh = jax.sharding.Mesh(np.array(offline.devices()), "rows")
    structs = {
        name: struct.update(sharding=NamedSharding(mesh, P("rows") if struct.shape == case.shape else P()))
        for name, struct in shapes.structs(case).items()
    }
    found = count(case, structs=structs)
    assert found.kernels == ["pallas", "pallas"] and found.collectives == ("all-reduce",)


@slow
@pytest.mark.parametrize("gpu", ["A100", "B200"])
def test_without_triton_the_default_is_pallas(gpu):
    command = [
        sys.executable,
        "-W",
        "always::RuntimeWarning",
        "-m",
        "tests.kernels.backends.pallas.compile_elsewhere",
        gpu,
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=500, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("RuntimeWarning: ") == 1 and "Triton does not import" in done.stderr
    assert json.loads(done.stdout) == {"kernels": [["pallas", "pallas"]] * 3, "spilled_bytes": 0}
