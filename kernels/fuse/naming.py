"""Says where in the user's model an instruction came from."""

import os
import re
import sysconfig
from collections.abc import Iterable

from fusednorm.kernels.hlo.program import Node
from fusednorm.kernels.ir.spec import SCOPE

TAG = "fusednorm_tag"  # `report` puts scopes of this name round each norm, and finds them again in the records.
_TAGS = re.compile(rf"{TAG}\w+")
_NOT_MODULES = re.compile(
    r"(fusednorm_\w+|while|body|cond|branch_\d+_fun|checkpoint|rematted_computation|closed_call|shard_map|.*->.*|)$"
)
_TRANSFORM = re.compile(r"\b(?:jit|pjit)\([^()]*\)|\w+\(|\)")


def modules_among(scopes: Iterable[str]) -> list[str]:
    """The scopes that the user's model added, and not JAX or we."""
    return [name for scope in scopes for name in scope.split("/") if not _NOT_MODULES.match(name)]


def place(node: Node) -> str:
    """Its module's path, or else the innermost line that is not in an installed library."""
    scopes = _TRANSFORM.sub("", node.op_name.partition(";")[0].rpartition(SCOPE)[2]).split("/")[:-1]
    if path := "/".join(modules_among(scopes)):
        return path
    frames = list(node.owner.program.stack(node))
    own = [frame for frame in frames if not frame[0].startswith(sysconfig.get_path("purelib"))]
    file, line = (own or frames)[0] if frames else ("", 0)
    return f"{os.path.basename(file)}:{line}" if frames else node.message.name


def direction(node: Node) -> str:
    return "backward" if "transpose(" in node.op_name else "forward"


def tags_of(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(tag for node in nodes for tag in _TAGS.findall(node.op_name)))


def without_tags(op_name: str) -> str:
    return re.sub(rf"/{_TAGS.pattern}", "", op_name)
