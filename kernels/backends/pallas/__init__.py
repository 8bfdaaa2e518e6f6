"""The Pallas back end. Mosaic GPU is imported on first use, so that `missing` can answer where JAX is too old."""

from fusednorm.kernels.backends.machine_code.kernel_stats import CompiledKernel
from fusednorm.kernels.backends.pallas.plans import candidates, schedule
from fusednorm.kernels.backends.pallas.support import joins_cuda_graphs, missing, refusal
from fusednorm.kernels.ir.operands import Arrays
from fusednorm.kernels.ir.spec import Call

__all__ = ["candidates", "compiled_kernels", "joins_cuda_graphs", "missing", "refusal", "run"]


def run(call: Call, arrays: Arrays) -> Arrays:
    from fusednorm.kernels.backends.pallas import launches

    return launches.run(schedule(call), arrays)


def compiled_kernels(call: Call) -> list[CompiledKernel]:
    from fusednorm.kernels.backends.pallas import inspection

    return [inspection.compiled_kernel(schedule(call))]
