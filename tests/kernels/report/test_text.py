import dataclasses

import numpy as np
import pytest

from fusednorm.kernels.report import text
from fusednorm.kernels.report.figures import Comparison, Counts, Measurement, Shares
from fusednorm.kernels.report.listing import Fate, FoundNorm


def test_repeated_layers_fold_into_one_line():
    def norm(name, fused=True):
        return FoundNorm(
            name, "rms_norm", (8, 64), np.dtype("float32"), *[Fate("merged") if fused else Fate("left", "so")] * 2
        )

    norms = [norm(f"gpt2/h_{layer}/ln_1") for layer in range(12)] + [norm("gpt2/h_12/ln_1", fused=False)]
    norms += [norm(f"model.py:{line}:4 (f)") for line in (10, 10, 20)]
    assert [line.split("rms_norm")[0].split() for line in text.norm_lines(norms)[1:-1]] == [
        ["gpt2/h_*/ln_1", "12"],
        ["gpt2/h_12/ln_1", "1"],
        ["model.py:10:4", "(f)", "2"],
        ["model.py:20:4", "(f)", "1"],
    ]
    assert text.norm_lines(norms)[2].endswith("left [1]   left [1]") and text.norm_lines(norms)[-1].endswith("so.")


BEFORE = Counts(9, 1000, 50, 0, 0, 0, estimated_seconds=1.0)


@pytest.mark.parametrize(
    ("changes", "measured", "words"),
    [
        ({"bytes": 900, "estimated_seconds": 0.98}, None, "gains: it takes 2.0% less time, by the estimate."),
        ({"bytes": 900, "estimated_seconds": 0.996}, None, "gains nothing: it takes 0.4% less time, by the estimate."),
        ({"bytes": 900, "estimated_seconds": 1.01}, None, "loses: it takes 1.0% more time, by the estimate."),
        (
            {"launches": 10, "temporary_bytes": 60, "collective_bytes": 1},
            None,
            "gains nothing: it takes as much time, by the estimate, "
            "and needs more launches and more temporary memory and more communication.",
        ),
        (
            {"collectives": 1},
            None,
            "gains nothing: it takes as much time, by the estimate, and needs more communication.",
        ),
        ({"bytes": 900, "estimated_seconds": None}, None, "gains: it moves 10.0% fewer bytes."),
        ({"estimated_seconds": 0.5}, Measurement(1.0, 1.2, 0, 1), "loses: it takes 20.0% more time."),
    ],
)
def test_the_verdict_is_plain(changes, measured, words):
    comparison = Comparison(BEFORE, dataclasses.replace(BEFORE, **changes), measured)
    assert text.verdict("training", comparison) == f"In training fuse {words}"


@pytest.mark.parametrize(("seconds", "is_explained"), [(0.95, False), (0.5, True)])
def test_a_gain_beyond_the_norms_share_is_explained(seconds, is_explained):
    after = dataclasses.replace(BEFORE, estimated_seconds=seconds)
    lines = text.share_lines({"step": Comparison(BEFORE, after, shares=Shares(0.2, 0.1, 0.7, 0))})
    assert ("such as a softmax" in " ".join(lines)) == is_explained
