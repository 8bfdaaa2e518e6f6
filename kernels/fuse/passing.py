"""The pass: from XLA's scheduled program to the same one with merged kernels."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

from fusednorm.kernels.backends.planning import tuning
from fusednorm.kernels.fuse import compiling, notes, recomputing
from fusednorm.kernels.fuse.formulas import strangers
from fusednorm.kernels.fuse.grouping import Merger
from fusednorm.kernels.fuse.merged import Build, Verdict
from fusednorm.kernels.fuse.writing import Writer
from fusednorm.kernels.hlo import packing
from fusednorm.kernels.hlo.editing import Editor
from fusednorm.kernels.hlo.liveness import Lives, device_bytes
from fusednorm.kernels.hlo.ordering import Order
from fusednorm.kernels.hlo.program import Computation, Node, Program, Type, leaves
from fusednorm.kernels.hlo.steps import Steps
from fusednorm.kernels.ir.device import Gpu
from fusednorm.kernels.ir.spec import Spec, logger

_MOST_GROWTH = 1.04  # Of the temporary memory, as it is foreseen.


class Target(NamedTuple):
    gpu: Gpu
    memory_bytes: int
    spec: Spec
    trials: Mapping[str, tuning.Choice]


def builds_of(merger: Merger) -> list[Build]:
    return [step.replacement.build for step in merger.order.steps if step.replacement]


def _merged(
    computation: Computation,
    caller: Node | None,
    target: Target,
    verdicts: dict[Build, Verdict],
    left_twins: set[Node],
    most: float | None,
) -> Merger:
    """Hopes that each kernel is a good one, compiles only those that it chose, and plans again if one is not."""
    while True:
        merger = Merger(Steps(computation, caller), target.spec, target.gpu, verdicts, most, left_twins)
        merger.merge()
        recomputing.recompute(merger)
        if left := merger.left_twins():
            left_twins |= left
            continue
        new = {build: compiling.verdict(build) for build in builds_of(merger) if build not in verdicts}
        verdicts |= new
        if all(not verdict.spills and verdict.slowdown == 1 for verdict in new.values()):
            return merger


def _planned(
    computation: Computation, caller: Node | None, target: Target, verdicts: dict[Build, Verdict], left_twins: set[Node]
) -> tuple[Merger, Lives]:
    """Foreseeing the temporary memory after each merge is slow, so that is done only if all of them take too much."""
    merger = _merged(computation, caller, target, verdicts, left_twins, None)
    if caller or not builds_of(merger):
        return merger, Lives(merger.order.steps)
    most = _MOST_GROWTH * packing.temporary_bytes(Lives(Order(Steps(computation, caller)).steps))
    lives = packing.within(merger.order.steps, most)
    if lives is None:
        merger = _merged(computation, caller, target, verdicts, left_twins, most)
        lives = packing.within(merger.order.steps, most)
    assert lives is not None
    return merger, lives


def _needed_bytes(program: Program) -> float:
    """The GPU's memory that it may need, with room for what the count misses and for what merging may add."""
    lives = (Lives(Order(Steps(*each)).steps) for each in program.launching().items())
    shapes = (shape for node in program.entry.with_opcode("parameter") for _, shape in leaves(node.message.shape))
    return sum(device_bytes(Type.of(shape)) for shape in shapes) + 1.1 * sum(each.peak() for each in lives)


def run(program: Program, target: Target) -> bytes | None:
    """None if nothing is merged."""
    if (needed := _needed_bytes(program)) > target.memory_bytes:
        message = (
            "fuse: %s is left as it was, because it may need %.1f of %.0f GiB, and XLA can't rematerialize our kernels"
        )
        logger.info(message, program.message.name, needed / 2**30, target.memory_bytes / 2**30)
        return None
    verdicts: dict[Build, Verdict] = {}
    left_twins = strangers.twins_across_borders(program)
    with tuning.in_force(target.trials):
        plans = dict(
            _planned(computation, caller, target, verdicts, left_twins)
            for computation, caller in program.launching().items()
            if computation.with_opcode("fusion", "custom-call")
        )
    mergers = list(plans)
    for merger in mergers if logger.isEnabledFor(logging.INFO) else ():
        notes.log(merger)
    if not any(merger.seeds for merger in mergers):
        logger.info("fuse: %s has no reduction under fuse", program.message.name)
    explained = list(map(notes.explain, mergers))
    editor, changed = Editor(program), list(filter(builds_of, mergers))
    for merger in changed:
        Writer(editor, merger, plans[merger]).write()
    return editor.finish() if changed or any(explained) else None
