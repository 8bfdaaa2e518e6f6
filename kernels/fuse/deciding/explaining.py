"""Makes a record of each reduction in a finished search: what became of it, and the first thing that was in its way."""

import collections
from collections.abc import Iterator, Sequence

from fusednorm.kernels.fuse import naming
from fusednorm.kernels.fuse.deciding import gains
from fusednorm.kernels.fuse.deciding.searching import MOST_SPREAD, Attempt, Search
from fusednorm.kernels.fuse.formulas import kinds
from fusednorm.kernels.fuse.reasons import Reason, Refusal
from fusednorm.kernels.fuse.records import Outcome, Record
from fusednorm.kernels.hlo import accesses
from fusednorm.kernels.hlo.steps import Array, Step
from fusednorm.kernels.ir.gpus import model_of
from fusednorm.kernels.walking import walk

# What stops a neighbour that is no part of the reduction itself, and would be worth telling the user.
_OF_A_NEIGHBOUR = (Reason.OPERATION, Reason.LAYOUT, Reason.LOOP_INDEX, Reason.ROUNDING)


def _largest(arrays: Sequence[Array]) -> int:
    return max((array.type.size for array in arrays), default=0)


class _Explainer:
    def __init__(self, search: Search) -> None:
        self._search = search
        self._merged_into = {old: merged for merged in search.chosen for old in merged.replaced}
        self._readers: dict[Array, list[Step]] = collections.defaultdict(list)  # As XLA had them.
        for step in search.legality.steps.of_node.values():
            for array in step.reads:
                self._readers[array].append(step)

    def _rest_of(self, seed: Step) -> list[Step]:
        """The steps that take the seed's sums back to its rows. The first ones are small, and the last are not."""
        sums, size = kinds.sums_of(seed), _largest(seed.reads)
        most, direction = min(MOST_SPREAD * _largest(sums), size / 2), kinds.direction([seed])

        def later(step: Step) -> list[Step]:
            passed_on = sums if step is seed else step.writes if _largest(step.reads + step.writes) <= most else []
            return [reader for array in passed_on for reader in self._readers[array]]

        found: dict[Step, None] = {}
        for step in walk([seed], later)[:-1]:
            applies_them = _largest(step.reads) * 4 > size and kinds.direction([step]) == direction
            if applies_them or any(each in found for each in later(step)):
                found[step] = None
        return list(reversed(found))

    def _refusals(self, seed: Step, left: Sequence[Step]) -> Iterator[Refusal | None]:
        """What may have kept those steps of the seed's out of a kernel of ours, the surest first."""
        obstacle, attempt = self._search.legality.obstacle, self._search.attempts.get(seed, Attempt())
        # A kernel that XLA made by itself, as before a collective, has no scope. It is not the user's to move.
        yield from (obstacle(step) for step in left if step.instruction.op_name or kinds.is_marked(step))
        yield attempt.refusal
        yield from map(attempt.refused.get, left)
        large = [array for array in seed.reads + seed.writes if array.type.size * 4 > _largest(seed.reads)]
        feeding = [array.origin for array in large if array.origin and array.origin.instruction.opcode == "fusion"]
        fed = [
            step
            for array in large
            if array.origin is seed
            for step in self._readers[array]
            if step.instruction.opcode == "fusion"
        ]
        for found in filter(None, [*map(obstacle, feeding + fed), *attempt.refused.values()]):
            if found.reason in _OF_A_NEIGHBOUR:
                yield found._replace(detail=f"in a neighbour: {found.detail}" if found.detail else "in a neighbour")
        yield Refusal(Reason.OWN_KERNEL if kinds.own_launch(seed) else Reason.NO_GAIN)

    def record(self, seed: Step, refusal: Refusal | None) -> Record:
        search, parts = self._search, [seed, *self._rest_of(seed)]
        left = [step for step in parts if step in search.order.position]
        outcome = Outcome.LEFT if left == parts else Outcome.PARTLY if left else Outcome.MERGED
        merged, largest = self._merged_into.get(seed), max((each.type for each in seed.reads), key=lambda t: t.size)
        replaced = [step.instruction for step in merged.replaced] if merged else []
        before = int(sum(sum(accesses.bytes_moved(node, node)) for node in replaced or [seed.instruction]))
        after, slowdown = (merged.bytes, gains.slowdown(merged.build, search.verdicts)) if merged else (before, 1)
        speed, reductions = model_of(search.legality.target.gpu).copy_speed, kinds.reductions(seed)
        ours = [self._merged_into[step] for step in parts if step in self._merged_into]
        with_it = (old for each in ours for old in each.replaced)
        return Record(
            name=naming.place(kinds.subject(seed)),
            direction=kinds.direction([seed]),
            kind=(kinds.reduction_of(reductions[0]) or "reduction") if reductions else "norm",
            dtype=largest.dtype.name,
            shape=largest.shape,
            outcome=outcome,
            refusal=refusal or next(filter(None, self._refusals(seed, left))) if left else None,
            kernel=merged.build.launches[-1].name if merged else "",
            replaced=tuple(node.message.name for node in replaced),
            bytes_before=before,
            bytes_after=after,
            seconds_before=before / speed,
            seconds_after=after * slowdown / speed,
            # XLA repeats one norm's last steps in the next one's kernel, so only its sums say whose a kernel is.
            tags=naming.tags_of([node for node in reductions if node.op_name] or kinds.inside(seed)),
            merged_tags=naming.tags_of(node for step in dict.fromkeys(with_it) for node in kinds.inside(step)),
            with_matmuls=any(each.build.call.has_matmuls for each in ours),
        )


def records(search: Search, refusal: Refusal | None = None) -> list[Record]:
    """One for each seed. With a `refusal`, nothing was tried, for that reason."""
    explainer = _Explainer(search)
    return [explainer.record(seed, refusal) for seed in search.seeds]
