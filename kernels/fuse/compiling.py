"""Compiles a merged kernel to the instructions that launch it, and judges its machine code."""

import functools
import subprocess
from typing import Any, NamedTuple

import jax

from fusednorm.kernels.backends.machine_code import kernel_stats
from fusednorm.kernels.backends.machine_code.kernel_stats import CompiledKernel
from fusednorm.kernels.backends.triton.launches import Launch
from fusednorm.kernels.compat import lowering_rules
from fusednorm.kernels.fuse.decisions import Build, Verdict
from fusednorm.kernels.hlo import messages
from fusednorm.kernels.hlo.program import Program
from fusednorm.kernels.hlo.traffic import SHARE_NOTE
from fusednorm.kernels.ir.operands import stored

_KEPT = 256


class _Compiled(NamedTuple):
    instruction: Any  # With no operands, name or shape as yet.
    verdict: Verdict


def _described(launch: Launch, ptx: str, shared_bytes: int) -> CompiledKernel:
    """Its machine code. Triton 3.6 can't disassemble a B300's, so there the first chip of its generation stands in."""
    from fusednorm.kernels.backends.triton import inspection, toolchain  # Late, as they import Triton.

    cubin, own = toolchain.assemble(ptx), launch.call.gpu.compute_capability
    try:
        return inspection.described(launch, cubin, shared_bytes, with_code=not launch.call.has_matmuls)
    except subprocess.CalledProcessError:
        cubin = toolchain.assemble(ptx.replace(f".target sm_{own}", f".target sm_{own // 10 * 10}"))
        return inspection.described(launch, cubin, shared_bytes)


def _compiled(launch: Launch) -> _Compiled:
    from fusednorm.kernels.backends.triton import toolchain  # Late, as it imports Triton.

    gpu, operands = launch.call.gpu, launch.inputs + launch.extras
    with lowering_rules.apart(launch.arrays):
        function = jax.jit(functools.partial(toolchain.launch_on_gpu, launch, gpu), keep_unused=True)
        lowered = function.trace(*stored(operands)).lower(lowering_platforms=("cuda",))
        program = Program(lowered.compiler_ir("hlo").as_serialized_hlo_module_proto())
    (call,) = (node for node in program.nodes() if node.opcode == "custom-call")
    instruction = call.message
    instruction.backend_config = call.config
    for field in ("payload", "shape", "metadata", "constrain_layout", "operand_layouts", "attributes", "aliases"):
        instruction.ClearField(field)
    payload = messages.triton_payload(lowering_rules.payload(lowered)).call.kernel
    kernel = _described(launch, payload.ptx, payload.shared_bytes)
    fits = kernel.shared_bytes <= gpu.shared_memory
    share = kernel_stats.analyse(kernel, gpu).arithmetic_share if fits and not launch.call.has_matmuls else 0
    messages.annotate(instruction, SHARE_NOTE, f"{share:.3f}")
    return _Compiled(instruction, Verdict(fits, bool(kernel.spilled_bytes), share))


@functools.lru_cache(maxsize=_KEPT)
def _launches_of(build: Build) -> list[_Compiled]:
    return list(map(_compiled, build.launches))


def calls_of(build: Build) -> list[Any]:
    return [each.instruction for each in _launches_of(build)]


def verdict(build: Build) -> Verdict:
    fits, spills, shares = zip(*(each.verdict for each in _launches_of(build)), strict=True)
    return Verdict(all(fits), any(spills), max(shares))
