"""What `fuse` promises about arguments, state, transforms and control flow."""

import dataclasses
import functools
import logging

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

from fusednorm import fuse
from fusednorm.bench.workloads import blocks
from tests.kernels.fusion.support import INTERPRETED, assert_close, check, normal, regions, rms, run_on_kernels
from tests.transforms import TRANSFORMS, arguments

X, SCALE = normal(2, 3, 16), normal(16)


def gated(x, scale, bias):
    a, b = jnp.split(rms(x * jax.nn.softplus(bias), scale), 2, -1)
    return x + jnp.concatenate([a - b, jnp.tanh(a)], -1) @ (np.eye(16, dtype=np.float32) / 2)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * ("reverse" in name or "third" in name)) for name in TRANSFORMS],
)
def test_transforms_round_fuse(name):
    def with_result(function):  # Or a forward-mode transform would leave no kernel to run.
        return lambda *arguments: (TRANSFORMS[name](function)(*arguments), function(*arguments))

    check(gated, *arguments(), transform=with_result, tolerance=1e-4)


def repeat(x, scale):
    return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, jnp.tanh(rms(c[1], scale))), (0, x))[1]


INSIDE = {
    "jit": jax.jit(lambda x, s: jax.jit(rms)(x, s) * 2),
    "a jit with options": jax.jit(rms, out_shardings=jax.sharding.make_single_device_sharding(jax.devices()[0])),
    "remat": jax.checkpoint(lambda x, s: (lambda y: (y, y @ y.mT))(x + rms(x * 2, s))),
    "scan": lambda x, s: lax.scan(lambda h, s: (h + jnp.tanh(rms(h, s)), h.sum()), x, jnp.stack([s, -s])),
    "scan of remat": lambda x, s: lax.scan(jax.checkpoint(lambda h, s: (rms(h, s) + h, None)), x, jnp.stack([s, -s]))[
        0
    ],
    "cond": lambda x, s: lax.cond(x[0, 0, 0] > 9, lambda x, s: x, rms, x, s),
}


@pytest.mark.versions
@pytest.mark.parametrize("function", INSIDE.values(), ids=INSIDE)
def test_it_looks_inside(function):
    check(function, X, SCALE)


def test_it_looks_inside_a_while_loop():
    check(repeat, X, SCALE, transform=lambda f: lambda *args: jax.jvp(f, args, args))


def test_eagerly_and_with_jit_disabled():
    want = jax.grad(lambda x: gated(x, SCALE, SCALE).var())(X)
    with jax.disable_jit():
        assert_close(jax.grad(lambda x: fuse(gated, **INTERPRETED)(x, SCALE, SCALE).var())(X), want)


def test_a_custom_vjp_ends_a_region_and_keeps_its_rule(caplog):
    @jax.custom_vjp
    def halved(x):
        return rms(x)

    halved.defvjp(lambda x: (rms(x), None), lambda _, dy: (dy / 2,))
    with caplog.at_level(logging.INFO, "fusednorm"):
        check(lambda x, s: halved(rms(x, s)) * 3, X, SCALE, names=["rms_norm"])
    assert "left as it was, because it is inside a custom_vjp" in caplog.text


def test_effects_keep_their_order():
    seen = []

    def function(x, z):
        y = rms(x)
        jax.debug.callback(lambda _: seen.append("first"), y, ordered=True)
        jax.debug.callback(lambda _: seen.append("second"), z, ordered=True)
        return y * jnp.cumsum(z, 0)

    check(function, X, X, transform=lambda f: f)
    jax.effects_barrier()
    assert seen == ["first", "second"] * 2


def test_python_arguments_and_results_stay_python_values():
    @fuse(**INTERPRETED)
    def function(x, times, *, mode, options):
        """Its own."""
        for _ in range(times):
            x = options["activation"](rms(x, options["scale"])) if mode == "on" else x
        return {"x": x, "mode": mode, "times": times, "none": None}

    result = function(X, 2, mode="on", options={"activation": jnp.tanh, "scale": SCALE})
    assert_close(result.pop("x"), jnp.tanh(rms(jnp.tanh(rms(X, SCALE)), SCALE)))
    assert result == {"mode": "on", "times": 2, "none": None} and type(result["times"]) is int
    assert (function.__name__, function.__doc__) == ("function", "Its own.")


def test_closed_over_tracers_keys_and_weak_types():
    def outer(wrap, x, scale):
        inner = wrap(lambda key, weak: (rms(x, scale) * jax.random.uniform(key, x.shape), weak * 2))
        return inner(jax.random.key(0), jnp.asarray(1.5))

    got, want = (functools.partial(outer, wrap) for wrap in (functools.partial(fuse, **INTERPRETED), lambda f: f))
    assert got(jnp.asarray(X), jnp.asarray(SCALE))[1].weak_type
    assert_close(
        run_on_kernels(jax.grad(lambda *a: got(*a)[0].var(), (0, 1)), X, SCALE),
        jax.grad(lambda *a: want(*a)[0].var(), (0, 1))(X, SCALE),
    )


class Stateful(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.norm, self.batch = nnx.RMSNorm(16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, note=False):
        if note:
            self.sow(nnx.Intermediate, "seen", x.sum())
        return self.dropout(self.norm(self.batch(x)))

    def twice(self, x, note=False):
        return self(self(x, note))


WAYS = {
    "an argument": lambda wrap, model: functools.partial(wrap(lambda x, note, model: model(x, note)), model=model),
    "the module": lambda wrap, model: wrap(model),
    "a method": lambda wrap, model: wrap(model.twice),
    "a partial": lambda wrap, model: wrap(functools.partial(Stateful.twice, model)),
    "shared": lambda wrap, model: lambda x, note: wrap(lambda a, b: b(a[0](x, note)))([model], model.dropout),
    "under nnx.jit": lambda wrap, model: functools.partial(nnx.jit(wrap(Stateful.__call__), static_argnums=2), model),
}


@pytest.mark.versions
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_nnx_state_changes_survive(way):
    def run(wrap):
        model = Stateful()
        results = [way(wrap, model)(X, note) for note in (False, True)]
        state = nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngKey)))
        return results, state

    got, want = run(functools.partial(fuse, **INTERPRETED)), run(lambda f: f)
    assert "seen" in want[1] and not np.array_equal(*want[0])
    assert_close(got, want)


def test_nnx_gradients_and_a_module_that_grad_closes_over():
    model = nnx.Sequential(nnx.LayerNorm(16, rngs=nnx.Rngs(0)), nnx.silu)

    def loss(model, x):
        return (model(x) ** 3).sum()

    assert_close(nnx.grad(fuse(loss, **INTERPRETED))(model, X), nnx.grad(loss)(model, X))
    assert_close(jax.grad(lambda x: fuse(model, **INTERPRETED)(x).var())(X), jax.grad(lambda x: model(x).var())(X))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["plain", "jit", "remat"])
def test_round_a_gradient_it_warns_and_changes_nothing(wrap):
    gradient = jax.value_and_grad(wrap(lambda x: jnp.tanh(rms(x)).sum()))
    with pytest.warns(UserWarning, match="fuse inside grad"):
        fused = jax.make_jaxpr(fuse(gradient, **INTERPRETED))(X)
    assert str(fused) == str(jax.make_jaxpr(gradient)(X))


@pytest.mark.filterwarnings("error")
def test_without_a_gpu_the_program_is_the_same_and_the_log_says_why(caplog, rewriter):
    with jax.default_device(jax.devices("cpu")[0]), caplog.at_level(logging.INFO, "fusednorm"):
        fused = fuse(gated)
        for _ in range(2):
            assert str(jax.make_jaxpr(lambda *a: fused(*a))(*arguments())) == str(jax.make_jaxpr(gated)(*arguments()))
    assert "because there is no CUDA GPU" in caplog.text


@pytest.mark.filterwarnings("error")
def test_fusing_twice_is_fusing_once():
    once = fuse(gated, **INTERPRETED)
    assert regions(fuse(once, **INTERPRETED), *arguments()) == regions(once, *arguments())


def test_a_forced_kernel_needs_a_gpu():
    with pytest.raises(ValueError, match="CUDA GPU, or interpret=True"):
        fuse(rms, implementation="triton")(X)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fuse(X), TypeError, "fn must be a function, but got a ndarray"),
        (lambda: fuse(None), TypeError, "but got a NoneType"),
        (lambda: fuse(nn.LayerNorm), TypeError, "the class LayerNorm"),
        (lambda: fuse(nn.LayerNorm()), TypeError, r"Pass `model.apply`"),
        (lambda: fuse(rms, implementation="cuda"), ValueError, "but got 'cuda'"),
        (lambda: fuse(rms, implementation="pallas"), ValueError, "only the plain norms"),
        (lambda: fuse(rms, interpret="no"), TypeError, "interpret must be True or False, but got 'no'"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_exception_reaches_the_user_unchanged():
    mine = KeyError("mine")

    def function(x):
        raise mine

    with pytest.raises(KeyError) as caught:
        fuse(function)(X)
    assert caught.value is mine


@pytest.mark.slow
@pytest.mark.long
def test_a_gemma_style_model_follows_its_twin_for_200_steps():
    model, x = blocks.Stack("gemma3", depth=1), normal(1, 4, 128, dtype="bfloat16")
    optimizer, start = optax.adam(2e-4), jax.tree.map(jnp.float32, model.init(jax.random.key(0), x))

    def losses(apply):
        def step(carry, _):
            parameters, state = carry
            loss, gradients = jax.value_and_grad(lambda p: jnp.mean((jnp.float32(apply(p, x)) - x[:, ::-1]) ** 2))(
                parameters
            )
            updates, state = optimizer.update(gradients, state)
            return (optax.apply_updates(parameters, updates), state), loss

        return lambda: lax.scan(step, (start, optimizer.init(start)), length=200)[1]

    got, want = run_on_kernels(losses(fuse(model.apply, **INTERPRETED))), jax.jit(losses(model.apply))()
    assert want[-1] < want[0] / 4
    np.testing.assert_allclose(got, want, rtol=0.02, atol=0.002 * want[0])


def test_a_scope_with_a_transforms_name_is_only_a_name(caplog):
    with caplog.at_level(logging.INFO, "fusednorm"):
        assert regions(fuse(jax.named_scope("transpose(x)")(rms), **INTERPRETED), X) == ["rms_norm"]
    assert "in transpose(x) is fused" in caplog.text


def test_no_tracer_leaks():
    with jax.checking_leaks():
        fuse(rms)(X)
    with pytest.raises(TypeError, match="returned a Result that holds one"):
        fuse(lambda x: dataclasses.make_dataclass("Result", ["y"])(rms(x)))(X)


@pytest.mark.versions
def test_changes_to_an_nnx_objects_attributes_survive():
    def function(model, x):
        y = model(x, note=True)
        model.calls += 1
        model.eval()
        model.head = nnx.Linear(16, 2, rngs=nnx.Rngs(0))
        del model.batch
        return model.head(y)

    got, want = Stateful(), Stateful()
    got.calls = want.calls = 0
    assert_close(fuse(function, **INTERPRETED)(got, X), function(want, X))
    assert got.calls == 1 and got.dropout.deterministic and not hasattr(got, "batch")
    assert_close(*(nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngKey))) for model in (got, want)))
