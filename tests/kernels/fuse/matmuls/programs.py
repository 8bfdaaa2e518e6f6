"""A norm with narrow matmuls, in many spellings. Each can also be worked out in f32, as the truth."""

import dataclasses
import functools
import random

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import fusednorm
from fusednorm.kernels import offline
from fusednorm.kernels.ir import device

ACTIVATIONS = {
    "relu": nn.relu,
    "gelu": nn.gelu,
    "exact": functools.partial(nn.gelu, approximate=False),
    "silu": nn.silu,
}
NORMS = {"layer": nn.LayerNorm, "rms": nn.RMSNorm, "two-pass": functools.partial(nn.LayerNorm, use_fast_variance=False)}
OURS = {"layer": fusednorm.FusedLayerNorm, "rms": fusednorm.FusedRMSNorm}
OURS["two-pass"] = functools.partial(fusednorm.FusedLayerNorm, use_fast_variance=False)
CUBLAS = {"xla_gpu_enable_triton_gemm": False}


@dataclasses.dataclass(frozen=True)
class Program:
    form: str = "pre"  # A norm before an MLP, after it with or without the residual, before "heads", or a "triangle".
    width: int = 128
    hidden: int = 512
    activation: str = "relu"
    gate: str = "none"  # From a second matmul, "apart", or from half of the first one's columns, "split".
    norm: str = "layer"
    has_bias: bool = True
    is_masked: bool = False
    dtype: str = "bfloat16"
    param_dtype: str = "float32"
    stacking: str = "none"
    remat: bool = False
    trains: bool = False
    donates: bool = False
    is_sharded: bool = False
    cublas: bool = False
    uses_our_layers: bool = False  # With no `fuse`.

    @classmethod
    def drawn(cls, seed):
        rng = random.Random(seed)
        width = rng.choice((16, 32, 48, 64, 96, 128))
        return cls(
            rng.choice(("pre", "pre", "post", "inner", "heads", "triangle")),
            width,
            rng.choice((width, 2 * width, 3 * width, 4 * width, 72, 165)),
            rng.choice(list(ACTIVATIONS)),
            rng.choice(("none", "none", "apart", "split")),
            rng.choice(list(NORMS)),
            rng.random() < 0.7,
            rng.random() < 0.3,
            rng.choice(("bfloat16", "bfloat16", "float16")),
            rng.choice(("float32", "bfloat16")),
            rng.choice(("none", "none", "unrolled", "scan")),
            *(rng.random() < share for share in (0.25, 0.5, 0.3, 0.2, 0.5, 0.25)),
        )

    @property
    def options(self):
        return {"compiler_options": CUBLAS if self.cublas else None, "donate_argnums": (1,) if self.donates else ()}

    def types(self, rows, gpu=device.H100):
        """Of the parameters, x, a mask, and y's cotangent."""
        x, mask = jax.ShapeDtypeStruct((*rows, self.width), self.dtype), jax.ShapeDtypeStruct(rows, self.dtype)
        one = jax.eval_shape(_Block(self).init, jax.random.key(0), x, mask)
        stacked = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((2, *leaf.shape), leaf.dtype), one)
        types = {"none": [one], "unrolled": [one, one], "scan": stacked}[self.stacking], x, mask, x
        if not self.is_sharded:
            return types
        mesh = Mesh(offline.devices(gpu)[:2], "rows")

        def placed(spec):
            return lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, spec))

        return jax.tree.map(placed(PartitionSpec()), types[0]), *map(placed(PartitionSpec("rows")), types[1:])

    @staticmethod
    def arrays(types):
        rng = np.random.default_rng(0)

        def drawn(path, leaf):
            name, values = jax.tree_util.keystr(path), rng.normal(size=leaf.shape)
            if "kernel" in name:
                values /= np.sqrt(leaf.shape[-2])
            return (1 + values / 4 if "scale" in name else values > -1 if name == "[2]" else values).astype(leaf.dtype)

        return jax.tree.map_with_path(drawn, types)

    def step(self, wrap):
        """`wrap` is `fuse`, or gives the function back."""
        block = jax.checkpoint(_Block(self).apply) if self.remat else _Block(self).apply

        def model(params, x, mask):
            if self.stacking == "scan":
                return jax.lax.scan(lambda x, own: (block(own, x, mask), None), x, params)[0]
            return functools.reduce(lambda x, own: block(own, x, mask), params, x)

        def step(params, x, mask, dy):
            forward = functools.partial(model if self.uses_our_layers else wrap(model), mask=mask)
            if not self.trains:
                return forward(params, x)
            y, backward = jax.vjp(forward, params, x)
            return y, backward(dy)

        return step

    def in_flax(self, dtype=None):
        return dataclasses.replace(self, uses_our_layers=False, dtype=dtype or self.dtype)


class _Block(nn.Module):
    program: Program

    def _dense(self, x, width):
        own = self.program
        return nn.Dense(width, use_bias=own.has_bias, dtype=own.dtype, param_dtype=own.param_dtype)(x)

    def _norm(self, x, name="norm", axis=-1):
        kind = (OURS if self.program.uses_our_layers else NORMS)[self.program.norm]
        return kind(dtype=self.program.dtype, reduction_axes=axis, feature_axes=axis, name=name)(x)

    def _mlp(self, x, mask):
        own, activation = self.program, ACTIVATIONS[self.program.activation]
        if own.gate == "split":
            gate, h = jnp.split(self._dense(x, 2 * own.hidden), 2, -1)
            h *= activation(gate)
        else:
            h = activation(self._dense(x, own.hidden))
            h = h * self._dense(x, own.hidden) if own.gate == "apart" else h
        return self._dense(h * mask[..., None] if own.is_masked else h, own.width)

    def _heads(self, x, mask):
        """Several matmuls from one norm, as before attention, for which a barrier stands."""
        y, own = self._norm(x), self.program
        q, k = self._dense(y, own.width) * 0.25, self._dense(y, own.width)
        gate, bias = nn.sigmoid(self._dense(y, own.width)), self._dense(y, 8)
        q, k, gate, bias = jax.lax.optimization_barrier((q, k * mask[..., None] if own.is_masked else k, gate, bias))
        return x + (q + k) * gate * bias[..., :1]

    def _triangle(self, x, mask):
        y, own = self._norm(x), self.program
        both = mask[..., None] * self._dense(y, 2 * own.width) * nn.sigmoid(self._dense(y, 2 * own.width))
        left, right = jnp.split(jnp.moveaxis(both, -1, 0), 2)
        mixed = jnp.einsum("cik,cjk->cij" if own.is_masked else "ckj,cki->cij", left, right) / 4
        mixed = jnp.moveaxis(self._norm(mixed, "center", axis=0), 0, -1)
        return x + self._dense(mixed, own.width) * nn.sigmoid(self._dense(y, own.width))

    @nn.compact
    def __call__(self, x, mask):
        match self.program.form:
            case "pre":
                return x + self._mlp(self._norm(x), mask)
            case "post":
                return self._norm(x + self._mlp(x, mask))
            case "inner":
                return x + self._norm(self._mlp(x, mask))
        return self._heads(x, mask) if self.program.form == "heads" else self._triangle(x, mask)
