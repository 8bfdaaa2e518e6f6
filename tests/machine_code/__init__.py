"""Runs a JAX function with its kernels as the PTX that a GPU would get, in a simulator.

    results, launches = machine_code.run(function, *arrays, gpu=device.H100)

The interpreters work on whole arrays, so they never see layouts, shuffles, addresses, barriers or pipelines. This does.
"""

from tests.machine_code.executable import Executable, run
from tests.machine_code.memory import Fault

__all__ = ["Executable", "Fault", "run"]
