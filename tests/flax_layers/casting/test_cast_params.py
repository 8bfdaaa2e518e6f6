import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, traverse_util
from flax.core import FrozenDict
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from fusednorm import cast_params

ONES = np.ones(4, np.float32)


def dtypes(tree):
    return jax.tree.map(lambda leaf: leaf.dtype.name, tree)


def kept(tree):
    """The paths that a cast to bf16 leaves in f32."""
    flat = traverse_util.flatten_dict(cast_params(tree, jnp.bfloat16), sep=" ")
    return {path for path, leaf in flat.items() if leaf.dtype == np.float32}


def tree_of(*paths):
    return traverse_util.unflatten_dict(dict.fromkeys(paths, ONES), sep=" ")


@pytest.mark.parametrize(
    "path",
    [
        "h 0 ln_1 weight",
        "transformer ln_f weight",
        "layers 3 input_layernorm weight",
        "attn q_norm weight",
        "embeddings LayerNorm gamma",
        "RMSNorm_0 weight",
        "norms 1 weight",
        "layer1 bn2 running_var",
        "attention_norm kernel",
        "block final_norm_weight",
        "model.layers.0.post_attention_layernorm.weight",
        "transformer/layer_norm offset",
    ],
)
def test_norms_by_name(path):
    assert kept(tree_of(path)) == {path}


@pytest.mark.parametrize(
    "path",
    [
        "PreNorm_0 Dense_0 kernel",
        "norm1 linear weight",
        "adaLN_modulation 1 weight",
        "normal_head kernel",
        "PreNormBlock_0 position",
        "alignment weight",
        "embed embedding",
        "h.0.ln_1.fc.weight",
    ],
)
def test_names_that_only_resemble_a_norm(path):
    assert kept(tree_of(path)) == set()


def test_norms_by_their_leaves():
    norms = {"params pre scale", "params pre bias", "batch_stats pre mean", "batch_stats pre var", "out.scale"}
    others = ("params fc kernel", "params fc bias", "params q weight", "params q scale", "v.weight", "v.bias")
    assert kept(tree_of(*norms, *others)) == norms


def test_rank_plays_no_part():
    stacked = np.ones((2, 4), np.float32)
    tree = {"scanned": {"scale": stacked}, "fc": {"kernel": ONES, "bias": ONES}}
    assert kept(tree) == {"scanned scale"}


@pytest.mark.parametrize(
    ("own", "target", "expected"),
    [
        ("float32", "bfloat16", "float32"),
        ("bfloat16", "bfloat16", "bfloat16"),
        ("bfloat16", "float32", "float32"),
        ("bfloat16", "float16", "float32"),
        ("float32", "float64", "float64"),
        ("float64", "float32", "float64"),
        ("float32", "float8_e4m3fn", "float32"),
    ],
)
def test_norms_are_never_narrowed(x64, own, target, expected):
    tree = {"ln": {"weight": jnp.ones(4, own)}, "fc": {"weight": jnp.ones(4, own)}}
    with jax.numpy_dtype_promotion("strict"):
        assert dtypes(cast_params(tree, target)) == {"ln": {"weight": expected}, "fc": {"weight": target}}
    assert set(jax.tree.leaves(dtypes(cast_params(tree, target, keep_norms=False)))) == {target}


def test_only_floating_arrays_change():
    others = {"step": jnp.int32(3), "key": jax.random.key(0), "mask": ONES > 0, "z": ONES * 1j, "rate": 0.1, "id": "a"}
    values = np.array([0.1, -3.0, 1e-3], np.float32)
    tree = others | {"host": values, "device": jnp.asarray(values), "abstract": jax.ShapeDtypeStruct((3,), "float32")}
    result = cast_params(FrozenDict(tree), jnp.float16)
    assert isinstance(result, FrozenDict)
    assert all(result[name] is value for name, value in others.items())
    assert isinstance(result["host"], np.ndarray) and isinstance(result["device"], jax.Array)
    for name in ("host", "device"):
        np.testing.assert_array_equal(result[name], values.astype(np.float16), strict=True)
    assert result["abstract"] == jax.ShapeDtypeStruct((3,), "float16")


@pytest.mark.versions
def test_linen_boxes_and_sharding_stay():
    sharding = NamedSharding(jax.sharding.Mesh(np.array(jax.devices("cpu")[:4]), ("model",)), P("model"))
    box = nn.Partitioned(jax.device_put(ONES, sharding), ("model",))
    variables = {"params": {"fc": {"kernel": box, "bias": box}, "pre": {"scale": box}}}
    result = cast_params(variables, jnp.float16)
    assert jax.tree.structure(result) == jax.tree.structure(variables)
    assert dtypes(nn.unbox(result["params"])) == {
        "fc": {"kernel": "float16", "bias": "float16"},
        "pre": {"scale": "float32"},
    }
    assert [leaf.sharding for leaf in jax.tree.leaves(result)] == [sharding] * 3


def nnx_model():
    rngs = nnx.Rngs(0)
    linear = nnx.Linear(4, 4, kernel_metadata={"group": "matrices"}, rngs=rngs)
    return nnx.Sequential(linear, nnx.LayerNorm(4, rngs=rngs), nnx.Dropout(0.1, rngs=rngs), linear)


@pytest.mark.versions
@pytest.mark.parametrize("form", [nnx.state, lambda model: nnx.to_flat_state(nnx.state(model)), lambda model: model])
def test_nnx_state(form):
    model = nnx_model()
    result = cast_params(form(model), jnp.bfloat16)
    assert type(result) is type(form(model))
    state = nnx.from_flat_state(result) if isinstance(result, nnx.FlatState) else nnx.state(result)
    assert jax.tree.structure(state) == jax.tree.structure(nnx.state(model))
    assert dtypes(nnx.to_pure_dict(state))["layers"] == {
        0: {"kernel": "bfloat16", "bias": "bfloat16"},
        1: {"scale": "float32", "bias": "float32"},
        2: {"rngs": {"count": "uint32", "key": "key<fry>"}},
    }
    assert state["layers"][0]["kernel"].get_metadata("group") == "matrices"
    assert model.layers[0].kernel[...].dtype == jnp.float32


def test_a_predicate_replaces_the_names():
    seen = {}

    def keep(path, leaf):
        seen[path] = leaf.shape
        return path[-1] == "kernel"

    layers = nnx.to_pure_dict(cast_params(nnx.state(nnx_model()), jnp.bfloat16, keep_norms=keep))["layers"]
    assert (layers[0]["kernel"].dtype, layers[1]["scale"].dtype) == (jnp.float32, jnp.bfloat16)
    assert seen == {
        ("layers", "0", "kernel"): (4, 4),
        ("layers", "0", "bias"): (4,),
        ("layers", "1", "scale"): (4,),
        ("layers", "1", "bias"): (4,),
    }


def test_tuple_keys():
    flat = {("fc", "kernel"): ONES, ("fc", "bias"): ONES, ("pre", "bias"): ONES}
    assert [key for key, leaf in cast_params(flat, jnp.bfloat16).items() if leaf is ONES] == [("pre", "bias")]


@pytest.mark.parametrize("array", [np.array, jnp.array])
@pytest.mark.parametrize("own", [jnp.float32, jnp.bfloat16])
def test_overflow_names_the_parameter(array, own):
    tree = {"head": {"kernel": array([np.nan, -65536.0, -np.inf], own)}, "fine": array([1.0], own)}
    with pytest.raises(ValueError, match="float16 holds magnitudes up to 65504, but head/kernel reaches 65536\\. "):
        cast_params(tree, jnp.float16)


def test_what_does_not_overflow():
    tree = {"rounds": np.float32([65519]), "mask": np.float32([-np.inf]), "empty": ONES[:0], "ln": ONES * 1e6}
    result = cast_params(tree, jnp.float16)
    assert (result["rounds"][0], result["mask"][0], result["ln"][0]) == (65504, -np.inf, 1e6)


@pytest.mark.versions
def test_under_jit_and_grad():
    step = jax.jit(jax.grad(lambda tree: cast_params(tree, jnp.float16)["kernel"].sum()))
    np.testing.assert_array_equal(step({"kernel": ONES})["kernel"], ONES, strict=True)
    with pytest.raises(jax.errors.JaxRuntimeError, match="kernel reaches 70000"):
        jax.block_until_ready(jax.jit(lambda tree: cast_params(tree, jnp.float16))({"kernel": 70000 * ONES}))


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.complex64, "bf16", None])
def test_dtype_must_be_floating(dtype):
    with pytest.raises(ValueError, match="dtype must be a real floating dtype"):
        cast_params({}, dtype)


def test_f64_needs_x64_mode():
    with pytest.raises(ValueError, match=r"fc/kernel.*jax_enable_x64"):
        cast_params({"fc": {"kernel": jnp.ones(4)}}, jnp.float64)


def test_keep_norms_takes_no_names():
    with pytest.raises(TypeError, match="keep_norms must be True, False or a function"):
        cast_params({}, jnp.bfloat16, keep_norms=["ln_1"])


def test_nnx_state_as_orbax_restores_it_without_a_target():
    norms = {"norm/scale/value", "norm/bias/value", "head/scale/value"}
    assert kept(tree_of(*norms, "linear/kernel/value", "linear/bias/value")) == norms


WAYS = {
    "NumPy": lambda cast, values: cast(values),
    "JAX": lambda cast, values: cast(jnp.asarray(values)),
    "traced": lambda cast, values: jax.jit(cast)(values),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize(("own", "target"), [("float32", "bfloat16"), ("float64", "bfloat16"), ("float64", "float32")])
def test_a_mask_value_stays_finite(x64, way, own, target):
    values = np.array([np.finfo(own).min, np.finfo(own).max, np.finfo("float32").min, -np.inf, np.inf, np.nan, 3], own)
    largest = float(jnp.finfo(target).max)
    with jax.numpy_dtype_promotion("strict"):
        result = way(lambda leaf: cast_params(leaf, target), values)
    assert result.dtype == target
    np.testing.assert_array_equal(np.float64(result), [-largest, largest, -largest, -np.inf, np.inf, np.nan, 3])


def test_a_cast_to_bf16_keeps_its_gradient_and_sharding_and_needs_no_callback():
    step = jax.jit(jax.grad(lambda leaf: cast_params(leaf, jnp.bfloat16).sum()))
    values = np.float32([0, -2, jnp.finfo(jnp.bfloat16).max, np.inf])
    np.testing.assert_array_equal(step(values), ONES, strict=True)
    assert "callback" not in step.lower(values).as_text()
    sharding = NamedSharding(jax.sharding.Mesh(np.array(jax.devices("cpu")[:4]), ("model",)), P("model"))
    assert cast_params(jax.device_put(values, sharding), jnp.bfloat16).sharding == sharding


@pytest.mark.parametrize(("own", "target"), [("float32", "float16"), ("float16", "float8_e5m2")])
def test_a_mask_value_overflows_a_narrow_dtype_even_with_as_many_exponents(own, target):
    with pytest.raises(ValueError, match="but mask reaches"):
        cast_params({"mask": np.array([np.finfo(own).min], own)}, target)
