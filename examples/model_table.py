"""Rewrites the README's tables of models. It needs no GPU and no weights.

The figures are `fusednorm.report`'s. MaxText's come from maxtext_step.py, which counts and estimates in the same way.

make test-slow   # once, for other people's models
PYTHONPATH=.venv/others .venv/bin/python -m examples.model_table
"""

import functools
import json
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp

import fusednorm
from examples.smollm2 import SmolLM2
from fusednorm.bench.workloads import blocks, pair_stack
from fusednorm.kernels import offline
from fusednorm.kernels.hlo import traffic
from fusednorm.kernels.report.findings import Report
from fusednorm.kernels.report.text import change

README = Path(__file__).parents[1] / "README.md"
HEADER = (
    "| Model | `fuse`, training: estimated time | Bytes | `fuse`, inference: estimated time | Bytes "
    "| The swap alone: bytes in training, and in inference |\n|---|---|---|---|---|---|\n"
)
BLOCKS = {
    "ln_mlp": "Dense, LayerNorm, GELU",
    "dreamer": "DreamerV3",
    "mamba2": "Mamba 2",
    "gemma3": "Gemma 3",
    "qwen3": "Qwen3",
    "llama": "Llama",
    "gpt2": "GPT-2",
    "dit": "DiT",
}
MAXTEXT = {
    "qwen3": "[MaxText](examples/maxtext_step.py)'s Qwen3 8B: 2 layers on 8 GPUs, with AdamW",
    "llama": "MaxText's Llama 3 8B, set up likewise",
    "llama-sequence": "MaxText's Llama 3 8B, with sequence parallelism",
}
NARROW_HEADER = (
    "| Block | Inference: bytes with XLA | With `fuse` | With ColabFold's kernels | `fuse`: estimated time "
    "| Training: bytes with XLA | With `fuse` | `fuse`: estimated time |\n|---|---|---|---|---|---|---|---|\n"
)
NARROW = {
    "narrow_mlp": "LayerNorm, Dense, ReLU, Dense and an add",
    "pair_transition": "AlphaFold 2's pair transition",
    "triangle_multiplication_outgoing": "Its outgoing triangle multiplication",
    "triangle_multiplication_incoming": "Its incoming one",
}
RESIDUES = 768
WITH_OWN_NORMS = ("smollm2", "llama")
Subject = tuple[Any, ...]  # A function and its arguments.


def _in_bf16(parameters: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, jnp.bfloat16), parameters)


def _variables(model: nn.Module, x: jax.ShapeDtypeStruct) -> Any:
    return jax.eval_shape(model.init, jax.random.key(0), x)


def block(name: str) -> Subject:
    model, x = blocks.Stack(name), jax.ShapeDtypeStruct((8, 2048, 2048), jnp.bfloat16)
    return model.apply, _variables(model, x), x


def smollm2() -> Subject:
    tokens = jax.ShapeDtypeStruct((8, 2048), jnp.int32)
    return SmolLM2(attention="cudnn").apply, _in_bf16(_variables(SmolLM2(), tokens)), tokens


def _hugging_face(kind: Any, config: Any, batch: int, length: int) -> Subject:
    model = kind(config, dtype=jnp.bfloat16, _do_init=False)
    tokens = jax.ShapeDtypeStruct((batch, length), jnp.int32)
    return (lambda parameters, ids: model(ids, params=parameters)[0]), _in_bf16(model.params_shape_tree), tokens


def llama(layers: int = 2) -> Subject:
    """Hugging Face's Llama at the sizes of Llama 3 8B, which has 32 layers."""
    from transformers import FlaxLlamaForCausalLM, LlamaConfig

    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = LlamaConfig(vocab_size=128256, num_hidden_layers=layers, max_position_embeddings=2048, **sizes)
    return _hugging_face(FlaxLlamaForCausalLM, config, 1, 2048)


def bert() -> Subject:
    from transformers import BertConfig, FlaxBertModel

    return _hugging_face(FlaxBertModel, BertConfig(), 32, 512)


MODELS: dict[str, tuple[str, Callable[[], Subject]]] = {
    **{f"{name} block": (f"{label} blocks", functools.partial(block, name)) for name, label in BLOCKS.items()},
    "smollm2": ("[SmolLM2 135M](examples/smollm2.py), 8 x 2048 tokens", smollm2),
    "bert": ("Hugging Face's BERT base, 32 x 512 tokens", bert),
    "llama": ("Hugging Face's Llama, 2 layers at 8B's sizes, 2048 tokens", llama),
}


def with_our_layers(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, as if it said `FusedLayerNorm` for `nn.LayerNorm`, and so on. Parameters keep their paths."""
    names = ("LayerNorm", "RMSNorm", "GroupNorm")
    layers: dict[str, Any] = {name: type(name, (getattr(fusednorm, f"Fused{name}"),), {}) for name in names}

    def swapped(*arguments: Any) -> Any:
        with mock.patch.multiple(nn, **layers):
            return function(*arguments)

    return swapped


def report(name: str) -> Report:
    return fusednorm.report(*MODELS[name][1](), gpu="H100")


def _cells(before: dict[str, Any], after: dict[str, Any]) -> str:
    return " | ".join(change(before[figure], after[figure]) for figure in ("estimated_seconds", "bytes"))


def swap_cell(name: str, found: Report) -> str:
    """What our layers change with no `fuse`, in a model whose norms are Flax's."""
    if name in WITH_OWN_NORMS:
        return "|"
    function, *arguments = MODELS[name][1]()
    swapped = fusednorm.report(with_our_layers(function), *arguments, gpu="H100")
    assert found.training and swapped.training
    pairs = (found.training, swapped.training), (found.inference, swapped.inference)
    return f"{', '.join(change(flax.before.bytes, ours.before.bytes) for flax, ours in pairs)} |"


def row(name: str, found: Report) -> str:
    """Its cells for `fuse`."""
    assert found.training is not None
    training, inference = (_cells(vars(each.before), vars(each.after)) for each in (found.training, found.inference))
    return f"| {MODELS[name][0]} | {training} | {inference} |"


def maxtext_counts(name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The counts before and after `fuse`."""
    command = [sys.executable, "-m", "examples.maxtext_step", name]
    printed = subprocess.run(command, cwd=README.parent, check=True, stdout=subprocess.PIPE, text=True).stdout
    found = json.loads(printed.splitlines()[-1])
    return found["before"], found["after"]


def maxtext_row(name: str, before: dict[str, Any], after: dict[str, Any]) -> str:
    return f"| {MAXTEXT[name]} | {_cells(before, after)} | | | |\n"


def narrow_row(name: str) -> str:
    """Its bytes are in units of the block's input."""
    x = jax.ShapeDtypeStruct((RESIDUES, RESIDUES, pair_stack.CHANNELS), jnp.bfloat16)
    unit, theirs = x.size * x.dtype.itemsize, ""
    if name in pair_stack.BLOCKS:
        found = fusednorm.report(*pair_stack.block(name, RESIDUES), gpu="H100")
        # Their kernels work in place, so XLA would copy an input that is not donated.
        compiled = offline.compile_for(*pair_stack.block(name, RESIDUES, use_pallas=True), donate_argnums=1)
        theirs = f"{traffic.count(compiled).bytes / unit:.0f} "
    else:
        model = blocks.Stack(name, depth=1)
        found = fusednorm.report(model.apply, _variables(model, x), x, gpu="H100")
    assert found.training is not None
    cells = [
        f"{each.before.bytes / unit:.0f} | {each.after.bytes / unit:.0f} | {beside}"
        f"{change(vars(each.before)['estimated_seconds'], vars(each.after)['estimated_seconds'])}"
        for each, beside in ((found.inference, f"{theirs}| "), (found.training, ""))
    ]
    return f"| {NARROW[name]} | {' | '.join(cells)} |\n"


def _write(header: str, rows: list[str]) -> None:
    table = re.compile(re.escape(header) + r"(\|.*\n)*")
    README.write_text(table.sub(lambda _: header + "".join(rows), README.read_text()))


def main() -> None:
    _write(NARROW_HEADER, list(map(narrow_row, NARROW)))
    rows = [maxtext_row(name, *maxtext_counts(name)) for name in MAXTEXT]
    for name in MODELS:
        found = report(name)
        rows.append(f"{row(name, found)} {swap_cell(name, found)}\n")
        print(rows[-1], end="", flush=True)
    _write(HEADER, rows)


if __name__ == "__main__":
    main()
