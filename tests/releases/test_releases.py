"""What was written against a release, or stored with it, works today. `record.py` made each folder here."""

import json
import logging
import pathlib
import pickle

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import serialization

import fusednorm
from fusednorm.bench import cli
from fusednorm.bench.output import results
from fusednorm.bench.workloads import selection
from fusednorm.kernels.backends import pallas as pallas_backend
from fusednorm.kernels.backends import triton as triton_backend
from fusednorm.kernels.backends.planning import tuning
from fusednorm.kernels.ir.device import H100
from tests.flax_layers.support import count_norms
from tests.releases.record import X, linen_model, region_calls, signatures

# How many objects, results and tuned regions each release stored.
STORED = {"800d874": (5, 18, 0), "d3e886f": (7, 48, 44)}
pytestmark = pytest.mark.parametrize("release", [pathlib.Path(__file__).with_name(n) for n in STORED], ids=STORED)


def test_signatures_only_gain_optional_keywords(release):
    today = signatures()
    for name, released in json.loads((release / "signatures.json").read_text()).items():
        assert [parameter for parameter in today[name] if parameter in released] == released, name
        added = [parameter for parameter in today[name] if parameter not in released]
        assert all(kind == "KEYWORD_ONLY" and default is not None for _, kind, default in added), name


def test_pickles(release):
    stored = pickle.loads((release / "objects.pickle").read_bytes())
    assert [getattr(fusednorm, function.__name__) for function in stored["functions"]] == stored["functions"]
    assert len(stored["objects"]) == STORED[release.name][0] and isinstance(stored["refusal"], ValueError)
    if report := stored.get("report"):
        assert report.norms[0].fused and report.training.after.kernels == 2 and "layer_norm" in str(report)
        assert report.training.bytes_ratio < 1 and report.inference.measured is None
    for name, found in stored["objects"].items():

        def apply(x, found=found):
            return found.init_with_output(jax.random.key(0), x)[0] if isinstance(found, nn.Module) else found(x)

        np.testing.assert_allclose(apply(X), stored["results"][name], atol=1e-6, err_msg=name)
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
    chosen = {"triton": triton_backend.plan_for, "pallas": lambda call: pallas_backend.schedule(call).plan}
    for operation, width in (("rms_norm", 4096), ("add_layer_norm", 768), ("layer_norm_axis0", 128)):
        for call in selection.backend_calls(selection.case_of(operation, 32768, width), H100).values():
            choice = document["choices"].pop(tuning.key(call))
            assert tuning.tuned_backend(call) == choice["backend"]
            for name, plan in choice["plans"].items():
                assert plan.items() <= vars(chosen[name](call)).items()
    regions = {tuning.key(call): call for call in (region_calls() if STORED[release.name][2] else ())}
    regions = {key: call for key, call in regions.items() if key in document["choices"]}
    assert len(regions) == STORED[release.name][2]
    for key, call in regions.items():
        assert document["choices"].pop(key)["plans"]["triton"].items() <= vars(triton_backend.plan_for(call)).items()

    call = selection.backend_calls(selection.case_of("layer_norm", 64, 512), H100)["forward"]
    assert list(document["choices"]) == [tuning.key(call)]
    with caplog.at_level(logging.INFO, "fusednorm"):
        assert triton_backend.plan_for(call) == next(triton_backend.candidates(call))
    assert "ignoring the tuned triton plan" in caplog.text
