"""Stops storing an array where each kernel that reads it can work it out from what it reads anyway."""

import contextlib

from fusednorm.kernels.fuse.deciding import gains
from fusednorm.kernels.fuse.deciding.merged import merged_of
from fusednorm.kernels.fuse.deciding.searching import Search
from fusednorm.kernels.fuse.formulas import kinds
from fusednorm.kernels.fuse.formulas.addresses import Frame
from fusednorm.kernels.fuse.reasons import DeclinedError
from fusednorm.kernels.hlo.steps import Array, Step

_MOST_READERS = 4
_FEWEST_ROWS = 16  # With fewer, the array is a parameter's size.
_LEAST_GAIN = 1 / 4  # Of the array's bytes.


def _frames(search: Search, steps: list[Step]) -> list[Frame]:
    found = [merged.frame for merged in map(merged_of, steps) if merged]
    return list(
        dict.fromkeys(found + [frame for step in steps if step in search.seeds for frame in kinds.frames(step)])
    )


def _without(search: Search, array: Array, step: Step, frames: list[Frame]) -> tuple[Step | None, float] | None:
    """The step as it would be if the array were not stored, and what that gains. None if it can't do without."""
    own = _frames(search, [step])
    for frame in own if step.replacement else [each for each in own + frames if not each.is_for_matmuls]:
        with contextlib.suppress(DeclinedError):
            before = search.cost(step, frame)
            if not any(each is not array and each.readers for each in step.writes):
                return None, before
            merged = search.merged([step], frame, [array])
            if all(search.order.can_read(step, each) for each in merged.translation.inputs.values()):
                return merged.as_step(), before - gains.cost(merged, search.verdicts)
    return None


def _drop(search: Search, array: Array) -> bool:
    steps = [step for step in (array.writer, *array.readers) if step]
    if not array.writer or not 0 < len(array.readers) <= _MOST_READERS:
        return False
    if not (search.legality.is_asked_for(steps) and all(step.replacement or search.is_open(step) for step in steps)):
        return False
    frames = _frames(search, steps)
    if not any(array.type.size * 2 >= frame.rows * frame.width and frame.rows >= _FEWEST_ROWS for frame in frames):
        return False
    new = {}
    for step in steps:
        if not (found := _without(search, array, step, frames)):
            return False
        new[step] = found
    if sum(gain for _, gain in new.values()) < array.type.nbytes * _LEAST_GAIN:
        return False
    order = [new[step][0] if step in new else step for step in search.order.steps]
    return search.take([([old], step) for old, (step, _) in new.items()], [step for step in order if step])


def recompute(search: Search) -> None:
    """Dropping one array may make it worth dropping another, so each is tried again whenever its kernels change."""
    tried: set[tuple] = set()

    def situation(array: Array) -> tuple:
        return array, array.writer, *array.readers

    while pending := [a for step in reversed(search.order.steps) for a in step.writes if situation(a) not in tried]:
        for array in pending:
            tried.add(situation(array))
            _drop(search, array)
