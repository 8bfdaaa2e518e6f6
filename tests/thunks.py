"""What XLA would launch for a program, as it dumps it."""

import pathlib
import re
import tempfile

from fusednorm.kernels import offline


def dump(function, *arguments):
    """The thunks before XLA's passes over them, and after, if those changed any."""
    with tempfile.TemporaryDirectory() as folder:
        offline.lower(function, *arguments).compile({"xla_dump_to": folder})
        return [file.read_text() for file in sorted(pathlib.Path(folder).glob("*thunk_sequence*"))]


def is_one_cuda_graph(function, *arguments):
    return re.findall(r"^\d+: (\w+)", dump(function, *arguments)[-1], re.M) == ["kCommandBuffer"]


def grids(function, *arguments):
    """The number of programs in each of XLA's own kernels."""
    return [int(size) for size in re.findall(r"(?:blocks: \{|grid: \[)(\d+)", dump(function, *arguments)[0])]
