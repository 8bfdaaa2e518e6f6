"""Blocks whose matmuls are narrow enough to join their norm's kernel: two in Flax, and AlphaFold 2's."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fusednorm import fuse
from fusednorm.bench.workloads import blocks, pair_stack
from fusednorm.bench.workloads.block_models import LAYERS, BlockConfig
from fusednorm.bench.workloads.models import Model

TYPICAL_SHAPE, SMALL_SHAPE = (768 * 768, 128), (32 * 32, 128)
NARROW_BLOCKS = (*blocks.NARROW_BLOCKS, *pair_stack.BLOCKS)
HEADLINE = ("narrow_mlp",)
COLABFOLD = ("colabfold", "flax")


@dataclasses.dataclass(frozen=True)
class PairConfig(BlockConfig):
    """Its `flax` variant is the unedited block, and its `colabfold` variant has that project's own kernels."""

    @property
    def x(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((math.isqrt(self.rows), math.isqrt(self.rows), self.width), jnp.dtype(self.dtype))

    @property
    def misfit(self) -> str | None:
        if not pair_stack.is_installed():
            return f"{self.block} needs: pip install --no-deps -r .ci/versions/alphafold.txt"
        if self.x.size != self.rows * pair_stack.CHANNELS or self.dtype != "bfloat16":
            return f"{self.block} needs a square number of rows of {pair_stack.CHANNELS} in bfloat16, not {self}"
        return None

    def field(self, implementations: Sequence[str]) -> list[tuple[str, str]]:
        return [*(pair for pair in super().field(implementations) if pair[0] != "fuse_norms"), COLABFOLD]

    def build(self, variant: str, **backend: Any) -> Model:
        model = pair_stack.transformed(self.block, LAYERS, use_pallas=variant == COLABFOLD[0])
        apply = fuse(model.apply, **backend) if variant == "fuse" else model.apply

        def forward(operands: dict[str, Any]) -> dict[str, jax.Array]:
            mask = jax.lax.optimization_barrier(jnp.ones(self.x.shape[:2], self.dtype))
            return {"y": apply(operands["params"], operands["x"], mask)}

        pair = jnp.zeros((8, 8, self.width), self.dtype)
        return Model(jax.jit(lambda: model.init(jax.random.key(0), pair, pair[..., 0])), forward)


def config(name: str, shape: tuple[int, int], dtype: str) -> BlockConfig:
    return (PairConfig if name in pair_stack.BLOCKS else BlockConfig)(name, *shape, dtype)
