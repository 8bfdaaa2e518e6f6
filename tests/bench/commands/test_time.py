import dataclasses
import importlib.util
import sys
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import fusednorm
from fusednorm.bench import flags
from fusednorm.bench.accuracy import periodic
from fusednorm.bench.commands import cost, time_block, time_norms
from fusednorm.bench.timing import machine, measure
from fusednorm.bench.workloads import cases, contestants, models, selection, shapes
from fusednorm.bench.workloads.selection import Selection, Workload
from fusednorm.bench.workloads.shapes import PHASES
from fusednorm.kernels import backends, offline
from fusednorm.kernels.hlo import traffic
from fusednorm.kernels.ir import device
from fusednorm.kernels.tuner import timers

SMALL = "--shape 20x128 --operation rms_norm --mode default"
BLOCK_ON_XLA = dict(kind="block_time", phase="forward", variant="swapped", implementation="default", status="ok")


@pytest.mark.slow
def test_every_back_end_is_timed_on_a_gpu(bench, gpu):
    run = bench(f"time {SMALL} --implementation {' '.join(backends.BACKENDS)}")
    case = selection.case_of("rms_norm", 20, 128)
    able = [name for name in backends.BACKENDS if not selection.obstacle(name, case, device.INTERPRETED)]
    assert run.status == (able != list(backends.BACKENDS)) and run.document["complete"]
    assert "triton" in able
    for phase in PHASES:
        assert [row["implementation"] for row in run.rows("time", phase=phase, status="ok")] == ["copy", "flax", *able]


@pytest.mark.slow
def test_figures_follow_from_the_device_times(bench, gpu, scripted):
    run = bench("time --shape 20x128 --operation layer_norm --implementation triton")
    assert {row["mode"] for row in run.rows("time", implementation="triton", status="ok")} == set(selection.MODES)
    tensor, parameter = 20 * 128 * 2, 128 * 4
    for phase, tensors, parameters, microseconds in (
        ("forward", 2, 2, 5),
        ("backward", 3, 3, 5),
        ("training", 5, 5, 10),
    ):
        size = tensors * tensor + parameters * parameter
        assert {row["bytes"] for row in run.rows("time", phase=phase)} == {size}
        (row,) = run.rows("time", phase=phase, implementation="triton", mode="native")
        assert (row["microseconds"], row["gb_per_s"]) == (microseconds, pytest.approx(size / microseconds / 1e3))
        assert row["speedup"] == row["roof_share"] == 10 / microseconds
    assert "2.00x" in run.out and "200%" in run.out


def test_a_wrong_result_is_never_timed(bench, gpu, scripted):
    scripted["triton"].spoil = lambda call, plan, results: "dx" in results and results["dx"][-1].fill(0)
    run = bench(f"time {SMALL} --implementation triton")
    assert run.status == 1
    rows = run.rows("time", implementation="triton")
    assert [("microseconds" in row, row["status"]) for row in rows] == [
        (True, "ok"),
        (False, "failed"),
        (False, "failed"),
    ]


@pytest.mark.slow
def test_missing_and_failing_peers_are_rows(bench, gpu, scripted, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setitem(sys.modules, "tokamax", types.SimpleNamespace(layer_norm=lambda x, *_, **__: x))
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers.functional", None)
    run = bench(f"time {SMALL}")
    assert run.status == 0
    notes = {row["implementation"]: row.get("note") for row in run.rows("time", phase="forward")}
    assert notes["torch"] == "torch is not installed" and notes["liger"].endswith("is not installed")
    assert notes["tokamax"].startswith("wrong result")
    assert "torch is not installed" in run.out


@dataclasses.dataclass(frozen=True)
class TokamaxKernel:
    """As in tokamax 0.0.12 to 0.0.18, it writes over its input unless it is told not to."""

    input_output_alias: bool | None = None

    def __call__(self, x, scale, offset, **options):
        aliases = {} if self.input_output_alias is False else {0: 0}
        return jax.ffi.ffi_call("norm", jax.ShapeDtypeStruct(x.shape, x.dtype), input_output_aliases=aliases)(x, scale)


def test_tokamax_is_not_made_to_copy_its_input(monkeypatch):
    api = types.SimpleNamespace(IMPLEMENTATIONS={"triton": TokamaxKernel()})
    monkeypatch.setitem(sys.modules, "tokamax", types.SimpleNamespace(layer_norm=TokamaxKernel()))
    monkeypatch.setitem(sys.modules, "tokamax._src.ops.normalization.api", api)
    case = shapes.WORKLOADS["GPT-2"]

    def aliases():
        forward = jax.jit(contestants.tokamax_forward(case))
        return "output_operand_alias<" in forward.lower(shapes.operands(shapes.structs(case))).as_text()

    assert aliases()
    monkeypatch.setattr(device, "target_gpu", lambda: device.H100)
    assert not aliases()
    api.IMPLEMENTATIONS.clear()
    with pytest.raises(contestants.UnavailableError, match="Triton kernels"):
        aliases()


@pytest.mark.slow
def test_rows_show_a_contestants_extra_work(bench, gpu, scripted, monkeypatch):
    def layer_norm(x, scale, offset, **options):  # Writing into an argument makes XLA copy it first.
        y = fusednorm.rms_norm(x, scale, implementation="xla")
        return jax.lax.fori_loop(0, len(x), lambda row, out: out.at[row].set(y[row]), x)

    monkeypatch.setitem(sys.modules, "tokamax", types.SimpleNamespace(layer_norm=layer_norm))
    run = bench(f"time {SMALL} --implementation triton tokamax")
    (ours,), (peer,) = (run.rows("time", phase="forward", implementation=name) for name in ("triton", "tokamax"))
    assert ours["copy_bytes"] == 0 and peer["copy_bytes"] >= 2 * (20 * 128 * 2)  # x, read and written.
    assert peer["bytes_over_least"] > ours["bytes_over_least"] + 1
    assert "XLA added a memcpy to tokamax forward" in run.out
    assert run.rows("time", phase="training", implementation="triton")[0]["kernels"] == ["triton", "triton"]


@pytest.mark.slow
def test_peers_that_are_installed_run(bench):
    run = bench("time --shape 20x128 --operation add_layer_norm --implementation tokamax torch")
    for name in ("tokamax", "torch"):
        expected = "ok" if importlib.util.find_spec(name) else "skipped"
        assert [row["status"] for row in run.rows("time", implementation=name)] == [expected] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operation", "dtypes"),
    [
        *((operation, {}) for operation in selection.NORMS),
        ("add_rms_norm", {"residual_dtype": "float16", "result_dtype": "bfloat16"}),
    ],
    ids=str,
)
def test_flax_and_tokamax_are_given_the_same_operation(operation, dtypes, monkeypatch):
    def layer_norm(x, scale, offset, *, axis, epsilon, subtract_mean, scale_offset=0.0):
        assert scale is None or scale.shape == (x.shape[axis],)
        options = dict(axis=axis, epsilon=epsilon, scale_offset=scale_offset)
        return (
            fusednorm.layer_norm(x, scale, offset, **options)
            if subtract_mean
            else fusednorm.rms_norm(x, scale, **options)
        )

    monkeypatch.setitem(sys.modules, "tokamax", types.SimpleNamespace(layer_norm=layer_norm))
    (case,) = (each.case for each in Selection(((8, 32),), (operation,), ("float32",), **dtypes).workloads())
    inputs = periodic.Inputs(case)
    operands = shapes.operands(contestants.with_vectors(case, inputs.on_device()))
    for forward in (contestants.flax_forward(case), contestants.tokamax_forward(case)):
        assert all(error.ok for error in inputs.errors(jax.jit(forward)(operands)).values())


@pytest.mark.slow
@pytest.mark.gpu_compiler
@pytest.mark.parametrize("name", ["GPT-2", "Gemma 3 27B"])
def test_flax_moves_no_more_bytes_than_in_a_users_own_program(name, monkeypatch):
    case, moved = shapes.WORKLOADS[name], []

    def count(*program):
        moved.append(traffic.count(offline.compile_for(*program)).bytes)

    monkeypatch.setattr(contestants.measure, "compile_later", lambda pool, *program: count(*program))
    values = {
        name: jnp.zeros(s.shape, s.dtype) if s.size == case.width else s for name, s in shapes.structs(case).items()
    }
    time_norms._enter(time_norms.Contestant("flax", Workload(name, case)), [values], machine.cpu(), None)
    layer = (nn.LayerNorm if case.center else nn.RMSNorm)(dtype=jnp.bfloat16)
    count(layer.apply, jax.eval_shape(layer.init, jax.random.key(0), values["x"]), values["x"])
    forward, _, backward, training, own_forward = moved
    assert forward == own_forward == next(cost.norm_rows(Workload(name, case), "flax", device.H100))["bytes"]
    assert backward <= 1.01 * (training - forward)


def test_timing_only_others_is_a_failure_unless_asked_for(bench, gpu, scripted, monkeypatch):
    """With no kernel a model still runs, on XLA."""
    monkeypatch.setattr(time_block, "rows", lambda *_: [[BLOCK_ON_XLA]])
    for backend in scripted.values():
        backend.missing = lambda call: "it is not installed"
    run = bench(f"time {SMALL} --operation block")
    assert run.rows("time", implementation="flax", status="ok") and run.rows("block_time", status="ok")
    assert run.status == 1 and "Nothing was measured for any norm of ours" in run.out
    assert bench("time --operation block").status == 0
    assert bench(f"time {SMALL} --implementation flax").status == 0  # Nothing of ours was asked for.


def test_short_is_the_headline_shapes(bench, gpu):
    run = bench("time --short --budget 1e-9")
    assert {row.get("workload") for row in run.document["rows"]} == {"Llama 3 8B", "GPT-2", "Llama 3 8B, residual"}


def test_a_shape_too_large_is_a_row(bench, gpu, monkeypatch):
    def exhaust(self, copies):
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 5120 bytes.")

    monkeypatch.setattr(periodic.Inputs, "for_timing", exhaust)
    run = bench("time --shape 999999999x4096 20x128 --operation rms_norm --implementation triton")
    assert run.status == 1 and "Nothing was measured for triton" in run.out
    assert {(row["rows"], row["note"][:20]) for row in run.rows("time")} == {
        (999999999, "too large: needs abo"),
        (20, "too large: the devic"),
    }


def test_an_interrupted_run_keeps_its_rows(bench, gpu, cupti, monkeypatch):
    starts = iter([cupti._cupti_init] * 9)  # In the forward, two contestants are listed once and sampled thrice.

    def start():
        if (real := next(starts, None)) is None:
            raise KeyboardInterrupt
        real()

    monkeypatch.setattr(cupti, "_cupti_init", start)
    run = bench(f"time {SMALL} --implementation flax")
    assert (run.status, run.document["complete"]) == (130, False)
    assert [(row["phase"], row["status"]) for row in run.rows("time")] == [("forward", "ok")] * 2
    assert "forward" in run.out and "interrupted" in run.err


@pytest.mark.slow
def test_when_time_is_short_each_back_end_runs_in_its_first_mode(bench, gpu, scripted, monkeypatch):
    monkeypatch.setattr(time_norms, "_ENTERING_SHARE", 0)
    run = bench("time --shape 20x128 --operation rms_norm --budget 1000")
    timed = [(row["implementation"], row["mode"]) for row in run.rows("time", phase="forward", status="ok")]
    assert timed == [(name, "default") for name in ("copy", "flax", *backends.BACKENDS)]
    assert {row["note"] for row in run.rows("time", status="skipped")} == {"out of time; give a larger --budget"}


@pytest.mark.slow
def test_the_cpu_times_the_fallback_and_its_growth_but_never_the_interpreter(bench):
    run = bench("time --shape 4x128 40x128 --operation rms_norm --dtype f32 --implementation xla triton")
    assert run.status == 1 and "Nothing was measured for triton." in run.out
    assert (run.document["machine"]["gpu"], run.document["machine"]["timer"]) == (None, "wall clock")
    assert len(run.rows("time", implementation="xla", status="ok")) == 6
    assert len(run.rows("time", implementation="triton", status="skipped")) == 6
    assert "Time at ten times the rows" in run.out


def test_built_in_workloads():
    on_gpu = time_norms.workloads(Selection(), machine.Machine("", device.H100))
    assert {each.name: each.case for each in on_gpu} == shapes.WORKLOADS
    on_cpu = [each.case for each in time_norms.workloads(Selection(), machine.cpu())]
    sizes = {(selection.operation(case), case.dtype, selection.rows(case)) for case in on_cpu}
    grown = {(operation, dtype) for operation, dtype, rows in sizes if (operation, dtype, 10 * rows) in sizes}
    assert grown == {
        (operation, dtype) for operation in ("layer_norm", "rms_norm") for dtype in ("float32", "bfloat16")
    }


@pytest.mark.parametrize("operation", selection.NORMS)
def test_every_operation_can_be_chosen_with_or_without_a_shape(operation):
    assert {selection.operation(each.case) for each in Selection(operations=(operation,)).workloads()} == {operation}
    (workload,) = Selection(((6, 10),), (operation,), ("float16",)).workloads()
    assert str(workload) == f"{operation} 6x10 float16"
    assert shapes.structs(workload.case)["x"].dtype == jnp.float16


def test_a_residual_dtype_chooses_the_operations_and_the_cases_that_have_one():
    chosen = flags.selected(flags.parse(["check", "--residual-dtype", "f32"]))
    assert {(each.case.residual, each.case.total_dtype) for each in chosen.workloads()} == {("float32", "float32")}
    assert {label.split(":")[0] for label, case in cases.all_cases().items() if chosen.admits(case)} >= {
        "f32 residual stream"
    }
    assert not chosen.admits(selection.case_of("add_rms_norm", 4, 8))
    assert not Selection(result_dtype="float32").admits(selection.case_of("rms_norm", 4, 8))


@pytest.mark.slow
def test_a_block_is_checked_and_timed_before_and_after_the_swap(bench, gpu, scripted, monkeypatch):
    configs = Selection.configs
    monkeypatch.setattr(Selection, "configs", lambda *arguments: configs(*arguments)[:1])
    scripted["triton"].spoil = lambda call, plan, results: "dtotal" in call.tensors and results["dx"].fill(0)
    run = bench("time --operation block --shape 8x128 --implementation triton")
    assert run.status == 1
    assert [(row["phase"], row["variant"], row.get("speedup")) for row in run.rows("block_time")] == [
        *(("forward", variant, 1) for variant in ("flax", "swapped", "fused add")),
        ("training", "flax", 1),
        ("training", "swapped", 0.5),  # Four launches of 5 microseconds, against the stand-in's 10.
        ("training", "fused add", None),
    ]
    assert "dx is off by" in run.rows("block_time", status="failed")[0]["note"]
    assert [row["status"] for row in run.rows("wall_time", model="block")] == ["ok"] * 5 + ["failed"]


@pytest.mark.slow
def test_a_decoding_step_is_timed_by_the_wall_clock_as_a_user_would_run_it(bench, gpu, scripted, cupti, monkeypatch):
    configs, race, attached = Selection.configs, measure.race, []
    monkeypatch.setattr(Selection, "configs", lambda *arguments: configs(*arguments)[1:])
    monkeypatch.setattr(models, "DECODE_LAYERS", 2)
    monkeypatch.setattr(models, "VARIANTS", ("flax", "swapped"))
    monkeypatch.setitem(timers.COMPILER_OPTIONS, "an option that XLA rejects", True)
    monkeypatch.setattr(measure, "race", lambda *arguments: attached.append(cupti.attached) or race(*arguments))
    run = bench("time --operation decode --shape 1x32 --implementation triton")
    assert run.status == 0 and "step of 2 layers 1x32 bfloat16 linen rms_norm: wall clock time with XLA's" in run.out
    flax, swapped = run.rows("wall_time", model="decode", layers=2, param_dtype="bfloat16", status="ok")
    assert swapped["speedup"] == pytest.approx(flax["microseconds"] / swapped["microseconds"], rel=1e-4)
    assert (attached, cupti.attached) == ([False], False)
    assert len(cupti.launched) == 2 * 2 * (1 + swapped["samples"])  # Two norms a layer, checked once and then timed.
