"""Cuts a stream of inputs into chunks: large enough to sort by length, and bounded in memory."""

import queue
import threading
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
CHUNK = 2048


def in_chunks(values: Iterable[T]) -> Iterator[list[T]]:
    remaining = iter(values)
    while chunk := list(islice(remaining, CHUNK)):
        yield chunk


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
