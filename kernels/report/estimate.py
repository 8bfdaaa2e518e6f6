"""Estimates the time of a compiled program. It is a model, fitted to other people's timings, and never a measurement.

A launch takes the longest of its bytes' time, its matmuls' time, our own kernels' arithmetic, and a floor. Launches
run one after another, no cache is seen, and collectives are left out.
"""

from typing import NamedTuple

from fusednorm.kernels.hlo.traffic import Launch
from fusednorm.kernels.ir.gpus import Datasheet, model_of


class Fit(NamedTuple):
    of_bandwidth: float  # The share of the datasheet's that a kernel reaches.
    of_matmul_rate: float
    floor: float  # Seconds.


FITTED = Fit(0.82, 0.72, 3e-6)  # The best for half of the published timings in the tests.


def seconds(launch: Launch, sheet: Datasheet, fit: Fit = FITTED) -> float:
    """The time of all of the launch's runs together."""
    if launch.collective_bytes is not None:
        return 0.0
    of_bytes = (launch.bytes - launch.workspace_bytes) / (sheet.bandwidth * fit.of_bandwidth)
    of_matmuls = sum(each.operations / (1e12 * sheet.tera_operations[each.unit]) for each in launch.products)
    of_arithmetic = launch.arithmetic_share * launch.bytes / model_of(sheet.gpu).copy_speed
    return launch.times * max(of_bytes, of_matmuls / fit.of_matmul_rate, of_arithmetic, fit.floor)
