import pytest

from fusednorm.bench.commands import cost
from fusednorm.bench.workloads import models
from fusednorm.bench.workloads.models import Config
from fusednorm.kernels import backends
from fusednorm.kernels.ir.device import H100

GPT2 = (8192, 768)


@pytest.mark.gpu_compiler
@pytest.mark.slow
def test_reports_programs_and_kernels(bench):
    run = bench("cost --shape 32768x1024 --operation layer_norm")
    assert run.status == 0 and "not GPU timings" in run.out
    assert run.document["machine"]["compiled_for"] == H100.name
    assert {row["implementation"] for row in run.rows("cost")} == {"flax", *backends.BACKENDS}
    (flax,), (ours,) = (run.rows("cost", phase="training", implementation=name) for name in ("flax", "triton"))
    assert (flax["fused_launches"], ours["fused_launches"]) == (0, 2)
    assert 1 <= ours["bytes_over_least"] <= 1.06 < flax["bytes_over_least"]
    kernels = run.rows("kernel", implementation="triton", status="ok")
    assert [kernel["phase"] for kernel in kernels] == ["forward", "backward"]
    for kernel in kernels:
        assert kernel["registers"] > 0 and kernel["loads"]["16"] > 0 and 0 < kernel["occupancy"] <= 1
        assert f" {kernel['instructions_per_element']:.1f} " in run.out


def test_without_the_compiler_it_says_what_to_install(bench, monkeypatch):
    def absent(**_):
        raise RuntimeError("topology not\nimplemented for cuda")

    monkeypatch.setattr("jax.experimental.topologies.get_topology_desc", absent)
    run = bench("cost --short --gpu l40s")
    assert run.status == 2
    assert run.err.count("\n") == 1 and "`cost` extra" in run.err


@pytest.mark.slow
@pytest.mark.gpu_compiler
def test_48_layers_compile_each_kernel_once(monkeypatch):
    from triton.backends.nvidia.compiler import CUDABackend

    compiled, make_ptx = [], CUDABackend.make_ptx
    monkeypatch.setattr(CUDABackend, "make_ptx", lambda *arguments: compiled.append(1) or make_ptx(*arguments))
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    row = cost.compile_stack(Config(1000, 384), "default", H100)  # No other test has compiled this shape.
    assert (row["fused_launches"], row["kernels_built"], len(compiled)) == (2 * 48, 6, 6)  # Four are merged.


@pytest.mark.slow
@pytest.mark.gpu_compiler
def test_reports_the_block_and_the_stack(bench, monkeypatch):
    monkeypatch.setattr(models, "STACK_LAYERS", 2)
    monkeypatch.setattr(
        models, "block", lambda config, *rest, **backend: models.stack(Config(64, 128), *rest, **backend)
    )
    monkeypatch.setattr(cost, "_PHASES", ("forward",))
    run = bench("cost --operation block stack --shape 64x128")
    assert run.status == 0
    assert len({(row["api"], row["norm"], row["variant"]) for row in run.rows("block_cost")}) == 12
    flax, ours = run.rows("compile")
    assert ours["seconds_over_flax"] == pytest.approx(ours["seconds"] / flax["seconds"], rel=1e-4)
    assert "A transformer block" in run.out and "warm kernel caches" in run.out
