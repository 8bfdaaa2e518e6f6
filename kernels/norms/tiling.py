"""How an array is split over devices."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np


@dataclasses.dataclass(frozen=True)
class Tiling:
    devices: np.ndarray  # Their numbers, laid out as the array's axes and then one more for copies.

    @property
    def tiles(self) -> tuple[int, ...]:
        return self.devices.shape[:-1]

    @property
    def copies(self) -> int:
        return self.devices.shape[-1]

    def shards_along(self, axes: Sequence[int]) -> int:
        return math.prod(self.tiles[axis] for axis in axes)

    def evenly_for(self, shape: Sequence[int]) -> "Tiling":
        """This tiling with tile counts that divide `shape`. The devices that this frees hold copies."""
        tiles = list(map(math.gcd, shape, self.tiles))
        pairs = [size for new, old in zip(tiles, self.tiles, strict=True) for size in (new, old // new)]
        order = [*range(0, len(pairs), 2), *range(1, len(pairs), 2), len(pairs)]
        return Tiling(self.devices.reshape(*pairs, -1).transpose(order).reshape(*tiles, -1))

    def whole_along(self, axes: Sequence[int]) -> "Tiling":
        return self.evenly_for([1 if axis in axes else tiles for axis, tiles in enumerate(self.tiles)])

    def groups(self, axes: Sequence[int]) -> list[list[int]]:
        """The sets of devices that differ only along `axes`."""
        return np.moveaxis(self.devices, axes, range(-len(axes), 0)).reshape(-1, self.shards_along(axes)).tolist()
