"""The training step of a jaxpr: its results, and its gradients for given cotangents."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun


def floating(arrays: Sequence[Any]) -> list[int]:
    """The places of those that can have a gradient."""
    return [index for index, array in enumerate(arrays) if jnp.issubdtype(array.dtype, jnp.inexact)]


def of_some(jaxpr: Any, arrays: Sequence[Any], moving: Sequence[int], results: Sequence[int]) -> Callable[..., Any]:
    """The jaxpr as a function of the `moving` inputs. It gives those `results`, and then all of its outputs."""

    def function(*moved: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
        outputs = jaxpr_as_fun(jaxpr)(*(dict(enumerate(arrays)) | dict(zip(moving, moved, strict=True))).values())
        return [outputs[index] for index in results], outputs

    return function


def step(jaxpr: Any, moving: Sequence[int], results: Sequence[int]) -> Any:
    """A jaxpr from the inputs and those results' cotangents, to the outputs and the `moving` inputs' gradients."""

    def function(arrays: list[jax.Array], cotangents: list[jax.Array]) -> Any:
        forward = of_some(jaxpr, arrays, moving, results)
        _, pull, outputs = jax.vjp(forward, *(arrays[index] for index in moving), has_aux=True)
        # In a real step a loss lies between the halves, so XLA may not fuse them.
        outputs, cotangents = jax.lax.optimization_barrier((outputs, cotangents))
        return outputs, pull(cotangents)

    return jax.make_jaxpr(function)(list(jaxpr.in_avals), [jaxpr.out_avals[index].to_ct_aval() for index in results])
