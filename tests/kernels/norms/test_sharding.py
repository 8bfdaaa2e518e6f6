"""On 8 CPU devices, sharded values and gradients equal the single-device ones."""

import contextlib
import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from fusednorm import FusedLayerNorm, FusedRMSNorm, add_rms_norm, layer_norm, rms_norm
from fusednorm.kernels import offline
from tests.backends import REFERENCE, TRITON, on, over
from tests.covers import SLOW, VERSIONS, slow
from tests.functions import count, training
from tests.transforms import NORMS, TRANSFORMS, assert_close, cubic_loss

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
ON_THE_CPU = {"reference": REFERENCE, "triton-interpreted": TRITON}
cpu = functools.partial(on, among=ON_THE_CPU)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def mesh_of(*types):
    # Out of order, as real meshes are.
    devices = np.array(jax.devices("cpu"))[[0, 2, 4, 6, 1, 3, 5, 7]]
    return jax.sharding.Mesh(devices.reshape(4, 2), ("data", "model"), axis_types=types)


def draw(shape=(8, 4, 16), param_shape=(16,)):
    rng = np.random.default_rng(0)
    return tuple(rng.standard_normal(size, np.float32) + 0.5 for size in (shape, param_shape, param_shape))


def train(norm):
    return lambda *args: (norm(*args), TRANSFORMS["grad"](norm)(*args))


def place(args, mesh, specs):
    return [jax.device_put(arg, NamedSharding(mesh, spec)) for arg, spec in zip(args, specs, strict=True)]


def collectives(compiled):
    return set(re.findall(r" (all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\(", compiled.as_text()))


@pytest.mark.parametrize(
    ("backend", "types", "rows"),
    [
        *cpu("triton", ((AUTO, AUTO), P("model", "data")), ((EXPLICIT, AUTO), P(("data", "model"))), marks=VERSIONS),
        *cpu("reference", ((EXPLICIT, EXPLICIT), P("data")), marks=VERSIONS),
        *cpu("triton", ((AUTO, AUTO), P("data")), ((EXPLICIT, EXPLICIT), P("model", "data")), marks=SLOW),
        *cpu("reference", ((AUTO, AUTO), P(("data", "model"))), ((EXPLICIT, AUTO), P("model", "data")), marks=SLOW),
    ],
)
def test_rows_stay_where_they_are(backend, types, rows):
    ours, formula = NORMS["layer_norm"]
    mesh = mesh_of(*types)
    args = place(draw(), mesh, (rows, P(), P()))
    with jax.set_mesh(mesh) if EXPLICIT in types else contextlib.nullcontext():
        compiled = jax.jit(train(lambda *args: ours(*args, **backend))).lower(*args).compile()
    got = compiled(*args)
    assert_close(got, jax.jit(train(formula))(*draw()))
    assert collectives(compiled) == {"all-reduce"}
    assert got[0].sharding.is_equivalent_to(args[0].sharding, 3)


@pytest.mark.parametrize(
    ("backend", "rows", "set_mesh"), [*cpu("triton", (6, False)), *cpu("reference triton", (3, True), marks=SLOW)]
)
def test_uneven_shards(backend, rows, set_mesh):
    ours, formula = NORMS["add_rms_norm"]
    mesh = mesh_of(AUTO, AUTO)

    def norm(x, *rest):
        # Padding is not zero after this, and dy's is not either.
        x = jnp.exp(jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P("data", "model"))))
        return ours(x, *rest, **backend) + 1

    args = draw((rows, 4, 16))
    with jax.set_mesh(mesh) if set_mesh else contextlib.nullcontext():
        got = jax.jit(train(norm))(*place(args, mesh, (P(), P(), P())))
    assert_close(got, jax.jit(train(lambda x, *rest: formula(jnp.exp(x), *rest) + 1))(*args))


@pytest.mark.parametrize(
    ("backend", "kind", "param_shape", "spec"),
    [
        *cpu("triton", (EXPLICIT, (16,), P("model")), marks=VERSIONS),
        *cpu(
            "triton",
            (AUTO, (16,), P("model")),
            (AUTO, (8, 1, 16), P("data")),
            (EXPLICIT, (8, 4, 16), P("data")),
            (AUTO, (4, 16), P()),
            marks=SLOW,
        ),
        *cpu("reference", (EXPLICIT, (16,), P("model")), (EXPLICIT, (8, 1, 16), P("data")), marks=SLOW),
    ],
)
def test_sharded_parameters(backend, kind, param_shape, spec):
    ours, formula = NORMS["layer_norm"]
    mesh = mesh_of(kind, kind)
    args = draw(param_shape=param_shape)
    with jax.set_mesh(mesh):
        placed = place(args, mesh, (P("data"), spec, spec))
        got = jax.jit(train(lambda *args: ours(*args, **backend)))(*placed)
        want = jax.jit(train(formula))(*placed)
    assert_close(got, want)
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want)


@pytest.mark.parametrize(
    ("kind", "partitioned"), [pytest.param(AUTO, True, marks=VERSIONS), slow(EXPLICIT, True), slow(EXPLICIT, False)]
)
def test_a_split_feature_axis(kind, partitioned, monkeypatch):
    if partitioned:  # As on CUDA: the partitioner's callback finds the split, and may fall back.
        monkeypatch.setattr("fusednorm.kernels.ir.spec.Spec.needs_kernel", False)
    mesh = mesh_of(kind, kind)
    with jax.set_mesh(mesh):
        args = place(draw(), mesh, (P("data", None, "model"), P("model"), P()))
        got = jax.jit(train(lambda *args: layer_norm(*args, interpret=partitioned)))(*args)
    assert_close(got, jax.jit(train(NORMS["layer_norm"][1]))(*draw()))
    assert got[0].sharding.is_equivalent_to(args[0].sharding, 3)


@pytest.mark.slow
def test_a_split_row_far_from_zero_stays_accurate(monkeypatch):
    monkeypatch.setattr("fusednorm.kernels.ir.spec.Spec.needs_kernel", False)
    x = 1e4 + draw((8, 768))[0] + np.repeat(np.float32([0, 3]), 384)
    x[0] = 100000.7
    placed = place([x], mesh_of(AUTO, AUTO), [P("model", "data")])
    y = jax.jit(lambda x: layer_norm(x, interpret=True))(*placed)
    assert not np.asarray(y)[0].any()
    assert_close(y, layer_norm(x - 1e4), 2e-3)


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(
    "layers",
    [(nn.LayerNorm, FusedLayerNorm), pytest.param((nn.RMSNorm, FusedRMSNorm), marks=pytest.mark.slow)],
    ids=["layer", "rms"],
)
def test_split_features_need_no_more_collectives_than_in_flax(layers):
    mesh = jax.sharding.Mesh(np.reshape(offline.devices(), (4, 2)), ("data", "model"), (AUTO, AUTO))
    x = jax.ShapeDtypeStruct((8192, 12288), jnp.bfloat16, sharding=NamedSharding(mesh, P("data", "model")))
    parameters = jax.eval_shape(layers[0]().init, jax.random.key(0), x.update(sharding=None))
    parameters = jax.tree.map(lambda leaf: leaf.update(sharding=NamedSharding(mesh, P())), parameters)
    flax, ours = (count(training(layer(dtype=x.dtype).apply), (parameters, x), x).collectives for layer in layers)
    assert set(ours) == {"all-reduce"} and len(ours) <= len(flax)


@pytest.mark.versions
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_a_forced_kernel_refuses_a_split_feature_axis_in_one_line(kind):
    with jax.set_mesh(mesh_of(kind, kind)):
        x, norm = jax.device_put(draw()[0], P("data", None, "model")), jax.jit(lambda x: rms_norm(x, **TRITON))
        with pytest.raises(ValueError, match="the normalized axis is split over devices") as caught:
            norm.trace(x) if kind == EXPLICIT else norm(x)
    assert str(caught.value).startswith("implementation='triton' must") and "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("backend", "kind", "options"),
    [
        *cpu("triton", (AUTO, {}), marks=VERSIONS),
        *cpu("triton", (EXPLICIT, {"axis_names": {"data"}}), marks=[SLOW, VERSIONS]),
        *cpu("triton", (AUTO, {"axis_names": {"data"}}), (EXPLICIT, {"check_vma": False}), marks=SLOW),
        *cpu("reference", (EXPLICIT, {}), (AUTO, {"axis_names": {"data"}}), marks=SLOW),
    ],
)
def test_shard_map(backend, kind, options):
    ours, formula = NORMS["layer_norm"]
    mesh = mesh_of(kind, kind)
    rows = P("data") if "axis_names" in options else P("data", "model")
    mapped = jax.shard_map(mesh=mesh, in_specs=(rows, P(), P()), out_specs=rows, **options)
    with jax.set_mesh(mesh):
        args = place(draw(), mesh, (P("data", "model"), P(), P()))
        compiled = jax.jit(train(mapped(lambda *a: ours(*a, **backend)))).lower(*args).compile()
        plain = jax.jit(train(mapped(formula))).lower(*args).compile()
    assert_close(compiled(*args), jax.jit(train(formula))(*draw()))
    # That is one all-reduce, but JAX 0.10 itself gathers explicit axes on the way into a partly manual map.
    assert collectives(compiled) == collectives(plain)


@pytest.mark.parametrize(
    ("backend", "kind", "transform"),
    [
        *cpu(
            "triton",
            (EXPLICIT, "per-example gradients"),
            (AUTO, "gradient of an ensemble"),
            (EXPLICIT, "reverse over reverse"),
            (AUTO, "scan"),
            marks=SLOW,
        ),
        *cpu("reference", (EXPLICIT, "gradient of an ensemble"), (EXPLICIT, "scan"), marks=SLOW),
    ],
)
def test_transforms_of_sharded_rows(backend, kind, transform):
    ours, formula = NORMS["layer_norm"]
    mesh = mesh_of(kind, kind)
    if transform == "reverse over reverse":

        def apply(norm):
            return jax.grad(lambda *args: cubic_loss(TRANSFORMS["grad"](norm)(*args)[0] / 10), (0, 1, 2))
    else:
        apply = TRANSFORMS[transform]
    with jax.set_mesh(mesh):
        got = jax.jit(apply(lambda *a: ours(*a, **backend)))(*place(draw(), mesh, (P("data", "model"), P(), P())))
    assert_close(got, jax.jit(apply(formula))(*draw()))


def test_narrow_parameter_gradients_are_rounded_after_the_sum_over_devices():
    mesh = mesh_of(AUTO, AUTO)
    x, scale, _ = draw((64, 256), (256,))
    gradient = jax.jit(jax.grad(lambda scale, x: rms_norm(x, scale, **TRITON).sum()))
    scale = scale.astype(jnp.bfloat16)
    sharded = gradient(*place((scale, x), mesh, (P(), P(("data", "model")))))
    assert np.mean(np.asarray(sharded) == np.asarray(gradient(scale, x))) > 0.98


@pytest.mark.slow
@over(ON_THE_CPU)
def test_pmap(backend):
    ours, formula = NORMS["layer_norm"]
    step = jax.pmap(train(lambda *args: ours(*args, **backend)), in_axes=(0, None, None), devices=jax.devices("cpu"))
    assert_close(step(*draw()), jax.vmap(train(formula), (0, None, None))(*draw()))


@pytest.mark.parametrize(
    ("manual", "split"),
    [("b", "both axes"), slow("a", "one axis"), slow("c", "one axis"), slow("c", "per sample"), slow("a", "features")],
)
def test_partly_manual_with_two_automatic_axes(manual, split):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (2, 2, 2)), ("a", "b", "c"), axis_types=(AUTO,) * 3)
    first, second = (name for name in "cba" if name != manual)
    inner = {"one axis": P(None, first), "features": P(first, None, second)}.get(split, P(first, second))
    args = draw(param_shape=(8, 1, 16) if split == "per sample" else (16,))
    parameters = P(manual) if split == "per sample" else P()

    def local(x, scale, bias):
        return layer_norm(jax.lax.with_sharding_constraint(x, inner), scale, bias, **TRITON)

    norm = jax.shard_map(local, in_specs=(P(manual), parameters, parameters), out_specs=P(manual), axis_names={manual})
    with jax.set_mesh(mesh):
        got = jax.jit(train(norm))(*place(args, mesh, (P(), P(), P())))
    assert_close(got, jax.jit(train(NORMS["layer_norm"][1]))(*args))


@pytest.mark.parametrize(("backend", "kind"), [*cpu("triton", AUTO), *cpu("reference triton", EXPLICIT, marks=SLOW)])
def test_a_residual_that_is_split_more_than_x(backend, kind):
    mesh = mesh_of(kind, kind)
    x = draw()[0]
    with jax.set_mesh(mesh):
        args = place((x, 2 * x), mesh, (P("data"), P("data", "model")))
        compiled = jax.jit(lambda *args: add_rms_norm(*args, **backend)).lower(*args).compile()
        y, total = compiled(*args)
    assert not collectives(compiled)
    assert total.sharding.is_equivalent_to(args[1].sharding, 3)
    assert_close((y, total), add_rms_norm(x, 2 * x))


@pytest.mark.versions
@over(ON_THE_CPU)
def test_xla_is_told_a_results_explicit_sharding(backend):
    with jax.set_mesh(mesh_of(EXPLICIT, EXPLICIT)):
        x = jax.device_put(draw()[0], P("data", "model"))
        lowered = jax.jit(lambda x: rms_norm(x, **backend)).lower(x).as_text()
    assert "sdy.sharding_constraint" in lowered
