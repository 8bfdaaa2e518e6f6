"""Runs a case, forward and backward, and holds each result to its bound against the oracle."""

from fusednorm.bench.accuracy.bounds import Error, errors, expected, failures, verdict
from fusednorm.bench.accuracy.case import Case, forward, inputs, run, step

__all__ = ["Case", "Error", "errors", "expected", "failures", "forward", "inputs", "run", "step", "verdict"]
