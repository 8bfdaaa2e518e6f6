"""Pretrained models on real text, with default settings: the loss and all gradients, as an H100 would run them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples import smollm2
from fusednorm import fuse, fuse_norms
from fusednorm.kernels import compat
from fusednorm.kernels.ir.device import H100
from tests import machine_code
from tests.machine_code.support import with_sms

pytestmark = [pytest.mark.slow, pytest.mark.gpu_compiler, pytest.mark.machine_code]
LONG = pytest.mark.long


def loss_and_gradients(apply, variables, tokens, gpu):
    def loss(variables, tokens):
        log_probabilities = jax.nn.log_softmax(apply(variables, tokens[..., :-1]).astype(jnp.float32))
        return -jnp.take_along_axis(log_probabilities, tokens[..., 1:, None], -1).mean()

    arrays = jax.device_get(variables), tokens.astype(np.int32)
    (value, gradients), launches = machine_code.run(jax.value_and_grad(loss), *arrays, gpu=gpu)
    return float(value), gradients, [launch.kernel.name for launch in launches]


def errors(found, wanted):
    """Relative L2, for each parameter."""
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True)
    return np.array([np.linalg.norm(np.float32(a) - np.float32(b)) / np.linalg.norm(np.float32(b)) for a, b in pairs])


def check(plain, fused, variables, tokens, dtype, backwards, gpu=H100):
    """In bf16 both are held to the f32 gradients, since two runs that round differently drift apart."""
    (loss, gradients, names), (wanted_loss, wanted, _) = (
        loss_and_gradients(apply, variables, tokens, gpu) for apply in (fused(dtype), plain(dtype))
    )
    print(f"{len(names)} launches of ours; loss {loss} against {wanted_loss}; {errors(gradients, wanted).max()=}")
    assert sum("backward" in name for name in names) >= backwards
    assert loss == pytest.approx(wanted_loss, rel=1e-5 if dtype == jnp.float32 else 1e-2)
    if dtype == jnp.float32:
        assert errors(gradients, wanted).max() < 1e-3
    else:
        wide = jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), variables)
        _, truth, _ = loss_and_gradients(plain(jnp.float32), wide, tokens, gpu)
        ours, theirs = errors(gradients, truth), errors(wanted, truth)
        print(f"{np.median(ours)=} {np.median(theirs)=} {ours.max()=} {theirs.max()=}")
        assert np.median(ours) < 1.25 * np.median(theirs) and ours.max() < 1.5 * theirs.max()


@pytest.mark.skipif(not compat.HAS_HOOK, reason="XLA calls no pass before JAX 0.11")
@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    ("layers", "rows", "dtype"),
    [
        (2, 1, jnp.bfloat16),
        pytest.param(30, 1, jnp.float32, marks=LONG),
        pytest.param(30, 1, jnp.bfloat16, marks=LONG),
        pytest.param(2, 32, jnp.float32, marks=LONG),
    ],
)
def test_smollm2_under_fuse(layers, rows, dtype):
    """For few tokens on 132 SMs, XLA splits each matmul and finishes it in the norm's kernel. So those get two SMs."""
    model, variables = smollm2.load(dtype)
    model = model.clone(config=dataclasses.replace(model.config, num_hidden_layers=layers))
    unused = {f"layers_{index}" for index in range(layers, 30)}
    variables = {"params": {name: each for name, each in variables["params"].items() if name not in unused}}
    tokens = np.resize(smollm2.tokenize(smollm2.TEXT.read_text()), (rows, 65))
    gpu = H100 if rows > 1 else with_sms(2)
    check(lambda _: model.apply, lambda _: fuse(model.apply), variables, tokens, dtype, layers + 1, gpu)


@pytest.mark.timeout(1500)
@pytest.mark.parametrize("dtype", [jnp.float32, pytest.param(jnp.bfloat16, marks=LONG)])
def test_distilgpt2_with_our_layers(dtype):
    from examples import distilgpt2  # Late, as it needs the `examples` extra.

    model, variables = distilgpt2.load(dtype)
    tokens = distilgpt2.tokenize(distilgpt2.TEXT.read_text())[:49]

    def plain(dtype):
        return model.clone(dtype=dtype).apply

    check(plain, lambda dtype: fuse_norms(model.clone(dtype=dtype)).apply, variables, tokens, dtype, backwards=13)
