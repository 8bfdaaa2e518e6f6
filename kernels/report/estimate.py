"""Estimates the time of a compiled program. It is a model, fitted to other people's timings, and never a measurement.

A launch takes the longest of its bytes' time, its matmuls' time, our own kernels' arithmetic, and a floor. Launches
run one after another, no cache is seen, and collectives are left out.
"""

from typing import NamedTuple

from fusednorm.kernels.hlo.traffic import Launch
from fusednorm.kernels.ir.device import A100, B200, H100, L40S, Gpu
from fusednorm.kernels.ir.gpus import model_of


class Datasheet(NamedTuple):
    gpu: Gpu
    bandwidth: float  # Bytes a second.
    cache_bytes: int  # Of L2.
    tera_operations: dict[str, float]  # A second, for dense matmuls, by `Product.unit`.


def _rates(*rates: float) -> dict[str, float]:
    return dict(zip(("int8", "fp8", "bf16", "tf32", "f32", "f64"), rates, strict=True))


_AMPERE, _HOPPER = _rates(624, 312, 312, 156, 19.5, 19.5), _rates(1979, 1979, 989, 495, 67, 67)
DATASHEETS = (
    Datasheet(A100, 2.039e12, 40 << 20, _AMPERE),
    Datasheet(Gpu("NVIDIA A100-SXM4-40GB", 80, 108), 1.555e12, 40 << 20, _AMPERE),
    Datasheet(H100, 3.35e12, 50 << 20, _HOPPER),
    Datasheet(Gpu("NVIDIA H200", 90, 132), 4.8e12, 50 << 20, _HOPPER),
    Datasheet(B200, 8e12, 126 << 20, _rates(4500, 4500, 2250, 1125, 75, 37)),
    Datasheet(L40S, 0.864e12, 96 << 20, _rates(733, 733, 362, 183, 91.6, 1.4)),
)


class Fit(NamedTuple):
    of_bandwidth: float  # The share of the datasheet's that a kernel reaches.
    of_matmul_rate: float
    floor: float  # Seconds.


FITTED = Fit(0.82, 0.72, 3e-6)  # The best for half of the published timings in the tests.


def datasheet(gpu: Gpu) -> Datasheet | None:
    """Its own, or else that of another GPU of its generation."""
    alike = [each for each in DATASHEETS if each.gpu.compute_capability == gpu.compute_capability]
    return next((each for each in alike if model_of(each.gpu) == model_of(gpu)), next(iter(alike), None))


def seconds(launch: Launch, sheet: Datasheet, fit: Fit = FITTED) -> float:
    """Of all the times that it runs."""
    if launch.collective_bytes is not None:
        return 0.0
    of_bytes = (launch.bytes - launch.workspace_bytes) / (sheet.bandwidth * fit.of_bandwidth)
    of_matmuls = sum(each.operations / (1e12 * sheet.tera_operations[each.unit]) for each in launch.products)
    of_arithmetic = launch.arithmetic_share * launch.bytes / model_of(sheet.gpu).copy_speed
    return launch.times * max(of_bytes, of_matmuls / fit.of_matmul_rate, of_arithmetic, fit.floor)
