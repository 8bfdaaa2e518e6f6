"""What `tune` and `fusednorm-bench tune` measured on this GPU model: plans, and the merges that lose to XLA.

The file is read once in a process, so a model's calls agree with each other even if it is rewritten meanwhile.
"""

import contextlib
import contextvars
import dataclasses
import functools
import hashlib
import importlib.metadata
import itertools
import json
import math
import os
import pathlib
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from fusednorm.kernels.backends.planning import atomic_file
from fusednorm.kernels.backends.planning.geometry import Geometry
from fusednorm.kernels.backends.planning.splitting import split_of
from fusednorm.kernels.ir import device
from fusednorm.kernels.ir.device import Gpu
from fusednorm.kernels.ir.spec import Call, logger
from fusednorm.kernels.ir.values import Value, rewritten

FORMAT = "fusednorm-tuning"
VERSION = 1
_FOLDER_VARIABLE = "FUSEDNORM_TUNING_DIR"
_BACKENDS = ("triton", "pallas", "xla")


class Choice(NamedTuple):
    backend: str | None  # The fastest, or None to keep the default order.
    plans: Mapping[str, Mapping[str, int]]  # By back end. One that is absent keeps its built-in plan.


_NO_CHOICE = Choice(None, {})
_trials: contextvars.ContextVar[Mapping[str, Choice]] = contextvars.ContextVar("fusednorm_trials")


def is_tuned(call: Call) -> bool:
    return key(call) in _in_force(call.gpu)


def tuned_backend(call: Call) -> str | None:
    """The back end that measured fastest for calls like this one."""
    return _in_force(call.gpu).get(key(call), _NO_CHOICE).backend


def key_of_size(call: Call) -> str:
    """The key under which a merge is set against XLA's kernels. Unlike a plan, that holds for only one size."""
    return f"{key(call)} elements={math.prod(call.shape)}"


def loses_to_xla(call: Call) -> bool:
    choices = _in_force(call.gpu)
    return bool(choices) and choices.get(key_of_size(call), _NO_CHOICE).backend == "xla"


def tuned_plan(backend: str, call: Call) -> Mapping[str, int] | None:
    """The fields of that back end's tile plan."""
    return _in_force(call.gpu).get(key(call), _NO_CHOICE).plans.get(backend)


def valid_plan(backend: str, call: Call, candidates: Iterable[Any]) -> Any:
    """The tuned plan if it is one of the candidates, which are known to be right."""
    if (tuned := tuned_plan(backend, call)) is None:
        return None
    for plan in candidates:
        # A plan that was saved before a field was added has that field's default.
        if dataclasses.asdict(plan) == {field.name: field.default for field in dataclasses.fields(plan)} | dict(tuned):
            return plan
    logger.info("%s: ignoring the tuned %s plan %s, which is not valid in this release", call, backend, tuned)
    return None


def choose_plan(backend: str, call: Call, candidates: Iterator[Any]) -> Any:
    built_in = next(candidates)
    return valid_plan(backend, call, itertools.chain([built_in], candidates)) or built_in


def fingerprint(gpu: Gpu) -> str:
    """A digest of the plans in force for this GPU, for compilation cache keys."""
    choices = _in_force(gpu)
    return hashlib.sha256(json.dumps(choices, sort_keys=True).encode()).hexdigest() if choices else ""


def key(call: Call) -> str:
    """What calls that share a plan have in common. Not the row count: a row's bits must not depend on its batch."""
    geometry, tensors = Geometry.of(call), call.tensors
    words = [call.region.name, call.kind, f"width={call.width}"]
    if split := split_of(call):
        words.append(f"split={split.groups}x{split.group_size}")
    else:
        words.append("strided={}/{}".format(*geometry.row_class) if geometry.row_class else "contiguous")
    if not split and any(t.is_parameter and geometry.varies_by_row(t.shape) for t in tensors.values()):
        words.append("per-row-parameters")
    if call.region.plain and call.norm.activation is None:
        words.append(f"sums={call.sum_dtype}" if call.norm.use_fast_variance else f"two-pass sums={call.sum_dtype}")
    else:
        words.append(f"formula={_formula_digest(call)}")
    if any(t.interleaved > 1 for t in tensors.values()):
        words.append("interleaved")
    # A sharded call widens its parameter gradients, and must still find its plan.
    typed = [name if t.is_parameter and t.gradient_of else f"{name}={t.dtype}" for name, t in sorted(tensors.items())]
    return " ".join(words + typed)


def _formula_digest(call: Call) -> str:
    """A digest of the formulas, less any `deferred`. Users' files hold it, so no release may change it."""

    def rule(value: Value) -> Value:
        return value.arguments[0] if value.op == "deferred" else value

    formulas = {name: rewritten(pieces, {}, rule) for name, pieces in call.formulas.items()}
    return hashlib.sha256(repr(formulas).encode()).hexdigest()[:12]


@contextlib.contextmanager
def trying(call: Call, backend: str, plan: Mapping[str, int]) -> Iterator[None]:
    """Puts `plan` in force for what this thread lowers meanwhile.

    JAX keeps a function's lowering, and knows nothing of plans. So lower a new function object, and only that once.
    """
    with in_force({key(call): Choice(backend, {backend: dict(plan)})}):
        yield


def trials() -> Mapping[str, Choice]:
    return _trials.get({})


@contextlib.contextmanager
def in_force(choices: Mapping[str, Choice]) -> Iterator[None]:
    """Adds to this thread's `trials`. If XLA compiles in another thread, that one takes them over this way."""
    token = _trials.set({**trials(), **choices})
    try:
        yield
    finally:
        _trials.reset(token)


def path(gpu: Gpu) -> pathlib.Path:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.environ.get(_FOLDER_VARIABLE) or os.path.join(cache, "fusednorm")
    model = re.sub(r"[^a-z0-9]+", "-", gpu.name.lower()).strip("-")
    # A partition of a GPU can have the whole one's name. Unlike pathlib's, this expanduser survives having no home.
    return pathlib.Path(os.path.expanduser(folder), f"{model}-{gpu.sm_count}sm.json")


def stored(gpu: Gpu) -> Mapping[str, Choice]:
    """The file's choices, by `key`."""
    return _read_once(path(gpu), gpu)


def save(gpu: Gpu, choices: Mapping[str, Choice]) -> None:
    """Adds to the file's choices. A file that can't be used is set aside, in case another installation needs it."""
    file = path(gpu)
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        merged = _read(file, gpu) | dict(choices)
    except ValueError:
        file.replace(file.with_suffix(".json.old"))
        merged = dict(choices)
    document = {"format": FORMAT, "version": VERSION, "gpu": dataclasses.asdict(gpu), "code": code_version()}
    document["choices"] = {name: merged[name]._asdict() for name in sorted(merged)}
    atomic_file.write(file, json.dumps(document, indent=1) + "\n")
    _read_once.cache_clear()


@functools.cache
def code_version() -> str:
    """A digest of what turns a plan into machine code: the kernels' source, and the compilers."""
    digest = hashlib.sha256()
    for source in sorted(pathlib.Path(__file__).parents[2].rglob("*.py")):
        digest.update(source.read_bytes())
    for package in ("jax", "triton", "jax-triton"):
        digest.update(repr(sorted({d.version for d in importlib.metadata.distributions(name=package)})).encode())
    return digest.hexdigest()


def _in_force(gpu: Gpu) -> dict[str, Choice]:
    """The file's choices and the trials. Hosts must agree, so they read only a folder that the user names."""
    if os.environ.get(_FOLDER_VARIABLE) or not device.has_other_hosts():
        return {**stored(gpu), **trials()}
    _warn_of_unshared(path(gpu))
    return dict(trials())


@functools.cache
def _warn_of_unshared(file: pathlib.Path) -> None:
    if os.path.exists(file):
        message = (
            f"fusednorm is using its built-in plans, not {file}: this job has several processes, which may not all "
            f"have that file. Set {_FOLDER_VARIABLE} on every host to a folder that holds the same one."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)


@functools.cache
def _read_once(file: pathlib.Path, gpu: Gpu) -> Mapping[str, Choice]:
    try:
        return _read(file, gpu)
    except (OSError, ValueError) as error:
        message = (
            f"fusednorm is using its built-in plans, not {file}: {error}. Run `fusednorm-bench tune`, or delete it."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return {}


def _read(file: pathlib.Path, gpu: Gpu) -> dict[str, Choice]:
    try:
        document = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is damaged ({error})") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError("it is not a tuning file")
    if document.get("version") != VERSION:
        raise ValueError(f"it has format version {document.get('version')!r}, and this fusednorm reads {VERSION}")
    if document.get("gpu") != dataclasses.asdict(gpu):
        raise ValueError(f"it is for {document.get('gpu')}, and this GPU is {dataclasses.asdict(gpu)}")
    if not isinstance(document.get("choices"), dict):
        raise ValueError("it is damaged (it has no choices)")
    return {name: choice for name, entry in document["choices"].items() if (choice := _choice(file, name, entry))}


def _choice(file: pathlib.Path, name: str, entry: Any) -> Choice | None:
    """The entry as a choice, or None with a warning. A plan's fields are checked only when a call needs it."""
    match entry:
        case {"backend": str() | None as backend, "plans": dict() as plans} if all(
            isinstance(plan, dict) for plan in plans.values()
        ):
            if not (unknown := {backend, *plans} - {None, *_BACKENDS}):
                return Choice(backend, plans)
            fault = f"the back ends are triton, pallas and xla, not {' or '.join(sorted(map(repr, unknown)))}"
        case _:
            fault = f"it is damaged ({entry!r})"
    message = (
        f"fusednorm is ignoring the choice for {name!r} in {file}: {fault}. Correct it, or run `fusednorm-bench tune`."
    )
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return None
