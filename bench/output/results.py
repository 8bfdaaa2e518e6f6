"""The rows of a run, and the versioned file that keeps them. docs/results-file.md describes the format."""

import datetime
import json
import math
import pathlib
import reprlib
from collections.abc import Iterable
from typing import Any

from fusednorm.kernels import backends
from fusednorm.kernels.backends.planning import atomic_file

FORMAT = "fusednorm-results"
VERSION = 1

OURS = (*backends.BACKENDS, "default", "xla")  # "default" leaves `implementation` unset.

Row = dict[str, Any]


class UsageError(Exception):
    """An error that the user can fix, and that needs no traceback."""


def title(row: Row) -> str:
    shape = "x".join(map(str, row.get("shape") or (row["rows"], row["width"])))
    words = [f"{row['operation']} {shape} {row['dtype']}"]
    words += [
        f"{name}={row[name]}"
        for name in ("residual_dtype", "result_dtype")
        if row.get(name) not in (None, row["dtype"])
    ]
    return " ".join(words) + (f" ({row['workload']})" if row.get("workload") else "")


def ok(**figures: Any) -> Row:
    return {"status": "ok", **figures}


def skipped(reason: str) -> Row:
    return {"status": "skipped", "note": reason}


def failed(cause: BaseException | str) -> Row:
    """A failed row, or a skipped one if memory ran out, which is no fault of the code under test."""
    text = cause if isinstance(cause, str) else f"{type(cause).__name__}: {cause}"
    text = " ".join(text.split())
    if isinstance(cause, MemoryError) or "out of memory" in text.lower():
        return skipped("too large: the device ran out of memory")
    # Compilers put the source first and the reason last.
    return {"status": "failed", "note": text if len(text) <= 600 else f"{text[:300]} ... {text[-300:]}"}


def _finite(value: Any) -> Any:
    """The value with its floats rounded, and None for those that are not finite, which JSON lacks."""
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    return value


class Results:
    """Rewrites the file as rows arrive, so that even a crash keeps those that were finished."""

    def __init__(self, command: str, machine: dict[str, Any], file: pathlib.Path | None = None) -> None:
        self.rows: list[Row] = []
        self._file = file
        today = datetime.datetime.now(datetime.UTC).date().isoformat()
        self._header = {"format": FORMAT, "version": VERSION, "command": command, "date": today, "machine": machine}
        self._write(complete=False)

    def add(self, rows: Iterable[Row]) -> None:
        self.rows += map(_finite, rows)
        self._write(complete=False)

    def finish(self) -> None:
        self._write(complete=True)

    def of_kind(self, kind: str) -> list[Row]:
        return [row for row in self.rows if row["kind"] == kind]

    def _write(self, complete: bool) -> None:
        if self._file is None:
            return
        head = json.dumps(self._header | {"complete": complete}, indent=1).removesuffix("\n}")
        lines = ",\n".join(f"  {json.dumps(row, allow_nan=False)}" for row in self.rows)  # A row to a line, for grep.
        try:
            atomic_file.write(self._file, f'{head},\n "rows": [\n{lines}\n ]\n}}\n')
        except OSError as error:
            raise UsageError(
                f"can't write {self._file}: {error.strerror or error}. Give --json another file."
            ) from error


def load(file: pathlib.Path) -> dict[str, Any]:
    fix = "Give a file that `fusednorm-bench time --json FILE` wrote."
    try:
        document = json.loads(file.read_bytes())
    except OSError as error:
        raise UsageError(f"can't read {file}: {error.strerror}. {fix}") from error
    except ValueError as error:
        raise UsageError(f"{file} is not JSON ({error}). {fix}") from error
    except RecursionError as error:
        raise UsageError(f"{file} is nested too deeply to be a results file. {fix}") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise UsageError(f"{file} is not a results file. {fix}")
    if document.get("version") != VERSION:
        raise UsageError(
            f"{file} has format version {reprlib.repr(document.get('version'))}, and this fusednorm reads {VERSION}. "
            "Use the release that wrote it."
        )
    return document
