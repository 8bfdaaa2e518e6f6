"""The interpreter's model of GPU memory, which checks every access."""

from collections.abc import Container, Mapping

import numpy as np

# Arrays lie this far apart, so an address tells which array a stray access began from.
_SPACING = 2**48


class KernelFault(RuntimeError):
    """A kernel did what would crash on a GPU, or give a wrong result."""


class Memory:
    def __init__(self, inputs: Mapping[str, np.ndarray], outputs: Mapping[str, np.ndarray]) -> None:
        self._arrays = {name: array.reshape(-1) for name, array in {**inputs, **outputs}.items()}
        self._written = {name: np.zeros(array.size, bool) for name, array in outputs.items()}
        self.bytes_moved = dict.fromkeys(self._arrays, 0)

    def address(self, name: str) -> int:
        return (list(self._arrays).index(name) + 1) * _SPACING

    def _locate(self, addresses: np.ndarray, verb: str) -> tuple[str, np.ndarray]:
        addresses = addresses.astype(np.int64)
        name = list(self._arrays)[(int(addresses[0]) + _SPACING // 2) // _SPACING - 1]
        array = self._arrays[name]
        indices = (addresses - self.address(name)) // array.itemsize
        outside = (indices < 0) | (indices >= array.size)
        if outside.any():
            raise KernelFault(f"out of bounds: {verb} element {indices[outside][0]} of {name}, which has {array.size}")
        self.bytes_moved[name] += indices.size * array.itemsize
        return name, indices

    def load(self, addresses: np.ndarray, mask: np.ndarray, other: np.ndarray) -> np.ndarray:
        values = np.array(np.broadcast_to(other, addresses.shape))
        if mask.any():
            name, indices = self._locate(addresses[mask], "load of")
            values[mask] = self._arrays[name][indices]
        return values

    def store(self, addresses: np.ndarray, mask: np.ndarray, values: np.ndarray) -> None:
        if not mask.any():
            return
        name, indices = self._locate(addresses[mask], "store to")
        if name not in self._written:
            raise KernelFault(f"store to {name}, which is an input")
        if self._written[name][indices].any() or np.unique(indices).size < indices.size:
            raise KernelFault(f"an element of {name} is stored twice, which is a race on a GPU")
        self._written[name][indices] = True
        self._arrays[name][indices] = values[mask]

    def check_complete(self, but: Container[str] = ()) -> None:
        for name, written in self._written.items():
            if name not in but and not written.all():
                raise KernelFault(f"element {np.argmin(written)} of {name} is never stored")
