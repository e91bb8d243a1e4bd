"""Runs tasks over items without training, in batches of like length and on packed weights."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from condgen.data.batching import plan_batches
from condgen.data.codec import Item
from condgen.folder import digest
from condgen.model.device import out_of_memory
from condgen.model.task import Task
from condgen.nn._cpu.products import WeightCache

T = TypeVar("T")
_WORKERS = 2  # more would wait for Python's lock
_WEIGHT_CACHES: WeakKeyDictionary[Task, tuple[object, WeightCache]] = WeakKeyDictionary()


def run_batched(
    task: Task,
    items: Sequence[Item],
    run: Callable[[list[int]], Iterable[T]],
    tokens: int,
    rows: int | None = None,
    *,
    parallel: bool = False,
) -> list[T]:
    """Calls `run` with the indices of each batch, and returns what it yields for each item, in the items' order.

    `parallel` says that all which `run` calls beside the task is safe on threads.
    """
    results: list[Any] = [None] * len(items)
    lengths = np.array([task.codec.lengths(item) for item in items], np.int32).reshape(-1, 2)
    batches = [planned.tolist() for planned in plan_batches(lengths, tokens, rows=rows)]
    on_threads = parallel and task.device.type == "cpu" and not task.unsafe_modules
    with out_of_memory("Use shorter inputs, a smaller batch_size, or a narrower beam."):
        found = _map_on_threads(run, batches) if on_threads else list(map(run, batches))
    for indices, values in zip(batches, found, strict=True):
        for index, value in zip(indices, values, strict=True):
            results[index] = value
    return results


def _map_on_threads(run: Callable[[list[int]], T], batches: list[list[int]]) -> list[T]:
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
def eval_mode(*tasks: Task) -> Iterator[None]:
    """Inside, there is no dropout and there are no gradients."""
    were_training = [task for task in tasks if task.training]
    for task in tasks:
        task.eval()
    try:
        with torch.inference_mode(False), torch.no_grad():  # what is cached here may later meet autograd
            yield
    finally:
        torch.clear_autocast_cache()  # inside an objective, it would hand on casts that have no gradient
        for task in were_training:
            task.train()


def weight_cache(tasks: Sequence[Task], precision: str) -> WeightCache:
    """The weights as they were packed for the last search, unless they have changed since."""
    weights = [weight.detach() for task in tasks for weight in task.parameters()]
    versions = [(weight.data_ptr(), weight.is_inference() or weight._version) for weight in weights]
    sums = torch.stack([weight.sum() for weight in weights] or [torch.zeros(())])  # fused optimizers keep the version
    stamp = precision, versions, sums.tolist()
    if _WEIGHT_CACHES.get(tasks[0], (None,))[0] != stamp:
        _WEIGHT_CACHES[tasks[0]] = stamp, WeightCache(int8=precision == "int8")
    return _WEIGHT_CACHES[tasks[0]][1]


def weights_digest(tasks: Sequence[Task], cache: WeightCache) -> str:
    """It is computed once for each `weight_cache` of these tasks, and so anew whenever their weights change."""
    if "digest" not in cache.kept:
        cache.kept["digest"] = "+".join(digest(_defining_tensors(task)) for task in tasks)
    return cache.kept["digest"]


def _defining_tensors(task: Task) -> Iterator[Tensor]:
    """The weights and any grammar. The automaton's form of it may change, and stored calibrations must still hold."""
    yield from (tensor for name, tensor in task.state_dict().items() if not name.startswith("automaton."))
    if (grammar := task.codec.tokenizer.grammar) is not None:
        yield from (torch.as_tensor(getattr(grammar, field.name)).long() for field in fields(grammar))
