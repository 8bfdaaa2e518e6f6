"""A deadline that can be shared out. What one share leaves unused goes to those after it."""

import math
import time

OUT_OF_TIME = "out of time; give a larger --budget"


class Budget:
    def __init__(self, seconds: float = math.inf) -> None:
        self._deadline = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    @property
    def spent(self) -> bool:
        return self.left == 0

    def share(self, fraction: float) -> "Budget":
        return Budget(self.left * fraction)
