"""The user's call as a pure function of arrays, traced once, and its training step."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax

from fusednorm.kernels.compat import jaxprs
from fusednorm.kernels.fuse import marking
from fusednorm.kernels.ir.spec import UNFUSED_SCOPE, Spec
from fusednorm.kernels.tracing import training
from fusednorm.kernels.tracing.calls import unbound
from fusednorm.kernels.tracing.trees import Tree, is_array


@dataclasses.dataclass(frozen=True)
class Traced:
    jaxpr: Any
    results: int  # The outputs after these are NNX state that the call changes.

    @property
    def cotangents(self) -> list[int]:
        """The outputs that have one."""
        return training.floating(self.jaxpr.out_avals[: self.results])

    def marked(self, spec: Spec, is_fused: bool) -> "Traced":
        """The call under `fuse`, or else as if it had no `fuse` inside. Our layers bring their neighbours in both."""
        # No user's program has this name, so none in a cache stands in for this one, which has tags.
        function = marking.marked(self.jaxpr, spec, "fusednorm.report", "" if is_fused else UNFUSED_SCOPE)
        return Traced(jax.make_jaxpr(function)(*self.jaxpr.in_avals), self.results)

    @property
    def donated(self) -> list[int]:
        return sorted(jaxprs.jit_options(self.jaxpr)[1])

    @property
    def is_step(self) -> bool:
        """Whether it trains by itself, or donates, and so is to be taken as it is."""
        return bool(self.donated) or jaxprs.has_backward(self.jaxpr)

    @property
    def can_train(self) -> bool:
        return bool(self.cotangents and training.floating(self.jaxpr.in_avals))

    def shardings(self, arrays: Sequence[Any]) -> list[Any]:
        """Those that the user's `jit` gives its inputs, or else those of the arrays."""
        given, _ = jaxprs.jit_options(self.jaxpr)
        return [given.get(index, getattr(each, "sharding", None)) for index, each in enumerate(arrays)]

    def training(self) -> Any:
        return training.step(self.jaxpr, training.floating(self.jaxpr.in_avals), self.cotangents)


def _is_input(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


class UsersCall:
    """A function with its arguments. It gets copies of any NNX objects, so that the user's own don't change."""

    def __init__(self, function: Callable[..., Any], args: tuple) -> None:
        self._inputs = Tree(unbound(function, args, {}), _is_input)  # In Equinox a function is a pytree too.
        self.arrays = self._inputs.arrays

    def traced(self) -> Traced:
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
        return Traced(jaxpr, len(results))
