"""The clock, bandwidth and memory of each model of GPU, and the nearest model for one that is not listed."""

import re
from typing import NamedTuple

from fusednorm.kernels.ir.device import Gpu


class Model(NamedTuple):
    """Clocks and SM counts are the published ones. The other two figures are estimated from the datasheet's."""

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
    """Its own, or else one of its architecture, or of the nearest in its generation.

    A generation that is not listed gets the model that leaves the least time for arithmetic beside its bytes.
    """
    related = [each for each in MODELS if each.compute_capability // 10 == gpu.compute_capability // 10]
    if not related:
        return max((each for each in MODELS if each.compute_capability >= 100), key=lambda m: m.bytes_per_sm_clock)
    named = (each for each in related if re.search(rf"\b{each.pattern}\b", gpu.name))
    nearest = min(related, key=lambda each: abs(each.compute_capability - gpu.compute_capability))
    return next((each for each in named if each.compute_capability == gpu.compute_capability), nearest)
