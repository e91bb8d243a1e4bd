"""Writes a file so that a crash or a full disk leaves all of its old contents or all of the new."""

import os
from contextlib import suppress
from pathlib import Path

from condgen.errors import CondgenError


def write_atomically(path: Path, data: bytes) -> None:
    partial = partial_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise CondgenError(f"{path} could not be written: {error.strerror}. What was saved before is intact.") from None


def partial_path(path: Path) -> Path:
    """Where `path` is written before it takes its name."""
    return path.with_name(f".{path.name}.partial")
