"""The example, on the real model. It needs the `examples` extra, and downloads the model from Hugging Face."""

import importlib
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util

from fusednorm import fuse_norms
from fusednorm.bench import accuracy
from fusednorm.bench.workloads import shapes
from tests import machine_code
from tests.backends import HAS_PALLAS
from tests.flax_layers.support import count_norms
from tests.machine_code.support import backward_launch, with_sms

pytestmark = pytest.mark.slow
ROWS = 75  # Tokens. On one SM they make about ten trips of a backward's loop, and end in part of a tile.


@pytest.fixture(scope="module")
def example():
    return importlib.import_module("examples.distilgpt2")  # Here, so that collecting needs no extra.


@pytest.fixture(scope="module")
def loaded(example):
    return *example.load(jnp.bfloat16), example.tokenize(example.TEXT.read_text())


def test_perplexity(example, capsys):
    example.main([])
    flax, ours, native = map(float, re.findall(r"(\d+\.\d+)  [+-]", capsys.readouterr().out))
    assert flax < 50  # A mistake in porting the weights gives thousands.
    assert ours == pytest.approx(flax, rel=0.002)
    assert native == pytest.approx(flax, rel=0.01)


def test_every_norm_is_swapped_and_only_norms_stay_in_f32(loaded):
    model, variables, tokens = loaded
    assert count_norms(fuse_norms(model).apply, variables, tokens) == {"fused": 13, "flax": 0}
    for path, leaf in jax.tree.leaves_with_path(variables):
        assert leaf.dtype == (jnp.float32 if path[-2].key.startswith("ln_") else jnp.bfloat16), path


@pytest.fixture(scope="module")
def norms(loaded):
    """Each norm's operands and cotangents under the model's loss, and the model's own `dscale` and `dresidual`.

    A norm's input is the sum of the stream and the branch before it. The first token's row holds the largest outliers.
    """
    model, variables, tokens = loaded
    is_branch = re.compile("wpe|attn_c_proj|mlp_c_proj").fullmatch

    def loss(variables, nudges):
        """A nudge is a zero that is added to a module's output, so its gradient is that output's cotangent."""
        seen, latest = [], {}

        def record(proceed, args, kwargs, context):
            module, output = context.module, proceed(*args, **kwargs)
            if context.method_name != "__call__":
                return output
            if isinstance(module, nn.LayerNorm):
                parameters = {name: value[None] for name, value in module.variables["params"].items()}
                paths.append(module.path)
                seen.append({"x": args[0], **parameters, **latest})
                latest["stream"] = args[0]
                return output + nudges["dy"][len(seen) - 1]
            if is_branch(module.name or ""):
                latest["branch"] = output
                return output + nudges["dbranch"][len(seen)]
            latest.setdefault("stream", output)  # The words' embeddings.
            return output

        with nn.intercept_methods(record):
            logits = model.apply(variables, tokens[:ROWS])
        return -jax.nn.log_softmax(logits)[np.arange(ROWS), tokens[1 : ROWS + 1]].mean(), seen

    paths, zeros = [], jnp.zeros((14, ROWS, model.width), jnp.bfloat16)
    differentiate = jax.jit(jax.grad(loss, (0, 1), has_aux=True))
    (gradients, cotangents), seen = jax.device_get(differentiate(variables, {"dy": zeros, "dbranch": zeros}))
    gradients = traverse_util.flatten_dict(gradients["params"])
    for index, (norm, path) in enumerate(zip(seen, paths, strict=True)):
        # What comes back to a sum past its norm is the next sum's cotangent, which the next branch gets too.
        norm |= {"dy": cotangents["dy"][index], "dtotal": cotangents["dbranch"][index + 1]}
        norm |= {"dscale": gradients[*path, "scale"][None], "dresidual": cotangents["dbranch"][index]}
    assert len(seen) == 13
    assert max(np.abs(norm["x"]).max() for norm in seen) > 256  # Its square overflows f16.
    return seen


@pytest.mark.parametrize(("dtype", "promote_stats"), [("float16", True), ("float16", False), ("bfloat16", False)])
def test_real_activations_through_the_interpreted_kernels(norms, dtype, promote_stats):
    case = accuracy.Case((16, 768), dtype, epsilon=1e-5, promote_stats=promote_stats)
    step = jax.jit(accuracy.step(case, implementation="triton", interpret=True))
    for index, norm in enumerate(norms):
        real = {"x": norm["x"][:16].astype(jnp.dtype(dtype)), "scale": norm["scale"], "bias": norm["bias"]}
        values = accuracy.inputs(case) | real
        errors = accuracy.errors(case, jax.device_get(step(values)), values)
        assert all(error.ok for error in errors.values()), (index, errors)


@pytest.mark.machine_code
@pytest.mark.gpu_compiler
@pytest.mark.parametrize(
    ("backend", "residual"),
    [
        ("triton", "bfloat16"),
        pytest.param("pallas", None, marks=pytest.mark.skipif(not HAS_PALLAS, reason="Mosaic GPU needs JAX 0.11")),
    ],
)
def test_real_activations_and_gradients_through_the_machine_code(norms, backend, residual):
    case = accuracy.Case((ROWS, 768), "bfloat16", residual=residual, epsilon=1e-5)
    step = machine_code.Executable(accuracy.step(case, implementation=backend), shapes.structs(case), gpu=with_sms(1))
    for index, norm in enumerate(norms):
        real = norm | ({"x": norm["branch"], "residual": norm["stream"]} if residual else {})
        values = {name: real[name] for name in case.types}
        results, launches = step(values)
        assert max(backward_launch(launches, backend).trips) >= 10
        errors, truth = accuracy.errors(case, results, values), accuracy.expected(case, values)
        assert all(error.ok for error in errors.values()), (index, errors)
        for name in ("y", "dx"):
            assert np.mean(results[name] == truth[name].astype(jnp.bfloat16)) >= 0.99, (index, name)
        # The model's gradients show that the values above are really its own.
        for name in {"dscale", "dresidual"} & results.keys():
            ours, flax = results[name].astype(np.float32), norm[name].astype(np.float32)
            assert np.linalg.norm(ours - flax) < 0.01 * np.linalg.norm(flax), (index, name)
