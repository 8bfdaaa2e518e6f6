"""Under `fuse` a function sees the arguments that it was given, and its results and changes reach the caller."""

import collections
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, struct
from flax.core import FrozenDict

from fusednorm import fuse
from tests.functions import INTERPRETED, assert_close, merged, normal, rms
from tests.kernels.fuse.support import MARKS

pytestmark = MARKS
X = normal(2, 16)
fused = functools.partial(fuse, **INTERPRETED)
Pair = collections.namedtuple("Pair", "layers other")


@struct.dataclass
class Record:
    layers: dict


class Holder(nnx.Module):
    def __init__(self, layers):
        self.layers = nnx.data(layers)


# How to wrap a dict, and how to find it again.
CONTAINERS = {
    "dict": (dict, lambda tree: tree),
    "defaultdict": (functools.partial(collections.defaultdict, list), lambda tree: tree),
    "FrozenDict": (FrozenDict, lambda tree: tree),
    "in a FrozenDict": (lambda layers: FrozenDict(z=layers, a=1), lambda tree: tree["z"]),
    "in a namedtuple": (lambda layers: Pair(layers, None), lambda tree: tree.layers),
    "in a dataclass": (Record, lambda tree: tree.layers),
    "nnx.Dict": (nnx.Dict, lambda tree: tree),
    "nnx.State": (nnx.State, lambda tree: tree),
    "in a module": (Holder, lambda tree: tree.layers),
    "in a variable": (nnx.Variable, lambda tree: tree.get_raw_value()),
}


@pytest.mark.parametrize(("wrap", "find"), CONTAINERS.values(), ids=CONTAINERS)
def test_keys_keep_their_order_in_arguments_and_results(wrap, find):
    def function(tree, x):
        found = {}
        for name, w in find(tree).items():
            found[name] = x = rms(x) @ w
        return wrap(found)

    tree = wrap({name: jnp.asarray(normal(16, 16, seed=i)) for i, name in enumerate(("stem", "body", "head"))})
    want, on_the_cpu = find(function(tree, X)), fuse(function)
    for call in (fused(function), on_the_cpu, on_the_cpu):
        got = find(call(tree, X))
        assert list(got) == list(find(tree)) == ["stem", "body", "head"]
        assert_close(got["head"], want["head"])


class Tied(nnx.Module):
    def __init__(self):
        self.second = self.first = nnx.Param(jnp.ones(16))
        self.count = jnp.zeros(())
        self.seen, self.table = nnx.data([]), nnx.Dict(z=nnx.Param(jnp.ones(2)), a=nnx.Param(jnp.ones(2)))


def untie(model, y):
    model.second = nnx.Param(y[0])


def tie(model, y):
    model.table["a"] = model.table["z"]
    model.table["z"][...] += y[0, :2]


def tie_new_ones(model, y):
    model.third = model.fourth = nnx.Param(y[0])


CHANGES = {
    "untying": untie,
    "tying": tie,
    "tying new ones": tie_new_ones,
    "appending": lambda model, y: model.seen.append(y),
    "a new key": lambda model, y: model.table.update(m=nnx.BatchStat(y)),
    "becoming static": lambda model, y: setattr(model, "count", nnx.static(3)),
    "metadata": lambda model, y: model.first.set_metadata(note="frozen"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_an_nnx_graph_is_as_without_fuse(change):
    def after(wrap):
        model = Tied()
        first, table = model.first, model.table
        wrap(lambda model, x: change(model, rms(x, model.first[...])))(model, X)
        assert model.first is first and model.table is table
        return model

    got, want = after(fused), after(lambda function: function)
    assert jax.tree.structure(nnx.state(want)) != jax.tree.structure(nnx.state(Tied()))
    assert_close(nnx.state(got), nnx.state(want))
    assert nnx.find_duplicates(got) == nnx.find_duplicates(want)
    assert list(got.table)[:2] == ["z", "a"]


def test_an_array_that_is_set_as_a_new_attribute_survives():
    model = Tied()
    fused(lambda model, x: setattr(model, "last", rms(x)))(model, X)
    assert_close(model.last, rms(X))


def test_a_dict_that_is_only_reordered_stays_so():
    model = Holder({"z": jnp.ones(2), "a": jnp.ones(2)})
    fused(lambda model, x: (model.layers.update(z=model.layers.pop("z")), rms(x)))(model, X)
    assert list(model.layers) == ["a", "z"]


def test_a_returned_nnx_argument_is_the_argument_and_can_still_be_changed():
    model = Tied()

    def loss(x):
        y, same = fused(lambda model, x: (rms(x, model.first[...]), model))(model, x)
        assert same is model
        return y.var()

    jax.grad(loss)(X)
    model.calls = 1


def test_a_change_leaves_the_rest_alone_even_if_an_outer_transform_owns_it():
    inner = Tied()

    def function(outer, x):
        outer.last = y = rms(x, outer.layers["inner"].first[...])
        return y, Holder([outer.layers["inner"]])

    def loss(x):
        outer = Holder({"inner": inner})
        layers, (y, new) = outer.layers, fused(function)(outer, x)
        assert outer.layers is layers and new.layers[0] is inner
        return (y * outer.last).var()

    assert_close(jax.grad(loss)(X), jax.grad(lambda x: (rms(x) ** 2).var())(X), 1e-4)
    inner.calls = 1


def test_a_fused_nnx_model_needs_nothing_of_its_class():
    registry = []

    class Registered(nnx.Module):
        def __init_subclass__(cls, *, name):
            super().__init_subclass__()
            registry.append(name)

    class Model(Registered, name="model"):
        __hash__ = None  # As a dataclass's.

        def __call__(self, x):
            return rms(x)

    assert_close(jax.jit(fused(Model()))(X), rms(X))
    assert registry == ["model"]


def test_eager_results_have_their_own_buffers():
    def function(x):
        y = jax.nn.standardize(x)
        return y, jnp.zeros_like(x), jnp.zeros_like(x), jax.nn.standardize(x), x + 1, x + 1, x.copy()

    x = jnp.asarray(X)
    results = fused(function)(x)
    assert len({array.unsafe_buffer_pointer() for array in (*results, x)}) == len(results) + 1


def nnx_model():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(16, 16, rngs=rngs), nnx.LayerNorm(16, rngs=rngs), nnx.Linear(16, 4, rngs=rngs))


@pytest.mark.slow
@pytest.mark.versions
def test_a_fused_nnx_model_trains_and_shares_its_state_with_the_original():
    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model(X).var())(model))

    original, want = nnx_model(), nnx_model()
    got = fused(original)
    for model in (got, want):
        step(model, nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param))
    assert isinstance(got, nnx.Sequential)
    assert not np.allclose(want(X), nnx_model()(X), atol=1e-3)
    for model in (got, original, pickle.loads(pickle.dumps(got)), nnx.clone(got)):
        assert_close(nnx.state(model), nnx.state(want))
    assert_close(merged(got, X), want(X))


@struct.dataclass
class Layer:
    """A model that is a pytree, as Equinox's are."""

    scale: jax.Array

    def __call__(self, x):
        return jnp.tanh(rms(x, self.scale))


def test_a_fused_pytree_model_trains():
    model = Layer(normal(16))
    got, want = (jax.jit(jax.grad(lambda model: model(X).var()))(each) for each in (fused(model), model))
    assert_close(got.scale, want.scale)
    assert [path for path, _ in jax.tree.leaves_with_path(got)] == [path for path, _ in jax.tree.leaves_with_path(want)]
    assert_close(merged(lambda model: model(X), pickle.loads(pickle.dumps(fused(model)))), model(X))
