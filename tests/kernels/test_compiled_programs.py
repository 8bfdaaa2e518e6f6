"""Whole programs, compiled for an H100 by XLA: launches, bytes and collectives."""

import logging
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from fusednorm import layer_norm
from fusednorm.bench import accuracy
from fusednorm.bench.accuracy import Case
from fusednorm.bench.workloads import shapes
from fusednorm.kernels import compat, offline
from fusednorm.kernels.hlo import traffic
from tests.covers import VERSIONS, slow
from tests.machine_code.support import BACKENDS
from tests.transforms import TRANSFORMS

pytestmark = pytest.mark.gpu_compiler
LARGE = 64 * 2**20


def count(function, *arguments):
    return traffic.count(offline.compile_for(function, *arguments))


def workloads():
    yield pytest.param(shapes.WORKLOADS["GPT-2"], id="GPT-2")
    for name in ("Llama 3 8B", "Llama 3 8B, residual", "Gemma 3 4B, 1 token"):
        yield slow(shapes.WORKLOADS[name], id=name)
    for name, case in {
        "per head": Case((8, 4096, 32, 128), "bfloat16", center=False, param_shape=(1, 1, 32, 128)),
        "channels first": Case((128, 96, 56, 56), "bfloat16", axes=(1,)),
        "two axes, RMSNorm": Case((8192, 32, 128), "bfloat16", center=False, axes=(1, 2)),
        "a scale for each row": Case((128, 64, 4096), "bfloat16", param_shape=(1, 64, 1)),
    }.items():
        yield slow(case, id=name)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_small_batch_writes_one_row_of_partial_sums_for_each_sm(backend):
    case = Case((1024, 4096), "bfloat16")
    step = count(shapes.training_step(accuracy.forward(case, implementation=backend)), shapes.structs(case))
    assert step.bytes - shapes.least_bytes(case)["training"] == 2 * 132 * 2 * 4096 * 4


@pytest.mark.parametrize("case", list(workloads()))
def test_launches_and_bytes(case):
    forward, structs, least = accuracy.forward(case), shapes.structs(case), shapes.least_bytes(case)
    inference = count(accuracy.forward(case, implementation="triton"), shapes.operands(structs))
    default = count(forward, shapes.operands(structs))
    training = count(shapes.training_step(forward), structs)
    assert len(inference.launches) == 1 and inference.kernels == ["triton"]
    has_a_kernel = compat.HAS_HOOK or case.center or case.residual or len(case.axes) > 1
    assert default.kernels == (["triton"] if has_a_kernel else [])
    assert len(default.launches) == 1 or math.prod(case.shape) == case.width  # XLA takes two for one row.
    assert len(training.launches) <= 4 and training.kernels == ["triton"] * 2
    assert least["forward"] <= inference.bytes and least["training"] <= training.bytes
    if math.prod(case.shape) * 2 >= LARGE:
        assert max(inference.bytes, default.bytes) <= 1.03 * least["forward"]
        assert training.bytes <= 1.06 * least["training"]


@pytest.mark.slow
def test_rows_too_wide_for_registers_are_read_twice_in_the_backward():
    case = Case((8192, 16384), "bfloat16")
    training = count(shapes.training_step(accuracy.forward(case)), shapes.structs(case))
    assert training.kernels == ["triton"] * 3 and len(training.launches) <= 4
    assert training.bytes <= 1.45 * shapes.least_bytes(case)["training"]


@pytest.mark.slow
def test_more_rows_than_32_bits_count():
    case = Case((2**31 + 5, 2), "bfloat16", center=False)
    assert count(shapes.training_step(accuracy.forward(case)), shapes.structs(case)).kernels == ["triton"] * 2


@pytest.mark.slow
def test_the_counts_tell_the_reference_from_the_kernels():
    case = shapes.WORKLOADS["GPT-2"]
    training = count(shapes.training_step(accuracy.forward(case, implementation="xla")), shapes.structs(case))
    assert not training.kernels and training.bytes > 1.3 * shapes.least_bytes(case)["training"]


@pytest.mark.parametrize(
    ("transform", "kernels", "loops"),
    [
        ("vmap over x", 1, 0),
        slow("gradient of an ensemble", 1 if compat.HAS_HOOK else 2, 0),  # The forward and the backward merge.
        slow("per-example gradients", 1 if compat.HAS_HOOK else 2, 0),
        slow("scan", 2, 2),  # Over the layers, forward and back.
        slow("remat", 2, 0),
    ],
)
def test_transforms_stay_fused(transform, kernels, loops):
    x, parameter = jax.ShapeDtypeStruct((16, 512, 1024), jnp.bfloat16), jax.ShapeDtypeStruct((1024,), jnp.float32)
    counted = count(TRANSFORMS[transform](layer_norm), x, parameter, parameter)
    assert counted.kernels == ["triton"] * kernels
    assert len({launch.nodes[0].owner for launch in counted.launches if launch.times > 1}) == loops


def test_an_ensemble_reads_its_shared_input_in_place():
    x, scales = jax.ShapeDtypeStruct((4096, 1024), jnp.bfloat16), jax.ShapeDtypeStruct((8, 1024), jnp.float32)
    assert len(count(jax.vmap(layer_norm, (None, 0)), x, scales).launches) == 1


@pytest.mark.parametrize(
    "style", [pytest.param("auto", marks=VERSIONS), "explicit", "manual", pytest.param("partly manual", marks=VERSIONS)]
)
def test_eight_gpus_with_rows_sharded(style):
    case = Case((32, 8192, 1024), "bfloat16")
    kind = AxisType.Explicit if style == "explicit" else AxisType.Auto
    mesh = jax.sharding.Mesh(np.reshape(offline.devices(), (4, 2)), ("data", "sequence"), axis_types=(kind, kind))
    specs = {name: P("data", "sequence") if name in ("x", "dy") else P() for name in case.types}
    structs = {name: s.update(sharding=NamedSharding(mesh, specs[name])) for name, s in shapes.structs(case).items()}
    forward = accuracy.forward(case)
    if style.endswith("manual"):
        names = ("data", "sequence") if style == "manual" else ("data",)
        in_specs = {"x": P(*names), "scale": P(), "bias": P()}
        forward = jax.shard_map(forward, mesh=mesh, in_specs=(in_specs,), out_specs=P(*names), axis_names=set(names))

    with jax.set_mesh(mesh):
        training = count(shapes.training_step(forward), structs)
    assert training.kernels == ["triton"] * 2
    assert training.collectives == ("all-reduce",)
    assert training.bytes <= 1.06 * shapes.least_bytes(Case((8, 4096, 1024), "bfloat16"))["training"]


def test_a_split_feature_axis_takes_the_reference_and_gathers_nothing(caplog):
    mesh = jax.sharding.Mesh(np.reshape(offline.devices(), (4, 2)), ("data", "model"), axis_types=(AxisType.Auto,) * 2)
    x = jax.ShapeDtypeStruct((64, 1024), jnp.bfloat16, sharding=NamedSharding(mesh, P("data", "model")))
    with caplog.at_level(logging.INFO, "fusednorm"):
        counted = count(layer_norm, x)
    assert all("merged" in launch.name for launch in counted.launches if launch.backend)
    assert set(counted.collectives) == {"all-reduce"} and "split over devices" in caplog.text
