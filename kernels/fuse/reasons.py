"""Every reason for which the pass leaves a reduction to XLA. docs/report.md says what a user can do about each."""

import enum
from typing import NamedTuple


class Reason(enum.Enum):
    """Each value follows the word "because"."""

    NO_GAIN = "XLA's kernels already move as few bytes"
    OWN_KERNEL = "it is a kernel of ours already"
    OPERATION = "a kernel has an operation that ours lack"
    MATMUL = "XLA has joined a part of it to a matmul"
    LAYOUT = "its arrays don't line up as rows"
    LOOP_INDEX = "an array is indexed in a way that our kernels can't follow"
    SUM_OVER_ROWS = "a sum over rows has to be finished first"
    COLLECTIVE = "its sums cross devices"
    ORDER = "other work has to run between its kernels"
    OVERLAP = "its kernels hide a collective, which would then have to be waited for"
    ROUNDING = "another kernel must round exactly as it does"
    ARITHMETIC = "its arithmetic would take longer than the bytes that it saves"
    MEASURED = "tune found its kernel slower than XLA's on this GPU, or its values different"
    TOO_LARGE = "its kernel would not fit in an SM"
    SHAPE = "its shape does not suit a kernel"
    SMALL = "the call is small, and this version can't join a CUDA graph"
    MEMORY = "merging it would take more memory"
    FULL_GPU = "the step may need all of the GPU's memory"
    UNSUPPORTED = "Triton can't run it here"
    OUTSIDE = "a part of it is outside fuse"
    FORCED = "something in its kernels is forced to XLA"
    NO_REDUCTION = "the compiled program has no reduction for it"
    OLD_JAX = "fuse needs JAX 0.11 or newer"


class Refusal(NamedTuple):
    reason: Reason
    detail: str = ""  # What in this program gave that reason.

    def __str__(self) -> str:
        return f"{self.reason.value} ({self.detail})" if self.detail else self.reason.value


class DeclinedError(Exception):
    """Some of XLA's kernels can't become one of ours, or should not."""

    def __init__(self, reason: Reason, detail: str = "") -> None:
        self.refusal = Refusal(reason, detail)
        super().__init__(str(self.refusal))
