"""What the pass gains, counted for H100s."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusednorm
from examples import model_table
from fusednorm.bench.workloads.neighbourhoods import NEIGHBOURHOODS, training_step
from fusednorm.kernels import offline
from fusednorm.kernels.backends import triton as triton_backend
from fusednorm.kernels.backends.machine_code import kernel_stats
from fusednorm.kernels.backends.planning import noted
from fusednorm.kernels.fuse import compiling
from fusednorm.kernels.fuse.merged import Build
from fusednorm.kernels.hlo import traffic
from fusednorm.kernels.ir.device import H100
from tests.kernels.fuse import support
from tests.kernels.fusion import others
from tests.kernels.fusion.support import training
from tests.kernels.fusion.test_neighbourhoods import SHARES

pytestmark = support.MARKS
SLOW, BF16 = pytest.mark.slow, jnp.bfloat16
# XLA joins the gradients of Q and K with V's in a kernel that is not along the rows, and that works them out again.
MOST = {"qkv_slices": 1.57}


def check_against_the_least(name, shape, function=None):
    place = NEIGHBOURHOODS[name]
    types, fused = place.types_at(shape), fusednorm.fuse(function or place.function)
    forward = offline.compile_for(lambda arguments: fused(**arguments), types)
    step = offline.compile_for(training_step(fused), types, jax.eval_shape(place.function, **types))
    least = place.least_bytes(types)
    assert traffic.count(forward).bytes <= 1.06 * least["forward"]
    assert traffic.count(step).bytes <= MOST.get(name, 1.06) * least["training"]
    for launch in noted.launches_in(forward.as_text() + step.as_text()):
        if launch.call.region.is_merged:
            (kernel,) = (
                each.kernel for each in compiling.compiled(Build(launch.call, triton_backend.plan_for(launch.call)))
            )
            most = SHARES.get(name, (0.6, 0.6))["backward" in launch.name]
            assert kernel.spilled_bytes == 0 and kernel_stats.analyse(kernel, H100).arithmetic_share <= most, (
                launch.name
            )


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        pytest.param(name, shape, id=f"{name} {shape}", marks=pytest.mark.versions if name == "gelu_after" else SLOW)
        for name, place in NEIGHBOURHOODS.items()
        for shape in place.shapes * (not place.by_hand)
    ],
)
@pytest.mark.sweep
def test_neighbourhoods(name, shape):
    check_against_the_least(name, shape)


ROUND_OUR_LAYERS = {
    "gelu_after": lambda x, scale, bias: nn.gelu(fusednorm.layer_norm(x, scale, bias, dtype=BF16)),
    "gate_before": lambda x, z, scale: fusednorm.rms_norm(x * nn.silu(z), scale, dtype=BF16),
    "group_silu": lambda x, scale, bias: nn.silu(fusednorm.group_norm(x, scale, bias, num_groups=32, dtype=BF16)),
}


@SLOW
@pytest.mark.parametrize("name", ROUND_OUR_LAYERS)
def test_our_layers_get_their_neighbours(name):
    check_against_the_least(name, NEIGHBOURHOODS[name].shapes[0], ROUND_OUR_LAYERS[name])


def ratios(apply, *arguments):
    """Of the bytes, in inference and in training."""
    inference = support.counts(lambda wrap: wrap(apply), *arguments)
    step = support.counts(lambda wrap: training(wrap(apply)), arguments, jax.eval_shape(apply, *arguments))
    return [after.bytes / before.bytes for before, after in (inference, step)]


def _ln(x):
    return nn.LayerNorm(use_scale=False, use_bias=False).apply({}, x)


BESIDE_A_COPY = {
    "a class token": lambda x, w: _ln(x)[:, 0] @ w,
    "two streams joined": lambda x, w: jnp.concatenate([_ln(x @ w), _ln(x @ w.T)], 1) @ w,
    "channels first": lambda x, w: _ln(x.mT).mT,
    "an int8 result": lambda x, w: ((_ln(x) * 30).astype(jnp.int8), w * 2)[::-1],
}


@SLOW
@pytest.mark.parametrize("name", BESIDE_A_COPY)
@pytest.mark.sweep
def test_no_loss_where_xla_fuses_a_copy_into_its_norm(name):
    arguments = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((16, 1024, 768), (768, 768))]
    found = fusednorm.report(BESIDE_A_COPY[name], *arguments)
    assert found.inference.bytes_ratio <= 1 and found.training.bytes_ratio <= 1


class Bottlenecks(nn.Module):
    """Two blocks of ResNet-50's first stage."""

    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            y = x
            for index, (channels, size) in enumerate(((64, 1), (64, 3), (256, 1))):
                y = nn.BatchNorm(False, dtype=BF16)(nn.Conv(channels, (size, size), use_bias=False, dtype=BF16)(y))
                y = nn.relu(y + x if index == 2 else y)
            x = y
        return x


@SLOW
def test_batch_norm_on_eight_gpus():
    model, mesh = Bottlenecks(), jax.sharding.Mesh(np.array(offline.devices()), "data")
    x = jax.ShapeDtypeStruct((1024, 56, 56, 256), BF16, sharding=jax.NamedSharding(mesh, jax.P("data")))
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda leaf: leaf.update(sharding=jax.NamedSharding(mesh, jax.P())), variables)

    def loss(variables, x):
        y, statistics = model.apply(variables, x, mutable=["batch_stats"])
        return jnp.square(y.astype(jnp.float32)).mean(), statistics

    before, after = support.counts(lambda wrap: jax.grad(wrap(loss), has_aux=True), variables, x)
    assert after.bytes <= 0.96 * before.bytes


@SLOW
def test_a_row_that_is_split_over_devices_gains_on_each_side_of_its_sum():
    mesh = jax.sharding.Mesh(np.array(offline.devices()), "model")
    place = NEIGHBOURHOODS["gelu_after"]
    arguments = [
        t.update(sharding=jax.NamedSharding(mesh, jax.P(*[None] * (t.ndim - 1), "model")))
        for t in place.types(16384, 8192).values()
    ]
    before, after = support.counts(lambda wrap: training(wrap(place.function)), arguments, arguments[0])
    assert after.bytes < 0.8 * before.bytes


@pytest.mark.others
@pytest.mark.timeout(1500)  # Four compilations of a large model, with some forty kernels.
@pytest.mark.long
@pytest.mark.parametrize(("build", "most"), [(others.unet, 0.93), (others.vae_decoder, 0.82)], ids=["unet", "vae"])
def test_diffusers(build, most):
    model = build()
    inference, step = ratios(model.apply, *jax.eval_shape(model.init))
    assert inference <= 1 and step <= most


MAXTEXT = {"qwen3": 0.98, "llama": 0.985, "llama-explicit": 0.985, "llama-sequence": 0.995, "llama-tensor": 1.0}


@pytest.mark.others
@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.long] * (name != "qwen3")) for name in MAXTEXT])
def test_maxtext(name):
    before, after = model_table.maxtext_counts(name)
    assert after["bytes"] <= MAXTEXT[name] * before["bytes"]
    assert all(after[figure] == before[figure] for figure in ("collectives", "collective_bytes", "kinds"))
    assert after["temporary_bytes"] <= 1.05 * before["temporary_bytes"]
    assert (
        name not in model_table.MAXTEXT
        or model_table.maxtext_row(name, before, after) in model_table.README.read_text()
    )
