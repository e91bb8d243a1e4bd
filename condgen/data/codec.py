"""One task's passage between raw examples and tensors: its featurizers and its target tokenizer together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from condgen.data.examples import Example
from condgen.data.featurizers import TextFeaturizer
from condgen.data.fields import pick
from condgen.errors import CondgenError, at
from condgen.interfaces.decoder import Targets
from condgen.interfaces.featurizer import Arrays, Features, Featurizer
from condgen.interfaces.language_model import map_tensors
from condgen.interfaces.tokens import STOP


@dataclass(frozen=True)
class Item:
    """One featurized source, with one target if there is any."""

    sources: tuple[Arrays, ...]
    target: Arrays


@dataclass(frozen=True)
class Batch:
    sources: tuple[Features, ...]
    targets: Targets

    def __len__(self) -> int:
        return len(self.targets.mask)

    def to(self, device: torch.device) -> "Batch":
        return self if device.type == "cpu" else map_tensors(lambda tensor: tensor.to(device), self)


@dataclass(frozen=True)
class Codec:
    featurizers: Mapping[str, Featurizer]
    """By the name of the source."""
    target: TextFeaturizer
    start: int
    """The id of this task's START."""

    def encode(self, example: Example) -> Item:
        """The example's source, with an empty target."""
        with at(example.place):
            values = source_values(example, list(self.featurizers))
            sources = [f.featurize(value) for f, value in zip(self.featurizers.values(), values, strict=True)]
        return Item(tuple(sources), {"tokens": np.array([STOP], np.int32)})

    def with_target(self, item: Item, target: str | tuple[int, ...]) -> Item:
        """`item` with a target, given as text or as ids without STOP."""
        if not isinstance(target, tuple):
            return replace(item, target=self.target.featurize(target))
        return replace(item, target={"tokens": np.array([*target, STOP], np.int32)})

    def pairs(self, example: Example) -> list[Item]:
        """An item for each of the example's references."""
        item = self.encode(example)
        with at(example.place):
            return [self.with_target(item, reference) for reference in example.references]

    def decode(self, item: Item, ids: Sequence[int]) -> str:
        return self.target.tokenizer.decode(ids)

    def lengths(self, item: Item) -> tuple[int, int]:
        """The positions of the source and of the target."""
        sizes = (f.size(arrays) for f, arrays in zip(self.featurizers.values(), item.sources, strict=True))
        return sum(sizes), len(item.target["tokens"])

    def perturb(self, item: Item, rng: np.random.Generator) -> Item:
        sources = (f.perturb(arrays, rng) for f, arrays in zip(self.featurizers.values(), item.sources, strict=True))
        return replace(item, sources=tuple(sources), target=self.target.perturb(item.target, rng))

    def collate(self, items: Sequence[Item]) -> Batch:
        sources = tuple(
            featurizer.collate([item.sources[index] for item in items])
            for index, featurizer in enumerate(self.featurizers.values())
        )
        target = self.target.collate([item.target for item in items])
        outputs = target["tokens"]
        inputs = torch.cat([torch.full_like(outputs[:, :1], self.start), outputs[:, :-1]], dim=1)
        return Batch(sources, Targets(inputs * target.mask, outputs, target.mask))


def source_values(example: Example, names: Sequence[str]) -> list[Any]:
    """The example's value for each of the task's sources."""
    if list(names) in ([], [""]):
        return [example.source] * len(names)
    source = example.source
    if isinstance(source, str) and source.count("\t") == len(names) - 1:
        return source.split("\t")
    if isinstance(source, str) and not source.strip():
        return [""] * len(names)
    if not isinstance(source, Mapping):
        raise CondgenError(f"this task has the sources {', '.join(names)}. Give a dict of them, or put tabs between.")
    return [pick(source, name) for name in names]
