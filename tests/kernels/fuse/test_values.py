"""Programs as the pass left them, run here: XLA's kernels on the CPU, and ours in the simulator."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import fusednorm
from examples import smollm2
from fusednorm import fuse, layer_norm
from fusednorm.kernels import offline
from fusednorm.kernels.backends.planning import noted
from fusednorm.kernels.fuse import hook
from fusednorm.kernels.fuse.deciding import decide
from fusednorm.kernels.fuse.formulas import recognizing
from fusednorm.kernels.fuse.verifying import VerificationError, verify
from fusednorm.kernels.hlo.ordering import Order
from fusednorm.kernels.hlo.steps import Steps
from fusednorm.kernels.ir.values import apply, placeholder
from tests import machine_code
from tests.functions import normal, rms, training
from tests.kernels.fuse import support
from tests.kernels.fuse.programs import Program
from tests.kernels.fuse.support import SMALL_GPU, run_both

pytestmark = [*support.MARKS, pytest.mark.machine_code]
SLOW, VERSIONS = pytest.mark.slow, pytest.mark.versions


def trained(function):
    return lambda wrap: training(wrap(function))


def launches_of(function, *arrays, **options):
    program = machine_code.Executable(function, *arrays, gpu=SMALL_GPU, **options)
    return noted.launches_in(program.compiled)


def test_a_stack_is_read_and_updated_in_place():
    def function(stack, x):
        def trip(index, carry):
            y = jax.nn.standardize(carry[1] + stack[index + 3])  # The last index is past the end.
            return lax.dynamic_update_index_in_dim(
                carry[0], jnp.tanh(y), index - 2, 0
            ), y  # The first two are negative.

        return lax.fori_loop(0, 4, trip, (jnp.zeros_like(stack), x))

    arrays = normal(6, 24, 128), normal(24, 128)
    assert run_both(lambda wrap: wrap(function), *arrays)
    (launch,) = launches_of(fuse(function), *arrays)
    assert [any(t.layout.moves for t in tensors) for tensors in (launch.inputs, launch.outputs)] == [True, True]


def _group_norm(x, scale):
    return nn.silu(nn.GroupNorm(8, use_bias=False).apply({"params": {"scale": scale}}, x))


def _batch_norm(x, scale):
    variables = {"params": {"scale": scale}}
    return nn.relu(nn.BatchNorm(False, use_bias=False).apply(variables, x, mutable=True)[0])


OTHER_REDUCTIONS = {
    "strided rows": (lambda x, scale: nn.gelu(jax.nn.standardize(x, 1)) * scale, (2, 24, 64)),
    "one image's groups": (_group_norm, (1, 64, 72, 32)),
    "groups": (_group_norm, (2, 23, 29, 48)),
    "batch": (_batch_norm, (3, 17, 19, 32)),
    "our GroupNorm": (lambda x, scale: nn.silu(fusednorm.group_norm(x, scale, num_groups=4)), (2, 24, 24, 32)),
}


@SLOW
@pytest.mark.parametrize(("function", "shape"), OTHER_REDUCTIONS.values(), ids=OTHER_REDUCTIONS)
def test_other_reductions(function, shape):
    assert run_both(trained(function), (normal(*shape), normal(shape[-1])), normal(*shape, seed=1), bound=1e-4)


def test_our_layer_keeps_its_statistics_on_rows_far_from_zero():
    x = 3000 + normal(40, 256)
    assert run_both(lambda wrap: wrap(lambda x: nn.silu(fusednorm.layer_norm(x))), x, bound=1e-3)


def _peak(x, w):
    return (jax.nn.standardize(x) * w + 0.3).max(-1)


@SLOW
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_maximums_gradient_finds_its_element(dtype):
    arrays = (normal(40, 256, dtype=dtype), normal(256, dtype=dtype)), normal(40, dtype=dtype)
    (_, (_, dw)), _ = machine_code.run(training(fuse(_peak)), *arrays, gpu=SMALL_GPU)
    (_, (_, wanted)), _ = machine_code.run(training(_peak), *arrays, gpu=SMALL_GPU)
    support.assert_close(dw, wanted, 1e-4 if dtype == "float32" else 0.2)


def _chain(h):
    """Each of three kernels could take the last one's memory, and the third's result takes the donated h's."""
    a = layer_norm(h)
    u = layer_norm(jnp.tanh(a * jnp.sin(h * a).sum(-1, keepdims=True)))
    return layer_norm(jnp.tanh(u * jnp.sin(u).sum(-1, keepdims=True)))


def _after_a_summed_gradient(x, scale, dy):
    dx, dscale = jax.vjp(layer_norm, x, scale)[1](dy)
    return dx, layer_norm(dscale * dy[:, :1])


def _through_a_scale_for_each_row(x, scale, dy):
    return jax.vjp(lambda x, scale: layer_norm(jnp.tanh(x), jnp.exp(scale)), x, scale)[1](dy)


X, LARGE = normal(24, 128), np.random.default_rng(0).integers(2**24, 2**30, (24, 128), np.int32)
TRAPS = {
    "a chain in place": (_chain, X),
    "a summed gradient": (_after_a_summed_gradient, normal(16, 2, 256), normal(16, 1, 256), normal(16, 2, 256, seed=1)),
    "a gradient for each row": (_through_a_scale_for_each_row, X, normal(24, 1), normal(24, 128, seed=1)),
    "bits": (lambda bits: nn.silu(layer_norm(bits.view(np.float32))), X.view(np.int32)),
    "integers": (lambda x, i: (jax.nn.standardize(x * i.astype(x.dtype)), i[:, :64]), X, LARGE),
    "a narrow index": (
        lambda x, i: jax.nn.standardize(lax.dynamic_slice_in_dim(x, i, 24, allow_negative_indices=False)),
        normal(300, 128),
        np.int8(100),
    ),
}


@pytest.mark.parametrize("name", support.tiers(TRAPS, quick=["a chain in place"]))
def test_traps(name):
    function, *arrays = TRAPS[name]
    found, _ = machine_code.run(fuse(function), *arrays, gpu=SMALL_GPU, donate_argnums=0)
    wanted = jax.jit(function)(*arrays)
    support.assert_close(found, wanted, 1e-4)
    assert all(
        np.array_equal(a, b) for a, b in zip(*map(jax.tree.leaves, (found, wanted)), strict=True) if a.dtype.kind == "i"
    )


def test_only_the_true_function_is_recognized():
    x = placeholder(0)
    logistic = 1.0 / ((-x).apply("exp") + 1.0)
    clipped = 1.0 / ((-apply("max2", x, -30.0)).apply("exp") + 1.0)
    assert list(map(recognizing._name_of, (logistic, clipped, logistic * 1.001))) == ["logistic", None, None]


@SLOW
def test_verify_and_the_buffer_check_see_a_kernel_that_moved_past_another_use_of_its_memory(monkeypatch):
    """The loop's carry is updated in place, while a copy of it into a stack may still be under way."""
    program = Program(("rms",), stacking="scan", donates=True)

    def compiled(tokens):
        types = program.types((4, tokens, 64), jnp.float32, SMALL_GPU)
        return machine_code.Executable(program.step(fuse), *types, gpu=SMALL_GPU, **program.options)

    def by_values_alone(self, step):
        return [*(a.writer for a in step.reads if a.writer), *(reader for a in step.writes for reader in a.readers)]

    assert compiled(32).calls
    monkeypatch.setattr(Order, "conflicts", by_values_alone)
    monkeypatch.setattr(Steps, "_add_control_edges", lambda self: None)
    with pytest.raises(VerificationError):
        step = offline.lower(
            program.step(fuse), *program.types((4, 24, 64), jnp.float32), gpu=SMALL_GPU, **program.options
        )
        scheduled, target = hook.scheduled(step)
        verify(scheduled, decide(scheduled, target))
    monkeypatch.setattr(hook, "verify", lambda *_: None)
    with pytest.raises(machine_code.Fault, match=r"reads .* after fusednorm_merged.* wrote over it"):
        compiled(24)


@SLOW
@pytest.mark.long
def test_an_adamw_step_of_smollm2s_layers_under_scan():
    model, variables = smollm2.load(jnp.float32)
    layer, weights = smollm2.Layer(model.config, None), variables["params"]
    first = model.clone(config=dataclasses.replace(model.config, num_hidden_layers=3))
    tokens = smollm2.tokenize(smollm2.TEXT.read_text())[None, :32]
    capture = {"capture_intermediates": lambda module, _: isinstance(module, smollm2.Layer)}
    (x,) = jax.jit(lambda v: first.apply(v, tokens, **capture))(variables)[1]["intermediates"]["layers_2"]["__call__"]
    stacked = jax.tree.map(lambda *each: np.stack(each), weights["layers_3"], weights["layers_4"])
    optimizer = optax.adamw(1e-3, eps=1e-4)  # A smaller one would turn the rounding of a zero into a whole step.

    def loss(stacked, x):
        body = jax.checkpoint(lambda h, own: (layer.apply({"params": own}, h), None))
        return jnp.square(rms(lax.scan(body, x, stacked)[0]) - rms(x)).sum()

    def step(stacked, state, x):
        updates, state = optimizer.update(jax.grad(loss)(stacked, x), state, stacked)
        return optax.apply_updates(stacked, updates), state

    arrays = jax.device_get((stacked, optimizer.init(stacked), x))
    names = run_both(lambda wrap: wrap(step), *arrays, bound=2e-4, donate_argnums=(0, 1))
    assert sum("backward" in name for name in names) >= 4
