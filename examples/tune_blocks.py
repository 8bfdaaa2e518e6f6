"""Sets each merge in some blocks with our layers against XLA's kernels, on this machine's GPU.

python -m examples.tune_blocks [BLOCK...]
"""

import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp

import fusednorm
from fusednorm.bench.workloads import blocks


def main(names: Sequence[str], shape: tuple[int, ...] = (8, 2048, 2048), budget: float = 60) -> None:
    for name in names:
        model, x = fusednorm.fuse_norms(blocks.Stack(name)), jax.ShapeDtypeStruct(shape, jnp.bfloat16)
        fusednorm.tune(model.apply, jax.eval_shape(model.init, jax.random.key(0), x), x, budget=budget)


if __name__ == "__main__":
    main(sys.argv[1:] or ["ln_mlp", "qwen3", "dit"])
