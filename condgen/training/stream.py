"""The endless sequence of one task's training batches. A position in it is two numbers, so it can resume."""

import zlib
from dataclasses import dataclass

import numpy as np

from condgen.data.batching import Indices, lazy_generator, plan_batches
from condgen.data.corpus import Corpus
from condgen.model.task import Batch, Task


@dataclass
class Position:
    epoch: int = 0
    batch: int = 0
    pairs: int = 0  # drawn in all


class BatchStream:
    def __init__(self, task: Task, corpus: Corpus, tokens: int, seed: int) -> None:
        self.task, self.corpus, self.tokens = task, corpus, tokens
        self._seed = (seed, zlib.crc32(task.name.encode()))
        self.seek(Position())

    def __len__(self) -> int:
        """The batches in an epoch."""
        return len(self._plan)

    @property
    def epochs(self) -> float:
        return self.position.pairs / len(self.corpus.items)

    def seek(self, position: Position) -> None:
        self.position = position
        rng = np.random.default_rng((*self._seed, position.epoch))
        self._plan = plan_batches(self.corpus.lengths, self.tokens, rng=rng)

    def draw(self) -> Indices:
        """The pairs of the next update."""
        if self.position.batch == len(self._plan):
            self.seek(Position(self.position.epoch + 1, 0, self.position.pairs))
        indices = self._plan[self.position.batch]
        self.position.batch += 1
        self.position.pairs += len(indices)
        return indices

    def batch(self, indices: Indices) -> Batch:
        """Some of the pairs last drawn, augmented, on the task's device."""
        seed, items = (*self._seed, self.position.epoch), self.corpus.items
        perturbed = [self.task.codec.perturb(items[i], lazy_generator(*seed, i + 1)) for i in indices.tolist()]
        return self.task.collate(perturbed)
