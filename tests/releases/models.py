"""The models that a release's users may have pickled. It uses only public names, so that it runs at any release."""

import functools
import pathlib
import pickle

import flax.linen as nn
import jax
import numpy as np
from flax import nnx, struct

import fusednorm
from fusednorm.flax_layers import nnx as fused_nnx

X = np.random.default_rng(0).standard_normal((3, 8), np.float32)


class UsersNorm(nnx.LayerNorm):
    pass


@struct.dataclass
class PytreeModel:
    """As Equinox's models are."""

    scale: np.ndarray

    def __call__(self, x):
        return fusednorm.rms_norm(x, self.scale)


def models():
    rngs = nnx.Rngs(0)
    found = {
        "a function in a model": nnx.Sequential(functools.partial(fusednorm.layer_norm, epsilon=0.5)),
        "nnx layer": fused_nnx.FusedRMSNorm(8, scale_offset=1.0, epsilon=0.5, rngs=rngs),
        "nnx model": fusednorm.fuse_norms(nnx.Sequential(UsersNorm(8, epsilon=0.5, rngs=rngs))),
        "linen layer": fusednorm.FusedRMSNorm(0.5, round_before_scale=True),
        "linen model": fusednorm.fuse_norms(nn.Sequential([nn.LayerNorm(0.5)]), promote_stats=False),
    }
    if hasattr(fusednorm, "fuse"):  # The first release had neither that nor GroupNorm.
        found["nnx groups"] = fused_nnx.FusedGroupNorm(8, 2, epsilon=0.5, rngs=rngs)
        found["linen groups"] = fusednorm.FusedGroupNorm(2, epsilon=0.5)
    if hasattr(fusednorm, "fuse") and hasattr(fusednorm.fuse(PytreeModel(X[0])), "scale"):  # It gives a model.
        found["fused nnx model"] = fusednorm.fuse(nnx.Sequential(fused_nnx.FusedLayerNorm(8, rngs=rngs)))
        found["fused pytree model"] = fusednorm.fuse(PytreeModel(X[0]))
    return found


def result(model, x=X):
    return model.init_with_output(jax.random.key(0), x)[0] if isinstance(model, nn.Module) else model(x)


def write(folder):
    stored = {name: (model, np.asarray(result(model))) for name, model in models().items()}
    pathlib.Path(folder, "models.pickle").write_bytes(pickle.dumps(stored))
