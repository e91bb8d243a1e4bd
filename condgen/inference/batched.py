"""Runs tasks over items without training, in batches of like length."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

from condgen.data.batching import plan_batches
from condgen.data.codec import Item
from condgen.model.task import Task

T = TypeVar("T")
_WORKERS = 2  # more would wait for Python's lock


def in_batches(
    task: Task,
    items: Sequence[Item],
    run: Callable[[list[int]], Iterable[T]],
    tokens: int,
    rows: int | None = None,
    *,
    side_by_side: bool = False,
) -> list[T]:
    """Calls `run` with the indices of each batch, and returns what it yields for each item, in the items' order."""
    results: list[Any] = [None] * len(items)
    lengths = np.array([task.codec.lengths(item) for item in items], np.int32).reshape(-1, 2)
    batches = [planned.tolist() for planned in plan_batches(lengths, tokens, rows=rows)]
    found = _on_own_cores(run, batches) if side_by_side and task.device.type == "cpu" else map(run, batches)
    for indices, values in zip(batches, found, strict=True):
        for index, value in zip(indices, values, strict=True):
            results[index] = value
    return results


def _on_own_cores(run: Callable[[list[int]], T], batches: list[list[int]]) -> list[T]:
    """A search's operations are too small to share out well, so each core takes whole batches."""
    threads = torch.get_num_threads()
    workers = min(threads, _WORKERS)
    if len(batches) < 2 * workers or workers == 1:
        return list(map(run, batches))
    pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(threads // workers,))
    try:
        return list(pool.map(run, batches))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


@contextmanager
def inference(*tasks: Task) -> Iterator[None]:
    were_training = [task for task in tasks if task.training]
    for task in tasks:
        task.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for task in were_training:
            task.train()
