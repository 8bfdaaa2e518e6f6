"""Reads which back end each norm took from the `fusednorm` logger, as a user would."""

import contextlib
import logging
import re
from collections.abc import Iterator, Sequence

import jax

from fusednorm.kernels.fuse import records
from fusednorm.kernels.hlo.program import Program

_PATH = re.compile(r"(\w+) of \w+\[[^]]*\]: (\w+(?: interpreted)?), because ")


@contextlib.contextmanager
def recorded(kinds: Sequence[str] = ("forward", "tangent", "backward", "norm")) -> Iterator[list[str]]:
    """Gains an entry, such as "triton" or "xla", for each call that is lowered meanwhile."""
    paths: list[str] = []

    class Recorder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if decision := getattr(record, "decision", None):
                if getattr(record, "is_interpreted", False) and decision.kernel and decision.direction in kinds:
                    paths.append("triton interpreted")
                return
            paths.extend(path for kind, path in _PATH.findall(record.getMessage())[:1] if kind in kinds)

    logger, recorder = logging.getLogger("fusednorm"), Recorder()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(recorder)
    logger.propagate = propagate and logger.isEnabledFor(logging.INFO)  # Print no more than the user asked for.
    logger.setLevel(logging.INFO)
    try:
        yield paths
    finally:
        logger.removeHandler(recorder)
        logger.setLevel(level)
        logger.propagate = propagate


def summary(taken: Sequence[str]) -> str:
    """The distinct paths as one text. It is empty where `fuse` left a function as it was."""
    return ", ".join(dict.fromkeys(taken))


def with_merged(path: str, program: jax.stages.Compiled | None) -> str:
    """The path with the pass's kernels, which are made only as XLA compiles that program."""
    is_merged = program is not None and any(each.kernel for each in records.read(Program.of(program)))
    return summary([*filter(None, path.split(", ")), "triton"]) if is_merged else path


def has_kernel(path: str) -> bool:
    return any(part not in ("", "xla") for part in path.split(", "))
