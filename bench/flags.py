"""The command line's grammar."""

import argparse
import math
import pathlib
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from fusednorm.bench.commands import cost, timing
from fusednorm.bench.output.results import OURS, UsageError
from fusednorm.bench.workloads import selection
from fusednorm.bench.workloads.blocks import BLOCKS
from fusednorm.bench.workloads.narrow_models import NARROW_BLOCKS
from fusednorm.bench.workloads.neighbourhoods import NEIGHBOURHOODS
from fusednorm.bench.workloads.quantizers import QUANTIZERS
from fusednorm.bench.workloads.selection import Selection
from fusednorm.kernels import backends
from fusednorm.kernels.ir.device import GPUS

PROGRAM = "fusednorm-bench"
# With room for the overrun of the last job, a run takes under 5 minutes on a GPU and 2 without.
GPU_SECONDS, CPU_SECONDS = 220, 90
TUNE_SECONDS = 300
_DTYPE_NAMES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32", "f64": "float64"}
_DTYPE_NAMES |= {f"fp{short[1:]}": name for short, name in _DTYPE_NAMES.items() if short[0] == "f"}
_DTYPE_FLAGS = {
    "--param-dtype": "the parameters' dtype (default: float32, and the input's in adaLN and float64)",
    "--residual-dtype": "the dtype of the residual and of the sum, in the add_ operations (default: the input's)",
    "--result-dtype": "the dtype of a norm's result (default: the input's)",
}
_WITH_RESIDUAL = ("add_layer_norm", "add_rms_norm")


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # Or a new flag could break a script that shortened an old one.

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def _shape(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"0*([1-9][0-9]{0,11})[xX]0*([1-9][0-9]{0,11})", text)
    if not match:
        raise argparse.ArgumentTypeError(f"must be ROWSxWIDTH, both positive, as in 8192x4096, but got {text!r}")
    return int(match[1]), int(match[2])


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise argparse.ArgumentTypeError(f"must be a positive number of seconds, as in 120, but got {text!r}")
    return seconds


def _dtype(text: str) -> str:
    return _DTYPE_NAMES.get(text, text)


def _add_selection(parser: argparse.ArgumentParser, operations: Sequence[str], implementations: Sequence[str]) -> None:
    def add(flag: str, text: str, **options: Any) -> None:
        listed = f": {', '.join(options['choices'])}" if "choices" in options else ""
        options.setdefault("metavar", "NAME")
        parser.add_argument(flag, nargs="+", action="extend", default=[], help=text + listed, **options)

    add("--shape", "sizes to use, in place of the built-in ones", type=_shape, metavar="ROWSxWIDTH")
    add("--operation", "any of", choices=operations)
    add("--dtype", "of the input, any of", type=_dtype, choices=selection.DTYPES)
    add("--mode", "native is promote_stats=False, and two-pass use_fast_variance=False", choices=selection.ALL_MODES)
    add("--implementation", "any of", choices=implementations)


def _add_run(parser: argparse.ArgumentParser, budget: str | None, default: Any = argparse.SUPPRESS) -> None:
    """Adds --json and --budget. A subcommand's have no default, which would undo the same flag given before it."""
    parser.add_argument("--json", type=pathlib.Path, default=default, metavar="FILE", help="also save the rows there")
    if budget:
        text = f"start no new work after this long (default: {budget})"
        parser.add_argument("--budget", type=_seconds, default=default, metavar="SECONDS", help=text)


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog=PROGRAM, description="Checks and times fusednorm here. With no command: check, then time.")
    _add_run(parser, f"{GPU_SECONDS} on a GPU, and {CPU_SECONDS} without", default=None)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, text: str, models: Sequence[str], names: Sequence[str], budget: str | None) -> Any:
        sub = commands.add_parser(name, help=text, description=text)
        _add_selection(sub, (*selection.NORMS, *models), names)
        if name != "plot":
            for flag, about in _DTYPE_FLAGS.items():
                sub.add_argument(flag, type=_dtype, choices=selection.DTYPES, metavar="NAME", help=about)
            _add_run(sub, budget)
        return sub

    sites = (selection.ALL_NEIGHBOURHOODS, *NEIGHBOURHOODS, selection.ALL_QUANTIZERS, *QUANTIZERS)
    fused = (*sites, selection.ALL_BLOCKS, *BLOCKS, selection.ALL_NARROW_BLOCKS, *NARROW_BLOCKS)
    command("check", "hold each back end to the accuracy bounds", fused, OURS, "no limit")
    names = timing.IMPLEMENTATIONS
    timer = command(
        "time", "time the norms beside Flax, peers and a copy", ["block", "decode", *fused], names, "no limit"
    )
    command("tune", "find and save this GPU's fastest plans", sites, list(backends.BACKENDS), str(TUNE_SECONDS))
    text = "count launches, bytes and registers, with no GPU"
    sub = command("cost", text, ["block", "stack", *fused], cost.IMPLEMENTATIONS, None)
    sub.add_argument("--gpu", type=str.upper, choices=list(GPUS), default="H100", help="to compile for (default: H100)")
    text = "three norms and nothing else; with --operation, a few of each group"
    for each in (timer, sub):
        each.add_argument("--short", action="store_true", help=text)
    sub = command("plot", "draw saved timings", (), timing.IMPLEMENTATIONS, None)
    sub.add_argument("--json", type=pathlib.Path, required=True, metavar="FILE", help="the results of `time` to read")
    sub.add_argument("--output", type=pathlib.Path, metavar="FILE", help="the image (default: FILE, as .png)")
    options = parser.parse_args(arguments)
    if options.budget and options.command in ("cost", "plot"):
        parser.error(f"{options.command} takes no --budget")
    return options


def _check_plain_flags(chosen: Selection) -> None:
    given = [f"--mode {' '.join(chosen.modes)}"] if chosen.modes and "default" not in chosen.modes else []
    if chosen.result_dtype:
        given.append(f"--result-dtype {chosen.result_dtype}")
    if given:
        raise UsageError(
            f"only the plain norms take {' or '.join(given)}, but --operation is {' '.join(chosen.operations)}. "
            "Leave that flag out, or add a norm such as rms_norm."
        )


def selected(options: argparse.Namespace) -> Selection:
    def values(name: str) -> tuple[Any, ...]:
        return tuple(dict.fromkeys(getattr(options, name, ())))

    lists: dict[str, Any] = {
        f"{name}s": values(name) for name in ("shape", "operation", "dtype", "mode", "implementation")
    }
    dtypes: dict[str, Any] = {
        name: getattr(options, name, None) for name in ("param_dtype", "residual_dtype", "result_dtype")
    }
    if dtypes["residual_dtype"]:
        lists["operations"] = lists["operations"] or _WITH_RESIDUAL
        if set(lists["operations"]).isdisjoint(_WITH_RESIDUAL):
            raise UsageError(
                f"--residual-dtype needs an operation with a residual, but got {' '.join(lists['operations'])}. "
                f"Add {' or '.join(_WITH_RESIDUAL)} to --operation."
            )
    chosen = Selection(**lists, **dtypes, headline=options.command is None or getattr(options, "short", False))
    workloads = chosen.workloads() if options.command != "plot" else []
    if (chosen.sites() or chosen.blocks()) and not workloads:
        _check_plain_flags(chosen)
    if workloads and not any(chosen.in_modes(workload.case) for workload in workloads):
        raise UsageError(
            f"--mode {' '.join(chosen.modes)} fits nothing chosen: native needs bfloat16 or float16, and two-pass "
            "a LayerNorm. Change --dtype or --operation."
        )
    return chosen


def shareable(arguments: Sequence[str]) -> str:
    """The command without --json, whose path may be private."""
    kept = [a for i, a in enumerate(arguments) if not a.startswith("--json") and arguments[i - 1 : i] != ["--json"]]
    return " ".join([PROGRAM, *kept])
