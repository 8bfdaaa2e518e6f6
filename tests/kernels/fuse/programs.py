"""Seeded random programs: a norm among other operations, under some sharding, `scan`, `remat` and donation."""

import dataclasses
import random

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import fusednorm
from fusednorm.kernels import offline
from fusednorm.kernels.ir.device import H100

F32 = jnp.float32


def _flax(layer, x, p, **options):
    parameters = {"scale": p["scale"], "bias": p["bias"]}
    return layer(dtype=x.dtype, **options).apply({"params": parameters}, x, mutable=True)[0]


def _by_hand(x, p, axis=-1):
    centered = x.astype(F32) - x.astype(F32).mean(axis, keepdims=True)
    return (centered / jnp.sqrt((centered**2).mean(axis, keepdims=True) + 1e-5)).astype(x.dtype)


def _image(x):
    return x.reshape(len(x), 4, -1, x.shape[-1])


def _rope(x, p):
    a, b = jnp.split(x, 2, -1)
    cos, sin = jnp.split(p["table"], 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def _convolved(x, p):
    y = jax.lax.conv_general_dilated(_image(x), p["filter"], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    return y.reshape(x.shape)


# Each takes and gives samples x tokens x channels.
NORMS = {
    "rms": lambda x, p: _flax(nn.RMSNorm, x, p),
    "layer": lambda x, p: _flax(nn.LayerNorm, x, p),
    "by_hand": _by_hand,
    "over_tokens": lambda x, p: _by_hand(x, p, 1) * p["scale"].astype(x.dtype),
    "heads": lambda x, p: _by_hand(x.reshape(*x.shape[:2], 2, -1), p).reshape(x.shape),
    "group": lambda x, p: _flax(nn.GroupNorm, _image(x), p, num_groups=4).reshape(x.shape),
    "batch": lambda x, p: _flax(nn.BatchNorm, x, p, use_running_average=False),
    "softmax": lambda x, p: jax.nn.softmax(x * p["scale"].astype(x.dtype)) * 16,
    "own_layer": lambda x, p: fusednorm.layer_norm(x, p["scale"], p["bias"], dtype=x.dtype),
    "own_rms": lambda x, p: fusednorm.rms_norm(x, p["scale"], dtype=x.dtype),
    "own_group": lambda x, p: fusednorm.group_norm(x, p["scale"], p["bias"], num_groups=4, dtype=x.dtype),
}
NEIGHBOURS = {
    "silu": lambda x, p: nn.silu(x),
    "gelu": lambda x, p: nn.gelu(x, approximate=False),
    "gate": lambda x, p: x * nn.sigmoid(p["other"]),
    "add": lambda x, p: x + p["other"],
    "mask": lambda x, p: jnp.where(p["keep"], x / 0.9, 0),
    "by_sample": lambda x, p: x * (1 + p["modulation"]),
    "by_token": lambda x, p: x + p["table"],
    "rope": _rope,
    "pairs": lambda x, p: jnp.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape),
    "transpose": lambda x, p: _image(x).swapaxes(1, 2).reshape(x.shape),
    "channels_first": lambda x, p: (x.swapaxes(1, 2) @ p["mixer"]).swapaxes(1, 2),
    "einsum": lambda x, p: jnp.einsum("...k,k->...k", x, p["scale"].astype(x.dtype)),
    "matmul": lambda x, p: x @ p["matrix"],
    "convolution": _convolved,
    "gather": lambda x, p: x[:, p["order"]],
    "pool": lambda x, p: nn.avg_pool(x, (3,), padding="SAME"),
    "shift": lambda x, p: jnp.pad(x[:, :-1], ((0, 0), (1, 0), (0, 0))),
    "flip": lambda x, p: x[..., ::-1],
    "over_maximum": lambda x, p: x / (1 + jnp.abs(x).max(-1, keepdims=True)),
}
SHARDINGS = {"none": None, "samples": ("d",), "tokens": (None, "d"), "channels": (None, None, "d")}
_DEVICES = 2
_LAYERS = 2


@dataclasses.dataclass(frozen=True)
class Program:
    steps: tuple[str, ...]
    sharding: str = "none"
    stacking: str = "once"
    remat: bool = False
    trains: bool = True
    donates: bool = False

    @classmethod
    def drawn(cls, seed):
        rng = random.Random(seed)

        def some():
            return rng.sample(sorted(NEIGHBOURS), rng.randint(0, 2))

        steps = [*some(), rng.choice(sorted(NORMS)), *some(), *rng.sample(sorted(NORMS), rng.random() < 0.25)]
        sharding = rng.choice(["none", "none", *SHARDINGS])
        stacking = rng.choice(["once", "scan", "scan", "unrolled", "cond"])
        return cls(tuple(steps), sharding, stacking, rng.random() < 0.4, rng.random() < 0.8, rng.random() < 0.5)

    @classmethod
    def with_a_layer(cls, seed):
        """One whose only norm is a layer of ours, and the same with Flax's."""
        drawn, kind = cls.drawn(seed), ("layer", "rms", "group")[seed % 3]
        steps = [
            name
            for index, name in enumerate(drawn.steps)
            if name not in NORMS or NORMS.keys().isdisjoint(drawn.steps[:index])
        ]
        return [
            dataclasses.replace(drawn, steps=tuple(norm if name in NORMS else name for name in steps))
            for norm in (f"own_{kind}", kind)
        ]

    def __str__(self):
        flags = [name for name in ("remat", "trains", "donates") if getattr(self, name)]
        return " ".join([*self.steps, f"by-{self.sharding}", self.stacking, *flags])

    def types(self, shape, dtype, gpu=H100):
        """The layers' parameters, the input, and what takes no gradient."""
        (samples, tokens, width), spec = shape, SHARDINGS[self.sharding]
        mesh = jax.sharding.Mesh(offline.devices(gpu)[:_DEVICES], ("d",))

        def struct(sizes, dtype=dtype, spec=()):
            sharding = jax.NamedSharding(mesh, jax.P(*spec)) if self.sharding != "none" else None
            return jax.ShapeDtypeStruct(sizes, dtype, sharding=sharding)

        layers = {name: struct((_LAYERS, width), F32) for name in ("scale", "bias")}
        layers["modulation"] = struct((_LAYERS, samples, 1, width))
        fixed = {"other": struct(shape, spec=spec), "keep": struct(shape, bool, spec), "table": struct((tokens, width))}
        fixed |= {"matrix": struct((width, width)), "mixer": struct((tokens, tokens))}
        fixed |= {"filter": struct((3, 3, width, width)), "order": struct((tokens,), jnp.int32)}
        return layers, struct(shape, spec=spec), fixed | {"target": struct(shape, spec=spec)}

    def arrays(self, types):
        rng = np.random.default_rng(0)

        def drawn(path, struct):
            name, normal = getattr(path[-1], "key", "x"), rng.standard_normal(struct.shape)
            special = {"keep": normal > -1, "order": rng.permutation(struct.shape[0]), "scale": 1 + normal / 4}
            spread = np.prod(struct.shape[:-1]) ** -0.5 if name in ("matrix", "mixer", "filter") else 1
            return np.asarray(special.get(name, normal * spread)).astype(struct.dtype)

        return jax.tree.map_with_path(drawn, types)

    def _model(self, layers, x, fixed):
        def layer(x, own):
            y = x
            for name in self.steps:
                y = (NORMS | NEIGHBOURS)[name](y, own | fixed)
            return x + y, None

        layer = jax.checkpoint(layer) if self.remat else layer
        each = [jax.tree.map(lambda stacked, i=i: stacked[i], layers) for i in range(_LAYERS)]
        if self.stacking == "scan":
            return jax.lax.scan(layer, x, layers)[0]
        if self.stacking == "cond":
            return jax.lax.cond(fixed["order"][0] >= 0, lambda x: layer(x, each[0])[0], jnp.sin, x)
        for own in each[: 1 if self.stacking == "once" else None]:
            x, _ = layer(x, own)
        return x

    def step(self, wrap):
        """It gives arrays like its first two arguments, which it may donate."""

        def step(layers, x, fixed):
            if not self.trains:
                return layers, wrap(self._model)(layers, x, fixed)
            y, pull = jax.vjp(lambda *moving: wrap(self._model)(*moving, fixed), layers, x)
            return pull(jax.lax.optimization_barrier(y) - fixed["target"])

        return step

    @property
    def options(self):
        return {"donate_argnums": (0, 1) if self.donates else ()}
