"""Random generators that are seeded only if someone draws from them."""

from typing import Any, cast

import numpy as np


def lazy_generator(*seed: int) -> np.random.Generator:
    """Seeding a generator costs more than fetching an example, and most featurizers never draw from it."""
    return cast(np.random.Generator, _Lazy(seed))


class _Lazy:
    def __init__(self, seed: tuple[int, ...]) -> None:
        self._seed = seed
        self._generator: np.random.Generator | None = None

    def __getattr__(self, name: str) -> Any:
        self._generator = self._generator or np.random.default_rng(self._seed)
        return getattr(self._generator, name)
