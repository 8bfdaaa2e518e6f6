"""Compiles a merged kernel to the instructions that launch it, and judges its machine code."""

import functools
import subprocess
import zlib
from typing import Any, NamedTuple

import jax

from fusednorm.kernels.backends.machine_code import kernel_stats
from fusednorm.kernels.backends.machine_code.kernel_stats import CompiledKernel
from fusednorm.kernels.backends.triton.launches import Launch
from fusednorm.kernels.compat import lowering_rules
from fusednorm.kernels.fuse.merged import Build, Verdict
from fusednorm.kernels.hlo import messages
from fusednorm.kernels.hlo.program import Program
from fusednorm.kernels.ir.operands import stored

_KEPT = 256


class Compiled(NamedTuple):
    instruction: Any  # With no operands, name or shape as yet.
    kernel: CompiledKernel
    arithmetic_share: float


def _described(launch: Launch, ptx: str, shared_bytes: int) -> CompiledKernel:
    """Its machine code. Triton 3.6 can't disassemble a B300's, so there the first chip of its generation stands in."""
    from fusednorm.kernels.backends.triton import inspection, toolchain  # Late, as they import Triton.

    cubin, own = toolchain.assemble(ptx), launch.call.gpu.compute_capability
    try:
        return inspection.described(launch, cubin, shared_bytes)
    except subprocess.CalledProcessError:
        cubin = toolchain.assemble(ptx.replace(f".target sm_{own}", f".target sm_{own // 10 * 10}"))
        return inspection.described(launch, cubin, shared_bytes)


def _compiled(launch: Launch) -> Compiled:
    from fusednorm.kernels.backends.triton import toolchain  # Late, as it imports Triton.

    gpu, operands = launch.call.gpu, launch.inputs + launch.extras
    with lowering_rules.apart(launch.arrays):
        function = jax.jit(functools.partial(toolchain.launch_on_gpu, launch, gpu), keep_unused=True)
        lowered = function.trace(*stored(operands)).lower(lowering_platforms=("cuda",))
        program = Program(lowered.compiler_ir("hlo").as_serialized_hlo_module_proto())
    (call,) = (node for each in program.computations.values() for node in each.with_opcode("custom-call"))
    instruction = call.message
    instruction.backend_config = program.config(call)
    for field in ("payload", "shape", "metadata", "constrain_layout", "operand_layouts", "attributes", "aliases"):
        instruction.ClearField(field)
    payload = messages.TritonPayload.FromString(zlib.decompress(lowering_rules.payload(lowered))).call.kernel
    kernel = _described(launch, payload.ptx, payload.shared_bytes)
    fits = kernel.shared_bytes <= gpu.shared_memory
    return Compiled(instruction, kernel, kernel_stats.analyse(kernel, gpu).arithmetic_share if fits else 0)


@functools.lru_cache(maxsize=_KEPT)
def compiled(build: Build) -> list[Compiled]:
    return list(map(_compiled, build.launches))


def verdict(build: Build) -> Verdict:
    gpu, kernels = build.call.gpu, [each.kernel for each in compiled(build)]
    if any(kernel.spilled_bytes or kernel.shared_bytes > gpu.shared_memory for kernel in kernels):
        return Verdict(spills=True)
    return Verdict(False, max(each.arithmetic_share for each in compiled(build)))
