"""The contestants that run under JAX: our back ends, Flax, tokamax, and the copy that is the roof."""

import dataclasses
import functools
import importlib
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from types import ModuleType
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from fusednorm.bench.accuracy import Case, paths
from fusednorm.bench.timing import measure
from fusednorm.bench.timing.machine import Machine
from fusednorm.bench.timing.measure import Runner
from fusednorm.bench.workloads import shapes
from fusednorm.bench.workloads.shapes import PHASES, Forward
from fusednorm.kernels.ir import device
from fusednorm.kernels.ir.operands import Arrays

Entry = Callable[[str], Runner]  # From a phase. It raises what went wrong in compiling that phase.
Norm = Callable[[jax.Array, jax.Array, jax.Array | None], jax.Array]  # Of x, scale and bias.


class UnavailableError(Exception):
    """The contestant is not installed, or does not offer the operation."""


def import_peer(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UnavailableError(f"{error.name} is not installed") from error


def has_vector_parameters(case: Case) -> bool:
    return math.prod(case.types["scale"][0]) == case.width


def with_vectors(case: Case, values: dict[str, Any]) -> dict[str, Any]:
    """The inputs as Flax and tokamax take them. A reshape in the program would stop XLA from fusing Flax's RMSNorm."""
    flat = [name for name in ("scale", "bias") if name in values and has_vector_parameters(case)]
    return values | {name: values[name].ravel() for name in flat}


def _after_add(case: Case, norm: Norm) -> Forward:
    def forward(operands: Arrays) -> Arrays:
        total = {"total": (operands["x"] + operands["residual"]).astype(case.total_dtype)} if case.residual else {}
        y = norm(total.get("total", operands["x"]), operands["scale"], operands.get("bias"))
        return {"y": y.astype(case.result_dtype), **total}

    return forward


def saving_sums(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, with a backward that gets only its arguments and the row sums, as in a whole step.

    Left alone, a backward that is compiled apart would read several f32 copies of x.
    """

    def is_sum(primitive: Any, *_: Any, **__: Any) -> bool:
        return primitive.name == "reduce_sum"

    return jax.checkpoint(function, policy=is_sum, prevent_cse=False)


def flax_forward(case: Case, *, save_sums: bool = False) -> Forward:
    """Flax's layer, and beside it whatever that has no option for, on `with_vectors` inputs."""

    def norm(x: jax.Array, scale: jax.Array, bias: jax.Array | None) -> Any:
        options: dict[str, Any] = dict(epsilon=case.epsilon, dtype=case.result_dtype, reduction_axes=case.axes)
        layer = nn.LayerNorm if case.center else nn.RMSNorm
        if not has_vector_parameters(case):
            standardized: Any = nn.LayerNorm(use_scale=False, use_bias=False, **options).apply({}, x)
            return standardized * (scale + case.scale_offset) + bias
        if case.scale_offset and not case.center:  # As Gemma writes it. XLA fuses less if the layer gets 1 + scale.
            options["dtype"] = scale.dtype
            standardized = nn.RMSNorm(use_scale=False, **options).apply({}, x)
            return standardized * (scale + case.scale_offset)
        scale = scale + case.scale_offset if case.scale_offset else scale
        parameters = {"scale": scale} | ({} if bias is None else {"bias": bias})
        return layer(feature_axes=case.axes, **options).apply({"params": parameters}, x)

    return _after_add(case, saving_sums(norm) if save_sums else norm)


def _tokamax_norm() -> Callable[..., Any]:
    """On a GPU, the kernel that `tokamax.layer_norm` would pick, set up as in tokamax's own benchmark.

    By default it writes y over x, so XLA would first copy the x that we keep. The public function has no such option,
    and runs XLA's code if it is handed a kernel as its `implementation`.
    """
    public = import_peer("tokamax").layer_norm
    if device.target_gpu() is None:
        return public
    offered = import_peer("tokamax._src.ops.normalization.api").IMPLEMENTATIONS
    if "triton" not in offered:
        raise UnavailableError("tokamax can't import its Triton kernels")
    return dataclasses.replace(offered["triton"], input_output_alias=False)


def tokamax_forward(case: Case) -> Forward:
    layer_norm = _tokamax_norm()

    def norm(x: jax.Array, scale: jax.Array, bias: jax.Array | None) -> Any:
        options = dict(axis=case.axes[0], epsilon=case.epsilon, subtract_mean=case.center)
        if not has_vector_parameters(case):
            return layer_norm(x, None, None, **options) * (scale + case.scale_offset) + bias
        return layer_norm(x, scale, bias, scale_offset=case.scale_offset, **options)

    return _after_add(case, norm)


def _backward(forward: Forward, inputs: Sequence[Arrays], pool: Executor) -> Callable[[], Runner]:
    """The backward alone, on what the forward saved for it."""
    structure: list[Any] = []  # The saved tree's definition and its leaves' types, once `save` is traced.

    def save(operands: Arrays) -> list[jax.Array]:
        saved, tree = jax.tree.flatten(shapes.vjp(forward, operands)[1])
        structure.append((tree, [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in map(jax.typeof, saved)]))
        return saved

    def pull(saved: list[jax.Array], cotangents: Arrays) -> Arrays:
        return shapes.distinct(structure[0][0].unflatten(saved)(cotangents)[0], cotangents)

    def cotangents(values: Arrays) -> Arrays:
        return {name[1:]: value for name, value in values.items() if shapes.is_cotangent(name)}

    saving = measure.compile_later(pool, save, shapes.operands(inputs[0]))
    pulling = measure.compile_later(pool, pull, structure[0][1], cotangents(inputs[0])) if structure else saving
    return lambda: Runner(
        [functools.partial(pulling.result(), saving.result()(shapes.operands(v)), cotangents(v)) for v in inputs],
        program=pulling.result(),
    )


def rotation(values: dict[str, Any], machine: Machine) -> int:
    """How many sets of inputs like these it takes to outgrow the cache."""
    first = next(iter(values.values()))  # x, or what stands for it.
    return measure.copies(first.size * first.dtype.itemsize, machine)


def prepare(phase: str, forward: Forward, inputs: Sequence[Arrays], pool: Executor) -> Callable[[], Runner]:
    if phase == "backward":
        return _backward(forward, inputs, pool)
    (function, *_), arguments = zip(*(shapes.in_phase(phase, forward, values) for values in inputs), strict=True)
    compiled = measure.compile_later(pool, function, arguments[0])
    return lambda: Runner([functools.partial(compiled.result(), v) for v in arguments], program=compiled.result())


def enter(forward: Forward, inputs: Sequence[Arrays], pool: Executor, for_backward: Forward | None = None) -> Entry:
    """Starts compiling each phase, or only the forward if the inputs have no cotangent."""
    forwards = dict.fromkeys(PHASES, forward) | {"backward": for_backward or forward}
    prepared, taken = {}, {}
    for phase in PHASES if any(map(shapes.is_cotangent, inputs[0])) else ["forward"]:
        with paths.recorded() as taken[phase]:
            prepared[phase] = prepare(phase, forwards[phase], inputs, pool)

    def entry(phase: str) -> Runner:
        runner = prepared[phase]()
        return runner._replace(path=paths.with_merged(paths.summary(taken[phase]), runner.program))

    return entry


def enter_copy(least_bytes: dict[str, int], copies: int, pool: Executor) -> Entry:
    """Reads half of a phase's bytes and writes as many. It flips their bits, since the timer can't see a memcpy."""
    makers, flips = {}, {}
    for phase, size in least_bytes.items():
        words = jax.ShapeDtypeStruct((math.ceil(size / 32) * 4,), jnp.uint32)  # Whole 16-byte accesses.
        makers[phase] = measure.compile_later(pool, functools.partial(jax.lax.iota, words.dtype, words.size))
        flips[phase] = measure.compile_later(pool, jnp.invert, words)

    def runner(phase: str) -> Runner:
        calls = [functools.partial(flips[phase].result(), makers[phase].result()()) for _ in range(copies)]
        return Runner([calls[0], *calls])

    return runner
