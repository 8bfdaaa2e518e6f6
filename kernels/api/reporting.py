"""`report` and `tune`, which look at a user's step, and `eval_shape` for their arguments."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fusednorm.kernels.api import validation
from fusednorm.kernels.api.normalize import run_spec
from fusednorm.kernels.ir.device import GPUS
from fusednorm.kernels.offline import attention
from fusednorm.kernels.report import comparing
from fusednorm.kernels.report.findings import Report
from fusednorm.kernels.tracing import wrapping
from fusednorm.kernels.tuner import searching as tuner

attention.add_recipe_to_jaxs_error()


def eval_shape(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`jax.eval_shape`, for a function that may use cuDNN's attention, which JAX can't trace with no GPU."""
    with attention.standing_in():
        return jax.eval_shape(fn, *args, **kwargs)


def _name(fn: Any) -> str:
    if isinstance(fn, functools.partial):
        return _name(fn.func)
    owner, name = getattr(fn, "__self__", None), getattr(fn, "__name__", type(fn).__name__)
    return name if owner is None else f"{type(owner).__name__}.{name}"


def _check_outside_transforms(name: str, args: tuple) -> None:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(args)):
        raise TypeError(f"{name} needs arrays or shapes, but got a tracer. Call it outside jit, grad and vmap.")


def report(fn: Callable[..., Any], *args: Any, gpu: str | None = None) -> Report:
    """What `fuse` does to `fn(*args)`: each norm, and the estimated time and the counts before and after. Print it.

    All of that comes from compiled code, and needs no GPU. On one, given real arrays, both versions are also timed.

    Args:
        fn: What `fuse` takes. Give it keywords with `functools.partial`. A whole step, which has `grad` inside or is
            jitted with donation, is reported as it is, under `inference`.
        *args: Its arguments, with arrays or `jax.ShapeDtypeStruct`s. Training differentiates every floating array.
        gpu: "A100", "H100", "B200" or "L40S" counts for that GPU. None is the local GPU, or else an H100.
    """
    validation.function(fn)
    if gpu is not None and (not isinstance(gpu, str) or gpu.upper() not in GPUS):
        raise ValueError(
            f"gpu must be one of {', '.join(map(repr, GPUS))}, but got {gpu!r}. "
            "Leave it unset for the local GPU, or an H100 if there is none."
        )
    _check_outside_transforms("report", args)
    fn = wrapping.unwrapped(fn)  # As a decorator, `fuse` leaves no other name for it.
    spec = run_spec((), np.dtype("float32"), None, False)
    return comparing.compare(_name(fn), fn, args, GPUS[gpu.upper()] if gpu else None, spec)


def tune(fn: Callable[..., Any], *args: Any, budget: float = 600) -> None:
    """Times each merge in `fn(*args)` against XLA's kernels on this GPU, stores the winners, and prints a table.

    Programs that are compiled afterwards take the best plans, and leave out a merge that was slower or gave other
    values. It runs one merge at a time on random arrays, so the arguments may be shapes.

    Args:
        fn: What `report` takes. It may hold our layers, and need not be under `fuse`.
        *args: Its arguments, with arrays or `jax.ShapeDtypeStruct`s.
        budget: Seconds in which to try other plans. Each merge is set against XLA's kernels, however small this is.
    """
    validation.function(fn)
    if not validation.number("budget", budget) >= 0:
        raise ValueError(f"budget must be a number of seconds from 0 up, but got {budget!r}. The default is 600.")
    _check_outside_transforms("tune", args)
    spec = run_spec((), np.dtype("float32"), None, False)
    print(tuner.tune(wrapping.unwrapped(fn), args, spec, budget))
