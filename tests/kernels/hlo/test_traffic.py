"""The counter against figures worked out by hand. T is one tensor, and a few bytes of indices are allowed for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fusednorm import fuse, rms_norm
from fusednorm.kernels import offline
from fusednorm.kernels.backends import triton as triton_backend
from fusednorm.kernels.hlo import traffic
from fusednorm.kernels.offline import attention
from fusednorm.kernels.report.figures import Counts

pytestmark = [pytest.mark.gpu_compiler, pytest.mark.versions]
X, STACK = (jax.ShapeDtypeStruct((*more, 4096, 1024), "float32") for more in ((), (5,)))
INDEX, IDS = (jax.ShapeDtypeStruct(shape, "int32") for shape in ((), (64,)))
T = 4096 * 1024 * 4


def count(function, *arguments):
    return traffic.count(offline.compile_for(function, *arguments))


def tensors(number):
    return pytest.approx(number * T, abs=1024)


def large(counted):
    return sorted((launch.times, round(launch.bytes / T, 2)) for launch in counted.launches if launch.bytes > 1024)


@pytest.mark.parametrize(
    ("function", "arguments", "moved"),
    [
        pytest.param(lambda s: s[1] * s[3] + s[1], [STACK], 3, id="two slices, one used twice"),
        pytest.param(lambda s: (s[1] * 2, s.sum(0)), [STACK], 7, id="a slice and the whole"),
        pytest.param(lambda s, i: jnp.square(s)[i], [STACK, INDEX], 2, id="dynamic slice"),
        pytest.param(lambda x, ids: x[ids], [X, IDS], 2 / 64, id="gather"),
        # Zeros are written, and then 64 rows are read from x, and read and written in the result.
        pytest.param(lambda x, ids: jnp.zeros_like(x).at[ids].add(x[:64]), [X, IDS], 1 + 3 / 64, id="scatter"),
        # The argument is copied, and then one slice of the copy is written.
        pytest.param(lambda s, x, i: lax.dynamic_update_index_in_dim(s, x, i, 0), [STACK, X, INDEX], 12, id="update"),
    ],
)
def test_slices(function, arguments, moved):
    counted = count(function, *arguments)
    assert counted.bytes == tensors(moved) and not counted.assumptions


def test_a_scan_counts_every_trip():
    counted = count(lambda x, stack: lax.scan(lambda c, row: (jnp.square(c) * row, None), x, stack)[0], X, STACK)
    # x is copied. Each trip reads the carry and one slice, writes the carry, and adds one to its index.
    assert large(counted) == [(1, 2), (5, 3)] and counted.bytes == tensors(17)
    assert Counts.of(counted).launches == 2 + 5 * 2 and not counted.assumptions


def test_nested_loops_multiply():
    inner = lambda _, x: lax.fori_loop(0, 7, lambda _, x: jnp.square(x), x)  # noqa: E731
    assert large(count(lambda x: lax.fori_loop(0, 3, inner, x), X)) == [(1, 2), (21, 2)]


def test_a_kernel_reads_its_slice_in_place():
    counted = count(lambda stack: rms_norm(stack[3], implementation="triton"), STACK)
    # XLA copies the slice out for the older kind of custom call.
    assert counted.kernels == ["triton"] and counted.bytes == tensors(2 if triton_backend.joins_cuda_graphs() else 4)


def test_what_depends_on_the_data_is_assumed():
    loop = count(lambda x, n: lax.fori_loop(0, n, lambda _, x: jnp.square(x), x), X, INDEX)
    assert loop.bytes == tensors(4) and loop.assumptions == (traffic.UNKNOWN_TRIPS,)
    branches = [lambda s: s[0] * 2, lambda s: s.sum(0), lambda s: s[1] + s[2]]
    choice = count(lambda stack, i: lax.switch(i, branches, stack), STACK, INDEX)
    assert choice.bytes == tensors(6) and choice.assumptions == (traffic.UNKNOWN_BRANCH,)


def test_a_collective_counts_one_devices_operand_and_result():
    mesh = jax.sharding.Mesh(np.array(offline.devices()), "rows")
    gather = jax.shard_map(
        lambda x: lax.all_gather(x, "rows", tiled=True) * 2, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows")
    )
    counted = count(gather, X.update(sharding=jax.NamedSharding(mesh, jax.P("rows"))))
    assert counted.collectives == ("all-gather",) and counted.bytes == tensors(1 / 8 + 1 + 2)


def test_a_librarys_workspace_is_not_traffic():
    x = jax.ShapeDtypeStruct((1024, 1024), "float32")
    lowered = offline.lower(jnp.matmul, x, x)
    compiled = lowered.compile({"xla_gpu_enable_triton_gemm": False})
    counted = traffic.count(compiled)
    assert "__cublas" in compiled.as_text() and counted.bytes > Counts.of(counted).bytes == 3 * 4 * 2**20


@pytest.mark.parametrize(("heads", "again"), [(8, 0), (2, 2)], ids=["one key a head", "grouped"])
def test_the_stand_in_for_cudnn_moves_what_fused_attention_does(heads, again):
    def step(q, k, v, cotangent):
        with attention.standing_in():
            out, pull = jax.vjp(lambda *a: jax.nn.dot_product_attention(*a, implementation="cudnn"), q, k, v)
        return out, pull(cotangent)

    q, k = jax.ShapeDtypeStruct((16, 512, 8, 128), "bfloat16"), jax.ShapeDtypeStruct((16, 512, heads, 128), "bfloat16")
    counted = count(step, q, k, k, q)
    # Forward q, out, k and v. Backward those again, and a gradient for each. Grouped k and v are read again.
    assert counted.bytes == pytest.approx(6 * T + (6 + again) * T * heads / 8, rel=0.01)
    assert counted.assumptions == (attention.ASSUMPTION,)


@pytest.mark.slow
def test_a_scans_saved_activations_are_counted_by_the_slice():
    """XLA may run such slices and updates on another stream."""

    def step(x, weights):
        def layer(h, w):
            return h + fuse(lambda h: jax.nn.standardize(h.astype("float32")).astype(h.dtype))(h) @ w, None

        return jax.vjp(lambda *a: lax.scan(layer, *a)[0], x, weights)[1](x)

    x, weights = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((8, 2048, 1024), (12, 1024, 1024)))
    in_loops = [launch.bytes for launch in count(step, x, weights).launches if launch.times > 1]
    assert 0 < max(in_loops) < 12 * 2 * x.size  # No launch counts the whole stack.
