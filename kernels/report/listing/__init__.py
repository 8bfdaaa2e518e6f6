"""Lists a function's norms as its user wrote them, and says from the pass's records what became of each."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fusednorm.kernels import compat
from fusednorm.kernels.fuse import naming
from fusednorm.kernels.fuse.reasons import Reason, Refusal
from fusednorm.kernels.fuse.records import Outcome, Record
from fusednorm.kernels.hlo.program import Node
from fusednorm.kernels.hlo.traffic import Launch
from fusednorm.kernels.ir.spec import XLA_SCOPE
from fusednorm.kernels.report.listing.tagging import Tagged


class Fate(NamedTuple):
    """What became of a norm's forward, or of its backward."""

    outcome: Outcome
    reason: str = ""  # Why it is not merged whole, or why a layer's kernel lacks a neighbour.
    neighbours: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class FoundNorm:
    name: str  # The module path, or else the source line.
    kind: str
    shape: tuple[int, ...]
    dtype: np.dtype
    inference: Fate | None = None  # None in a step.
    forward: Fate | None = None  # In training, or in the step.
    backward: Fate | None = None

    @property
    def fused(self) -> bool:
        """Whether any part of it is in a kernel of ours in training."""
        return any(fate and fate.outcome != Outcome.LEFT for fate in (self.forward, self.backward))

    @property
    def fused_in_inference(self) -> bool:
        return self.fused if self.inference is None else self.inference.outcome != Outcome.LEFT

    @property
    def _fates(self) -> list[Fate]:
        return [fate for fate in (self.forward, self.backward, self.inference) if fate]

    @property
    def reason(self) -> str:
        return next((fate.reason for fate in self._fates if fate.reason), "")

    @property
    def neighbours(self) -> tuple[str, ...]:
        longest_first = sorted(self._fates, key=lambda fate: -len(fate.neighbours))
        return tuple(dict.fromkeys(word for fate in longest_first for word in fate.neighbours))


class Fates:
    """For one compiled program."""

    def __init__(self, records: Sequence[Record], launches: Sequence[Launch]) -> None:
        self._records = records
        self._present = _tags_by_direction([node for launch in launches for node in launch.nodes])
        kernels = [node for launch in launches if launch.backend for node in launch.nodes]
        self._in_a_layers_kernel = _tags_by_direction([node for node in kernels if node.opcode == "custom-call"])
        forced = (each.nodes for each in launches if any(XLA_SCOPE in node.op_name for node in each.nodes))
        self._in_a_forced_kernel = _tags_by_direction([node for nodes in forced for node in nodes])

    def of(self, norm: Tagged, direction: str) -> Fate | None:
        """None for a backward that the program does not have."""
        own = {(direction, tag) for tag in norm.tags}
        found = [record for record in self._records if any((record.direction, tag) in own for tag in record.tags)]
        merged = {tag for record in found for tag in record.merged_tags}
        words = tuple(word for word in norm.neighbours if any(f"{tag}_{word}" in merged for tag in norm.tags))
        words += ("matmul",) if any(record.with_matmuls for record in found) else ()
        # A part that only gains nothing says less than one that is blocked.
        blocks = [r.refusal for r in found if r.refusal and r.refusal.reason not in (Reason.NO_GAIN, Reason.OWN_KERNEL)]
        outcomes = {record.outcome for record in found}
        if own & self._in_a_layers_kernel or outcomes == {Outcome.MERGED} or any(r.kind == "norm" for r in found):
            return Fate(Outcome.MERGED, next((str(each) for each in blocks if "neighbour" in each.detail), ""), words)
        if not found and direction == "backward" and not own & self._present:
            return None
        absent = Reason.NO_REDUCTION if compat.HAS_HOOK else Reason.OLD_JAX
        blocks.append(Refusal(Reason.FORCED if own & self._in_a_forced_kernel else Reason.NO_GAIN if found else absent))
        return Fate(Outcome.LEFT if outcomes <= {Outcome.LEFT} else Outcome.PARTLY, str(blocks[0]), words)


def _tags_by_direction(nodes: Sequence[Node]) -> set[tuple[str, str]]:
    return {(naming.direction(node), tag) for node in nodes for tag in naming.tags_of([node])}


def found_norm(norm: Tagged, inference: Fates | None, training: Fates | None) -> FoundNorm:
    fates = (training.of(norm, direction) if training else None for direction in ("forward", "backward"))
    return FoundNorm(
        norm.name, norm.kind, norm.shape, norm.dtype, inference.of(norm, "forward") if inference else None, *fates
    )


def other_merges(records: Sequence[Record], norms: Sequence[Tagged]) -> list[Record]:
    """The reductions that are in kernels of ours and belong to no norm, such as softmaxes."""
    tags = {tag for norm in norms for tag in norm.tags}
    return [record for record in records if record.kernel and tags.isdisjoint(record.tags)]
