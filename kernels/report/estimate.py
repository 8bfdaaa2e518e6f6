"""Estimates the time of a compiled program. It is a model, fitted to other people's timings, and never a measurement.

A launch takes the longest of its bytes' time, its matmuls' time, our own kernels' arithmetic, and a floor. Launches
run one after another, no cache is seen, and collectives are left out.
"""

from fusednorm.kernels.hlo.traffic import Launch
from fusednorm.kernels.ir.gpus import FITTED, OUR_MATMUL_RATE, Datasheet, Fit, model_of


def seconds(launch: Launch, sheet: Datasheet, fit: Fit = FITTED) -> float:
    """The time of all of the launch's runs together."""
    if launch.collective_bytes is not None:
        return 0.0
    of_bytes = (launch.bytes - launch.workspace_bytes) / (sheet.bandwidth * fit.of_bandwidth)
    of_matmuls = sum(each.operations / (1e12 * sheet.tera_operations[each.unit]) for each in launch.products)
    of_arithmetic = launch.arithmetic_share * launch.bytes / model_of(sheet.gpu).copy_speed
    rate = OUR_MATMUL_RATE if launch.note else fit.of_matmul_rate
    return launch.times * max(of_bytes, of_matmuls / rate, of_arithmetic, fit.floor)
