"""The log of the exchanges that the fallback answered, in `format: chat`."""

import json
import logging
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from condgen.errors import CondgenError

logger = logging.getLogger("condgen")


class ExchangeLog:
    """Appends a line for each exchange. It opens the file each time, so that one can be moved away while serving."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        try:
            with self._open() as file:
                file.seek(0)
                first_line = file.readline()
        except OSError as error:
            raise CondgenError(f"The log {path} cannot be written ({error.strerror}). Name another file.") from None
        if first_line.strip() and b'"messages"' not in first_line:
            raise CondgenError(f"The log {path} holds something else than chat messages. Name another file.")

    def add(self, request: Mapping[str, Any], answer: Mapping[str, Any]) -> None:
        """`answer` is the assistant's message. A failure to write is a warning, so the client keeps its answer."""
        exchange = {"messages": [*request["messages"], answer]}
        exchange |= {key: request[key] for key in ("response_format", "tools") if request.get(key)}
        # Half of a surrogate pair becomes its escape in JSON.
        line = json.dumps(exchange, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
        try:
            with self._open() as file:
                size = file.seek(0, os.SEEK_END)
                file.seek(max(size - 1, 0))
                line = line if file.read(1) in (b"", b"\n") else b"\n" + line
                if file.write(line) < len(line):
                    file.truncate(size)  # half a line would make the log unreadable
                    raise OSError("the disk is full")
        except OSError as error:
            logger.warning(f"An exchange was not written to the log {self.path}: {error}.")

    def _open(self) -> BinaryIO:
        """A new file is readable only by its owner, as it holds the users' texts."""
        return open(self.path, "a+b", buffering=0, opener=partial(os.open, mode=0o600))
