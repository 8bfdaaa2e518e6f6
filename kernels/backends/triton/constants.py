"""One compile-time argument that carries all of a kernel's constants."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import triton.language as tl

from fusednorm.kernels.backends.triton.codegen.source import triton_name


def triton_dtype(dtype: Any) -> Any:
    return getattr(tl, triton_name(np.dtype(dtype)))


class Constants:
    """Values that a kernel reads as attributes. Names that end in `_dtype` take NumPy's dtypes and give Triton's.

    The compiler needs each value wrapped in `tl.constexpr`, and the interpreter needs it bare.
    """

    def __init__(self, values: Mapping[str, Any], wrap: Callable[[Any], Any] = tl.constexpr) -> None:
        def convert(value: Any) -> Any:
            if isinstance(value, dict) or hasattr(value, "_asdict"):
                return wrap(Constants(value if isinstance(value, dict) else value._asdict(), wrap))
            return tuple(map(convert, value)) if isinstance(value, tuple) else wrap(value)

        self._key = repr(sorted(values.items()))
        for name, value in values.items():
            setattr(self, name, convert(triton_dtype(value) if name.endswith("_dtype") else value))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constants) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        """Triton puts this in function names and cache keys."""
        return "constants_" + hashlib.sha256(self._key.encode()).hexdigest()[:16]
