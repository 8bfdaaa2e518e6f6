"""Has XLA call the pass on each program that carries a stamp, and on no other."""

import dataclasses
import hashlib
import os
import threading
import uuid
import warnings
from collections.abc import Callable
from typing import Any

import jax

from fusednorm.kernels.backends.planning import tuning
from fusednorm.kernels.backends.triton import support
from fusednorm.kernels.compat import compiler, lowering_rules
from fusednorm.kernels.fuse import profiles, records
from fusednorm.kernels.fuse.applying import apply
from fusednorm.kernels.fuse.deciding import decide_with_joins
from fusednorm.kernels.fuse.decisions import Target
from fusednorm.kernels.fuse.verifying import verify
from fusednorm.kernels.hlo import messages
from fusednorm.kernels.hlo.program import Program
from fusednorm.kernels.ir import device
from fusednorm.kernels.ir.gpus import model_of
from fusednorm.kernels.ir.spec import FORCED_SCOPE, Spec, logger

STAMP, _TICKET = "fusednorm_stamp", "fusednorm_ticket"
_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_DEFAULT_FRACTION = 0.75  # Of a GPU's memory, that JAX takes.
_OLDEST_FOR_TRITON = 80
_lock = threading.Lock()
_targets: dict[str, Target] = {}
Change = Callable[[Program, Target], bytes]
_changes: dict[str, Change] = {}  # By ticket.
_spoiled: set[bytes] = set()  # The fingerprints of the programs whose last compilation met a fault.


def _memory_bytes(found: Any) -> int:
    """What a program may use of the GPU, in whole GiB. This host's own limit counts only if there is no other host."""
    is_own = not (device.is_absent(found) or device.has_other_hosts())
    limit = (found.memory_stats() or {}).get("bytes_limit") if is_own else None
    if not limit:
        models = device.peers(found) or {device.planned_for(found): 0}
        total = min(size or model_of(gpu).memory_gib * 2**30 for gpu, size in models.items())
        limit = int(total * float(next(filter(None, map(os.environ.get, _FRACTION_VARIABLES)), _DEFAULT_FRACTION)))
    return limit >> 30 << 30


def stamp(found: Any, spec: Spec) -> str:
    """A digest of all that the pass depends on for that device, as the key of JAX's persistent cache needs.

    Only now is the hook registered: that starts JAX's back ends, which must wait for `jax.distributed`.
    """
    gpu = device.planned_for(found)
    spec = Spec((), preferred=spec.preferred, sm_margin=spec.sm_margin)  # A program has one stamp for all its marks.
    target = Target(gpu, _memory_bytes(found), spec, tuning.trials())
    parts = gpu, target.memory_bytes, dataclasses.astuple(spec), tuning.fingerprint(gpu), tuning.code_version()
    text = hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
    with _lock:
        if not _targets:
            from jax.extend import xla  # JAX 0.10's may lack it.

            stage = xla.PipelineStage.POST_SCHEDULER
            xla.register_hlo_module_transformation(_transformed, name="fusednorm", stage=stage, platforms="cuda")
        _targets[text] = target
        compiler.amend_profiles(STAMP, profiles.completing)
    return text


def compiled_through(
    lowered: jax.stages.Lowered, change: Change, options: dict[str, Any] | None = None
) -> jax.stages.Compiled:
    """Compiles a stamped program with `change` in place of the pass. No cache can stand in for that."""
    ticket, module = uuid.uuid4().hex, lowered.compiler_ir()
    _changes[ticket] = change
    lowering_rules.annotate(module.operation, _TICKET, ticket)  # type: ignore[union-attr]
    try:
        return lowered.compile(options)
    finally:
        del _changes[ticket]


def scheduled(lowered: jax.stages.Lowered, options: dict[str, Any] | None = None) -> tuple[Program, Target]:
    """What the pass would be given for a stamped program. XLA stops there."""
    found = []

    def stop(program: Program, target: Target) -> bytes:
        found.append((program, target))
        raise InterruptedError("fusednorm needs only the schedule")

    try:
        compiled_through(lowered, stop, options)
    except jax.errors.JaxRuntimeError:
        if not found:
            raise
    return found[0]


def run_pass(program: Program, target: Target) -> bytes | None:
    """The merged program, or None if it has no layer of ours and no reduction under `fuse`."""
    program, decisions = decide_with_joins(program, target)
    verify(program, decisions)
    records.log(program, decisions.records)
    return apply(program, decisions) if decisions.records else None


def _transformed(serialized: bytes) -> bytes | None:
    if STAMP.encode() not in serialized:  # As in each of the autotuner's hundreds of small programs.
        return None
    program = Program(serialized)
    if (target := _targets.get(messages.attribute(program.message, STAMP) or "")) is None:
        return None
    if change := _changes.get(messages.attribute(program.message, _TICKET) or ""):
        return change(program, target)
    try:
        # With a broken installation the pass raises nothing and merges nothing. An old GPU is in the stamp.
        is_broken = target.gpu.compute_capability >= _OLDEST_FOR_TRITON and support.fault_on(target.gpu)
        _note_outcome(program.message, is_spoiled=bool(is_broken))
        return run_pass(program, target)
    except Exception as error:
        if FORCED_SCOPE.encode() in serialized:  # What is forced never falls back.
            raise
        _note_outcome(program.message, is_spoiled=True)
        report_fault(error)
        records.write_fault(program.message, error)
        return program.message.SerializeToString()


def _note_outcome(module: Any, is_spoiled: bool) -> None:
    """Keeps a spoiled program out of the persistent cache, where it would outlast the fault."""
    fingerprint = (messages.attribute(module, "fingerprint_before_lhs") or module.name).encode()
    with _lock:
        if is_spoiled:
            _spoiled.add(fingerprint)
            compiler.withhold_from_cache(lambda serialized: any(each in serialized for each in tuple(_spoiled)))
        else:
            _spoiled.discard(fingerprint)


def report_fault(error: Exception) -> None:
    """Logs and warns that the pass raised."""
    logger.info("fuse: the pass failed", exc_info=error)
    fault = f"{type(error).__name__}: {str(error)[-300:]}"
    message = f"fusednorm merged nothing in this program, because of a fault: {fault}"
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    except Warning:  # Warnings are errors here, and one that crossed XLA would stop the compilation.
        logger.error(message)
