"""Fits featurizers on the training data of every task that shares them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from condgen.data.codec import located, source_values
from condgen.data.splits import Splits
from condgen.errors import CondgenError, at
from condgen.interfaces.featurizer import Featurizer

Use = tuple[Splits, str | None]  # a task's data, and the name of a source or None for the target


def fit_featurizer(featurizer: Featurizer, uses: Sequence[Use]) -> Featurizer:
    """The featurizer, fitted on one side of each task's training pairs. Under `skip_unreadable`, the readable ones."""
    values = _TrainingValues(featurizer, uses)
    if featurizer.extensions and any(splits.data.skip_unreadable for splits, _ in uses):
        with suppress(Exception):  # a fault that is no file's is raised again below
            featurizer.fit(values)
            return featurizer
        # Screening reads every file twice, so it is done only once one has failed.
        featurizer, values.screened = type(featurizer)(featurizer.options), True
    with at(lambda: values.place):
        try:
            featurizer.fit(values)
        except OSError as error:  # a featurizer that opens its file unguarded
            raise CondgenError(f"{error}. To go on without it, set data.skip_unreadable.") from None
    return featurizer


def extend_featurizer(featurizer: Featurizer, uses: Sequence[Use]) -> None:
    """Lets a loaded featurizer add what the training pairs need."""
    values = _TrainingValues(featurizer, uses)
    with at(lambda: values.place):
        featurizer.extend(values)


class _TrainingValues:
    """Can be iterated many times, and knows the place of the value that it last gave."""

    def __init__(self, featurizer: Featurizer, uses: Sequence[Use]) -> None:
        self.featurizer, self.uses = featurizer, uses
        self.place, self.screened = "", False

    def __iter__(self) -> Iterator[Any]:
        for splits, source in self.uses:
            for example in filter(splits.is_pair, splits.train()):
                self.place = example.place
                if source is None:
                    yield from example.references
                else:
                    value = source_values(example, splits.sources)[splits.sources.index(source)]
                    value = located(value, example, self.featurizer)
                    if not (self.screened and splits.data.skip_unreadable) or self._is_readable(value):
                        yield value
                self.place = ""

    def _is_readable(self, value: Any) -> bool:
        """A new featurizer is fitted on the value alone, since an unfitted one cannot featurize."""
        try:
            type(self.featurizer)(self.featurizer.options).fit([value])
        except Exception:  # libraries raise all kinds for a damaged file
            return False
        return True
