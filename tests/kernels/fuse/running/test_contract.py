"""What a forced or interpreted `fuse` promises about arguments, state, transforms and control flow."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

from fusednorm import fuse, layer_norm
from fusednorm.bench.workloads import blocks
from fusednorm.kernels import backends, compat, offline
from fusednorm.kernels.ir import device
from tests import compiling
from tests.compiling import folded
from tests.functions import INTERPRETED, assert_close, check, count, decisions, merged, normal, rms
from tests.kernels.fuse.support import MARKS, tiers
from tests.transforms import TRANSFORMS, arguments

pytestmark = MARKS
SLOW, VERSIONS = pytest.mark.slow, pytest.mark.versions
X, SCALE = normal(2, 3, 16), normal(16)


def gated(x, scale, bias):
    a, b = jnp.split(rms(x * jax.nn.softplus(bias), scale), 2, -1)
    return x + jnp.concatenate([a - b, jnp.tanh(a)], -1) @ (np.eye(16, dtype=np.float32) / 2)


@pytest.mark.parametrize("name", tiers(TRANSFORMS, quick=("grad", "jvp", "ensemble"), versions=("grad", "ensemble")))
def test_transforms_round_fuse(name):
    def with_result(function):  # Or a forward-mode transform would leave no kernel to run.
        return lambda *arguments: (TRANSFORMS[name](function)(*arguments), function(*arguments))

    got = merged(with_result(fuse(gated, **INTERPRETED)), *arguments())
    assert_close(got, folded(with_result(gated), *arguments()), 1e-4)


def test_the_derivative_is_a_merged_program_too():
    with decisions() as found:
        jax.grad(lambda *a: fuse(gated, interpret=True)(*a).var(), (0, 1))(*arguments())
    assert {record.direction for record in found if record.kernel} == {"forward", "backward"}


def test_it_runs_the_kernels_that_a_forced_fuse_gives_for_an_h100():
    def kernels(run):
        with decisions() as found:
            run()
        return [(record.kernel, record.outcome, record.bytes_after) for record in found]

    x = normal(7, 16)
    forced = kernels(lambda: offline.compile_for(fuse(gated, implementation="triton"), x, SCALE, SCALE))
    assert forced[0][0] and kernels(lambda: fuse(gated, interpret=True)(x, SCALE, SCALE)) == forced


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


@pytest.mark.parametrize("name", tiers(INSIDE, quick=["scan of remat"], versions=["a jit with options"]))
def test_it_looks_inside(name):
    check(INSIDE[name], X, SCALE)


@SLOW
def test_it_looks_inside_a_while_loop():
    check(repeat, X, SCALE, transform=lambda f: lambda *args: jax.jvp(f, args, args))


@SLOW
def test_eagerly_and_with_jit_disabled():
    want = jax.grad(lambda x: gated(x, SCALE, SCALE).var())(X)
    with jax.disable_jit():
        assert_close(jax.grad(lambda x: fuse(gated, **INTERPRETED)(x, SCALE, SCALE).var())(X), want)


@SLOW
def test_a_custom_vjp_keeps_its_rule():
    halved = jax.custom_vjp(lambda x: rms(x))
    halved.defvjp(lambda x: (rms(x), None), lambda _, dy: (dy / 2,))

    def gradient(wrap):
        return jax.grad(lambda *a: (wrap(lambda x, s: halved(rms(x, s)))(*a) ** 3).sum(), (0, 1))

    assert_close(merged(gradient(functools.partial(fuse, **INTERPRETED)), X, SCALE), gradient(lambda f: f)(X, SCALE))


def test_what_cannot_be_compiled_apart_says_what_to_wrap():
    with pytest.raises(ValueError, match=r"debug_\w+ at .*test_contract.py.*Put fuse around the parts"):
        fuse(lambda x: (jax.debug.print("{}", x), rms(x))[1], interpret=True)(X)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "data")
    summed = fuse(lambda x: lax.psum(rms(x), "data"), interpret=True)
    with pytest.raises(ValueError, match=r"collective over an outer axis \('data'\).*around the whole shard_map"):
        jax.jit(jax.shard_map(summed, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P()))(X)


@SLOW
def test_a_mean_over_a_vmaps_axis():
    def mapped(wrap):
        return jax.vmap(wrap(lambda x: rms(x - lax.pmean(x, "batch"))), axis_name="batch")

    assert_close(merged(mapped(functools.partial(fuse, **INTERPRETED)), X), mapped(lambda f: f)(X))


@pytest.mark.parametrize("name", tiers(["triton", "pallas"], quick=["triton"]))
def test_a_layer_that_is_interpreted_itself_keeps_its_back_end(name):
    def function(x, **backend):
        return rms(jnp.tanh(layer_norm(x, **backend)))

    x = normal(4, 128)
    got = merged(fuse(functools.partial(function, implementation=name, interpret=True), interpret=True), x)
    assert_close(got, function(x))


@SLOW
def test_a_pallas_layer_that_is_not_interpreted_is_an_error():
    with pytest.raises(Exception, match="if it has interpret=True too"):
        fuse(lambda x: layer_norm(x, implementation="pallas"), interpret=True)(normal(4, 128)).block_until_ready()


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


@VERSIONS
def test_closed_over_tracers_keys_and_weak_types():
    def outer(wrap, x, scale):
        inner = wrap(lambda key, weak: (rms(x, scale) * jax.random.uniform(key, x.shape), weak * 2))
        return inner(jax.random.key(0), jnp.asarray(1.5))

    got, want = (functools.partial(outer, wrap) for wrap in (functools.partial(fuse, **INTERPRETED), lambda f: f))
    assert got(jnp.asarray(X), jnp.asarray(SCALE))[1].weak_type
    assert_close(
        merged(jax.grad(lambda *a: got(*a)[0].var(), (0, 1)), X, SCALE),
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


@pytest.mark.parametrize("name", tiers(WAYS, quick=["a method"], versions=["under nnx.jit"]))
def test_nnx_state_changes_survive(name):
    def run(wrap):
        model = Stateful()
        results = [WAYS[name](wrap, model)(X, note) for note in (False, True)]
        state = nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngKey)))
        return results, state

    got, want = run(functools.partial(fuse, **INTERPRETED)), run(lambda f: f)
    assert "seen" in want[1] and not np.array_equal(*want[0])
    assert_close(got, want)


@SLOW
def test_nnx_gradients_and_a_module_that_grad_closes_over():
    model = nnx.Sequential(nnx.LayerNorm(16, rngs=nnx.Rngs(0)), nnx.silu)

    def loss(model, x):
        return (model(x) ** 3).sum()

    assert_close(nnx.grad(fuse(loss, **INTERPRETED))(model, X), nnx.grad(loss)(model, X))
    assert_close(jax.grad(lambda x: fuse(model, **INTERPRETED)(x).var())(X), jax.grad(lambda x: model(x).var())(X))


@SLOW
def test_fusing_twice_gives_the_same_values():
    assert_close(merged(fuse(fuse(gated, **INTERPRETED), **INTERPRETED), *arguments()), gated(*arguments()))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_forced_kernel_needs_a_gpu(wrap):
    with pytest.raises(ValueError, match="CUDA GPU, or interpret=True"):
        wrap(fuse(rms, implementation="triton"))(X)


def test_outside_jit_a_forced_call_is_compiled_under_the_forced_mark(monkeypatch):
    """The CPU stands in for a GPU, on which the pass would then merge."""
    monkeypatch.setattr("fusednorm.kernels.fuse.marking._unless_forced", lambda *_: None)
    texts = []

    def compile_it(backend, module, *others):
        texts.append(module.operation.get_asm(enable_debug_info=True))
        return compiling.quickly(backend, module, *others)

    monkeypatch.setattr(compiling.JAXS_COMPILE, compile_it)
    for factor in (2, 3):
        got = fuse(lambda x, n: rms(x) * n, implementation="triton")(X, factor)
        assert_close(got, rms(X) * factor)
    assert sum("fusednorm_forced" in text for text in texts) == 2
    gradient = jax.grad(lambda x: fuse(rms, implementation="triton")(x)[0, 0, 0])(X)
    assert_close(gradient, jax.grad(lambda x: rms(x)[0, 0, 0])(X))


def test_what_is_forced_does_not_depend_on_the_last_stamp():
    def function(x, y):
        return fuse(rms, implementation="triton")(x), fuse(rms)(y)

    assert len(count(function, normal(8, 64), normal(8, 96)).kernels) == 1


@pytest.mark.parametrize(("has_hook", "advice"), [(True, "inside jax.jit"), (False, "JAX 0.11 or newer")])
def test_where_the_pass_cannot_run_a_gpu_gets_one_warning(has_hook, advice, monkeypatch, recwarn):
    monkeypatch.setattr(compat, "HAS_HOOK", has_hook)
    assert fuse(lambda x: x)(X) is X and not recwarn
    monkeypatch.setattr(device, "target", lambda: "a GPU")
    backends.warn_once.cache_clear()
    assert fuse(lambda x: x, implementation="xla")(X) is X and not recwarn
    assert all(fuse(lambda x: x)(X) is X for _ in range(2))
    assert len(recwarn) == 1 and advice in str(recwarn[0].message)


def test_with_no_gpu_compiler_interpreting_names_the_extra(monkeypatch):
    def absent(*_):
        raise offline.NoGpuCompilerError(offline.compiler.INSTALL)

    monkeypatch.setattr(offline.compiler, "_hosts", absent)
    with pytest.raises(offline.NoGpuCompilerError, match="`cost` extra"):
        fuse(rms, interpret=True)(X)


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
        fuse(function, interpret=True)(X)
    assert caught.value is mine


@SLOW
def test_a_gemma_style_model_follows_its_twin_for_10_steps():
    model, x = blocks.Stack("gemma3", depth=1), normal(1, 4, 128, dtype="bfloat16")
    optimizer, start = optax.adam(1e-3), jax.tree.map(jnp.float32, model.init(jax.random.key(0), x))

    def losses(apply):
        def step(carry, _):
            parameters, state = carry
            loss, gradients = jax.value_and_grad(lambda p: jnp.mean((jnp.float32(apply(p, x)) - x[:, ::-1]) ** 2))(
                parameters
            )
            updates, state = optimizer.update(gradients, state)
            return (optax.apply_updates(parameters, updates), state), loss

        return lambda: lax.scan(step, (start, optimizer.init(start)), length=10)[1]

    got, want = merged(losses(fuse(model.apply, **INTERPRETED))), jax.jit(losses(model.apply))()
    assert want[-1] < 0.7 * want[0]
    np.testing.assert_allclose(got, want, rtol=0.02, atol=0.002 * want[0])


def test_no_tracer_leaks():
    with jax.checking_leaks():
        fuse(rms, interpret=True)(X)
    with pytest.raises(TypeError, match="returned a Result that holds one"):
        fuse(lambda x: dataclasses.make_dataclass("Result", ["y"])(rms(x)), interpret=True)(X)


@SLOW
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
