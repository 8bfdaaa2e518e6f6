"""Compiles default training steps where Triton can't be imported, and prints their kernels.

It needs a process of its own, as does each GPU architecture. Its argument is a GPU's name, such as B200.
"""

import json
import sys

sys.modules.update(triton=None, jax_triton=None)

from fusednorm.bench import accuracy
from fusednorm.bench.accuracy import Case
from fusednorm.bench.workloads import shapes
from fusednorm.kernels import offline
from fusednorm.kernels.backends import pallas as pallas_backend
from fusednorm.kernels.hlo import traffic
from fusednorm.kernels.ir import device

CASES = [
    Case((4099, 1152), "bfloat16"),
    Case((2, 4096, 4096), "bfloat16", center=False, residual="float32", param_shape=(2, 1, 4096)),
    Case((1000, 8, 64), "float16", promote_stats=False, param_shape=(1, 8, 64)),
]

if __name__ == "__main__":
    gpu = getattr(device, sys.argv[1])
    steps = [(shapes.training_step(accuracy.forward(case)), shapes.structs(case)) for case in CASES]
    kernels = [traffic.count(offline.compile_for(*step, gpu=gpu)).kernels for step in steps]
    widest = shapes.calls(Case((4096, 16384), "bfloat16", center=False), gpu)["backward"]
    (kernel,) = pallas_backend.compiled_kernels(widest)  # This raises unless the code is for that GPU.
    print(json.dumps({"kernels": kernels, "spilled_bytes": kernel.spilled_bytes}))
