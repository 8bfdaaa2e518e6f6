"""Traces a call: arrays become a jaxpr's inputs, other arguments stay Python values, and NNX's state is threaded."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx


class Tree:
    """A pytree, with its arrays apart from the rest."""

    def __init__(self, tree: Any, is_traced: Callable[[Any], bool]) -> None:
        self._structure: Any
        leaves, self._structure = jax.tree.flatten(tree)
        self.arrays = [leaf for leaf in leaves if is_traced(leaf)]
        self._others = {index: leaf for index, leaf in enumerate(leaves) if not is_traced(leaf)}

    def filled(self, arrays: Any) -> Any:
        given, count = iter(arrays), self._structure.num_leaves
        return self._structure.unflatten([self._others[i] if i in self._others else next(given) for i in range(count)])


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSU")


def is_nnx(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)


def unbound(function: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[Callable[..., Any], tuple, dict[str, Any]]:
    """The same call, with any NNX object that the function holds among its arguments."""
    if isinstance(function, functools.partial):
        inner, more, keywords = unbound(function.func, function.args, function.keywords)
        if any(map(is_nnx, nnx_leaves((more, keywords))[0])):
            return inner, (*more, *args), keywords | kwargs
    if inspect.ismethod(function) and is_nnx(function.__self__):
        return function.__func__, (function.__self__, *args), kwargs
    return (type(function).__call__, (function, *args), kwargs) if is_nnx(function) else (function, args, kwargs)


def nnx_leaves(tree: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(tree, is_leaf=is_nnx)


class Traced:
    """As a pytree, an NNX object would lose what the function changes in it, so it is split, merged and updated."""

    def __init__(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> None:
        function, args, kwargs = unbound(function, args, kwargs)
        leaves, structure = nnx_leaves((args, kwargs))
        self._objects = {index: leaf for index, leaf in enumerate(leaves) if is_nnx(leaf)}
        graph, state = nnx.split(self._objects, graph=True)
        inputs = Tree((state, [None if is_nnx(leaf) else leaf for leaf in leaves]), is_array)

        def flat(*arrays: jax.Array) -> list[jax.Array]:
            state, leaves = inputs.filled(arrays)
            before = {path: jax.tree.leaves(variable) for path, variable in nnx.to_flat_state(state)}
            objects = nnx.merge(graph, state)
            args, kwargs = structure.unflatten([objects.get(index, leaf) for index, leaf in enumerate(leaves)])
            result = function(*args, **kwargs)
            # Only what changed, since a parameter that an outer transform closed over can't be written to.
            after = nnx.to_flat_state(nnx.state(objects, graph=True))
            changed = [
                (path, v)
                for path, v in after
                if list(map(id, jax.tree.leaves(v))) != list(map(id, before.get(path, [None])))
            ]
            self._outputs = Tree((result, nnx.from_flat_state(changed)), lambda leaf: isinstance(leaf, jax.Array))
            return self._outputs.arrays

        self._arrays = inputs.arrays
        self.jaxpr = jax.make_jaxpr(flat)(*inputs.arrays)

    def run(self, jaxpr: Any) -> Any:
        """The function's result, from that form of its jaxpr."""
        result, changed = self._outputs.filled(jax.extend.core.jaxpr_as_fun(jaxpr)(*self._arrays))
        for index, state in changed.items():
            nnx.update(self._objects[index], state)
        return result
