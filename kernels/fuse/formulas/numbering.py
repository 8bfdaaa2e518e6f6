"""Numbers the values of a computation, so that the copies that XLA works out in several kernels are one value.

A value keeps its number as it is stored, laid out anew, broadcast or cast to another float. So does the maximum of an
array, which is one of its elements: `h * c` and `h.max() * c` are one value, and must round alike.
"""

import dataclasses
import enum
from collections.abc import Hashable, Iterator, Sequence

from fusednorm.kernels.fuse.formulas import arithmetic, kinds
from fusednorm.kernels.hlo.program import Node
from fusednorm.kernels.hlo.steps import Array, Step, Steps
from fusednorm.kernels.walking import walk

_VIEWS = ("bitcast", "broadcast", "convert", "copy", "transpose", "reshape")
_CHOICES = ("maximum", "minimum", "select", "clamp", "negate", "abs")
WHOLE = ("floor", "ceil", "round-nearest-even", "sign")  # A dtype that holds the operand holds the result.
JUMPING = ("compare", "convert", "bitcast", "bitcast-convert", "is-finite", "reduce-precision", *WHOLE)
_COMMUTING = ("add", "multiply", "maximum", "minimum")
_PRODUCTS = ("dot", "convolution")


class Kind(enum.Enum):
    VIEW = enum.auto()  # Its operand, in another shape or float dtype.
    LOAD = enum.auto()  # Its operand, which another step stored.
    EXTREME = enum.auto()  # Its operand's maximum or minimum.
    CHOICE = enum.auto()  # Elements of its operands, but for their signs: a select, a slice, a sort, a collective.
    ARITHMETIC = enum.auto()
    SUM = enum.auto()
    GIVEN = enum.auto()  # An argument, a constant, or the result of a matmul or of one of our layers.


@dataclasses.dataclass(eq=False, repr=False)
class Copy:
    """One place where a value is worked out."""

    number: int
    kind: Kind
    opcode: str
    operands: Sequence["Copy"]
    step: Step | None
    node: Node | None = None  # None for an array that no fusion wrote, and for a load.

    def __post_init__(self) -> None:
        is_moved = self.kind in (Kind.VIEW, Kind.LOAD)
        self.source: Copy = self.operands[0].source if is_moved else self  # Before any view or store.
        self.is_spread: bool = is_moved and (self.opcode == "broadcast" or self.operands[0].is_spread)

    @property
    def is_constant(self) -> bool:
        return self.source.opcode == "constant"

    @property
    def passed_on(self) -> Sequence["Copy"]:
        """The operands whose elements it may give unchanged, but for their signs."""
        if self.kind in (Kind.ARITHMETIC, Kind.SUM, Kind.GIVEN):
            return ()
        if self.kind is Kind.EXTREME:
            return self.operands[:1]
        return self.operands[1:] if self.opcode == "select" else self.operands

    @property
    def is_float(self) -> bool:
        return not self.node or self.node.type.dtype.kind not in "iub"

    @property
    def is_certain(self) -> bool:
        """Whether IEEE 754 fixes its bits, whoever compiles it. XLA may contract what gives a term into its sum."""
        if self.kind is not Kind.ARITHMETIC or not self.is_float:
            return self.kind is not Kind.SUM
        if self.opcode in ("add", "subtract"):
            terms = walk(self.operands, lambda each: () if each.kind is Kind.LOAD else each.passed_on)
            return all(each.kind is not Kind.ARITHMETIC or each.opcode in ("add", "subtract") for each in terms)
        return self.opcode in ("multiply", *JUMPING)


def _kind_of(node: Node, operation: Node) -> Kind:
    """`operation` is the node itself, or what XLA has widened it to."""
    opcode = operation.opcode
    if opcode in _VIEWS or node.reinterprets:
        old, new = operation.operands[0].type.dtype, node.type.dtype
        is_a_cast = opcode == "convert" and arithmetic.is_float(old) and arithmetic.is_float(new)
        return Kind.VIEW if old == new or is_a_cast else Kind.ARITHMETIC
    if how := kinds.reduction_of(node):
        return Kind.SUM if how == "sum" else Kind.EXTREME
    if opcode in (*_PRODUCTS, "custom-call") or not node.operands:
        return Kind.GIVEN
    return Kind.ARITHMETIC if opcode in arithmetic.OPCODES and opcode not in _CHOICES else Kind.CHOICE


def _settings(node: Node) -> Hashable:
    """What tells two operations on the same operands apart."""
    message = node.message
    match node.opcode:
        case "constant":
            return repr(node.number) if node.number is not None else message.literal.SerializeToString()
        case "slice":
            return tuple((each.start, each.limit, each.stride) for each in message.slices)
        case "reduce":
            return node.type.size
        case "convert" | "bitcast" | "bitcast-convert":
            return node.type.dtype
    return message.direction, message.tuple_index, message.exponent_bits, message.mantissa_bits


class Numbering:
    def __init__(self, steps: Steps) -> None:
        self.copies: list[Copy] = []  # Each after its operands.
        self.of_node: dict[Node, Copy] = {}  # For the instructions in fusions.
        self._loads: dict[Array, Copy] = {}
        self._steps, self._numbers = steps, dict[Hashable, int]()
        for step in steps.of_node.values():
            for array, written in zip(step.writes, self._written(step), strict=True):
                self._loads[array] = self._add(Copy(written.number, Kind.LOAD, "load", [written], None))

    def _add(self, copy: Copy) -> Copy:
        self.copies.append(copy)
        return copy

    def _number(self, key: Hashable) -> int:
        """From 1, so that it can carry a sign."""
        return self._numbers.setdefault(key, len(self._numbers) + 1)

    def of_array(self, array: Array) -> Copy:
        if array not in self._loads:
            held = array.holder if array.holder and array.holder.opcode == "constant" else None
            number = self._number(("constant", _settings(held)) if held else array)
            self._loads[array] = self._add(Copy(number, Kind.GIVEN, "constant" if held else "argument", [], None, held))
        return self._loads[array]

    def _written(self, step: Step) -> Iterator[Copy]:
        assert step.node is not None
        node, reads = step.node, list(map(self.of_array, step.reads))
        if node.opcode == "fusion":
            for inner in walk(node.called[0].results, lambda each: arithmetic.without_widening(each)[1]):
                self.of_node[inner] = self._add(self._fused(step, inner))
            yield from (self.of_node[node.called[0].result_at(array.index)] for array in step.writes)
            return
        for array in step.writes:
            if node.opcode == "copy" and len(reads) == 1:
                yield self._add(Copy(reads[0].number, Kind.VIEW, "copy", reads, step))
                continue
            # What is worked out again behind a barrier is a new value, as it is in a loop's body.
            operands = reads
            if not step.changes_memory:
                operands = [self.of_array(self._steps.arrays[node.operands[0]][array.index])]
            is_given = node.opcode in _PRODUCTS or (node.opcode == "custom-call" and not step.is_pinned)
            kind = Kind.GIVEN if is_given else Kind.CHOICE
            yield self._add(Copy(self._number(array), kind, node.opcode, operands, step))

    def _fused(self, step: Step, node: Node) -> Copy:
        if node.opcode == "parameter":
            assert step.node is not None
            arrays = self._steps.arrays[step.node.operands[node.message.parameter_number]]
            loads = list(map(self.of_array, arrays.values()))
            if len(loads) == 1:
                return Copy(loads[0].number, Kind.LOAD, "load", loads, step, node)
            return Copy(self._number(node), Kind.CHOICE, "tuple", loads, step, node)
        operation, inputs = arithmetic.without_widening(node)
        kind, operands = _kind_of(node, operation), [self.of_node[each] for each in inputs]
        if operation.opcode in _COMMUTING:
            operands.sort(key=lambda each: each.number)
        if kind in (Kind.VIEW, Kind.EXTREME):
            number = operands[0].number
        elif kind is Kind.GIVEN and node.opcode != "constant":
            number = self._number(node)
        else:
            number = self._number((operation.opcode, _settings(operation), *(each.number for each in operands)))
        return Copy(number, kind, operation.opcode, operands, step, node)
