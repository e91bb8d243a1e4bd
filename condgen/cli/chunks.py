"""Gathers inputs that arrive over time."""

import queue
import threading
from collections.abc import Iterable, Iterator
from typing import TypeVar

from condgen.data.batching import CHUNK

T = TypeVar("T")


def as_they_come(values: Iterable[T]) -> Iterator[list[T]]:
    """Chunks of whatever has arrived, so that a typed line is answered at once and a piped file in bulk."""
    arrived: queue.Queue[T | Exception] = queue.Queue(CHUNK)

    def receive() -> None:
        try:
            for value in values:
                arrived.put(value)
            arrived.put(StopIteration())
        except Exception as error:
            arrived.put(error)

    threading.Thread(target=receive, daemon=True).start()
    chunk: list[T] = []
    while not isinstance(value := arrived.get(), Exception):
        chunk.append(value)
        if arrived.empty() or len(chunk) == CHUNK:
            yield chunk
            chunk = []
    if chunk:
        yield chunk
    if not isinstance(value, StopIteration):
        raise value
