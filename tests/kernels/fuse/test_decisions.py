"""What the pass decides on saved programs, and why. No kernel is compiled."""

import dataclasses

import pytest

from fusednorm.kernels.backends import triton as triton_backend
from fusednorm.kernels.backends.triton import support as triton_support
from fusednorm.kernels.fuse import records
from fusednorm.kernels.fuse.deciding import memory
from fusednorm.kernels.fuse.decisions import Verdict
from fusednorm.kernels.fuse.reasons import Reason
from fusednorm.kernels.fuse.verifying import verify
from fusednorm.kernels.hlo import editing, traffic
from fusednorm.kernels.ir.device import Gpu
from tests.kernels.fuse import saved
from tests.kernels.fuse.saved import TARGET, decided, load
from tests.kernels.fuse.support import MARKS, applied
from tests.processes import ROOT

pytestmark = MARKS
TENSOR = 4 * saved.X.size


def reasons(decisions):
    return {record.refusal and record.refusal.reason for record in decisions.records}


def test_a_training_step_gets_one_kernel_each_way():
    decisions = decided(load("step"))
    forward, backward, _ = decisions.records
    assert [(record.name, record.direction, record.kind, record.outcome) for record in decisions.records] == [
        ("norm", direction, "sum", "merged") for direction in ("forward", "backward", "backward")
    ]
    assert (forward.dtype, forward.shape, len(forward.replaced)) == ("float32", saved.X.shape, 3)
    assert [round(r.bytes_before / TENSOR) for r in (forward, backward)] == [3, 5]
    assert [round(r.bytes_after / TENSOR) for r in (forward, backward)] == [2, 3]
    assert forward.seconds_after < forward.seconds_before and len(decisions.kernels) == 2


LEFT = {
    "rms": Reason.NO_GAIN,
    "sine": Reason.OPERATION,
    "transposed": Reason.LAYOUT,
    "split": Reason.COLLECTIVE,
    "columns": Reason.SUM_OVER_ROWS,
    "outside": Reason.OUTSIDE,
}


@pytest.mark.parametrize("name", LEFT)
def test_a_reduction_that_is_left_has_its_true_reason(name):
    decisions = decided(load(name))
    assert not decisions.kernels and reasons(decisions) == {LEFT[name]} and decisions.records[0].outcome == "left"


def test_a_start_that_is_no_plain_counter_is_worked_out_before_the_kernel(monkeypatch):
    (kernel,) = decided(load("counter")).kernels
    assert len(kernel.prepared) == 1
    monkeypatch.setattr(editing, "LAST_START", 2)
    assert reasons(decided(load("counter"))) == {Reason.LOOP_INDEX}


@pytest.mark.parametrize("name", LEFT)
def test_when_forced_it_merges_what_is_legal(name):
    program = load(name, is_forced=True)
    verify(program, decisions := decided(program))
    outcome = ("merged", {None}) if name == "rms" else ("partly merged", {LEFT[name]})
    assert (decisions.records[0].outcome, reasons(decisions)) == outcome


@pytest.mark.parametrize(
    ("verdict", "reason", "is_legal"),
    [
        (Verdict(arithmetic_share=3), Reason.ARITHMETIC, True),
        (Verdict(spills=True), Reason.TOO_LARGE, True),
        (Verdict(fits=False), Reason.TOO_LARGE, False),
    ],
    ids=["arithmetic", "spills", "shared memory"],
)
def test_a_bad_kernel_is_declined_unless_it_is_forced_and_can_run(verdict, reason, is_legal):
    decisions = decided(load("overwritten"), verdict=verdict)
    assert not decisions.kernels and reasons(decisions) == {reason}
    assert bool(decided(load("overwritten", is_forced=True), verdict=verdict).kernels) == is_legal


def test_a_merge_that_takes_more_memory_is_declined(monkeypatch):
    monkeypatch.setattr(memory, "_SLACK", 0.5)
    assert reasons(decided(load("step"))) == {Reason.MEMORY}


def test_a_program_that_fills_the_gpu_is_left():
    decisions = decided(load("step"), TARGET._replace(memory_bytes=3 * TENSOR))
    assert not decisions.kernels and reasons(decisions) == {Reason.FULL_GPU}


@pytest.mark.filterwarnings("ignore:fusednorm is running unfused")
def test_an_old_gpu_is_left():
    assert reasons(decided(load("step"), TARGET._replace(gpu=Gpu("Tesla T4", 75, 40)))) == {Reason.UNSUPPORTED}


def test_a_small_call_is_left_where_it_would_split_a_cuda_graph(monkeypatch):
    for module in (triton_backend, triton_support):
        monkeypatch.setattr(module, "joins_cuda_graphs", lambda: False)
    monkeypatch.setattr("fusednorm.kernels.backends.choice._SMALL_BYTES", 2 * TENSOR)
    assert reasons(decided(load("overwritten"))) == {Reason.SMALL}


def test_deciding_and_applying_leave_the_program_as_it_was():
    program = load("step")
    before = program.message.SerializeToString()
    applied(program, decided(program))
    assert program.message.SerializeToString() == before


def test_the_applied_program_has_the_kernels_and_the_records():
    program = load("step")
    decisions = decided(program)
    final = applied(program, decisions)
    counted = traffic.of_program(final)
    assert records.read(final) == list(decisions.records) and len(counted.launches) == 3
    assert counted.kernels == ["triton"] * 2 and counted.bytes == pytest.approx(5 * TENSOR, rel=0.03)


def test_the_manual_says_what_to_do_about_each_reason():
    manual = (ROOT / "docs" / "report.md").read_text()
    assert [reason for reason in Reason if f"| {reason.value} |" not in manual] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", saved.PROGRAMS)
def test_todays_xla_gives_the_same_decisions(name):
    """If this fails, write the saved programs again."""

    def outcomes(program):
        return [dataclasses.replace(record, replaced=len(record.replaced)) for record in decided(program).records]

    assert outcomes(saved.parsed(saved.text_of(name))) == outcomes(load(name))
