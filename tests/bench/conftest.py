"""Stand-ins for what only a GPU has, so that the rest of the GPU path runs here."""

import dataclasses
import json

import numpy as np
import pytest

from fusednorm.bench import cli
from fusednorm.bench.timing import machine, measure
from fusednorm.kernels import backends, reference
from fusednorm.kernels.backends.planning import tuning
from fusednorm.kernels.compat import staging
from fusednorm.kernels.ir import device
from fusednorm.kernels.ir.operands import unit_axes
from fusednorm.kernels.ir.spec import Operation
from fusednorm.kernels.tuner import timers


@dataclasses.dataclass
class Outcome:
    status: int
    document: dict | None
    out: str
    err: str

    def rows(self, kind, **fields):
        return [r for r in self.document["rows"] if r["kind"] == kind and all(r.get(f) == v for f, v in fields.items())]


@pytest.fixture
def bench(tmp_path, capsys, monkeypatch):
    """Runs a command line, on the CPU, and reads its results file."""
    monkeypatch.setattr(measure, "_MOST_ROUNDS", 3)
    monkeypatch.setattr(machine, "use_only_cpu", lambda: None)
    monkeypatch.setattr(machine, "detect", machine.cpu)

    def run(command):
        file = tmp_path / "results.json"
        status = cli.main([*command.split(), "--json", str(file)])
        return Outcome(status, json.loads(file.read_text()) if file.exists() else None, *capsys.readouterr())

    return run


@pytest.fixture(autouse=True)
def tuning_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDNORM_TUNING_DIR", str(tmp_path / "tuning"))
    return tmp_path / "tuning"


class Cupti:
    """Reports the kernels that were entered in `launched`, or else one of 10 microseconds."""

    def __init__(self):
        self.active = False
        self.attached = False
        self.launched = []

    def _cupti_init(self):
        assert not self.active
        self.active = self.attached = True
        self.launched.clear()

    def _cupti_get_timings(self, finalize):
        assert self.active
        self.active, self.attached = False, not finalize
        return list(self.launched) or [("fusion", 0.01)]


@pytest.fixture
def cupti(monkeypatch):
    stand_in = Cupti()
    monkeypatch.setattr(timers, "cupti", lambda: stand_in)
    return stand_in


@pytest.fixture
def gpu(bench, cupti, monkeypatch):
    """A GPU whose kernels run in the interpreter, with a cache so small that each sample is one call."""
    here = dataclasses.replace(machine.of_gpu(device.INTERPRETED), rotation_bytes=16, memory_bytes=10**9)
    monkeypatch.setattr(machine, "detect", lambda: here)
    return here


class ScriptedBackend:
    """Computes the reference, but takes as long as its plan says, and can be told to go wrong."""

    def __init__(self, name, cupti):
        self.name, self.cupti = name, cupti
        self.plans = [{"microseconds": 5}]
        self.spoil = lambda call, plan, results: None
        self.reason = None

    def missing(self, call):
        return None

    def refusal(self, call):
        return self.reason

    def joins_cuda_graphs(self):
        return True

    def candidates(self, call):
        return [dataclasses.make_dataclass("Plan", plan, frozen=True)(**plan) for plan in self.plans]

    def run(self, call, arrays):
        plan = tuning.tuned_plan(self.name, call) or self.plans[0]
        if plan.get("compiles") == 0:
            raise RuntimeError("ptxas gave up")
        wanted = tuple(t._replace(broadcast=unit_axes(t.shape)) for t in call.results)
        values = reference.evaluate(
            Operation(call.kind, call.spec, call.region, call.operands, wanted), *arrays.values()
        )
        names = [result.name for result in wanted]

        def launch(*values):
            self.cupti.launched.append((self.name, plan["microseconds"] / 1e3))
            results = dict(zip(names, map(np.array, values), strict=True))
            self.spoil(call, plan, results)
            return list(results.values())

        return dict(zip(names, staging.host_call(launch, values, call.results), strict=True))


@pytest.fixture
def scripted(cupti, monkeypatch):
    stand_ins = {name: ScriptedBackend(name, cupti) for name in backends.BACKENDS}
    monkeypatch.setattr(backends, "load", stand_ins.__getitem__)
    return stand_ins
