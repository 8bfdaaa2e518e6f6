"""Norms with their neighbours, as real models write them. Unless `by_hand`, they know nothing of fusednorm."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from fusednorm import fuse, group_norm
from fusednorm.bench.accuracy import quantized, unfused
from fusednorm.bench.workloads import shapes
from fusednorm.bench.workloads.shapes import CONSTANTS, PHASES, Forward
from fusednorm.kernels.ir.operands import Shape

F32 = jnp.float32
HEAD, GROUPS = 128, 32
_SAMPLES = 4  # Where they divide the rows.
Types = dict[str, jax.ShapeDtypeStruct]


@dataclasses.dataclass(frozen=True)
class Neighbourhood:
    """A norm with its neighbours. The function's arguments say by their names what they are: see `types_at`."""

    function: Callable[..., Any]
    # What has to cross memory, in arrays of x's shape and dtype. Parameters and tables come on top.
    forward_tensors: float
    backward_tensors: float
    byte_tensors: int = 0  # Those of one byte an element, such as a mask, that cross it as well in each direction.
    # Each is rows and width, or the whole of x's shape, with the samples first.
    shapes: tuple[Shape, ...] = ((16384, 4096),)
    small_shape: Shape = (4 * 13, 384)  # For a CPU.
    width_multiple: int = 1
    by_hand: Callable[..., Any] | None = None  # The same with one of our functions, which then stands in for `fuse`.

    phases: ClassVar[tuple[str, ...]] = PHASES

    @property
    def arguments(self) -> tuple[str, ...]:
        code = self.function.__code__
        return code.co_varnames[: code.co_argcount]

    def fused(self, **backend: Any) -> Callable[..., Any]:
        return functools.partial(self.by_hand, **backend) if self.by_hand else fuse(self.function, **backend)

    def types_at(self, shape: Shape, dtype: str = "bfloat16", param_dtype: str = "float32") -> Types:
        *tokens, width = with_samples(shape)
        head = math.gcd(HEAD, width)
        known: dict[str, tuple[Shape, Any]] = {
            **dict.fromkeys(("x", "z", "r"), ((*tokens, width), dtype)),
            **dict.fromkeys(("scale", "bias", "scale2"), ((width,), param_dtype)),
            **dict.fromkeys(("gate", "shift", "stretch"), ((tokens[0], *[1] * len(tokens[1:]), width), dtype)),
            **dict.fromkeys(("cos", "sin"), ((*tokens[1:], 1, head // 2), F32)),
            **dict.fromkeys(("part_cos", "part_sin"), ((*tokens[1:], 1, head // 4), F32)),
            **dict.fromkeys(("q_scale", "k_scale"), ((head,), param_dtype)),
            "q": ((*tokens, width // head, head), dtype),
            "qkv": ((*tokens, 3 * width), dtype),
            "keep": ((*tokens, width), bool),
            "factor": ((), F32),
        }
        return {name: jax.ShapeDtypeStruct(known[name][0], jnp.dtype(known[name][1])) for name in self.arguments}

    def oracle(self, values: Mapping[str, Any]) -> unfused.Oracle | quantized.Oracle:
        """The oracle for those arguments and cotangents, by name."""
        forward, dtype = as_forward(self.function), unfused.wide_dtype(values)
        step = shapes.training_step(lambda operands: unfused.widened(forward(operands), dtype), all_gradients=True)
        return unfused.Oracle(step, values)

    def least_bytes(self, types: Types) -> dict[str, int]:
        first = types[self.arguments[0]]
        elements = first.size // (3 if "qkv" in types else 1)
        tensor = elements * first.dtype.itemsize
        small = {
            name: t.size * t.dtype.itemsize
            for name, t in types.items()
            if name not in ("x", "z", "r", "q", "qkv", "keep")
        }
        either_way = sum(small.values()) + self.byte_tensors * elements
        forward = round(self.forward_tensors * tensor) + either_way
        gradients = sum(size for name, size in small.items() if name not in CONSTANTS)
        backward = round(self.backward_tensors * tensor) + either_way + gradients
        return {"forward": forward, "backward": backward, "training": forward + backward}


def with_samples(shape: Shape) -> Shape:
    if len(shape) > 2:
        return shape
    samples = math.gcd(_SAMPLES, shape[0])
    return samples, shape[0] // samples, shape[1]


def drawn(name: str, normal: Any) -> Any:
    """An argument's values, from standard normal ones."""
    return normal > -1.3 if name == "keep" else 1 + normal / 4 if "scale" in name or name == "factor" else normal


def as_forward(function: Callable[..., Any]) -> Forward:
    """Its results are named y, y1, y2 and so on."""
    return lambda operands: {f"y{k or ''}": each for k, each in enumerate(jax.tree.leaves(function(**operands)))}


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


def flax_layer_norm(x: jax.Array, scale: jax.Array, bias: jax.Array) -> Any:
    return _layer(x, scale, bias)


def silu_after(x: jax.Array, scale: jax.Array) -> Any:
    """DreamerV3, and Wan's VAE."""
    return nn.silu(_rms(x, scale))


def gelu_after(x: jax.Array, scale: jax.Array, bias: jax.Array) -> Any:
    return nn.gelu(_layer(x, scale, bias))


def exact_gelu_after(x: jax.Array, scale: jax.Array, bias: jax.Array) -> Any:
    return nn.gelu(_layer(x, scale, bias), approximate=False)


def mish_after(x: jax.Array, scale: jax.Array, bias: jax.Array) -> Any:
    """TD-MPC2."""
    return jax.nn.mish(_layer(x, scale, bias))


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


def _groups(x: jax.Array, scale: jax.Array, bias: jax.Array) -> Any:
    return nn.GroupNorm(GROUPS, dtype=x.dtype).apply({"params": {"scale": scale, "bias": bias}}, x)


def group_silu(x: jax.Array, scale: jax.Array, bias: jax.Array) -> Any:
    """Stable Diffusion's VAE."""
    return nn.silu(_groups(x, scale, bias))


def group_time(x: jax.Array, shift: jax.Array, scale: jax.Array, bias: jax.Array) -> Any:
    """Its UNet, which adds the time embedding first."""
    return nn.silu(_groups(x + shift, scale, bias))


def group_modulated(x: jax.Array, stretch: jax.Array, shift: jax.Array, scale: jax.Array, bias: jax.Array) -> Any:
    """ADM."""
    return nn.silu(_groups(x, scale, bias) * (1 + stretch) + shift)


def _group_norm(x: jax.Array, scale: jax.Array, bias: jax.Array, **backend: Any) -> Any:
    return group_norm(x, scale, bias, num_groups=GROUPS, activation=nn.silu, **backend)


_IMAGES = ((8, 128, 128, 320), (8, 64, 64, 640), (8, 32, 32, 1280), (1, 1024, 1024, 128))
# A sample's group doesn't fit on an SM, so each way the activations are read twice.
_on_images = functools.partial(
    Neighbourhood, forward_tensors=3, backward_tensors=5, small_shape=(2, 7, 11, 64), width_multiple=GROUPS
)
NEIGHBOURHOODS = {
    place.function.__name__: place
    for place in (
        Neighbourhood(casts, 2, 3),
        *(Neighbourhood(f, 2, 3) for f in (flax_layer_norm, silu_after, gelu_after, exact_gelu_after, mish_after)),
        Neighbourhood(gate_before, 3, 5),
        Neighbourhood(gate_after, 3, 5),
        Neighbourhood(dropout_add, 4, 5, byte_tensors=1),
        Neighbourhood(layerscale_add, 4, 6),
        Neighbourhood(add_after, 3, 3),
        Neighbourhood(two_norms, 4, 6),
        Neighbourhood(adaln, 4, 6),
        Neighbourhood(rope_halves, 2, 3, width_multiple=2),
        Neighbourhood(rope_pairs, 2, 3, width_multiple=2),
        Neighbourhood(rope_part, 2, 3, width_multiple=4),
        Neighbourhood(qkv_slices, 4, 7, width_multiple=2),
        Neighbourhood(fp8_result, 1, 2, byte_tensors=1),
        _on_images(group_silu, shapes=_IMAGES),
        _on_images(group_time, shapes=_IMAGES[1:2]),
        _on_images(group_modulated, shapes=_IMAGES[1:2]),
    )
} | {"group_norm": _on_images(group_silu, shapes=_IMAGES, by_hand=_group_norm)}
HEADLINE = ("gate_before", "adaln", "rope_halves", "group_norm")
