"""Holds a whole model's results to those of its unfused twin, in the same dtype."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from fusednorm.bench.accuracy.bounds import Error

BOUND = 3e-2  # Both round to 16 bits a dozen times.


@jax.jit
def _distance(found: Any, expected: Any) -> jax.Array:
    """The relative error of a whole tree, since some gradients, such as the key bias's, are only rounding noise."""

    def squared(tree: Any) -> Any:
        return sum(jnp.sum(leaf.astype(jnp.float32) ** 2) for leaf in jax.tree.leaves(tree))

    return jnp.sqrt(squared(jax.tree.map(jnp.subtract, found, expected)) / squared(expected))


def errors(found: Mapping[str, Any], expected: Mapping[str, Any], bound: float) -> dict[str, Error]:
    return {name: Error(float(_distance(found[name], expected[name])), bound) for name in expected}
