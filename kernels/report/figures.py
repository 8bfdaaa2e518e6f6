"""The figures in a report."""

import dataclasses

from fusednorm.kernels.offline.traffic import Traffic


@dataclasses.dataclass(frozen=True)
class Counts:
    """Of one call on one device, from its compiled code."""

    launches: int
    bytes: int  # That the launches read and write.
    temporary_bytes: int  # Memory besides the arguments and results.
    kernels: int  # The launches that are fusednorm's, or any other Triton or Pallas kernel.

    @classmethod
    def of(cls, traffic: Traffic) -> "Counts":
        return cls(
            launches=sum(launch.times for launch in traffic.launches),
            bytes=traffic.bytes - sum(launch.workspace_bytes * launch.times for launch in traffic.launches),
            temporary_bytes=traffic.temporary_bytes,
            kernels=sum(launch.times for launch in traffic.launches if launch.backend),
        )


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

    @property
    def bytes_ratio(self) -> float:
        return self.after.bytes / self.before.bytes if self.before.bytes else 1.0
