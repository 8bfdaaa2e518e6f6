"""Grows a group round each norm that may take narrow matmuls too, and merges it if that pays in time.

A kernel holds one norm's matmuls. More would gain next to nothing, since matmuls and not bytes then bound its time.
"""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from fusednorm.kernels.fuse.deciding import gains
from fusednorm.kernels.fuse.deciding.searching import MOST_MEMBERS, Proposal, Search
from fusednorm.kernels.fuse.formulas import kinds
from fusednorm.kernels.fuse.formulas.addresses import Frame
from fusednorm.kernels.fuse.formulas.matmuls import narrow
from fusednorm.kernels.fuse.reasons import DeclinedError
from fusednorm.kernels.hlo.steps import Step
from fusednorm.kernels.ir.table import OF_A_ROW
from fusednorm.kernels.ir.values import in_order
from fusednorm.kernels.walking import walk

_WIDTHS = range(16, 257)  # Of the norm. A wider row and its sums of products don't fit in registers.
_ROOTS = ("rsqrt", "sqrt", "power")


class _Norm(NamedTuple):
    frame: Frame
    steps: list[Step]  # Its seed, the steps that pass its sums on, and the steps that apply them to the rows.
    lends_its_seed: bool  # That is mainly a step before it, such as the residual's add, which takes the sums too.


def _steps_of(seed: Step, frame: Frame) -> list[Step]:
    def later(step: Step) -> list[Step]:
        sums = [array for array in step.writes if array.type.size == frame.rows]
        readers = (each for array in sums for each in array.readers) if step is seed or sums == step.writes else ()
        return [each for each in readers if each.node and kinds.direction([each]) == kinds.direction([seed])]

    return walk([seed], later)[::-1]


def _norm_of(search: Search, seed: Step) -> _Norm | None:
    """A forward is known by its root. A backward has none, as it loads the forward's."""
    own = (each for each in kinds.frames(seed) if each.width in _WIDTHS)
    for frame, read_in in ((each, other) for each in own for other in (each, each.for_matmuls())):
        with contextlib.suppress(DeclinedError):
            call, steps = search.legality.alone(seed, read_in).call, _steps_of(seed, frame)
            has_root = any(node.opcode in _ROOTS for step in steps for node in kinds.inside(step))
            is_a_norm = has_root or kinds.own_launch(seed) or kinds.direction([seed]) == "backward"
            if is_a_norm and any(value.op in OF_A_ROW for value in in_order(call.roots)):
                stored = in_order(piece for t in call.results if t.is_activation for piece in call.formulas[t.name])
                is_before = bool(stored) and not any(value.op in OF_A_ROW for value in stored)
                return _Norm(frame, steps, is_before and not kinds.is_a_layers(seed))
    return None


def _is_beside_a_matmul(step: Step, frame: Frame) -> bool:
    fed = (reader for array in step.writes for reader in array.readers)
    feeding = (array.origin for array in step.reads if array.origin and array.type.size > frame.rows * frame.width)
    return any(map(narrow.is_in, (step, *fed, *feeding)))


def _may_join(search: Search, step: Step, members: Sequence[Step], frame: Frame) -> bool:
    """A step that is legal by itself may still spoil the whole, as one with a third width does."""
    if search.legality.refusal_to_join(step, members, frame) or not search.saves_a_pass(step, members, frame):
        return False
    with contextlib.suppress(DeclinedError):
        gains.check_matmuls(search.legality.translated([*members, step], frame).call)
        return True
    return False


def _groups(search: Search, start: Step, norm: _Norm, barred: Collection[Step]) -> Iterator[list[Step]]:
    """The group as it grows, once it has a matmul. Steps that lead to one come first, as others may fix its place."""
    members, frame = [start], norm.frame.for_matmuls()
    while len(members) < MOST_MEMBERS:
        offered = (step for step in search.neighbours(members, frame) if step not in barred)
        ranked = sorted(offered, key=lambda step: (not _is_beside_a_matmul(step, frame), step not in norm.steps))
        if (step := next((each for each in ranked if _may_join(search, each, members, frame)), None)) is None:
            return
        members = sorted([*members, step], key=search.order.position.__getitem__)
        if any(map(narrow.is_in, members)):
            yield members


def _proposals(search: Search, start: Step, norm: _Norm, barred: Collection[Step]) -> list[Proposal]:
    """Those that pay, best first. Each is set against what a merge without matmuls would leave."""
    groups, frame, found = list(_groups(search, start, norm, barred)), norm.frame.for_matmuls(), []
    place, matmuls = search.order.position, set(filter(narrow.is_in, groups[-1] if groups else ()))
    if (before_it := {step for step in matmuls if place[step] < place[start]}) and before_it != matmuls:
        for side in (before_it, matmuls - before_it):  # One side alone may fit where both don't.
            groups += [each for each in _groups(search, start, norm, {*barred, *side}) if each not in groups]
    plain = search.proposal(start, norm.frame) if groups else None
    for members in groups:
        with contextlib.suppress(DeclinedError):
            merged = search.merged(members, frame)
            before = sum(search.cost(member, frame) for member in members) - (max(0, plain.gain) if plain else 0)
            if (gain := before - gains.cost(merged, search.verdicts)) > gains.least_gain(merged, before):
                found.append(Proposal(start, members, merged, gain))
    return sorted(found, key=lambda each: -len(each.members) if each.merged.build.is_forced else -each.gain)


def _take_a_turn(search: Search, norm: _Norm, waiting: dict[Step, _Norm]) -> None:
    """Merges that norm's group. It keeps off the norms that are `waiting`, but for those that it would join anyway."""
    steps = list(filter(search.is_open, norm.steps))
    own, joined = set(steps), search.grown(steps[0], norm.frame, MOST_MEMBERS).members if steps else []
    small = {s for s in steps if all(array.type.size <= norm.frame.rows for array in s.reads + s.writes)}
    for seed, other in list(waiting.items()):
        is_alike = kinds.direction([seed]) == kinds.direction(norm.steps[:1])
        if is_alike and (seed in joined or not small.isdisjoint(other.steps)):
            own.update(waiting.pop(seed).steps)
    barred = {step for other in waiting.values() for step in other.steps[other.lends_its_seed :]} - own
    # Where its sums can't run with the rest, the step that applies them may still take the matmuls.
    feeding = (step for step in steps[1:] if any(narrow.is_in(r) for array in step.writes for r in array.readers))
    for start in [*steps[:1], *feeding]:
        if any(map(search.is_taken, _proposals(search, start, norm, barred))):
            return


def merge(search: Search) -> None:
    """Forwards go first to last, and backwards last to first. So each block's matmuls stay with its own norm."""
    if not (gains.can_hold_matmuls(search.legality.target.gpu) and any(map(narrow.is_in, search.order.steps))):
        return
    seeds = list(filter(search.is_open, search.seeds))
    backwards = [seed for seed in reversed(seeds) if kinds.direction([seed]) == "backward"]
    waiting = {
        seed: norm for seed in [s for s in seeds if s not in backwards] + backwards if (norm := _norm_of(search, seed))
    }
    search.order.moves_local_copies = True
    while waiting:
        _take_a_turn(search, waiting.pop(next(iter(waiting))), waiting)
    search.order.moves_local_copies = False
