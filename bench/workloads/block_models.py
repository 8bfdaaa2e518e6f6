"""The blocks of `blocks.py` as models to count, check and time: as they are, after `fuse_norms`, and under `fuse`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from fusednorm import fuse, fuse_norms
from fusednorm.bench.accuracy import twins
from fusednorm.bench.output.results import Row
from fusednorm.bench.workloads import blocks, sites
from fusednorm.bench.workloads.models import FLAX, Model

TYPICAL_SHAPE, SMALL_SHAPE = (16384, 2048), (48, 256)
HEADLINE = ("gemma3",)
LAYERS = 2  # So that one block's end meets the next one's start.
_LONGEST_SEQUENCE, _HEAD = 2048, 128
_WITHOUT_HEADS = ("mamba2", "dreamer", "ln_mlp", *blocks.NARROW_BLOCKS)


@dataclasses.dataclass(frozen=True)
class BlockConfig:
    block: str
    rows: int
    width: int
    dtype: str = "bfloat16"  # Of the input. The layers always compute in bf16.

    kind_prefix: ClassVar[str] = "fuse_"

    def __str__(self) -> str:
        return f"{self.block} {self.rows}x{self.width} {self.dtype}"

    def fields(self) -> Row:
        return dataclasses.asdict(self) | {"layers": LAYERS}

    @property
    def x(self) -> jax.ShapeDtypeStruct:
        sequence = math.gcd(self.rows, _LONGEST_SEQUENCE)
        return jax.ShapeDtypeStruct((self.rows // sequence, sequence, self.width), jnp.dtype(self.dtype))

    @property
    def uses_f64(self) -> bool:
        return self.dtype == "float64"

    @property
    def misfit(self) -> str | None:
        if self.width % _HEAD == 0 or self.block in _WITHOUT_HEADS:
            return None
        return f"{self.block} needs a width that is a multiple of {_HEAD}, not {self.width}; give another --shape"

    @property
    def input_scale(self) -> float:
        """The size of x. From a unit x, DiT's modulation grows to 1e8, and rounding alone moves dx by 10%."""
        return 1 / 64 if self.block == "dit" else 1

    @property
    def bound(self) -> float:
        """The error that is allowed. Even from a small x, DiT's dx in plain Flax is 2% from its value in f32."""
        return twins.BOUND * (2 if self.block == "dit" else 1)

    def needed_bytes(self, layers: int) -> int:
        """For each layer, 15 square bf16 matrices with two sets of gradients, and some 30 activations."""
        return layers * (3 * 15 * self.width**2 * 2 + 30 * self.x.size * self.x.dtype.itemsize)

    def field(self, implementations: Sequence[str]) -> list[tuple[str, str]]:
        """Each contestant's variant and implementation."""
        pairs = [(variant, name) for name in implementations for variant in ("fuse_norms", "fuse")]
        return [FLAX, *(pair for pair in pairs if pair[0] != "fuse" or pair[1] in sites.IMPLEMENTATIONS)]

    def build(self, variant: str, **backend: Any) -> Model:
        original = blocks.Stack(self.block, LAYERS)
        apply: Any = fuse_norms(original, **backend).apply if variant == "fuse_norms" else original.apply
        apply = fuse(apply, **backend) if variant == "fuse" else apply
        return Model(
            # The parameters don't depend on the rows, and one row needs no large program.
            jax.jit(lambda: original.init(jax.random.key(0), jnp.zeros((1, 1, self.width), self.dtype))),
            lambda operands: {"y": apply(operands["params"], operands["x"])},
        )
