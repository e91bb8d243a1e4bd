"""Runs tasks over items without training, in batches of like length."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

from condgen.data.batching import plan_batches
from condgen.data.codec import Item
from condgen.model.task import Task

T = TypeVar("T")


def in_batches(
    task: Task, items: Sequence[Item], run: Callable[[list[int]], Iterable[T]], tokens: int, rows: int | None = None
) -> list[T]:
    """Calls `run` with the indices of each batch, and returns what it yields for each item, in the items' order."""
    results: list[Any] = [None] * len(items)
    lengths = np.array([task.codec.lengths(item) for item in items], np.int32).reshape(-1, 2)
    for planned in plan_batches(lengths, tokens, rows=rows):
        for index, result in zip(planned.tolist(), run(planned.tolist()), strict=True):
            results[index] = result
    return results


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
