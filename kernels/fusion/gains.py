"""Whether a region has a kernel, whether that gains anything, and what it is called. An answer is a reason or None."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax

from fusednorm.kernels import backends
from fusednorm.kernels.backends import choice
from fusednorm.kernels.compat import jaxprs
from fusednorm.kernels.fusion.finding import Norm
from fusednorm.kernels.fusion.graph import Step, Var, in_order
from fusednorm.kernels.fusion.growing import Patch
from fusednorm.kernels.fusion.replacing import Replacement
from fusednorm.kernels.ir import device
from fusednorm.kernels.ir.spec import Operation, Spec
from fusednorm.kernels.norms import elementwise

PLAIN_DTYPES = elementwise.FLOATS
_WORDS = {"tanh": "tanh", "erf": "gelu", "erfc": "gelu", "logistic": "sigmoid", "exp": "exp", "reduce_max": "max"}


def obstacle(norm: Norm, spec: Spec) -> str | None:
    if choice.wants_xla(spec):
        return choice.XLA_IS_ASKED_FOR
    if any(map(jax.export.is_symbolic_dim, norm.shape)):
        return "its shape is symbolic"
    if math.prod(norm.shape) == 0 or math.prod(norm.shape[axis] for axis in norm.axes) == 1:
        return "its rows have at most one number"
    if not spec.needs_kernel and device.target() is None:
        return "there is no CUDA GPU"
    return None


def _objections(op: Operation, types: Sequence[Any]) -> list[choice.Objection | None]:
    """In training, and in inference."""
    gpu = device.INTERPRETED if op.spec.interpret else device.target_gpu() or device.INTERPRETED
    specs = dataclasses.replace(op.spec, differentiated=True), op.spec
    return [choice.objection(dataclasses.replace(op, spec=spec).call(types, gpu)) for spec in specs]


def of_region(replacement: Replacement) -> list[str | None]:
    """Why it has no kernel in training, and in inference. Where one is forced, a fault is an error later."""
    op, found = replacement.op, _objections(replacement.op, replacement.operand_types)
    if found[0] and found[0].is_fault:
        if op.spec.needs_kernel:
            return [None, None]
        backends.settle_for_reference(op.spec, op.region.name, found[0].reason, warning=found[0].reason)
    return [each.reason if each else None for each in found]


def of_own_norm(step: Step) -> list[str | None]:
    """Why it takes the reference in training, and in inference."""
    op = step.params["op"]
    if not op.spec.interpret and device.target() is None:
        return ["there is no CUDA GPU"] * 2
    return [each.reason if each else None for each in _objections(op, [atom.aval for atom in step.inputs])]


def _word(patch: Patch, step: Step) -> str | None:
    activations = [var for var in step.variables if patch.is_activation(var) and not _is_broadcast(patch, var)]
    if not activations:
        return None
    name = jaxprs.custom_jvp_of(step.equation).name if step.name == "custom_jvp_call" else step.name
    if step.function in elementwise.ACTIVATIONS or name in elementwise.ACTIVATIONS:
        return step.function if step.function in elementwise.ACTIVATIONS else name
    if step.name == "convert_element_type" and step.outputs[0].aval.dtype.name in elementwise.EIGHT_BIT_FLOATS:
        return "fp8"
    if any(var.aval.dtype == bool and not patch.makes(var) for var in activations):
        return "mask"
    if step.name in ("add", "sub", "mul") and len(activations) == 2:
        first, second = (_leaves(patch, var) for var in activations)
        return ("gate" if step.name == "mul" else "add") if first != second else None
    return "rotate" if step.name in ("concatenate", "stack", "rev") else _WORDS.get(name)


def _leaves(patch: Patch, var: Var) -> set[Var]:
    """The activations that it is made from."""
    producer = patch.graph.producer.get(var)
    above = patch.graph.ancestors([producer] if producer else [], patch.steps.__contains__)
    sources = [var, *itertools.chain(*(step.variables for step in above))]
    return {v for v in sources if not patch.makes(v) and patch.is_activation(v)}


def _is_broadcast(patch: Patch, var: Var) -> bool:
    return not _leaves(patch, var)


def words(patch: Patch) -> dict[Step, str]:
    return {step: word for step in in_order(patch.steps) if (word := _word(patch, step))}


def neighbours(patch: Patch, norms: Sequence[Norm]) -> tuple[list[str], list[str]]:
    """Words for what comes before the first norm, and after it."""
    before = patch.graph.ancestors([norms[0].scaling], patch.steps.__contains__)
    parts = (in_order(before), in_order(patch.steps - before))
    first, second = (list(dict.fromkeys(filter(None, (_word(patch, step) for step in part)))) for part in parts)
    return first, second
