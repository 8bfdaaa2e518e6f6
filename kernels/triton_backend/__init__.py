"""The Triton back end. Triton is imported only once a call needs it."""

import functools

from fusednorm.kernels.compat import staging
from fusednorm.kernels.offline.kernel_stats import CompiledKernel
from fusednorm.kernels.ops.operands import Arrays, stored
from fusednorm.kernels.ops.spec import Call
from fusednorm.kernels.triton_backend.plans import candidates, plan_for
from fusednorm.kernels.triton_backend.support import joins_cuda_graphs, missing, refusal

__all__ = ["candidates", "compiled_kernels", "joins_cuda_graphs", "missing", "refusal", "run"]


def run(call: Call, arrays: Arrays) -> Arrays:
    from fusednorm.kernels.triton_backend import interpreter, launches, toolchain

    for launch in launches.describe(call, plan_for(call)):
        inputs = [arrays[operand.name] for operand in launch.inputs]
        if call.spec.interpret:
            values = staging.host_call(functools.partial(interpreter.run, launch), inputs, stored(launch.outputs))
        else:
            values = toolchain.launch_on_gpu(launch, call.gpu, *inputs)
        arrays = arrays | {operand.name: value for operand, value in zip(launch.outputs, values, strict=True)}
    return arrays


def compiled_kernels(call: Call) -> list[CompiledKernel]:
    from fusednorm.kernels.triton_backend import inspection, launches

    return [inspection.compiled_kernel(launch, call) for launch in launches.describe(call, plan_for(call))]
