"""What fits: merging may not make a program need more memory, unless it is forced."""

from collections.abc import Sequence

from fusednorm.kernels.fuse.decisions import Build
from fusednorm.kernels.hlo import packing
from fusednorm.kernels.hlo.liveness import Lives
from fusednorm.kernels.hlo.ordering import Order
from fusednorm.kernels.hlo.packing import in_place_within
from fusednorm.kernels.hlo.program import Computation, Program
from fusednorm.kernels.hlo.steps import Step, Steps

_SLACK = 1.01  # On the bytes alive at once, for statistics, which may live a little longer.
_SLACK_WITH_MATMULS = 1.03  # And for the partial sums of a weight's gradient, which then runs a little later.
_MOST_GROWTH = 1.04  # Of the temporary memory, as it is foreseen.
_UNSEEN = 1.1  # For what the count misses, and for what merging may add.


def needed_bytes(program: Program) -> float:
    """How much of the GPU's memory the program may need."""
    lives = (Lives(Order(Steps(*each)).steps) for each in program.launching().items())
    given = sum(each.device_bytes for node in program.entry.parameters for each in node.types)
    return given + _UNSEEN * sum(each.peak() for each in lives)


def most_temporary_bytes(entry: Computation) -> float:
    return _MOST_GROWTH * packing.temporary_bytes(Lives(Order(Steps(entry, None)).steps))


class Budget:
    """The memory that one computation may take, as its steps change."""

    def __init__(self, steps: Sequence[Step], spare_bytes: float, most_temporary: float | None) -> None:
        peak = Lives(steps).peak()
        self._most, self._most_with_matmuls = peak * _SLACK, peak * _SLACK_WITH_MATMULS
        self._most_if_forced, self._most_temporary = self._most + spare_bytes, most_temporary

    def admits(self, steps: Sequence[Step], builds: Sequence[Build]) -> bool:
        """Whether that order fits, with those new kernels. What one may add is not held against later ones."""
        peak, has_matmuls = Lives(steps).peak(), any(build.call.has_matmuls for build in builds)
        if not (any(build.is_forced for build in builds) and peak <= self._most_if_forced):
            if peak > self._most and not (has_matmuls and peak <= self._most_with_matmuls):
                return False
            if self._most_temporary is not None and not in_place_within(steps, self._most_temporary):
                return False
        self._most = max(self._most, peak)
        return True
