"""The contestants that run under PyTorch: `torch.compile` and Liger."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

from fusednorm.bench.accuracy import Case
from fusednorm.bench.timing.measure import Runner
from fusednorm.bench.workloads import contestants, shapes
from fusednorm.bench.workloads.contestants import Entry, UnavailableError
from fusednorm.kernels.ir.operands import Arrays

Tensors = dict[str, Any]
Forward = Callable[[Tensors], Tensors]


def compiled_forward(case: Case) -> Forward:
    torch = contestants.import_peer("torch")
    torch.compiler.reset()  # It compiles one function for only a few shapes.
    # Or it would refuse to run a backward twice on one forward.
    contestants.import_peer("torch._functorch.config").donated_buffer = False  # type: ignore[attr-defined]
    axes, center, epsilon, scale_offset = case.axes, case.center, case.epsilon, case.scale_offset
    total_dtype, result_dtype = getattr(torch, case.total_dtype), getattr(torch, case.result_dtype)

    def forward(operands: Tensors) -> Tensors:
        x = (operands["x"] + operands["residual"]).to(total_dtype) if "residual" in operands else operands["x"]
        y = x.to(torch.promote_types(x.dtype, torch.float32))
        if center:
            variance, mean = torch.var_mean(y, axes, correction=0, keepdim=True)
            y = y - mean
        else:
            variance = (y * y).mean(axes, keepdim=True)
        y = y * torch.rsqrt(variance + epsilon) * (operands["scale"].to(y.dtype) + scale_offset)
        y = (y + operands["bias"] if center else y).to(result_dtype)
        return {"y": y, "total": x} if "residual" in operands else {"y": y}

    return torch.compile(forward, fullgraph=True, dynamic=False)


def liger_forward(case: Case) -> Forward:
    liger = contestants.import_peer("liger_kernel.transformers.functional")
    plain = case.axes == (-1,) and contestants.has_vector_parameters(case)
    if not plain or (case.center and (case.residual or case.scale_offset)):
        raise UnavailableError("Liger has no such operation")
    if {case.total_dtype, case.result_dtype} != {case.dtype}:
        raise UnavailableError("Liger gives the sum and the result the input's dtype")
    # Its "gemma" casting works in f32 throughout, as we do. In place, it would overwrite dy.
    options = dict(offset=case.scale_offset, casting_mode="gemma", in_place=False)

    def forward(operands: Tensors) -> Tensors:
        x, scale = operands["x"], operands["scale"].view(-1)
        if case.center:
            return {"y": liger.liger_layer_norm(x, scale, operands["bias"].view(-1), case.epsilon)}
        if not case.residual:
            return {"y": liger.liger_rms_norm(x, scale, case.epsilon, **options)}
        y, total = liger.liger_fused_add_rms_norm(x, operands["residual"], scale, case.epsilon, **options)
        return {"y": y, "total": total}

    return forward


def enter(forward: Forward, inputs: Sequence[Arrays]) -> Entry:
    torch = contestants.import_peer("torch")
    on_gpu = next(iter(inputs[0]["x"].devices())).platform == "gpu"
    if on_gpu and not torch.cuda.is_available():
        raise UnavailableError("this PyTorch can't use the GPU")
    moving = [name[1:] for name in shapes.distinct(shapes.operands(inputs[0]), {})]
    # Its own copies, so that a peer that writes in place can't spoil the others' inputs.
    sets = [
        {name: torch.from_dlpack(a).clone().requires_grad_(name in moving) for name, a in v.items()} for v in inputs
    ]

    def infer(tensors: Tensors) -> Tensors:
        with torch.no_grad():
            return forward(shapes.operands(tensors))

    def pull(tensors: Tensors, outputs: Tensors, retain: bool = True) -> Tensors:
        cotangents = [tensors[f"d{name}"] for name in outputs]
        wanted = [tensors[name] for name in moving]
        gradients = torch.autograd.grad(list(outputs.values()), wanted, cotangents, retain_graph=retain)
        return {f"d{name}": gradient for name, gradient in zip(moving, gradients, strict=True)}

    def train(tensors: Tensors) -> Tensors:
        outputs = forward(shapes.operands(tensors))
        return outputs | pull(tensors, outputs, retain=False)

    def wait(_: object = None) -> None:
        if on_gpu:
            torch.cuda.synchronize()

    def as_jax(outputs: Tensors) -> Arrays:
        dense = {name: tensor.detach().contiguous() for name, tensor in outputs.items()}
        wait()
        return {name: jax.dlpack.from_dlpack(tensor) for name, tensor in dense.items()}

    def runner(phase: str) -> Runner:
        if phase == "backward":
            return Runner([functools.partial(pull, t, forward(shapes.operands(t))) for t in sets], wait, as_jax)
        return Runner([functools.partial(infer if phase == "forward" else train, t) for t in sets], wait, as_jax)

    wait((infer(sets[0]), train(sets[0])))  # Compiles now, where the time budget can see it.
    return runner


def release_memory() -> None:
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
