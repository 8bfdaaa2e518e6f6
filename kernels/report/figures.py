"""The figures in a report. Those with defaults are missing from a report that an earlier release pickled."""

import dataclasses
import functools
from typing import Any

from fusednorm.kernels.backends.machine_code import kernel_stats
from fusednorm.kernels.backends.planning import noted
from fusednorm.kernels.fuse.notes import TAG
from fusednorm.kernels.hlo.traffic import Launch, Traffic
from fusednorm.kernels.ir.device import H100, Gpu
from fusednorm.kernels.report import estimate


@functools.lru_cache(maxsize=256)
def _arithmetic_share(note: str) -> float:
    """Of a Triton kernel of a layer or of the rewriter. The pass notes those of its own."""
    from fusednorm.kernels.backends.triton import inspection  # Late, as it imports Triton.

    launch: Any = noted.launch_of(note)
    return kernel_stats.analyse(inspection.compiled_kernel(launch), launch.call.gpu).arithmetic_share


def _seconds(launch: Launch, sheet: estimate.Datasheet) -> float:
    if noted.launch_of(launch.note):
        launch = dataclasses.replace(launch, arithmetic_share=_arithmetic_share(launch.note))
    return estimate.seconds(launch, sheet)


@dataclasses.dataclass(frozen=True)
class Counts:
    """Of one call on one device, from its compiled code."""

    launches: int
    bytes: int  # That the launches read and write.
    temporary_bytes: int  # Memory besides the arguments and results.
    kernels: int  # The launches that are fusednorm's, or any other Triton or Pallas kernel.
    collectives: int = 0
    collective_bytes: int = 0  # For each, the larger of its operands and its results.
    estimated_seconds: float | None = None  # Without the collectives. None for a GPU whose speeds we don't know.

    @classmethod
    def of(cls, traffic: Traffic, gpu: Gpu = H100) -> "Counts":
        launches, sheet = traffic.launches, estimate.datasheet(gpu)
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
    """Of the estimated time without `fuse`. The first three add up to 1."""

    matmuls: float  # With convolutions and attention.
    norms: float  # The other launches that hold a norm or one of its neighbours.
    rest: float
    norms_in_cache: float  # The part of `norms` whose arrays each take at most half of L2.

    @classmethod
    def of(cls, traffic: Traffic, gpu: Gpu) -> "Shares | None":
        if (sheet := estimate.datasheet(gpu)) is None:
            return None
        seconds = [(launch, _seconds(launch, sheet)) for launch in traffic.launches]
        if not (total := sum(own for _, own in seconds)):
            return None
        matmuls = sum(own for launch, own in seconds if launch.products)
        of_norms = [pair for pair in seconds if not pair[0].products and TAG in pair[0].scopes]
        norms = sum(own for _, own in of_norms)
        in_cache = sum(own for launch, own in of_norms if launch.largest_bytes <= sheet.cache_bytes / 2)
        return cls(matmuls / total, norms / total, max(0, 1 - (matmuls + norms) / total), in_cache / total)


@dataclasses.dataclass(frozen=True)
class Measurement:
    """From running both versions on a GPU. Differences are in the results for inference, and else in the gradients."""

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

    @property
    def bytes_ratio(self) -> float:
        return self.after.bytes / self.before.bytes if self.before.bytes else 1.0
