"""The Triton back end. Triton is imported only once a call needs it."""

import dataclasses
import functools
import importlib

from fusednorm.kernels import partial_sums, staging
from fusednorm.kernels.compiled import CompiledKernel
from fusednorm.kernels.spec import Arrays, Call
from fusednorm.kernels.triton_backend import plans

_INSTALL = "On Linux, install fusednorm with its cuda12 or cuda13 extra, or run: pip install jax-triton 'jax[cuda13]'"


@functools.cache
def _import_fault(interpret: bool) -> str | None:
    try:
        compat = importlib.import_module(f"{__name__}.compat")
    except Exception as error:
        return f"Triton does not import ({type(error).__name__}: {error}). {_INSTALL}"
    if interpret:
        return None
    try:
        return compat.version_conflict()
    except Exception as error:
        return f"jax-triton does not import ({type(error).__name__}: {error}). {_INSTALL}"


def missing(call: Call) -> str | None:
    if call.gpu.compute_capability < 80:
        return f"Triton needs compute capability 8.0, and {call.gpu.name} has {call.gpu.compute_capability / 10}"
    return _import_fault(call.spec.interpret)


def refusal(call: Call) -> str | None:
    return None


def joins_cuda_graphs() -> bool:
    from fusednorm.kernels.triton_backend import compat

    return compat.joins_cuda_graphs()


def _run(call: Call, arrays: Arrays) -> Arrays:
    from fusednorm.kernels.triton_backend import compat, interpreter, launches

    arrays = dict(arrays)
    for launch in launches.describe(call, plans.plan_for(call)):
        inputs = [arrays[tensor.name] for tensor in launch.inputs if tensor]
        outputs = [tensor for tensor in launch.outputs if tensor]
        if call.spec.interpret:
            values = staging.host_call(functools.partial(interpreter.run, launch), inputs, outputs)
        else:
            values = compat.launch_on_gpu(launch, call.gpu, *inputs)
        arrays |= {tensor.name: value for tensor, value in zip(outputs, values, strict=True)}
    return partial_sums.finish(arrays, call.results, call.gpu)


forward = backward = _run


def candidate_plans(call: Call) -> list[dict[str, int]]:
    return [dataclasses.asdict(plan) for plan in plans.candidates(call)]


def compiled_kernels(call: Call) -> list[CompiledKernel]:
    from fusednorm.kernels.triton_backend import launches, report

    return [report.compile_and_describe(launch, call) for launch in launches.describe(call, plans.plan_for(call))]
