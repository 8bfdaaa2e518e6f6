"""What became of each reduction, as plain data. It is stored in the compiled program, and so outlives a compilation."""

import base64
import dataclasses
import enum
import json
import zlib
from collections.abc import Sequence
from typing import Any

from fusednorm.kernels.fuse.reasons import Reason, Refusal
from fusednorm.kernels.hlo import messages
from fusednorm.kernels.hlo.program import Program
from fusednorm.kernels.ir.spec import logger

_KEY = "fusednorm_records"
_FAULT = "fusednorm_fault"


class Outcome(enum.StrEnum):
    MERGED = "merged"
    PARTLY = "partly merged"  # Of its sums and the kernels that apply them to its rows, only some are ours.
    LEFT = "left"


@dataclasses.dataclass(frozen=True)
class Record:
    name: str  # Its module's path, or else a source line.
    direction: str  # "forward" or "backward".
    kind: str  # "sum", "max", "min", or "norm" for the kernel of one of our layers.
    dtype: str
    shape: tuple[int, ...]  # Of the largest array that it reads, on one device.
    outcome: Outcome
    refusal: Refusal | None  # Why it is not merged whole.
    kernel: str  # The name of our kernel that holds it, if there is one.
    replaced: tuple[str, ...]  # The kernels of XLA's that ours stands for.
    bytes_before: int  # Of those kernels, or else of its own.
    bytes_after: int
    seconds_before: float  # Estimated, at the speed of a copy.
    seconds_after: float
    tags: tuple[str, ...] = ()  # The scopes of `report`'s that its sums are under.
    merged_tags: tuple[str, ...] = ()  # Those of all that is in our kernels with it.
    with_matmuls: bool = False  # Whether those kernels hold any.

    def __str__(self) -> str:
        text = f"{self.direction} {self.kind} of {self.dtype}{list(self.shape)} in {self.name} is {self.outcome}"
        if self.kernel:
            text += f": {self.kernel} replaces {len(self.replaced)} of XLA's kernels"
        return f"{text}, because {self.refusal}" if self.refusal else text


def log(program: Program, records: Sequence[Record], is_interpreted: bool = False) -> None:
    """Logs each record. Its entry has the attributes `decision`, which is the record, and `is_interpreted`."""
    for record in records:
        logger.info("fuse: %s", record, extra={"decision": record, "is_interpreted": is_interpreted})
    if not records:
        logger.info("fuse: %s has no reduction under fuse", program.message.name)


def _note(module: Any, key: str, content: Any) -> None:
    """Leaves a note on an instruction, as XLA takes none back from the module itself. It never replaces a parameter."""
    (entry,) = (each for each in module.computations if each.id == module.entry_id)
    holder = next((each for each in entry.instructions if each.opcode == "parameter"), entry.instructions[-1])
    messages.annotate(holder, key, base64.b64encode(zlib.compress(json.dumps(content).encode())).decode())


def _noted(program: Program, key: str) -> Any:
    text = next(filter(None, (messages.attribute(node.message, key) for node in program.entry.nodes.values())), None)
    return text and json.loads(zlib.decompress(base64.b64decode(text)))


def write_fault(module: Any, error: Exception) -> None:
    _note(module, _FAULT, f"{type(error).__name__}: {error}")


def read_fault(program: Program) -> str | None:
    """What the pass raised on that program, which then has no records."""
    return _noted(program, _FAULT)


def write(module: Any, records: Sequence[Record]) -> None:
    rows = [
        vars(each) | {"refusal": each.refusal and [each.refusal.reason.name, each.refusal.detail]} for each in records
    ]
    _note(module, _KEY, rows)


def read(program: Program) -> list[Record]:
    """The records of a compiled program, even one that came from a cache."""

    def record(row: dict[str, Any]) -> Record:
        refusal = row["refusal"] and Refusal(Reason[row["refusal"][0]], row["refusal"][1])
        fields: dict[str, Any] = {name: tuple(each) if isinstance(each, list) else each for name, each in row.items()}
        fields |= {"outcome": Outcome(row["outcome"]), "refusal": refusal}
        return Record(**fields)

    return list(map(record, _noted(program, _KEY) or ()))
