"""A random number generator for each thread, so that passes on several threads draw the same in every run."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

GENERATOR: ContextVar[torch.Generator | None] = ContextVar("generator", default=None)  # None is torch's global one


@contextmanager
def own_generator(seed: int) -> Iterator[torch.Generator]:
    """Inside, this thread's dropout on a CPU follows from `seed`, whatever other threads draw."""
    token = GENERATOR.set(generator := torch.Generator().manual_seed(seed))
    try:
        yield generator
    finally:
        GENERATOR.reset(token)
