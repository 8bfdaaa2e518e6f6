"""What was written against a release, or stored with it, works today. `record.py` made each folder here."""

import functools
import json
import logging
import pathlib
import pickle

import jax
import numpy as np
import pytest
from flax import serialization

from fusednorm.bench import cli
from fusednorm.bench.output import results
from fusednorm.bench.workloads import selection
from fusednorm.kernels.backends import pallas as pallas_backend
from fusednorm.kernels.backends import triton as triton_backend
from fusednorm.kernels.backends.planning import tuning
from fusednorm.kernels.ir.device import H100
from tests.flax_layers.support import count_norms
from tests.releases import models
from tests.releases.record import X, linen_model, signatures

# How many models and results each release stored.
STORED = {"800d874": (5, 18), "d3e886f": (7, 48), "70b62da": (9, 48)}
pytestmark = pytest.mark.parametrize("release", [pathlib.Path(__file__).with_name(n) for n in STORED], ids=STORED)


def test_signatures_only_gain_optional_keywords(release):
    today = signatures()
    for name, released in json.loads((release / "signatures.json").read_text()).items():
        assert [parameter for parameter in today[name] if parameter in released] == released, name
        added = [parameter for parameter in today[name] if parameter not in released]
        assert all(kind == "KEYWORD_ONLY" and default is not None for _, kind, default in added), name


def test_pickled_models(release):
    stored = pickle.loads((release / "models.pickle").read_bytes())
    assert len(stored) == STORED[release.name][0]
    for name, (model, expected) in stored.items():
        apply = functools.partial(models.result, model)
        np.testing.assert_allclose(apply(X), expected, atol=1e-6, err_msg=name)
        assert count_norms(apply, X) == {"fused": 1, "flax": 0}, name


def test_a_checkpoint(release):
    target = {"variables": linen_model().init(jax.random.key(1), X), "y": X}
    stored = serialization.from_bytes(target, (release / "checkpoint.msgpack").read_bytes())
    np.testing.assert_allclose(linen_model().apply(stored["variables"], X), stored["y"], atol=1e-5)


def test_a_results_file(release, tmp_path):
    assert len(results.load(release / "results.json")["rows"]) == STORED[release.name][1]
    assert cli.main(["plot", "--json", str(release / "results.json"), "--output", str(tmp_path / "plot.png")]) == 0
    assert (tmp_path / "plot.png").stat().st_size > 10_000


@pytest.mark.filterwarnings("error")
def test_a_tuning_file(release, monkeypatch, caplog):
    monkeypatch.setenv("FUSEDNORM_TUNING_DIR", str(release))
    document = json.loads(tuning.path(H100).read_text())
    assert document["code"] != tuning.code_version()
    assert {key: choice._asdict() for key, choice in tuning.stored(H100).items()} == document["choices"]
    chosen = {"triton": triton_backend.plan_for, "pallas": lambda call: pallas_backend.schedule(call).plan}
    for operation, width in (("rms_norm", 4096), ("add_layer_norm", 768), ("layer_norm_axis0", 128)):
        for call in selection.backend_calls(selection.case_of(operation, 32768, width), H100).values():
            choice = document["choices"].pop(tuning.key(call))
            assert tuning.tuned_backend(call) == choice["backend"]
            for name, plan in choice["plans"].items():
                assert plan.items() <= vars(chosen[name](call)).items()

    call = selection.backend_calls(selection.case_of("layer_norm", 64, 512), H100)["forward"]
    assert [key for key in document["choices"] if "formula=" not in key] == [tuning.key(call)]
    with caplog.at_level(logging.INFO, "fusednorm"):
        assert triton_backend.plan_for(call) == next(triton_backend.candidates(call))
    assert "ignoring the tuned triton plan" in caplog.text
