"""Models that we did not write, unedited. Each is a function of its parameters and its input."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Model(NamedTuple):
    apply: Callable
    init: Callable  # Gives the arguments of `apply`.
    norms: int


def _hugging_face(module, batch, tokens, norms, *extra):
    def apply(parameters, ids):
        positions = jnp.broadcast_to(jnp.arange(tokens), ids.shape)
        return module.apply(parameters, ids, jnp.ones_like(ids), *(jnp.zeros_like(ids) for _ in extra), positions)[0]

    def init():
        ids = jax.random.randint(jax.random.key(0), (batch, tokens), 0, module.config.vocab_size)
        return module.init(jax.random.key(1), ids, jnp.ones_like(ids), *(ids * 0 for _ in extra), ids * 0), ids

    return Model(apply, init, norms)


def llama(batch, tokens, width, dtype, layers=2, **sizes):
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_flax_llama import FlaxLlamaModule

    sizes = dict(intermediate_size=2 * width, num_attention_heads=width // 64, vocab_size=1000) | sizes
    config = LlamaConfig(hidden_size=width, num_hidden_layers=layers, max_position_embeddings=max(tokens, 128), **sizes)
    return _hugging_face(FlaxLlamaModule(config, dtype), batch, tokens, 2 * layers + 1)


def bert(batch, tokens, width, dtype):
    from transformers import BertConfig
    from transformers.models.bert.modeling_flax_bert import FlaxBertModule

    sizes = dict(intermediate_size=4 * width, num_attention_heads=width // 64, vocab_size=1000)
    config = BertConfig(hidden_size=width, num_hidden_layers=2, **sizes)
    return _hugging_face(FlaxBertModule(config, dtype, add_pooling_layer=False), batch, tokens, 5, "types")


def equinox(batch, tokens, width, dtype):
    import equinox as eqx

    def init():
        first, second, third = jax.random.split(jax.random.key(0), 3)
        layers = [eqx.nn.Linear(width, width, dtype=dtype, key=first), eqx.nn.LayerNorm(width, dtype=dtype)]
        layers += [eqx.nn.Lambda(jax.nn.gelu), eqx.nn.Linear(width, width, dtype=dtype, key=second)]
        model = eqx.nn.Sequential([*layers, eqx.nn.RMSNorm(width, dtype=dtype)])
        return eqx.filter(model, eqx.is_array), jax.random.normal(third, (batch, tokens, width), dtype)

    def apply(arrays, x):
        return jax.vmap(jax.vmap(eqx.tree_at(lambda m: m[2].fn, arrays, jax.nn.gelu, is_leaf=lambda v: v is None)))(x)

    return Model(apply, init, 2)


def haiku(batch, tokens, width, dtype):
    import haiku as hk

    @hk.without_apply_rng
    @hk.transform
    def model(x):
        x += hk.nets.MLP([2 * width, width])(hk.LayerNorm(-1, True, True)(x))
        return jax.nn.relu(hk.RMSNorm(-1)(hk.Linear(width)(x)))

    def init():
        x = jax.random.normal(jax.random.key(0), (batch, tokens, width), dtype)
        return model.init(jax.random.key(1), x), x

    return Model(model.apply, init, 2)


def _diffusers(module, x, *others):
    def init():
        keys = jax.random.split(jax.random.key(0), 3)
        arrays = [jax.random.normal(key, shape, module.dtype) for key, shape in zip(keys, (x, *others), strict=False)]
        return module.init(keys[2], *arrays), *arrays

    return Model(module.apply, init, 2)


def unet_block(shape, channels, dtype):
    from diffusers.models.resnet_flax import FlaxResnetBlock2D

    return _diffusers(FlaxResnetBlock2D(shape[-1], channels, dtype=dtype), shape, (shape[0], 4 * channels))


def vae_block(shape, channels, dtype):
    from diffusers.models.vae_flax import FlaxResnetBlock2D

    return _diffusers(FlaxResnetBlock2D(shape[-1], channels, dtype=dtype), shape)


def unet():
    """Stable Diffusion's first two levels, with one layer each and cross-attention in the second."""
    from diffusers import FlaxUNet2DConditionModel

    blocks = dict(
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"), up_block_types=("CrossAttnUpBlock2D", "UpBlock2D")
    )
    sizes = dict(sample_size=64, block_out_channels=(320, 640), layers_per_block=1, cross_attention_dim=768)
    module = FlaxUNet2DConditionModel(**blocks, **sizes, dtype=jnp.bfloat16)

    def init():
        arrays = jnp.zeros((8, 4, 64, 64), module.dtype), jnp.zeros(8, int), jnp.zeros((8, 77, 768), module.dtype)
        return module.init(jax.random.key(0), *arrays), *arrays

    return Model(lambda *arguments: module.apply(*arguments).sample, init, 0)


def vae_decoder():
    """Stable Diffusion's, for four images of 256 x 256."""
    from diffusers.models.vae_flax import FlaxDecoder

    return _diffusers(
        FlaxDecoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512), 2, dtype=jnp.bfloat16), (4, 32, 32, 4)
    )


MODELS = {model.__name__: model for model in (llama, bert, equinox, haiku)}
