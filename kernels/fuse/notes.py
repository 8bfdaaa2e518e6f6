"""Says what became of each reduction: in the log, and in the compiled program, which outlives a compilation."""

import re
import sysconfig
from typing import Any

from fusednorm.kernels.fuse.formulas import kinds
from fusednorm.kernels.fuse.grouping import NO_GAIN, Merger
from fusednorm.kernels.fuse.merged import Merged
from fusednorm.kernels.hlo import messages
from fusednorm.kernels.hlo.program import Node
from fusednorm.kernels.hlo.steps import Step
from fusednorm.kernels.ir.spec import SCOPE, logger

TAG = "fusednorm_tag"  # `report` puts scopes of this name round each norm, and reads them back from the notes.
LEFT = "fusednorm_left"
_TAGS = re.compile(rf"{TAG}\w+")
_NOT_MODULES = re.compile(
    rf"({TAG}\w+|while|body|cond|branch_\d+_fun|checkpoint|rematted_computation|closed_call|shard_map|)$"
)
_TRANSFORM = re.compile(r"\b(?:jit|pjit)\([^()]*\)|\w+\(|\)")


def _subject(step: Step) -> Node:
    assert step.node is not None
    named = (node for node in kinds.inside(step) if SCOPE in node.message.metadata.op_name)
    return max(named, key=lambda node: node.opcode == "reduce", default=step.node)


def place(node: Node) -> str:
    """Its module's path, or else the innermost line that is not in an installed library."""
    scopes = _TRANSFORM.sub("", node.message.metadata.op_name.rpartition(SCOPE)[2]).split("/")[:-1]
    if path := "/".join(scope for scope in scopes if not _NOT_MODULES.match(scope) and "->" not in scope):
        return path
    frames = list(node.owner.program.stack(node))
    own = [frame for frame in frames if not frame[0].startswith(sysconfig.get_path("purelib"))]
    return "{}:{}".format(*(own or frames)[0]) if frames else node.message.name


def describe(call: Any, merged: Merged) -> None:
    """So that a profile shows where it came from."""
    seeds = [step for step in merged.replaced if kinds.frames(step)]
    call.metadata.CopyFrom(_subject((seeds or merged.replaced)[0]).message.metadata)
    call.metadata.op_name = re.sub(rf"/{_TAGS.pattern}", "", call.metadata.op_name)
    # XLA repeats one norm's last steps in the next one's kernels, so only a kernel with a reduction stands for a norm.
    own = {tag for step in seeds for tag in _tags(step)}
    if tags := [tag for step in merged.replaced for tag in _tags(step) if tag in own or not tag[-1].isdigit()]:
        messages.annotate(call, f"{TAG}s", " ".join(dict.fromkeys(tags)))


def _tags(step: Step) -> list[str]:
    return _TAGS.findall(" ".join(kinds.scopes(step)))


def explain(merger: Merger) -> bool:
    """Notes why each tagged reduction was left, and says whether there is one."""
    left = [seed for seed in merger.seeds if seed in merger.order.position and _tags(seed)]
    for seed in left:
        assert seed.node is not None
        messages.annotate(seed.node.message, LEFT, merger.reasons.get(seed, NO_GAIN))
        messages.annotate(seed.node.message, f"{TAG}s", " ".join(dict.fromkeys(_tags(seed))))
    return bool(left)


def log(merger: Merger) -> None:
    steps = [step.replacement for step in merger.order.steps if step.replacement]
    merged_into = {old: merged for merged in steps for old in merged.replaced}
    for seed in merger.seeds:
        largest = max((array.type for array in seed.reads), key=lambda each: each.size)
        what = f"{kinds.direction([seed])} reduction of {largest.dtype}{list(largest.shape)}"
        if merged := merged_into.get(seed):
            outcome = f"merged: {merged.build.launches[-1].name} replaces {len(merged.replaced)} of XLA's kernels"
        else:
            outcome = f"left as it was, because {merger.reasons.get(seed, NO_GAIN)}"
        logger.info("fuse: %s in %s is %s", what, place(_subject(seed)), outcome)
