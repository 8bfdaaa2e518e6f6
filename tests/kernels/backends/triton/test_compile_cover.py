"""Each layout and each value of an option compiles, for one or more of Ampere, Hopper and Blackwell."""

import pytest

from fusednorm.bench.accuracy import Case
from fusednorm.bench.workloads import shapes
from fusednorm.kernels.backends import triton as triton_backend
from fusednorm.kernels.ir.device import A100, B200, H100
from tests.covers import VERSIONS

LAYOUTS = {
    "narrow": ((3, 67, 64), (2,)),
    "odd": ((3, 5, 1001), (2,)),
    "looped": ((3, 5, 30000), (2,)),
    "strided": ((3, 48, 40), (1,)),
}


def case_of(layout, dtype, norm, parameters, **options):
    shape, axes = LAYOUTS[layout]
    per_sample = tuple(size if axis == 0 or axis in axes else 1 for axis, size in enumerate(shape))
    return Case(
        shape,
        dtype,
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
    ("gpu", "case"),
    [
        (A100, case_of("narrow", "float16", "one round", "per sample", promote_stats=False, out_dtype="float64")),
        (A100, case_of("odd", "float32", "one round", "per token", param_dtype="bfloat16", scale_offset=1.0)),
        pytest.param(A100, case_of("looped", "float64", "rms", "per token", param_dtype="float64"), marks=VERSIONS),
        (A100, case_of("strided", "bfloat16", "two rounds", "none", promote_stats=False)),
        pytest.param(H100, case_of("strided", "float16", "rms", "per sample", promote_stats=False), marks=VERSIONS),
        (B200, case_of("narrow", "bfloat16", "two rounds", "shared", residual="float32")),
        (B200, case_of("odd", "float16", "rms, rounded", "shared", param_dtype="float16", out_dtype="float32")),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_compiles(case, gpu):
    for call in shapes.calls(case, gpu).values():
        kernels = triton_backend.compiled_kernels(call)
        assert kernels
        for kernel in kernels:
            assert f"sm_{gpu.compute_capability}" in kernel.sass or f"SM{gpu.compute_capability}" in kernel.sass
            assert kernel.shared_bytes <= gpu.shared_memory
