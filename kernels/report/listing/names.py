"""Gives each norm a name that tells it from the others."""

import collections
import importlib.util
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from fusednorm.kernels.compat import jaxprs

Lines = tuple[str, ...]  # Where something was traced, innermost first.
_FLAX = os.path.dirname(getattr(importlib.util.find_spec("flax"), "origin", "")) + os.sep


class Place(NamedTuple):
    path: str  # Of its module, if JAX has one. NNX gives none.
    lines: Lines


def lines_of(equation: Any) -> Lines:
    """The lines where it was traced, without Flax's, which are the same for all of its norms."""
    return tuple(
        f"{os.path.basename(frame.file_name)}:{frame.start_line}:{frame.start_column} ({frame.function_name})"
        for frame in jaxprs.user_frames(equation)
        if not frame.file_name.startswith(_FLAX)
    )


def _alike(names: Sequence[str]) -> list[list[int]]:
    groups = collections.defaultdict(list)
    for index, name in enumerate(names):
        groups[name].append(index)
    return [group for group in groups.values() if len(group) > 1]


def names(places: Sequence[Place]) -> list[str]:
    """Each one's path or line. Those that share one go by the calls that differ, and those in a loop by their order."""
    found = [place.path or next(iter(place.lines), "norm") for place in places]
    for group in _alike(found):
        levels = zip(*(places[index].lines for index in group), strict=False)
        for index, line in zip(group, next((level for level in levels if len(set(level)) > 1), ()), strict=False):
            found[index] = f"{places[index].path} at {line}" if places[index].path else line
    for group in _alike(found):
        for order, index in enumerate(group, 1):
            found[index] += f" #{order}"
    return found
