"""Which steps the pass may read: XLA's fusions of operations that it knows, and the kernels of our own layers."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from fusednorm.kernels.backends.planning import noted
from fusednorm.kernels.backends.triton.launches import Launch
from fusednorm.kernels.fuse.formulas import arithmetic
from fusednorm.kernels.fuse.formulas.addresses import Frame
from fusednorm.kernels.fuse.formulas.matmuls import narrow
from fusednorm.kernels.fuse.reasons import Reason, Refusal
from fusednorm.kernels.hlo import traffic
from fusednorm.kernels.hlo.program import Node
from fusednorm.kernels.hlo.steps import Array, Step, Steps, updated_parameter
from fusednorm.kernels.ir.spec import FORCED_SCOPE, LAYER_SCOPE, ONE_SUM_SCOPE, SCOPE, UNFUSED_SCOPE, XLA_SCOPE
from fusednorm.kernels.ir.values import Value
from fusednorm.kernels.walking import walk

_MOVING = {"parameter", "bitcast", "reshape", "copy"}
_MOVING |= {"broadcast", "transpose", "slice", "reverse", "concatenate", "pad"}
_REDUCTIONS = {("add", 0): "sum", ("maximum", -math.inf): "max", ("minimum", math.inf): "min"}
_SLICING = ("dynamic-slice", "dynamic-update-slice")


def _is_readable(node: Node) -> bool:
    """Whether it is a layer's launch that works out all of its call's formulas, and that nobody has forced."""
    if not (launch := noted.launch_of(traffic.note_on(node))):
        return False
    call = launch.call
    is_whole = {t.name for t in launch.inputs + launch.outputs} <= call.tensors.keys() and not launch.job.moments
    return is_whole and not call.region.is_merged and call.spec.implementation is None


def own_call(step: Step) -> Node | None:
    """The step's call of one of our layers' kernels. XLA may have wrapped it in a fusion, to read slices in place."""
    found = step.node and (
        step.node.called[0].with_opcode("custom-call") if step.node.opcode == "fusion" else [step.node]
    )
    return found[0] if found and _is_readable(found[0]) else None


def own_launch(step: Step) -> Launch | None:
    call = own_call(step)
    return noted.launch_of(traffic.note_on(call)) if call else None


def output_number(array: Array) -> int:
    """The array's place among the results of the kernel of ours that writes it."""
    assert array.origin is not None and array.origin.node is not None
    (number,), node = array.index or (0,), array.origin.node
    if node.opcode != "fusion" or node.called[0].root.opcode == "custom-call":
        return number
    return node.called[0].results[number].behind("bitcast").message.tuple_index


def inside(step: Step) -> list[Node]:
    """The step's instruction, and those that are fused in it."""
    if step.node is None:
        return []
    return [step.node, *(step.node.called[0].nodes.values() if step.node.opcode == "fusion" else ())]


def source_of(array: Array) -> Node | Value:
    """What the kernel that writes it stores."""
    assert array.origin is not None and array.origin.node is not None
    if launch := own_launch(array.origin):
        return launch.call.formulas[launch.outputs[output_number(array)].name][0]
    if array.origin.node.opcode != "fusion" and array.holder:
        return array.holder
    return array.origin.node.called[0].result_at(array.index)


def reduction_of(node: Node) -> str | None:
    if node.opcode != "reduce" or len(node.operands) != 2 or not arithmetic.is_float(node.type.dtype):
        return None
    combiner = node.called[0].root
    is_plain = set(combiner.operands) == set(node.called[0].with_opcode("parameter"))
    return _REDUCTIONS.get((combiner.opcode, node.operands[1].known_number)) if is_plain else None


def scopes(step: Step) -> list[str]:
    return list(dict.fromkeys(node.op_name for node in inside(step)))


def is_marked(step: Step) -> bool:
    return any(SCOPE in scope and UNFUSED_SCOPE not in scope for scope in scopes(step)) and not is_kept_for_xla(step)


def is_a_layers(step: Step) -> bool:
    """Whether it is a kernel of one of our layers, or has the sums of its reference, and may bring its neighbours."""
    origins = (array.origin for array in step.reads if array.origin and not own_launch(array.origin))
    calls = (node for origin in origins for node in inside(origin) if node.opcode == "custom-call")
    is_reference = any(LAYER_SCOPE in node.op_name for node in reductions(step))
    # The sums after one of Pallas's kernels are under the scope too.
    is_ours = own_launch(step) or (is_reference and not any(LAYER_SCOPE in node.op_name for node in calls))
    return bool(is_ours) and not is_kept_for_xla(step)


def lacks_range(step: Step) -> bool:
    """Whether it has the root of our RMSNorm in XLA's form, which overflows on rows that a kernel of ours takes."""
    return any(node.opcode == "rsqrt" and ONE_SUM_SCOPE in node.op_name for node in inside(step))


def is_kept_for_xla(step: Step) -> bool:
    """Whether some of its work is forced to XLA. A constant does not count, as XLA shares those among kernels."""
    return any(XLA_SCOPE in node.op_name and node.behind("broadcast").opcode != "constant" for node in inside(step))


def is_forced(step: Step) -> bool:
    return any(FORCED_SCOPE in scope and UNFUSED_SCOPE not in scope for scope in scopes(step))


def subject(step: Step) -> Node:
    """The instruction that it is named for: its reduction, if that is under the mark."""
    named = (node for node in inside(step) if SCOPE in node.op_name or LAYER_SCOPE in node.op_name)
    return max(named, key=lambda node: node.opcode == "reduce", default=step.instruction)


def has_derivatives(step: Step) -> bool:
    return any("transpose(" in scope for scope in scopes(step))


def direction(steps: Iterable[Step]) -> str:
    """Whether they are of the "forward" or the "backward", by their results.

    XLA keeps one of two equal operations, so a forward may hold a few under a backward's name.
    """
    nodes = [node for step in steps for node in inside(step)]
    ends = [node for node in nodes if node.opcode in ("fusion", "custom-call", "reduce")]
    if not all(end.op_name for end in ends):  # XLA made it from a matmul, so only its terms have names.
        ends = [term for end in ends for term in ([end] if end.op_name else end.operands[:1])] + ends
    return "backward" if any("transpose(" in end.op_name for end in ends) else "forward"


def is_differentiated(step: Step) -> bool:
    return any("jvp(" in scope for scope in scopes(step))


def _is_known(node: Node) -> bool:
    if node.opcode in arithmetic.OPCODES:
        return arithmetic.is_understood(node)
    if node.reinterprets:
        return arithmetic.can_reinterpret(node.operands[0].type.dtype, node.type.dtype)
    return (
        node.opcode in _MOVING or node.opcode == "dynamic-slice" or node.number is not None or bool(reduction_of(node))
    )


def reinterpretations(steps: Steps, step: Step) -> list[tuple[np.dtype, np.dtype]]:
    """For each array whose bits it reads as another dtype: the array's, and that one."""
    operands = step.node.operands if step.node else []
    pairs = ((array.type.dtype, each.type.dtype) for each in operands for array in steps.arrays[each].values())
    return [(old, new) for old, new in pairs if old != new]


def _lacking(node: Node) -> Refusal:
    opcode = node.operation.opcode
    if opcode.endswith(("dot", "convolution")) or node.message.target.startswith(("__cublas", "__cudnn")):
        return Refusal(Reason.MATMUL)
    if opcode.startswith(("all-", "collective-", "reduce-scatter")):
        return Refusal(Reason.COLLECTIVE)
    return Refusal(Reason.OPERATION, opcode)


def _is_a_narrow_matmul(node: Node) -> bool:
    """Whether a fused instruction is one, or its only result. XLA fuses a call of cuBLAS to read slices in place."""
    matmul = narrow.of(node.operands[0] if node.opcode == "get-tuple-element" else node)
    return matmul is not None and "AUX" not in matmul.epilogue


def obstacle(step: Step, with_matmuls: bool = False) -> Refusal | None:
    """Why it can't be read as formulas. `with_matmuls` asks about a frame that may hold those."""
    if step.node is None:
        return Refusal(Reason.OUTSIDE)
    if step.node.opcode != "fusion":
        is_readable = own_launch(step) or (with_matmuls and narrow.is_cublas_or_its_copy(step))
        return None if is_readable else _lacking(step.node)
    roots, call = [], own_launch(step) and own_call(step)
    for result in step.node.called[0].results:
        if call and result.behind("bitcast", "get-tuple-element") is call:
            roots += call.operands
        else:
            roots.append(result.behind("bitcast").operands[1] if updated_parameter(result) else result)
    for node in reversed(walk(roots, lambda node: node.operands[:1] if node.opcode in _SLICING else node.operands)):
        if with_matmuls and _is_a_narrow_matmul(node):
            continue
        if node.type.dtype.kind == "c" or node.type.dtype == "V1" or node.type.size == 0 or not _is_known(node):
            return _lacking(next(iter(step.node.called[0].with_opcode("dot")), node))
    return None


def _frames_of(reduction: Node) -> list[Frame]:
    operand, runs = reduction.operands[0].type, list[Any]()
    for axis in (axis for axis in operand.order if operand.shape[axis] > 1):
        is_summed = axis in reduction.message.dimensions
        runs.append((is_summed, operand.shape[axis] * (runs.pop()[1] if runs and runs[-1][0] == is_summed else 1)))
    if not any(is_summed for is_summed, _ in runs):
        return []
    is_last_summed, last = runs[-1]
    frames = [Frame.of(operand.size // last, last, 1)]
    if not is_last_summed and sum(is_summed for is_summed, _ in runs) == 1:
        frames.append(Frame.of(operand.size // last // runs[-2][1], runs[-2][1], last))
    return frames


def reductions(step: Step) -> list[Node]:
    return [node for node in inside(step) if node.opcode == "reduce"]


def sums_of(step: Step) -> list[Array]:
    """Its results that are far smaller than what it reduces."""
    launch = own_launch(step)
    size = math.prod(launch.call.shape) if launch else max(node.operands[0].type.size for node in reductions(step))
    return [array for array in step.writes if array.type.size * 4 <= size and (launch or _is_reduced(array))]


def _is_reduced(array: Array) -> bool:
    source = source_of(array)
    return isinstance(source, Node) and any(
        node.opcode == "reduce" and node.type.size >= array.type.size for node in source.cone()
    )


def frames(step: Step) -> list[Frame]:
    """The rows that its reductions suggest. Down columns, one may be a sum over rows, or be along strided rows."""
    if launch := own_launch(step):
        shape, axes = launch.call.shape, launch.call.spec.axes
        return [Frame.of(math.prod(shape[: axes[0]]), launch.call.width, math.prod(shape[axes[-1] + 1 :]))]
    largest = max((node.operands[0].type.size for node in reductions(step)), default=0)
    found = (_frames_of(node) for node in reductions(step) if node.operands[0].type.size == largest)
    return list(dict.fromkeys(itertools.chain(*found)))
