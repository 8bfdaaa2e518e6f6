"""Holds a fused quantizer's results to the unfused ones, in the same dtypes: wider ones would pick other scales."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from fusednorm.bench.accuracy import unfused
from fusednorm.bench.accuracy.bounds import Error

_SCALE_ROUNDING = 0.02
_OTHER_SCALES = 0.002  # The share that may differ by more, as a power of two does where its last bit decided it.


@jax.jit
def _where_scales_agree(found: tuple[jax.Array, ...], expected: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    """The share of the scales that don't, and the values with the expected ones in those scales' places."""
    rounding = 0 if expected[1].dtype.kind == "u" else _SCALE_ROUNDING  # An exponent has none.
    (values, scales), (wanted, wanted_scales) = ([a.astype(jnp.float32) for a in pair] for pair in (found, expected))
    agrees = (jnp.abs(scales - wanted_scales) <= rounding * wanted_scales).reshape(-1, 1)
    kept = jnp.where(agrees, values.reshape(len(agrees), -1), wanted.reshape(len(agrees), -1))
    return 1 - agrees.mean(), kept.reshape(values.shape)


class Oracle:
    """`forward` gives the residual sum, the 8-bit values, and their scales or their maximum: y, y1 and y2."""

    def __init__(self, forward: Callable[[Any], dict[str, jax.Array]], values: Mapping[str, Any]) -> None:
        self._expected = jax.jit(forward)(dict(values))

    def errors(self, results: Mapping[str, Any]) -> dict[str, Error]:
        expected = self._expected
        others, values = _where_scales_agree(*((each["y1"], each["y2"]) for each in (results, expected)))
        return {
            **unfused.row_errors("y", results["y"], expected["y"], float(jnp.finfo(expected["y"].dtype).eps)),
            **unfused.row_errors("y1", values, expected["y1"], unfused.EIGHT_BIT_BOUND),
            "the share of other scales": Error(float(others), _OTHER_SCALES),
        }
