"""Runs a call through its jaxpr. Arrays are traced, other arguments stay Python values, and NNX objects change."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

from fusednorm.kernels.reference import array_types
from fusednorm.kernels.tracing import objects, training
from fusednorm.kernels.tracing.objects import is_nnx
from fusednorm.kernels.tracing.trees import Tree, is_array


def unbound(function: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[Callable[..., Any], tuple, dict[str, Any]]:
    """The same call, with any NNX object that the function holds among its arguments."""
    if isinstance(function, functools.partial):
        inner, more, keywords = unbound(function.func, function.args, function.keywords)
        if any(map(is_nnx, jax.tree.leaves((more, keywords), is_nnx))):
            return inner, (*more, *args), keywords | kwargs
    if inspect.ismethod(function) and is_nnx(function.__self__):
        return function.__func__, (function.__self__, *args), kwargs
    return (type(function).__call__, (function, *args), kwargs) if is_nnx(function) else (function, args, kwargs)


def _is_result_array(leaf: Any) -> bool:
    inside = jax.tree.leaves(list(vars(leaf).values())) if dataclasses.is_dataclass(leaf) else ()
    if any(isinstance(value, jax.core.Tracer) for value in inside):
        raise TypeError(
            f"fn must return its arrays in pytrees, as under jit, but returned a {type(leaf).__name__} that holds one. "
            "Register that class with jax.tree_util.register_dataclass, or return a dict."
        )
    return isinstance(leaf, jax.Array)


def through_jaxpr(function: Callable[..., Any], args: tuple, kwargs: dict, run: Callable[[Any, list], list]) -> Any:
    """The function's result, from what `run` gives for its jaxpr and its arrays."""
    function, *given = unbound(function, args, kwargs)
    inputs, originals, outputs = Tree(given, is_array), objects.within(given), list[Tree]()
    # Under `shard_map` a shared parameter's gradient is summed over the devices. This keeps that sum outside the jaxpr.
    floats = training.floating(inputs.arrays)
    for index, array in zip(floats, array_types.vary_together([inputs.arrays[k] for k in floats]), strict=True):
        inputs.arrays[index] = array

    def flat(*arrays: jax.Array) -> list[jax.Array]:
        args, kwargs = copies = inputs.filled(arrays)
        watch = objects.Watch(copies)
        found = function(*args, **kwargs), watch.changes()
        objects.mark_tracers_as_data(found, watch.objects)
        outputs.append(Tree(found, _is_result_array, watch.objects))
        results, outputs[0].arrays = outputs[0].arrays, []  # No tracer may outlive its trace.
        return results

    jaxpr = jax.make_jaxpr(flat)(*inputs.arrays)
    result, changes = outputs[0].filled(run(jaxpr, inputs.arrays), originals)
    for index, *each in changes:
        objects.change(originals[index], *each)
    return result
