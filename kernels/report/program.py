"""The user's call as a pure function of arrays, traced once, and its training step."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from fusednorm.kernels import fusion
from fusednorm.kernels.fuse import marking
from fusednorm.kernels.fusion.rewriting import FoundNorm
from fusednorm.kernels.ir.spec import Spec
from fusednorm.kernels.tracing.calls import unbound
from fusednorm.kernels.tracing.trees import Tree, is_array


def floating(arrays: Sequence[Any]) -> list[int]:
    return [index for index, array in enumerate(arrays) if jnp.issubdtype(array.dtype, jnp.inexact)]


@dataclasses.dataclass(frozen=True)
class Program:
    jaxpr: Any
    results: int  # The outputs after these are NNX state that the call changes.

    @property
    def cotangents(self) -> list[int]:
        """The outputs that have one."""
        return floating(self.jaxpr.out_avals[: self.results])

    def fused(self, spec: Spec) -> tuple["Program", list[FoundNorm]]:
        found: list[FoundNorm] = []

        def function(*arrays: jax.Array) -> Any:
            outputs, found[:] = fusion.call(jaxpr_as_fun(self.jaxpr), arrays, {}, spec)
            return outputs

        return Program(jax.make_jaxpr(function)(*self.jaxpr.in_avals), self.results), found

    def marked(self, spec: Spec) -> "Program":
        """For the pass. With "xla" in the spec, it keeps the pass out, also where the function has a `fuse` in it."""

        def function(*arrays: jax.Array) -> Any:
            marking.stamp(Program, spec)  # As no user's program is, so that none in a cache stands in for this one.
            return marking.call(jaxpr_as_fun(self.jaxpr), arrays, {}, spec)

        return Program(jax.make_jaxpr(function)(*self.jaxpr.in_avals), self.results)

    def training(self) -> Any:
        """A jaxpr from the inputs and then the cotangents, to the outputs and then the gradients."""
        inputs, moving = self.jaxpr.in_avals, floating(self.jaxpr.in_avals)

        def step(arrays: list[jax.Array], cotangents: list[jax.Array]) -> Any:
            def forward(*floats: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
                given = dict(enumerate(arrays)) | dict(zip(moving, floats, strict=True))
                outputs = jaxpr_as_fun(self.jaxpr)(*given.values())
                return [outputs[index] for index in self.cotangents], outputs

            _, pull, outputs = jax.vjp(forward, *(arrays[index] for index in moving), has_aux=True)
            # In a real step a loss lies between the halves, so XLA may not fuse them.
            outputs, cotangents = jax.lax.optimization_barrier((outputs, cotangents))
            return outputs, pull(cotangents)

        return jax.make_jaxpr(step)(list(inputs), [self.jaxpr.out_avals[index] for index in self.cotangents])


def _is_input(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


class Call:
    """The function gets copies of any NNX objects, so that the user's own don't change."""

    def __init__(self, function: Callable[..., Any], args: tuple) -> None:
        self._inputs = Tree(unbound(function, args, {}), _is_input)  # In Equinox a function is a pytree too.
        self.arrays = self._inputs.arrays

    def traced(self) -> Program:
        def flat(*arrays: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
            function, args, kwargs = call = self._inputs.filled(arrays)
            results, old = Tree(function(*args, **kwargs), is_array).arrays, set(map(id, arrays))
            return results, Tree(call, lambda leaf: is_array(leaf) and id(leaf) not in old).arrays

        try:
            jaxpr, (results, _) = jax.make_jaxpr(flat, return_shape=True)(*self.arrays)
        except ValueError as error:
            if given := re.search(r"Got (compiler_options=\{.*?\})", str(error)):
                raise ValueError(
                    f"report traces your function, and JAX can't trace a jit that has {given[1]}. "
                    "Leave them out of that jit for the report, and set them in XLA_FLAGS."
                ) from error
            raise
        return Program(jaxpr, len(results))
