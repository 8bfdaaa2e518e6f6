"""Reads the text of a compiled program."""

import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?(%[\w.-]+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^ *(ROOT )?(%[\w.-]+) = (.*?) ([\w-]+)\((.*?)\)(?:, (.*))?$", re.M)
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\w*\[([\d,]*)\]")
_NAME = re.compile(r"%[\w.-]+")


class Instruction(NamedTuple):
    name: str
    opcode: str
    arrays: tuple[tuple[int, int], ...]  # The elements of each result, and the bits of one.
    operands: tuple[str, ...]
    attributes: str
    element: str = ""  # The type and the shape of its first result.
    shape: tuple[int, ...] = ()

    @property
    def target(self) -> str:
        """That of a custom call."""
        found = re.search(r'custom_call_target="([^"]*)"', self.attributes)
        return found[1] if found else ""

    @property
    def elements(self) -> int:
        return sum(elements for elements, _ in self.arrays)

    @property
    def bytes_of_each(self) -> list[int]:
        return [elements * bits // 8 for elements, bits in self.arrays]

    @property
    def bytes(self) -> int:
        return sum(self.bytes_of_each)

    def callees(self, *roles: str) -> list[str]:
        """The computations that it names under those attributes."""
        lists = re.findall(rf"\b(?:{'|'.join(roles)})=(%[\w.-]+|\{{%[^}}]*\}})", self.attributes)
        return _NAME.findall(" ".join(lists))


class Computation(NamedTuple):
    instructions: dict[str, Instruction]  # Each after its operands.
    parameters: tuple[str, ...]
    root: str


class Module(NamedTuple):
    computations: dict[str, Computation]
    entry: str


def _arrays(type_text: str) -> tuple[tuple[int, int], ...]:
    return tuple(
        (math.prod(int(n) for n in sizes.split(",") if n), 8 if element == "pred" else int(re.sub(r"\D", "", element)))
        for element, sizes in _ARRAY.findall(type_text)
    )


def _computation(text: str) -> Computation:
    instructions, parameters, root = {}, {}, ""
    for is_root, name, result, opcode, operands, attributes in _INSTRUCTION.findall(text):
        element, sizes = next(iter(_ARRAY.findall(result)), ("", ""))
        first = element, tuple(int(n) for n in sizes.split(",") if n)
        instructions[name] = Instruction(
            name, opcode, _arrays(result), tuple(_NAME.findall(operands)), attributes, *first
        )
        if opcode == "parameter":
            parameters[int(operands)] = name
        root = name if is_root else root
    return Computation(instructions, tuple(name for _, name in sorted(parameters.items())), root)


def parse(text: str) -> Module:
    found = _COMPUTATION.findall(re.sub(r"/\*index=\d+\*/", "", text))
    entry = next(name for is_entry, name, _ in found if is_entry)
    return Module({name: _computation(body) for _, name, body in found}, entry)
