"""What `report` returns."""

import dataclasses

from fusednorm.kernels.report import text
from fusednorm.kernels.report.figures import Comparison
from fusednorm.kernels.report.listing import FoundNorm

_NO_NORM = "report found no norm: no sum of squares along a row, whose root then scales that row."


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    function: str
    gpu: str
    devices: int  # That the program is spread over. Counts are for one.
    norms: list[FoundNorm]
    inference: Comparison
    training: Comparison | None  # None if there is no gradient to take, or for a step.
    assumptions: list[str]
    is_step: bool  # It has its own gradient or donates, so `inference` is of that whole step.

    def __repr__(self) -> str:
        phases = {"step" if self.is_step else "inference": self.inference}
        if self.training:
            phases["training"] = self.training
        where = f"one {self.gpu} of {self.devices}" if self.devices > 1 else f"one {self.gpu}"
        how = "and measured on it" if self.inference.measured else "with nothing run or timed"
        parts = [
            [f"{self.function}: counted from code compiled for {where}, {how}"],
            text.norm_lines(self.norms) if self.norms else [_NO_NORM],
            text.other_lines(phases),
            text.count_lines(phases),
            text.measured_lines(phases),
            text.share_lines(phases),
            *(text.cost_lines(phase, comparison) for phase, comparison in phases.items()),
            [*text.caveats(phases), *self.assumptions],
            [text.verdict(phase, comparison) for phase, comparison in phases.items()],
        ]
        return "\n\n".join(filter(None, map("\n".join, parts)))
