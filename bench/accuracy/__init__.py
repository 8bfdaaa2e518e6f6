"""Runs a case, forward and backward, and holds each result to its bound against the oracle."""

from fusednorm.bench.accuracy.bounds import Error, errors, expected, verdict
from fusednorm.bench.accuracy.case import Case, forward, inputs, step

__all__ = ["Case", "Error", "errors", "expected", "forward", "inputs", "step", "verdict"]
