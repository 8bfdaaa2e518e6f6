"""Checks on XLA's own buffer assignment that each read sees the value that it should.

XLA gives values that it decided to update in place the same memory, whatever the schedule has since become.
"""

import pathlib
import re
import tempfile
from typing import NamedTuple

from fusednorm.kernels.hlo.program import Program, leaves
from tests.machine_code.memory import require

_VIEWS = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element")


class Value(NamedTuple):
    name: str
    allocation: int
    start: int
    end: int

    def overlaps(self, other):
        return self.allocation == other.allocation and max(self.start, other.start) < min(self.end, other.end)


class Assignment:
    def __init__(self, text):
        values, self._at = {}, {}
        for allocation, listed in re.findall(r"^allocation (\d+):.*\n((?: value: .*\n)*)", text, re.M):
            for name, size, offset in re.findall(r"value: (<.*?>) \(size=(\d+),offset=(\d+)\)", listed):
                values[name] = Value(name, int(allocation), int(offset), int(offset) + int(size))
        for name, positions in re.findall(r"^(<.*>)\n positions:\n((?:  .*\n)*)", text, re.M):
            for instruction, index in re.findall(r"  (\S+)(?: \{(.*)\})?\n", positions) if name in values else ():
                self._at[instruction, tuple(map(int, re.findall(r"\d+", index)))] = values[name]

    def of(self, node):
        """The value of each of its arrays."""
        return [self._at[node.message.name, index] for index, _ in leaves(node.message.shape)]

    def shared(self, call):
        """The operand in whose memory each of these results lies."""
        operands, found = [value for operand in call.operands for value in self.of(operand)], {}
        for k, result in enumerate(self.of(call)):
            for index, operand in enumerate(operands):
                if result.overlaps(operand):
                    require(result[1:] == operand[1:], f"{call} writes {result.name} across {operand.name}")
                    found.setdefault(k, index)
        return found

    def check(self, program):
        for computation in program.launching():
            views = [value for node in computation.with_opcode("parameter", "constant") for value in self.of(node)]
            intact, spoilers = set(views), {}

            def read(reader, values, intact=intact, spoilers=spoilers):
                for value in values:
                    require(value in intact, f"{reader} reads {value.name} after {spoilers.get(value)} wrote over it")

            for node in (node for node in computation.in_order if node.opcode not in _VIEWS):
                started = node.operands[0].operands if node.opcode.endswith("-done") else []
                given = [value for operand in node.operands + started for value in self.of(operand)]
                written = [value for value in self.of(node) if value not in given]
                # An operation in place has already replaced its operand.
                read(node, (v for v in given if not (started and spoilers.get(v) is node.operands[0])))
                for value in written:
                    spoiled = {other for other in intact if value.overlaps(other)}
                    spoilers |= dict.fromkeys(spoiled, node)
                    intact -= spoiled
                intact.update(written)
            read(f"the end of {computation.message.name}", self.of(computation.root))


def compile_and_check(lowered):
    return checked(lowered.compile)


def checked(compile_with):
    """The program that it compiles with the options that it is given, its final form, and its buffers."""
    with tempfile.TemporaryDirectory() as folder:
        compiled = compile_with({"xla_dump_to": folder, "xla_dump_hlo_module_re": "^jit_"})
        (module,) = compiled.runtime_executable().hlo_modules()
        files = sorted(pathlib.Path(folder).glob(f"*.{module.name}.*buffer-assignment*.txt"))
        assignment = Assignment("\n".join(file.read_text() for file in files))
    program = Program(module.as_serialized_hlo_module_proto())
    assignment.check(program)
    return compiled, program, assignment
