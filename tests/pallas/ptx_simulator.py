"""Executes a compiled kernel's PTX in NumPy, one program at a time and its 128 threads in step.

Mosaic GPU's interpreter works on whole arrays, so it never sees layouts, shuffles, addresses, or the barriers within a
warpgroup. This does. It knows only the instructions that these kernels compile to, and fails on any other.
"""

import dataclasses
import operator
import re

import ml_dtypes
import numpy as np

THREADS = np.arange(128, dtype=np.uint64)
UNDEFINED = np.full(128, 2**64 - 1, np.uint64)  # NaN as any float. A 16-bit shuffle moves an unset half too.
NOBODY, SEVERAL = -1, -2
BUFFER_SPACING = 1 << 40  # Buffer i starts at (i + 1) times this, and shared memory at 0.
TYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16, "pred": np.uint8}
TYPES |= {f"{k}{bits}": np.dtype(f"{'i' if k == 's' else 'u'}{bits // 8}") for k in "bus" for bits in (16, 32, 64)}
ARITHMETIC = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{"and": operator.and_, "or": operator.or_, "min": np.minimum, "max": np.maximum},
    **{"mad": lambda a, b, c: a * b + c, "fma": lambda a, b, c: a * b + c, "div": operator.truediv},
    **{"rcp": lambda a: 1 / a, "rsqrt": lambda a: 1 / np.sqrt(a), "shl": operator.lshift, "shr": operator.rshift},
    "bfe": lambda a, start, length: a << (8 * a.itemsize - start - length) >> (8 * a.itemsize - length),
}


@dataclasses.dataclass
class Barrier:
    arrivals: int
    phase: int = 0
    arrived: int = 0
    expected_bytes: int = 0
    copies: list = dataclasses.field(default_factory=list)


def parse(ptx):
    """The instructions as (guard, opcode parts, operands), and where each label is."""
    body = ptx[ptx.index("{", ptx.index(".entry")) : ptx.index("$L__func_end0")]
    body = re.sub(r"//.*|^\s*\.(loc|reg|shared|pragma).*|^\s*[{}]\s*$", "", body, flags=re.M)
    # A wait here either succeeds at once or would never end, so its loop can go.
    body = re.sub(r"LAB_WAIT:|@P1 bra.uni DONE;|bra.uni\s+LAB_WAIT;|DONE:", "", body)
    code, labels = [], {}
    for statement in body.split(";")[:-1]:
        labels |= dict.fromkeys(re.findall(r"(\$L\w+):", statement), len(code))
        guard, opcode, rest = re.match(r"\s*(?:@(\S+)\s+)?(\S+)(.*)", re.sub(r"\$L\w+:", "", statement), re.S).groups()
        code.append((guard, opcode.split("."), re.findall(r"\{[^}]*\}|\[[^]]*\]|[^,\s]+", rest)))
    return code, labels


class Program:
    def __init__(self, buffers, index, shared_bytes):
        self.memory = [np.full(shared_bytes, 0xFF, np.uint8)] + [b.reshape(-1).view(np.uint8) for b in buffers]
        self.registers = {"%tid.x": THREADS, "%ctaid.x": THREADS * 0 + index}
        self.barriers = {}
        # Which thread has touched each byte of shared memory since the threads last met.
        self.reader, self.writer = np.full((2, shared_bytes), NOBODY, np.int16)

    def bits(self, name):
        if name.startswith("%"):
            return self.registers.get(name, UNDEFINED)
        if name.startswith("!"):
            return self.bits(name[1:]) ^ 1
        if name.startswith("["):
            return sum(map(self.bits, name[1:-1].split("+")))
        value = 0 if name.startswith("__dynamic_shmem") else int(name.replace("0f", "0x"), 0)
        return np.full(128, value % 2**64, np.uint64)

    def get(self, name, kind):
        dtype = np.dtype(TYPES[kind])
        return self.bits(name).astype(f"u{dtype.itemsize}").view(dtype)

    def put(self, name, value, kind):
        value = np.asarray(value).astype(TYPES[kind])
        self.registers[name] = value.view(f"u{value.itemsize}").astype(np.uint64) & (1 if kind == "pred" else 2**64 - 1)

    def locate(self, addresses, size, alignment):
        """The buffer, and the bytes of it that each address covers."""
        (which,) = set((addresses // BUFFER_SPACING).tolist())
        offsets = (addresses % BUFFER_SPACING).astype(np.int64)
        assert not (offsets % alignment).any(), "misaligned access"
        assert offsets.max() + size <= self.memory[which].size, "access out of bounds"
        return which, offsets[:, None] + np.arange(size)

    def access(self, verb, parts, address, names):
        names, dtype = re.findall(r"[^{},\s]+", names), np.dtype(TYPES[parts[-1]])
        size = len(names) * dtype.itemsize
        which, where = self.locate(self.bits(address), size, size)
        assert (which == 0) == ("shared" in parts)
        if which == 0:
            me = THREADS.astype(np.int16)[:, None]
            for others in (self.writer, self.reader)[: 1 + (verb == "st")]:
                assert ((others[where] == NOBODY) | (others[where] == me)).all(), "no barrier between two threads"
            log = self.writer if verb == "st" else self.reader
            before = log[where]
            log[where] = me
            log[where[(log[where] != me) | ((before != NOBODY) & (before != me))]] = SEVERAL
        if verb == "ld":
            for name, column in zip(names, self.memory[which][where].view(dtype).T, strict=True):
                self.put(name, column, parts[-1])
        else:
            data = np.stack([self.get(name, parts[-1]) for name in names], 1).view(np.uint8)
            self.memory[which][where] = data
            assert (self.memory[which][where] == data).all(), "threads stored different values at one address"

    def copy(self, thread, destination, source, size, barrier):
        """It may land at any time until it is waited for, so the destination is NaN meanwhile."""
        size = int(self.bits(size)[thread])
        _, (to,) = self.locate(self.bits(destination)[[thread]], size, 16)
        which, (origin,) = self.locate(self.bits(source)[[thread]], size, 16)
        assert (self.reader[to] == NOBODY).all(), "a copy overwrites what a thread may still be reading"
        self.memory[0][to] = 0xFF
        self.barriers[self.bits(barrier)[thread]].copies.append((to, self.memory[which][origin]))

    def wait(self, address, parity):
        barrier = self.barriers[self.bits(address)[0]]
        assert (self.bits(parity) == barrier.phase % 2).all(), "waits for the wrong phase"
        assert barrier.arrived == barrier.arrivals, "deadlock"
        assert barrier.expected_bytes == sum(data.size for _, data in barrier.copies), "deadlock"
        for to, data in barrier.copies:
            self.memory[0][to] = data
        self.barriers[self.bits(address)[0]] = Barrier(barrier.arrivals, barrier.phase + 1)

    def compute(self, verb, parts, out, inputs):
        kind = parts[-1]
        if kind.endswith("x2"):
            halves = []
            for shift in (0, 16):
                self.registers |= {f"%half{i}": self.bits(name) >> shift for i, name in enumerate(inputs)}
                self.compute(verb, [kind[:-2]], "%half", [f"%half{i}" for i in range(len(inputs))])
                halves.append(self.registers["%half"] << shift)
            self.registers[out] = halves[0] | halves[1]
        elif "hi" in parts:
            a, b = (self.get(name, kind).astype(object) for name in inputs)
            self.put(out, a * b >> int(kind[1:]), kind)
        elif "wide" in parts:
            wide = kind[0] + str(2 * int(kind[1:]))
            a, b = (self.get(name, kind).astype(TYPES[wide]) for name in inputs[:2])
            self.put(out, a * b + sum(self.get(name, wide) for name in inputs[2:]), wide)
        else:
            values = [self.get(name, kind) for name in inputs]
            self.put(out, ARITHMETIC[verb](*(v.astype(np.float64) if "f" in kind else v for v in values)), kind)

    def execute(self, active, parts, operands):
        kind = parts[-1]
        assert active.all() or parts[0] == "cp" or parts[1] == "init", f"{parts} has a guard"
        match parts, operands:
            case ["ld", space, *_], [out, name] if space.startswith("param"):
                self.put(out, THREADS * 0 + (int(name[:-1].rsplit("_")[-1]) + 1) * BUFFER_SPACING, kind)
            case (["ld" as verb, *_], [names, address]) | (["st" as verb, *_], [address, names]):
                self.access(verb, parts, address, names)
            case ["bar", "sync"], _:
                self.reader[:] = self.writer[:] = NOBODY
            case ["fence", *_], _:
                pass
            case ["cp", "async", "bulk", space, *_], _ if space.startswith("shared"):
                for thread in np.flatnonzero(active):
                    self.copy(thread, *operands)
            case ["mbarrier", "init", *_], [address, count]:
                self.barriers[self.bits(address)[0]] = Barrier(int(self.bits(count)[0]))
            case ["mbarrier", "arrive", "expect_tx", *_], [_, address, size]:
                self.barriers[self.bits(address)[0]].arrived += 128
                self.barriers[self.bits(address)[0]].expected_bytes += int(self.bits(size).sum())
            case ["mbarrier", "try_wait", "parity", *_], [_, address, parity, *_]:
                self.wait(address, parity)
            case ["elect", "sync"], [outs, _]:
                self.put(outs.split("|")[1], THREADS % 32 == 0, "pred")
            case ["shfl", "sync", mode, _], [out, value, lane, "31", "-1"]:
                source = {"bfly": THREADS, "idx": THREADS // 32 * 32}[mode] ^ self.bits(lane)
                self.registers[out] = self.bits(value)[source]
            case ["mov", "b32" | "b64"], [out, value] if "{" in out + value:
                half = int(kind[1:]) // 2
                low, high = re.findall(r"[^{},\s]+", out if "{" in out else value)
                if "{" in value:
                    self.put(out, self.bits(low) % 2**half | self.bits(high) << half, kind)
                else:
                    self.registers |= {low: self.bits(value) % 2**half, high: self.bits(value) >> half}
            case ["mov" | "cvta", *_], [out, value]:
                self.put(out, self.get(value, kind), kind)
            case ["cvt", "rn", pair, "f32"], [out, high, low]:
                high, low = (self.get(name, kind).astype(TYPES[pair[:-2]]) for name in (high, low))
                self.put(out, np.stack([low, high], 1).view(np.uint32)[:, 0], "b32")
            case ["cvt", to, _] | ["cvt", "rn", to, _], [out, value]:
                self.put(out, self.get(value, kind), to)
            case ["selp", _], [out, a, b, choice]:
                self.put(out, np.where(self.bits(choice), self.get(a, kind), self.get(b, kind)), kind)
            case ["setp", test, *joins, _], [out, a, b, *others]:
                a, b = self.get(a, kind), self.get(b, kind)
                result = (getattr(operator, test[:2])(a, b) & (a == a) & (b == b)) | (
                    test.endswith("u") & ((a != a) | (b != b))
                )
                for join, other in zip(joins, others, strict=True):
                    result = ARITHMETIC[join](result, self.bits(other) == 1)
                self.put(out, result, "pred")
            case ["not", _], [out, value]:
                self.put(out, ~self.get(value, kind), kind)
            case [verb, *_], [out, *inputs] if verb in ARITHMETIC:
                self.compute(verb, parts, out, inputs)
            case _:
                raise NotImplementedError(f"teach the simulator {'.'.join(parts)} {operands}")


def run(ptx, buffers, programs, shared_bytes):
    """Runs those `programs` of the grid, on the operands and then the results in `buffers`."""
    code, labels = parse(ptx)
    for index in programs:
        program, at = Program(buffers, index, shared_bytes), 0
        while code[at][1] != ["ret"]:
            guard, parts, operands = code[at]
            active = program.bits(guard or "1") == 1
            at += 1
            if parts[0] == "bra":
                assert active.all() or not active.any(), "threads diverge around barriers"
                at = labels[operands[0]] if active[0] else at
            else:
                with np.errstate(all="ignore"):
                    program.execute(active, parts, operands)
        assert not any(barrier.copies for barrier in program.barriers.values()), "a copy outlives its program"
