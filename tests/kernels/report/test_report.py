"""`report` on small programs. T is one tensor, and parameters and indices are within the tolerance."""

import contextlib
import dataclasses
import functools
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P, lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from fusednorm import fuse, layer_norm, report
from fusednorm.kernels import compat, offline
from fusednorm.kernels.backends.triton import support
from fusednorm.kernels.fuse.reasons import Reason
from fusednorm.kernels.hlo import traffic
from fusednorm.kernels.offline import attention, compiler
from fusednorm.kernels.report import listing
from fusednorm.kernels.report.listing.tagging import Tagging
from tests.functions import rms
from tests.kernels.fuse import saved
from tests.kernels.fuse.support import NEEDS_THE_PASS

pytestmark = pytest.mark.gpu_compiler
SLOW, VERSIONS = pytest.mark.slow, pytest.mark.versions
X = jax.ShapeDtypeStruct((8192, 1024), "float32")
T = 8192 * 1024 * 4


def tensors(number):
    return pytest.approx(number * T, rel=0.001)


def norm(x):
    return jax.nn.relu(jax.nn.standardize(x))


@SLOW
@NEEDS_THE_PASS
def test_a_scan_of_norms():
    def function(x):
        return lax.scan(lambda x, _: (rms(x + 1), None), x, length=6)[0]

    found = report(function, X)
    # x is copied into the carry. Each trip reads that and writes a result, which is copied back.
    assert found.inference.before.bytes == found.inference.after.bytes == tensors(2 + 6 * 4)
    assert found.inference.after.kernels == 0 and found.training.after.kernels == 2 * 6
    (only,) = found.norms
    assert (only.shape, only.dtype, only.fused, only.fused_in_inference) == (X.shape, X.dtype, True, False)
    assert only.name.startswith("functions.py:") and only.name in str(found)
    assert "In inference fuse gains nothing" in str(found) and "measured" not in str(found)


@SLOW
def test_a_remat_runs_its_forward_again():
    def square(x):
        return x * x

    def function(x):
        return square(lax.optimization_barrier(square(x)))

    # Forward, each square reads one tensor and writes one. Backward, each reads a cotangent and its input, and writes.
    plain, again = (report(f, X).training.before for f in (function, jax.checkpoint(function)))
    assert (plain.bytes, plain.launches) == (tensors(2 * 2 + 2 * 3), 4)
    assert (again.bytes, again.launches) == (tensors(2 * 2 + 2 + 2 * 3), 5)


@SLOW
def test_a_slice_of_a_larger_array():
    found = report(lambda x: norm(x[:2048]), X)
    assert (found.inference.after.bytes, found.inference.after.kernels) == (tensors(2 / 4), 1)
    assert found.norms[0].neighbours == ("relu",)


@pytest.mark.parametrize(
    ("abstract", "kind", "style"),
    [
        pytest.param(False, "Auto", "constraint", marks=SLOW),
        pytest.param(True, "Explicit", "context", marks=[SLOW, VERSIONS]),
        pytest.param(False, "Explicit", "context", marks=SLOW),
        pytest.param(False, "Auto", "shard_map", marks=SLOW),
        pytest.param(True, "Auto", "constraint", marks=SLOW),
    ],
)
@NEEDS_THE_PASS
def test_a_sharded_program_is_counted_for_one_device(abstract, kind, style):
    layout = (4, 8) if abstract else (4, 2), ("data", "model"), (AxisType[kind],) * 2
    mesh = AbstractMesh(*layout) if abstract else jax.make_mesh(*layout, devices=jax.devices("cpu"))
    rows = NamedSharding(mesh, P("data"))
    function = {
        "context": norm,
        "constraint": lambda x: lax.with_sharding_constraint(norm(x), rows),
        "shard_map": jax.shard_map(norm, mesh=mesh, in_specs=rows.spec, out_specs=rows.spec),
    }[style]
    x = X.update(sharding=rows) if abstract else jnp.zeros(X.shape, device=rows)
    context = jax.sharding.use_abstract_mesh if abstract else jax.set_mesh
    with context(mesh) if style == "context" else contextlib.nullcontext():
        found = report(function, x)
    shard = 1 / mesh.shape["data"]
    saved = 2 * 3 / 1024  # XLA's forward writes three statistics for each row, for its backward.
    assert found.inference.after.bytes == tensors(2 * shard) and found.training.after.bytes == tensors(
        (5 + saved) * shard
    )
    assert found.training.after.kernels == 2 and found.devices == mesh.size and f"of {mesh.size}," in str(found)


@SLOW
def test_a_row_split_over_devices_says_so():
    mesh = AbstractMesh((8,), ("model",), (AxisType.Auto,))
    (only,) = report(norm, X.update(sharding=NamedSharding(mesh, P(None, "model")))).norms
    assert only.inference == ("left", Reason.COLLECTIVE.value, ()) and not only.fused_in_inference


def with_a_softmax(x, z, w):
    with jax.named_scope("first"):
        h = jax.nn.silu(jax.nn.standardize(x)) * z
    with jax.named_scope("second"):
        h = jnp.sin(jax.nn.standardize(lax.optimization_barrier(h @ w)))
    with jax.named_scope("last"):
        return jax.nn.softmax(lax.optimization_barrier(h))


@pytest.mark.slow
def test_each_direction_has_its_own_fate_and_true_reason():
    found = report(with_a_softmax, X, X, X.update(shape=(1024, 1024)))
    first, second = found.norms
    if not compat.HAS_HOOK:
        assert found.training.after == found.training.before and first.reason == Reason.OLD_JAX.value
        assert not first.fused and "Nothing changes, because fuse needs JAX 0.11" in str(found)
        return
    assert (first.inference, first.forward) == (("merged", "", ("silu", "gate")),) * 2
    assert (first.name, first.backward.outcome, first.fused, first.reason) == ("first", "merged", True, "")
    assert second.inference == ("left", f"{Reason.OPERATION.value} (sine)", ()) and not second.fused_in_inference
    assert re.search(r"second .* left \[1\].*\n\[1\] Because a kernel has an operation", str(found))
    assert {record.name for record in found.training.other_merges} <= {"last"}

    costs = found.inference.costliest
    assert sum(cost.bytes for cost in costs) == found.inference.after.bytes
    assert (costs[0].name.startswith("second"), costs[0].launches) == (True, 1) and "Costliest launches" in str(found)
    assert [cost.estimated_seconds for cost in costs] == sorted(
        (cost.estimated_seconds for cost in costs), reverse=True
    )


@NEEDS_THE_PASS
@pytest.mark.parametrize(("is_forced", "outcome"), [(False, "left"), (True, "partly merged")])
def test_a_norm_whose_statistics_alone_are_merged_is_partly_merged(is_forced, outcome):
    (tagged,) = Tagging(jax.make_jaxpr(jax.nn.standardize)(X)).norms
    records = [dataclasses.replace(r, tags=tagged.tags) for r in saved.decided(saved.load("sine", is_forced)).records]
    found = listing.found_norm(tagged, None, listing.Fates(records, ()))
    assert (found.forward.outcome, found.backward, found.fused) == (outcome, None, is_forced) and "sine" in found.reason


@SLOW
@NEEDS_THE_PASS
def test_a_program_from_a_cache_has_its_records(monkeypatch):
    """The suite compiles each text once, so the second report never reaches the pass."""
    first = report(jax.jit(norm, donate_argnums=0), X)
    monkeypatch.setattr("fusednorm.kernels.fuse.hook.run_pass", None)
    assert report(jax.jit(norm, donate_argnums=0), X).norms == first.norms and first.norms[0].fused


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(is_terminal, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    report(jax.jit(jnp.negative, donate_argnums=0), X)
    shown = capsys.readouterr()
    assert not shown.out and ("report: step: counting" in shown.err if is_terminal else not shown.err)


@SLOW
def test_a_norm_that_no_gradient_passes_is_not_called_fused():
    (only,) = report(lambda pixels, w: rms(pixels / 255) @ w, X.update(dtype=jnp.uint8), np.ones((1024, 8), "f")).norms
    assert not only.fused and "as few bytes" in only.reason and only.backward is None


class Counter(nnx.Module):
    def __init__(self):
        self.scale, self.total = nnx.Param(jnp.ones(1024)), nnx.BatchStat(jnp.zeros((2048, 1024)))
        self.rngs = nnx.Rngs(0)

    def __call__(self, inputs, power):
        self.rngs.default()
        self.total[...] += 1
        return {"y": inputs["x"] ** power * self.scale[...], "ids": inputs["ids"] + 1, "label": "text"}


@pytest.mark.parametrize("how", ["module", *(pytest.param(how, marks=SLOW) for how in ("abstract method", "partial"))])
def test_nnx_state_is_counted_and_left_alone(how):
    model = nnx.eval_shape(Counter) if how == "abstract method" else Counter()
    before = jax.tree.leaves(nnx.state(model))
    function = {
        "module": model,
        "abstract method": model.__call__,
        "partial": functools.partial(Counter.__call__, model),
    }
    found = report(function[how], {"x": X, "ids": np.arange(4)}, 2)
    assert found.inference.before.bytes == tensors(2 + 2 / 4) and found.training.before.bytes > 5 * T
    assert all(a is b for a, b in zip(before, jax.tree.leaves(nnx.state(model)), strict=True))
    assert found.norms == [] and "found no norm" in str(found)


def test_a_function_with_no_gradient_says_so():
    loop = report(lambda x, n: lax.fori_loop(0, n, lambda _, x: x * x, x), X, np.array(3))
    assert loop.training is None and traffic.UNKNOWN_TRIPS in str(loop) and "can't differentiate" in str(loop)
    closed = report(lambda ids: jnp.arange(8.0)[ids], np.arange(4), gpu="A100")
    assert closed.training is None and "needs a floating argument" in str(closed) and "A100" in closed.gpu


def test_the_stand_in_for_cudnn_is_stated_and_does_not_outlive_the_report():
    attend = jax.jit(
        lambda q: jax.nn.dot_product_attention(q, q, q, None, q[..., :1, :1, :1] > 0, implementation="cudnn")
    )
    q, original = jax.ShapeDtypeStruct((2, 128, 4, 64), "bfloat16"), jax.nn.dot_product_attention
    assert report(attend, q).assumptions[0] == attention.ASSUMPTION
    assert jax.nn.dot_product_attention is original
    with contextlib.suppress(Exception):  # With no cuDNN it can't be traced.
        attend = attend.trace(q)
    assert "optimization_barrier" not in str(getattr(attend, "jaxpr", ""))


def test_a_decorated_function_is_compared_with_itself_unfused(monkeypatch):
    monkeypatch.setattr("fusednorm.kernels.report.comparing.compare", lambda name, function, *_: (name, function))
    assert report(fuse(norm), X) == ("norm", norm)


def test_errors():
    with pytest.raises(ValueError, match=r"one of 'A100', .* but got 'TPU'"):
        report(norm, X, gpu="TPU")
    with pytest.raises(TypeError, match="fn must be a function"):
        report(X, X)
    with pytest.raises(TypeError, match="outside jit"):
        jax.eval_shape(lambda x: report(norm, x), X)
    with pytest.raises(ValueError, match=r"calls back to Python.* debug_"):
        report(lambda x: jax.debug.print("{}", x), X)


def test_missing_packages_give_the_install_command(monkeypatch):
    def unknown(**_):
        raise NotImplementedError("topology not implemented for cuda")

    with monkeypatch.context() as patch:
        patch.setattr("jax.experimental.topologies.get_topology_desc", unknown)
        patch.setattr("importlib.metadata.entry_points", lambda **_: [])
        patch.setattr(compiler, "_hosts", compiler._hosts.__wrapped__)
        with pytest.raises(offline.NoGpuCompilerError, match=re.escape("pip install 'fusednorm[cost]'")):
            report(norm, X)
    monkeypatch.setitem(sys.modules, support._TOOLCHAIN, None)
    with pytest.raises(offline.NoGpuCompilerError, match="pip install jax-triton"):
        report(norm, X)


def test_a_refused_plugin_is_an_error_that_gives_the_cure(monkeypatch, tmp_path):
    (tmp_path / "jaxlib-9.1.dist-info").mkdir()
    (tmp_path / "jaxlib-9.1.dist-info/METADATA").write_text("Name: jaxlib\nVersion: 9.1\n")
    offline.devices()  # As where a GPU is present, no compiler has to be loaded.
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(compat, "refused_plugin", compat.refused_plugin.__wrapped__)
    for function in (norm, layer_norm):
        with pytest.raises(offline.NoGpuCompilerError, match=rf"jaxlib 9.1 refuses .*-local\]=={jax.__version__}"):
            report(function, X)


@pytest.mark.pass_fault
@pytest.mark.filterwarnings("ignore:fuse left")
def test_a_kernel_that_fails_to_compile_is_an_error(monkeypatch):
    monkeypatch.setattr("fusednorm.kernels.backends.triton.toolchain.launch_on_gpu", None)
    with pytest.raises(offline.NoGpuCompilerError, match=r"must compile the kernels.*TypeError"):
        report(norm, X.update(shape=(8192, 1000)))  # That no other test has compiled.


@SLOW
@NEEDS_THE_PASS
def test_a_layer_says_what_keeps_its_neighbour_out():
    found = report(lambda x: jnp.sin(layer_norm(x)), X)
    assert found.norms[0].inference.outcome == "merged" and "in a neighbour: sine" in found.norms[0].inference.reason
    assert {cost.operation for cost in found.inference.costliest} == {"fusednorm_layer_norm_forward", "sin"}
    assert "optimization_barrier" not in {cost.operation for cost in found.training.costliest}


@SLOW
@NEEDS_THE_PASS
def test_the_environment_forces_xla(monkeypatch):
    monkeypatch.setenv("FUSEDNORM_IMPLEMENTATION", "xla")
    (found,) = report(norm, X).norms
    assert {found.inference, found.forward, found.backward} == {("left", Reason.FORCED.value, ())}
