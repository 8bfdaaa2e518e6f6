"""A JAX whose private modules have moved costs speed, and nothing else."""

import pathlib
import re

import pytest

from tests import processes

WITHOUT_PRIVATE_JAX = """
import builtins, warnings
import jax, numpy as np

real_import = builtins.__import__
def guarded(name, globals=None, *rest, **options):
    if name.startswith("jax._src") and (globals or {}).get("__name__", "").startswith("fusednorm"):
        raise ModuleNotFoundError(f"No module named {name!r}")
    return real_import(name, globals, *rest, **options)
builtins.__import__ = guarded
warnings.simplefilter("always", RuntimeWarning)
warnings.showwarning = lambda message, *_: print("warning:", message)

import fusednorm, fusednorm.flax_layers.nnx
from fusednorm.kernels import offline
from fusednorm.kernels.offline import traffic

def step(scale, x, **options):
    return jax.value_and_grad(lambda scale: ((fusednorm.rms_norm(x, scale, **options) - 2 * x) ** 2).mean())(scale)

scale, x = np.ones(4, np.float32), np.float32([[1, -1, 1, -1]])
for _ in range(30):
    scale = scale - jax.jit(step)(scale, x)[1]
print("trained:", np.round(scale, 3))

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
def test_without_private_modules_it_trains_and_compiles_and_warns_once():
    trained, warning, *programs, version = processes.run(WITHOUT_PRIVATE_JAX).splitlines()
    assert trained == "trained: [2. 2. 2. 2.]"
    assert warning.startswith("warning: fusednorm") and f"JAX {version}" in warning
    assert programs == ["compiled: [] False", "forced: True"] * 3


def test_only_compat_names_a_private_module():
    sources = (
        file for folder in ("kernels", "flax_layers", "bench") for file in (processes.ROOT / folder).rglob("*.py")
    )
    folders = {file.parent for file in sources if re.search(r"\bjax\._src", file.read_text())}
    assert folders == {pathlib.Path(processes.ROOT, "kernels", "compat")}
