"""Small models around the norm, to see what the swap does to its neighbours."""

import dataclasses
import functools
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from fusednorm import flax_layers, fuse
from fusednorm.bench.accuracy import periodic, twins
from fusednorm.bench.output.results import Row
from fusednorm.bench.workloads.shapes import Forward

VARIANTS = ("flax", "swapped", "fused add")
FLAX = ("flax", "flax")  # A contestant is a variant and an implementation.
TYPICAL_SHAPE = (8192, 4096)
STACK_LAYERS = 48
DECODE_SHAPE, DECODE_LAYERS = (1, 2048), 16  # About a billion parameters.
_LONGEST_SEQUENCE, _LARGEST_HEAD = 1024, 128
_CLASS_NAMES = {"layer_norm": "LayerNorm", "rms_norm": "RMSNorm"}


@dataclasses.dataclass(frozen=True)
class Config:
    rows: int
    width: int
    dtype: str = "bfloat16"
    param_dtype: str = "float32"
    norm: str = "layer_norm"
    api: str = "linen"

    kind_prefix: ClassVar[str] = ""
    misfit: ClassVar[None] = None  # It takes any shape.
    input_scale: ClassVar[float] = 1
    bound: ClassVar[float] = twins.BOUND

    def __str__(self) -> str:
        return f"{self.rows}x{self.width} {self.dtype} {self.api} {self.norm}"

    def fields(self) -> Row:
        return dataclasses.asdict(self)

    @property
    def x(self) -> jax.ShapeDtypeStruct:
        sequence = math.gcd(self.rows, _LONGEST_SEQUENCE)
        return jax.ShapeDtypeStruct((self.rows // sequence, sequence, self.width), jnp.dtype(self.dtype))

    @property
    def uses_f64(self) -> bool:
        return "float64" in (self.dtype, self.param_dtype)

    def needed_bytes(self, layers: int) -> int:
        """12 square matrices a layer, room for two sets of one layer's gradients, and some 30 activations."""
        matrices = 12 * (layers + 2) * self.width**2 * jnp.dtype(self.param_dtype).itemsize
        return matrices + 30 * self.x.size * self.x.dtype.itemsize

    def field(self, implementations: Sequence[str]) -> list[tuple[str, str]]:
        return [FLAX, *((variant, name) for name in implementations for variant in VARIANTS[1:])]

    def build(self, variant: str, **backend: Any) -> "Model":
        return block(self, variant, **backend)

    @property
    def heads(self) -> int:
        return self.width // math.gcd(self.width, _LARGEST_HEAD)

    @property
    def dtypes(self) -> dict[str, Any]:
        return {"dtype": jnp.dtype(self.dtype), "param_dtype": jnp.dtype(self.param_dtype)}

    @property
    def linear_options(self) -> dict[str, Any]:
        """The matmuls' options. Models with LayerNorm, such as GPT, have biases, and those with RMSNorm have none."""
        return self.dtypes | {"use_bias": self.norm == "layer_norm"}

    def norm_class(self, variant: str, backend: dict[str, Any]) -> Callable[..., Any]:
        theirs = getattr(importlib.import_module(f"flax.{self.api}"), _CLASS_NAMES[self.norm])
        ours = getattr(getattr(flax_layers, self.api), f"Fused{_CLASS_NAMES[self.norm]}")
        return functools.partial(theirs if variant == "flax" else functools.partial(ours, **backend), **self.dtypes)


class Model(NamedTuple):
    init: Callable[[], Any]  # The parameters. Every variant of a model can use another's.
    forward: Forward  # From x and params.


def _pre_norm(x: jax.Array, variant: str, norms: Any, attention: Any, up: Any, down: Any) -> jax.Array:
    branch = attention(norms[0](x))
    if variant == "fused add":
        normalized, x = norms[1](branch, residual=x)
    else:
        x = x + branch
        normalized = norms[1](x)
    return x + down(jax.nn.gelu(up(normalized)))


def _linen_model(config: Config, body: Callable[[jax.Array], jax.Array]) -> Model:
    class Module(nn.Module):
        @nn.compact
        def __call__(self, x: jax.Array) -> Any:
            return body(x)

    return Model(
        lambda: Module().init(jax.random.key(0), jnp.zeros_like(config.x)),
        lambda operands: {"y": Module().apply(operands["params"], operands["x"])},  # type: ignore[dict-item]
    )


def _linen_block(config: Config, variant: str, norm: Callable[..., Any]) -> Model:
    def body(x: jax.Array) -> jax.Array:
        attention = nn.MultiHeadDotProductAttention(config.heads, **config.linear_options)
        up, down = (nn.Dense(factor * config.width, **config.linear_options) for factor in (4, 1))
        return _pre_norm(x, variant, (norm(), norm()), attention, up, down)

    return _linen_model(config, body)


def _nnx_block(config: Config, variant: str, norm: Callable[..., Any]) -> Model:
    from flax import nnx  # Late, so that the other workloads run where NNX does not import.

    class Block(nnx.Module):
        def __init__(self) -> None:
            width, rngs = config.width, nnx.Rngs(0)
            options: dict[str, Any] = config.linear_options | {"rngs": rngs}
            self.first, self.second = norm(width, rngs=rngs), norm(width, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(config.heads, width, decode=False, keep_rngs=False, **options)
            self.up, self.down = nnx.Linear(width, 4 * width, **options), nnx.Linear(4 * width, width, **options)

        def __call__(self, x: jax.Array) -> jax.Array:
            return _pre_norm(x, variant, (self.first, self.second), self.attention, self.up, self.down)

    graph = nnx.graphdef(nnx.eval_shape(Block))
    return Model(
        lambda: nnx.state(Block()), lambda operands: {"y": nnx.merge(graph, operands["params"])(operands["x"])}
    )


def block(config: Config, variant: str, **backend: Any) -> Model:
    """A pre-norm transformer block. `backend` is the layers' `implementation` and `interpret`."""
    return (_linen_block if config.api == "linen" else _nnx_block)(config, variant, config.norm_class(variant, backend))


def repeated(layer: Model, count: int) -> Model:
    """So many layers, unrolled. Each has its own copy of the weights, so that none finds them in the cache."""

    def forward(operands: dict[str, Any]) -> dict[str, jax.Array]:
        x = operands["x"]
        for params in operands["params"]:
            x = layer.forward({"x": x, "params": params})["y"]
        return {"y": x}

    def init() -> list[Any]:
        params = jax.jit(layer.init)()
        return [params, *(jax.tree.map(jnp.copy, params) for _ in range(count - 1))]

    return Model(init, forward)


def stack(config: Config, variant: str, **backend: Any) -> Model:
    """Identical Linen layers with only a matmul beside each norm, so that the norms' compile time can't hide."""
    if variant == "fuse":
        init, forward = stack(config, "flax")
        return Model(init, fuse(forward, **backend))
    norm = config.norm_class(variant, backend)

    def body(x: jax.Array) -> jax.Array:
        for _ in range(STACK_LAYERS):
            x = x + nn.Dense(config.width, **config.dtypes)(norm()(x))
        return x

    return _linen_model(config, body)


def structs(config: Any, flax: Model) -> dict[str, Any]:
    """The input types of `shapes.training_step`, for any variant. Only `config.x` counts."""
    operands = {"x": config.x, "params": jax.eval_shape(flax.init)}
    return operands | {"dy": jax.eval_shape(flax.forward, operands)["y"]}


def inputs(config: Any, flax: Model) -> dict[str, Any]:
    """Values for `structs`."""
    types = structs(config, flax)
    x, dy = (periodic.random_like(jnp.zeros_like(types[name]), seed) for seed, name in enumerate(("x", "dy")))
    return {"x": x * config.input_scale, "params": flax.init(), "dy": dy}
