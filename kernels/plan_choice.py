"""Picks between a back end's built-in tile plan and a tuned one."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any, TypeVar

from fusednorm.kernels import tuning
from fusednorm.kernels.spec import Call

Plan = TypeVar("Plan", bound=Any)  # A dataclass of ints.


def choose_plan(backend: str, call: Call, candidates: Sequence[Plan]) -> Plan:
    """The tuned plan if it is one of the candidates, which are known to be right, and else the first."""
    tuned = tuning.tuned_plan(backend, call)
    if tuned is None:
        return candidates[0]
    # A plan that was saved before a field was added has that field's default.
    defaults = {field.name: field.default for field in dataclasses.fields(candidates[0])}
    plan = next((plan for plan in candidates if dataclasses.asdict(plan) == {**defaults, **tuned}), None)
    if plan is None:
        warnings.warn(
            f"fusednorm is ignoring the tuned {backend} plan {dict(tuned)} for {call}, as it is not one that the tuner "
            "could have chosen. Run `fusednorm-bench tune` again.",
            RuntimeWarning,
            stacklevel=2,
        )
    return plan or candidates[0]
