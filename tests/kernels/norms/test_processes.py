"""What only shows across processes: the persistent compilation cache, and `jax.distributed`."""

import json
import socket

import pytest

from fusednorm.kernels import compat
from tests import processes

CACHED_STEP = """
import sys
import jax, numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec as P
from fusednorm import layer_norm
from fusednorm.kernels.ir import device
from fusednorm.kernels.norms import lowering

folder, epsilon = sys.argv[1], float(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_compilation_cache_dir", folder)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
# The CPU goes through the partitioner as CUDA does, on a GPU too old for any kernel, so that the step can run here.
device.INTERPRETED = device.Gpu("old", 70, 1)
lowering._no_kernel_here = lambda *_: None

mesh = Mesh(np.array(jax.devices()), ("data",), axis_types=(AxisType.Auto,))
x = jax.device_put(np.tile(np.float32([1, -1]), (8, 4)), NamedSharding(mesh, P("data")))
step = jax.jit(jax.grad(lambda scale, x: (layer_norm(x, scale, epsilon=epsilon) * x).sum()))
lowered = step.lower(np.ones(8, np.float32), x)
assert "CustomSPMDPartitioning" in lowered.as_text()
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
dscale = lowered.compile()(np.ones(8, np.float32), x)
print("/jax/compilation_cache/cache_hits" in events, round(float(np.asarray(dscale)[0]), 3))
"""

DISTRIBUTED_STEP = """
import sys
import jax, numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec as P

jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(f"127.0.0.1:{sys.argv[1]}", 2, int(sys.argv[2]), cluster_detection_method="deactivate",
                           coordinator_bind_address=f"127.0.0.1:{sys.argv[1]}")
from tests.backends import REFERENCE, TRITON
from tests.transforms import NORMS, TRANSFORMS, arguments, assert_close

ours, formula = NORMS["layer_norm"]
x, scale, bias = arguments()
mesh = Mesh(np.array(jax.devices()), ("data",), axis_types=(AxisType.Auto,))
rows = jax.make_array_from_callback(x.shape, NamedSharding(mesh, P("data")), x.__getitem__)
want = jax.jit(TRANSFORMS["grad"](formula))(x, scale, bias)
for backend in (REFERENCE, TRITON):
    got = jax.jit(TRANSFORMS["grad"](lambda *args: ours(*args, **backend)))(rows, scale, bias)
    for gradient, truth in zip(got, want):
        for shard in gradient.addressable_shards:
            assert_close(shard.data, truth[shard.index])
print(jax.process_count(), len(got[0].addressable_shards), got[0].addressable_shards[0].data.shape)
"""

# The first host has a tuning file of its own, and the second has a GPU with another name, fewer SMs and more memory.
UNLIKE_HOSTS = """
import hashlib, json, os, sys, warnings
import jax

port, host, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.distributed.initialize(f"127.0.0.1:{port}", 2, host, cluster_detection_method="deactivate",
                           coordinator_bind_address=f"127.0.0.1:{port}")
from fusednorm import fuse, layer_norm
from fusednorm.kernels import offline
from fusednorm.kernels.hlo import traffic
from fusednorm.kernels.ir.device import H100, Gpu
from fusednorm.kernels.backends.planning import tuning
from fusednorm.kernels import backends
from tests.flax_layers.support import equations

x = jax.ShapeDtypeStruct((8192, 1024), "bfloat16")
(op,) = (each.params["op"] for each in equations(layer_norm, x) if "op" in each.params)
call = op.call([x], H100)
choices = {tuning.key(call): tuning.Choice("triton", {"triton": backends.candidate_plans("triton", call)[1]})}

def lowered():
    step = lambda x, y: (layer_norm(x), fuse(jax.nn.standardize)(y))
    return offline.lower(step, x, x, gpu=Gpu("NVIDIA H200 NVL", 90, 114) if host else H100)

def digest(program):
    return hashlib.sha256(program.as_text().encode()).hexdigest()

del os.environ["FUSEDNORM_TUNING_DIR"]
os.environ["XDG_CACHE_HOME"] = f"{folder}/home{host}"
if host == 0:
    tuning.save(H100, choices)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    program = lowered()
    found = {"lowered": digest(program), "plan": tuning.tuned_plan("triton", call)}
found["warnings"] = [str(each.message) for each in caught if "Set FUSEDNORM_TUNING_DIR" in str(each.message)]
found["kernels"] = len(traffic.count(program.compile()).kernels)
os.environ["FUSEDNORM_TUNING_DIR"] = f"{folder}/named{host}"
tuning.save(H100, choices)
print(json.dumps(found | {"named lowered": digest(lowered()), "named plan": tuning.tuned_plan("triton", call)}))
"""


@pytest.mark.versions
@pytest.mark.slow
def test_a_sharded_step_hits_the_compilation_cache_unless_epsilon_changes(tmp_path):
    outputs = [processes.run(CACHED_STEP, tmp_path, epsilon).split() for epsilon in (0.0, 0.0, 3.0)]
    assert outputs == [["False", "8.0"], ["True", "8.0"], ["False", "4.0"]]


def in_two_processes(code, *arguments):
    """The last line that each prints."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    workers = [processes.start(code, port, index, *arguments) for index in range(2)]
    try:
        return [processes.finish(worker).splitlines()[-1] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()


@pytest.mark.slow
def test_two_processes():
    assert in_two_processes(DISTRIBUTED_STEP) == ["2 2 (1, 3, 16)"] * 2


@pytest.mark.versions
@pytest.mark.gpu_compiler
@pytest.mark.slow
def test_hosts_that_differ_compile_the_same_program(tmp_path):
    first, second = map(json.loads, in_two_processes(UNLIKE_HOSTS, tmp_path))
    assert [len(host.pop("warnings")) for host in (first, second)] == [1, 0]
    assert first == second and first["kernels"] == (2 if compat.HAS_HOOK else 1)
    assert first["plan"] is None and first["named plan"] and first["lowered"] != first["named lowered"]
