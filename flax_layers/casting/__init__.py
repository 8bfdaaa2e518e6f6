"""`cast_params`: a pretrained model's parameters in another dtype."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fusednorm.flax_layers.casting.norm_names import Path, find_norms
from fusednorm.kernels.tracing import objects

Tree = TypeVar("Tree")
# Only a mask value, such as the lowest finite f32, lies past their range. A real weight can lie past that of f16.
_SATURATING = ("bfloat16", "float32")


def cast_params(tree: Tree, dtype: DTypeLike, *, keep_norms: bool | Callable[[Path, Any], bool] = True) -> Tree:
    """`tree` with its floating arrays in `dtype`. Integers, keys, metadata and sharding stay as they are.

    Args:
        tree: Linen variables, NNX state, or any tree of JAX arrays, NumPy arrays or `ShapeDtypeStruct`s.
        dtype: A floating dtype. In bf16 and f32, a finite value past the range becomes the nearest finite one.
        keep_norms: Never narrow the norms' parameters: they get `promote_types(own, dtype)`. True finds them by
            name. A function `(path, leaf) -> bool`, where `path` is a tuple of strings, chooses them instead.

    Raises:
        ValueError: A finite value would overflow another dtype, as one above 65504 does in f16. Under `jit` the error
            comes when the cast runs.

    Example:
        >>> tree = {"ln_1": {"weight": jnp.ones(2)}, "fc": {"weight": jnp.ones((2, 2))}}
        >>> jax.tree.map(lambda leaf: leaf.dtype.name, cast_params(tree, jnp.bfloat16))
        {'fc': {'weight': 'bfloat16'}, 'ln_1': {'weight': 'float32'}}
    """
    target = _floating_dtype(dtype)
    if not (callable(keep_norms) or isinstance(keep_norms, bool | np.bool_)):
        raise TypeError(f"keep_norms must be True, False or a function (path, leaf) -> bool, but got {keep_norms!r}.")
    if objects.is_instance(tree, "Module"):  # As a tree it would lose the sharing of tied weights.
        nnx = objects.loaded_nnx()
        graph, state = nnx.split(tree, graph=True)
        return nnx.merge(graph, cast_params(state, target, keep_norms=keep_norms))

    paths = _paths(tree)
    leaves, structure = jax.tree.flatten(tree)
    casts: dict[int, np.dtype] = {}
    for index, (path, leaf, is_norm) in enumerate(zip(paths, leaves, find_norms(paths), strict=True)):
        if hasattr(leaf, "shape") and jnp.issubdtype(leaf.dtype, jnp.floating):
            keep = keep_norms(path, leaf) if callable(keep_norms) else keep_norms and is_norm
            casts[index] = _widest(leaf.dtype, target) if keep else target
    if target.name not in _SATURATING:
        _check_range([(paths[index], leaves[index]) for index, to in casts.items() if to == target], target)
    for index, to in casts.items():
        leaves[index] = _cast(paths[index], leaves[index], to)
    return jax.tree.unflatten(structure, leaves)


def _floating_dtype(dtype: Any) -> np.dtype:
    try:
        if dtype is not None and jnp.issubdtype(jnp.dtype(dtype), jnp.floating):
            return jnp.dtype(dtype)
    except TypeError:
        pass
    raise ValueError(f"dtype must be a real floating dtype, but got {dtype!r}. Use one such as jnp.bfloat16.")


def _names(key: Any) -> Path:
    if isinstance(key, jax.tree_util.DictKey) and isinstance(key.key, tuple):  # From `flatten_dict`.
        return tuple(map(str, key.key))
    return (jax.tree_util.keystr((key,), simple=True),)


def _is_box(node: Any) -> bool:
    return isinstance(node, nn.meta.AxisMetadata) or objects.is_instance(node, "Variable")


def _paths(tree: Any) -> list[Path]:
    """The path of each leaf, without the step into the box that holds a parameter's metadata."""
    if objects.is_instance(tree, "FlatState"):  # As a tree it has only positions.
        return [(*map(str, path), *inner) for path, value in tree for inner in _paths(value)]
    boxed = jax.tree.leaves_with_path(tree, is_leaf=_is_box)
    return [sum(map(_names, keys), ()) for keys, box in boxed for _ in jax.tree.leaves(box)]


def _widest(own: np.dtype, target: np.dtype) -> np.dtype:
    if own.itemsize == 1 or target.itemsize == 1:  # JAX promotes no 8-bit float.
        return target if target.itemsize > own.itemsize else own
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(own, target)


def _cast(path: Path, leaf: Any, dtype: np.dtype) -> Any:
    if leaf.dtype == dtype:
        return leaf
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.update(dtype=dtype)
    if isinstance(leaf, jax.Array) and jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            f"JAX arrays can be {dtype} only in 64-bit mode, which is off, so {'/'.join(path)} can't be cast. "
            "Call jax.config.update('jax_enable_x64', True) first."
        )
    if dtype.name in _SATURATING and _has_less_range(dtype, leaf.dtype):
        return _saturated_on_device(leaf, dtype) if isinstance(leaf, jax.Array) else _saturated(leaf, dtype)
    return leaf.astype(dtype)


def _has_less_range(dtype: np.dtype, other: np.dtype) -> bool:
    return float(jnp.finfo(dtype).max) < float(jnp.finfo(other).max)


def _saturated(leaf: Any, dtype: np.dtype) -> Any:
    xp: Any = jnp if isinstance(leaf, jax.Array) else np
    limit = float(jnp.finfo(dtype).max)
    return xp.where(xp.isfinite(leaf) & (xp.abs(leaf) > limit), xp.sign(leaf) * limit, leaf).astype(dtype)


_saturated_on_device = jax.jit(_saturated, static_argnums=1)  # One pass, with no temporaries of the leaf's size.


def _largest_finite(leaf: Any) -> Any:
    """The largest finite magnitude. Infinities, as in an attention mask, survive any cast."""
    xp: Any = jnp if isinstance(leaf, jax.Array) else np
    values = jax.lax.stop_gradient(leaf) if xp is jnp else leaf
    return xp.where(xp.isfinite(values), xp.abs(values), xp.zeros((), leaf.dtype)).max(initial=0)


def _check_range(leaves: Sequence[tuple[Path, Any]], dtype: np.dtype) -> None:
    at_risk = [
        (path, leaf)
        for path, leaf in leaves
        if _has_less_range(dtype, leaf.dtype) and not isinstance(leaf, jax.ShapeDtypeStruct)
    ]
    largest = [_largest_finite(leaf) for _, leaf in at_risk]
    check = functools.partial(_raise_on_overflow, [path for path, _ in at_risk], dtype)
    if any(isinstance(value, jax.core.Tracer) for value in largest):
        jax.debug.callback(check, largest)
    else:
        check(largest)


def _raise_on_overflow(paths: Sequence[Path], dtype: np.dtype, largest: Sequence[Any]) -> None:
    with np.errstate(over="ignore"):
        overflowing = [
            f"{'/'.join(path) or 'the array'} reaches {float(value):.6g}"
            for path, value in zip(paths, map(np.asarray, largest), strict=True)
            if not np.isfinite(value.astype(dtype))
        ]
    if overflowing:
        raise ValueError(
            f"{dtype} holds magnitudes up to {float(jnp.finfo(dtype).max):.6g}, but {', '.join(overflowing)}. "
            "Cast to a dtype with more range, as bfloat16 has over float16, or pass a keep_norms function that is "
            "true for these parameters."
        )
