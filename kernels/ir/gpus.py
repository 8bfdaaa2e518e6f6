"""The figures of each model of GPU: `MODELS` for planning kernels, and `DATASHEETS` for estimates of time."""

import re
from typing import NamedTuple

from fusednorm.kernels.ir.device import A100, B200, H100, L40S, Gpu


class Model(NamedTuple):
    """A model of GPU. Its clock and SM count are the published ones, and its speed and memory are estimates."""

    pattern: str  # In the name that the driver gives.
    compute_capability: int
    sm_count: int
    clock: float  # The boost clock, in Hz.
    copy_speed: float  # Bytes a second: 90% of the bandwidth.
    memory_gib: int  # What the driver and ECC leave of it.

    @property
    def bytes_per_sm_clock(self) -> float:
        return self.copy_speed / self.sm_count / self.clock


# The first of each compute capability stands for the others that are not listed.
MODELS = (
    Model(r"A100.*80GB", 80, 108, 1.41e9, 1.83e12, 79),
    Model(r"A100.*40GB", 80, 108, 1.41e9, 1.40e12, 39),
    Model(r"RTX 3090", 86, 82, 1.695e9, 0.84e12, 23),
    Model(r"A10G?", 86, 72, 1.695e9, 0.54e12, 22),
    Model(r"A40", 86, 84, 1.74e9, 0.63e12, 44),
    Model(r"RTX A6000", 86, 84, 1.8e9, 0.69e12, 47),
    Model(r"L40S", 89, 142, 2.52e9, 0.78e12, 44),
    Model(r"L4", 89, 58, 2.04e9, 0.27e12, 22),
    Model(r"RTX 4090", 89, 128, 2.52e9, 0.91e12, 23),
    Model(r"H100 80GB HBM3", 90, 132, 1.98e9, 3.0e12, 79),
    Model(r"H200", 90, 132, 1.98e9, 4.3e12, 139),
    Model(r"GH200", 90, 132, 1.98e9, 3.6e12, 94),
    Model(r"H20", 90, 78, 1.98e9, 3.6e12, 94),
    Model(r"G?B200", 100, 148, 1.965e9, 7.2e12, 178),
    Model(r"G?B300", 103, 148, 2.03e9, 7.2e12, 267),
    Model(r"RTX 5090", 120, 170, 2.41e9, 1.61e12, 31),
    Model(r"RTX PRO 6000", 120, 188, 2.62e9, 1.61e12, 94),
)


def model_of(gpu: Gpu) -> Model:
    """The GPU's own model, or else one of its architecture, or of the nearest in its generation.

    A generation that is not listed gets the model that leaves the least time for arithmetic beside its bytes.
    """
    related = [each for each in MODELS if each.compute_capability // 10 == gpu.compute_capability // 10]
    if not related:
        return max((each for each in MODELS if each.compute_capability >= 100), key=lambda m: m.bytes_per_sm_clock)
    named = (each for each in related if re.search(rf"\b{each.pattern}\b", gpu.name))
    nearest = min(related, key=lambda each: abs(each.compute_capability - gpu.compute_capability))
    return next((each for each in named if each.compute_capability == gpu.compute_capability), nearest)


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
OUR_MATMUL_RATE = 1 / 3  # Of the datasheet's, in a merged kernel. Hand-written ones of that kind reach as much.


def datasheet(gpu: Gpu) -> Datasheet | None:
    """The GPU's own, or else that of another GPU of its generation."""
    alike = [each for each in DATASHEETS if each.gpu.compute_capability == gpu.compute_capability]
    return next((each for each in alike if model_of(each.gpu) == model_of(gpu)), next(iter(alike), None))
