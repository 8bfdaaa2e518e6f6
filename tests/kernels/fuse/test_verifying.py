"""`verify` accepts what `decide` gives, and rejects each kind of wrong decision."""

import dataclasses

import pytest

from fusednorm.kernels.fuse.decisions import Kernel
from fusednorm.kernels.fuse.verifying import VerificationError, verify
from fusednorm.kernels.hlo import editing
from tests.kernels.fuse.saved import TARGET, decided, load
from tests.kernels.fuse.support import MARKS

pytestmark = MARKS


def rejected(name, change, fault, is_forced=False):
    """`change` gives other entries for those of the program's one schedule."""
    program = load(name, is_forced)
    verify(program, decisions := decided(program))
    (schedule,) = decisions.schedules
    wrong = dataclasses.replace(schedule, entries=tuple(change(*schedule.entries)))
    with pytest.raises(VerificationError, match=fault):
        verify(program, dataclasses.replace(decisions, schedules=(wrong,)))


def with_output(kernel, name, **fields):
    return dataclasses.replace(kernel, outputs=kernel.outputs | {name: kernel.outputs[name]._replace(**fields)})


def test_a_read_that_moves_past_a_write():
    def change(kernel, *rest):
        """A second kernel reads x, but only once its first row has been replaced."""
        return kernel, *rest, dataclasses.replace(kernel, replaced=())

    rejected("overwritten", change, r"fusednorm_merged\w+ would read x\S* after fusion-\w+ wrote over it")


def test_a_read_between_the_start_and_the_end_of_a_write():
    def change(kernel, *rest):
        return kernel, *rest[:-1], dataclasses.replace(kernel, replaced=()), rest[-1]

    rejected("overwritten", change, "after fusion-start wrote over it")


def test_a_read_before_its_write():
    rejected("step", lambda forward, barrier, *rest: (barrier, forward, *rest), "before it is written")


def test_a_result_that_nothing_gives():
    rejected("step", lambda *entries: entries[:-1], "the caller would read .* before it is written")


def test_a_result_over_an_operand_that_is_read_later():
    def change(forward, *rest):
        largest = max(forward.outputs, key=lambda name: forward.outputs[name].type.size)
        return with_output(forward, largest, overwrites="x"), *rest

    rejected("step", change, "would read .* wrote over it")


def test_a_result_over_an_argument_that_is_not_donated():
    rejected("rms", lambda kernel: [with_output(kernel, "y", overwrites="x")], "the caller would read", is_forced=True)


def test_a_result_over_an_operand_of_another_size():
    rejected("overwritten", lambda kernel, *rest: (with_output(kernel, "y", overwrites="w"), *rest), "another size")


def test_a_collective_that_loses_its_turn():
    def change(kernel, start, done, *rest):
        return kernel, done, start, *rest

    rejected("split", change, "would no longer follow", is_forced=True)


def test_more_partial_sums_than_xla_can_finish(monkeypatch):
    def change(*entries):
        monkeypatch.setattr(editing, "most_slabs", lambda are_adjacent: 8)
        return entries

    rejected("step", change, "can't finish the partial sums")


def test_more_memory_than_the_gpu_has():
    program = load("step", is_forced=True)
    decisions = decided(program)
    assert all(isinstance(each, Kernel) and each.build.is_forced for each in decisions.kernels)
    with pytest.raises(VerificationError, match="would be alive at once"):
        verify(program, dataclasses.replace(decisions, target=TARGET._replace(memory_bytes=0)))
