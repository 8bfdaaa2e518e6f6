"""The Triton back end. Triton is imported only once a call needs it."""

import functools
from collections.abc import Iterator

import jax.numpy as jnp

from fusednorm.kernels.backends.machine_code.kernel_stats import CompiledKernel
from fusednorm.kernels.backends.planning.splitting import split_of
from fusednorm.kernels.backends.planning.tuning import choose_plan
from fusednorm.kernels.backends.triton import launches, passes, plans
from fusednorm.kernels.backends.triton.launches import Launch
from fusednorm.kernels.backends.triton.matmuls import plans as matmul_plans
from fusednorm.kernels.backends.triton.support import joins_cuda_graphs, missing, refusal
from fusednorm.kernels.compat import staging
from fusednorm.kernels.ir.operands import Arrays, stored
from fusednorm.kernels.ir.spec import Call

__all__ = ["candidates", "compiled_kernels", "joins_cuda_graphs", "missing", "refusal", "run"]


def candidates(call: Call) -> Iterator[plans.Plan]:
    if call.has_matmuls:
        return matmul_plans.candidates(call)
    return passes.candidates(call, split) if (split := split_of(call)) else plans.candidates(call)


def plan_for(call: Call) -> plans.Plan:
    return choose_plan("triton", call, candidates(call))


def _passes(call: Call) -> passes.Passes | None:
    return passes.Passes(call, split, plan_for(call)) if (split := split_of(call)) else None


def _run(each: list[Launch], arrays: Arrays) -> Arrays:
    from fusednorm.kernels.backends.triton import interpreter, toolchain

    for launch in each:
        inputs = [jnp.reshape(arrays[operand.name], operand.stored_shape) for operand in launch.inputs]
        if launch.call.spec.interpret:
            values = staging.host_call(functools.partial(interpreter.run, launch), inputs, stored(launch.outputs))
        else:
            values = toolchain.launch_on_gpu(launch, launch.call.gpu, *inputs)
        arrays = arrays | {operand.name: value for operand, value in zip(launch.outputs, values, strict=True)}
    return arrays


def run(call: Call, arrays: Arrays) -> Arrays:
    if split := _passes(call):
        return split.results(_run(split.launches, arrays | split.constants))
    return _run(launches.describe(call, plan_for(call)), arrays)


def compiled_kernels(call: Call) -> list[CompiledKernel]:
    from fusednorm.kernels.backends.triton import inspection

    each = split.launches if (split := _passes(call)) else launches.describe(call, plan_for(call))
    return list(map(inspection.compiled_kernel, each))
