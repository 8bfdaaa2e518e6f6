"""What the pass touches, what it leaves, and what it says."""

import dataclasses
import functools
import logging
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.experimental import jet

from fusednorm import fuse, layer_norm
from fusednorm.bench.workloads import blocks
from fusednorm.kernels import offline
from fusednorm.kernels.backends.planning import noted, tuning
from fusednorm.kernels.fuse import hook
from fusednorm.kernels.fuse.formulas import calls
from fusednorm.kernels.hlo import packing, traffic
from fusednorm.kernels.ir.device import H100
from tests import pass_faults, processes
from tests.functions import count, training
from tests.kernels.fuse import support

pytestmark = support.MARKS
SLOW, VERSIONS = pytest.mark.slow, pytest.mark.versions
X, SCALE = jax.ShapeDtypeStruct((8192, 1024), jnp.bfloat16), jax.ShapeDtypeStruct((1024,), jnp.float32)
W = jax.ShapeDtypeStruct((1024, 1024), jnp.bfloat16)


def norm(x, scale):
    return nn.LayerNorm(use_bias=False, dtype=x.dtype).apply({"params": {"scale": scale}}, x)


def kernels(function, *arguments):
    return len(count(function, *arguments).kernels)


def rows(count):
    """Sizes of a test's own, since a program that another has compiled is not compiled again."""
    return X.update(shape=(count, 1024))


@VERSIONS
def test_only_what_is_under_fuse_is_merged():
    def twice(first, second):
        return lambda x, scale, w: second(first(x, scale) @ w, scale)

    assert kernels(twice(fuse(norm), fuse(norm)), X, SCALE, W) == 2
    assert kernels(twice(fuse(norm), norm), X, SCALE, W.update(shape=(1024, 1024), dtype=jnp.float16)) == 1
    assert kernels(fuse(twice(norm, fuse(norm, implementation="xla"))), X, SCALE, W) == 1
    assert kernels(twice(norm, norm), X, SCALE, W) == 0


def test_a_program_with_no_stamp_is_not_even_parsed(monkeypatch):
    assert kernels(fuse(norm), X, SCALE) == 1
    monkeypatch.setattr(hook, "Program", None)
    assert kernels(norm, rows(8200), SCALE) == 0


def test_a_small_result_of_a_large_table_is_not_taken_for_a_statistic():
    def function(table, ids, scale, w):
        return norm(jax.lax.optimization_barrier(norm(table[ids], scale) @ w), scale)

    assert kernels(fuse(function), rows(65536), np.arange(8192), SCALE, W) == 1


def test_a_reduction_with_two_results_is_left_and_the_norm_beside_it_is_merged():
    def function(x):
        y = jax.lax.optimization_barrier(nn.gelu(jax.nn.standardize(x)))
        return y.argmax(0), jax.lax.reduce((y, y * y), (0.0, 0.0), lambda a, b: (a[0] + b[0], a[1] + b[1]), (0,))

    x = jax.ShapeDtypeStruct((8192, 1024), jnp.float32)
    assert traffic.count(offline.compile_for(fuse(function), x)).kernels


def test_a_forced_layer_stays_alone():
    def function(**forced):
        return fuse(lambda x: nn.silu(layer_norm(x, **forced)))

    assert [len(count(function(**forced), X).launches) for forced in ({}, {"implementation": "triton"})] == [1, 2]


@VERSIONS
def test_the_function_is_called_as_it_is():
    notes = {}

    def function(x, notes):
        notes["seen"] = True
        return {"z": x, "a": [2 * x, "text"], "notes": notes}

    def outer(x):
        found = fuse(function)(x, notes)
        assert list(found) == ["z", "a", "notes"] and found["z"] is x and found["notes"] is notes
        return found["a"][0]

    assert jax.jit(jax.vmap(jax.grad(outer)))(jnp.ones(2)).tolist() == [2, 2] and notes == {"seen": True}


def test_tokens_and_jets_pass_through():
    jax.jit(lambda x: fuse(lambda x: (x + 1, jax.lax.create_token()))(x)[0])(1.0)
    assert jax.jit(lambda x: jet.jet(fuse(jnp.square), (x,), ((1.0, 0.0),)))(3.0) == (9, [6, 2])


def test_on_a_cpu_the_program_is_the_same():
    def operations(function):
        text = jax.jit(training(function)).lower((X, SCALE), X).as_text()
        return sorted(name for name in re.findall(r"stablehlo\.\w+", text) if name != "stablehlo.constant")

    assert operations(fuse(norm)) == operations(norm)


@SLOW
def test_round_a_whole_step_it_gains_as_much_as_round_the_loss():
    model, optimizer = blocks.Stack("mamba2", 1), optax.adamw(1e-3)
    x = X.update(shape=(8, 1024, 1024))
    parameters = jax.eval_shape(model.init, jax.random.key(0), x)

    def step_with(wrap):
        def step(parameters, state, x):
            gradients = jax.grad(wrap(lambda p: jnp.square(model.apply(p, x)).mean()))(parameters)
            updates, state = optimizer.update(gradients, state, parameters)
            return optax.apply_updates(parameters, updates), state

        return step

    steps = step_with(support.as_it_is), step_with(fuse), fuse(step_with(support.as_it_is))
    arguments = parameters, jax.eval_shape(optimizer.init, parameters), x
    plain, loss, whole = (traffic.count(offline.compile_for(s, *arguments, donate_argnums=(0, 1))).bytes for s in steps)
    assert whole <= loss < 0.9 * plain


def test_a_step_that_returns_nothing_is_merged():
    class Model(nnx.Module):
        def __init__(self):
            self.seen = nnx.BatchStat(jnp.zeros(X.shape, X.dtype))

    def step(model, x, scale):
        model.seen[...] = norm(x, scale)

    def pure(x, scale):
        model = Model()
        fuse(step)(model, x, scale)
        return model.seen[...]

    assert kernels(pure, X, SCALE) == 1


def test_a_backward_that_is_compiled_apart_is_merged():
    saved = jax.eval_shape(lambda *a: jax.vjp(jax.checkpoint(fuse(norm), prevent_cse=False), *a)[1], X, SCALE)
    assert kernels(lambda pull, dy: pull(dy), saved, X) == 1


@VERSIONS
def test_it_lowers_from_shardings_alone():
    mesh = jax.sharding.Mesh(np.array(offline.devices()), "data")
    x, scale = (a.update(sharding=jax.NamedSharding(mesh, spec)) for a, spec in ((X, jax.P("data")), (SCALE, jax.P())))
    before, after = support.within_the_contract(
        *(jax.jit(training(f)).lower((x, scale), x).compile() for f in (norm, fuse(norm)))
    )
    assert after.kernels == 2 and after.bytes < 0.7 * before.bytes


@pytest.mark.filterwarnings("ignore:jax.export leaves")
def test_an_exported_program_has_no_stamp():
    with jax.default_device(offline.devices()[0]):
        assert (
            "fusednorm_stamp" not in jax.export.export(jax.jit(fuse(norm)), platforms=["cuda"])(X, SCALE).mlir_module()
        )


def test_the_caches_key_has_the_gpu_the_plans_and_what_is_marked():
    def text(function=norm, **options):
        return offline.lower(lambda *a: fuse(function)(*a), X, SCALE, **options).as_text()

    (launch,) = noted.launches_in(offline.compile_for(fuse(norm), X, SCALE))
    with tuning.trying(launch.call, "triton", {"warps": 8}):
        tuned = text()
    others = text(gpu=dataclasses.replace(H100, sm_count=114)), tuned, text(fuse(norm, implementation="xla"))
    assert text() == text() and len({text(), *others}) == 4


@pytest.mark.pass_fault
def test_a_fault_leaves_the_program_as_it_was_with_one_warning(monkeypatch):
    monkeypatch.setattr(hook, "apply", lambda *_: 1 / 0)
    with pytest.warns(RuntimeWarning, match="merged nothing in this program.*ZeroDivisionError") as caught:
        after = count(fuse(norm), rows(8208), SCALE)
    assert len(caught) == 1 and after.launches == count(norm, rows(8208), SCALE).launches
    assert str(caught[0].message).startswith(pass_faults.WARNING)


def test_a_fault_in_a_forced_merge_stops_the_compilation(monkeypatch):
    monkeypatch.setattr(hook, "apply", lambda *_: 1 / 0)
    with pytest.raises(jax.errors.JaxRuntimeError, match="division by zero"):
        count(fuse(jnp.sum, implementation="triton"), rows(24))


_CARELESS_TESTS = """
import jax, pytest
from fusednorm import fuse
from fusednorm.kernels import offline
from fusednorm.kernels.fuse import hook

def compile_rows(count):
    offline.compile_for(fuse(jax.nn.standardize), jax.ShapeDtypeStruct((count, 128), "float32"))

@pytest.fixture(scope="module")
def compiled():
    hook.run_pass = lambda *_: 1 / 0
    compile_rows(8)

def test_in_a_fixture(compiled): pass
def test_with_no_fault(): pass
@pytest.mark.filterwarnings("error")
def test_with_warnings_as_errors(): compile_rows(16)
@pytest.mark.pass_fault
def test_that_expects_one(): compile_rows(24)
@pytest.mark.pass_fault
def test_that_expects_one_in_vain(): pass
"""


@SLOW
def test_a_fault_fails_the_test_that_met_it(tmp_path):
    (file := tmp_path / "test_careless.py").write_text(_CARELESS_TESTS)
    options = "-v", "-p", "tests.conftest", "-p", "no:cacheprovider", "-c", processes.ROOT / "pyproject.toml"
    output = processes.run("import sys, pytest; pytest.main(sys.argv[1:])", *options, file)
    outcomes = re.findall(r"::test_\w+ (PASSED|FAILED|ERROR)", output)
    assert outcomes == ["FAILED", "PASSED", "FAILED", "PASSED", "FAILED"] and "ZeroDivisionError" in output


@pytest.mark.parametrize(("gigabytes", "merged"), [(20, 1), (31, 0)])
def test_a_step_that_only_just_fits_is_left_alone(gigabytes, merged, caplog):
    with caplog.at_level(logging.INFO, "fusednorm"):
        _, after = support.counts(lambda wrap: wrap(norm), rows(gigabytes * 2**19), SCALE)
    assert after.kernels == merged and ("all of the GPU's memory" in caplog.text) != merged


@pytest.mark.parametrize(
    ("layers", "donated"),
    [
        ("nmnmnm", ()),
        *(pytest.param(*case, marks=SLOW) for case in (("mnmnmn", 0), ("mnmnwnm", ()), ("nmrmn", 0))),
    ],
    ids=str,
)
def test_working_in_place_does_not_keep_arrays_out_of_the_results_memory(layers, donated):
    def function(x, scale, w, wide):
        kinds = {"n": lambda h: norm(h, scale), "m": lambda h: h @ w, "w": lambda h: h @ wide @ wide.T}
        return functools.reduce(lambda h, kind: h + x if kind == "r" else kinds[kind](h), layers, x)

    wide = W.update(shape=(1024, 2048))
    before, after = support.counts(lambda wrap: wrap(function), X, SCALE, W, wide, donate_argnums=donated)
    assert after.bytes < before.bytes and after.temporary_bytes <= 1.01 * before.temporary_bytes


@SLOW
def test_a_merge_that_would_still_take_more_temporary_memory_is_declined(monkeypatch):
    def function(x, scale, w):
        return norm(norm(norm(x, scale) @ w, scale) @ w, scale) @ w

    monkeypatch.setattr(packing, "_MOST_TRIED", 0)
    before, after = support.counts(lambda wrap: wrap(function), rows(8224), SCALE, W)
    assert after.kernels == 2 and after.temporary_bytes <= before.temporary_bytes


def test_the_log_names_each_reduction_and_says_why_not(caplog):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.LayerNorm(use_scale=False, use_bias=False, name="first")(x)

    def function(x, w):
        return jnp.sin(jax.lax.optimization_barrier(Model().apply({}, x) @ w)).sum(-1)

    with caplog.at_level(logging.INFO, "fusednorm"):
        count(fuse(function), rows(8216), W)
    merged, left = (record.getMessage() for record in caplog.records)
    assert re.search(r"\[8216, 1024\] in Model/first is merged: fusednorm_merged_norm_forward", merged)
    assert re.search(r"in test_contract.py:\d+ is left, because .* ours lack \(sine\)", left)


@SLOW
def test_identical_layers_share_kernels_and_the_work_is_linear(monkeypatch):
    translated, translate = [], calls.translate
    monkeypatch.setattr(calls, "translate", lambda *arguments: translated.append(1) or translate(*arguments))
    work = []
    for depth in (3, 15):
        model, x = blocks.Stack("dreamer", depth), X.update(shape=(2, 512, 512))
        compiled = offline.compile_for(
            training(fuse(model.apply)), (jax.eval_shape(model.init, jax.random.key(0), x), x), x
        )
        assert len(traffic.count(compiled).kernels) == 2 * depth and len(noted.launches_in(compiled)) == 2
        work.append(len(translated) - sum(work))
    assert work[1] <= 5.5 * work[0]


_DIGEST = """
import hashlib, jax.numpy as jnp, fusednorm
from fusednorm.kernels import offline
from tests.kernels.fuse.programs import Program
program = Program(("gate", "layer", "rope"), stacking="scan", remat=True, donates=True)
text = offline.compile_for(program.step(fusednorm.fuse), *program.types((4, 256, 256), jnp.bfloat16)).as_text()
print("merged" in text, hashlib.sha256(text.encode()).hexdigest())
"""


@SLOW
def test_every_host_makes_the_same_program(monkeypatch):
    first, second = (monkeypatch.setenv("PYTHONHASHSEED", seed) or processes.run(_DIGEST) for seed in "12")
    assert first == second and first.startswith("True")
