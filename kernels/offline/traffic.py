"""Counts launches, and the bytes that they read and write, in a program compiled for a GPU."""

import dataclasses
import math
import re

import jax

_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?(%[\w.-]+) = (.*?) ([\w-]+)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\w*\[([\d,]*)\]")
BYTES_NOTE = "fusednorm_bytes"  # On a kernel that reads only a part of an operand.
_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier", "after-all", "add-dependency"}
_CONTROL_FLOW = {"while", "conditional", "call"}
_COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute")


@dataclasses.dataclass(frozen=True)
class Launch:
    name: str
    opcode: str
    bytes: int  # Of its operands and results.
    backend: str | None  # "triton" or "pallas" for a kernel of that kind, and None for XLA's own.


@dataclasses.dataclass(frozen=True)
class Traffic:
    launches: tuple[Launch, ...]  # A loop's body counts once.
    collectives: tuple[str, ...]
    loops: int
    temporary_bytes: int

    @property
    def bytes(self) -> int:
        return sum(launch.bytes for launch in self.launches)

    @property
    def kernels(self) -> list[str]:
        """The back end of each fused kernel."""
        return [launch.backend for launch in self.launches if launch.backend]


def _bytes_of(type_text: str) -> int:
    total = 0
    for element, sizes in _ARRAY.findall(type_text):
        bits = 8 if element == "pred" else int(re.sub(r"\D", "", element))
        total += math.prod(int(size) for size in sizes.split(",") if size) * bits // 8
    return total


def _backend(attributes: str) -> str | None:
    target = re.search(r'custom_call_target="([^"]*)"', attributes)
    name = target[1] if target else ""
    return "triton" if "triton" in name else "pallas" if "mosaic_gpu" in name else None


def count(compiled: jax.stages.Compiled) -> Traffic:
    text = re.sub(r"/\*.*?\*/", "", compiled.as_text() or "")
    bodies = {m[2]: m for m in re.finditer(r"^(ENTRY )?(%[\w.-]+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S)}
    launches: list[Launch] = []
    loops = 0
    pending = [name for name, match in bodies.items() if match[1]]
    while pending:
        sizes: dict[str, int] = {}
        for line in bodies[pending.pop()][3].splitlines():
            if not (match := _INSTRUCTION.match(line)):
                continue
            name, result, opcode, operands, attributes = match.groups("")
            sizes[name] = _bytes_of(result)
            called = [callee for callee in re.findall(r"%[\w.-]+", attributes) if callee in bodies]
            if opcode in _CONTROL_FLOW:
                loops += opcode == "while"
                pending += called
            elif opcode not in _FREE and not opcode.endswith("-done"):
                read = sum(sizes[operand] for operand in set(re.findall(r"%[\w.-]+", operands)))
                # XLA wraps a kernel in a fusion to let it read a slice in place.
                backend = _backend(attributes + "".join(bodies[callee][3] for callee in called))
                noted = re.search(rf'{BYTES_NOTE}="(\d+)', attributes)
                launches.append(Launch(name[1:], opcode, int(noted[1]) if noted else read + sizes[name], backend))

    collectives = re.findall(rf" ({'|'.join(_COLLECTIVES)})(?:-start)?\(", text)
    memory = compiled.memory_analysis()
    return Traffic(tuple(launches), tuple(collectives), loops, memory.temp_size_in_bytes if memory else 0)
