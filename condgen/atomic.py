"""Writes files so that a crash or a full disk leaves all of their old contents or all of the new."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from condgen.errors import CondgenError

STAGED = ".staged"  # the folder, inside another, in which that one's replacement is written
Contents = bytes | Callable[[Path], object]  # or a function that writes them to a path


@contextmanager
def writing(path: object, remedy: str = "Nothing older was lost. Fix that, and try again.") -> Iterator[None]:
    """Turns an OSError into a message that names `path`, which that of a full disk does not."""
    try:
        yield
    except OSError as error:
        path = str(path).replace(os.sep + STAGED, "")
        raise CondgenError(f"{path} could not be written: {error.strerror or error}. {remedy}") from None


def write_atomically(path: Path, data: Contents) -> None:
    write_all_atomically({path: data})


def write_all_atomically(files: Mapping[Path, Contents]) -> None:
    """No file is replaced until all have been written."""
    try:
        for path, data in files.items():
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                (partial(Path.write_bytes, data=data) if isinstance(data, bytes) else data)(partial_path(path))
                with partial_path(path).open("ab") as file:
                    os.fsync(file.fileno())
        for path in files:
            with writing(path):
                partial_path(path).replace(path)
    finally:
        for path in files:
            with suppress(OSError):
                partial_path(path).unlink()


def partial_path(path: Path) -> Path:
    """Where `path` is written before it takes its name."""
    return path.with_name(f".{path.name}.partial")
