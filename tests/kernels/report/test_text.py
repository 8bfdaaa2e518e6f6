import numpy as np
import pytest

from fusednorm.kernels.fusion.rewriting import FoundNorm
from fusednorm.kernels.report import text
from fusednorm.kernels.report.figures import Comparison, Counts, Measurement


def test_repeated_layers_fold_into_one_line():
    def norm(name, fused=True):
        return FoundNorm(name, (8, 64), np.dtype("float32"), fused, "so" * (not fused), fused_in_inference=fused)

    norms = [norm(f"gpt2/h_{layer}/ln_1") for layer in range(12)] + [norm("gpt2/h_12/ln_1", fused=False)]
    norms += [norm(f"model.py:{line}:4 (f)") for line in (10, 10, 20)]
    assert [line.split("rms_norm")[0].split() for line in text.norm_lines(norms)[1:-1]] == [
        ["gpt2/h_*/ln_1", "12"],
        ["gpt2/h_12/ln_1", "1"],
        ["model.py:10:4", "(f)", "2"],
        ["model.py:20:4", "(f)", "1"],
    ]
    assert text.norm_lines(norms)[2].endswith("XLA [1]    XLA [1]") and text.norm_lines(norms)[-1].endswith("so.")


@pytest.mark.parametrize(
    ("after", "measured", "words"),
    [
        (Counts(9, 900, 50, 2), None, "gains: it moves 10.0% fewer bytes."),
        (Counts(9, 998, 50, 2), None, "gains nothing: it moves 0.2% fewer bytes."),
        (Counts(9, 1000, 60, 2), None, "gains nothing: it moves as many bytes, and needs more temporary memory."),
        (Counts(10, 1002, 50, 2), None, "loses: it moves 0.2% more bytes, and needs more launches."),
        (Counts(9, 900, 50, 2), Measurement(1.0, 1.2, 0, 1), "loses: it takes 20.0% more time."),
    ],
)
def test_the_verdict_is_plain(after, measured, words):
    assert text.verdict("training", Comparison(Counts(9, 1000, 50, 0), after, measured)) == f"In training fuse {words}"
