"""Where a matrix descriptor says that a factor of `wgmma` lies in shared memory."""

import functools

import numpy as np

from tests.machine_code.memory import CHUNK

_ROW_BYTES = (CHUNK, 128, 64, 32)  # By swizzle mode.


@functools.lru_cache(maxsize=4096)
def addresses(descriptor, size, transposed):
    """Of each chunk of 8 elements, as (size, 2) if K is contiguous, and else as (16, size / 8). `size` is M or N."""
    start, leading, stride = ((descriptor >> bit & 0x3FFF) * CHUNK for bit in (0, 16, 32))
    base_offset, row_bytes = descriptor >> 49 & 7, _ROW_BYTES[descriptor >> 62]
    row, chunk = np.ogrid[:16, : size // 8] if transposed else np.ogrid[:size, :2]
    if transposed and row_bytes == CHUNK:
        leading, stride = stride, leading
    # An atom is 8 rows of `row_bytes`. `stride` leads to the one below it, and `leading` to the one beside it.
    beside, within = divmod(chunk * CHUNK, row_bytes)
    plain = start + row // 8 * stride + row % 8 * row_bytes + beside * leading + within
    # The swizzle works on the address itself, so a matrix may start within an atom.
    return plain ^ (plain // 128 - base_offset) % (row_bytes // CHUNK) * CHUNK
