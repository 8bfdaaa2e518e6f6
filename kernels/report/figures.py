"""The figures in a report."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any

from fusednorm.kernels.backends.machine_code import kernel_stats
from fusednorm.kernels.backends.planning import noted
from fusednorm.kernels.fuse import naming
from fusednorm.kernels.fuse.records import Record
from fusednorm.kernels.hlo import products
from fusednorm.kernels.hlo.traffic import Launch, Traffic
from fusednorm.kernels.ir.device import H100, Gpu
from fusednorm.kernels.ir.gpus import Datasheet, datasheet
from fusednorm.kernels.report import estimate

_COSTLIEST = 10
_NUMBER = re.compile(r"(\d+)")


@functools.lru_cache(maxsize=256)
def _arithmetic_share(note: str) -> float:
    """The arithmetic share of a layer's Triton kernel. The pass notes those of its own."""
    from fusednorm.kernels.backends.triton import inspection  # Late, as it imports Triton.

    launch: Any = noted.launch_of(note)
    return kernel_stats.analyse(inspection.compiled_kernel(launch), launch.call.gpu).arithmetic_share


def _seconds(launch: Launch, sheet: Datasheet) -> float:
    if noted.launch_of(launch.note) and not (launch.arithmetic_share or launch.products):
        launch = dataclasses.replace(launch, arithmetic_share=_arithmetic_share(launch.note))
    return estimate.seconds(launch, sheet)


@dataclasses.dataclass(frozen=True)
class Counts:
    """The counts of one call on one device, from its compiled code."""

    launches: int
    bytes: int  # That the launches read and write.
    temporary_bytes: int  # Memory besides the arguments and results.
    kernels: int  # The launches that are fusednorm's, or any other Triton or Pallas kernel.
    collectives: int
    collective_bytes: int  # For each, the larger of its operands and its results.
    estimated_seconds: float | None  # Without the collectives. None for a GPU whose speeds we don't know.

    @classmethod
    def of(cls, traffic: Traffic, gpu: Gpu = H100) -> "Counts":
        launches, sheet = traffic.launches, datasheet(gpu)
        return cls(
            launches=sum(launch.times for launch in launches),
            bytes=traffic.bytes - sum(launch.workspace_bytes * launch.times for launch in launches),
            temporary_bytes=traffic.temporary_bytes,
            kernels=sum(launch.times for launch in launches if launch.backend),
            collectives=sum(launch.times for launch in launches if launch.collective_bytes is not None),
            collective_bytes=sum((launch.collective_bytes or 0) * launch.times for launch in launches),
            estimated_seconds=sheet and sum(_seconds(launch, sheet) for launch in launches),
        )


@dataclasses.dataclass(frozen=True)
class Shares:
    """Shares of the estimated time without `fuse`. The first three add up to 1."""

    matmuls: float  # With convolutions and attention.
    norms: float  # The other launches that hold a norm or one of its neighbours.
    rest: float
    norms_in_cache: float  # The part of `norms` whose arrays each take at most half of L2.

    @classmethod
    def of(cls, traffic: Traffic, gpu: Gpu) -> "Shares | None":
        if (sheet := datasheet(gpu)) is None:
            return None
        seconds = [(launch, _seconds(launch, sheet)) for launch in traffic.launches]
        if not (total := sum(own for _, own in seconds)):
            return None
        matmuls = sum(own for launch, own in seconds if launch.products)
        of_norms = [pair for pair in seconds if not pair[0].products and naming.tags_of(pair[0].nodes)]
        norms = sum(own for _, own in of_norms)
        in_cache = sum(own for launch, own in of_norms if launch.largest_bytes <= sheet.cache_bytes / 2)
        return cls(matmuls / total, norms / total, max(0, 1 - (matmuls + norms) / total), in_cache / total)


def pattern(name: str) -> str:
    """What the names of a layer's repeats have in common. Those of source lines differ only in a last number."""
    return re.sub(r"#\d+$", "#0", name) if re.search(r":\d+", name) else _NUMBER.sub("0", name)


def starred(names: Sequence[str]) -> str:
    """One name for those with one pattern, with a star for each number that differs."""
    return "".join(each[0] if len(set(each)) == 1 else "*" for each in zip(*map(_NUMBER.split, names), strict=True))


@dataclasses.dataclass(frozen=True)
class Cost:
    """A launch of the fused program, with all of its repeats in other layers and in loops."""

    name: str  # Its module's path, or else a source line.
    operation: str  # JAX's name for its last or main operation, or our kernel's name.
    direction: str
    launches: int
    bytes: int
    estimated_seconds: float | None


def costliest(traffic: Traffic, gpu: Gpu) -> tuple[Cost, ...]:
    """The ten that take the most time, or with no estimate the most bytes."""
    sheet, groups = datasheet(gpu), dict[tuple, list[tuple[str, Launch]]]()
    for launch in (each for each in traffic.launches if each.times and each.collective_bytes is None):
        work = (node for node in launch.nodes if node.opcode != "parameter")
        named = [node for node in work if node.op_name and not node.op_name.endswith("optimization_barrier")]
        node = next(filter(products.of, named), next(iter(named), launch.nodes[0]))
        own = re.match(r"fusednorm_\w+", getattr(noted.launch_of(launch.note), "name", launch.name))
        operation = own[0] if own else node.op_name.partition(";")[0].rpartition("/")[2] or node.opcode
        name = naming.place(node)
        groups.setdefault((pattern(name), operation, naming.direction(node), launch.bytes), []).append((name, launch))
    found = [
        Cost(
            starred([name for name, _ in group]),
            operation,
            direction,
            sum(launch.times for _, launch in group),
            sum((launch.bytes - launch.workspace_bytes) * launch.times for _, launch in group),
            sheet and sum(_seconds(launch, sheet) for _, launch in group),
        )
        for (_, operation, direction, _), group in groups.items()
    ]
    return tuple(sorted(found, key=lambda cost: -(cost.estimated_seconds or cost.bytes))[:_COSTLIEST])


@dataclasses.dataclass(frozen=True)
class Measurement:
    """What running both versions on a GPU gave. Differences are in inference's results, or else in the gradients."""

    seconds_before: float
    seconds_after: float
    difference: float  # The largest in any element.
    magnitude: float  # The largest finite element, without `fuse`, of the array that has that difference.


@dataclasses.dataclass(frozen=True)
class Comparison:
    before: Counts
    after: Counts
    measured: Measurement | None = None
    shares: Shares | None = None
    costliest: tuple[Cost, ...] = ()
    other_merges: tuple[Record, ...] = ()  # The reductions besides the norms that are in kernels of ours.

    @property
    def bytes_ratio(self) -> float:
        return self.after.bytes / self.before.bytes if self.before.bytes else 1.0
