"""What the tests of both back ends' machine code share."""

import dataclasses

from fusednorm.kernels.ir import device
from tests.backends import HAS_PALLAS

BACKENDS = ["triton", "pallas"] if HAS_PALLAS else ["triton"]


def with_sms(count):
    """An H100 with so few SMs that a few rows go round the backward's loop, or so many that a huge input does not."""
    return dataclasses.replace(device.H100, sm_count=count)


def backward_launch(launches, backend):
    """Fails unless that back end ran both the forward and the backward."""
    assert {launch.kernel.backend for launch in launches if "forward" in launch.kernel.name} == {backend}
    (backward,) = (launch for launch in launches if "backward" in launch.kernel.name)
    assert backward.kernel.backend == backend
    return backward
