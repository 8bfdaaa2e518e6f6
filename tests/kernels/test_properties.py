"""Seeded combinations of shape, dtype and options."""

import math

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from fusednorm.bench.accuracy import Case
from tests import one_case
from tests.backends import KERNELS, accepts, over

pytestmark = pytest.mark.accuracy
# The reference and Pallas's interpreter would compile for each draw, so they have only directed cases.
BACKENDS = {name: backend for name, backend in KERNELS.items() if name != "pallas-interpreted"}
FLOATS = ["bfloat16", "float16", "float32", "float64"]


@st.composite
def norms(draw, widths, floats, any_axis):
    leading = draw(st.lists(st.integers(1, 5), min_size=1, max_size=2))
    trailing = draw(st.lists(st.sampled_from([2, 8, 19]), max_size=1)) if any_axis else []
    width = draw(widths)
    leading = [2] if trailing and width > 300 else leading  # The interpreter is slow on wide strided rows.
    shape = (*leading, width, *trailing)
    axis = len(leading)
    center, dtype = draw(st.booleans()), draw(st.sampled_from(floats))
    residual = draw(st.sampled_from([None, dtype, "float32"]))
    param_shape = tuple(size if i == axis or draw(st.booleans()) else 1 for i, size in enumerate(shape))
    offset = draw(st.sampled_from([0, 0, 3]))
    return Case(
        shape,
        dtype,
        center,
        axes=(axis,),
        param_dtype=draw(st.sampled_from(floats)),
        param_shape=draw(st.sampled_from([None, param_shape])),
        use_scale=draw(st.booleans()),
        use_bias=draw(st.booleans()),
        out_dtype=draw(st.sampled_from([None, *floats[2:]])),
        residual=residual,
        residual_dtype=residual and draw(st.sampled_from([None, "float32"])),
        epsilon=draw(st.sampled_from([1e-6, 1e-2])),
        promote_stats=draw(st.booleans()),
        use_fast_variance=draw(st.booleans()),
        scale_offset=draw(st.sampled_from([0.0, 1.0])),
        round_before_scale=not center and draw(st.booleans()),
        x=lambda normal: normal + offset,
        seed=math.prod(shape),
    )


ANY_NORM = norms(st.integers(16, 300) | st.sampled_from([64, 128, 768, 1152, 2560]), FLOATS, any_axis=True)
PALLAS_NORM = norms(st.sampled_from([64, 128, 384, 1152]), FLOATS[:3], any_axis=False)


@over(BACKENDS, slow="triton")
def test_any_norm_meets_the_bounds(backend):
    strategy, examples = ANY_NORM, 11
    if backend["implementation"] == "pallas":
        strategy, examples = PALLAS_NORM.filter(lambda case: accepts(backend, case)), 6

    @seed(0)
    @settings(max_examples=examples, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    @given(strategy)
    def check(case):
        assert not one_case.failures(case, **backend)

    check()
