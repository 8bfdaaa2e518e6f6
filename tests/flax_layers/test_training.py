"""A small transformer, trained for 200 steps, follows the loss of its twin with Flax's norms."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.flax_layers.support import NORMS, count_norms, layer_class

STEPS, VOCABULARY, LENGTH, WIDTH, HEADS = 200, 16, 8, 32, 2
CAUSAL = np.tri(LENGTH, dtype=bool)[None, None]


def add_norm(norm, x, residual, fused):
    return norm(x, residual=residual) if fused else (norm(x + residual), x + residual)


class Transformer(nn.Module):
    fused: bool

    @nn.compact
    def __call__(self, tokens):
        layer_norm, rms_norm = (layer_class("linen", norm, self.fused) for norm in NORMS)
        x = nn.Embed(VOCABULARY, WIDTH)(tokens) + nn.Embed(LENGTH, WIDTH)(jnp.arange(LENGTH))
        h, x = add_norm(rms_norm(), nn.MultiHeadAttention(HEADS)(layer_norm()(x), mask=CAUSAL), x, self.fused)
        h, _ = add_norm(layer_norm(), nn.Dense(WIDTH)(nn.gelu(nn.Dense(2 * WIDTH)(h))), x, self.fused)
        return nn.Dense(VOCABULARY)(h)


def train(fused):
    """The loss at each step of learning to repeat the previous token."""
    batches = np.random.default_rng(0).integers(VOCABULARY, size=(STEPS, 8, LENGTH))
    apply = Transformer(fused).apply
    parameters = jax.jit(Transformer(fused).init)(jax.random.key(0), batches[0])
    assert count_norms(apply, parameters, batches[0]) == {"fused": 3 * fused, "flax": 3 * (not fused)}
    optimizer = optax.adam(2e-3)

    def loss(parameters, tokens):
        return optax.softmax_cross_entropy_with_integer_labels(apply(parameters, tokens)[:, 1:], tokens[:, :-1]).mean()

    def step(carry, tokens):
        value, gradients = jax.value_and_grad(loss)(carry[0], tokens)
        updates, state = optimizer.update(gradients, carry[1])
        return (optax.apply_updates(carry[0], updates), state), value

    return np.asarray(jax.jit(lambda p: jax.lax.scan(step, (p, optimizer.init(p)), batches)[1])(parameters))


@pytest.mark.slow
def test_follows_its_twin():
    ours, theirs = train(fused=True), train(fused=False)
    assert theirs[-1] < 0.1 * theirs[0]
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)
