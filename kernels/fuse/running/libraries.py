"""Works out what a call of cuBLAS, of cuDNN or of XLA's own top-k gives, in f32 or wider on the CPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fusednorm.kernels.compat import cpu
from fusednorm.kernels.fuse.running.on_cpu import Runner
from fusednorm.kernels.hlo.program import Node

_ACTIVATIONS: dict[str, Callable[..., jax.Array]] = dict.fromkeys(("kNone", "DEFAULT"), jnp.asarray)
_ACTIVATIONS |= {"kRelu": jax.nn.relu, "RELU": jax.nn.relu, "GELU": jax.nn.gelu, "SILU": jax.nn.silu}


def _convolve(message: Any, x: jax.Array, w: jax.Array) -> jax.Array:
    axes, window = message.convolution, message.window.dimensions
    numbers = lax.ConvDimensionNumbers(
        (axes.input_batch, axes.input_feature, *axes.input_spatial),
        (axes.kernel_output, axes.kernel_input, *axes.kernel_spatial),
        (axes.output_batch, axes.output_feature, *axes.output_spatial),
    )
    return lax.conv_general_dilated(
        x,
        jnp.flip(w, [axis for axis, each in zip(axes.kernel_spatial, window, strict=True) if each.is_reversed]),
        [each.stride for each in window],
        [(each.low, each.high) for each in window],
        [each.base_dilation for each in window],
        [each.dilation for each in window],
        numbers,
        message.feature_groups or 1,
    )


def _cudnn(node: Node, shape: tuple[int, ...], a: Any, b: Any, bias: Any = None, side: Any = None) -> list[jax.Array]:
    config, like = node.settings["cudnn_conv_backend_config"], jax.ShapeDtypeStruct(shape, a.dtype)
    convolve = functools.partial(_convolve, node.message)
    if node.message.target.endswith("BackwardInput"):
        (y,) = jax.linear_transpose(lambda x: convolve(x, b), like)(a)
    elif node.message.target.endswith("BackwardFilter"):
        (y,) = jax.linear_transpose(lambda w: convolve(a, w), like)(b)
    else:
        y = convolve(a, b)
    y *= config["conv_result_scale"]
    if bias is not None:
        y += lax.broadcast_in_dim(bias, shape, [node.message.convolution.output_feature])
    return [_ACTIVATIONS[config["activation_mode"]](y if side is None else y + side * config["side_input_scale"])]


def _cublas(node: Node, shape: tuple[int, ...], a: Any, b: Any, *others: Any) -> list[jax.Array]:
    """The product, and with an "AUX" epilogue also the product before its activation."""
    config, rest = node.settings["gemm_backend_config"], list(others)
    axes = {key: list(map(int, value)) for key, value in config["dot_dimension_numbers"].items()}
    dimensions: Any = [
        [axes[f"{side}_{role}_dimensions"] for side in ("lhs", "rhs")] for role in ("contracting", "batch")
    ]
    alpha = complex(config["alpha_real"], config["alpha_imag"]) if jnp.iscomplexobj(a) else config["alpha_real"]
    y, epilogue = lax.dot_general(a, b, dimensions) * alpha, config["epilogue"].split("_")
    added = config["beta"] * rest.pop(0) if config["beta"] else 0
    if node.message.target.endswith("$f8"):  # Each factor has a scale.
        y *= rest.pop(0) * rest.pop(0)
    y += added
    if "BIAS" in epilogue:  # XLA may pad the columns and not the bias.
        y += jnp.pad(bias := rest.pop(0), (0, shape[-1] - len(bias)))
    activated = _ACTIVATIONS[next((each for each in epilogue if each in _ACTIVATIONS), "DEFAULT")](y)
    if rest:
        raise NotImplementedError(f"interpret=True can't run {node}, which scales its result. Put fuse around less.")
    return [activated, y] if "AUX" in epilogue else [activated]


_TARGETS: dict[str, Callable[..., Any]] = {
    "__cublas$gemm": _cublas,
    "__cublas$lt$matmul": _cublas,
    "__cudnn$conv": _cudnn,
}
_TARGETS["__gpu$TopK"] = lambda node, shape, x: lax.top_k(x, shape[-1])


def call(node: Node) -> Runner | None:
    types, library = (
        node.types,
        next((_TARGETS[name] for name in _TARGETS if node.message.target.startswith(name)), None),
    )
    if library is None:
        return None

    @jax.jit
    def function(*arrays: jax.Array) -> list[jax.Array]:
        wide = (array if array.dtype.itemsize >= 4 else array.astype(np.float32) for array in arrays)
        found = library(node, types[0].shape, *wide)
        return [each.astype(of_type.dtype) for each, of_type in zip(found, types, strict=False)]

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        with cpu.by_itself(), jax.enable_x64(any(each.dtype.itemsize > 4 for each in types)):
            found = list(map(np.asarray, function(*arrays)))
        return found + [np.zeros(workspace.shape, workspace.dtype) for workspace in types[len(found) :]]

    return run
