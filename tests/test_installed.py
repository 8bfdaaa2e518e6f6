"""What a new user does first, with no variable set and no NNX. `.ci/fresh-install` runs these on an installed wheel."""

import os
import re
import subprocess
import sys

import pytest

from tests.documents import examples
from tests.kernels.fuse.support import NEEDS_THE_PASS
from tests.processes import ROOT

pytestmark = pytest.mark.slow
README = examples(ROOT / "README.md")


def run(program):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "XLA_", "FUSED"))}
    program += "\nimport os, sys; assert 'flax.nnx' not in sys.modules and not [n for n in os.environ if 'JAX_' in n]"
    done = subprocess.run([sys.executable, "-c", program], env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("norm", ["nn.LayerNorm()", "fusednorm.FusedLayerNorm()"])
def test_the_readmes_fuse_gives_gradients(norm):
    program = "import fusednorm\n" + README.partition("print(report(")[0].replace("nn.LayerNorm()", norm)
    assert run(program + "print(jnp.isfinite(grads['params']['layers_0']['kernel']).sum())") == "4096\n"


@NEEDS_THE_PASS
@pytest.mark.gpu_compiler
def test_the_readmes_report_counts_kernels():
    printed = run(README.replace("print(report(", "print(found := report(") + "\nprint(found.training.after)")
    # The norm has two kernels. The pass also merges the loss's own variance, each way.
    assert "In training fuse gains:" in printed and re.search(r"kernels=[234],", printed)
