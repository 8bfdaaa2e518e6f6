"""Stops storing an array where each kernel that reads it can work it out from what it reads anyway."""

from fusednorm.kernels.fuse.formulas import kinds
from fusednorm.kernels.fuse.formulas.addresses import Frame, UnreadableError
from fusednorm.kernels.fuse.grouping import Merger
from fusednorm.kernels.hlo.steps import Array, Step

_MOST_READERS = 4
_FEWEST_ROWS = 16  # With fewer, the array is a parameter's size.
_LEAST_GAIN = 1 / 4  # Of the array's bytes.


def _frames(merger: Merger, steps: list[Step]) -> list[Frame]:
    found = [step.replacement.frame for step in steps if step.replacement]
    return list(
        dict.fromkeys(found + [frame for step in steps if step in merger.seeds for frame in kinds.frames(step)])
    )


def _without(merger: Merger, array: Array, step: Step, frames: list[Frame]) -> tuple[Step | None, float]:
    """The step as it would be, and what that gains."""
    failure = UnreadableError("no reduction is beside it")
    for frame in [step.replacement.frame] if step.replacement else _frames(merger, [step]) + frames:
        try:
            before = merger.cost(step, frame)
            if not any(each is not array and each.readers for each in step.writes):
                return None, before
            merged = merger.merged([step], frame, [array])
            reads = merged.translation.inputs.values()
            is_ready = all(
                each.writer is None or merger.order.position[each.writer] < merger.order.position[step]
                for each in reads
            )
            if is_ready and all(merger.order.is_intact(each, step) for each in reads if each not in step.reads):
                return merged.as_step(), before - merged.cost
        except UnreadableError as error:
            failure = error
    raise failure


def _drop(merger: Merger, array: Array) -> bool:
    steps = [step for step in (array.writer, *array.readers) if step]
    if not array.writer or not 0 < len(array.readers) <= _MOST_READERS:
        return False
    if not all(step.replacement or merger.is_open(step) for step in steps):
        return False
    frames = _frames(merger, steps)
    if not any(array.type.size * 2 >= frame.rows * frame.width and frame.rows >= _FEWEST_ROWS for frame in frames):
        return False
    try:
        new = {step: _without(merger, array, step, frames) for step in steps}
    except UnreadableError:
        return False
    if sum(gain for _, gain in new.values()) < array.type.nbytes * _LEAST_GAIN:
        return False
    order = [new[step][0] if step in new else step for step in merger.order.steps]
    return merger.take([([old], step) for old, (step, _) in new.items()], [step for step in order if step])


def recompute(merger: Merger) -> None:
    """Dropping one array may make it worth dropping another, so each is tried again whenever its kernels change."""
    tried: set[tuple] = set()

    def situation(array: Array) -> tuple:
        return array, array.writer, *array.readers

    while pending := [a for step in reversed(merger.order.steps) for a in step.writes if situation(a) not in tried]:
        for array in pending:
            tried.add(situation(array))
            _drop(merger, array)
