"""Lowers one device's call with the first back end that takes it and compiles, or else with the reference."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from fusednorm.kernels import backends, reference
from fusednorm.kernels.backends import choice
from fusednorm.kernels.compat import lowering_rules
from fusednorm.kernels.ir import device
from fusednorm.kernels.ir.operands import stored
from fusednorm.kernels.ir.spec import XLA_SCOPE, Call, Operation, logger

# The details of a failure differ by call, so a warning gives those of the first, and comes once.
_first_failures: dict[tuple[str, type], str] = {}


def _shortened(text: str) -> str:
    """Both ends of a long text, since compilers put the source first and the reason last."""
    return text if len(text) <= 400 else f"{text[:150]} ... {text[-250:]}"


def _running(name: str, call: Call) -> Any:
    return functools.partial(backends.run, backends.load(name), call)


def first_that_compiles(call: Call, client: Any) -> str | None:
    target = device.target(client)
    place = target and jax.sharding.make_single_device_sharding(target)
    for name in (name for name, objection in choice.in_turn(call) if not objection):
        with contextlib.suppress(Exception), jax.default_device(target), lowering_rules.untyped(call.operands):
            jax.jit(_running(name, call), in_shardings=place, out_shardings=place).lower(*stored(call.operands))
            return name
    return None


def lower_reference(
    ctx: mlir.LoweringRuleContext, values: Sequence[Any], op: Operation, is_fault: bool = False
) -> list[Any]:
    """After a fault the pass is kept out too, as it would meet the same one."""
    is_one_cpu = list(lowering_rules.platforms(ctx)) == ["cpu"] and lowering_rules.device_teams(ctx).shape[1] == 1
    evaluate: Any = functools.partial(reference.evaluate, op, row=reference.Row(is_on_one_cpu=is_one_cpu))
    return lowering_rules.lower_untyped(jax.named_scope(XLA_SCOPE)(evaluate) if is_fault else evaluate, ctx, values)


def lower(ctx: mlir.LoweringRuleContext, values: Sequence[Any], op: Operation, call: Call) -> list[Any]:
    reasons: list[str] = []
    faults: list[str] = []
    chosen = False  # The reference is wanted, so another back end's fault costs nothing.
    for name, objection in choice.in_turn(call):
        if objection:
            (faults if objection.is_fault else reasons).append(f"{name}: {objection.reason}")
            chosen |= objection.reason == choice.TOO_SMALL
            continue
        try:
            # Mosaic GPU takes its architecture from the default device, and XLA aborts if that is wrong.
            with jax.default_device(device.target(lowering_rules.client(ctx))):
                lowered = lowering_rules.lower_untyped(_running(name, call), ctx, values)
        except Exception as error:
            fault = f"its kernel failed to compile ({type(error).__name__}: {error})"
            if call.spec.needs_kernel:
                message = f"{name} can't run {call}: {fault}. Try another implementation."
                raise backends.UnsupportedError(message) from error
            faults.append(f"{name}: {_first_failures.setdefault((name, type(error)), _shortened(fault))}")
            logger.info("%s: not %s, because %s", call, name, fault)
        else:
            why = "; ".join(faults + reasons) or ("it is forced" if call.spec.implementation else "it comes first")
            logger.info("%s: %s, because %s", call, f"{name} interpreted" if call.spec.interpret else name, why)
            if faults:
                backends.warn_once(f"fusednorm is using its {name} kernels, because of a fault in {'; '.join(faults)}.")
            return lowered
    backends.settle_for_reference(call.spec, call, "; ".join(faults + reasons), "" if chosen else "; ".join(faults))
    return lower_reference(ctx, values, op, is_fault=bool(faults) and not chosen)
