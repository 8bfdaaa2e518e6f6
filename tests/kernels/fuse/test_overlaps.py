"""Kernels that run beside a collective leave it some SMs, and no merge exposes it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fusednorm import fuse, layer_norm
from fusednorm.kernels import offline
from fusednorm.kernels.fuse import verifying
from fusednorm.kernels.fuse.deciding import overlapping
from fusednorm.kernels.fuse.reasons import Reason
from fusednorm.kernels.fuse.verifying import VerificationError
from fusednorm.kernels.hlo.program import Program
from fusednorm.kernels.ir.device import H100
from tests.kernels.fuse import support
from tests.kernels.fuse.test_starts_and_joins import split_features

pytestmark = support.MARKS
SLOW = pytest.mark.slow


def beside_a_gather(norm):
    """A norm's backward, and a large array that is gathered meanwhile."""
    mesh = jax.sharding.Mesh(np.array(offline.devices()), "d")

    def step(x, scale, dy, weights):
        dx, dscale = jax.vjp(norm, x, scale)[1](dy)
        return dx, dscale[None], lax.all_gather(weights, "d", tiled=True)

    rows = jax.ShapeDtypeStruct((8 * 8192, 1024), jnp.bfloat16, sharding=jax.NamedSharding(mesh, jax.P("d")))
    scales = rows.update(shape=(8 * 1024,), dtype=jnp.float32)
    return offline.lower(
        jax.shard_map(step, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d")), rows, scales, rows, rows
    )


@pytest.mark.parametrize(
    "norm",
    [fuse(lambda x, scale: (jax.nn.standardize(x) * scale).astype(x.dtype)), pytest.param(layer_norm, marks=SLOW)],
    ids=["fuse", "a layer"],
)
def test_a_persistent_kernel_beside_a_collective_leaves_it_room(norm):
    (kernel,) = support.decided(beside_a_gather(norm)).decisions.kernels
    (launch,) = kernel.build.launches
    assert launch.programs == (H100.sm_count - 32) * launch.plan.programs_per_sm


def asynchronous(compiled):
    starts = (node for node in Program.of(compiled).nodes() if node.starts_a_collective)
    return sum(not node.settings["collective_backend_config"].get("is_sync") for node in starts)


@SLOW
def test_a_collective_whose_kernel_is_merged_away_stays_asynchronous(monkeypatch):
    step_of, *types = split_features((16384, 8192), 8)
    plain, fused = (offline.compile_for(step_of(wrap), *types) for wrap in (support.as_it_is, fuse))
    assert asynchronous(fused) == asynchronous(plain) > 0 and "fusednorm_merged" in fused.as_text()

    lowered = offline.lower(step_of(fuse), *types)
    monkeypatch.setattr(overlapping.Overlaps, "filled", lambda self, steps: steps)
    monkeypatch.setattr(overlapping, "_SMALL_BYTES", 0)
    monkeypatch.setattr(verifying, "_SMALL_COLLECTIVE_BYTES", 0)
    decisions = support.decided(lowered).decisions
    assert not decisions.kernels and Reason.OVERLAP in {r.refusal.reason for r in decisions.records if r.refusal}
    monkeypatch.setattr(overlapping.Overlaps, "are_kept_by", lambda *_: True)
    with pytest.raises(VerificationError, match="nothing would overlap"):
        support.decided(offline.lower(step_of(fuse), *types))
