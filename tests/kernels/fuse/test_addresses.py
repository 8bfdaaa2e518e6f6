import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fusednorm.kernels.fuse.formulas.addresses import Frame, NeedsAxisError, NeedsPiecesError, remapped

SIZES = st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4)


def everywhere(address, sizes):
    return address.start + np.array(list(itertools.product(*map(range, sizes)))) @ np.array(address.strides)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(SIZES, st.data())
def test_an_address_is_remapped_as_numpy_would_or_not_at_all(shape, data):
    size, strides = int(np.prod(shape)), [data.draw(st.sampled_from([0, 1, 2, 3, 6, 12, 50])) for _ in shape]
    width = data.draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0]))
    frame, step = Frame.of(size // width, width, 1), data.draw(st.sampled_from([n for n in (1, 2) if width % n == 0]))
    frame = Frame(frame.outer, (width // step,), turns=step)
    while True:
        try:
            pieces = frame.throughout(size)
            found = [remapped(piece, frame.sizes, zip(shape, strides, strict=True)) for piece in pieces]
            break
        except NeedsAxisError as needed:
            frame = frame.split(needed.axis, needed.inner)
        except NeedsPiecesError:
            assert sum(each > 1 for each in shape) > 1
            return
    visited = np.concatenate([everywhere(piece, frame.sizes) for piece in pieces])
    wanted = np.transpose(np.unravel_index(visited, shape)) @ np.array(strides)
    assert sorted(visited) == list(range(size))
    assert np.concatenate([everywhere(address, frame.sizes) for address in found]).tolist() == wanted.tolist()
