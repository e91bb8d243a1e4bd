"""One task's passage between raw examples and tensors: its sources and its target tokenizer together."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
import torch
from rapidfuzz.distance import Prefix

from condgen.data.copying import make_slots, perturb_together
from condgen.data.examples import Example, as_text
from condgen.data.featurizers import TextFeaturizer
from condgen.data.readers.reading import join_sources
from condgen.data.sources import Source, located, source_values
from condgen.errors import CondgenError, at
from condgen.interfaces.decoder import Targets
from condgen.interfaces.encoder import Slots
from condgen.interfaces.featurizer import Arrays, Features, pad_arrays
from condgen.interfaces.language_model import map_tensors
from condgen.interfaces.tokens import STOP

_AT_ONCE = 16  # sources in a pass through a frozen stage


@dataclass(frozen=True)
class Item:
    """One featurized input, with one target if there is any."""

    sources: tuple[Arrays, ...]
    slots: tuple[Arrays, ...] = ()
    """For each source, if the decoder copies."""
    target: Sequence[int] = (STOP,)
    unseen: Mapping[str, int] = field(default_factory=dict)
    """The ids of this input's words that the target vocabulary lacks."""


@dataclass(frozen=True)
class Batch:
    """Padded tensors for some examples of one task."""

    sources: tuple[Features, ...]
    slots: tuple[Slots, ...]
    targets: Targets
    shortlist: int | None = None
    """The search's setting."""

    def __len__(self) -> int:
        return len(self.targets.mask)

    def to(self, device: torch.device) -> "Batch":
        if device.type == "cuda":  # from pinned memory, the copy does not wait for the work before it
            return map_tensors(lambda tensor: tensor.pin_memory().to(device, non_blocking=True), self)
        return self if device.type == "cpu" else map_tensors(lambda tensor: tensor.to(device), self)


@dataclass(frozen=True)
class Codec:
    sources: Mapping[str, Source]
    target: TextFeaturizer
    start: int
    """The id of this task's START."""
    size: int
    """That of the decoder's vocabulary."""
    copies: bool

    @property
    def extensions(self) -> tuple[str, ...]:
        """Those of the files that a source may name."""
        return tuple(extension for source in self.sources.values() for extension in source.featurizer.extensions)

    def encode(self, examples: Sequence[Example]) -> list[Item]:
        """Each example's input, with an empty target."""
        items = []
        for result in self.try_encode(examples):
            if isinstance(result, CondgenError):
                raise result
            items.append(result)
        return items

    def try_encode(self, examples: Sequence[Example], *, keep: bool = False) -> Iterator[Item | CondgenError]:
        """As `encode`, with an error in place of each bad example. `keep` fills the frozen stages' cache."""
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for start in range(0, len(examples), _AT_ONCE):
                results = list(
                    (pool.map if self.extensions else map)(self._featurize, examples[start : start + _AT_ONCE])
                )
                items = iter(self._freeze([result for result in results if isinstance(result, Item)], keep))
                yield from (next(items) if isinstance(result, Item) else result for result in results)

    def vary(self, example: Example, target: str, rng: np.random.Generator) -> Example:
        """The pair to train on, for one of the example's references."""
        values = source_values(example, list(self.sources))
        for index, source in enumerate(self.sources.values()):
            values[index], target = source.featurizer.vary(values[index], target, rng)
        return replace(example, source=join_sources(list(self.sources), values), references=(target,))

    def with_target(self, item: Item, target: str | tuple[int, ...]) -> Item:
        """`item` with a target, given as text or as ids without STOP."""
        tokenizer = self.target.tokenizer
        if isinstance(target, tuple):
            ids = list(target)
            if not all(0 <= id < self.size + len(item.unseen) for id in ids):
                raise CondgenError("this Generation has tokens that the model lacks. Pass its text.")
        else:
            ids = tokenizer.encode(as_text(target))
            if item.unseen:
                ids = [item.unseen.get(token.spelling, token.id) for token in tokenizer.locate(as_text(target))]
        return replace(item, target=[*ids, STOP])

    def pairs(self, item: Item, example: Example) -> list[Item]:
        """The example's `item` with each of its references."""
        with at(example.place):
            return [self.with_target(item, reference) for reference in example.references]

    def decode(self, item: Item, ids: Sequence[int]) -> str:
        return self.target.tokenizer.decode(ids, {id: word for word, id in item.unseen.items()})

    def pieces(self, item: Item, ids: Sequence[int]) -> list[str]:
        """What each token adds to the decoded text. A character that several tokens spell goes to the last."""
        text, ends = self.decode(item, ids), [0]
        for count in range(1, len(ids) + 1):
            ends.append(max(ends[-1], Prefix.similarity(text, self.decode(item, ids[:count]))))
        return [text[start:end] for start, end in pairwise(ends)]

    def lengths(self, item: Item) -> tuple[int, int]:
        """The positions of the input and of the target."""
        sizes = (source.size(arrays) for source, arrays in zip(self.sources.values(), item.sources, strict=True))
        return sum(sizes), len(item.target)

    def perturb(self, item: Item, rng: np.random.Generator) -> Item:
        sources = []
        for source, arrays in zip(self.sources.values(), item.sources, strict=True):
            changed = source.perturb(arrays, rng)
            moves_slots = self.copies and source.size(changed) != source.size(arrays)
            sources.append(arrays if moves_slots else changed)
        tokenizer = self.target.tokenizer
        if item.slots:
            return Item(tuple(sources), *perturb_together(item.slots, list(item.target), tokenizer, self.size, rng))
        return Item(tuple(sources), item.slots, tokenizer.perturb(list(item.target), rng))

    def collate(self, items: Sequence[Item]) -> Batch:
        sources = zip(self.sources.values(), zip(*(item.sources for item in items), strict=True), strict=True)
        slots = map(pad_arrays, zip(*(item.slots for item in items), strict=True))
        return Batch(
            tuple(source.collate(arrays) for source, arrays in sources),
            tuple(Slots(part["tokens"], part["positions"]) for part in slots),
            self.collate_targets([item.target for item in items]),
        )

    def collate_targets(self, targets: Sequence[Sequence[int]]) -> Targets:
        padded = pad_arrays([{"tokens": np.array(target, np.int64)} for target in targets])
        outputs = padded["tokens"]
        inputs = torch.cat([torch.full_like(outputs[:, :1], self.start), outputs[:, :-1]], dim=1)
        return Targets(inputs * padded.mask, outputs, padded.mask)

    def _featurize(self, example: Example) -> Item | CondgenError:
        arrays, slots = [], []
        unseen: dict[str, int] = {}
        try:
            with at(example.place):
                for source, raw in zip(self.sources.values(), source_values(example, list(self.sources)), strict=True):
                    value = located(raw, example, source.featurizer)
                    arrays.append(source.featurizer.featurize(value))
                    if self.copies:
                        slots.append(
                            make_slots(source.featurizer.texts(value), self.target.tokenizer, unseen, self.size)
                        )
        except CondgenError as error:
            return error
        return Item(tuple(arrays), tuple(slots), unseen=unseen)

    def _freeze(self, items: list[Item], keep: bool) -> list[Item]:
        for index, source in enumerate(self.sources.values()):
            if source.frozen:
                outputs = source.frozen.apply([item.sources[index] for item in items], keep)
                items = [
                    replace(item, sources=(*item.sources[:index], arrays, *item.sources[index + 1 :]))
                    for item, arrays in zip(items, outputs, strict=True)
                ]
        return items
