"""The Pallas back end. Mosaic GPU is imported on first use, so that `missing` can answer where JAX is too old."""

from fusednorm.kernels.offline.kernel_stats import CompiledKernel
from fusednorm.kernels.ops.operands import Arrays
from fusednorm.kernels.ops.spec import Call
from fusednorm.kernels.pallas_backend.plans import candidates, schedule
from fusednorm.kernels.pallas_backend.support import joins_cuda_graphs, missing, refusal

__all__ = ["candidates", "compiled_kernels", "joins_cuda_graphs", "missing", "refusal", "run"]


def run(call: Call, arrays: Arrays) -> Arrays:
    from fusednorm.kernels.pallas_backend import launches

    return launches.run(schedule(call), arrays)


def compiled_kernels(call: Call) -> list[CompiledKernel]:
    from fusednorm.kernels.pallas_backend import inspection

    return [inspection.compiled_kernel(schedule(call))]
