"""The Pallas back end, on Mosaic GPU.

The modules that use Mosaic GPU are imported on first use, so that `missing` can still answer where JAX is too old.
"""

import dataclasses

from fusednorm.kernels.compiled import CompiledKernel
from fusednorm.kernels.pallas_backend import plans
from fusednorm.kernels.pallas_backend.support import joins_cuda_graphs, missing, refusal
from fusednorm.kernels.spec import Arrays, Call

__all__ = ["backward", "candidate_plans", "compiled_kernels", "forward", "joins_cuda_graphs", "missing", "refusal"]


def forward(call: Call, arrays: Arrays) -> Arrays:
    from fusednorm.kernels.pallas_backend import launch

    return launch.run(plans.schedule(call), arrays)


backward = forward  # The schedule knows which kernel it is for.


def candidate_plans(call: Call) -> list[dict[str, int]]:
    return [dataclasses.asdict(plan) for plan in plans.candidates(call)]


def compiled_kernels(call: Call) -> list[CompiledKernel]:
    from fusednorm.kernels.pallas_backend import inspection

    return [inspection.compiled_kernel(plans.schedule(call))]
