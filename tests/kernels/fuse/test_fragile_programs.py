"""Random programs in which values meet themselves give the unfused values, and large ones compile."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusednorm import fuse
from fusednorm.kernels import offline
from tests import machine_code
from tests.backends import HAS_GPU
from tests.functions import training
from tests.kernels.fuse import support
from tests.kernels.fuse.fragile_programs import FragileProgram
from tests.kernels.fuse.support import SMALL_GPU, as_it_is, merged_names
from tests.machine_code import buffers

pytestmark = support.MARKS
SLOW = pytest.mark.slow


def _differences(program, found, wanted):
    """A last bit can move a softmax's peak, or cross a clip's edge. So a few elements may be far off, but none lost."""
    is_narrow = program.dtype == "bfloat16" or (program.trains and "cast" in program.steps)  # We keep gradients wide.
    bound, seen = 2**-4 if is_narrow else 1e-3, []
    # A parameter's gradient may cancel to nothing, so it is judged by the size of its terms.
    terms = np.nan_to_num(np.float64(wanted[2][0]["x"]), posinf=0, neginf=0) if program.trains else np.zeros(1)
    for (path, got), want in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(wanted), strict=True):
        is_finite = np.isfinite(np.float64(want))
        got, want = np.float64(got)[is_finite], np.float64(want)[is_finite]
        usual = np.linalg.norm(want) / np.sqrt(max(want.size, 1))
        if getattr(path[-1], "key", "") in ("w", "b"):
            usual += np.linalg.norm(terms) / np.sqrt(terms.shape[-1])
        lost, far = np.sum(~np.isfinite(got)), np.sum(np.abs(got - want) > bound * (np.abs(want) + usual))
        if lost or far > max(1, 0.03 * want.size):
            seen.append(f"{jax.tree_util.keystr(path)}: {lost} not finite and {far} far off, of {want.size}")
    return seen


def faults(program):
    """How its fused results differ from the unfused ones. None if nothing is merged."""
    arrays = program.arrays()
    found, launches = machine_code.run(program.step(fuse), *arrays, gpu=SMALL_GPU)
    if not merged_names(launches):
        return None
    seen = _differences(program, found, machine_code.run(program.step(as_it_is), *arrays, gpu=SMALL_GPU).results)
    if seen and program.dtype == "float32":
        # XLA contracts too, which can spoil its own exp(h * c - saved). One operation at a time, it can't.
        with jax.disable_jit():
            return _differences(program, found, program.step(as_it_is)(*jax.tree.map(jnp.asarray, arrays))) and seen
    return seen


@pytest.mark.machine_code
@pytest.mark.parametrize("seed", support.tiers((1, 4, 5, 7, 14, 19, 24, 26, 30, 42), quick=[1]))
def test_the_values_are_the_unfused_ones(seed):
    program = FragileProgram.drawn(seed)
    assert not faults(program), str(program)


if HAS_GPU:

    @pytest.mark.parametrize("seed", range(24), ids="triton-gpu-{}".format)
    def test_on_the_gpu(seed, monkeypatch):
        monkeypatch.setenv("FUSEDNORM_IMPLEMENTATION", "triton")  # Or a small call may be left to XLA.
        program = FragileProgram.drawn(seed)
        found, wanted = (jax.jit(program.step(wrap))(*program.arrays()) for wrap in (fuse, as_it_is))
        assert not _differences(program, *jax.device_get((found, wanted))), str(program)


@SLOW
@pytest.mark.parametrize("seed", range(4))
def test_they_compile_at_a_real_size(seed):
    program = FragileProgram.drawn(seed)
    shape = random.Random(seed).choice(((16384, 4096), (1 << 20, 128), (4096, 32768)))
    program = FragileProgram(**vars(program) | {"shape": shape})
    buffers.compile_and_check(offline.lower(program.step(fuse), *program.types()))


def _rotated(x, cos, sin):
    a, b = jnp.split(x.astype(jnp.float32), 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def _normalized(x, axes):
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt((wide * wide).mean(axes, keepdims=True) + 1e-6)


def test_tables_with_gradients_leave_no_more_partial_sums_than_xla_can_finish():
    """Each position's programs keep their own sums for the scale. Too many would make XLA abort the process."""

    def function(q, scale, cos, sin):
        return _rotated((_normalized(q, -1) * scale).astype(q.dtype), cos, sin)

    q, table = jax.ShapeDtypeStruct((8, 2048, 32, 128), jnp.bfloat16), jax.ShapeDtypeStruct((2048, 1, 64), jnp.float32)
    before, after = support.counts(
        lambda wrap: training(wrap(function)), (q, table.update(shape=(128,)), table, table), q
    )
    assert after.bytes < 0.8 * before.bytes


LARGE_SHAPES = ((8, 2048, 32, 128), (2, 8192, 8, 256), (64, 56, 56, 96), (1, 256, 256, 2560), (8192, 16, 16, 32))


@SLOW
@pytest.mark.parametrize("seed", range(4))
def test_parameters_that_broadcast_in_any_way_compile(seed):
    rng = random.Random(seed)
    shape, axes = rng.choice(LARGE_SHAPES), rng.choice((-1, -1, -1, (1, 2), (1, 2, 3), (0, 1, 2), 2))
    rotates, dtype = rng.random() < 0.3, rng.choice((jnp.float32, jnp.bfloat16))

    def parameter(last):
        sizes = [rng.choice((1, size)) for size in shape[:-1]]
        return jax.ShapeDtypeStruct((*sizes, last), dtype)

    def function(x, before, scale, bias, cos):
        y = (_normalized(x * before, axes) * scale + bias).astype(x.dtype)
        return _rotated(y, cos, 1 - cos) if rotates else jax.nn.silu(y)

    x, width = jax.ShapeDtypeStruct(shape, jnp.bfloat16), shape[-1]
    arguments = x, *(parameter(rng.choice((1, width, width))) for _ in range(3)), parameter(width // 2)
    buffers.compile_and_check(offline.lower(training(fuse(function)), arguments, x))
