"""Blocks of AlphaFold 2's pair stack, unedited. They need the packages in .ci/versions/alphafold.txt."""

import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

CHANNELS = 128
BLOCKS = {
    "pair_transition": "Transition",
    "triangle_multiplication_outgoing": "TriangleMultiplication",
    "triangle_multiplication_incoming": "TriangleMultiplication",
}


def is_installed() -> bool:
    return all(map(importlib.util.find_spec, ("alphafold", "colabfold_kernels", "haiku")))


def transformed(name: str, layers: int = 1, use_pallas: bool = False) -> Any:
    """So many of that block with their residual adds, in bf16 and not cut into sub-batches, as Haiku's init and apply.

    `use_pallas` takes ColabFold's hand-written kernels.
    """
    import haiku as hk  # Late, as they are optional.
    from alphafold.model import common_modules, config, modules, utils

    model = config.model_config("model_1_multimer_v3").model
    settings, options = model.global_config, model.embeddings_and_evoformer.evoformer[name]
    settings.use_pallas, settings.zero_init = use_pallas, False

    def forward(pair: jax.Array, mask: jax.Array) -> jax.Array:
        settings.subbatch_size = len(pair)
        common_modules.set_kernel_context(settings)
        with utils.bfloat16_context():
            for _ in range(layers):
                block = getattr(modules, BLOCKS[name])(options, settings)
                if use_pallas:  # Its kernels take the add in, if they are given it.
                    pair = block(pair, mask, is_training=False, residual=pair)
                else:
                    pair += block(pair, mask, is_training=False)
        return pair

    return hk.without_apply_rng(hk.transform(forward))


def block(name: str, residues: int, use_pallas: bool = False) -> tuple[Callable[..., jax.Array], Any, Any, Any]:
    """The block's function, and the types of its parameters, of the pair activations and of their mask."""
    pair = jax.ShapeDtypeStruct((residues, residues, CHANNELS), jnp.bfloat16)
    mask, model = jax.ShapeDtypeStruct((residues, residues), jnp.bfloat16), transformed(name, use_pallas=use_pallas)
    return model.apply, jax.eval_shape(model.init, jax.random.key(0), pair, mask), pair, mask
