"""What is legal: which of XLA's steps one kernel of ours can stand for, and give the same values."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Sequence

from fusednorm.kernels import backends
from fusednorm.kernels.backends import choice
from fusednorm.kernels.backends.triton import plans
from fusednorm.kernels.fuse.deciding.merged import Merged, replaced_by
from fusednorm.kernels.fuse.decisions import FEW_SLABS, Target
from fusednorm.kernels.fuse.formulas import arithmetic, calls, kinds
from fusednorm.kernels.fuse.formulas.addresses import Frame
from fusednorm.kernels.fuse.formulas.calls import Translation
from fusednorm.kernels.fuse.formulas.matmuls import narrow
from fusednorm.kernels.fuse.formulas.reading import Sources
from fusednorm.kernels.fuse.formulas.results import Result
from fusednorm.kernels.fuse.formulas.rounding import KernelsRounding, Rounding
from fusednorm.kernels.fuse.reasons import DeclinedError, Reason, Refusal
from fusednorm.kernels.hlo import editing, joins
from fusednorm.kernels.hlo.ordering import Order
from fusednorm.kernels.hlo.program import Node
from fusednorm.kernels.hlo.steps import Array, Step, Steps
from fusednorm.kernels.ir.spec import Call


class Legality:
    """For one computation. Each method gives a refusal, or raises `DeclinedError`, where the answer is no."""

    def __init__(self, steps: Steps, target: Target, left_twins: Collection[Node]) -> None:
        """`left_twins` are kernels that must stay XLA's, and their twins with them."""
        self.steps, self.order, self.target, self._left_twins = steps, Order(steps), target, left_twins
        self.obstacle = functools.cache(self._obstacle)
        self._layers = set(filter(kinds.is_a_layers, steps.of_node.values()))
        self._marked = {step for step in steps.of_node.values() if kinds.is_marked(step) or narrow.prepares_one(step)}
        self.reused: dict[Node, Array] = {}  # As in `Sources`.
        self._alone: dict[tuple[Step, Frame], Translation | Refusal] = {}

    @functools.cached_property
    def _rounding(self) -> Rounding:
        return Rounding(self.steps)

    @functools.cached_property
    def _held_back(self) -> set[Step]:
        return self._rounding.twins.held_back(lambda step: step.node in self._left_twins or self._own_obstacle(step))

    def left_twins(self) -> set[Node]:
        """The kernels that are still XLA's, though a twin of theirs is not. If there are any, the order is wrong."""
        return {step.node for step in self._rounding.twins.left_behind(self.order.position) if step.node}

    def _obstacle(self, step: Step, with_matmuls: bool = False) -> Refusal | None:
        """Why the step can be in no group."""
        if found := self._own_obstacle(step, with_matmuls):
            return found
        return Refusal(Reason.ROUNDING) if step.node in self._left_twins or step in self._held_back else None

    def _own_obstacle(self, step: Step, with_matmuls: bool = False) -> Refusal | None:
        if kinds.is_kept_for_xla(step):
            return Refusal(Reason.FORCED)
        if step not in self._marked and not self._layers:
            return Refusal(Reason.OUTSIDE)
        if not all(itertools.starmap(arithmetic.can_reinterpret, kinds.reinterpretations(self.steps, step))):
            return Refusal(Reason.OPERATION, "it packs or unpacks an array's bits")
        return kinds.obstacle(step, with_matmuls)

    def is_asked_for(self, group: Sequence[Step]) -> bool:
        """Whether all of those steps are under `fuse`, or one is a layer's, which brings its neighbours."""
        old = replaced_by(group)
        return self._marked.issuperset(old) or not self._layers.isdisjoint(old)

    def translated(self, members: Sequence[Step], frame: Frame, dropped: Collection[Array] = ()) -> Translation:
        def is_inlined(array: Array) -> bool:
            return array in dropped or array.writer in members or (array.origin is not None and array.writer is None)

        written = (array for member in members for array in member.writes if array not in dropped)
        outputs = [array for array in written if any(reader not in members for reader in array.readers)]
        if not outputs:
            raise DeclinedError(Reason.NO_GAIN, "nothing reads its results")
        old = replaced_by(members)
        spec = dataclasses.replace(
            self.target.spec,
            implementation="triton" if any(map(kinds.is_forced, old)) else None,
            differentiated=any(map(kinds.is_differentiated, old)),
        )
        rounding, has_derivatives = KernelsRounding(self._rounding, outputs), any(map(kinds.has_derivatives, old))
        setting = calls.Setting(spec, self.target.gpu, kinds.direction(old), has_derivatives, rounding)
        translation = calls.translate(self.steps, frame, outputs, Sources(is_inlined, self.reused), setting)
        if not rounding.repeated.issubset(old):
            raise DeclinedError(Reason.ROUNDING, "it would work out again a value whose last bit matters")
        return translation

    def alone(self, step: Step, frame: Frame) -> Translation:
        """That one step, read as formulas for the frame's rows."""
        if (step, frame) not in self._alone:
            try:
                self._alone[step, frame] = self.translated([step], frame)
            except DeclinedError as error:
                self._alone[step, frame] = error.refusal
        if isinstance(found := self._alone[step, frame], Refusal):
            raise DeclinedError(*found)
        return found

    def refusal_to_join(self, step: Step, members: Sequence[Step], frame: Frame) -> Refusal | None:
        group = [*members, step]
        if not self.is_asked_for(group):
            return Refusal(Reason.OUTSIDE)
        if not self.order.places(group):
            return Refusal(Reason.ORDER)
        if _has_several_rows_for_each(step, frame):
            return Refusal(Reason.LAYOUT, "it has several rows for each of the norm's")
        try:
            for member in group:
                for result in self.alone(member, frame).outputs.values():
                    if result.slab and any(reader in group for reader in result.array.readers):
                        return Refusal(Reason.SUM_OVER_ROWS)
                    readers = (each for each in result.array.readers if not joins.continues(each, result.array))
                    if result.updates and any(reader in group for reader in readers):
                        return Refusal(Reason.LOOP_INDEX, "it reads an array that it updates")
            if any(joins.continues(each, array) for each in group for member in group for array in member.writes):
                self.translated(group, frame)  # Parts that can each be read may not lie alike.
        except DeclinedError as error:
            return error.refusal
        return None

    def together(self, members: Sequence[Step], frame: Frame, dropped: Collection[Array] = ()) -> Translation:
        """The members as one call. `dropped` are arrays that it is to work out, though they are stored as yet."""
        old = replaced_by(members)
        if self._rounding.twins.would_split_a_sum(old):
            raise DeclinedError(Reason.ROUNDING)
        translation = self.translated(members, frame, dropped)
        if frame.is_for_matmuls and not translation.call.has_matmuls:
            raise DeclinedError(Reason.NO_GAIN, "nothing reads its matmuls")
        for finish in filter(None, (result.finish for result in translation.outputs.values())):
            # What follows a sum over rows stays XLA's work, in the kernel that finishes the sum.
            after = finish.result.cone(until=finish.summing) if finish.step in old else []
            if any(node.opcode == "parameter" for node in after):
                raise DeclinedError(Reason.SUM_OVER_ROWS, "the same kernel goes on to use it")
            if any(map(self._rounding.is_fragile_arithmetic, after)):
                raise DeclinedError(Reason.ROUNDING)
        _check_that_triton_takes(translation.call)
        return translation


def _has_several_rows_for_each(step: Step, frame: Frame) -> bool:
    """Whether it is another norm, or a join, that would fill each row with pieces. Those take minutes to compile."""
    if (launch := kinds.own_launch(step)) and launch.call.region.plain:
        return kinds.frames(step)[0].rows > frame.rows
    return (
        not frame.is_for_matmuls
        and joins.can_be_split(step)
        and step.writes[0].type.size > 2 * frame.rows * frame.width
    )


def _check_that_triton_takes(call: Call) -> None:
    objection = next(choice.in_turn(call))[1]
    if objection and objection.is_fault:
        backends.settle_for_reference(call.spec, call.region.name, objection.reason, warning=objection.reason)
    if reason := backends.common_refusal(call):
        raise DeclinedError(Reason.SHAPE, reason)
    if objection and objection.reason == choice.TOO_SMALL:
        raise DeclinedError(Reason.SMALL)
    if objection:
        raise DeclinedError(Reason.UNSUPPORTED, objection.reason)


def _fits_a_layers(size: int, result: Result) -> bool:
    """Whether so many partial sums are those of the layer's array, or can be refitted to it."""
    can_be_refitted = result.slab == result.size and size // result.array.type.size < editing.most_slabs(False)
    return size == result.array.type.size or can_be_refitted


def check_launches(merged: Merged) -> None:
    """Declines a kernel whose plan breaks what its arrays, or XLA's emitters, need."""
    build, translation = merged.build, merged.translation
    if any(launch.plan.block < plans.fewest_columns(build.call) for launch in build.launches):
        raise DeclinedError(Reason.SHAPE, "its blocks are wider than a tile's")
    for operand in build.launches[-1].outputs:
        result = translation.outputs[operand.name]
        if result.slabs and not _fits_a_layers(math.prod(operand.stored_shape), result):
            raise DeclinedError(Reason.SUM_OVER_ROWS, "its partial sums would not fit in our layer's")
        if result.finish:
            size, written, partial = result.finish.summing.type.size, math.prod(operand.stored_shape), result.partial
            is_thinned = build.call.has_matmuls and partial and partial.can_be_thinned(written)
            if written // size > editing.most_slabs(result.slabs_last or size == 1) * (FEW_SLABS if is_thinned else 1):
                raise DeclinedError(Reason.SUM_OVER_ROWS, "XLA can't finish so many partial sums in one kernel")
        for name, array in translation.inputs.items():
            is_safe = name == f"{operand.name}_before" or (result.array, array) in merged.overwritable
            if array.memory is result.array.memory and not is_safe:
                raise DeclinedError(Reason.ORDER, "it would write over an array that it still reads")
