"""Kernels that must round alike.

XLA may work one value out in two kernels. Where the copies meet in a test for equality, as in the gradient of a
maximum, a last bit's difference would lose the gradient. Where they become whole numbers or bits, as a power-of-two
scale does, it could double one copy. So those kernels are merged together or not at all.
"""

import collections
import itertools
from collections.abc import Iterator
from typing import Any

from fusednorm.kernels.merging.formulas import arithmetic, kinds
from fusednorm.kernels.scheduled.program import Node
from fusednorm.kernels.scheduled.steps import Array, Step, Steps

Copy = tuple[Step | None, Node]  # An instruction in a kernel, or an array that no fusion wrote.
_VIEWS = ("bitcast", "broadcast", "convert", "copy", "transpose", "reshape", "slice", "dynamic-slice", "reverse")
_CHOICES = ("maximum", "minimum", "select", "clamp", "negate", "abs", "concatenate", "pad", "reduce-window")


class _Search:
    def __init__(self, steps: Steps) -> None:
        self._steps, self._seen = steps, set[tuple[Copy, ...]]()

    def _written(self, array: Array) -> Copy:
        while (step := array.origin) and step.node and not step.changes_memory:
            array = self._steps.arrays[step.node.operands[0]][array.index]
        if step and step.node and step.node.opcode == "fusion":
            return step, step.node.called[0].result_at(array.index)
        return None, array.holder or self._steps.computation.root

    def _computed(self, step: Step | None, node: Node) -> Copy:
        while step and (node := node.behind(*_VIEWS)).opcode == "parameter":
            step, node = self._written(self._steps.operand(step, node.message.parameter_number))
        return step, node

    def _sources(self, step: Step, side: Node) -> list[Copy]:
        """The values that it may equal exactly."""
        found, pending = dict[Copy, None](), [self._computed(step, side)]
        while pending:
            if (copy := pending.pop()) not in found:
                found[copy], (owner, node) = None, copy
                is_choice = node.opcode in _CHOICES or (node.opcode == "reduce" and kinds.reduction_of(node) != "sum")
                operands = node.operands[node.opcode == "select" :] if owner and is_choice else []
                pending += [self._computed(owner, operand) for operand in operands]
        return [copy for copy in found if copy[0] and copy[1].opcode not in (*_CHOICES, "constant")]

    def before_jumps(self) -> Iterator[tuple[Step, Step]]:
        """Each pair works out one value, on which a jump depends. What is recomputed behind a barrier is another."""
        nodes = [(step, node) for step in self._steps.of_node.values() for node in kinds.inside(step)[1:]]
        jumps = [
            (self._computed(step, node.operands[0]), matters)
            for step in self._steps.of_node.values()
            for node, matters in _jumps(kinds.inside(step)[1:])
        ]
        numbers: dict[Copy, int] = {}
        known: dict[Any, int] = {}
        for step, node in nodes if any(matters for _, matters in jumps) else ():
            key: Any = node.opcode, node.number, *(numbers[step, each] for each in node.operands)
            if node.opcode == "parameter":
                key = array = self._steps.operand(step, node.message.parameter_number)
                if array.origin and array.origin.changes_memory and (written := self._written(array))[0]:
                    numbers[step, node] = numbers[written]
                    continue
            is_view = node.opcode in _VIEWS and "slice" not in node.opcode
            numbers[step, node] = numbers[step, node.operands[0]] if is_view else known.setdefault(key, len(known))
        first = {numbers[copy]: copy[0] for copy, matters in jumps if matters and copy in numbers}
        for (owner, node), _ in jumps:
            if owner and (other := first.get(numbers.get((owner, node), -1))) and other is not owner:
                yield other, owner

    def pairs(self, step: Step, test: Node) -> Iterator[tuple[Step, Step]]:
        pending = list(itertools.product(*(self._sources(step, side) for side in test.operands)))
        while pending:
            (first, a), (second, b) = pair = pending.pop()
            if first and second and a is not b and a.opcode == b.opcode != "constant" and pair not in self._seen:
                self._seen.add(pair)
                yield first, second
                pending += [
                    (self._computed(first, x), self._computed(second, y))
                    for x, y in zip(a.operands, b.operands, strict=False)
                ]


def _jumps(nodes: list[Node]) -> Iterator[tuple[Node, bool]]:
    """Those of a kernel's instructions at which a float's last bit may decide much, and whether that matters here.

    A quantized element's copies may differ by a step. Those of a scale, which is then broadcast, may not.
    """
    spread = set[Node]()
    for node in reversed(nodes):
        spread.update(node.operands if node in spread or node.opcode == "broadcast" else ())
        if node.operands and arithmetic.is_float(node.operands[0].type.dtype):
            is_coarse = node.type.dtype.itemsize == 1 or arithmetic.is_integer(node.type.dtype)
            if node.opcode in ("floor", "ceil") or node.reinterprets:
                yield node, True
            elif node.opcode in ("round-nearest-even", "reduce-precision") or (node.opcode == "convert" and is_coarse):
                yield node, node in spread


def _is_tie(node: Node) -> bool:
    if node.opcode != "compare" or node.message.direction not in ("EQ", "NE"):
        return False
    return all(arithmetic.is_float(x.type.dtype) and x.behind(*_VIEWS).opcode != "constant" for x in node.operands)


def twins(steps: Steps) -> dict[Step, list[Step]]:
    search, found = _Search(steps), collections.defaultdict(list)
    ties = ((step, test) for step in steps.of_node.values() for test in filter(_is_tie, kinds.inside(step)[1:]))
    for first, second in itertools.chain(*itertools.starmap(search.pairs, ties), search.before_jumps()):
        found[first].append(second)
        found[second].append(first)
    return dict(found)
