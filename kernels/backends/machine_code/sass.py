"""Reads a kernel's disassembly."""

import re
from typing import NamedTuple

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)")
_SECOND_WORD = re.compile(r"\s*/\* 0x([0-9a-f]{16}) \*/")
_DECODED_WAIT = re.compile(r"\s*\S+:(\d\d)\s")  # Mosaic GPU puts it before the instruction, in place of the words.
LOADS, STORES = ("LDG", "LD", "LDGSTS"), ("STG", "ST")
BULK_LOADS, BULK_STORES = ("UTMALDG", "UBLKCP"), ("UTMASTG",)  # They move multiples of 16 bytes.


class Instruction(NamedTuple):
    opcode: str
    modifiers: tuple[str, ...]
    wait: int = 1  # The clocks before its warp may issue again.
    back_to: int | None = None  # For a branch that closes a loop, the index of its first instruction.


def instructions(sass: str) -> list[Instruction]:
    labels: dict[str, int] = {}
    found: list[Instruction] = []
    for line in sass.splitlines():
        if label := re.match(r"(\.L_\w+):", line):
            labels[label[1]] = len(found)
        elif name := _INSTRUCTION.search(line):
            (opcode, *modifiers), target = name[1].split("."), re.search(r"BRA.*\((\.L_\w+)\)", line)
            start = labels.get(target[1]) if target else None
            # Code after the last EXIT is out of line, and its jumps back are returns.
            is_loop = start is not None and all(each.opcode != "EXIT" for each in found[start:])
            decoded = _DECODED_WAIT.match(line)
            wait = max(1, int(decoded[1])) if decoded else 1
            found.append(Instruction(opcode, tuple(modifiers), wait, start if is_loop else None))
        elif word := _SECOND_WORD.match(line):
            found[-1] = found[-1]._replace(wait=max(1, int(word[1], 16) >> 41 & 15))
    return found


def usual_path(code: list[Instruction]) -> list[Instruction]:
    """The instructions in the loops over global memory, or with no such loop all up to the last EXIT.

    Loops that touch no global memory repeat the sums on rows far from zero or out of range, or wait. They count only if
    the first exchange of sums is in one. A repeat that has to load again stores nothing, and lies inside or around
    another loop over memory.
    """
    loops = [range(each.back_to, index + 1) for index, each in enumerate(code) if each.back_to is not None]
    stores = {i for i, each in enumerate(code) if each.opcode in STORES + BULK_STORES}
    accesses = stores | {i for i, each in enumerate(code) if each.opcode in LOADS + BULK_LOADS}
    over_memory = [loop for loop in loops if accesses.intersection(loop)]

    def is_repeat(loop: range) -> bool:
        is_nested = any(_is_inside(loop, other) or _is_inside(other, loop) for other in over_memory)
        return loop not in over_memory or (is_nested and not stores.intersection(loop))

    streaming = {i for loop in loops if not is_repeat(loop) for i in loop}
    rare = {i for loop in loops if is_repeat(loop) for i in loop}
    path = streaming or set(range(max(i for i, each in enumerate(code) if each.opcode == "EXIT") + 1))
    usual = path - rare if any(code[i].opcode == "SHFL" for i in path - rare) else path
    return [code[i] for i in sorted(usual) if code[i].opcode != "NOP"]


def _is_inside(inner: range, outer: range) -> bool:
    return outer.start < inner.start and inner.stop <= outer.stop
