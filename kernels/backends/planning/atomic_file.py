"""Replaces a file so that a reader, or a crash, sees the old contents or the new and never a part."""

import os
import pathlib
import uuid


def write(path: pathlib.Path, text: str) -> None:
    target = path.resolve()  # Through a link, not over it.
    if target.exists() and not target.is_file():  # A rename would replace even /dev/null.
        raise OSError(f"{path} is not a regular file")
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
