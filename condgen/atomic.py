"""Writes files so that a crash or a full disk leaves all of their old contents or all of the new."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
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
    partials = {path: partial_path(path) / path.name for path in files}
    try:
        for path, data in files.items():
            with writing(path):
                remove_partial(path)
                partial_path(path).mkdir(parents=True)
                if isinstance(data, bytes):
                    partials[path].write_bytes(data)
                else:
                    data(partials[path])
                with partials[path].open("ab") as file:
                    os.fsync(file.fileno())
        for path in files:
            with writing(path):
                partials[path].replace(path)
    finally:
        for path in files:
            remove_partial(path)


def partial_path(path: Path) -> Path:
    """The folder that `path` is written in. It also takes in a library's temporary files, which a kill would leave."""
    return path.with_name(f".{path.name}.partial")


def remove_partial(path: Path) -> None:
    """Removes all that is left of a write to `path`."""
    shutil.rmtree(partial_path(path), ignore_errors=True)
    with suppress(OSError):
        partial_path(path).unlink()
