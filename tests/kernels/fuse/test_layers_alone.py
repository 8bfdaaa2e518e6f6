"""With no `fuse`, a layer brings its neighbours into its kernel, and nothing else in the program changes."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples import model_table
from fusednorm import FusedLayerNorm, fuse, layer_norm, rms_norm
from fusednorm.bench.workloads import blocks
from fusednorm.kernels import offline
from fusednorm.kernels.backends.planning import tuning
from fusednorm.kernels.compat import lowering_rules
from fusednorm.kernels.fuse import hook
from fusednorm.kernels.hlo import traffic
from fusednorm.kernels.ir.device import H100
from fusednorm.kernels.ir.values import in_order
from tests import machine_code
from tests.functions import normal, training
from tests.kernels.fuse import others, support
from tests.kernels.fuse.support import SMALL_GPU

pytestmark = support.MARKS
SLOW, BF16 = pytest.mark.slow, jnp.bfloat16
BOUNDS = {"float32": 1e-5, "bfloat16": 4e-3}
X = jax.ShapeDtypeStruct((8192, 1024), BF16)


def kernels(function, *arguments):
    """The names of the merged kernels, none of which is compiled."""
    lowered = offline.lower(function, *arguments)
    is_stamped = lowering_rules.has_note(lowered.compiler_ir(), hook.STAMP)
    return list(map(repr, support.decided(lowered).decisions.kernels)) if is_stamped else []


def activated(x, **options):
    return nn.silu(layer_norm(x, **options))


@pytest.mark.versions
def test_only_the_layer_and_its_neighbours_are_merged():
    def function(x, other):
        return activated(x), nn.silu(jax.nn.standardize(other))

    assert len(kernels(function, X, X)) == 1
    assert len(kernels(fuse(function), X, X)) == 2


def test_a_program_with_no_layer_and_no_fuse_is_not_stamped():
    assert "fusednorm" not in offline.lower(lambda x: nn.silu(jax.nn.standardize(x)), X).as_text()


NEVER_MERGED = {
    "forced to triton": lambda x: activated(x, implementation="triton"),
    "forced to xla": lambda x: activated(x, implementation="xla"),
    "inside fuse(xla)": fuse(activated, implementation="xla"),
}


@pytest.mark.parametrize("name", NEVER_MERGED)
def test_a_forced_layer_stays_as_it_is_beside_one_that_is_not(name):
    assert len(kernels(lambda x, other: (NEVER_MERGED[name](x), activated(other)), X, X)) == 1


@SLOW
def test_a_layer_that_goes_to_pallas_is_not_merged(monkeypatch):
    monkeypatch.setattr(tuning, "tuned_backend", lambda call: "pallas")
    assert kernels(training(lambda x, w: nn.silu(layer_norm(x, w))), (X, X.update(shape=(1024,))), X) == []
    monkeypatch.setenv("FUSEDNORM_IMPLEMENTATION", "pallas")
    assert hook.STAMP not in offline.lower(lambda x: activated(x), X).as_text()


@pytest.mark.pass_fault
def test_after_a_fault_in_the_pass_the_layer_keeps_its_kernel(monkeypatch):
    monkeypatch.setattr(hook, "verify", lambda *_: 1 / 0)
    with pytest.warns(RuntimeWarning, match="merged nothing"):
        counted = traffic.count(offline.compile_for(activated, X.update(shape=(8200, 1024))))
    assert [launch.backend for launch in counted.launches] == ["triton", None]


def on_two_gpus(array, gpu=H100):
    """Its type, with its features split."""
    mesh = jax.sharding.Mesh(np.array(offline.devices(gpu)[:2]), "model")
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=jax.NamedSharding(mesh, jax.P(None, "model")))


def test_a_layer_with_no_kernel_of_its_own_is_merged_too():
    layer, x = FusedLayerNorm(use_scale=False, use_bias=False, axis_name="model"), on_two_gpus(X)
    specs = {"in_specs": x.sharding.spec, "out_specs": x.sharding.spec}
    by_hand = jax.shard_map(lambda x: nn.gelu(layer.apply({}, x)), mesh=x.sharding.mesh, **specs)
    assert kernels(training(by_hand), (x,), x) and kernels(activated, x)


@pytest.mark.versions
def test_a_layer_whose_rows_are_sharded_is_merged():
    x = on_two_gpus(X)
    assert kernels(activated, x.update(sharding=x.sharding.update(spec=jax.P("model"))))


@pytest.mark.versions
def test_rms_norms_inference_takes_a_kernel_wherever_the_bytes_are_equal():
    assert kernels(rms_norm, X) == ["fusednorm_merged_norm_forward"]
    assert kernels(lambda x: jnp.sin(rms_norm(x)), X) == [], "our kernels have no sine, so it would take another pass"


@SLOW
def test_a_long_chain_of_layers_is_not_one_kernel():
    """That would take minutes to compile."""

    def chain(x, scale):
        for _ in range(6):
            x += nn.silu(layer_norm(x, scale))
        return x

    found = support.decided(offline.lower(training(chain), (X, X.update(shape=(1024,))), X)).decisions.kernels
    assert max(sum(value.op == "norm" for value in in_order(each.build.call.roots)) for each in found) == 3


def hard_rows(dtype):
    """Far from zero, sorted, with an outlier, constant, huge and tiny. The last one has a NaN."""
    base = normal(768, dtype="float64")
    outlier, with_nan = np.where(np.arange(768) == 5, 2e4, base), np.where(np.arange(768) == 9, np.nan, base)
    rows = [base, 1e4 + base, 100 + np.sort(base), outlier, base * 0 + 1000.1, base * 1e36, base * 1e-25, with_nan]
    return np.stack(rows).astype(jnp.dtype(dtype))


@pytest.mark.machine_code
@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=SLOW)])
@pytest.mark.parametrize(
    "kind", ["rms", "layer", *(pytest.param(each, marks=SLOW) for each in ("rms, trained", "layer, trained", "split"))]
)
def test_a_merged_layer_keeps_its_bounds_on_hard_rows(kind, dtype):
    """The neighbours are exact, so that all of the error is the norm's."""
    x, scale = hard_rows(dtype), 1 + normal(768) / 4
    sign, dy = np.sign(normal(*x.shape, dtype=dtype)), normal(*x.shape, seed=1, dtype=dtype)

    def function(x, sign):
        return (rms_norm if "rms" in kind else layer_norm)(x, scale) * sign

    if "trained" in kind:
        step = training(lambda x, keep: function(x, jnp.where(keep, 1, -1).astype(dtype)))
        (y, (dx,)), launches = machine_code.run(step, (x, sign > 0), dy, gpu=SMALL_GPU)
    else:
        types = [on_two_gpus(each, SMALL_GPU) if kind == "split" else each for each in (x, sign)]
        y, launches = machine_code.Executable(function, *types, gpu=SMALL_GPU)(x, sign)
    assert launches and len(support.merged_names(launches)) == len(launches)

    wide = x.astype(np.float64)
    mean = 0 if "rms" in kind else wide.mean(-1, keepdims=True)
    rstd = (np.square(wide - mean).mean(-1, keepdims=True) + 1e-6) ** -0.5
    xhat, v = (wide - mean) * rstd, dy.astype(np.float64) * sign.astype(np.float64) * scale
    bounds = BOUNDS[dtype] + 2e-7 * np.where(wide.std(-1) > 0, np.abs(mean * rstd).ravel(), 0)

    def assert_within_bounds(found, wanted):
        gaps, sizes = (np.linalg.norm(each[:-1], axis=-1) for each in (found.astype(np.float64) - wanted, wanted))
        assert (gaps <= bounds[:-1] * sizes).all() and np.isnan(found[-1].astype(np.float32)).all(), gaps / sizes

    assert_within_bounds(y, xhat * scale * sign.astype(np.float64))
    if "trained" in kind:
        centered = v if "rms" in kind else v - v.mean(-1, keepdims=True)
        assert_within_bounds(dx, rstd * (centered - xhat * (v * xhat).mean(-1, keepdims=True)))


def _residuals(x, scale):
    for _ in range(3):
        x += jax.lax.optimization_barrier(rms_norm(x, scale))
    return x


@SLOW
@pytest.mark.machine_code
@pytest.mark.parametrize("samples", [3, 11], ids=["fewer slabs", "more slabs"])
def test_partial_sums_are_refitted_to_those_that_the_layer_left(samples):
    def function(x, scale):
        return rms_norm(x, scale) * jax.lax.optimization_barrier(normal(40, 1, 128))

    arrays = (
        (normal(samples, 40, 1 + samples // 5, 128), normal(128)),
        normal(samples, 40, 1 + samples // 5, 128, seed=1),
    )
    program = machine_code.Executable(training(function), *arrays, gpu=SMALL_GPU)
    assert "refitted_sums" in program.compiled.as_text()
    support.assert_close(program(*arrays).results, jax.jit(training(function))(*arrays), 2e-5)


@SLOW
@pytest.mark.machine_code
def test_a_residuals_gradient_is_read_where_xla_would_add_its_terms_again():
    arrays = (normal(40, 256), normal(256)), normal(40, 256, seed=1)
    backwards = support.decided(offline.lower(training(_residuals), *arrays)).decisions.kernels
    assert max(sum(node.type.size == 40 * 256 for node in kernel.inputs.values()) for kernel in backwards) <= 3
    found, _ = machine_code.run(training(_residuals), *arrays, gpu=SMALL_GPU)
    support.assert_close(found, jax.jit(training(_residuals))(*arrays), 2e-5)


class Convolutions(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = nn.Conv(x.shape[-1], (3, 3), dtype=BF16)(nn.silu(nn.GroupNorm(32, dtype=BF16)(x)))
        return x


def _convolutions():
    x = jax.ShapeDtypeStruct((8, 128, 128, 320), BF16)
    return Convolutions().apply, jax.eval_shape(Convolutions().init, jax.random.key(0), x), x


def _outside(build):
    return lambda: (lambda model: (model.apply, *jax.eval_shape(model.init)))(build())


MODELS = {name: lambda name=name: model_table.block(name) for name in blocks.BLOCKS} | {
    "groups": _convolutions,
    "bert": _outside(lambda: others.bert(32, 512, 768, BF16)),
    "a block of a vae": _outside(lambda: others.vae_block((4, 256, 256, 128), 128, BF16)),
    "vae": _outside(others.vae_decoder),
}
TIERS = {"bert": [pytest.mark.others], "a block of a vae": [pytest.mark.others]}
TIERS["vae"] = [pytest.mark.others, pytest.mark.long]
TARGETS = dict(gpt2=0.99, llama=0.975, qwen3=0.89, gemma3=0.85, mamba2=0.78, dit=1.0, dreamer=0.76, ln_mlp=0.67)
# There `fuse` also merges a GELU's or a softmax's gradient, which is no norm's neighbour.
WITH_OTHER_MERGES = ("gpt2", "dit", "bert")


@pytest.mark.parametrize("name", [pytest.param(name, marks=TIERS.get(name, [SLOW])) for name in MODELS])
def test_the_swap_gains_what_fuse_gains_on_the_norms(name):
    """By the decisions alone. The README's figures and the random programs are compiled in full."""
    apply, *arguments = MODELS[name]()
    swapped, cotangent = model_table.with_our_layers(apply), jax.eval_shape(apply, *arguments)
    for is_trained in (False, True):

        def counted(function, is_trained=is_trained):
            step = (training(function), arguments, cotangent) if is_trained else (function, *arguments)
            return support.decided(offline.lower(*step))

        flax, ours = counted(fuse(apply)), counted(swapped)
        assert ours.after.bytes <= 1.001 * flax.before.bytes
        assert flax.after.bytes <= (TARGETS.get(name, 1) if is_trained else 1) * flax.before.bytes
        if is_trained and name in WITH_OTHER_MERGES:
            ours = counted(fuse(swapped))
        assert ours.after.bytes <= flax.after.bytes + 0.02 * flax.before.bytes
