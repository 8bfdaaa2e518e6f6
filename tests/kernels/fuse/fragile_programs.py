"""Seeded random programs in which values meet themselves: maxima, softmaxes and ties, after masks and large offsets."""

import dataclasses
import random

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import fusednorm

F32, BF16 = jnp.float32, jnp.bfloat16


def _rms(h):
    return h * lax.rsqrt((h * h).mean(-1, keepdims=True) + 1e-3)


def _flax(h, p):
    return nn.LayerNorm(dtype=h.dtype).apply({"params": {"scale": p["w"], "bias": p["b"]}}, h)


NORMS = {
    "standardize": lambda h, p: jax.nn.standardize(h),
    "rms": lambda h, p: _rms(h),
    "flax": _flax,
    "ours": lambda h, p: fusednorm.layer_norm(h, p["w"], p["b"]),
}
# These keep values near 1.
STEPS = {
    "residual": lambda h, p: h + p["y"],
    "affine": lambda h, p: h * p["w"] + p["b"],
    "gate": lambda h, p: h * nn.sigmoid(p["y"]),
    "gelu": lambda h, p: nn.gelu(h),
    "again": lambda h, p: h + 0.1 * jnp.tanh(h),
    "cast": lambda h, p: (h.astype(F32 if h.dtype == BF16 else BF16) * 1.1).astype(h.dtype),
    "dropout": lambda h, p: jnp.where(jax.random.bernoulli(p["key"], 0.9, h.shape), h / 0.9, 0),
    "depth": lambda h, p: h * (1 + jax.random.bernoulli(p["key"], 0.5, (len(h), 1))),
    "clip": lambda h, p: jnp.clip(h, -1.5, 1.5),  # Which makes ties.
}
# These take them far away.
SPOILERS = {
    "scale": lambda h, p: h / 0.7,
    "mask": lambda h, p: jnp.where(p["keep"], h, -1e9) * 0.088,
    "added mask": lambda h, p: (h * 0.3 + jnp.where(p["keep"], 0, -1e9).astype(h.dtype)) / 0.7,
    "offset": lambda h, p: (h + 2000) / 0.07,
    "huge": lambda h, p: h * 9e8,
}


def _high(h, axis):
    return h.max(axis, keepdims=True)


def _low(h, axis):
    return h.min(axis, keepdims=True)


@jax.custom_vjp
def _saved_logsumexp(h):
    return jax.nn.logsumexp(h * 0.3, -1, keepdims=True)


def _from_what_was_saved(saved, dy):
    h, total = lax.optimization_barrier(saved)
    return (dy * jnp.exp(h * 0.3 - total) * 0.3,)


_saved_logsumexp.defvjp(lambda h: (total := _saved_logsumexp(h), (h, total)), _from_what_was_saved)


def _compensated(h, axis, p):
    step = 1e-3 * _rms(p["y"]) + 1e-4 * p["x"]
    total = h + step
    return jnp.stack([total - h + (step - (total - h)), step]).astype(F32).sum(0), total


def _power_of_two(h, axis, p):
    scale = jnp.exp2(jnp.ceil(jnp.log2(_high(jnp.abs(h), axis) / 448 + 1e-20)))
    return h / scale * (scale + 0 * jnp.sin(p["y"]))


# With whether it has a finite gradient. The sine is an operation that no merged kernel can hold.
PROBES = {
    "softmax": (lambda h, axis, p: jax.nn.softmax(h, axis), True),
    "log_softmax": (lambda h, axis, p: jax.nn.log_softmax(h, axis), True),
    "softmax beside a sine": (lambda h, axis, p: jax.nn.softmax(h, axis) * jnp.sin(p["y"]), True),
    "less its logsumexp": (lambda h, axis, p: jnp.exp(h - jax.nn.logsumexp(h, axis, keepdims=True)), True),
    "saved logsumexp": (lambda h, axis, p: _saved_logsumexp(h) / (1 + lax.stop_gradient(_high(jnp.abs(h), -1))), True),
    "over its maximum": (lambda h, axis, p: h / (1 + _high(jnp.abs(h), axis)), True),
    "root of the range": (
        lambda h, axis, p: jnp.sqrt((h - _low(h, axis)) / (1 + _high(h, axis) - _low(h, axis))),
        False,
    ),
    "log above the least": (lambda h, axis, p: jnp.log(h - _low(h, axis) + 1e-6), False),
    "root beside a sine": (lambda h, axis, p: jnp.sqrt(_high(h, axis) - h) * jnp.sin(p["y"]), False),
    "root of scaled ends": (lambda h, axis, p: jnp.sqrt(_high(h, axis) * 0.3 - h * 0.3), False),
    "root of a quotient": (lambda h, axis, p: jnp.sqrt(1 - jnp.abs(h) / _high(jnp.abs(h), axis)), False),
    "share of the ties": (lambda h, axis, p: 1 / (h == _high(h, axis)).sum(axis, dtype=F32), False),
    "share at no distance": (lambda h, axis, p: 1 / (h - _low(h, axis) <= 0).sum(axis, dtype=F32), False),
    "compensated": (_compensated, False),
    "power of two": (_power_of_two, False),
}
SHAPES = ((48, 128), (48, 128), (37, 384), (72, 96), (4200, 8))


@dataclasses.dataclass(frozen=True)
class FragileProgram:
    steps: tuple[str, ...]
    probes: tuple[tuple[str, int], ...]  # With their axes.
    dtype: str
    shape: tuple[int, int]
    trains: bool = False
    remat: bool = False
    gives_its_value: bool = False

    @classmethod
    def drawn(cls, seed):
        rng = random.Random(seed)
        steps = [*rng.sample(sorted(STEPS), rng.randint(0, 1)), *rng.sample(sorted(NORMS), rng.random() < 0.8)]
        steps += [*rng.choices(sorted(STEPS), k=rng.randint(0, 2)), *rng.sample(sorted(SPOILERS), rng.random() < 0.7)]
        trains = rng.random() < 0.35
        names = rng.sample([name for name in PROBES if PROBES[name][1] or not trains], rng.randint(1, 2))
        probes = tuple((name, rng.choice((-1, -1, 0))) for name in names)
        dtype, shape = rng.choice(("bfloat16", "float32")), rng.choice(SHAPES)
        return cls(tuple(steps), probes, dtype, shape, trains, trains and rng.random() < 0.3, rng.random() < 0.3)

    def __str__(self):
        flags = [name for name in ("trains", "remat", "gives_its_value") if getattr(self, name)]
        probes = [f"{name} ({axis})" for name, axis in self.probes]
        return ", ".join([*self.steps, *probes, self.dtype, "x".join(map(str, self.shape)), *flags])

    def types(self):
        shapes = {"x": self.shape, "y": self.shape, "w": self.shape[1:], "b": self.shape[1:]}
        moving = {name: jax.ShapeDtypeStruct(shape, jnp.dtype(self.dtype)) for name, shape in shapes.items()}
        return moving, {"keep": jax.ShapeDtypeStruct(self.shape, bool), "key": jax.ShapeDtypeStruct((2,), np.uint32)}

    def arrays(self):
        """With equal columns, and with rows and a column that are masked throughout."""
        rng = np.random.default_rng(0)
        moving = {name: rng.standard_normal(struct.shape) for name, struct in self.types()[0].items()}
        moving["w"] = 1 + moving["w"] / 4
        for array in moving.values():
            array[..., 1] = array[..., 2]
        keep = rng.random(self.shape) < 0.7
        keep[::5], keep[:, 3] = False, False
        moving = {name: array.astype(jnp.dtype(self.dtype)) for name, array in moving.items()}
        return moving, {"keep": keep, "key": np.array([1, 2], np.uint32)}

    def _model(self, moving, fixed):
        p = moving | fixed
        h = p["x"]
        for name in self.steps:
            h = (NORMS | STEPS | SPOILERS)[name](h, p)
        # A second result keeps XLA from doing all of it in one kernel.
        return [PROBES[name][0](h, axis, p) for name, axis in self.probes], h if self.gives_its_value else p["x"] + 1

    def step(self, wrap):
        model = wrap(jax.checkpoint(self._model) if self.remat else self._model)

        def with_gradients(moving, fixed):
            results, pull, other = jax.vjp(lambda moving: model(moving, fixed), moving, has_aux=True)
            cotangents = [moving["y"][:, : result.shape[1]] for result in results]
            return results, other, pull(cotangents)

        return with_gradients if self.trains else model
