"""A ring of stages in shared memory, which the copy engine fills with a program's next tiles at no cost in registers.

Tile i uses stage i % stages, and that stage's barrier completes once for it, when all of its operands have landed.
Every copy that starts is waited for, so none outlives the program.
"""

from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from fusednorm.kernels.backends.pallas.plans import Schedule
from fusednorm.kernels.backends.pallas.tiles import Ref, Share, Tile


def scratch(schedule: Schedule) -> dict[str, Any]:
    if not schedule.stages:
        return {}
    # A row is a multiple of 128 bytes, so every stage has the alignment that the copy engine needs.
    shape = (schedule.stages, schedule.tile_rows, schedule.call.width)
    return {
        "buffers": {t.name: plgpu.SMEM(shape, t.dtype) for t in schedule.staged},
        "landed": plgpu.Barrier(num_arrivals=len(schedule.staged), num_barriers=schedule.stages),
    }


class Ring:
    """A program's ring. With no stages it does nothing, and the kernel reads global memory itself."""

    def __init__(self, tile: Tile, share: Share, refs: dict[str, Ref], shared: dict[str, Any]) -> None:
        self._tile, self._share, self._refs, self._shared = tile, share, refs, shared
        self._stages = tile.schedule.stages

    def start(self) -> None:
        if self._stages:
            pl.loop(0, self._stages)(self._fetch)

    def wait(self, step: jax.Array) -> dict[str, Ref]:
        """That tile of each staged operand."""
        if not self._stages:
            return {}
        stage = lax.rem(step, self._stages)
        plgpu.barrier_wait(self._shared["landed"].at[stage])
        return {name: buffer.at[stage] for name, buffer in self._shared["buffers"].items()}

    def refill(self, step: jax.Array) -> None:
        """Gives the stage of a finished tile to a later one."""
        if 0 < self._stages < self._tile.schedule.most_tiles:
            plgpu.commit_smem()  # A fence and a barrier: no thread's reads of the stage may trail the copy's writes.
            self._fetch(step + self._stages)

    def _fetch(self, step: jax.Array) -> None:
        @pl.when(step < self._share.tiles)
        def _() -> None:
            stage, rows = lax.rem(step, self._stages), self._share.rows(step)
            for name, buffer in self._shared["buffers"].items():
                plgpu.copy_gmem_to_smem(
                    self._tile.window(self._refs[name], rows),
                    buffer.at[stage],
                    self._shared["landed"].at[stage],
                    # This also makes a contiguous tile one plain copy of any length, with no descriptor.
                    oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS,
                )
