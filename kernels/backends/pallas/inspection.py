"""Compiles a kernel for a GPU that need not be present, and reads what Mosaic GPU's compiler reports about it."""

import functools
import math
import os
import pathlib
import re
import tempfile
import uuid
from unittest import mock

import jax

from fusednorm.kernels import offline
from fusednorm.kernels.backends.machine_code.kernel_stats import CompiledKernel
from fusednorm.kernels.backends.pallas.launches import Launch
from fusednorm.kernels.backends.pallas.plans import THREADS, Schedule


def reports(schedule: Schedule) -> dict[str, str]:
    """The "ptx", the output of "ptxas", the disassembly as "sass_ctrl", and the "host" code that launches it."""
    launch = Launch(schedule)
    launch.name += f"_{uuid.uuid4().hex}"  # A kernel found in a cache reports nothing.
    operands = [jax.ShapeDtypeStruct(buffer.type.shape, buffer.type.dtype) for buffer in launch.operands]
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder):
        offline.compile_for(launch.kernel(), *operands, gpu=schedule.call.gpu)
        found = {file.suffix[1:]: file.read_text() for file in pathlib.Path(folder).glob(f"{launch.name}*")}
    passes = found.pop("log", "")
    end = passes.find("\n", passes.rfind("gpu.launch_func"))
    return found | {"host": passes[passes.rfind("func.func", 0, end) : end]}


def _number(pattern: str, text: str) -> int:
    if match := re.search(pattern, text):
        return int(match[1])
    raise RuntimeError(f"Mosaic GPU's report should match {pattern!r}, but is {text!r}. Try an older JAX.")


def _shared_bytes(host: str) -> int:
    size = re.search(r"dynamic_shared_memory_size (%\w+)", host)
    return _number(rf"{size[1]} = llvm.mlir.constant\((\d+)", host) if size else 0


def _bytes_in_flight(schedule: Schedule) -> int:
    if schedule.stages:
        return schedule.stages * schedule.stage_bytes
    # What the row sums wait for. The backward's loads share registers with its sums, so count one chunk of them.
    columns = schedule.call.width if schedule.call.kind == "forward" else schedule.chunks[0].size
    awaited = [t for t in schedule.call.operands if not t.is_parameter and t.name != "dtotal" and schedule.by_row(t)]
    return sum(schedule.tile_rows * columns * t.dtype.itemsize for t in awaited)


@functools.lru_cache(maxsize=64)
def compiled_kernel(schedule: Schedule) -> CompiledKernel:
    found, gpu = reports(schedule), schedule.call.gpu
    if "sass_ctrl" not in found or not found["sass_ctrl"].strip():
        raise offline.NoGpuCompilerError("Mosaic GPU found no `nvdisasm`. Install fusednorm's `cost` extra.")
    if (compiled_for := _number(r"for 'sm_(\d+)", found["ptxas"])) != gpu.compute_capability:
        raise RuntimeError(
            f"XLA compiles for one architecture in a process, and this one is at sm_{compiled_for}, not the "
            f"{gpu.name}'s sm_{gpu.compute_capability}. Use a process for each."
        )
    return CompiledKernel(
        name=Launch(schedule).name,
        sass=found["sass_ctrl"],
        registers=_number(r"Used (\d+) registers", found["ptxas"]),
        spilled_bytes=_number(r"(\d+) bytes stack frame", found["ptxas"]),
        shared_bytes=_shared_bytes(found["host"]),
        threads=THREADS,
        programs=schedule.programs,
        bytes_in_flight=_bytes_in_flight(schedule),
        tile_elements=schedule.tile_values * THREADS,
        lanes_used=schedule.tile_rows * schedule.call.width / (schedule.tile_values * THREADS),
        elements=math.prod(schedule.call.shape),
        moved_bytes=sum(tensor.nbytes for tensor in schedule.call.tensors.values()),
    )
