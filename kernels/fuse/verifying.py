"""`verify`: checks decisions against the program before they are applied.

It shares no logic with the search, so that one mistake can't be in both. It replays XLA's order and the new one on a
plain model of memory, and compares what each read would find.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusednorm.kernels.fuse.decisions import FEW_SLABS, Decisions, Entry, Kernel, Schedule
from fusednorm.kernels.hlo import editing
from fusednorm.kernels.hlo.program import Index, Node, Program, Type, leaves, local

Result = tuple[Node, Index]  # One array, by the instruction that gives it in XLA's program.
_NO_LAUNCH = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element")
_BARRIERS = ("opt-barrier", "add-dependency")
_REPLACEABLE = ("fusion", "custom-call", "copy")
_SMALL_COLLECTIVE_BYTES = 2**20
_MOST_GROWTH = 1.1  # Of the bytes alive at once. The search allows less, by a finer count.


class VerificationError(Exception):
    """The decisions would give a wrong program, which is a fault in the search."""


class _Effect(NamedTuple):
    """What one launch does to memory."""

    entry: Entry | str
    reads: list[Result]
    writes: list[Result]
    in_place: list[tuple[Result, Result]]  # Each result that lies where an operand did, with that operand.


def verify(program: Program, decisions: Decisions) -> None:
    for schedule in decisions.schedules:
        _require(schedule.computation.program is program, "the decisions are for another program")
        for kernel in schedule.kernels:
            _check_kernel(kernel)
        _check_order(schedule)
        before, after = map(_with_work_beside_them, (schedule.computation.in_order, schedule.entries))
        _require(before <= after, f"nothing would overlap {before - after} any more")
        _Replay(schedule).check(decisions.target.memory_bytes)


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise VerificationError(fault)


def _check_kernel(kernel: Kernel) -> None:
    """Checks what XLA assumes of a custom call, and of the kernel that finishes its sums."""
    is_pure = all(n.opcode in _REPLACEABLE and not n.message.has_side_effect for n in kernel.replaced)
    _require(is_pure, f"{kernel} replaces an instruction that is no kernel")
    taken = [kernel.inputs[output.overwrites] for output in kernel.outputs.values() if output.overwrites]
    _require(len(set(taken)) == len(taken), f"{kernel} writes two results over one operand")
    for operand in kernel.build.launches[-1].outputs:
        output, size = kernel.outputs[operand.name], math.prod(operand.stored_shape)
        if output.partial:
            results = output.partial.summing.type.size
            most = editing.most_slabs(output.partial.slabs_last or results == 1)
            most *= FEW_SLABS if kernel.build.call.has_matmuls and output.partial.can_be_thinned(size) else 1
            _require(size % results == 0 and size // results <= most, f"XLA can't finish the partial sums of {kernel}")
        elif output.is_refitted:
            _require(size <= output.type.size * editing.most_slabs(False), f"XLA can't refit the sums of {kernel}")
        else:
            _require(size * operand.dtype.itemsize == output.type.nbytes, f"{kernel} gives an array of another size")
        if output.overwrites:
            is_alike = kernel.inputs[output.overwrites].type.nbytes == output.type.nbytes
            _require(is_alike, f"{kernel} writes over an operand of another size")


def _check_order(schedule: Schedule) -> None:
    """Checks XLA's control edges, and that whatever talks to other devices or has an effect keeps its turn."""
    place = {
        node: position
        for position, entry in enumerate(schedule.entries)
        for node in (entry.replaced if isinstance(entry, Kernel) else [entry])
    }
    for node in place:
        for earlier in (node.owner.nodes[local(number)] for number in node.message.control_ids):
            _require(
                place.get(earlier, -1) <= place[node], f"{node} would run before {earlier}, against a control edge"
            )
    movable = (*_NO_LAUNCH, *_BARRIERS, *_REPLACEABLE)
    fixed = [
        node for node in schedule.computation.in_order if node.opcode not in movable or node.message.has_side_effect
    ]
    if any(kernel.build.call.has_matmuls for kernel in schedule.kernels):
        fixed = [node for node in fixed if not node.is_a_local_copy]
    for first, second in itertools.pairwise(fixed):
        _require(place.get(first, math.inf) < place.get(second, -1), f"{second} would no longer follow {first}")


def _with_work_beside_them(entries: Sequence[Entry]) -> set[Node]:
    """The large collectives that have a kernel between their start and their end. XLA makes any other synchronous."""
    in_flight, found = set[Node](), set[Node]()
    for entry in entries:
        if isinstance(entry, Node) and entry.starts_a_collective:
            in_flight |= {entry} if sum(entry.byte_sizes) > _SMALL_COLLECTIVE_BYTES else set()
        elif isinstance(entry, Node) and entry.opcode.endswith("-done"):
            in_flight.discard(entry.operands[0])
        elif isinstance(entry, Kernel) or entry.opcode not in (*_NO_LAUNCH, *_BARRIERS):
            found |= in_flight
    return found


class _Replay:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._computation = schedule, schedule.computation
        self._held: dict[Node, dict[Index, Result]] = {}  # The arrays in each instruction's result.
        self._sizes: dict[Result, int] = {}
        self._behind: dict[Result, Result] = {}  # For a barrier's result, the array that it only passes on.
        for node in self._computation.in_order:
            self._held[node] = self._arrays_of(node)
        given = self._computation.with_opcode("parameter", "constant")
        self._given = [array for node in given for array in self._held[node].values()]
        self._returned = list(self._with_the_caller())

    def _arrays_of(self, node: Node) -> dict[Index, Result]:
        inputs = [self._held[operand] for operand in node.operands]
        if node.opcode == "bitcast":
            return inputs[0]
        if node.opcode == "tuple":
            return {(k, *index): array for k, arrays in enumerate(inputs) for index, array in arrays.items()}
        if node.opcode == "get-tuple-element":
            return {index[1:]: array for index, array in inputs[0].items() if index[0] == node.message.tuple_index}
        for index, shape in leaves(node.message.shape):
            self._sizes[node, index] = Type.of(shape).device_bytes
            if node.opcode in _BARRIERS:
                self._behind[node, index] = self._behind.get(inputs[0][index], inputs[0][index])
        return {index: (node, index) for index, _ in leaves(node.message.shape)}

    def _with_the_caller(self) -> Iterator[tuple[Result, Result]]:
        """Each result that must lie in an argument's memory: a loop's state, or a donated array."""
        results, caller = self._held[self._computation.root], self._schedule.caller
        arguments = [self._held[node] for node in self._computation.parameters]
        if caller is None:
            for alias in self._computation.program.message.aliases.entries:
                yield results[tuple(alias.output_index)], arguments[alias.operand][tuple(alias.operand_index)]
        elif caller.opcode == "while" and caller.called[0] is self._computation:
            yield from ((array, arguments[0][index]) for index, array in results.items())

    def _in_place(self, node: Node) -> Iterator[tuple[Result, Result]]:
        own, inputs = self._held[node], [self._held[operand] for operand in node.operands]
        if node.opcode in ("while", *_BARRIERS):
            yield from ((array, inputs[0][index]) for index, array in own.items())
        elif node.operation.opcode == "fusion":
            results = [array for index, array in own.items() if node.opcode == "fusion" or index[0] == 1]
            for array, result in zip(results, node.operation.called[0].results, strict=False):
                if (update := result.behind("bitcast")).opcode in ("dynamic-update-slice", "scatter"):
                    whole = update.operands[0].behind("bitcast", "dynamic-update-slice")
                    if whole.opcode == "parameter":
                        number = whole.message.parameter_number
                        if node.opcode != "fusion":
                            number = node.operation.operands[number].message.parameter_number
                        yield array, inputs[number][()]
        elif node.opcode.endswith("-done") and any(self._in_place(node.operands[0])):
            yield from ((array, inputs[0][1, *index]) for index, array in own.items() if (1, *index) in inputs[0])
        for alias in node.message.aliases:
            pair = own.get(tuple(alias.output_index)), dict(enumerate(inputs)).get(alias.operand, {})
            if pair[0] and (operand := pair[1].get(tuple(alias.operand_index))):
                yield pair[0], operand

    def _effect(self, entry: Entry) -> _Effect:
        if isinstance(entry, Kernel):
            inputs = {name: self._held[node][()] for name, node in entry.inputs.items()}
            outputs = {(each.origin, each.place): each.overwrites for each in entry.outputs.values()}
            in_place = [(array, inputs[name]) for array, name in outputs.items() if name]
            return _Effect(entry, list(inputs.values()), list(outputs), in_place)
        reads = [array for operand in entry.operands for array in self._held[operand].values()]
        if entry.opcode.endswith("-done"):  # Until then it may read the operands of its start.
            start = self._effect(entry.operands[0])
            reads += set(start.reads) - {operand for _, operand in start.in_place}
        return _Effect(entry, reads, list(self._held[entry].values()), list(self._in_place(entry)))

    def _effects(self, entries: Sequence[Entry]) -> list[_Effect]:
        """With a last one for the caller, who reads the results and still holds the other arguments."""
        kept = set(self._given) - {argument for _, argument in self._returned}
        end = _Effect("the caller", [*self._held[self._computation.root].values(), *kept], [], self._returned)
        return [*map(self._effect, entries), end]

    def _homes(self, effects: Sequence[_Effect]) -> dict[Result, Result]:
        """For each array, one that stands for all that lie in its memory."""
        sharing = {array: [array] for array in self._sizes}
        for first, second in (pair for effect in effects for pair in effect.in_place):
            if sharing[first] is not sharing[second]:
                fewer, more = sorted((sharing[first], sharing[second]), key=len)
                more += fewer
                sharing |= dict.fromkeys(fewer, more)
        return {array: others[0] for array, others in sharing.items()}

    def _late_reads(self, effects: Sequence[_Effect]) -> dict[tuple[Result, Result], Entry | str]:
        """Each array that is read after another has taken its memory, with that other one, and the reader."""
        homes, written, late = self._homes(effects), set(self._given), {}
        contents = {homes[array]: array for array in self._given}
        for effect in effects:
            for array in effect.reads:
                _require(array in written, f"{effect.entry} would read {array[0]} before it is written")
                if (found := contents[homes[array]]) != (wanted := self._behind.get(array, array)):
                    late[wanted, found] = effect.entry
            written.update(effect.writes)
            contents |= {homes[array]: array for array in effect.writes if array not in self._behind}
        return late

    def _peak(self, effects: Sequence[_Effect]) -> int:
        """The most bytes that are alive at once, besides those in the arguments' memory."""
        homes, spans = self._homes(effects), dict[Result, tuple[int, int]]()
        for position, effect in enumerate(effects):
            for home in (homes[array] for array in effect.writes + effect.reads):
                spans[home] = spans.get(home, (position,))[0], position
        changes, given = [0] * (len(effects) + 1), {homes[array] for array in self._given}
        for home in spans.keys() - given:
            changes[spans[home][0]] += self._sizes[home]
            changes[spans[home][1] + 1] -= self._sizes[home]
        return max(itertools.accumulate(changes))

    def check(self, memory_bytes: int) -> None:
        schedule = self._schedule
        old = self._effects([node for node in self._computation.in_order if node.opcode not in _NO_LAUNCH])
        new = self._effects(schedule.entries)
        # Where XLA itself reads an array late, as one that a loop only passes on, nothing has overwritten it.
        harmless = self._late_reads(old)
        for (wanted, found), reader in self._late_reads(new).items():
            _require((wanted, found) in harmless, f"{reader} would read {wanted[0]} after {found[0]} wrote over it")

        # This count gives each of XLA's kernels new memory, and each branch too, though they may work in place.
        slack = max(sum(map(self._sizes.__getitem__, effect.writes)) for effect in new)
        if schedule.caller and schedule.caller.opcode != "while":
            slack += sum(map(self._sizes.__getitem__, new[-1].reads))
        is_forced = any(kernel.build.is_forced for kernel in schedule.kernels)
        most, peak = memory_bytes if is_forced else _MOST_GROWTH * self._peak(old), self._peak(new)
        _require(peak <= most + slack, f"{peak} bytes would be alive at once, where {most:.0f} may be")
