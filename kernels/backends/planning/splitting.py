"""Says which calls are split reductions: those whose rows don't suit one program each.

Such a call is seen as samples x pixels x channels, where a row is all the pixels of one group of adjacent channels.
That is a GroupNorm. An InstanceNorm has a group for each channel, and a huge LayerNorm a single group.
Nothing here depends on the number of samples, so neither do a row's bits.
"""

import itertools
import math
from typing import NamedTuple

import jax

from fusednorm.kernels.ir.operands import Operand, Shape
from fusednorm.kernels.ir.spec import Call

WIDEST_STRIDED = 1024  # About the most that a program holds, of rows that run across memory.
_WIDEST_WITH_COPIES = 16384  # Past it, a scale for each channel is too costly to copy out to a row's width.
_WIDEST_LOOPED = 2**16  # Wider rows are seldom many, so one program for each would leave most SMs idle.
_CHANNELS, _FEWEST_CHANNELS = 128, 8  # That a row with no channels of its own is cut into.
_FEW_PIXELS = 64  # With fewer, the partial sums outweigh an eighth of a bf16 tensor.


class Split(NamedTuple):
    first_pixel_axis: int
    first_channel_axis: int | None  # None where parameters vary along the whole row, and so there are no real channels.
    pixels: int
    groups: int
    group_size: int

    @property
    def channels(self) -> int:
        return self.groups * self.group_size

    def widened(self, operand: Operand, call: Call) -> Shape:
        """The shape in which kernels take it: with a number for each channel or group, or with only one."""
        first = self.first_channel_axis or self.first_pixel_axis
        if not operand.is_wide and math.prod(operand.shape[first:]) == 1:
            return operand.shape
        full = (1 if axis in call.spec.axes and not operand.is_wide else size for axis, size in enumerate(call.shape))
        return (*operand.shape[:first], *tuple(full)[first:])


def split_of(call: Call) -> Split | None:
    shape, start = call.shape, call.spec.axes[0]
    if call.region.is_merged or any(map(jax.export.is_symbolic_dim, shape)) or 0 in shape:
        return None
    fills_samples = all(t.shape[start:] == shape[start:] for t in call.tensors.values() if t.is_activation)
    return _by_layout(call) if fills_samples else None


def _by_layout(call: Call) -> Split | None:
    shape, axes, rank = call.shape, call.spec.axes, len(call.shape)
    start, end = axes[0], next(axis for axis in itertools.count(axes[0]) if axis not in axes)
    others = [t.shape for t in call.tensors.values() if not t.is_activation]
    varying = next((axis for axis in range(start, rank) if any(other[axis] != 1 for other in others)), rank)
    pixels, rest = math.prod(shape[start:end]), math.prod(shape[end:])

    if inner := [axis for axis in axes if axis > end]:
        size = math.prod(shape[inner[0] :])
        is_grouped = inner == list(range(inner[0], rank)) and varying >= end
        return Split(start, end, pixels, rest // size, size) if is_grouped else None
    if rest > 1:
        return Split(start, end, pixels, rest, 1) if pixels > WIDEST_STRIDED and varying >= end else None
    shared = math.prod(shape[start:varying])
    if varying < rank and shared >= _FEW_PIXELS and pixels > _WIDEST_WITH_COPIES:
        return Split(start, varying, shared, 1, pixels // shared)
    channels = math.gcd(pixels, _CHANNELS)
    is_huge = pixels > _WIDEST_LOOPED and channels >= _FEWEST_CHANNELS
    return Split(start, None, pixels // channels, 1, channels) if is_huge else None
