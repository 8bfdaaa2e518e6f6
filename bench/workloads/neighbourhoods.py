"""Norms with their neighbours, as real models write them. The functions know nothing of fusednorm."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from fusednorm import fuse
from fusednorm.bench.accuracy import Error
from fusednorm.bench.workloads import shapes
from fusednorm.kernels.ops.device import Gpu
from fusednorm.kernels.ops.operands import Arrays, Shape
from fusednorm.kernels.ops.spec import Call

F32 = jnp.float32
HEAD = 128
_SAMPLES = 4  # Where they divide the rows.
_ROUNDINGS = 1.0  # Relative L2 error, in epsilons of the coarsest dtype. One rounding costs about a fifth of one.
Types = dict[str, jax.ShapeDtypeStruct]


@dataclasses.dataclass(frozen=True)
class Neighbourhood:
    """Its function's arguments say by their names what they are: see `types`."""

    function: Callable[..., Any]
    # What has to cross memory, in arrays of x's shape and dtype. Parameters and tables come on top.
    forward_tensors: float
    backward_tensors: float

    @property
    def arguments(self) -> tuple[str, ...]:
        code = self.function.__code__
        return code.co_varnames[: code.co_argcount]

    def types(self, rows: int, width: int, dtype: str = "bfloat16", param_dtype: str = "float32") -> Types:
        samples, head = math.gcd(_SAMPLES, rows), math.gcd(HEAD, width)
        tokens = (samples, rows // samples)
        known: dict[str, tuple[Shape, Any]] = {
            **dict.fromkeys(("x", "z", "r"), ((*tokens, width), dtype)),
            **dict.fromkeys(("scale", "bias", "scale2"), ((width,), param_dtype)),
            **dict.fromkeys(("gate", "shift", "stretch"), ((samples, 1, width), dtype)),
            **dict.fromkeys(("cos", "sin"), ((tokens[1], 1, head // 2), F32)),
            **dict.fromkeys(("part_cos", "part_sin"), ((tokens[1], 1, head // 4), F32)),
            **dict.fromkeys(("q_scale", "k_scale"), ((head,), param_dtype)),
            "q": ((*tokens, width // head, head), dtype),
            "qkv": ((*tokens, 3 * width), dtype),
            "keep": ((*tokens, width), bool),
            "factor": ((), F32),
        }
        return {name: jax.ShapeDtypeStruct(known[name][0], jnp.dtype(known[name][1])) for name in self.arguments}

    def inputs(self, types: Types, seed: int = 0) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(seed)

        def draw(name: str, struct: jax.ShapeDtypeStruct) -> np.ndarray:
            normal = np.asarray(rng.standard_normal(struct.shape, np.float32))
            values = (
                normal > -1.3 if name == "keep" else 1 + normal / 4 if "scale" in name or name == "factor" else normal
            )
            return np.asarray(values).astype(struct.dtype)

        return {name: draw(name, struct) for name, struct in types.items()}

    def errors(self, found: Any, inputs: Mapping[str, Any], cotangents: Any) -> dict[str, Error]:
        """Of what a `training_step` found, against the unfused function in float64 on the same rounded inputs."""

        def wide(tree: Any) -> Any:
            return jax.tree.map(
                lambda a: np.asarray(a, np.float64) if jnp.issubdtype(a.dtype, jnp.floating) else a, tree
            )

        def widened(**arguments: Any) -> Any:
            return jax.tree.map(lambda y: y.astype(np.float64), self.function(**arguments))

        with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
            results, gradients = jax.jit(training_step(widened, all_gradients=True))(wide(inputs), wide(cotangents))
        pairs = {
            f"y{i or ''}": pair for i, pair in enumerate(zip(*map(jax.tree.leaves, (found[0], results)), strict=True))
        }
        pairs |= {f"d{name}": (gradient, gradients[name]) for name, gradient in found[1].items()}
        coarsest = max(float(jnp.finfo(got.dtype).eps) for got, _ in pairs.values() if got.dtype.itemsize > 1)
        return {
            name: Error(_distance(got, want), _ROUNDINGS * max(coarsest, 1e-5) if got.dtype.itemsize > 1 else 0.05)
            for name, (got, want) in pairs.items()
        }

    def calls(self, types: Types, gpu: Gpu) -> list[Call]:
        """The distinct forwards and backwards of a fused training step."""
        step = training_step(fuse(self.function, implementation="triton"))
        return list(
            dict.fromkeys(shapes.calls_in(jax.make_jaxpr(step)(types, jax.eval_shape(self.function, **types)), gpu))
        )

    def least_bytes(self, types: Types) -> dict[str, int]:
        first = types[self.arguments[0]]
        tensor = first.size * first.dtype.itemsize // (3 if "qkv" in types else 1)
        small = {
            name: t.size * t.dtype.itemsize
            for name, t in types.items()
            if name not in ("x", "z", "r", "q", "qkv", "keep")
        }
        forward = round(self.forward_tensors * tensor) + sum(small.values())
        gradients = sum(size for name, size in small.items() if name not in CONSTANTS)
        backward = round(self.backward_tensors * tensor) + sum(small.values()) + gradients
        return {"forward": forward, "backward": backward, "training": forward + backward}


CONSTANTS = ("cos", "sin", "part_cos", "part_sin", "keep", "factor")  # Training takes no gradient for these.


def _distance(got: Any, want: Any) -> float:
    return float(np.linalg.norm(np.asarray(got, np.float64) - np.asarray(want)) / np.linalg.norm(np.asarray(want)))


def training_step(function: Callable[..., Any], all_gradients: bool = False) -> Callable[[Arrays, Any], Any]:
    """From the arguments and the results' cotangents. The barrier stands for the rest of a model."""

    def step(arguments: Arrays, cotangents: Any) -> Any:
        constants = {name: value for name, value in arguments.items() if name in CONSTANTS}
        moving = {name: value for name, value in arguments.items() if name not in CONSTANTS}
        results, pull = jax.vjp(lambda moving: function(**moving, **constants), moving)
        results, cotangents = jax.lax.optimization_barrier((results, cotangents))
        gradients = pull(cotangents)[0]
        if all_gradients:
            return results, gradients
        # XLA would copy an array that is returned twice, or that is an argument.
        distinct = {id(gradient): name for name, gradient in reversed(gradients.items())}
        given = set(map(id, jax.tree.leaves(cotangents)))
        return results, {name: gradients[name] for identity, name in distinct.items() if identity not in given}

    return step


def _rms(x: jax.Array, scale: jax.Array) -> Any:
    return nn.RMSNorm(dtype=x.dtype).apply({"params": {"scale": scale}}, x)


def _layer(x: jax.Array, scale: jax.Array | None = None, bias: jax.Array | None = None) -> Any:
    layer = nn.LayerNorm(dtype=x.dtype, use_scale=scale is not None, use_bias=bias is not None)
    return layer.apply({"params": {"scale": scale, "bias": bias}}, x)


def _rope(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    a, b = jnp.split(x.astype(F32), 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def casts(x: jax.Array, scale: jax.Array) -> Any:
    """Hugging Face's Llama."""
    wide = x.astype(F32)
    return scale.astype(x.dtype) * (wide / jnp.sqrt(jnp.power(wide, 2).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


def silu_after(x: jax.Array, scale: jax.Array) -> Any:
    """DreamerV3, and Wan's VAE."""
    return nn.silu(_rms(x, scale))


def gelu_after(x: jax.Array, scale: jax.Array, bias: jax.Array) -> Any:
    return nn.gelu(_layer(x, scale, bias))


def gate_before(x: jax.Array, z: jax.Array, scale: jax.Array) -> Any:
    """Mamba 2."""
    return _rms(x * nn.silu(z), scale)


def gate_after(x: jax.Array, z: jax.Array, scale: jax.Array) -> Any:
    """Qwen3-Next."""
    return _rms(x, scale) * nn.silu(z)


def dropout_add(x: jax.Array, r: jax.Array, keep: jax.Array, scale: jax.Array, bias: jax.Array) -> Any:
    h = r + jnp.where(keep, x / 0.9, 0)
    return h, _layer(h, scale, bias)


def layerscale_add(x: jax.Array, r: jax.Array, scale2: jax.Array, scale: jax.Array, bias: jax.Array) -> Any:
    """DINOv2."""
    h = r + x * scale2.astype(x.dtype)
    return h, _layer(h, scale, bias)


def add_after(x: jax.Array, r: jax.Array, scale: jax.Array) -> Any:
    """OLMo 2."""
    return r + _rms(x, scale)


def two_norms(x: jax.Array, r: jax.Array, scale: jax.Array, scale2: jax.Array) -> Any:
    """Gemma."""
    h = r + _rms(x, scale)
    return h, _rms(h, scale2)


def adaln(x: jax.Array, r: jax.Array, gate: jax.Array, stretch: jax.Array, shift: jax.Array) -> Any:
    """DiT."""
    h = r + gate * x
    return h, _layer(h) * (1 + stretch) + shift


def rope_halves(q: jax.Array, q_scale: jax.Array, cos: jax.Array, sin: jax.Array) -> Any:
    """Qwen3 and Gemma 3."""
    return _rope(_rms(q, q_scale), cos, sin)


def rope_pairs(q: jax.Array, q_scale: jax.Array, cos: jax.Array, sin: jax.Array) -> Any:
    """Flux."""
    pairs = _rms(q, q_scale).astype(F32).reshape(*q.shape[:-1], -1, 2)
    a, b = pairs[..., 0], pairs[..., 1]
    return jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(q.shape).astype(q.dtype)


def rope_part(q: jax.Array, q_scale: jax.Array, part_cos: jax.Array, part_sin: jax.Array) -> Any:
    """GLM 4.5."""
    y, half = _rms(q, q_scale), q.shape[-1] // 2
    return jnp.concatenate([_rope(y[..., :half], part_cos, part_sin), y[..., half:]], -1)


def qkv_slices(qkv: jax.Array, q_scale: jax.Array, k_scale: jax.Array, cos: jax.Array, sin: jax.Array) -> Any:
    q, k, _ = (part.reshape(*qkv.shape[:-1], -1, q_scale.size) for part in jnp.split(qkv, 3, -1))
    return _rope(_rms(q, q_scale), cos, sin), _rope(_rms(k, k_scale), cos, sin)


def fp8_result(x: jax.Array, scale: jax.Array, factor: jax.Array) -> Any:
    return jnp.clip(_rms(x, scale).astype(F32) * factor, -448, 448).astype(jnp.float8_e4m3fn)


NEIGHBOURHOODS = {
    function.__name__: Neighbourhood(function, forward, backward)
    for function, forward, backward in (
        (casts, 2, 3),
        (silu_after, 2, 3),
        (gelu_after, 2, 3),
        (gate_before, 3, 5),
        (gate_after, 3, 5),
        (dropout_add, 4.5, 5.5),
        (layerscale_add, 4, 6),
        (add_after, 3, 3),
        (two_norms, 4, 6),
        (adaln, 4, 6),
        (rope_halves, 2, 3),
        (rope_pairs, 2, 3),
        (rope_part, 2, 3),
        (qkv_slices, 4, 7),
        (fp8_result, 1.5, 2.5),
    )
}
