"""Runs the pretrained SmolLM2-135M-Instruct, and prints what `fuse` does to it and to its perplexity.

    pip install -e '.[examples,cost]'
    python examples/smollm2.py [--dtype float32] [--text FILE] [--tokens N]

The first run downloads 270 MB from Hugging Face. The model below has its own RMSNorm and RoPE, and knows nothing of
fusednorm. With no GPU the generated kernels run in Triton's interpreter, which is slow, so it reads only a few tokens.
The default text was written by a language model.
"""

import argparse
import dataclasses
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

import fusednorm

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).with_name("lighthouse.txt")


@dataclasses.dataclass(frozen=True)
class Config:
    """The sizes, with the names and values of the model's config.json."""

    vocab_size: int = 49152
    hidden_size: int = 576
    intermediate_size: int = 1536
    num_hidden_layers: int = 30
    num_attention_heads: int = 9
    num_key_value_heads: int = 3
    max_position_embeddings: int = 8192
    rms_norm_eps: float = 1e-5
    rope_theta: float = 100000


class RMSNorm(nn.Module):
    epsilon: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        weight = self.param("weight", nn.initializers.ones, x.shape[-1:])
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + self.epsilon)
        return weight * wide.astype(x.dtype)


def rope(x: jax.Array, theta: float) -> jax.Array:
    *_, length, _, width = x.shape
    angles = jnp.arange(length)[:, None, None] * theta ** (-jnp.arange(0, width, 2) / width)
    cos, sin = (jnp.tile(f(angles), 2).astype(x.dtype) for f in (jnp.cos, jnp.sin))
    first, second = jnp.split(x, 2, -1)
    return x * cos + jnp.concatenate([-second, first], -1) * sin


def linear(width: int, name: str) -> nn.Dense:
    return nn.Dense(width, use_bias=False, name=name)


class Layer(nn.Module):
    config: Config
    attention: str | None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        c, head = self.config, self.config.hidden_size // self.config.num_attention_heads
        h = RMSNorm(c.rms_norm_eps, name="input_layernorm")(x)
        heads = {"q_proj": c.num_attention_heads, "k_proj": c.num_key_value_heads, "v_proj": c.num_key_value_heads}
        q, k, v = (linear(n * head, name)(h).reshape(*x.shape[:-1], n, head) for name, n in heads.items())
        q, k = rope(q, c.rope_theta), rope(k, c.rope_theta)
        h = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=self.attention)
        x += linear(c.hidden_size, "o_proj")(h.reshape(x.shape))
        h = RMSNorm(c.rms_norm_eps, name="post_attention_layernorm")(x)
        h = nn.silu(linear(c.intermediate_size, "gate_proj")(h)) * linear(c.intermediate_size, "up_proj")(h)
        return x + linear(c.hidden_size, "down_proj")(h)


class SmolLM2(nn.Module):
    """The model, which computes in its parameters' dtype."""

    config: Config = Config()
    attention: str | None = None

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        words = nn.Embed(self.config.vocab_size, self.config.hidden_size, name="embed_tokens")
        x = words(tokens)
        for index in range(self.config.num_hidden_layers):
            x = Layer(self.config, self.attention, name=f"layers_{index}")(x)
        return words.attend(RMSNorm(self.config.rms_norm_eps, name="norm")(x))


def download(name: str) -> str:
    from huggingface_hub import hf_hub_download  # Late, so that the model alone needs no extra.

    return hf_hub_download(REPOSITORY, name)


def load(dtype: Any) -> tuple[SmolLM2, Any]:
    from safetensors.flax import load_file

    stored = json.loads(Path(download("config.json")).read_text())
    flat = {}
    for name, tensor in load_file(download("model.safetensors")).items():
        # `model.layers.0.mlp.up_proj.weight` becomes `layers_0/up_proj/kernel`.
        *path, _ = name.replace("layers.", "layers_").replace("self_attn.", "").replace("mlp.", "").split(".")[1:]
        leaf = "kernel" if path[-1].endswith("_proj") else "embedding" if path[-1] == "embed_tokens" else "weight"
        flat[*path, leaf] = (tensor.T if leaf == "kernel" else tensor).astype(dtype)
    config = Config(**{field.name: stored[field.name] for field in dataclasses.fields(Config)})
    return SmolLM2(config), {"params": traverse_util.unflatten_dict(flat)}


def tokenize(text: str) -> np.ndarray:
    from tokenizers import Tokenizer

    return np.array(Tokenizer.from_file(download("tokenizer.json")).compile().encode(text).ids)


def perplexity(apply: Callable[..., jax.Array], variables: Any, tokens: np.ndarray) -> float:
    logits = jax.jit(apply)(variables, tokens[None, :-1])[0].astype(jnp.float32)
    return math.exp(-jax.nn.log_softmax(logits)[np.arange(len(logits)), tokens[1:]].mean())


def main(command_line: list[str] | None = None) -> None:
    has_gpu = jax.default_backend() == "gpu"
    parser = argparse.ArgumentParser(description="What fuse does to SmolLM2, and its perplexity with and without.")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--text", type=Path, default=TEXT, help="a UTF-8 file")
    parser.add_argument("--tokens", type=int, default=2048 if has_gpu else 64, help="the most to read of it")
    arguments = parser.parse_args(command_line)
    if not arguments.text.is_file():
        parser.error(f"--text must be a file, but {arguments.text} is not one")
    if not 2 <= arguments.tokens <= Config.max_position_embeddings:
        parser.error(f"--tokens must be from 2 to {Config.max_position_embeddings}, but is {arguments.tokens}")
    tokens = tokenize(arguments.text.read_text(encoding="utf-8"))[: arguments.tokens]
    if len(tokens) < 2:
        parser.error(f"--text must have at least 2 tokens, but {arguments.text} has {len(tokens)}")

    model, variables = load(jnp.dtype(arguments.dtype))
    # As it would be trained on a GPU. cuDNN's attention takes no f32.
    trained = model.clone(attention="cudnn" if arguments.dtype == "bfloat16" else None)
    print(fusednorm.report(trained.apply, variables, np.resize(tokens, (8, 2048))), end="\n\n")

    # By default `fuse` leaves a lone RMSNorm to XLA in inference. This forces every merge that is legal.
    fused = fusednorm.fuse(model.apply, implementation="triton", interpret=not has_gpu)
    where = jax.devices()[0].device_kind if has_gpu else "an H100's program, interpreted on the CPU"
    print(f"Perplexity of {REPOSITORY} in {arguments.dtype} on {len(tokens)} tokens ({where})")
    plain, ours = (perplexity(apply, variables, tokens) for apply in (model.apply, fused))
    print(f"  without fuse {plain:8.3f}\n  with fuse    {ours:8.3f}  {ours / plain - 1:+.3%}")


if __name__ == "__main__":
    main()
