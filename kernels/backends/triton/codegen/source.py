"""Writes a formula as Triton source: a function for each exchange's terms, one for the results, and the kernel.

They see one block of each operand, and know nothing of tiles, loops or memory. `logging.DEBUG` prints the source.
"""

import collections
import functools
import itertools
import math
import textwrap
from collections.abc import Container, Iterator, Sequence

import numpy as np

from fusednorm.kernels.backends.planning.exchanges import Formula
from fusednorm.kernels.ir.operands import Operand
from fusednorm.kernels.ir.values import Value, in_order

ATOM, _UNARY = 9, 5
# With their precedence. Comparisons and logic always get brackets.
_INFIX = {"add": ("+", 3), "sub": ("-", 3), "mul": ("*", 4), "div": ("/", 4)}
_INFIX |= {"eq": ("==", 0), "ne": ("!=", 0), "lt": ("<", 0), "le": ("<=", 0), "gt": (">", 0), "ge": (">=", 0)}
_INFIX |= {"and": ("&", 0), "or": ("|", 0), "xor": ("^", 0)}
_INFIX |= {f"bit_{name}": _INFIX[name] for name in ("and", "or", "xor")}
_PREFIX = {"neg": "-", "not": "~", "bit_not": "~"}
_FUNCTIONS = {
    name: f"{module}.{name}"
    for module, names in {
        "tl": "abs exp log erf floor ceil sqrt",
        "libdevice": "tanh log1p expm1 erfc pow rint exp2 log2",
        "ops": "rsqrt logistic sign round reduce_precision gaussian short_erfc tanh_of_softplus round_unstored "
        "to_integer to_bits from_bits shift_left shift_right_logical shift_right_arithmetic block_max spread",
    }.items()
    for name in names.split()
} | {"select": "tl.where", "max2": "ops.maximum", "min2": "ops.minimum", "nearest_integer": "ops.to_integer"}
_FUNCTIONS |= dict.fromkeys(("wrap", "to_float", "saturated"), "ops.converted")
_LONGEST_EXPRESSION = 60
Arrays = tuple[tuple[Operand, ...], tuple[Operand, ...], tuple[Operand, ...]]  # The inputs, extras and outputs.
HEADER = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice

from fusednorm.kernels.backends.triton import skeleton
from fusednorm.kernels.backends.triton.codegen import elementary as ops
"""


def _piece_names(operands: Sequence[Operand]) -> list[str]:
    return [t.name if t.pieces == 1 else f"{t.name}_{piece}" for t in operands for piece in range(t.pieces)]


def as_tuple(items: Sequence[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


class Body:
    """Names a value if it is used again, is long, or has a name in the formula. Any other is written in place."""

    def __init__(self, given: dict[Value, str], preferred: dict[Value, str], whole: frozenset[Value]) -> None:
        self.lines: list[str] = []
        self._whole, self._serials = whole, collections.defaultdict[str, Iterator[int]](itertools.count)
        self.texts = {value: (name, ATOM) for value, name in given.items()}
        self._preferred, self._taken = preferred, {*given.values(), *preferred.values()}

    def add(self, roots: Sequence[Value], named_too: Container[Value] = ()) -> None:
        given, preferred = set(self.texts), self._preferred
        values = in_order(roots, given)
        uses = collections.Counter(a for value in values if value not in given for a in value.arguments)
        named = {value.arguments[0] for value in values if value.op == "named"}
        for value in (value for value in values if value not in given):
            text, _ = self.texts[value] = self._expression(value)
            is_shared = uses[value] + (value in roots) > 1 or value in named_too
            wants_name = is_shared or value in preferred or value.op in ("named", "load", "dot")
            is_long = len(text) > _LONGEST_EXPRESSION and value not in named
            if value.op != "constant" and (wants_name or is_long):
                name = preferred.get(value) or self.new_name(value.attribute if value.op == "named" else "v")
                self.lines.append(f"{name} = {text}")
                self.texts[value] = name, ATOM

    def new_name(self, stem: str) -> str:
        name = next(n for n in (f"{stem}{i or ''}" for i in self._serials[stem]) if n not in self._taken)
        self._taken.add(name)
        return name

    def tensor(self, value: Value) -> str:
        text = self.texts[value][0]
        return f"ops.constant({text}, c)" if value.op == "constant" else text

    def _operand(self, value: Value, least: int, may_be_number: bool) -> str:
        text, precedence = self.texts[value]
        if value.op == "constant" and not may_be_number:
            return self.tensor(value)
        return text if precedence >= least else f"({text})"

    def _expression(self, value: Value) -> tuple[str, int]:
        op, arguments = value.op, value.arguments
        if op == "constant":
            return (repr(value.attribute) if math.isfinite(value.attribute) else f'float("{value.attribute}")'), ATOM
        if op == "integer":
            return f"tl.full((1, 1), {value.attribute[0]}, tl.{value.attribute[1].name})", ATOM
        if op == "named":
            return self.texts[arguments[0]]
        if value in self._whole:
            return f"ops.rounded_product({', '.join(map(self.tensor, arguments))})", ATOM
        if op in _INFIX:
            (sign, precedence), (left, right) = _INFIX[op], arguments
            on_left = self._operand(left, precedence or 1, right.op != "constant" and precedence > 0)
            return f"{on_left} {sign} {self._operand(right, precedence + 1, not right.is_bool)}", precedence
        if op in _PREFIX:
            return _PREFIX[op] + self._operand(arguments[0], ATOM, False), _UNARY
        return f"{_FUNCTIONS[op]}({', '.join([*map(self.tensor, arguments), *_settings(value)])})", ATOM


def _settings(value: Value) -> list[str]:
    """What its function takes after the tensors."""
    match value.op, value.attribute:
        case "to_integer" | "nearest_integer" as op, dtype:
            kind = f"{'s' if dtype.kind == 'i' else 'u'}{8 * dtype.itemsize}"
            return [f"tl.{dtype.name}", f'"cvt.{"rzi" if op == "to_integer" else "rni"}.{kind}.f32 $0, $1;"']
        case "to_float", _:
            return ["c.compute_dtype"]
        case "from_bits", dtype:
            return [f"tl.{triton_name(dtype)}", "c"]
        case _, np.dtype() as dtype:
            return [f"tl.{triton_name(dtype)}"]
        case "reduce_precision", bits:
            return list(map(str, bits))
    return [] if value.attribute is None else [str(value.attribute)]


def triton_name(dtype: np.dtype) -> str:
    return {"bool": "int1", "float8_e4m3fn": "float8e4nv", "float8_e5m2": "float8e5"}.get(dtype.name, dtype.name)


def _function(name: str, parameters: Sequence[str], lines: Sequence[str]) -> str:
    body = textwrap.indent("\n".join(lines), "    ")
    return f"\n\n@triton.jit\ndef {name}({', '.join(parameters)}, c: tl.constexpr):\n{body}\n"


def before_narrowing(value: Value, dtype: np.dtype) -> Value:
    """The value without its last rounding, which a store or a matmul in that dtype does by itself."""
    return value.arguments[0] if value.op == "round" and value.attribute == dtype else value


def sizes(long_groups: int) -> list[str]:
    return ["row_units", "row_programs", *(f"groups_{index}" for index in range(long_groups))]


def kernel(name: str, arrays: Arrays, long_groups: int, lines: Sequence[str]) -> str:
    """The function that is launched. It runs those lines once it has found its slice of each array."""
    inputs, extras, outputs = arrays
    moves = [(t.name, move) for t in (*inputs, *outputs) if t.layout for move in t.layout.moves]
    moved = [f"{array} += ops.moved({', '.join(map(str, move))})" for array, move in moves]
    return _function(name, [*sizes(long_groups), *(t.name for t in (*inputs, *extras, *outputs))], [*moved, *lines])


@functools.lru_cache(maxsize=256)
def write(
    name: str,
    formula: Formula,
    inputs: tuple[Operand, ...],
    outputs: tuple[Operand, ...],
    long_groups: int,
    extras: tuple[Operand, ...] = (),
    whole: frozenset[Value] = frozenset(),
) -> str:
    """The kernel's source, in which shapes play no part. `whole` are the products that must not be contracted."""
    loads = dict(zip((load for operand in inputs for load in operand.loads), _piece_names(inputs), strict=True))
    found: dict[Value, str] = {}
    counts = collections.Counter(value.attribute[0] for each in formula.exchanges for value in each.found)

    def block_function(function: str, roots: Sequence[Value], preferred: dict[Value, str]) -> str:
        body = Body(loads | found, preferred, whole)
        body.add(roots)
        unpacked = [
            f"{as_tuple(list(names.values()))} = {whole}"
            for names, whole in ((loads, "block"), (found, "found"))
            if names
        ]
        returned = f"return {as_tuple(list(map(body.tensor, roots)))}"
        return _function(function, ["block", "found"], [*unpacked, *body.lines, returned])

    source, lines = HEADER, ["found = ()"]
    for index, each in enumerate(formula.exchanges):
        source += block_function(f"terms_{index}", each.terms, {})
        lines.append(f"found += skeleton.reduce_rows(terms_{index}, rows, found, c.exchanges[{index}], c)")
        for value in each.found:
            stem = value.attribute[0]
            found[value] = f"row_{stem}{sum(v.attribute[0] == stem for v in found) if counts[stem] > 1 else ''}"
    source += _function("reductions", ["rows"], [*lines, "return found"])

    dtypes = [output.dtype for output in outputs for _ in range(output.pieces)]
    results = [before_narrowing(value, dtype) for value, dtype in zip(formula.results, dtypes, strict=True)]
    source += block_function("results", results, dict(zip(results, _piece_names(outputs), strict=True)))
    arrays = [as_tuple([operand.name for operand in operands]) for operands in (inputs, outputs)]
    run = f"skeleton.run(reductions, results, {arrays[0]}, {arrays[1]}, {as_tuple(sizes(long_groups))}, c)"
    return source + kernel(name, (inputs, extras, outputs), long_groups, [run])
