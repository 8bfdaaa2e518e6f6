"""What a back end is, how it is given a call, and what happens when none can take one."""

import dataclasses
import functools
import importlib
import warnings
from collections.abc import Iterator
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from fusednorm.kernels.backends.machine_code.kernel_stats import CompiledKernel
from fusednorm.kernels.backends.planning import partial_sums
from fusednorm.kernels.backends.planning.geometry import Geometry
from fusednorm.kernels.backends.planning.splitting import split_of
from fusednorm.kernels.ir.operands import Arrays, Operand
from fusednorm.kernels.ir.spec import Call, Spec, logger

# In the default order of preference. Imported on first use.
BACKENDS = {"triton": "fusednorm.kernels.backends.triton", "pallas": "fusednorm.kernels.backends.pallas"}
# Of a row that is not split. Past it one program for each would leave most SMs idle.
MAX_WIDTH = 2**20
SHARDED_ROW = "the normalized axis is split over devices"
_KERNEL_DTYPES = ("bfloat16", "float16", "float32", "float64")


class Backend(Protocol):
    """A module with these functions. The first four run a call, and the rest serve `fusednorm-bench`.

    Its calls are not empty. They are split reductions, or have adjacent normalized axes that every array fills.
    """

    def missing(self, call: Call) -> str | None:
        """What is wrong with the installation or the GPU, with the fix. The default warns about it."""

    def refusal(self, call: Call) -> str | None:
        """Why the kernels don't cover this call."""

    def joins_cuda_graphs(self) -> bool:
        """Whether XLA can capture its launches, with the versions that are installed."""

    def run(self, call: Call, arrays: Arrays) -> Arrays:
        """The results by name. One that is larger than the call says holds partial sums."""

    def candidates(self, call: Call) -> Iterator[Any]:
        """Tile plans worth timing, as dataclasses of ints, with the built-in one first."""

    def compiled_kernels(self, call: Call) -> list[CompiledKernel]:
        """The kernels that the call launches, compiled for its GPU, which need not be present."""


class UnsupportedError(ValueError):
    """A forced or interpreted kernel can't take the call."""


def load(name: str) -> Backend:
    return importlib.import_module(BACKENDS[name])


def candidate_plans(name: str, call: Call) -> list[dict[str, int]]:
    """That back end's distinct candidates, in the form that `tuning.tuned_plan` gives."""
    return [dataclasses.asdict(plan) for plan in dict.fromkeys(load(name).candidates(call))]


def settle_for_reference(spec: Spec, subject: object, reason: str, warning: str = "") -> None:
    """Logs that the reference runs, or raises where the user asked for a kernel."""
    if not spec.needs_kernel:
        logger.info("%s: xla, because %s", subject, reason, extra={"fault": warning})
        if warning:
            warn_once(f"fusednorm is running unfused on this GPU. {warning}.")
        return
    asked = f"implementation={spec.implementation!r}" if spec.implementation else "interpret=True"
    raise UnsupportedError(
        f"{asked} must run a kernel, but can't for {subject}: {reason}. Use implementation='xla' for the reference, "
        "or leave implementation and interpret unset to get whatever can run."
    )


def common_refusal(call: Call) -> str | None:
    """What rules out every kernel."""
    axes = call.spec.axes
    if axes[-1] - axes[0] >= len(axes) and not split_of(call):
        return f"kernels need adjacent axes, or a GroupNorm's with parameters that its pixels share, not {axes}"
    if call.width > MAX_WIDTH and not split_of(call):
        return f"kernels take widths up to {MAX_WIDTH}, not {call.width}"
    for tensor in call.tensors.values():
        if call.region.plain and tensor.dtype.name not in _KERNEL_DTYPES:  # The pass checks its own dtypes.
            return f"kernels take {', '.join(_KERNEL_DTYPES)}, and {tensor.name} is {tensor.dtype}"
    return None


def at_full_width(call: Call) -> Call:
    """What a back end sees: a parameter that broadcasts within a row is spread over it, and so is its gradient."""
    geometry, split = Geometry.of(call), split_of(call)

    def widen(t: Operand) -> Operand:
        if split:
            return t._replace(shape=split.widened(t, call))
        return t._replace(shape=geometry.with_full_width(t.shape)) if t.is_wide else t

    return dataclasses.replace(
        call,
        operands=tuple(map(widen, call.operands)),
        results=tuple(t if widen(t) == t else widen(t)._replace(dtype=call.spec.compute_dtype) for t in call.results),
    )


def run(backend: Backend, call: Call, *operands: jax.Array) -> list[jax.Array]:
    wide = at_full_width(call)
    arrays = {t.name: jnp.broadcast_to(a, t.stored_shape) for t, a in zip(wide.operands, operands, strict=True)}
    values = backend.run(wide, arrays)
    return list(partial_sums.finish(values, call.results, call.gpu).values())


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
