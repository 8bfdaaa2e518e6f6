"""Runs the pretrained DistilGPT2 in Flax, and prints its perplexity with Flax's norms and with fused ones.

    pip install -e '.[examples]'
    python examples/distilgpt2.py [--dtype float16] [--text FILE]

The first run downloads 350 MB from Hugging Face. The model below knows nothing of fusednorm: `fuse_norms` swaps its
norms from outside. The default text was written by a language model for this example.
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from huggingface_hub import hf_hub_download
from jax.typing import DTypeLike
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from fusednorm import cast_params, fuse_norms

REPOSITORY = "distilbert/distilgpt2"
TEXT = Path(__file__).with_name("lighthouse.txt")


class Block(nn.Module):
    heads: int
    epsilon: float
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        length, width = x.shape
        h = nn.LayerNorm(self.epsilon, self.dtype, name="ln_1")(x)
        query, key, value = nn.Dense(3 * width, name="attn_c_attn")(h).reshape(length, 3, self.heads, -1).swapaxes(0, 1)
        h = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += nn.Dense(width, name="attn_c_proj")(h.reshape(x.shape))
        h = nn.LayerNorm(self.epsilon, self.dtype, name="ln_2")(x)
        return x + nn.Dense(width, name="mlp_c_proj")(nn.gelu(nn.Dense(4 * width, name="mlp_c_fc")(h)))


class GPT2(nn.Module):
    vocabulary: int
    context: int
    width: int
    layers: int
    heads: int
    epsilon: float
    dtype: DTypeLike

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        words = nn.Embed(self.vocabulary, self.width, name="wte")
        x = words(tokens) + nn.Embed(self.context, self.width, name="wpe")(jnp.arange(len(tokens)))
        for index in range(self.layers):
            x = Block(self.heads, self.epsilon, self.dtype, name=f"h_{index}")(x)
        x = nn.LayerNorm(self.epsilon, self.dtype, name="ln_f")(x)
        # In f32: most logits lie between -100 and -50, where bf16 has steps of up to 0.5.
        return jnp.matmul(x, words.embedding.T, preferred_element_type=jnp.float32)


def _flax_path(name: str) -> tuple[str, ...]:
    """`transformer.h.0.attn.c_attn.weight` becomes `h_0/attn_c_attn/kernel`."""
    for joined in (".h.", ".attn.", ".mlp."):
        name = name.replace(joined, f"{joined[:-1]}_")
    _, *layers, leaf = name.split(".")
    if leaf == "weight":
        leaf = "scale" if layers[-1].startswith("ln") else "embedding" if layers[-1] in ("wte", "wpe") else "kernel"
    return (*layers, leaf)


def load(dtype: DTypeLike) -> tuple[GPT2, Any]:
    """The model and its variables, which are in `dtype` except for the norms'."""
    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text())
    sizes = (config[name] for name in ("vocab_size", "n_positions", "n_embd", "n_layer", "n_head"))
    tensors = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    # `attn.bias` is a stored causal mask, not a parameter.
    flat = {_flax_path(name): tensor for name, tensor in tensors.items() if not name.endswith(".attn.bias")}
    variables = cast_params({"params": traverse_util.unflatten_dict(flat)}, dtype)
    return GPT2(*sizes, config["layer_norm_epsilon"], dtype), jax.device_put(variables)


def tokenize(text: str) -> np.ndarray:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    return np.array(tokenizer.encode(text).ids)


def perplexity(model: GPT2, variables: Any, tokens: np.ndarray) -> float:
    @jax.jit
    def mean_surprise(variables: Any, tokens: jax.Array) -> jax.Array:
        log_probabilities = jax.nn.log_softmax(model.apply(variables, tokens[:-1]))
        return -jnp.take_along_axis(log_probabilities, tokens[1:, None], -1).mean()

    return math.exp(mean_surprise(variables, tokens))


def compare(model: GPT2, variables: Any, tokens: np.ndarray) -> dict[str, float]:
    models = {
        "Flax": model,
        "fusednorm": fuse_norms(model),
        "fusednorm, promote_stats=False": fuse_norms(model, promote_stats=False),
    }
    return {name: perplexity(variant, variables, tokens) for name, variant in models.items()}


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="DistilGPT2's perplexity with Flax's norms and with fused ones.")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--text", type=Path, default=TEXT, help="a UTF-8 file, read as far as the model's context")
    arguments = parser.parse_args(command_line)
    if not arguments.text.is_file():
        parser.error(f"--text must be a file, but {arguments.text} is not one")
    tokens = tokenize(arguments.text.read_text(encoding="utf-8"))
    if len(tokens) < 2:
        parser.error(f"--text must have at least 2 tokens, but {arguments.text} has {len(tokens)}")

    model, variables = load(jnp.dtype(arguments.dtype))
    tokens = tokens[: model.context]
    print(f"Perplexity of {REPOSITORY} in {arguments.dtype} on {len(tokens)} tokens ({jax.default_backend()})")
    results = compare(model, variables, tokens)
    for name, value in results.items():
        print(f"  {name:<32}{value:8.3f}  {value / results['Flax'] - 1:+.3%}")


if __name__ == "__main__":
    main()
