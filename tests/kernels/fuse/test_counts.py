"""What the pass gains, counted for H100s."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples import model_table
from fusednorm.bench.workloads.neighbourhoods import NEIGHBOURHOODS
from fusednorm.kernels import offline
from tests.functions import training
from tests.kernels.fuse import others, support

pytestmark = support.MARKS
SLOW, BF16 = pytest.mark.slow, jnp.bfloat16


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
def test_no_loss_where_xla_fuses_a_copy_into_its_norm(name):
    arguments = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((16, 1024, 768), (768, 768))]
    assert max(ratios(BESIDE_A_COPY[name], *arguments)) <= 1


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
        for t in place.types_at((16384, 8192)).values()
    ]
    before, after = support.counts(lambda wrap: training(wrap(place.function)), arguments, arguments[0])
    assert after.bytes < 0.8 * before.bytes


@pytest.mark.others
@pytest.mark.timeout(1500)  # Four compilations of a large model, with some forty kernels.
@pytest.mark.parametrize(
    ("build", "most"),
    [
        pytest.param(lambda: others.unet_block((8, 64, 64, 320), 320, BF16), 0.9, id="a block"),
        pytest.param(others.unet, 0.93, id="unet", marks=pytest.mark.long),
        pytest.param(others.vae_decoder, 0.82, id="vae", marks=pytest.mark.long),
    ],
)
def test_diffusers(build, most):
    model = build()
    inference, step = ratios(model.apply, *jax.eval_shape(model.init))
    assert inference <= 1 and step <= most


MAXTEXT = {"qwen3": 0.98, "llama": 0.985, "llama-explicit": 0.985, "llama-sequence": 0.995, "llama-tensor": 1.0}


@pytest.mark.others
@pytest.mark.parametrize("name", [n if n == "qwen3" else pytest.param(n, marks=pytest.mark.long) for n in MAXTEXT])
def test_maxtext(name):
    before, after = model_table.maxtext_counts(name)
    assert after["bytes"] <= MAXTEXT[name] * before["bytes"]
    assert all(after[figure] == before[figure] for figure in ("collectives", "collective_bytes", "kinds"))
    assert after["temporary_bytes"] <= 1.05 * before["temporary_bytes"]
    assert (
        name not in model_table.MAXTEXT
        or model_table.maxtext_row(name, before, after) in model_table.README.read_text()
    )
