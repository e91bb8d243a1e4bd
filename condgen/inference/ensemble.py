"""The tasks that write an output together: the model's own, any ensemble, and any language model to fuse."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch

from condgen.data.codec import Item
from condgen.data.examples import Example
from condgen.errors import CondgenError
from condgen.interfaces.language_model import ConditionalLM
from condgen.model.task import Task
from condgen.nn._cpu.products import Prepared
from condgen.search.mixtures import Ensemble, Fusion, WithinVocabulary

_LAST_PREPARED: WeakKeyDictionary[Task, tuple[object, Prepared]] = WeakKeyDictionary()


class Panel:
    def __init__(self, task: Task, others: Sequence[Task], fused: Task | None, weight: float) -> None:
        self.tasks = [task, *others, *([fused] if fused else [])]
        self._members, tokens = 1 + len(others), task.codec.target.tokenizer.tokens
        if any(other.codec.target.tokenizer.tokens != tokens for other in self.tasks):
            raise CondgenError(
                "These models have different target vocabularies, so their probabilities cannot be combined. "
                "Train them on the same targets, or start one decoder 'from' the other."
            )
        if fused and fused.encoders:
            raise CondgenError("fusion takes a model with 'encoder: none'. For one that reads the input, use ensemble.")
        self._copies_words = any(_copies_words(member) for member in self.tasks[: self._members])
        if self._copies_words and not (
            _copies_words(task) and all(other.codec.size == task.codec.size for other in others)
        ):
            raise CondgenError(
                "To ensemble a model that copies whole words, put it first; and all must have as many tasks."
            )
        members: list[ConditionalLM] = [
            each if each.codec.copies else WithinVocabulary(each, len(tokens)) for each in self.tasks
        ]
        self.lm: ConditionalLM = Ensemble(members[: self._members]) if others else task
        if fused:
            self.lm = Fusion(self.lm, members[-1], weight, len(tokens))

    def prepared(self, precision: str) -> Prepared:
        """The weights as laid out for the last search, unless they have changed since."""
        weights = [weight.detach() for task in self.tasks for weight in task.parameters()]
        stamp = (
            precision,
            [(weight.data_ptr(), weight._version) for weight in weights],
            torch.stack([w.sum() for w in weights] or [torch.zeros(())]).tolist(),
        )
        if _LAST_PREPARED.get(self.tasks[0], (None,))[0] != stamp:
            _LAST_PREPARED[self.tasks[0]] = stamp, Prepared(int8=precision == "int8")
        return _LAST_PREPARED[self.tasks[0]][1]

    def encode(self, examples: Sequence[Example]) -> list[tuple[Item, ...]]:
        """Each example as every task reads it."""
        items = list(zip(*(task.codec.encode(examples) for task in self.tasks), strict=True))
        for example, (first, *others) in zip(examples, items, strict=True):
            if any(other.unseen and other.unseen != first.unseen for other in others):
                raise CondgenError(
                    f"{example.place}: the models find different words to copy, so they cannot be ensembled."
                )
        return items

    def collate(self, items: Sequence[tuple[Item, ...]], shortlist: int | None) -> Any:
        """The inputs of `lm`."""
        batches = [task.collate(own) for task, own in zip(self.tasks, zip(*items, strict=True), strict=True)]
        batches[0] = replace(batches[0], shortlist=shortlist)
        members = batches[: self._members] if self._members > 1 else batches[0]
        return members if len(batches) == self._members else [members, batches[-1]]


def _copies_words(task: Task) -> bool:
    return task.codec.copies and not task.codec.target.tokenizer.lossless
