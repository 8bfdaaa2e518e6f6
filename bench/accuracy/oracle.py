"""The norms and their gradients in float64 NumPy. It shares no code with the product."""

import numpy as np


def _sum_to(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return values.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def norm(
    x: np.ndarray,
    dy: np.ndarray,
    scale: np.ndarray | None = None,
    bias: np.ndarray | None = None,
    dtotal: np.ndarray | None = None,
    *,
    center: bool,
    axes: tuple[int, ...],
    epsilon: float,
    scale_offset: float = 0.0,
    round_before_scale_to: np.dtype | None = None,
) -> dict[str, np.ndarray]:
    """y and the gradients, and `dx_terms`, the size of dx before it cancels. Parameters have x's rank."""
    x, dy = x.astype(np.float64), dy.astype(np.float64)
    gain = 1.0 if scale is None else scale.astype(np.float64) + scale_offset

    def mean(values: np.ndarray) -> np.ndarray:
        return values.mean(axes, keepdims=True)

    # In units of a power of two near each row's largest value, so that even f64 rows neither overflow nor vanish.
    _, exponent = np.frexp(np.abs(x).max(axes, keepdims=True, initial=0))
    centered = np.ldexp(x, -exponent)
    if center:
        centered -= mean(centered)
        centered -= mean(centered)
    spread = np.sqrt(mean(centered**2))
    std = np.hypot(np.ldexp(spread, exponent), np.sqrt(epsilon))
    xhat = centered / np.where(spread == 0, 1, spread) * (np.ldexp(spread, exponent) / std)
    y = gain * (xhat if round_before_scale_to is None else xhat.astype(round_before_scale_to).astype(np.float64))

    g = dy * gain
    dx = (g - (mean(g) if center else 0) - xhat * mean(g * xhat)) / std
    results = {"y": y, "dx": dx if dtotal is None else dx + dtotal.astype(np.float64), "dx_terms": g / std}
    if scale is not None:
        results["dscale"] = _sum_to(dy * xhat, scale.shape)
    if bias is not None:
        results["y"] = y + bias.astype(np.float64)
        results["dbias"] = _sum_to(dy, bias.shape)
    return results
