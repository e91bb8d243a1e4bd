"""Counts the examples that are left out, so that none goes silently."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator

from condgen.data.codec import Codec
from condgen.data.examples import Example
from condgen.data.sources import located, source_values
from condgen.errors import CondgenError, at

logger = logging.getLogger("condgen")
UNREADABLE = "whose file is missing or damaged"


class Skipped:
    def __init__(self, noun: str) -> None:
        self.noun = noun
        self.counts: Counter[str] = Counter()
        self.first: dict[str, str] = {}

    def add(self, reason: str, example: Example) -> None:
        self.counts[reason] += 1
        self.first.setdefault(reason, example.place)

    def messages(self) -> list[str]:
        return [
            f"Skipped {count:,} {self.noun}{'s' * (count > 1)} {reason}; the first is at {self.first[reason]}."
            for reason, count in self.counts.items()
        ]

    def warn(self) -> None:
        for message in self.messages():
            logger.warning(message)


def readable(examples: Iterable[Example], codec: Codec) -> Iterator[Example]:
    """The examples whose files can be read. A warning counts the others."""
    skipped = Skipped("example")
    for example in examples:
        with at(example.place):
            values = source_values(example, list(codec.sources))
        try:
            for source, value in zip(codec.sources.values(), values, strict=True):
                if source.featurizer.extensions:
                    source.featurizer.featurize(located(value, example, source.featurizer))
        except CondgenError:
            skipped.add(UNREADABLE, example)
        else:
            yield example
    skipped.warn()
