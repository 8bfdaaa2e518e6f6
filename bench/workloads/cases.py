"""Inputs that have broken fused norms, by kind. `fusednorm-bench check` and the tests run them on every back end."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from fusednorm.bench.accuracy.case import Case, Draw


def _offset(by: float) -> Draw:
    return lambda normal: by + normal


def some_rows_offset(normal: np.ndarray) -> np.ndarray:
    """Every third row is far from zero, so it repeats its sums while others in its tile need not."""
    return normal + 30 * (np.arange(len(normal)) % 3 == 1)[:, None]


# On an H100 each program of a backward makes about ten trips of its loop, so every buffer of a pipeline is used again.
# The row counts are prime, so that no tile or grid divides them. An interpreter would take minutes on each.
LONG_LOOPS = (
    Case((10007, 768), "bfloat16", center=False, residual="bfloat16"),
    Case((40009, 256), "bfloat16", x=some_rows_offset),
    Case((10007, 1152), "bfloat16", residual="bfloat16"),
    Case((1259, 8192), "float16", center=False, promote_stats=False),
)


def _with_columns(columns: int | slice, value: float, offset: float = 0, noise: float = 0) -> Draw:
    def draw(normal: np.ndarray) -> np.ndarray:
        x = offset + normal
        x[..., columns] = value + noise * normal[..., columns]
        return x

    return draw


def _hard_layer_norms() -> Iterator[tuple[str, Case]]:
    yield "cancellation", Case((64, 768), x=_offset(1e4))
    yield "cancellation", Case((16, 768), "float64", param_dtype="float64", x=_offset(1e9))
    yield "cancellation", Case((64, 768), "bfloat16", promote_stats=False, x=_offset(10))
    yield "cancellation", Case((16, 768), "bfloat16", promote_stats=False, x=_offset(1000))
    yield "cancellation", Case((16, 768), "float16", promote_stats=False, x=_offset(1000))
    for dtype, promote_stats in (("float32", True), ("bfloat16", False)):
        base = Case((8, 4096), dtype, promote_stats=promote_stats)
        yield "sorted rows", dataclasses.replace(base, x=np.sort)
        yield "leading outliers", dataclasses.replace(base, x=_with_columns(slice(4), 100, noise=1))
        yield "leading zero", dataclasses.replace(base, x=_with_columns(0, 0, offset=100))
    for column in (0, 17, 4095):
        yield f"outlier in column {column}", Case((8, 4096), x=_with_columns(column, 2e4))
    yield "constant rows", Case((4, 1000), x=lambda normal: 0 * normal + 1000.1)
    yield "offset and wide", Case((2, 53248), x=_offset(1e4))


def _either_norm(center: bool) -> Iterator[tuple[str, Case]]:
    for dtype in ("bfloat16", "float16", "float32", "float64"):
        yield "dtypes", Case((9, 256), dtype, center, param_dtype="float64" if dtype == "float64" else "float32")
    for dtype in ("bfloat16", "float16"):
        for width in (64, 4096):
            yield "native sums", Case((16, width), dtype, center, promote_stats=False)
    native_f16 = Case((8, 768), "float16", center, promote_stats=False)
    yield "f16 overflow", dataclasses.replace(native_f16, x=_with_columns(5, 300), dy=lambda n: 300 + 300 * n)
    yield "f16 small values", dataclasses.replace(native_f16, x=lambda normal: 0.01 * normal)
    for width in (3, 17, 768, 1001, 5120):
        yield "padding lanes", Case((5, width), "float32", center, x=_offset(2))
    yield "ragged last tile", Case((1025, 32), "float32", center)
    yield "ragged last tile", Case((131, 64), "bfloat16", center, epsilon=0)
    for width, dtype, promote_stats in (
        (16384, "bfloat16", True),
        (53248, "bfloat16", False),
        (65537, "float32", True),
        (262144, "float16", False),
    ):
        yield "wide rows", Case((2, width), dtype, center, promote_stats=promote_stats)


def _fusions(center: bool) -> Iterator[tuple[str, Case]]:
    base = Case((2, 5, 256), "bfloat16", center)

    def case(**changes: object) -> Case:
        return dataclasses.replace(base, **changes)  # type: ignore[arg-type]

    yield "no parameters", case(use_scale=False, use_bias=False)
    yield "narrow parameters", case(param_dtype="bfloat16")
    yield "wide result", case(out_dtype="float32")
    yield "residual", case(residual="bfloat16")
    yield "f32 residual stream", case(residual="float32")
    yield "f32 residual stream", case(residual="bfloat16", residual_dtype="float32")
    yield "scale offset", case(param_dtype="bfloat16", scale_offset=1, scale=lambda normal: 0.002 * normal)
    yield "per-sample parameters", case(param_shape=(2, 1, 256))
    yield "per-token parameters", case(param_shape=(2, 5, 256), param_dtype="bfloat16")
    yield "per-head parameters", case(shape=(2, 5, 3, 128), param_shape=(1, 1, 3, 128))
    yield "first axis", case(shape=(128, 3, 40), axes=(0,))
    yield "middle axis", case(shape=(3, 24, 7), axes=(1,))
    yield "two axes", case(shape=(3, 4, 64), axes=(-1, -2))
    if center:
        yield "no scale", case(use_scale=False)
        yield "no bias", case(use_bias=False)
    else:
        yield "round before scale", case(round_before_scale=True)


def all_cases() -> dict[str, Case]:
    found = [pair for center in (True, False) for pair in (*_either_norm(center), *_fusions(center))]
    found += _hard_layer_norms()
    two_pass = [
        (kind, dataclasses.replace(case, use_fast_variance=False))
        for kind, case in (*_hard_layer_norms(), *_either_norm(center=True))
    ]
    return {f"{kind}: {case}": case for kind, case in found + two_pass}
