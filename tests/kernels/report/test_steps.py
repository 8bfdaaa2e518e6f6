"""`report` on whole steps: with a gradient inside, or jitted with shardings and donation."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P, lax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax._src.cudnn.fused_attention_stablehlo import dot_product_attention as imported_by_name
from jax.sharding import NamedSharding

from fusednorm import eval_shape, fuse, report
from fusednorm.kernels import compat, offline
from fusednorm.kernels.hlo import traffic
from fusednorm.kernels.offline import attention
from fusednorm.kernels.report.figures import Counts
from tests.backends import HAS_GPU
from tests.functions import rms

pytestmark = pytest.mark.gpu_compiler
SLOW, VERSIONS = pytest.mark.slow, pytest.mark.versions
X, W = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((32768, 1024), (1024, 1024)))


def loss(w, x):
    return jnp.square(jax.nn.relu(jax.nn.standardize(x @ w))).sum()


def step_of(loss):
    return lambda w, x: w - 0.1 * jax.grad(loss)(w, x)


@VERSIONS
def test_a_jitted_step_is_reported_as_it_is():
    def jitted(devices):
        mesh = jax.sharding.Mesh(np.array(devices), "data")
        whole, rows = NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))
        return jax.jit(step_of(loss), in_shardings=(whole, rows), out_shardings=whole, donate_argnums=0)

    found = report(jitted(jax.devices("cpu")), W, X)
    own = jitted(offline.devices()).lower(W, X).compile()
    assert found.inference.before == Counts.of(traffic.count(own))
    assert found.is_step and found.training is None and found.devices == 8
    for counts in (found.inference.before, found.inference.after):
        assert (counts.collectives, counts.collective_bytes) == (1, 4 * W.size)
    assert [(norm.kind, norm.fused, norm.fused_in_inference) for norm in found.norms] == [
        ("layer_norm", compat.HAS_HOOK, compat.HAS_HOOK)
    ]
    printed = str(found)
    assert "In the step fuse gains" in printed and "their bytes" in printed and "leave the collectives out" in printed
    assert "nference" not in printed and "raining" not in printed


@SLOW
def test_donation_alone_makes_a_step_and_shardings_alone_do_not():
    def update(cache, row):
        return lax.dynamic_update_slice_in_dim(cache, row, 5, 0)

    row, mesh = X.update(shape=(8, 1024)), jax.sharding.Mesh(np.array(jax.devices("cpu")), "data")
    donating = report(jax.jit(update, donate_argnums=0), X, row)
    assert donating.is_step and donating.inference.before.bytes < X.size / 100
    sharded = report(jax.jit(jnp.tanh, in_shardings=NamedSharding(mesh, P("data"))), X)
    assert not sharded.is_step and sharded.training and sharded.inference.before.bytes == 2 * 4 * X.size / 8


@SLOW
def test_a_helper_that_donates_makes_no_step():
    helper = jax.jit(jnp.sin, donate_argnums=0)
    found = report(lambda x: helper(x).sum(), W)
    assert not found.is_step and found.training


@VERSIONS
def test_a_step_that_is_jitted_for_one_device():
    one = jax.sharding.make_single_device_sharding(jax.devices("cpu")[1])
    found = report(jax.jit(jnp.sin, in_shardings=one, out_shardings=one, donate_argnums=0), W)
    assert found.is_step and found.devices == 1 and found.inference.before.bytes == 2 * 4 * W.size


@VERSIONS
def test_compiler_options_are_refused_with_the_fix():
    with pytest.raises(ValueError, match=r"has compiler_options=\{'xla_gpu_autotune_level': 0\}.*XLA_FLAGS"):
        report(jax.jit(jnp.sin, compiler_options={"xla_gpu_autotune_level": 0}), W)


@SLOW
def test_a_step_with_fuse_in_it_is_compared_with_itself_unfused():
    plain, fused = (report(step_of(each), W, X).inference for each in (loss, fuse(loss)))
    assert (plain.before, plain.after) == (fused.before, fused.after) and plain.after.bytes < plain.before.bytes


class Block(nnx.Module):
    def __init__(self, rngs):
        self.first, self.second = nnx.LayerNorm(1024, rngs=rngs), nnx.RMSNorm(1024, rngs=rngs)
        self.linear = nnx.Linear(1024, 1024, rngs=rngs)

    def __call__(self, x):
        x = self.linear(self.first(x))
        return self.linear(self.second(x))


class Model(nnx.Module):
    def __init__(self, rngs):
        self.blocks = nnx.List([Block(rngs), Block(rngs)])

    def __call__(self, x):
        for block in self.blocks:
            x = nnx.remat(Block.__call__)(block, x)
        return x


@SLOW
def test_an_nnx_steps_norms_have_their_kinds_and_their_own_names():
    def make():
        model = Model(nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: jnp.square(model(x)).sum())(model))

    found = report(step, *nnx.eval_shape(make), X)
    assert [norm.kind for norm in found.norms] == ["layer_norm", "rms_norm"] * 2  # Those recomputed are the same ones.
    names = [norm.name for norm in found.norms]
    assert len(set(names)) == 4 and all(name.startswith("test_steps.py:") for name in names)
    assert all(norm.fused for norm in found.norms) and str(found).count("(Block.__call__) #*") == 2


@pytest.mark.parametrize("as_step", [False, True])
@SLOW
def test_the_shares_say_where_the_time_goes(as_step):
    def function(w, x):
        return lax.optimization_barrier(jnp.sin(lax.optimization_barrier(rms(lax.optimization_barrier(x @ w)))))

    found = report(*((lambda w, x: jax.vjp(function, w, x)[1](x),) if as_step else (function,)), W, X)
    shares, seconds = found.inference.shares, found.inference.before.estimated_seconds
    matmul, tensor = 2 * X.size * 1024 / (495e12 * 0.72), 4 * X.size / (3.35e12 * 0.82)
    # A step has two more matmuls, and only the sine's gradient. Its norm takes three passes forward and five back.
    wanted = (3 * matmul, 8 * tensor, 3 * tensor) if as_step else (matmul, 2 * tensor, 2 * tensor)
    found_seconds = [share * seconds for share in (shares.matmuls, shares.norms, shares.rest)]
    assert found_seconds == pytest.approx(wanted, rel=0.06) and "L2" not in str(found)


@SLOW
def test_it_says_when_the_cache_may_hide_the_gain():
    assert "fit in the GPU's L2 cache" in str(report(loss, W, X.update(shape=(4608, 1024))))


@SLOW
def test_under_scan_the_cache_need_only_hold_one_layers_arrays():
    def layers(ws, x):
        return lax.scan(lambda h, w: (jax.nn.standardize(h @ w), None), x, ws)[0].sum()

    shares = report(jax.grad(layers), W.update(shape=(8, *W.shape)), X.update(shape=(4608, 1024))).inference.shares
    assert shares.norms_in_cache == pytest.approx(shares.norms) and shares.norms > 0


Q = jax.ShapeDtypeStruct((2, 128, 4, 64), "bfloat16")


@VERSIONS
@SLOW
@pytest.mark.parametrize(("layout", "statistics"), [("BTNH", (2, 4, 128)), ("BNTH", (2, 128, 4))])
def test_jaxs_inner_cudnn_attention_has_a_stand_in(layout, statistics):
    def attend(q):
        options = {"mask_type": cudnn.MaskType.CAUSAL, "qkv_layout": layout, "return_residual": True}
        y, found = cudnn.dot_product_attention(q, q, q, **options)
        assert (y.shape, found.shape) == (q.shape, statistics)
        return y

    assert report(attend, Q).assumptions[0] == attention.ASSUMPTION and cudnn.dot_product_attention is imported_by_name


@VERSIONS
def test_where_it_cannot_stand_in_it_says_what_to_do():
    with pytest.raises(ValueError, match=r"imported by name.*Call it as jax\.nn\.dot_product_attention"):
        report(lambda q: imported_by_name(q, q, q), Q)


@VERSIONS
@pytest.mark.skipif(HAS_GPU, reason="cuDNN is here")
def test_shapes_of_a_model_with_cudnns_attention():
    def init(q):
        return jax.nn.dot_product_attention(q, q, q, implementation="cudnn")

    with pytest.raises((RuntimeError, SystemError)) as caught:
        jax.eval_shape(init, Q)
    assert "fusednorm.eval_shape" in " ".join(caught.value.__notes__) and eval_shape(init, Q).shape == Q.shape
