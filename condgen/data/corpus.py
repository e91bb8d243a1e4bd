"""Prepares a task's data for training: fits the featurizers, and featurizes every example once."""

import hashlib
import logging
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from condgen.data.codec import Codec, source_values
from condgen.data.examples import Example, fingerprint
from condgen.data.splits import Splits
from condgen.data.store import ItemStore
from condgen.errors import CondgenError, TooLong, at
from condgen.interfaces.featurizer import Featurizer

logger = logging.getLogger("condgen")


@dataclass(frozen=True)
class Corpus:
    """One task's training pairs as arrays, and its held-out examples."""

    items: ItemStore
    lengths: NDArray[np.int32]
    """[N, (source, target)]"""
    held_out: Mapping[str, list[Example]]
    digest: str
    """Tells whether a resumed run has the data that it began with."""


class Values:
    """What a featurizer is fitted on: one side of the training pairs of each task that uses it."""

    def __init__(self) -> None:
        self.uses: list[tuple[Splits, str | None]] = []  # a source's name, or None for the target
        self._place = ""

    def __iter__(self) -> Iterator[Any]:
        for splits, source in self.uses:
            for example in filter(splits.is_pair, splits.train()):
                self._place = example.place
                if source is None:
                    yield from example.references
                else:
                    yield source_values(example, splits.sources)[splits.sources.index(source)]
                self._place = ""

    def fit(self, featurizer: Featurizer) -> None:
        try:
            featurizer.fit(self)
        except CondgenError:
            with at(self._place):
                raise


def prepare_corpus(splits: Splits, codec: Codec, scratch: Path | None) -> Corpus:
    held_out = {name: splits.examples(name) for name in splits.names[1:]}
    if not any(example.references for example in held_out["dev"]):
        raise CondgenError("The dev split has no examples with a target. Mend it, or leave it out.")
    for examples in held_out.values():
        for example in examples:
            codec.pairs(example)  # so that a bad example is refused now, not at the first validation
    unseen = {name: Counter(map(_identity, examples)) for name, examples in held_out.items()}

    items, lengths, digest = ItemStore(scratch), array("i"), hashlib.blake2b(digest_size=16)
    skipped = _Skipped()
    limit = splits.data.max_length
    for example in splits.train():
        if not splits.is_pair(example):
            skipped.add("with a blank side", example)
            continue
        identity = _identity(example)
        for remaining in unseen.values():
            remaining.pop(identity, None)
        digest.update(repr(example.references).encode())
        try:
            pairs = codec.pairs(example)
        except TooLong:
            pairs = []
        fitting = [(item, sizes) for item in pairs if max(sizes := codec.lengths(item)) <= limit]
        if len(fitting) < len(example.references):
            skipped.add(f"longer than data.max_length ({limit:,} tokens)", example)
        for item, sizes in fitting:
            with at(example.place):
                items.append(item)
            lengths.extend(sizes)
    items.seal()
    digest.update(lengths.tobytes())

    if not len(items):
        raise CondgenError(" ".join(["There is nothing to train on.", *skipped.messages()]))
    for message in skipped.messages():
        logger.warning(message)
    for name, examples in held_out.items():
        if leaked := len(examples) - unseen[name].total():
            logger.warning(f"{leaked:,} of {len(examples):,} {name} examples also stand in the training data.")
    return Corpus(items, np.asarray(lengths, np.int32).reshape(-1, 2), held_out, digest.hexdigest())


def _identity(example: Example) -> int:
    return fingerprint(example.references if example.source is None else example.source)


class _Skipped:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.first: dict[str, str] = {}

    def add(self, reason: str, example: Example) -> None:
        self.counts[reason] += 1
        self.first.setdefault(reason, example.place)

    def messages(self) -> Iterable[str]:
        return [
            f"Skipped {count:,} training pair{'s' * (count > 1)} {reason}; the first is at {self.first[reason]}."
            for reason, count in self.counts.items()
        ]
