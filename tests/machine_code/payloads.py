"""Reads a `Kernel` out of the custom call that launches it, in the formats of jax-triton and of Mosaic GPU."""

import collections
import functools
import itertools
import os
import pathlib
import re
import tempfile
import zlib
from unittest import mock

import jax
import numpy as np

from fusednorm.kernels import offline
from tests.machine_code.memory import WARP
from tests.machine_code.simulator import Kernel

# By their field numbers in jaxlib's triton.proto.
_SCALARS = {2: np.bool_, 3: np.int32, 4: np.uint32, 5: np.int64, 6: np.uint64, 7: np.float32, 8: np.float64}
_SCRATCH_POINTERS = (np.uint64(0),) * 2  # Triton adds two parameters to every kernel.


def _fields(message):
    """A protocol buffer as lists of ints and of bytes, by field number."""
    stream, fields = iter(message), collections.defaultdict(list)

    def varint(byte):
        return byte if byte < 128 else byte - 128 + (varint(next(stream)) << 7)

    for byte in stream:
        number, wire_type = divmod(varint(byte), 8)
        value = {1: 8, 5: 4}.get(wire_type) or varint(next(stream))
        if wire_type:
            value = bytes(itertools.islice(stream, value))
        fields[number].append(int.from_bytes(value, "little") if wire_type in (1, 5) else value)
    return fields


def triton_kernel(payload):
    (call,) = map(_fields, _fields(zlib.decompress(payload))[1])
    (kernel,) = map(_fields, call[1])
    if kernel[10] not in ([], [1]) or kernel[11]:
        raise NotImplementedError("teach the simulator clusters and global scratch")
    arguments, buffers = [], itertools.count()
    for parameter in call[5]:
        ((number, (value,)),) = _fields(parameter).items()
        if number in _SCALARS:
            dtype = np.dtype(_SCALARS[number])
            arguments.append(np.uint64(value).astype(f"u{dtype.itemsize}").view(dtype))
        elif number == 1 and not _fields(value)[1]:
            arguments.append(next(buffers))
        else:
            raise NotImplementedError("teach the simulator zeroed outputs and tensor descriptors")
    return Kernel(
        backend="triton",
        name=kernel[1][0].decode(),
        ptx=kernel[4][0].decode(),
        grid=tuple(sum(call[number]) for number in (2, 3, 4)),  # A field that is 0 is left out.
        threads=WARP * kernel[2][0],
        shared_bytes=sum(kernel[3]),
        arguments=(*arguments, *_SCRATCH_POINTERS),
    )


def _mosaic_dumps(options, operands, results, gpu):
    """The payload is MLIR, which XLA compiles. It shows its work only in dumps, and only for a hash that is new."""
    call = jax.ffi.ffi_call("mosaic_gpu_v2", results)
    function = functools.partial(call, **dict(options) | {"kernel_hash": os.urandom(32)})
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder):
        offline.compile_for(lambda *arrays: function(*arrays), *operands, gpu=gpu)
        (ptx,), (passes,) = (pathlib.Path(folder).glob(pattern) for pattern in ("*.ptx", "*.mlir-passes.log"))
        return ptx.read_text(), passes.read_text()


@functools.lru_cache(maxsize=16)
def mosaic_kernel(options, operands, results, gpu):
    """`options` are the items of the call's configuration. The launch is read from the host code that makes it."""
    ptx, passes = _mosaic_dumps(options, operands, results, gpu)
    start = passes.rfind("gpu.launch_func")
    host, launch = passes[passes.rfind("func.func", 0, start) : start], passes[start : passes.find("\n", start)]
    constants = dict(re.findall(r"(%\w+) = llvm.mlir.constant\((\d+)", host))
    # The compiler reorders a kernel's parameters. The host code takes each from its place in a table.
    places = dict(re.findall(r"(%\w+) = llvm.getelementptr %\w+\[(\d+)\]", host))
    loaded_from = dict(re.findall(r"(%\w+) = llvm.load (%\w+)", host))

    def values(pattern):
        return re.findall(r"%\w+", "".join(re.findall(pattern, launch)))

    def sizes(pattern):
        return tuple(int(constants[name]) for name in values(pattern))

    threads, *other_axes = sizes(r"threads in \(.*?\)")
    if other_axes != [1, 1] or "clusters in" in launch:
        raise NotImplementedError(f"teach the simulator {launch}")
    return Kernel(
        backend="pallas",
        name=re.search(r"\.entry (\w+?)(?:_mosaic_gpu_kernel)?\(", ptx)[1],
        ptx=ptx,
        grid=sizes(r"blocks in \(.*?\)"),
        threads=threads,
        shared_bytes=sum(sizes(r"dynamic_shared_memory_size %\w+")),
        arguments=tuple(int(places.get(loaded_from[name], 0)) for name in values(r" args\(.*?\)")),
    )
