"""Real models, and the README's table of them. SmolLM2 needs the `examples` extra, and is downloaded."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples import model_table, smollm2
from fusednorm import fuse, report
from tests import machine_code
from tests.functions import assert_close
from tests.machine_code.support import with_sms

pytestmark = pytest.mark.gpu_compiler
README = model_table.README.read_text()
# Which norms are fused, and the report's lines for them. Llama's first shares XLA's kernel with the embedding's gather.
NORMS = {"bert": ([True] * 25, 3), "llama": ([False] + [True] * 4, 5)}


def test_the_readme_has_a_row_for_every_model():
    table = README.partition(model_table.HEADER)[2].partition("\n\n")[0]
    assert re.findall(r"^\| (.*?) \|", table, re.M) == [
        *model_table.MAXTEXT.values(),
        *(label for label, _ in model_table.MODELS.values()),
    ]
    narrow = README.partition(model_table.NARROW_HEADER)[2].partition("\n\n")[0]
    assert re.findall(r"^\| (.*?) \|", narrow, re.M) == list(model_table.NARROW.values())


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("dreamer block", marks=pytest.mark.slow),
        pytest.param("llama", marks=[pytest.mark.others, pytest.mark.long]),
        pytest.param("bert", marks=[pytest.mark.others, pytest.mark.long]),
        pytest.param("smollm2", marks=[pytest.mark.slow, pytest.mark.long]),
    ],
)
def test_the_readmes_figures_are_current(name):
    """If this fails, run examples/model_table.py."""
    found = model_table.report(name)
    assert model_table.row(name, found) in README
    assert name != "dreamer block" or f"{model_table.row(name, found)} {model_table.swap_cell(name, found)}" in README
    assert ("L2 cache" in str(found)) == (name in ("smollm2", "bert", "llama"))
    if name.endswith(" block"):
        assert found.inference.bytes_ratio <= 1.005 and found.training.bytes_ratio <= 0.76
        assert all(
            c.after.temporary_bytes <= 1.05 * c.before.temporary_bytes for c in (found.inference, found.training)
        )
    if name in NORMS:
        assert ([norm.fused for norm in found.norms], len(re.findall("_norm  ", str(found)))) == NORMS[name]


@pytest.mark.others
def test_an_equinox_module_as_the_function_has_its_parameters_differentiated():
    import equinox as eqx

    layer = eqx.filter_eval_shape(eqx.nn.Embedding, 4096, 1024, key=jax.random.key(0))
    assert report(layer, np.array(3)).training.before.bytes == pytest.approx(4096 * 1024 * 4, rel=0.01)


@pytest.mark.slow
@pytest.mark.long
def test_the_example_prints_its_report_and_perplexities(monkeypatch, capsys):
    """The whole model's report is in the README's table, so here it is of one layer."""

    def of_one_layer(apply, variables, tokens):
        model = apply.__self__.clone(config=dataclasses.replace(apply.__self__.config, num_hidden_layers=1))
        return report(model.apply, variables, tokens[:1, :128])

    monkeypatch.setattr("fusednorm.report", of_one_layer)
    smollm2.main(["--dtype", "float32", "--tokens", "12"])
    printed = capsys.readouterr().out
    plain, fused = map(float, re.findall(r"with(?:out)? fuse +(\d+\.\d+)", printed))
    assert "SmolLM2/layers_0/input_layernorm" in printed
    assert plain < 200  # A mistake in porting the weights gives thousands.
    assert fused == pytest.approx(plain, rel=1e-4)


@pytest.mark.slow
@pytest.mark.machine_code
def test_a_layers_real_activations_in_f32_as_ptx():
    model, variables = smollm2.load(jnp.float32)
    assert model.config == smollm2.Config()
    tokens = smollm2.tokenize(smollm2.TEXT.read_text())[None, :40]
    first = model.clone(config=dataclasses.replace(model.config, num_hidden_layers=13))
    capture = {"capture_intermediates": lambda module, _: isinstance(module, smollm2.Layer)}
    (x,) = jax.jit(lambda v: first.apply(v, tokens, **capture))(variables)[1]["intermediates"]["layers_12"]["__call__"]
    assert np.abs(x).max() > 1000 * np.median(np.abs(x))  # The first token's outliers.
    layer, parameters = smollm2.Layer(model.config, None), {"params": variables["params"]["layers_13"]}

    def step(function):
        return jax.value_and_grad(lambda *a: jnp.square(function(*a) - a[1]).mean(), (0, 1))

    got, launches = machine_code.run(step(fuse(layer.apply)), parameters, x, gpu=with_sms(1))
    assert sum("backward" in launch.kernel.name for launch in launches) >= 2
    assert_close(got, jax.jit(step(layer.apply))(parameters, x), 1e-4)
