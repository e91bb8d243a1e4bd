"""Errors that a user can mend. Each names the place, the cause and the way out."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class CondgenError(Exception):
    """Bad input: a file, an option or an argument. The command line prints it and exits with status 2."""


class TooLong(CondgenError):
    """A value past a size limit. Training skips and counts such examples; all else refuses them."""


class Unwritable(CondgenError):
    """A target that the tokenizer cannot spell, as a record that breaks its schema. A reference may be one."""


class Diverged(CondgenError):
    """Training ended because its loss was not finite."""


class Unexportable(CondgenError):
    """A module that cannot be traced into an ONNX graph."""

    def __init__(self, module: object, cause: str) -> None:
        super().__init__(f"{type(module).__name__} cannot be exported to ONNX: {cause}")


class Interrupted(KeyboardInterrupt):
    """Training was stopped by Ctrl-C or SIGTERM, and has been saved."""


@contextmanager
def at(place: object) -> Iterator[None]:
    """Puts `place`, or what it returns if it is a function, in front of any CondgenError raised inside."""
    try:
        yield
    except CondgenError as error:
        place = place() if callable(place) else place
        is_new = place and not str(error).startswith(f"{place} ")  # an input that is a file is its own place
        raise type(error)(f"{place}: {error}" if is_new else str(error)) from None


def suggest(name: str, choices: Iterable[str]) -> str:
    """A sentence offering the choice nearest to `name`, or all of them if none is near."""
    names = sorted(choices)
    if nearest := difflib.get_close_matches(name.lower(), names, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"The choices are: {', '.join(names)}." if names else "There are none."
