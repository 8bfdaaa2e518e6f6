"""Fails a test in which `fuse`'s pass raised. Users get only a warning, and a program that would pass most tests."""

import traceback

import pytest

from fusednorm.kernels.fuse import hook

WARNING = "fusednorm merged nothing in this program"
_report, _faults = hook.report_fault, []


def record(error):
    """Takes the place of `hook.report_fault`. It can't raise, since XLA is its caller."""
    _faults.append(error)
    _report(error)


def take():
    """The faults since the last call, which then fail no test."""
    found, _faults[:] = list(_faults), []
    return found


def check(is_expected=False):
    found = take()
    if found and not is_expected:
        pytest.fail("fuse's pass raised:\n" + "".join(traceback.format_exception(found[0])), pytrace=False)
    if is_expected and not found:
        pytest.fail("the test is marked pass_fault, but fuse's pass did not raise", pytrace=False)
