"""Stages a lowering rule, or a NumPy function, from code that is itself traced during lowering."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from fusednorm.kernels.compat import lowering_rules

Rule = Callable[[mlir.LoweringRuleContext, Sequence[Any]], Sequence[Any]]

_staged = Primitive("fusednorm_staged")
_staged.multiple_results = True
_staged.def_abstract_eval(lambda *_, rule, results: list(map(lowering_rules.bare_type, results)))
mlir.register_lowering(_staged, lambda ctx, *values, rule, results: rule(ctx, values))


def stage(rule: Rule, operands: Sequence[jax.Array], results: Sequence[Any]) -> list[jax.Array]:
    return _staged.bind(*operands, rule=rule, results=tuple(results))


def host_call(
    function: Callable[..., Sequence[np.ndarray]], operands: Sequence[jax.Array], results: Sequence[Any]
) -> list[jax.Array]:
    """Runs `function` on each device's own shard.

    Unlike `jax.pure_callback`, this hands over NumPy arrays, so the function never waits on the busy JAX runtime.
    """
    return stage(lambda ctx, values: lowering_rules.emit_callback(ctx, function, values), operands, results)
