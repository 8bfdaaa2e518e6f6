"""Parses a kernel's PTX, and turns its operands into functions of the registers."""

import re
from typing import NamedTuple

import numpy as np

SPECIAL_REGISTERS = ("%tid.x", "%laneid", *(f"%{name}.{axis}" for name in ("ctaid", "nctaid") for axis in "xyz"))
_LABEL = r"([$\w]+):(?!:)"


class Statement(NamedTuple):
    guard: str | None
    opcode: str
    operands: list[str]

    def __str__(self):
        return f"{self.opcode} {', '.join(self.operands)}"


def names(operand):
    """The registers of `{a, b}` or `a|b`."""
    return re.findall(r"[^{}|,\s]+", operand)


def reinterpret(value, dtype):
    """A register holds the type that was last written to it. Another width truncates or extends, as `ld` does."""
    if value.itemsize == dtype.itemsize:
        return value.view(dtype)
    bits = value if value.dtype.kind == "i" else value.view(f"u{value.itemsize}")
    return bits.astype(f"u{dtype.itemsize}").view(dtype)


class Ptx:
    def __init__(self, text, threads):
        self.threads = threads
        text = re.sub(r"//.*|^\s*\.loc\b.*", "", text, flags=re.M)
        self._shared = set(re.findall(r"\.shared \.align \d+ \.b8 (\w+)", text))
        if len(self._shared) > 1:
            raise NotImplementedError(f"teach the simulator static shared memory: {self._shared}")
        header, body = text[text.index(".entry") :].split("{", 1)
        self.parameter_bytes = {name: int(bits) // 8 for bits, name in re.findall(r"\.param \.\D(\d+).* (\w+)", header)}
        self.required_threads = [int(count) for count in re.findall(r"\.(?:req|max)ntid (\d+)", header)]
        declared = " ".join(re.findall(r"\.reg\s+\.\w+([^;]+)", body))
        self._registers = {*re.findall(r"[%a-zA-Z_]\w*", declared), *SPECIAL_REGISTERS}

        body = re.split(r"^\s*\.(?:file|section)\b", body, flags=re.M)[0]
        body = re.sub(r"\.(?:reg|pragma|shared \.align)\s[^;]*;", "", body)
        # Here a wait for an mbarrier either succeeds at once or would never end, so Mosaic GPU's loop round it can go.
        body = re.sub(r"LAB_WAIT:|@P1 bra.uni DONE;|bra.uni\s+LAB_WAIT;|DONE:", "", body)
        self.statements, self.labels = [], {}
        for line in body.split(";")[:-1]:
            self.labels |= dict.fromkeys(re.findall(_LABEL, line), len(self.statements))
            parts = re.match(rf"(?:[\s{{}}]|{_LABEL})*(?:@(\S+)\s+)?(\S+)(.*)", line, re.S)
            _, guard, opcode, rest = parts.groups()
            self.statements.append(Statement(guard, opcode, re.findall(r"\{[^}]*\}|\[[^]]*\]|[^,\s]+", rest)))

    def source(self, operand, dtype):
        """A function from the registers to each thread's value."""
        dtype = np.dtype(dtype)
        if operand.startswith("!"):
            plain = self.source(operand[1:], dtype)
            return lambda registers: ~plain(registers)
        if operand not in self._registers and operand.rstrip("0123456789") not in self._registers:
            constant = self._constant(self._literal(operand), dtype)
            return lambda _: constant
        # NaN as any float. It is no fault to read: a shuffle moves registers that only some lanes have set.
        undefined = self._constant(-1, dtype)

        def read(registers):
            value = registers.get(operand, undefined)
            return value if value.dtype is dtype else reinterpret(value, dtype)

        return read

    def address(self, operand, dtype):
        """As `source`, for `[base]` or `[base + offset]`."""
        base, _, offset = operand[1:-1].replace(" ", "").partition("+")
        base, offset = self.source(base, dtype), self.source(offset or "0", dtype)
        return lambda registers: base(registers) + offset(registers)

    def _literal(self, operand):
        if operand in self._shared:
            return 0
        if not re.fullmatch(r"-?\d+U?|0[xfd][0-9A-Fa-f]+U?", operand):
            raise NotImplementedError(f"teach the simulator the operand {operand}")
        return int(re.sub("^0[fd]", "0x", operand.removesuffix("U")), 0)

    def _constant(self, bits, dtype):
        if dtype.kind == "b":
            return np.full(self.threads, bits != 0)
        return reinterpret(np.full(self.threads, bits % 2**64, np.uint64), dtype)
