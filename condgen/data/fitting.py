"""Fits featurizers on the training data of every task that shares them."""

from collections.abc import Iterator
from typing import Any

from condgen.data.sources import located, source_values
from condgen.data.splits import Splits
from condgen.errors import CondgenError, at
from condgen.interfaces.featurizer import Featurizer


class TrainingValues:
    """What one featurizer is fitted on: one side of the training pairs of each task that uses it."""

    def __init__(self, featurizer: Featurizer) -> None:
        self.featurizer = featurizer
        self.uses: list[tuple[Splits, str | None]] = []  # a source's name, or None for the target
        self._place = ""

    def __iter__(self) -> Iterator[Any]:
        for splits, source in self.uses:
            for example in filter(splits.is_pair, splits.train()):
                self._place = example.place
                if source is None:
                    yield from example.references
                else:
                    value = source_values(example, splits.sources)[splits.sources.index(source)]
                    yield located(value, example, self.featurizer)
                self._place = ""

    def fit(self) -> None:
        try:
            self.featurizer.fit(self)
        except CondgenError:
            with at(self._place):
                raise
