"""Which back end takes a call. Lowering, the cache's key and `fuse`'s pass all ask here, and so they agree."""

from collections.abc import Iterator
from typing import NamedTuple

from fusednorm.kernels import backends, compat
from fusednorm.kernels.backends import defaults
from fusednorm.kernels.backends.planning import tuning
from fusednorm.kernels.backends.planning.splitting import split_of
from fusednorm.kernels.ir.spec import Call, Spec

# An H100 passes over so many bytes in under 3 microseconds, which is less than a launch outside a CUDA graph takes.
_SMALL_BYTES = 8 * 2**20
TOO_SMALL = "the call is small, and this version can't join a CUDA graph"


class Objection(NamedTuple):
    reason: str
    is_fault: bool = False  # Of the installation, and not of the call.


def wants_xla(spec: Spec) -> bool:
    return spec.implementation == "xla" or (spec.preferred == "xla" and not spec.needs_kernel)


def _xla_suffices(call: Call) -> str | None:
    """Why the default leaves a layer's call to XLA. A layer can't see its neighbours, which XLA may fuse into it."""
    if call.spec.needs_kernel or call.spec.preferred or tuning.is_tuned(backends.at_full_width(call)):
        return None
    if split_of(call):
        return defaults.unsuited_layout(call)
    return None if call.spec.differentiated else defaults.xla_does_as_well(call)


def to_any_kernel(call: Call) -> Objection | None:
    """What speaks against every back end, for a layer's whole call before it is sharded."""
    if reason := backends.common_refusal(call) or _xla_suffices(call):
        return Objection(reason)
    return Objection(fault, is_fault=True) if (fault := compat.missing()) else None


def _measured_fastest(call: Call) -> str | None:
    """The back end that won in tuning, unless the plan that it won with is no longer valid."""
    name = tuning.tuned_backend(call)
    if name not in backends.BACKENDS:
        return None
    if tuning.tuned_plan(name, call) is None or backends.load(name).refusal(call):
        return name
    return name if tuning.valid_plan(name, call, backends.load(name).candidates(call)) else None


def _is_too_small(backend: backends.Backend, call: Call) -> bool:
    """Whether a launch outside a CUDA graph would cost more than the kernel saves, as in decoding."""
    spec = call.spec
    is_free = not (spec.differentiated or spec.preferred or spec.needs_kernel)
    return is_free and call.largest.nbytes < _SMALL_BYTES and not backend.joins_cuda_graphs()


def in_turn(call: Call) -> Iterator[tuple[str, Objection | None]]:
    """The back ends for one device's call, in the order to try them, each with what stops it."""
    wide, forced = backends.at_full_width(call), call.spec.implementation
    first = forced or (call.spec.preferred or _measured_fastest(wide) if call.region.plain else None)
    for name in [forced] if forced else sorted(backends.BACKENDS, key=lambda name: name != first):
        backend = backends.load(name)
        if fault := backend.missing(wide):
            yield name, Objection(fault, is_fault=True)
        else:
            reason = backend.refusal(wide) or (TOO_SMALL if _is_too_small(backend, call) else None)
            yield name, Objection(reason) if reason else None
