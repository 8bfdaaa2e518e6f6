"""Sets each merge in some blocks with our layers against XLA's kernels, on this machine's GPU.

python -m examples.tune_blocks [BLOCK...]
"""

import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp

import fusednorm
from fusednorm.bench.workloads import blocks


def main(names: Sequence[str], shape: tuple[int, ...] = (), budget: float = 45) -> None:
    for name in names:
        sizes = shape or ((768, 768, 128) if name in blocks.NARROW_BLOCKS else (8, 2048, 2048))
        model, x = fusednorm.fuse_norms(blocks.Stack(name)), jax.ShapeDtypeStruct(sizes, jnp.bfloat16)
        fusednorm.tune(model.apply, jax.eval_shape(model.init, jax.random.key(0), x), x, budget=budget)


if __name__ == "__main__":
    main(sys.argv[1:] or ["narrow_mlp", "ln_mlp", "qwen3", "dit"])
