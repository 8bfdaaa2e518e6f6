"""Scheduled programs for an H100, as XLA hands them to the pass, so that a test of a decision needs no compile.

To write them again, run `JAX_PLATFORMS=cpu python -m tests.kernels.fuse.saved`.
"""

import pathlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import standardize
from jaxlib import _hlo

from fusednorm import fuse
from fusednorm.kernels import offline
from fusednorm.kernels.fuse import hook
from fusednorm.kernels.fuse.deciding import decide
from fusednorm.kernels.fuse.decisions import Target, Verdict
from fusednorm.kernels.hlo.program import Program
from fusednorm.kernels.ir.device import H100
from fusednorm.kernels.ir.spec import FORCED_SCOPE, SCOPE
from tests.functions import rms, training

FOLDER = pathlib.Path(__file__).parent
TARGET = Target(H100, 60 * 2**30)
X, W = jax.ShapeDtypeStruct((8192, 1024), jnp.float32), jax.ShapeDtypeStruct((1024,), jnp.float32)


def _named(function):
    return fuse(jax.named_scope("norm")(function))


def _layer(x, w):
    return nn.silu(standardize(x) * w)


def _by_a_counter(x, ws):
    return lax.fori_loop(0, 8, lambda index, x: standardize(x) * lax.dynamic_index_in_dim(ws, index * index % 4), x)


def _overwritten(x, w):
    """x is donated, and its first row is replaced once the norm has read it."""
    y = _layer(x, w)
    return lax.dynamic_update_slice_in_dim(x, lax.optimization_barrier(y[:1]), 0, 0), y


def _split_over_devices():
    mesh = jax.sharding.Mesh(np.array(offline.devices()[:2]), "model")
    return offline.lower(_named(rms), X.update(sharding=jax.NamedSharding(mesh, jax.P(None, "model"))))


def _half_outside(x):
    mean_square = _named(lambda x: (x * x).mean(-1, keepdims=True))(x)
    return lax.optimization_barrier(mean_square) * x


PROGRAMS = {
    "step": lambda: offline.lower(training(_named(_layer)), (X, W), X),
    "rms": lambda: offline.lower(_named(rms), X),
    "sine": lambda: offline.lower(_named(lambda x: jnp.sin(standardize(x))), X),
    "transposed": lambda: offline.lower(_named(lambda x: standardize(x).T), X),
    "counter": lambda: offline.lower(_named(_by_a_counter), X, W.update(shape=(4, 1024))),
    "split": _split_over_devices,
    "columns": lambda: offline.lower(_named(lambda x: standardize(x, 0)), X.update(shape=(2**17, 128))),
    "outside": lambda: offline.lower(_half_outside, X),
    "overwritten": lambda: offline.lower(_named(_overwritten), X, W, donate_argnums=0),
}


def text_of(name):
    """The program as today's XLA schedules it, without the files and lines that it was traced at."""
    program, _ = hook.scheduled(PROGRAMS[name]())
    for field in ("stacks", "attributes"):
        program.message.ClearField(field)
    for node in program.nodes():
        for field in ("stack_frame_id", "scheduling_name"):
            node.message.metadata.ClearField(field)
        if node.opcode.endswith("-start"):  # XLA's parser refuses what its printer writes for these.
            node.message.ClearField("aliases")
    return _hlo.HloModule.from_serialized_hlo_module_proto(program.message.SerializeToString()).to_string()


def parsed(text):
    return Program(_hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto())


def load(name, is_forced=False):
    text = (FOLDER / f"{name}.hlo").read_text()
    return parsed(text.replace(SCOPE, f"{FORCED_SCOPE}/{SCOPE}") if is_forced else text)


def decided(program, target=TARGET, verdict=Verdict()):  # noqa: B008
    """The decisions, if every kernel gets that verdict."""
    return decide(program, target, lambda build: verdict)
