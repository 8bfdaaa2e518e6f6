"""What fits: merging may not make a program need more memory, unless it is forced."""

from collections.abc import Sequence

from fusednorm.kernels.hlo import packing
from fusednorm.kernels.hlo.liveness import Lives
from fusednorm.kernels.hlo.ordering import Order
from fusednorm.kernels.hlo.packing import in_place_within
from fusednorm.kernels.hlo.program import Computation, Program
from fusednorm.kernels.hlo.steps import Step, Steps

_SLACK = 1.01  # On the bytes alive at once, for statistics, which may live a little longer.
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
        self._most = Lives(steps).peak() * _SLACK
        self._most_if_forced, self._most_temporary = self._most + spare_bytes, most_temporary

    def admits(self, steps: Sequence[Step], is_forced: bool) -> bool:
        """Whether that order fits. What a forced merge adds is not held against later ones."""
        peak = Lives(steps).peak()
        if is_forced and peak <= self._most_if_forced:
            self._most = max(self._most, peak)
            return True
        return peak <= self._most and (
            self._most_temporary is None or bool(in_place_within(steps, self._most_temporary))
        )
