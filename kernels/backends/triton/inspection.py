"""Compiles a launch without a GPU, and describes the result."""

import math
import re

from fusednorm.kernels.backends.machine_code.kernel_stats import CompiledKernel
from fusednorm.kernels.backends.planning.geometry import Geometry
from fusednorm.kernels.backends.triton import toolchain
from fusednorm.kernels.backends.triton.launches import Launch


def _tiles_in_flight(ttgir: str) -> int:
    """How many tiles load at once: one fewer than a pipelined loop's buffers, since one of those is in use."""
    depths = [int(depth) for depth in re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x", ttgir)]
    return max(1, min(depths, default=1) - 1)


def compiled_kernel(launch: Launch) -> CompiledKernel:
    compiled = toolchain.compile_alone(launch, launch.call.gpu)
    # XLA assembles what runs. Triton's own flags spill a little more, where matmuls leave few registers.
    cubin = toolchain.assemble(compiled.asm["ptx"]) if launch.call.has_matmuls else compiled.asm["cubin"]
    return described(launch, cubin, compiled.metadata.shared, _tiles_in_flight(compiled.asm["ttgir"]))


def described(
    launch: Launch, cubin: bytes, shared_bytes: int, tiles_in_flight: int = 1, with_code: bool = True
) -> CompiledKernel:
    call, (sass, registers, stack_bytes) = launch.call, toolchain.disassemble(cubin, with_code)
    plan, geometry = launch.plan, Geometry.of(call)
    streamed = [t for t in launch.inputs if t.is_activation or geometry.varies_by_row(t.shape)]
    elements, lanes_used = plan.tile_rows * plan.segment, plan.lanes_used(call.width)
    tile_bytes = round(elements * lanes_used) * sum(tensor.column_bytes for tensor in streamed)
    return CompiledKernel(
        name=launch.name,
        sass=sass,
        registers=registers,
        spilled_bytes=stack_bytes,
        shared_bytes=shared_bytes,
        threads=32 * plan.warps,
        programs=launch.programs,
        bytes_in_flight=tile_bytes * tiles_in_flight,
        tile_elements=elements * call.largest.pieces,
        lanes_used=lanes_used,
        elements=math.prod(call.shape) * call.largest.pieces,
        moved_bytes=sum(tensor.nbytes for tensor in launch.inputs + launch.outputs),
    )
