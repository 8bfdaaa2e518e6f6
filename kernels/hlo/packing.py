"""Foresees the temporary memory of a whole program, which is not the peak of its live bytes.

XLA first lays arrays in the memory of the results, while that is free: the largest first, and then the earliest.
A kernel of ours that works in place joins two arrays into one. That lives longer, and may no longer fit there.
"""

import itertools
from collections.abc import Sequence

from fusednorm.kernels.hlo.liveness import Lives, Span, most_at_once
from fusednorm.kernels.hlo.steps import Step

_MOST_TRIED = 6  # The last kernels, which meet the results.


def temporary_bytes(lives: Lives) -> int:
    results, others = lives.allocations()
    hosts, rest = sorted(results, key=lambda spans: spans[0].nbytes), list[Span]()
    for span in sorted(others, key=lambda span: (-span.nbytes, span.start)):
        free = (host for host in hosts if host[0].nbytes >= span.nbytes and not any(map(span.overlaps, host)))
        next(free, rest).append(span)
    return most_at_once(rest)


def in_place_within(steps: Sequence[Step], most_bytes: float) -> Lives | None:
    """Lives with our kernels in place wherever they can be, or all but one or two. None if each takes more memory."""
    whole = Lives(steps)
    last = [result for result in reversed(whole.taken) if whole.is_ours(result)][:_MOST_TRIED]
    others = (Lives(steps, apart) for count in (1, 2) for apart in itertools.combinations(last, count))
    return next((each for each in itertools.chain([whole], others) if temporary_bytes(each) <= most_bytes), None)
