"""The launches that this process has lowered, by the notes on their calls, so that the pass knows their formulas."""

import hashlib
import re
from typing import Any

KEY = "fusednorm_launch"  # On one that the pass may read, or has made.
_KEPT = 4096  # A forgotten one only stays as it is.
_launches: dict[str, Any] = {}


def note_of(launch: Any) -> str:
    note = hashlib.sha256(repr((launch.call, launch.job, launch.plan, launch.programs)).encode()).hexdigest()[:24]
    _launches[note] = _launches.pop(note, launch)
    if len(_launches) > _KEPT:
        _launches.pop(next(iter(_launches)), None)
    return note


def launch_of(note: str | None) -> Any:
    return _launches.get(note or "")


def launches_in(text: str) -> list[Any]:
    """The distinct ones in a compiled program."""
    return list(filter(None, map(launch_of, dict.fromkeys(re.findall(rf'{KEY}="(\w+)"', text)))))
