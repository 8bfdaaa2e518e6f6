"""Replaces a file so that a reader, or a crash, sees the old contents or the new and never a part."""

import json
import os
import pathlib
import uuid
from typing import Any


def write_json(path: pathlib.Path, document: Any) -> None:
    target = path.resolve()  # Through a link, not over it.
    if target.exists() and not target.is_file():  # A rename would replace even /dev/null.
        raise OSError(f"{path} is not a regular file")
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("x", encoding="utf-8") as file:
            json.dump(document, file, indent=1, allow_nan=False)
            file.write("\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
