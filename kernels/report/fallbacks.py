"""Corrects the list of norms for what only the compiler finds out, such as a row that is split over devices."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

from fusednorm.kernels.fusion.rewriting import FoundNorm
from fusednorm.kernels.ir.spec import Call, logger
from fusednorm.kernels.offline import NoGpuCompilerError

Fallback = tuple[Call, str]  # With its reason.
AMBIGUOUS = "Where the compiler left a norm to XLA, every norm of its kind, size and neighbours is listed as left."
_NO_KERNEL = "the compiled program has no kernel, as when no gradient passes through the norm"


def cannot_compile(fault: str) -> NoGpuCompilerError:
    return NoGpuCompilerError(f"report must compile the kernels, but can't. {fault}")


@contextlib.contextmanager
def recorded() -> Iterator[list[Fallback]]:
    """Raises after a fault of the installation, as the report would blame the model for it."""
    found: list[Fallback] = []
    faults: list[str] = []
    level, shown = logger.level, logger.getEffectiveLevel()

    def record(entry: logging.LogRecord) -> bool:
        values: Any = entry.args
        faults.append(getattr(entry, "fault", ""))
        if entry.msg == "%s: xla, because %s" and isinstance(values[0], Call) and values[0].kind != "tangent":
            found.append(values)
        return entry.levelno >= shown

    logger.addFilter(record)
    logger.setLevel(min(shown, logging.INFO))
    try:
        yield found
    finally:
        logger.setLevel(level)
        logger.removeFilter(record)
    if fault := next(filter(None, faults), None):
        raise cannot_compile(fault)


def _reason(norm: FoundNorm, fallbacks: Sequence[Fallback], kernels: int) -> str | None:
    for call, reason in fallbacks:
        sizes = {math.prod(call.shape) * pieces for pieces in (1, *(t.pieces for t in call.tensors.values()))}
        if math.prod(norm.shape) in sizes and all(word in call.region.name for word in (norm.kind, *norm.neighbours)):
            return reason + "; shard another axis" * reason.endswith("split over devices")
    return None if kernels else _NO_KERNEL


def explained(norm: FoundNorm, fallbacks: Sequence[Fallback]) -> FoundNorm:
    """One of our layers that took the reference has a reason of its own."""
    return norm if norm.fused else dataclasses.replace(norm, reason=_reason(norm, fallbacks, 1) or norm.reason)


def corrected(norm: FoundNorm, field: str, fallbacks: Sequence[Fallback], kernels: int) -> FoundNorm:
    """`field` says whether the norm is fused in the program that had those fallbacks and so many kernels."""
    reason = _reason(norm, fallbacks, kernels) if getattr(norm, field) else None
    changes: dict[str, Any] = {field: False, "reason": reason}
    return dataclasses.replace(norm, **changes) if reason else norm
