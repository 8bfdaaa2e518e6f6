"""Grows a group round each norm that may take narrow matmuls too, and merges it if that pays in time.

A kernel holds one norm's matmuls. More would gain next to nothing, since matmuls and not bytes then bound its time.
"""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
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

# Of the norm. A wider row and its sums of products don't fit in registers, and others load a number at a time.
_WIDTHS = range(16, 257, 8)
_ROOTS = ("rsqrt", "sqrt", "power")


class _Norm(NamedTuple):
    frame: Frame
    steps: list[Step]  # Its seed, the steps that pass its sums on, and the steps that apply them to the rows.
    reserved: list[Step]  # Those, less a seed that is mainly the step before, as a residual's add with the sums is.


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
                return _Norm(frame, steps, steps[1:] if is_before and not kinds.is_a_layers(seed) else steps)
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


def _plain_merges(search: Search, start: Step, norm: _Norm, groups: Sequence[list[Step]]) -> list[Proposal]:
    """The merges without matmuls that those groups might displace. No two share a step."""
    near = {step for group in groups for step in (*group, *search.neighbours(group, norm.frame.for_matmuls()))}
    starts = [
        (seed, frame) for seed in search.seeds if seed in near and search.is_open(seed) for frame in kinds.frames(seed)
    ]
    found: list[Proposal] = []
    for each in filter(None, (search.proposal(*pair) for pair in dict.fromkeys([(start, norm.frame), *starts]))):
        if each.gain > 0 and all(set(each.members).isdisjoint(other.members) for other in found):
            found.append(each)
    return found


def _proposals(search: Search, start: Step, norm: _Norm, barred: Collection[Step]) -> list[Proposal]:
    """Those that pay, best first. Each is set against what merges without matmuls would leave."""
    groups, frame, found = list(_groups(search, start, norm, barred)), norm.frame.for_matmuls(), []
    place, matmuls = search.order.position, set(filter(narrow.is_in, groups[-1] if groups else ()))
    if (before_it := {step for step in matmuls if place[step] < place[start]}) and before_it != matmuls:
        for side in (before_it, matmuls - before_it):  # One side alone may fit where both don't.
            groups += [each for each in _groups(search, start, norm, {*barred, *side}) if each not in groups]
    plain = _plain_merges(search, start, norm, groups) if groups else []
    for members in groups:
        with contextlib.suppress(DeclinedError):
            merged = search.merged(members, frame)
            displaced = sum(each.gain for each in plain if not set(each.members).isdisjoint(members))
            before = sum(search.cost(member, frame) for member in members) - displaced
            if (gain := before - gains.cost(merged, search.verdicts)) > gains.least_gain(merged, before):
                found.append(Proposal(start, members, merged, gain))
    return sorted(found, key=lambda each: -len(each.members) if each.merged.build.is_forced else -each.gain)


def _parts_of(search: Search, norm: _Norm, others: Mapping[Step, _Norm]) -> list[Step]:
    """The seeds that go with that norm: a plain merge would take them, or their sums meet its own in a small step."""
    steps = list(filter(search.is_open, norm.steps))
    merged_anyway = search.grown(steps[0], norm.frame, MOST_MEMBERS).members if steps else []
    small = {s for s in steps if all(array.type.size <= norm.frame.rows for array in s.reads + s.writes)}
    alike = (seed for seed in others if kinds.direction([seed]) == kinds.direction(norm.steps[:1]))
    return [seed for seed in alike if seed in merged_anyway or not small.isdisjoint(others[seed].steps)]


def _merge_round(search: Search, norm: _Norm, barred: Collection[Step]) -> None:
    """Where its sums can't run with the rest, the step that applies them may still take the matmuls."""
    steps = list(filter(search.is_open, norm.steps))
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
        norm = waiting.pop(next(iter(waiting)))
        own = {*norm.steps, *(step for seed in _parts_of(search, norm, waiting) for step in waiting.pop(seed).steps)}
        _merge_round(search, norm, barred={step for other in waiting.values() for step in other.reserved} - own)
    search.order.moves_local_copies = False
