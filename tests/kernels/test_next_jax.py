"""A JAX whose private modules have moved costs speed, and nothing else."""

import importlib
import pathlib
import re

import jax
import numpy as np
import pytest

from fusednorm import layer_norm
from fusednorm.bench.accuracy import Case
from fusednorm.bench.workloads import shapes
from fusednorm.kernels import backends, offline
from fusednorm.kernels.hlo import traffic
from fusednorm.kernels.ir.device import H100
from tests import processes

WITHOUT_PRIVATE_JAX = """
import builtins, warnings
import jax, numpy as np

real_import = builtins.__import__
def guarded(name, globals=None, *rest, **options):
    is_ours = (globals or {}).get("__name__", "").startswith("fusednorm")
    if is_ours and name.startswith(("jax._src", "jax.experimental", "jaxlib")):
        raise ModuleNotFoundError(f"No module named {name!r}")
    return real_import(name, globals, *rest, **options)
builtins.__import__ = guarded
warnings.simplefilter("always", RuntimeWarning)
warnings.showwarning = lambda message, *_: print("warning:", message)

import fusednorm, fusednorm.flax_layers.nnx
from fusednorm.kernels import offline
from fusednorm.kernels.hlo import traffic

def step(scale, x, **options):
    loss = lambda scale: ((fusednorm.layer_norm(x, scale, **options) - 2 * (x - 2) / 3) ** 2).mean()
    return jax.value_and_grad(loss)(scale)

scale, x = np.ones(4, np.float32), np.float32([[5, -1, 5, -1]])
for _ in range(30):
    scale = scale - jax.jit(step)(scale, x)[1]
print("trained:", np.round(scale, 3))

builtins.__import__ = real_import
offline.devices()  # Compile-only devices are experimental.
builtins.__import__ = guarded
for kind, count in (("Auto", 1), ("Auto", 8), ("Explicit", 8)):
    mesh = jax.sharding.Mesh(np.array(offline.devices()[:count]), "rows", (jax.sharding.AxisType[kind],))
    shapes = [jax.ShapeDtypeStruct(shape, "float32", sharding=jax.NamedSharding(mesh, spec))
              for shape, spec in (((1024,), jax.P()), ((65536, 1024), jax.P("rows")))]
    with jax.set_mesh(mesh):
        counted = traffic.count(jax.jit(step).lower(*shapes).compile())
        print("compiled:", counted.kernels, "all-gather" in counted.collectives)
        try:
            jax.jit(lambda *arrays: step(*arrays, implementation="triton")).lower(*shapes)
        except ValueError as error:
            print("forced:", f"JAX {jax.__version__}" in str(error))
print(jax.__version__)
"""


@pytest.mark.versions
@pytest.mark.gpu_compiler
@pytest.mark.slow
def test_without_private_modules_it_trains_and_compiles_and_warns_once():
    trained, warning, *programs, version = processes.run(WITHOUT_PRIVATE_JAX).splitlines()
    assert trained == "trained: [2. 2. 2. 2.]"
    assert warning.startswith("warning: fusednorm") and f"JAX {version}" in warning
    assert programs == ["compiled: [] False", "forced: True"] * 3


WITHOUT_NNX = """
import sys
sys.modules["flax.nnx"] = None  # So that importing it fails.
import flax.linen as nn, jax, fusednorm, fusednorm.bench.cli
x, model = jax.numpy.ones((2, 8)), fusednorm.fuse_norms(nn.Sequential([nn.LayerNorm()]))
variables = fusednorm.cast_params(model.init(jax.random.key(0), x), "bfloat16")
print(fusednorm.fuse(model.apply)(variables, x).shape, len(fusednorm.report(model.apply, variables, x).norms))
del sys.modules["flax.nnx"]
print(fusednorm.flax_layers.nnx.FusedLayerNorm.__name__)
"""


@pytest.mark.slow
@pytest.mark.gpu_compiler
def test_only_users_of_nnx_import_it():
    assert processes.run(WITHOUT_NNX).splitlines() == ["(2, 8) 1", "FusedLayerNorm"]


def lower_on_eight(**options):
    rows = jax.NamedSharding(jax.sharding.Mesh(np.array(offline.devices()), "rows"), jax.P("rows"))
    x = jax.ShapeDtypeStruct((2**16, 1024), "bfloat16", sharding=rows)
    return offline.lower(lambda x: layer_norm(x, **options), x)


@pytest.mark.gpu_compiler
@pytest.mark.parametrize("name", ["i32_attr", "SPMDAxisContext"])
def test_a_missing_attribute_warns_too(name, monkeypatch):
    monkeypatch.delattr(jax.interpreters.mlir, name)
    with pytest.warns(RuntimeWarning, match=f"fusednorm.*JAX {jax.__version__}.*{name}"):
        assert traffic.count(lower_on_eight().compile()).kernels == []
    with pytest.raises(ValueError, match=name):
        lower_on_eight(implementation="triton")


def test_each_back_end_names_the_jax_that_it_cannot_use(monkeypatch):
    def moved(name):
        raise ModuleNotFoundError("No module named 'jax._src.moved'", name="jax._src.moved")

    call = shapes.calls(Case((2, 128)), H100)["forward"]
    found = [backends.load(name) for name in backends.BACKENDS]
    monkeypatch.setattr(importlib, "import_module", moved)
    assert all(jax.__version__ in backend.missing(call) for backend in found)


def test_only_compat_names_a_private_module():
    sources = (
        file for folder in ("kernels", "flax_layers", "bench") for file in (processes.ROOT / folder).rglob("*.py")
    )
    folders = {file.parent for file in sources if re.search(r"\bjax\._src", file.read_text())}
    assert folders == {pathlib.Path(processes.ROOT, "kernels", "compat")}
