"""What the shared suite leaves out: hard cases at widths that Pallas takes, its own seams, and its interpreter."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from fusednorm import layer_norm
from fusednorm.bench import accuracy
from fusednorm.bench.accuracy import Case
from fusednorm.bench.workloads import shapes
from fusednorm.kernels import backends
from fusednorm.kernels.backends.pallas import launches as launch
from fusednorm.kernels.backends.pallas import plans, tiles
from fusednorm.kernels.backends.planning import tuning
from fusednorm.kernels.ir import device
from tests import one_case
from tests.backends import PALLAS
from tests.covers import side_by_side
from tests.transforms import NORMS, TRANSFORMS, arguments, assert_close

slow, versions = pytest.mark.slow, pytest.mark.versions


def marked(mark, *values):
    return [pytest.param(value, marks=mark) for value in values]


def offset(by):
    return lambda normal: by + normal


@pytest.mark.parametrize(
    "case",
    [
        Case((53, 1152), "bfloat16", x=offset(2)),
        Case((2, 16256), x=offset(1e4)),  # The last chunk overlaps, and dbias is summed in shared memory.
        *marked(
            slow,
            Case((4, 896), x=lambda normal: 0 * normal + 1000.1),
            Case((1025, 64)),  # The last tile has one new row.
            Case((3, 128), x=lambda normal: 2e18 + 1e15 * normal),  # The squares overflow, but the mean's does not.
            Case((40, 3, 128), param_shape=(1, 3, 128)),
            Case((2, 16384), "float16", promote_stats=False, x=lambda normal: 300 * np.sign(normal)),
            Case((7, 16384), residual="float32"),  # No stage fits.
            Case((7, 16384), center=False),  # One does.
            Case((11, 3, 384), param_shape=(1, 3, 384)),  # Too wide for a strided copy.
            Case((2, 3, 5, 64), param_shape=(2, 1, 5, 64)),
            Case((3, 4, 64), param_shape=(3, 4, 1)),
            Case((128,), "float16", param_dtype="bfloat16"),
        ),
    ],
    ids=str,
)
def test_meets_the_bounds(case):
    assert not one_case.failures(case, **PALLAS)


@slow
@pytest.mark.parametrize("wanted", [("residual",), ("scale",), ("bias",)], ids=str)
def test_a_subset_of_the_gradients(wanted):
    case = Case((2, 9, 128), "bfloat16", residual="float32", param_dtype="float16")
    values = accuracy.inputs(case)
    forward = accuracy.forward(case, **PALLAS)
    _, pull = jax.vjp(lambda moving: forward(shapes.operands(values) | moving), {name: values[name] for name in wanted})
    (gradients,) = pull({"y": values["dy"], "total": values["dtotal"]})
    results = {f"d{name}": np.asarray(gradient) for name, gradient in gradients.items()}
    assert all(error.ok for error in accuracy.errors(case, results).values())


@slow
def test_parameters_of_different_shapes():
    """dscale is summed over the rows, and dbias only over the groups."""
    ours, formula = NORMS["layer_norm"]
    x = arguments(64)[0]
    args = (x, jnp.cos(x[:, :1]), jnp.sin(x[:1]))
    grad = TRANSFORMS["grad"]
    assert_close(jax.jit(grad(lambda *args: ours(*args, **PALLAS)))(*args), jax.jit(grad(formula))(*args))


@slow
@pytest.mark.parametrize("name", ["jacrev", "per-example gradients of an ensemble"])
def test_transforms(name):
    ours, formula = NORMS["layer_norm"]
    got = jax.jit(TRANSFORMS[name](lambda *args: ours(*args, **PALLAS)))(*arguments(64))
    assert_close(got, jax.jit(TRANSFORMS[name](formula))(*arguments(64)))


@slow
def test_the_gradient_of_a_shared_x_is_summed_over_rows():
    ours, formula = NORMS["layer_norm"]
    scales, x, bias = arguments(64)

    def grad(norm):
        return jax.jit(TRANSFORMS["grad"](jax.vmap(norm, (None, 0, None))))(x, scales.reshape(-1, 64), bias)

    assert_close(grad(lambda *args: ours(*args, **PALLAS)), grad(formula))


def test_vmap_over_the_last_axis_is_refused():
    with pytest.raises(backends.UnsupportedError, match="only the last axes"):
        jax.vmap(lambda x: layer_norm(x, **PALLAS), 1)(jnp.ones((128, 2)))


@slow
@pytest.mark.usefixtures("no_plan_is_ignored")
def test_every_candidate_plan_is_right():
    case = Case((45, 512), "bfloat16")
    forward, backward = calls = shapes.calls(case, device.INTERPRETED).values()
    for first, second in side_by_side(*(backends.candidate_plans("pallas", call) for call in calls)):
        with tuning.trying(forward, "pallas", first), tuning.trying(backward, "pallas", second):
            assert not one_case.failures(case, **PALLAS), (first, second)


@slow
def test_under_the_users_strictest_settings(x64):
    case = Case((5, 256), "float16", promote_stats=False, scale_offset=1.0)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        results = jax.device_get(jax.jit(accuracy.step(case, **PALLAS))(accuracy.inputs(case)))
    assert all(error.ok for error in accuracy.errors(case, results).values())


@slow
@pytest.mark.parametrize("mode", [pytest.param("auto", marks=versions), "explicit", "shard_map"])
def test_on_eight_devices_at_once(mode):
    """Shards this large are copied on JAX's own threads, all of which are waiting in callbacks."""
    ours, formula = NORMS["layer_norm"]
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), "rows", axis_types=(kind,))
    specs = (P("rows"), P(), P())
    x = np.random.default_rng(0).standard_normal((8 * 9, 4096), np.float32)
    args = (x, np.cos(x[0]), np.sin(x[1]))

    def norm(*args):
        return ours(*args, **PALLAS)

    if mode == "shard_map":
        norm = jax.shard_map(norm, mesh=mesh, in_specs=specs, out_specs=specs[0])
    with contextlib.nullcontext() if mode == "auto" else jax.set_mesh(mesh):
        placed = [jax.device_put(arg, NamedSharding(mesh, spec)) for arg, spec in zip(args, specs, strict=True)]
        got = jax.jit(TRANSFORMS["grad"](norm))(*placed)
    assert_close(got, jax.jit(TRANSFORMS["grad"](formula))(*args))


@contextlib.contextmanager
def broken(target, name, replacement):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(target, name, replacement)
        launch._interpreted.cache_clear()
        try:
            yield
        finally:
            launch._interpreted.cache_clear()


REFILLED = Case((13, 4096), center=False)


@slow
def test_a_race_is_an_error_and_the_next_kernel_still_runs():
    schedule = plans.schedule(shapes.calls(REFILLED, device.INTERPRETED)["backward"])
    assert 0 < schedule.stages < schedule.most_tiles
    with broken(plgpu, "commit_smem", lambda: None), pytest.raises(Exception, match="RACE DETECTED"):
        one_case.run(REFILLED, **PALLAS)
    assert not one_case.failures(REFILLED, **PALLAS)


def test_an_access_out_of_bounds_is_an_error():
    def overhanging(share, step):
        return tiles.Rows(jnp.int32(1), None)

    with broken(tiles.Share, "rows", overhanging), pytest.raises(Exception, match="Out-of-bounds"):
        one_case.run(Case((2, 64), center=False), **PALLAS)
