"""Turns a finished search into a `Schedule`, which is plain data about XLA's instructions."""

from fusednorm.kernels.fuse.deciding.merged import Merged, bytes_read, merged_of
from fusednorm.kernels.fuse.deciding.searching import Search
from fusednorm.kernels.fuse.decisions import Entry, Kernel, Output, Schedule
from fusednorm.kernels.fuse.formulas import kinds
from fusednorm.kernels.hlo.liveness import Lives
from fusednorm.kernels.hlo.program import Node
from fusednorm.kernels.hlo.steps import Step


def _output(name: str, merged: Merged, lives: Lives) -> Output:
    result, inputs = merged.translation.outputs[name], merged.translation.inputs
    array, partial = result.array, result.partial
    assert array.origin is not None
    taken = next((name for name, given in inputs.items() if given is lives.taken.get(array)), None)
    overwrites = f"{name}_before" if result.updates else taken
    return Output(array.origin.instruction, array.index, array.type, overwrites, partial, name in merged.refitted)


def _kernel(merged: Merged, lives: Lives) -> Kernel:
    inputs, outputs = merged.translation.inputs, merged.translation.outputs
    moved = (bytes_read(each.inputs, inputs) + sum(t.nbytes for t in each.outputs) for each in merged.build.launches)
    return Kernel(
        merged.build,
        tuple(step.instruction for step in merged.replaced),
        {name: array.holder for name, array in inputs.items() if array.holder},
        {name: _output(name, merged, lives) for name in outputs},
        tuple(moved),
        kinds.subject(next(filter(kinds.frames, merged.replaced), merged.replaced[0])),
        merged.translation.prepared,
    )


def _awaited(step: Step, search: Search, lives: Lives) -> list[Step]:
    """The steps that get a control edge to it: those that had one, and the fusions whose operand it overwrites.

    XLA may yet run a fusion again to save memory, but never after a control edge that leaves it.
    """
    taken = [lives.taken[result] for result in step.writes if step.replacement and result in lives.taken]
    readers = (reader for operand in taken for array in lives.memory(operand) for reader in array.readers)
    earlier = (each for each in readers if search.order.position[each] < search.order.position[step])
    return list(
        dict.fromkeys([*step.follows, *(each for each in earlier if each.node and each.node.opcode == "fusion")])
    )


def schedule(search: Search, lives: Lives, caller: Node | None) -> Schedule:
    entries: dict[Step, Entry] = {}
    for step in search.order.steps[:-1]:
        entries[step] = _kernel(merged, lives) if (merged := merged_of(step)) else step.instruction
    awaits = {entry: tuple(entries[each] for each in _awaited(step, search, lives)) for step, entry in entries.items()}
    return Schedule(search.legality.steps.computation, caller, tuple(entries.values()), awaits)
