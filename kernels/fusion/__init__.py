"""`fuse`: traces a function, finds its norms, grows a region round each, trims it, and binds it as one primitive."""

import warnings
from collections.abc import Callable
from typing import Any

from fusednorm.kernels.fusion.finding import DIFFERENTIATED
from fusednorm.kernels.fusion.rewriting import FoundNorm, Rewriter
from fusednorm.kernels.ir.spec import Spec, logger
from fusednorm.kernels.tracing import calls

_USERS_FRAME = 4


def call(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any], spec: Spec) -> tuple[Any, list[FoundNorm]]:
    rewriter = Rewriter(spec)
    return calls.through_jaxpr(function, args, kwargs, rewriter.rewritten), rewriter.found


def announce(function: Callable[..., Any], found: list[FoundNorm]) -> None:
    for norm in found:
        what = (
            f"fused with {', '.join(norm.neighbours) or 'its casts and parameters'}" if norm.fused else "left as it was"
        )
        why = f"{', but not in inference' * norm.fused}, because {norm.reason}" if norm.reason else ""
        logger.info("fuse: %s of %s%s in %s is %s%s", norm.kind, norm.dtype, list(norm.shape), norm.name, what, why)
    name = getattr(function, "__qualname__", type(function).__name__)
    if any(norm.reason == DIFFERENTIATED for norm in found):
        message = f"fuse left norms in {name} that are already differentiated. Put fuse inside grad: grad(fuse(loss))."
        warnings.warn(message, stacklevel=_USERS_FRAME)
    elif not found:
        message = f"fuse found no norm in {name}: no sum of squares along a row, whose root then scales that row."
        warnings.warn(message, stacklevel=_USERS_FRAME)
