"""Every pair of kernel options compiles, for Ampere, Hopper and Blackwell."""

import pytest

from fusednorm.bench.accuracy import Case
from fusednorm.bench.workloads import shapes
from fusednorm.kernels.backends import triton as triton_backend
from fusednorm.kernels.ir.device import A100, B200, H100
from tests.covers import pairwise_cover

LAYOUTS = {
    "narrow": ((3, 67, 64), (2,)),
    "odd": ((3, 5, 1001), (2,)),
    "looped": ((3, 5, 30000), (2,)),
    "strided": ((3, 48, 40), (1,)),
}
OPTIONS = {
    "layout": list(LAYOUTS),
    "dtype": ["bfloat16", "float16", "float32", "float64"],
    "param_dtype": ["bfloat16", "float16", "float32", "float64"],
    "norm": ["one round", "two rounds", "rms", "rms, rounded"],
    "parameters": ["none", "shared", "per sample", "per token"],
    "residual": [None, "bfloat16", "float32"],
    "promote_stats": [True, False],
    "scale_offset": [0.0, 1.0],
    "out_dtype": [None, "float32", "float64"],
}


def case_of(layout, norm, parameters, **options):
    shape, axes = LAYOUTS[layout]
    per_sample = tuple(size if axis == 0 or axis in axes else 1 for axis, size in enumerate(shape))
    return Case(
        shape,
        axes=axes,
        center=not norm.startswith("rms"),
        use_fast_variance=norm != "two rounds",
        round_before_scale=norm == "rms, rounded",
        use_scale=parameters != "none",
        use_bias=parameters != "none",
        param_shape={"per sample": per_sample, "per token": shape}.get(parameters),
        **options,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "gpu", [A100, pytest.param(H100, marks=pytest.mark.versions), B200], ids=lambda gpu: f"sm_{gpu.compute_capability}"
)
@pytest.mark.parametrize("case", [case_of(**choice) for choice in pairwise_cover(OPTIONS, 1500)], ids=str)
@pytest.mark.sweep
def test_compiles(case, gpu):
    for call in shapes.calls(case, gpu).values():
        kernels = triton_backend.compiled_kernels(call)
        assert kernels
        for kernel in kernels:
            assert f"sm_{gpu.compute_capability}" in kernel.sass or f"SM{gpu.compute_capability}" in kernel.sass
            assert kernel.shared_bytes <= gpu.shared_memory
