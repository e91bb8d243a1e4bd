"""Prepares a task's data for training: checks the held-out splits, and featurizes every training pair once."""

import hashlib
import logging
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from condgen.config.schema import TrainingPart, TrainingParts
from condgen.data.batching import in_chunks, lazy_generator
from condgen.data.codec import Codec, Item
from condgen.data.examples import Example, bare_references, fingerprint, group_by_source
from condgen.data.overlap import Rows
from condgen.data.splits import Splits, why_no_pairs
from condgen.data.store import ItemStore
from condgen.errors import CondgenError, TooLong, at
from condgen.interfaces.tokens import Augmentation, Tokenizer

logger = logging.getLogger("condgen")
Progress = Callable[[str], None]
_CHUNK = 256
_OVER_A_LIMIT = "longer than the model can read"
_UNREADABLE = "whose file is missing or damaged"


class TrainingSplits(Splits):
    """A task's splits as it is trained on them: with the rows that teachers wrote, and without those that leak."""

    def __init__(self, given: Splits, rows: Rows) -> None:
        vars(self).update(vars(given))  # so that the data is not cut again
        self._training_rows = rows

    def train_with_parts(self) -> Iterator[tuple[TrainingPart, Example]]:
        return iter(self._training_rows)


@dataclass(frozen=True)
class Corpus:
    """One task's training pairs as arrays, and its held-out examples."""

    items: ItemStore
    lengths: NDArray[np.int32]  # [N, (source, target)]
    held_out: Mapping[str, list[Example]]
    digest: str  # tells whether a resumed run has the data that it began with
    unknown: Mapping[str, float]  # for each side, the share of its training tokens that its tokenizer cannot spell
    parts: Sequence[tuple[TrainingPart, int]]  # in order, with the number of pairs of each
    given: Sequence[int]  # for each part, its pairs without the variants that augmentation made
    keeps_spaces: bool  # whether any target has white space around it
    lost: "Skipped"  # the pairs that are too long or unreadable
    examples: Sequence[Example] = ()  # on request: for each pair, its source with all the references of that
    unlabelled: int = 0  # after a dry run, the inputs that teachers are yet to complete

    @property
    def epoch_sizes(self) -> list[int]:
        """For each part, the pairs in an epoch, under its weight."""
        return [part.epoch_size(given) for (part, _), given in zip(self.parts, self.given, strict=True)]

    @property
    def epoch_size(self) -> int:
        return sum(self.epoch_sizes)


def prepare_corpus(
    splits: Splits, codec: Codec, scratch: Path | None, seed: int, progress: Progress, *, keep_examples: bool = False
) -> Corpus:
    held_out = {name: _held_out(splits, name, codec, progress) for name in splits.data.splits[1:]}
    if not any(example.references for example in held_out["dev"]):
        raise CondgenError(f"{why_no_pairs(splits.data.dev, held_out['dev'], 'dev')} Or leave the dev split out.")
    builder = _Builder(splits, codec, ItemStore(scratch, len(codec.sources)))
    blank, variants = Skipped("training pair"), set[int]()  # the ids of the waiting pairs that augmentation made
    texts = (row for row in splits.train() if isinstance(row.source, str) and not codec.reads_files)
    augment = codec.tokenizer.augmentation((row.source, target) for row in texts for target in row.references)

    def pairs(rows: Iterable[tuple[int, tuple[TrainingPart, Example]]]) -> Iterator[Example]:
        for number, (part, example) in rows:
            if not splits.is_pair(example):
                blank.add("with a blank side", example)
                continue
            identity, rng = builder.identity(example), lazy_generator(seed, number)
            builder.add_to_digest(example, identity)
            with at(example.place):
                varied = [codec.vary(example, reference, rng) for reference in example.references]
                is_plenty = part.weight < 1  # an epoch takes only some of its own pairs
                made = _variants(example, augment, rng) if augment and not is_plenty else []
            variants.update(map(id, made))
            varied += made
            builder.augmented.update(id(pair) for pair in varied if pair.source is not example.source)
            yield from varied

    parts, given_pairs, examples = [], [], []
    for part, rows in groupby(enumerate(splits.train_with_parts()), lambda row: row[1][0]):
        before, given = len(builder.items), 0
        for chunk in in_chunks(pairs(rows), _CHUNK):
            added = builder.add(chunk)
            given += sum(id(pair) not in variants for pair in added)
            variants.difference_update(map(id, chunk))
            examples += added if keep_examples else []
            progress(f"{len(builder.items):,} training pairs")
        if count := len(builder.items) - before:
            parts.append((part, count))
            given_pairs.append(max(given, 1))
    builder.items.seal()
    if not len(builder.items):
        raise CondgenError(" ".join(["There is nothing to train on.", *blank.messages(), *builder.skipped.messages()]))
    blank.warn()
    builder.skipped.warn()
    builder.unknown.warn()
    if builder.spaced_targets > 0.9 * len(builder.items):
        logger.warning("Nearly all targets have white space around them, which is learnt. If it is padding, strip it.")
    builder.digest.update(builder.lengths.tobytes())
    if isinstance(splits.data.train, TrainingParts):
        builder.digest.update(repr([(part.weight, count) for part, count in parts]).encode())
    for example in held_out["dev"]:  # the best model so far was chosen on these
        builder.add_to_digest(example, builder.identity(example))
    lengths = np.asarray(builder.lengths, np.int32).reshape(-1, 2)
    grouped = {builder.identity(example): example for example in group_by_source(examples)} if codec.sources else {}
    examples = [grouped.get(builder.identity(example), example) for example in examples]
    return Corpus(
        builder.items,
        lengths,
        held_out,
        builder.digest.hexdigest(),
        builder.unknown.shares,
        parts,
        given_pairs,
        bool(builder.spaced_targets),
        builder.skipped,
        examples,
    )


def _variants(example: Example, augment: Augmentation, rng: np.random.Generator) -> list[Example]:
    if not isinstance(example.source, str):
        return []
    pairs = (pair for target in example.references for pair in augment(example.source, target, rng))
    return [replace(example, source=source, references=(target,)) for source, target in pairs]


def require_enough(corpus: Corpus, parts: Sequence[TrainingPart], *, dry_run: bool) -> None:
    """Raises if a model would learn from under half of what it was given, or from none of one of the `parts`."""
    if corpus.lost.counts.total() > len(corpus.items):
        raise CondgenError(
            f"Over half of the training pairs cannot be used. {' '.join(corpus.lost.messages())} "
            "Mend or remove them, or raise the limit that they exceed."
        )
    for number, part in enumerate(parts, 1):
        if all(part != trained for trained, _ in corpus.parts) and not (dry_run and part.teacher):
            raise CondgenError(
                f"Part {number} of the training data gives no pair to train on: its rows are blank, too long, or "
                "held out. Mend it, or remove it."
            )
    for side, share in corpus.unknown.items():
        if share > 0.5:
            raise CondgenError(
                f"{share:.0%} of the {side} tokens of the training data are unknown to the tokenizer. Raise its "
                "'size', or choose a tokenizer or a pretrained model that can spell this text."
            )


def _held_out(splits: Splits, name: str, codec: Codec, progress: Progress) -> list[Example]:
    """The examples of dev or test. A bad one is refused now, not at the first validation."""
    examples = splits.examples(name)
    if splits.data.skip_unreadable:
        examples = list(readable(examples, codec))
    filled = [example for example in examples if not splits.lacks_source(example)]
    for number, (example, result) in enumerate(zip(filled, codec.try_encode(filled, keep=True), strict=True), 1):
        if isinstance(result, CondgenError):
            raise _with_remedy(result, codec)
        codec.pairs(result, example)
        progress(f"{number:,} {name} examples")
    return examples


def _with_remedy(error: CondgenError, codec: Codec) -> CondgenError:
    return CondgenError(f"{error} To go on without it, set data.skip_unreadable.") if codec.reads_files else error


@dataclass(frozen=True)
class _Input:
    number: int
    size: int
    room: int | None  # for target tokens
    bare: Item  # without its arrays


class _Builder:
    """Stores pairs. An input that is read from a file is featurized and stored once, however many targets it has."""

    def __init__(self, splits: Splits, codec: Codec, items: ItemStore) -> None:
        self.data, self.codec, self.items = splits.data, codec, items
        self.lengths = array("i")
        self.digest = hashlib.blake2b(digest_size=16)
        self.skipped = Skipped("training pair")
        self.unknown = _UnknownTokens()
        self.augmented: set[int] = set()  # the ids of waiting pairs whose source may hold invented words
        self.spaced_targets = 0  # those with white space around them
        self._known: dict[int, _Input | str] = {}  # or the reason to skip it
        self._too_long = f"longer than data.max_length ({self.data.max_length:,} tokens)"

    def identity(self, example: Example) -> int:
        if self.codec.reads_files:
            return fingerprint([example.source, example.folder])
        return fingerprint(example.references if example.source is None else example.source)

    def add_to_digest(self, example: Example, identity: int) -> None:
        """Adds the targets and the source; but not a file's name, since files may move."""
        self.digest.update(repr((bare_references(example), 0 if self.codec.reads_files else identity)).encode())

    def add(self, pairs: list[Example]) -> list[Example]:
        """Stores the pairs, and returns those that were not skipped."""
        identities, added = list(map(self.identity, pairs)), []
        new: dict[int, Example] = {}
        for key, pair in zip(identities, pairs, strict=True):
            if key not in self._known:
                new.setdefault(key, pair)
        for (key, pair), result in zip(new.items(), self.codec.try_encode(list(new.values()), keep=True), strict=True):
            self._known[key] = self._add_input(pair, result)
        for key, pair in zip(identities, pairs, strict=True):
            known = self._known[key]
            if reason := known if isinstance(known, str) else self._add_target(known, pair):
                self.skipped.add(reason, pair)
            else:
                added.append(pair)
        self.augmented.difference_update(map(id, pairs))
        if not self.codec.reads_files:
            self._known.clear()
        return added

    def _add_input(self, pair: Example, result: Item | CondgenError) -> _Input | str:
        if isinstance(result, TooLong):
            return _OVER_A_LIMIT
        if isinstance(result, CondgenError):
            if self.data.skip_unreadable and self.codec.reads_files:
                return _UNREADABLE
            if id(pair) in self.augmented and self.codec.tokenizer.writes_records:
                return "that augmentation made unreadable"
            raise _with_remedy(result, self.codec)
        size, length = self.codec.lengths(result)[0], self.codec.source_length(result)
        if length > self.data.max_length:
            return self._too_long
        with at(pair.place):
            number = self.items.add_input(result)
        for (name, source), arrays in zip(self.codec.sources.items(), result.sources, strict=True):
            featurizer = source.featurizer
            has_tokens = isinstance(featurizer.tokenizer, Tokenizer) and featurizer.token_array in arrays
            if has_tokens and id(pair) not in self.augmented:
                self.unknown.count(name or "source", arrays[featurizer.token_array], featurizer.tokenizer, pair)
        return _Input(number, size, self.codec.max_target_length(length), replace(result, sources=(), slots=()))

    def _add_target(self, input: _Input, pair: Example) -> str | None:
        try:
            target = self.codec.with_target(input.bare, pair.references[0]).target
        except TooLong:
            return _OVER_A_LIMIT
        if input.room is not None and len(target) > input.room:
            return _OVER_A_LIMIT
        if len(target) > self.data.max_length:
            return self._too_long
        self.unknown.count("target", np.asarray(target), self.codec.tokenizer, pair)
        self.spaced_targets += pair.references[0] != pair.references[0].strip()
        self.items.add_target(input.number, target)
        self.lengths.extend((input.size, len(target)))
        return None


class _UnknownTokens:
    """Counts the tokens of each side that its tokenizer cannot spell."""

    def __init__(self) -> None:
        self._unknown: Counter[str] = Counter()
        self._total: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    @property
    def shares(self) -> dict[str, float]:
        return {side: self._unknown[side] / total for side, total in self._total.items() if total}

    def count(self, side: str, ids: NDArray[np.integer], tokenizer: Tokenizer, example: Example) -> None:
        self._total[side] += len(ids)
        if not (tokenizer.lossless or tokenizer.drops_rare) and (unknown := np.count_nonzero(ids == tokenizer.unknown)):
            self._unknown[side] += int(unknown)
            self._first.setdefault(side, example.place)

    def warn(self) -> None:
        for side, place in self._first.items():
            logger.warning(
                f"{self._unknown[side]:,} {side} tokens of the training data ({self.shares[side]:.2%}) are unknown: "
                f"the tokenizer cannot spell them. The first is at {place}."
            )


class Skipped:
    """Counts the examples that are left out, by reason, so that none goes silently."""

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
            values = codec.values(example)
        try:
            for featurizer, value in values:
                if featurizer.reads_files:
                    featurizer.featurize(value)
        except (CondgenError, OSError):
            skipped.add(_UNREADABLE, example)
        else:
            yield example
    skipped.warn()
