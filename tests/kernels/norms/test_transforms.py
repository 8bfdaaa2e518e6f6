"""Every JAX transform gives what it gives on the plain formula."""

import functools
import random

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.ad_checkpoint import checkpoint_name

from fusednorm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from fusednorm.kernels.backends import UnsupportedError
from tests.backends import GENERAL, TRITON, on, over
from tests.compiling import folded
from tests.covers import SLOW, VERSIONS, slow
from tests.transforms import NORMS, TRANSFORMS, arguments, assert_close, cubic_loss

# Between them they use each rule of the primitives: derivatives of either order, transposes and batching.
QUICK = ("jvp", "reverse over reverse", "vmap over x's last axis", "per-example gradients of an ensemble")


@pytest.mark.parametrize(
    ("backend", "norm", "transform"),
    [
        *on("triton", *(("layer_norm", name) for name in QUICK)),
        *on("triton", *(("layer_norm", name) for name in TRANSFORMS if name not in QUICK), marks=SLOW),
        *on("triton", ("add_rms_norm", "grad")),
        *on(
            "triton",
            ("add_rms_norm", "jvp"),
            ("add_rms_norm", "transposed vjp"),
            ("add_rms_norm", "reverse over reverse"),
            ("add_rms_norm", "vmap over x's second axis"),
            marks=SLOW,
        ),
        *on("reference", ("layer_norm", "gradient of an ensemble")),
        *on("reference", ("layer_norm", "third derivative"), ("add_rms_norm", "linearize"), marks=SLOW),
    ],
)
def test_transform(backend, norm, transform):
    ours, formula = NORMS[norm]
    got = jax.jit(TRANSFORMS[transform](lambda *args: ours(*args, **backend)))(*arguments())
    assert_close(got, folded(TRANSFORMS[transform](formula), *arguments()))


@pytest.mark.parametrize(
    ("backend", "transform"),
    [
        *on("triton", "per-example gradients", "remat", marks=VERSIONS),
        *on("triton pallas", "gradient of an ensemble", marks=SLOW),
        *on("reference pallas", "scan", marks=SLOW),
    ],
)
def test_transform_on_every_back_end(backend, transform):
    ours, formula = NORMS["add_rms_norm"]
    got = jax.jit(TRANSFORMS[transform](lambda *args: ours(*args, **backend)))(*arguments(128))
    assert_close(got, folded(TRANSFORMS[transform](formula), *arguments(128)))


@over(GENERAL, slow="reference triton")
def test_eager_and_disable_jit(backend):
    ours, formula = NORMS["layer_norm"]
    want = folded(TRANSFORMS["grad"](formula), *arguments())
    assert_close(TRANSFORMS["grad"](lambda *args: ours(*args, **backend))(*arguments()), want)
    with jax.disable_jit():
        assert_close(TRANSFORMS["grad"](lambda *args: ours(*args, **backend))(*arguments()), want)


@over(GENERAL, slow="reference")
def test_donated_buffers(backend):
    ours, formula = NORMS["layer_norm"]
    x, scale, bias = map(jnp.array, arguments())
    got = jax.jit(lambda x: x + ours(x, scale, bias, **backend), donate_argnums=0)(x)
    assert x.is_deleted()
    assert_close(got, arguments()[0] + formula(*arguments()))


@pytest.mark.parametrize(
    ("backend", "dtype"), [*on("reference", jnp.float16, marks=SLOW), *on("triton", jnp.bfloat16, marks=SLOW)]
)
def test_strict_promotion(backend, dtype):
    x, scale, bias = arguments()

    def loss(x, scale, bias):
        y, total = add_layer_norm(x, x.astype(jnp.float32), scale, bias, scale_offset=1.0, **backend)
        z = rms_norm(y, scale, promote_stats=False, round_before_scale=True, **backend)
        return cubic_loss(z.astype(jnp.float32) + total)

    def everything():
        args = (x.astype(dtype), scale, bias)
        return jax.jit(lambda *args: jax.jvp(jax.grad(loss, (0, 1, 2)), args, args))(*args)

    want = everything()
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        jax.tree.map(np.testing.assert_array_equal, everything(), want)


def test_eval_shape_runs_nothing():
    x = jax.ShapeDtypeStruct((2**20, 2**16), jnp.bfloat16)
    y, total = jax.eval_shape(lambda x: add_rms_norm(x, x, residual_dtype=jnp.float32, implementation="triton"), x)
    assert (y.shape, y.dtype, total.shape, total.dtype) == (x.shape, jnp.bfloat16, x.shape, jnp.float32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "promote_stats"), [pytest.param("b, t, n", True, marks=VERSIONS), ("b, t, 16", False), ("b, t, n", False)]
)
def test_export_with_symbolic_shapes(shape, promote_stats):
    shape = export.symbolic_shape(shape)
    x, scale, bias = arguments()
    x = x.astype(jnp.bfloat16)
    step = jax.jit(TRANSFORMS["grad"](lambda *args: layer_norm(*args, dtype="float32", promote_stats=promote_stats)))
    parameter = jax.ShapeDtypeStruct(shape[-1:], jnp.float32)
    exported = export.export(step, platforms=["cpu", "cuda"])(
        jax.ShapeDtypeStruct(shape, x.dtype), parameter, parameter
    )
    assert "custom_call" not in exported.mlir_module().replace("custom_call @shape_assertion", "")
    assert_close(exported.call(x, scale, bias), step(x, scale, bias), 1e-2)


def test_export_refuses_a_forced_kernel():
    with pytest.raises(UnsupportedError, match="exported"):
        export.export(jax.jit(lambda x: rms_norm(x, implementation="triton")), platforms=["cuda"])(jnp.ones((2, 8)))


@pytest.mark.parametrize("add", [False, True])
def test_the_backward_keeps_only_what_was_normalized_and_the_scale(add):
    x, scale, bias = arguments()
    x = x.astype(jnp.bfloat16)
    norm = (lambda x, *rest: add_layer_norm(x, 2 * x, *rest)) if add else layer_norm
    _, pull = jax.vjp(norm, x, scale, bias)
    assert sorted(kept.nbytes for kept in jax.tree.leaves(pull) if kept.ndim) == [scale.nbytes, x.nbytes]


def test_a_remat_policy_can_save_the_result(caplog):
    def loss(x):
        return cubic_loss(checkpoint_name(layer_norm(x, **TRITON), "normalized"))

    def forwards(policy):
        return str(jax.make_jaxpr(jax.grad(jax.remat(loss, policy=policy)))(arguments()[0])).count("fusednorm_forward")

    assert forwards(jax.checkpoint_policies.save_only_these_names("normalized")) == 1
    assert forwards(jax.checkpoint_policies.nothing_saveable) == 2


@over(GENERAL, slow="reference triton")
def test_more_mapped_scales_than_a_cuda_grids_second_axis_holds(backend):
    scales = jax.random.normal(jax.random.key(0), (70_000, 8))
    x = jnp.arange(8.0)
    step = jax.vmap(jax.value_and_grad(lambda scale: cubic_loss(x * lax.rsqrt((x * x).mean() + 1e-6) * scale)))
    ours = jax.vmap(jax.value_and_grad(lambda scale: cubic_loss(rms_norm(x, scale, **backend))))
    assert_close(jax.jit(ours)(scales), jax.jit(step)(scales))


@pytest.mark.parametrize(
    ("backend", "epsilon"),
    [*on("reference triton", np.float64(1e-5)), *on("reference", 1e-6, np.float32(1e-4), marks=SLOW)],
)
def test_x64_widens_nothing(backend, x64, epsilon):
    x, scale, bias = arguments()

    def step(*args):
        y, pull = jax.vjp(lambda *args: layer_norm(*args, epsilon=epsilon, scale_offset=epsilon, **backend), *args)
        return y, *pull(y)

    args = x.astype(jnp.bfloat16), scale, bias.astype(jnp.float16)
    assert [value.dtype for value in step(*args)] == ["bfloat16", "bfloat16", "float32", "float16"]
    assert "f64" not in jax.jit(step).lower(*args).as_text()


@pytest.mark.slow
def test_a_traced_epsilon_works_as_in_flax():
    x = arguments()[0]
    got = jax.value_and_grad(lambda epsilon: cubic_loss(layer_norm(x, epsilon=epsilon)))(0.1)
    flax = jax.value_and_grad(lambda e: cubic_loss(nn.LayerNorm(e, use_bias=False, use_scale=False).apply({}, x)))
    assert_close(got, flax(0.1))


@over(GENERAL, slow="reference triton")
def test_while_loop(backend):
    ours, formula = NORMS["layer_norm"]

    def repeat(norm, x, scale, bias):
        return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, norm(c[1], scale, bias)), (0, x))[1]

    def differentiate(norm):
        return jax.jvp(lambda *args: repeat(norm, *args), arguments(), arguments())

    assert_close(differentiate(lambda *args: ours(*args, **backend)), differentiate(formula))


def mapped_shapes(rng):
    """Shapes for x, the residual, the scale, the bias and both cotangents, under one or two random `vmap`s."""
    shape = [rng.choice([1, 2, 5]) for _ in range(rng.choice([1, 2, 3]))]
    axis = rng.randrange(len(shape))
    shape[axis] = rng.choice([17, 40])
    scale, bias = ([size if i == axis or rng.random() < 0.4 else 1 for i, size in enumerate(shape)] for _ in range(2))
    shapes, levels = [list(s) for s in (shape, shape, scale, bias, shape, shape)], []
    for _ in range(rng.choice([1, 2])):
        size = rng.choice([1, 3, 4])
        in_axes = [rng.choice([None, None, 0, len(s), rng.randint(0, len(s))]) for s in shapes]
        if in_axes.count(None) == len(in_axes):
            in_axes[0] = 0
        for s, position in zip(shapes, in_axes, strict=True):
            if position is not None:
                s.insert(position, size)
        levels.append(tuple(in_axes))
    return shapes, axis, levels


@pytest.mark.parametrize("seed", [0, 1, *map(slow, range(2, 7))])
def test_any_operands_mapped_along_any_axes(seed):
    shapes, axis, levels = mapped_shapes(random.Random(seed))
    arrays = [np.random.default_rng(i).standard_normal(shape, np.float32) for i, shape in enumerate(shapes)]

    def formula(x, residual, scale, bias):
        return jax.nn.standardize(x + residual, axis, epsilon=1e-6) * scale + bias, x + residual

    def mapped(norm):
        def step(*arrays):
            outputs, pull = jax.vjp(norm, *arrays[:4])
            return outputs, pull(arrays[4:])

        return jax.jit(functools.reduce(jax.vmap, levels, step))(*arrays)

    assert_close(mapped(functools.partial(add_layer_norm, axis=axis, **TRITON)), mapped(formula))


@pytest.mark.slow
@pytest.mark.parametrize("scale_axis", [0, None])
def test_a_shared_cotangent_under_vmap_over_the_last_axis(scale_axis):
    x, scale, bias = arguments()

    def gradients(norm):
        step = jax.grad(lambda *args: (norm(*args) * bias).sum(), (0, 1, 2))
        scales = scale if scale_axis is None else x[:, 0]
        return jax.jit(jax.vmap(step, (1, scale_axis, None)))(x[:, 1].T, scales, bias)

    assert_close(gradients(functools.partial(layer_norm, **TRITON)), gradients(NORMS["layer_norm"][1]))
