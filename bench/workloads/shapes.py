"""The benchmark workloads. Widths are the models' own, and rows come from their defaults or a typical batch."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from fusednorm.bench import accuracy
from fusednorm.bench.accuracy import Case
from fusednorm.bench.accuracy.case import COTANGENTS
from fusednorm.kernels import backends
from fusednorm.kernels.compat import jaxprs
from fusednorm.kernels.ir.device import Gpu
from fusednorm.kernels.ir.operands import Operand
from fusednorm.kernels.ir.regions import plain_operand
from fusednorm.kernels.ir.spec import Call

Structs = dict[str, jax.ShapeDtypeStruct]
Forward = Callable[[dict[str, Any]], dict[str, jax.Array]]  # From `operands(case)` to y, and any other result.
CONSTANTS = ("cos", "sin", "part_cos", "part_sin", "keep", "factor")  # Training takes no gradient for these.


def _rms(*shape: int, **options: Any) -> Case:
    return Case(shape, "bfloat16", center=False, **options)


def _layer(*shape: int, **options: Any) -> Case:
    return Case(shape, "bfloat16", center=True, **options)


PLAIN = {
    "Llama 3 8B": _rms(24576, 4096),
    "Llama 3.1 405B": _rms(8192, 16384),
    "DeepSeek-V3": _rms(24576, 7168),
    "DeepSeek-V3 queries": _rms(24576, 1536),
    "DeepSeek-V3 keys": _rms(24576, 512),
    "Qwen3 8B heads": _rms(786432, 128),
    "Gemma 3 4B, 1 token": _rms(1, 2560),
    "Gemma 3 4B, 64 tokens": _rms(64, 2560),
    "GPT-3 175B": _layer(8192, 12288),
    "GPT-2": _layer(32768, 768),
    "SigLIP So400m": _layer(24576, 1152),
    "AlphaFold 3 pairs": _layer(589824, 128),
    "AlphaFold 3 MSA": _layer(786432, 64),
}
FUSED = {
    "Llama 3 8B, residual": _rms(24576, 4096, residual="bfloat16"),
    "Gemma 3 27B": _rms(8192, 5376, scale_offset=1.0),
    "AlphaFold 3 pairs, axis 0": _layer(128, 589824, axes=(0,)),
    "Flux, per sample": _layer(4, 1152, 3072, param_shape=(4, 1, 3072), param_dtype="bfloat16", scale_offset=1.0),
    "Wan 14B, per token": _layer(75600, 5120, param_shape=(75600, 5120), param_dtype="bfloat16", scale_offset=1.0),
}
WORKLOADS = PLAIN | FUSED
PHASES = ("forward", "backward", "training")
HEADLINE = {name: WORKLOADS[name] for name in ("Llama 3 8B", "GPT-2", "Llama 3 8B, residual")}


def structs(case: Case) -> Structs:
    """The types of `accuracy.inputs(case)`, without the values."""
    return {name: jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)) for name, (shape, dtype) in case.types.items()}


def is_cotangent(name: str) -> bool:
    """Whether it is dtotal or dy, or a neighbourhood's dy1 and so on."""
    return name.rstrip("0123456789") in COTANGENTS


def operands(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if not is_cotangent(name)}


def vjp(forward: Forward, values: dict[str, Any]) -> tuple[dict[str, jax.Array], Any]:
    """`jax.vjp` of the forward, for every operand but the constants."""
    constants = {name: value for name, value in values.items() if name in CONSTANTS}
    moving = {name: value for name, value in operands(values).items() if name not in CONSTANTS}
    return jax.vjp(lambda moving: forward(moving | constants), moving)


def distinct(gradients: dict[str, Any], cotangents: dict[str, Any]) -> dict[str, Any]:
    """The gradients as dx and so on. A residual's that repeats another array is left out, to save a copy."""

    def is_repeat(name: str, gradient: Any) -> bool:
        if name == "residual":
            return gradient.dtype == gradients["x"].dtype
        return name == "r" and any(gradient is other for other in (gradients["x"], *cotangents.values()))

    return {f"d{name}": gradient for name, gradient in gradients.items() if not is_repeat(name, gradient)}


def training_step(forward: Forward, all_gradients: bool = False) -> Forward:
    """Forward and backward, on `structs(case)`. The barrier stands for the rest of a model between the two."""

    def step(values: dict[str, Any]) -> dict[str, jax.Array]:
        outputs, pull = vjp(forward, values)
        outputs, cotangents = jax.lax.optimization_barrier((outputs, {name: values[f"d{name}"] for name in outputs}))
        (gradients,) = pull(cotangents)
        every = {f"d{name}": gradient for name, gradient in gradients.items()}
        return outputs | (every if all_gradients else distinct(gradients, cotangents))

    return step


def in_phase(phase: str, forward: Forward, values: dict[str, Any]) -> tuple[Forward, dict[str, Any]]:
    """The "forward" or the "training" step, and its arguments."""
    return (forward, operands(values)) if phase == "forward" else (training_step(forward), values)


def _described(name: str, struct: jax.ShapeDtypeStruct) -> Operand:
    operand = (
        plain_operand(name[1:], struct.dtype).gradient() if name in COTANGENTS else plain_operand(name, struct.dtype)
    )
    return operand.within(struct.shape)


def least_bytes(case: Case) -> dict[str, int]:
    """What the "forward", the "backward" and the "training" step move if they touch each array once."""
    arrays = [_described(name, struct) for name, struct in structs(case).items()]
    forward = sum(array.nbytes for array in arrays)  # The outputs are as large as their cotangents.
    kept = {"dtotal" if case.residual else "x", "scale"}  # dtotal has the size of what was normalized.
    # Activations of one dtype share their gradient.
    gradients = {a.name if a.is_parameter else a.dtype: a for a in arrays if not a.gradient_of}.values()
    backward = sum(a.nbytes for a in arrays if a.name in kept) + sum(a.nbytes for a in arrays if a.gradient_of)
    backward += sum(a.nbytes for a in gradients)
    return {"forward": forward, "backward": backward, "training": forward + backward}


def calls(case: Case, gpu: Gpu) -> dict[str, Call]:
    """The "forward" and the "backward" of a training step, as a back end gets them."""
    with jax.enable_x64(case.uses_f64):
        jaxpr = jax.make_jaxpr(training_step(accuracy.forward(case)))(structs(case))
    return {call.kind: call for call in calls_in(jaxpr, gpu)}


def calls_in(jaxpr: Any, gpu: Gpu) -> list[Call]:
    ours = (each for each in jaxprs.equations(jaxpr) if each.primitive.name.startswith("fusednorm_"))
    return [each.params["op"].call([var.aval for var in each.invars], gpu) for each in ours]


def refusal(backend: str, calls: Iterable[Call]) -> str | None:
    """Why a kernel back end can't run them all, if it says so beforehand."""
    module = backends.load(backend)
    reasons = (backends.common_refusal(call) or module.missing(call) or module.refusal(call) for call in calls)
    return next(filter(None, reasons), None)
