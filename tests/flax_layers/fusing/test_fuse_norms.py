import concurrent.futures
import copy
import logging
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from fusednorm import fuse_norms
from fusednorm.flax_layers import nnx as fused_nnx
from tests.flax_layers.support import (
    around_one,
    assert_close,
    assert_identical,
    count_norms,
    fused_specs,
    normal,
    with_gradients,
)

pytestmark = pytest.mark.filterwarnings("error:fuse_norms swapped no layers")
X = normal((4, 8))
KEY = jax.random.key(0)
NONE_SWAPPED = "fuse_norms swapped no layers in Sequential"


def fused(count):
    return {"fused": count, "flax": 0}


def unfused(count):
    return {"fused": 0, "flax": count}


def abstract_variables(model, **keywords):
    return jax.eval_shape(lambda: model.init(KEY, X, **keywords))


def norms_in(model):
    return count_norms(model.apply, abstract_variables(model), X)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = x + nn.Dense(8)(nn.LayerNorm(epsilon=0.1, scale_init=around_one, bias_init=around_one)(x))
        return nn.RMSNorm(scale_init=around_one)(x)

    def step(self, x, _):
        return self(x), None


class Coder(nn.Module):
    head: nn.Module

    def setup(self):
        self.blocks = [Block(), Block()]
        self.norm = nn.LayerNorm()
        self.embed = nn.Dense(8)

    def encode(self, x):
        return self.blocks[1](self.blocks[0](x))

    def project(self, x):
        return self.embed(x)

    def __call__(self, x):
        return self.head(self.norm(self.encode(self.project(x))))


CODER = Coder(nn.Sequential([Block()]))


@pytest.mark.slow
def test_linen_keeps_parameters_values_and_gradients():
    model = fuse_norms(CODER)
    variables = CODER.init(KEY, X)
    assert isinstance(model, Coder)
    assert_identical(model.init(KEY, X), variables)
    assert_close(with_gradients(model.apply)(variables, X), with_gradients(CODER.apply)(variables, X))
    assert (norms_in(model), norms_in(CODER)) == (fused(7), unfused(7))


WAYS_IN = {
    "method by name": (4, lambda model, v: model.apply(v, X, method="encode")),
    "method of the fused model": (4, lambda model, v: model.apply(v, X, method=model.encode)),
    "method of the original class": (4, lambda model, v: model.apply(v, X, method=Coder.encode)),
    "function": (1, lambda model, v: model.apply(v, X, method=lambda self, x: self.norm(x))),
    "nn.apply": (1, lambda model, v: nn.apply(lambda self: self.norm(X), model)(v)),
    "bound method": (4, lambda model, v: model.bind(v).encode(X)),
    "bound norm": (1, lambda model, v: model.bind(v).norm(X)),
    "bound list": (2, lambda model, v: model.bind(v).blocks[1](X)),
    "bound field": (2, lambda model, v: model.bind(v).head.layers[0](X)),
    "clone": (7, lambda model, v: model.clone().apply(v, X)),
    "deep copy": (7, lambda model, v: copy.deepcopy(model).apply(v, X)),
    "pickle": (7, lambda model, v: pickle.loads(pickle.dumps(model)).apply(v, X)),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_linen_from_any_method(way):
    count, run = WAYS_IN[way]
    variables = abstract_variables(CODER)
    assert count_norms(lambda v: run(fuse_norms(CODER), v), variables) == fused(count)
    assert count_norms(lambda v: run(CODER, v), variables) == unfused(count)


def test_linen_method_with_its_own_name_scope():
    class Model(nn.Module):
        @nn.compact_name_scope
        def encode(self, x):
            return Block()(x)

    variables = abstract_variables(Model(), method="encode")
    assert count_norms(lambda v: fuse_norms(Model()).bind(v).encode(X), variables) == fused(2)


def test_linen_model_that_is_already_bound():
    def both(variables):
        bound = CODER.bind(variables)
        return bound(X), fuse_norms(bound)(X), bound.encode(X)

    assert count_norms(both, abstract_variables(CODER)) == {"fused": 7, "flax": 11}


@pytest.mark.parametrize("style", ["compact", "setup", "field"])
def test_linen_part_of_a_model(style):
    def parent(convert):
        class Compact(nn.Module):
            @nn.compact
            def __call__(self, x):
                return Block()(convert(Block())(x))

        class Setup(nn.Module):
            def setup(self):
                self.first, self.second = convert(Block()), Block()

            def __call__(self, x):
                return self.second(self.first(x))

        return {"compact": Compact(), "setup": Setup(), "field": nn.Sequential([convert(Block()), Block()])}[style]

    assert_identical(parent(fuse_norms).init(KEY, X), parent(lambda block: block).init(KEY, X))
    assert norms_in(parent(fuse_norms)) == {"fused": 2, "flax": 2}


def scanned():
    stack = nn.scan(
        nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=3, methods=["step"]
    )

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return stack().step(x, None)[0]

    return Model()


def jitted_method():
    class Model(nn.Module):
        @nn.jit
        @nn.compact
        def __call__(self, x):
            return Block()(x)

    return Model()


# Each makes new classes, and so starts with empty caches.
TRANSFORMED = {
    "scan": scanned,
    "remat": lambda: nn.Sequential([nn.remat(Block)()]),
    "jit": lambda: nn.Sequential([nn.jit(Block)()]),
    "jit of the norms": lambda: nn.Sequential([nn.jit(nn.LayerNorm)(), nn.jit(nn.RMSNorm)()]),
    "jit of the model": lambda: nn.jit(Block)(),
    "jit of a method": jitted_method,
}


@pytest.mark.parametrize("fused_first", [False, True])
@pytest.mark.parametrize("name", TRANSFORMED)
def test_linen_under_transforms_in_either_order(name, fused_first):
    original = TRANSFORMED[name]()
    runs = [(original, unfused(2)), (fuse_norms(original), fused(2))]
    for model, expected in (runs[::-1] if fused_first else runs) * 2:
        assert norms_in(model) == expected
    assert abstract_variables(fuse_norms(original)) == abstract_variables(original)


@pytest.mark.slow
def test_linen_scan_gives_the_same_gradients():
    original = scanned()
    variables = jax.jit(original.init)(KEY, X)
    assert_close(*(with_gradients(model.apply)(variables, X) for model in (fuse_norms(original), original)))


def test_options_reach_the_layers_and_the_jit_cache_key():
    original = TRANSFORMED["jit"]()
    variables = abstract_variables(original)
    for promote in (True, False):
        options = {"promote_stats": promote, "implementation": "triton", "interpret": True}
        specs = fused_specs(fuse_norms(original, round_before_scale=True, **options).apply, variables, X)
        assert [{name: getattr(spec, name) for name in options} for spec in specs] == [options] * 2
        assert [(spec.center, spec.round_before_scale) for spec in specs] == [(True, False), (False, True)]


def test_linen_models_as_static_arguments():
    assert fuse_norms(Block()) == fuse_norms(Block()) == fuse_norms(fuse_norms(Block(), interpret=True))
    assert len({Block(), fuse_norms(Block()), fuse_norms(Block()), fuse_norms(Block(), promote_stats=False)}) == 3


def test_nothing_leaks_to_other_threads_or_past_an_error():
    def look_then_fail(_):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            assert pool.submit(norms_in, Block()).result() == unfused(2)
        raise KeyError

    with pytest.raises(KeyError):
        fuse_norms(Block()).apply({}, method=look_then_fail)
    assert norms_in(Block()) == unfused(2)


@pytest.mark.slow
def test_linen_masks_intermediates_and_interceptors_still_work():
    def double_norms(proceed, args, kwargs, context):
        result = proceed(*args, **kwargs)
        return 2 * result if isinstance(context.module, nn.RMSNorm) and context.method_name == "__call__" else result

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.RMSNorm()(nn.LayerNorm()(x, mask=jnp.arange(8) > 1))
            with nn.intercept_methods(double_norms):
                return nn.RMSNorm()(x)

    def run(model):
        with nn.intercept_methods(double_norms):
            return jax.jit(lambda: model.init_with_output(KEY, X, capture_intermediates=True))()

    assert_close(run(fuse_norms(Model())), run(Model()))


class LinenOwnCall(nn.LayerNorm):
    def __call__(self, x):
        return -super().__call__(x)


class LinenOwnDefault(nn.LayerNorm):
    epsilon: float = 0.25


class NnxOwnCall(nnx.LayerNorm):
    def __call__(self, x):
        return -super().__call__(x)


class NnxOwnDefault(nnx.LayerNorm):
    def __init__(self, rngs):
        super().__init__(8, epsilon=0.25, rngs=rngs)


def test_linen_subclass_is_swapped_unless_it_overrides_call():
    model = fuse_norms(nn.Sequential([LinenOwnCall(), LinenOwnDefault()]))
    assert norms_in(model) == {"fused": 1, "flax": 1}
    assert [spec.epsilon for spec in fused_specs(model.apply, abstract_variables(model), X)] == [0.25]


def test_nnx_subclass_is_swapped_unless_it_overrides_call():
    model = fuse_norms(nnx.Sequential(NnxOwnCall(8, rngs=nnx.Rngs(0)), NnxOwnDefault(nnx.Rngs(0))))
    assert type(model.layers[0]) is NnxOwnCall and isinstance(model.layers[1], NnxOwnDefault)
    assert count_norms(model, X) == {"fused": 1, "flax": 1}
    assert [spec.epsilon for spec in fused_specs(pickle.loads(pickle.dumps(model.layers[1])), X)] == [0.25]


class NnxModel(nnx.Module):
    def __init__(self, rngs):
        def block(key):
            rngs = nnx.Rngs(key)
            return nnx.Sequential(nnx.RMSNorm(8, scale_init=around_one, rngs=rngs), nnx.Linear(8, 8, rngs=rngs))

        self.stack = nnx.vmap(block)(jax.random.split(rngs.params(), 3))
        self.first = nnx.LayerNorm(8, scale_init=around_one, scale_metadata={"decay": False}, rngs=rngs)
        self.tied = nnx.Dict(again=self.first)

    def __call__(self, x):
        add_block = nnx.remat(lambda block, x: x + block(x))
        x = nnx.scan(add_block, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(self.stack, self.first(x))
        return self.tied["again"](x)


def nnx_gradients(model):
    graph, state = nnx.split(model)
    return with_gradients(lambda state, x: nnx.merge(graph, state)(x))(state, X)


@pytest.mark.slow
def test_nnx_keeps_state_values_and_gradients():
    original = NnxModel(nnx.Rngs(0))
    model = fuse_norms(original)
    assert type(model.first) is fused_nnx.FusedLayerNorm and model.tied["again"] is model.first
    assert_identical(nnx.state(model), nnx.state(original))
    assert_close(nnx_gradients(model), nnx_gradients(original))
    model.first.scale[...] = jnp.zeros(8)
    assert original.first.scale[...].all()


@pytest.mark.parametrize("fused_first", [False, True])
def test_nnx_under_jit_in_either_order(fused_first):
    call = nnx.jit(lambda model, x: model(x))
    original = NnxModel(nnx.Rngs(0))
    runs = [(original, unfused(3)), (fuse_norms(original), fused(3))]
    for model, expected in runs[::-1] if fused_first else runs:
        graph, state = nnx.split(model)
        assert count_norms(lambda state, graph=graph: call(nnx.merge(graph, state), X), state) == expected


def test_nnx_layer_becomes_one_built_with_the_options():
    options = {"promote_stats": False, "implementation": "xla", "interpret": True, "round_before_scale": True}
    swapped = fuse_norms(nnx.RMSNorm(8, rngs=nnx.Rngs(0)), **options)
    assert nnx.graphdef(swapped) == nnx.graphdef(fused_nnx.FusedRMSNorm(8, rngs=nnx.Rngs(0), **options))


def test_logs_how_many_layers_it_swapped(caplog):
    def messages():
        return [message for message in caplog.messages if message.startswith("fuse_norms")]

    caplog.set_level(logging.INFO, "fusednorm")
    model = fuse_norms(CODER)
    assert messages() == []
    abstract_variables(model)
    fuse_norms(NnxModel(nnx.Rngs(0)))
    assert messages() == [
        f"fuse_norms: swapped {what}" for what in ("7 norm layers in Coder", "2 norm layers in NnxModel")
    ]


def test_warns_if_it_swapped_none():
    abstract_variables(fuse_norms(nn.Sequential([nn.LayerNorm()]), implementation="xla"))  # The same class, with one.
    linen = fuse_norms(nn.Sequential([nn.Dense(8), LinenOwnCall()]), implementation="xla")
    with pytest.warns(UserWarning, match=NONE_SWAPPED):
        abstract_variables(linen)
    with pytest.warns(UserWarning, match=NONE_SWAPPED) as caught:
        fuse_norms(nnx.Sequential(nnx.Linear(8, 8, rngs=nnx.Rngs(0))))
    assert [warning.filename for warning in caught] == [__file__]


def test_no_warning_for_a_method_without_norms():
    model = fuse_norms(CODER)
    variables = abstract_variables(model)
    assert count_norms(lambda v: model.apply(v, X, method="project"), variables) == fused(0)
    assert count_norms(lambda v: fuse_norms(CODER).bind(v).embed(X), variables) == fused(0)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Block, {}, "must be an instance.*the class Block"),
        ({"params": {}}, {}, "must be an instance.*a dict"),
        (Block(), {"scale_offset": 1.0}, "takes the options promote_stats.*but got scale_offset"),
        (Block(), {"implementation": "cuda"}, "implementation must be one of"),
    ],
)
def test_bad_arguments(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fuse_norms(model, **options)
