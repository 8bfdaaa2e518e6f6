"""The bytes that one launch reads and writes: a slice by the part that it takes, an update by the part it changes."""

import collections
from fractions import Fraction

from fusednorm.kernels.hlo.hlo import Computation, Instruction, Module

# The windows that are read of an array, each with its share of it. Equal keys are the same elements, and count once.
Windows = dict[tuple[str, ...], Fraction]
_WHOLE: Windows = {(): Fraction(1)}
_SLICES = ("slice", "dynamic-slice", "gather")
# Any other operation with as many results as operands needs one element for one.
_MIXING = ("dot", "convolution", "custom-call", "fusion", "reduce-window", "select-and-scatter", "sort", "scatter")


def _share(windows: Windows) -> Fraction:
    return min(sum(windows.values(), Fraction(0)), Fraction(1))


def _source(computation: Computation, name: str) -> Instruction:
    while (instruction := computation.instructions[name]).opcode == "bitcast":
        name = instruction.operands[0]
    return instruction


def _results(computation: Computation) -> list[Instruction]:
    root = computation.instructions[computation.root]
    return [_source(computation, name) for name in (root.operands if root.opcode == "tuple" else [root.name])]


def _updated_share(computation: Computation, result: Instruction) -> Fraction | None:
    """None unless the result is an operand that is changed in place."""
    update = {"dynamic-update-slice": 1, "scatter": 2}.get(result.opcode)
    if update is None or len(result.arrays) != 1 or not result.elements:
        return None
    if result.opcode != "scatter" and _source(computation, result.operands[0]).opcode != "parameter":
        return None
    return min(Fraction(computation.instructions[result.operands[update]].elements, result.elements), Fraction(1))


def _overwrites(module: Module, update: Instruction) -> bool:
    combiners = [module.computations[name] for name in update.callees("to_apply")]
    return all(combiner.root in combiner.parameters for combiner in combiners)


def _needs(module: Module, computation: Computation, user: Instruction, wanted: Windows) -> list[Windows]:
    """What it reads of each operand, to give those windows of its result."""
    operands = [computation.instructions[name] for name in user.operands]
    if user.opcode == "fusion":
        return _windows_read(module, module.computations[user.callees("calls")[0]])
    if user.opcode in _SLICES and operands[0].elements:
        place = user.attributes.partition("}")[0] if user.opcode == "slice" else user.name
        taken = Fraction(user.elements, operands[0].elements)
        return [{(*key, place): share * taken for key, share in wanted.items()}] + [_WHOLE] * len(operands[1:])
    return [wanted if user.opcode not in _MIXING and each.elements == user.elements else _WHOLE for each in operands]


def _windows_read(module: Module, computation: Computation) -> list[Windows]:
    """Of each parameter. A fusion computes only the elements that its results need, so this works back from those."""
    wanted: dict[str, Windows] = collections.defaultdict(dict, {computation.root: _WHOLE})
    updated = {result.name: _updated_share(computation, result) for result in _results(computation)}
    for user in reversed(computation.instructions.values()):
        windows = wanted[user.name]
        needs = _needs(module, computation, user, _WHOLE if _share(windows) == 1 else windows)
        if (share := updated.get(user.name)) is not None:
            needs[0] = {} if _overwrites(module, user) else {(user.name,): share}
        for name, more in zip(user.operands, needs, strict=True):
            wanted[name] = wanted[name] | more
    return [wanted[name] for name in computation.parameters]


def _alone(computation: Computation, launch: Instruction) -> Computation:
    """As if it were a fusion."""
    names = tuple(dict.fromkeys(launch.operands))
    parameters = {name: computation.instructions[name]._replace(opcode="parameter", operands=()) for name in names}
    return Computation(parameters | {launch.name: launch}, names, launch.name)


def bytes_moved(module: Module, computation: Computation, launch: Instruction) -> list[Fraction]:
    """Of each array."""
    if launch.opcode in ("fusion", "fusion-start"):
        inside, operands = module.computations[launch.callees("calls")[0]], launch.operands
    else:
        inside = _alone(computation, launch)
        operands = inside.parameters
    read: dict[str, Windows] = collections.defaultdict(dict)
    for name, windows in zip(operands, _windows_read(module, inside), strict=True):
        read[name] |= windows
    parts = [(computation.instructions[name], _share(windows)) for name, windows in read.items()]
    for result in _results(inside):
        share = _updated_share(inside, result)
        parts.append((result, Fraction(1) if share is None else share))
    return [size * share for each, share in parts for size in each.bytes_of_each]
