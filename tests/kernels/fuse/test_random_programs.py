"""Random operations beside a norm: the pass never makes a program worse, and never changes its values."""

import functools

import jax
import jax.numpy as jnp
import pytest

from fusednorm import fuse
from fusednorm.kernels import offline
from tests.backends import HAS_GPU
from tests.kernels.fuse import support
from tests.kernels.fuse.programs import Program

pytestmark = support.MARKS


# Each of these merges something, and together they have most norms, stackings and shardings.
@pytest.mark.machine_code
@pytest.mark.parametrize("seed", support.tiers((3, 4, 7, 8, 16, 19), [4], versions=[4]))
def test_the_values_are_the_unfused_ones(seed):
    program = Program.drawn(seed)
    types = program.types((2, 128, 32) if seed % 2 else (4, 24, 64), jnp.float32, support.SMALL_GPU)
    assert support.run_both(program.step, *program.arrays(types), types=types, bound=1e-4, **program.options)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 4))
def test_never_worse(seed):
    program = Program.drawn(seed)
    support.counts(program.step, *program.types((8, 1024, 1024), jnp.bfloat16), **program.options)


@pytest.mark.slow
@pytest.mark.parametrize("seed", (0, 1, 2))
def test_a_layer_alone_is_never_worse_than_its_own_kernels(seed):
    program, _ = Program.with_a_layer(seed)
    kept = functools.partial(fuse, implementation="xla")
    step_of = {support.as_it_is: program.step(kept), fuse: program.step(support.as_it_is)}.get
    support.counts(step_of, *program.types((8, 1024, 1024), jnp.bfloat16), **program.options)


@pytest.mark.slow
@pytest.mark.machine_code
@pytest.mark.parametrize("seed", (4, 6, 11))
def test_a_layer_alone_gives_flaxs_values(seed):
    program, flax = Program.with_a_layer(seed)
    types = program.types((2, 128, 32), jnp.float32, support.SMALL_GPU)
    step_of = {support.as_it_is: flax.step(support.as_it_is), fuse: program.step(support.as_it_is)}.get
    assert support.run_both(step_of, *program.arrays(types), types=types, bound=1e-4, **program.options)


if HAS_GPU:

    @pytest.mark.parametrize("seed", range(24), ids="triton-gpu-{}".format)
    def test_on_the_gpu(seed, monkeypatch):
        monkeypatch.setenv("FUSEDNORM_IMPLEMENTATION", "triton")  # Or a small call may be left to XLA.
        monkeypatch.setattr(offline, "devices", lambda gpu: jax.devices("cpu"))
        drawn = Program.drawn(seed)
        program = Program(drawn.steps, "none", drawn.stacking, drawn.remat, drawn.trains, drawn.donates)
        arrays = program.arrays(program.types((8, 1024, 256), jnp.float32))
        with jax.default_matmul_precision("highest"):
            found, wanted = (
                jax.jit(program.step(wrap), **program.options)(*arrays) for wrap in (fuse, support.as_it_is)
            )
        support.assert_close(found, wanted, 1e-3)
