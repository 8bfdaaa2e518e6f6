"""The launches that this process has lowered, by the notes on their calls, so that the pass knows their formulas."""

import hashlib
from typing import Any

import jax

from fusednorm.kernels.hlo import traffic
from fusednorm.kernels.hlo.program import Program

_KEPT = 4096  # The pass leaves a forgotten launch as it is.
_launches: dict[str, Any] = {}


def note_of(launch: Any) -> str:
    note = hashlib.sha256(repr((launch.call, launch.job, launch.plan, launch.programs)).encode()).hexdigest()[:24]
    _launches[note] = _launches.pop(note, launch)
    if len(_launches) > _KEPT:
        _launches.pop(next(iter(_launches)), None)
    return note


def launch_of(note: str | None) -> Any:
    return _launches.get(note or "")


def launches_in(compiled: jax.stages.Compiled) -> list[Any]:
    """The distinct launches in a program that this process has compiled."""
    notes = dict.fromkeys(traffic.note_on(node) for node in Program.of(compiled).nodes())
    return list(filter(None, map(launch_of, notes)))
