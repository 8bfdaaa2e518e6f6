"""Traces a call: arrays become a jaxpr's inputs, other arguments stay Python values, and NNX's state is threaded."""

import dataclasses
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


def _keys_of(tree: Any) -> Any:
    """Its plain containers, with nothing in them."""
    if type(tree) is dict:
        return {key: _keys_of(value) for key, value in tree.items()}
    return type(tree)(map(_keys_of, tree)) if type(tree) in (list, tuple) else None


def _in_order_of(old: Any, new: Any) -> Any:
    """JAX sorts a dict's keys, but a function may loop over them."""
    if type(old) is dict:
        return {key: _in_order_of(value, new[key]) for key, value in old.items()}
    return type(old)(map(_in_order_of, old, new)) if type(old) in (list, tuple) else new


def _is_result_array(leaf: Any) -> bool:
    inside = jax.tree.leaves(list(vars(leaf).values())) if dataclasses.is_dataclass(leaf) else ()
    if any(isinstance(value, jax.core.Tracer) for value in inside):
        raise TypeError(
            f"fn must return its arrays in pytrees, as under jit, but returned a {type(leaf).__name__} that holds one. "
            "Register that class with jax.tree_util.register_dataclass, or return a dict."
        )
    return isinstance(leaf, jax.Array)


def _nodes(objects: Any) -> dict[Any, Any]:
    return {path: node for path, node in nnx.iter_graph(objects, graph=True) if isinstance(node, nnx.Pytree)}


def _attributes(nodes: dict[Any, Any]) -> dict[tuple[Any, str], Any]:
    pairs = ((path, pair) for path, node in nodes.items() for pair in vars(node).items())
    return {(path, name): value for path, (name, value) in pairs if not name.startswith("_pytree__")}


class _Watch:
    """What a function changes in NNX objects. Only that goes back, as an outer transform's own can't be written to."""

    def __init__(self, objects: Any) -> None:
        self._objects, self._nodes = objects, _nodes(objects)
        self._attributes, self._values = _attributes(self._nodes), self._leaves()

    def _leaves(self) -> dict[Any, list[Any]]:
        return {path: jax.tree.leaves(v) for path, v in nnx.to_flat_state(nnx.state(self._objects, graph=True))}

    def changes(self) -> tuple[list[Any], list[Any], Any]:
        """The attributes that are deleted, those that are set with their values, and the state that is new."""
        old, new = self._attributes, _attributes(self._nodes)
        assigned = [(key, value) for key, value in new.items() if key not in old or old[key] is not value]
        state = [
            (path, variable)
            for path, variable in nnx.to_flat_state(nnx.state(self._objects, graph=True))
            if path in self._values and list(map(id, jax.tree.leaves(variable))) != list(map(id, self._values[path]))
        ]
        return list(old.keys() - new.keys()), assigned, nnx.from_flat_state(state)


class Traced:
    """As a pytree, an NNX object would lose what the function changes in it, so it is split, merged and updated."""

    def __init__(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> None:
        function, *given = unbound(function, args, kwargs)
        leaves, structure = nnx_leaves(given)
        self._objects = {index: leaf for index, leaf in enumerate(leaves) if is_nnx(leaf)}
        graph, state = nnx.split(self._objects, graph=True)
        inputs = Tree((state, [None if is_nnx(leaf) else leaf for leaf in leaves]), is_array)

        def flat(*arrays: jax.Array) -> list[jax.Array]:
            state, leaves = inputs.filled(arrays)
            objects = nnx.merge(graph, state)
            watch = _Watch(objects)
            arguments = structure.unflatten([objects.get(index, leaf) for index, leaf in enumerate(leaves)])
            args, kwargs = _in_order_of(given, arguments)
            result = function(*args, **kwargs)
            self._outputs = Tree((result, watch.changes()), _is_result_array)
            self._keys = _keys_of(result)
            found, self._outputs.arrays = self._outputs.arrays, []  # No tracer may outlive its trace.
            return found

        self._arrays = inputs.arrays
        self.jaxpr = jax.make_jaxpr(flat)(*inputs.arrays)

    def run(self, jaxpr: Any) -> Any:
        """The function's result, from that form of its jaxpr."""
        result, (deleted, assigned, state) = self._outputs.filled(jax.extend.core.jaxpr_as_fun(jaxpr)(*self._arrays))
        nodes = _nodes(self._objects)
        for index, changed in state.items():
            nnx.update(self._objects[index], changed)
        for path, name in deleted:
            delattr(nodes[path], name)
        for (path, name), value in assigned:
            setattr(nodes[path], name, value)
        return _in_order_of(self._keys, result)
