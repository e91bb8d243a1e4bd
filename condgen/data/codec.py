"""Turns one task's raw examples into arrays and token ids, and output ids back into text."""

import operator
import os
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
from rapidfuzz.distance import Prefix

from condgen.config.facts import DataFacts
from condgen.config.search import SearchOptions
from condgen.data.batching import usable_cores
from condgen.data.copying import make_slots, perturb_together
from condgen.data.examples import AdaptedExample, Example, as_text, is_blank
from condgen.data.readers.fields import pick
from condgen.data.readers.reading import join_sources
from condgen.errors import CondgenError, TooLong, Unwritable, at
from condgen.interfaces.featurizer import Arrays, Features, Featurizer, pad_arrays
from condgen.interfaces.tokens import Tokenizer

_FROZEN_BATCH = 16  # sources in a pass through a frozen stage


@dataclass(frozen=True)
class Item:
    """One featurized input, with one target if there is any."""

    sources: tuple[Arrays, ...]
    slots: tuple[Arrays, ...]  # for each source, if the decoder copies
    target: Sequence[int]  # ends in STOP
    unseen: Mapping[str, int] = field(default_factory=dict)  # the ids of its copyable out-of-vocabulary words
    copyable: str = ""  # the input's text, if the decoder copies or writes records
    given: str = ""  # the same as it came, if it was a text


@dataclass(frozen=True)
class EncodedExample(Example):
    """An example that carries its item, so that a codec need not read its file again. A changed copy carries none."""

    items: dict[int, Item] = field(default_factory=dict, init=False, repr=False, compare=False)  # by the codec's id


class Stage(Protocol):
    """An encoder's frozen stage."""

    def __call__(self, batch: Sequence[Arrays], keep: bool) -> list[Arrays]: ...

    def perturb(self, arrays: Arrays, rng: np.random.Generator) -> Arrays: ...


@dataclass(frozen=True)
class Source:
    """One source of a task: its featurizer, followed by its encoder's frozen stage if there is one."""

    featurizer: Featurizer
    frozen: Stage | None = None

    def size(self, arrays: Arrays) -> int:
        return len(next(iter(arrays.values()))) if self.frozen else self.featurizer.size(arrays)

    def length(self, arrays: Arrays) -> int:
        return self.size(arrays) if self.frozen else self.featurizer.limited_length(arrays)

    def perturb(self, arrays: Arrays, rng: np.random.Generator) -> Arrays:
        return (self.frozen or self.featurizer).perturb(arrays, rng)

    def collate(self, batch: Sequence[Arrays]) -> Features:
        return pad_arrays(batch) if self.frozen else self.featurizer.collate(batch)


@dataclass(frozen=True)
class Codec:
    """A task's featurizers together with its target tokenizer."""

    sources: Mapping[str, Source]
    tokenizer: Tokenizer
    start: int  # the id of this task's START
    back_translated_start: int  # the START of its pairs whose source a model wrote
    size: int  # of the decoder's vocabulary
    copies: bool
    max_target_length: Callable[[int], int | None]  # the decoder's, beside a source of a length

    @property
    def extensions(self) -> tuple[str, ...]:
        """The extensions of the files that a source may name."""
        return tuple(extension for source in self.sources.values() for extension in source.featurizer.extensions)

    @property
    def reads_files(self) -> bool:
        return any(source.featurizer.reads_files for source in self.sources.values())

    def encode(self, examples: Sequence[Example]) -> list[Item]:
        """Each example's input, with an empty target."""
        if all(isinstance(example, EncodedExample) and id(self) in example.items for example in examples):
            return [cast(EncodedExample, example).items[id(self)] for example in examples]
        items = []
        for result in self.try_encode(examples):
            if isinstance(result, CondgenError):
                raise result
            items.append(result)
        return items

    def attach(self, example: Example, item: Item) -> Example:
        """The example, for which `encode` then gives the sources of `item`; unless copying needs its words too."""
        if self.copies or self.tokenizer.writes_records:
            return example
        encoded = EncodedExample(example.source, example.references, place=example.place, folder=example.folder)
        encoded.items[id(self)] = Item(item.sources, (), (self.tokenizer.stop,))
        return encoded

    def try_encode(self, examples: Sequence[Example], *, keep: bool = False) -> Iterator[Item | CondgenError]:
        """As `encode`, with an error in place of each bad example. `keep` fills the frozen stages' cache."""
        with ThreadPoolExecutor(usable_cores()) as pool:
            featurize_all = pool.map if self.reads_files else map
            for start in range(0, len(examples), _FROZEN_BATCH):
                results = list(featurize_all(self._featurize, examples[start : start + _FROZEN_BATCH]))
                items = iter(self._run_frozen([result for result in results if isinstance(result, Item)], keep))
                yield from (next(items) if isinstance(result, Item) else result for result in results)

    def values(self, example: Example) -> list[tuple[Featurizer, Any]]:
        """Each source's featurizer, with the value that it takes from the example."""
        pairs = zip(self.sources.values(), source_values(example, list(self.sources)), strict=True)
        return [(source.featurizer, located(value, example, source.featurizer)) for source, value in pairs]

    def is_blank(self, example: Example) -> bool:
        return bool(self.sources) and is_blank(example.source)

    def vary(self, example: Example, target: str, rng: np.random.Generator) -> Example:
        """The pair to train on, for one of the example's references."""
        given = source_values(example, list(self.sources))
        values = list(given)
        for index, featurizer in enumerate(source.featurizer for source in self.sources.values()):
            values[index], target = featurizer.vary(values[index], target, rng)
        source = example.source if all(map(operator.is_, given, values)) else join_sources(list(self.sources), values)
        return replace(example, source=source, references=(target,))

    def with_target(self, item: Item, target: str | tuple[int, ...]) -> Item:
        """`item` with a target, given as text or as ids without STOP."""
        tokenizer = self.tokenizer
        if isinstance(target, tuple):
            ids = list(target)
            if not all(0 <= id < self.size + len(item.unseen) for id in ids):
                raise CondgenError("this Generation has tokens that the model lacks. Pass its text.")
        else:
            text = as_text(target, strip=False)
            ids = tokenizer.encode_for_copying(text, item.copyable) if item.copyable else tokenizer.encode(text)
            if item.unseen:
                ids = [item.unseen.get(token.spelling, token.id) for token in tokenizer.locate(text)]
        if (room := self.fitting_length(item, len(ids))) < len(ids):
            raise TooLong(
                f"the target has {len(ids):,} tokens, and the decoder has positions for {room:,}. Shorten it."
            )
        return replace(item, target=[*ids, tokenizer.stop])

    def fitting_length(self, item: Item, length: int) -> int:
        """`length`, or as many tokens as the decoder has positions for beside this input and STOP."""
        room = self.max_target_length(source := self.source_length(item))
        if room is not None and room < 2:
            raise TooLong(f"the input takes {source:,} positions, and leaves the decoder none to write in. Shorten it.")
        return length if room is None else min(length, room - 1)

    def output_limit(self, item: Item, options: SearchOptions, facts: DataFacts, forced: int = 0) -> int:
        """The most tokens in this input's output. By default, `forced` tokens come on top of the usual limit."""
        usual = facts.output_limit(self.lengths(item)[0])
        if options.max_length_ratio is not None:
            usual = round(options.max_length_ratio * self.source_length(item)) + 5
        limit = self.fitting_length(item, options.max_length or max(usual + forced, options.min_length))
        if options.min_length > limit:
            raise CondgenError(f"min_length is {options.min_length}, and the decoder has room for {limit}. Lower it.")
        return limit

    def source_length(self, item: Item) -> int:
        return sum(source.length(arrays) for source, arrays in zip(self.sources.values(), item.sources, strict=False))

    def pairs(self, item: Item, example: Example) -> list[Item]:
        """The example's `item` with each of its references that the model can write."""
        pairs = []
        for reference in example.references:
            with at(example.place), suppress(Unwritable):
                pairs.append(self.with_target(item, reference))
        return pairs

    def spans(self, item: Item) -> Arrays:
        """What a grammar's spans are taken from: `tokens` [L], and `boundaries` [L], 1 at a word and 2 at the end."""
        tokens = self.tokenizer.locate(item.copyable)
        begins = [start > before for before, start in pairwise([-1, *(token.start for token in tokens)])]
        return {"tokens": np.array([*(token.id for token in tokens), 0]), "boundaries": np.array([*begins, 2])}

    def decode(self, item: Item, ids: Sequence[int]) -> str:
        if self.tokenizer.writes_records:
            return self.tokenizer.decode_record(ids, item.copyable, item.given)
        return self.tokenizer.decode(ids, {id: word for word, id in item.unseen.items()})

    def pieces(self, item: Item, ids: Sequence[int]) -> list[str]:
        """What each token adds to the decoded text. A character that several tokens spell goes to the last."""
        if self.tokenizer.writes_records:  # whose JSON does not grow from left to right
            written = (self.tokenizer.written(self.tokenizer.tokens[id], id) for id in ids)
            return [text.encode(errors="surrogateescape").decode(errors="replace") for text in written]
        text, ends = self.decode(item, ids), [0]
        for count in range(1, len(ids) + 1):
            ends.append(max(ends[-1], Prefix.similarity(text, self.decode(item, ids[:count]))))
        return [text[start:end] for start, end in pairwise(ends)]

    def lengths(self, item: Item) -> tuple[int, int]:
        """What the input and the target take of a batch."""
        sizes = (source.size(arrays) for source, arrays in zip(self.sources.values(), item.sources, strict=True))
        return sum(sizes), len(item.target)

    def perturb(self, item: Item, rng: np.random.Generator) -> Item:
        sources = []
        for source, arrays in zip(self.sources.values(), item.sources, strict=True):
            changed = source.perturb(arrays, rng)
            moves_slots = self.copies and source.size(changed) != source.size(arrays)
            sources.append(arrays if moves_slots else changed)
        tokenizer = self.tokenizer
        if item.slots:
            return Item(tuple(sources), *perturb_together(item.slots, list(item.target), tokenizer, self.size, rng))
        return Item(tuple(sources), item.slots, tokenizer.perturb(list(item.target), rng))

    def _featurize(self, example: Example) -> Item | CondgenError:
        arrays, slots, copyable = [], [], []
        unseen: dict[str, int] = {}
        try:
            with at(example.place):
                for featurizer, value in self.values(example):
                    arrays.append(featurizer.featurize(value))
                    if self.copies or self.tokenizer.writes_records:
                        copyable.append("".join(texts := featurizer.texts(value)).strip())
                    if self.copies:
                        slots.append(make_slots(texts, self.tokenizer, unseen, self.size))
        except CondgenError as error:
            return error
        except OSError as error:  # a featurizer that opens its file unguarded
            return CondgenError(f"{example.place}: {error}.")
        text = " ".join(copyable)
        given = example.given if isinstance(example, AdaptedExample) else example.source
        given = as_text(given) if text and isinstance(given, str) else text
        return Item(tuple(arrays), tuple(slots), (self.tokenizer.stop,), unseen, text, given)

    def _run_frozen(self, items: list[Item], keep: bool) -> list[Item]:
        for index, source in enumerate(self.sources.values()):
            if source.frozen:
                outputs = source.frozen([item.sources[index] for item in items], keep)
                items = [
                    replace(item, sources=(*item.sources[:index], arrays, *item.sources[index + 1 :]))
                    for item, arrays in zip(items, outputs, strict=True)
                ]
        return items


def source_values(example: Example, names: Sequence[str]) -> list[Any]:
    """The example's value for each of the task's sources."""
    if list(names) in ([], [""]):
        return [example.source] * len(names)
    source = example.source
    if isinstance(source, str) and source.count("\t") == len(names) - 1:
        return source.split("\t")
    if not isinstance(source, Mapping):
        raise CondgenError(f"this task has the sources {', '.join(names)}. Give a dict of them, or put tabs between.")
    return [pick(source, name) for name in names]


def located(value: Any, example: Example, featurizer: Featurizer) -> Any:
    """The value as the featurizer takes it: for one that reads files, a name becomes a path."""
    if featurizer.reads_files and isinstance(value, str | os.PathLike):
        folder, name = example.folder or Path(), os.fspath(value).strip()
        decomposed = folder / unicodedata.normalize("NFD", name)  # as macOS names files, while text is read as NFC
        return decomposed if not name.isascii() and os.access(decomposed, os.F_OK) else folder / name
    return value
