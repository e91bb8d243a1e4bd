"""Groups examples of like length into batches of about the same number of tokens."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
CHUNK = 2048  # inputs at a time: enough to sort by length, and bounded in memory
Indices = NDArray[np.intp]
_SOURCE_DISCOUNT = 4  # a source position has no softmax to pay for


def plan_batches(
    lengths: NDArray[np.int32],
    tokens: int,
    *,
    rows: int | None = None,
    rng: np.random.Generator | None = None,
) -> list[Indices]:
    """Batches of indices into `lengths` [N, (source, target)], each of at most `tokens` with its padding.

    An example that is larger than that gets a batch of its own. With `rng`, the batches differ from call
    to call, in their members and in their order.
    """
    source, target = lengths.T
    cost = np.maximum(target, -(-source // _SOURCE_DISCOUNT))
    tiebreak = source if rng is None else source + 2 * rng.random(len(source), np.float32)
    order = np.lexsort((tiebreak, -cost))
    batches, start = [], 0
    while start < len(order):
        count = min(max(tokens // int(cost[order[start]]), 1), rows or len(order))
        batches.append(order[start : start + count])
        start += count
    return batches if rng is None else [batches[index] for index in rng.permutation(len(batches))]


def in_chunks(values: Iterable[T], size: int = CHUNK) -> Iterator[list[T]]:
    remaining = iter(values)
    while chunk := list(islice(remaining, size)):
        yield chunk


def lazy_generator(*seed: int) -> np.random.Generator:
    """A generator that is seeded at its first draw. Seeding costs more than an example, and few featurizers draw."""
    return cast(np.random.Generator, _Lazy(seed))


class _Lazy:
    def __init__(self, seed: tuple[int, ...]) -> None:
        self._seed = seed
        self._generator: np.random.Generator | None = None

    def __getattr__(self, name: str) -> Any:
        self._generator = self._generator or np.random.default_rng(self._seed)
        return getattr(self._generator, name)


def usable_cores() -> int:
    """As many as torch would use."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (int(asked) if asked.isdecimal() else 0) or cores or 1
