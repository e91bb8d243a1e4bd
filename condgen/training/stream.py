"""The endless sequence of one task's training batches. A position in it is two numbers, so it can resume."""

import zlib
from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from condgen.data.batching import Indices, lazy_generator, plan_batches
from condgen.data.corpus import Corpus
from condgen.data.examples import Example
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
        self._ends = list(accumulate(count for _, count in corpus.parts))
        self.seek(Position())

    def __len__(self) -> int:
        """The batches in an epoch."""
        return len(self._plan)

    @property
    def epochs(self) -> float:
        return self.position.pairs / self.corpus.epoch_size

    @property
    def repeats(self) -> float:
        """How often a pair has been seen: the epochs, or fewer where each draws from more variants than it holds."""
        return self.epochs * (sum(self.corpus.given) / len(self.corpus.items))

    def seek(self, position: Position) -> None:
        self.position = position
        rng = np.random.default_rng((*self._seed, position.epoch))
        pairs = self._epoch(rng)
        self._plan = [pairs[batch] for batch in plan_batches(self.corpus.lengths[pairs], self.tokens, rng=rng)]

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
        codec, parts = self.task.codec, (self.corpus.parts[bisect_right(self._ends, i)][0] for i in indices.tolist())
        return self.task.collate(
            perturbed, [codec.back_translated_start if p.sources_from else codec.start for p in parts]
        )

    def examples(self, indices: Indices) -> list[Example]:
        """Those of some pairs, if the corpus keeps them."""
        examples, items, codec = self.corpus.examples, self.corpus.items, self.task.codec
        if not examples:
            return []
        return [codec.attach(examples[i], items[i]) if codec.reads_files else examples[i] for i in indices.tolist()]

    def _epoch(self, rng: np.random.Generator) -> Indices:
        """Each part's pairs, as many times as its weight says. For a fraction, they are drawn anew in each epoch."""
        chosen = []
        for (_, count), size, end in zip(self.corpus.parts, self.corpus.epoch_sizes, self._ends, strict=True):
            whole, rest = divmod(size, count)
            chosen += [np.arange(end - count, end)] * whole
            chosen += [end - count + rng.choice(count, rest, replace=False)] if rest else []
        return np.concatenate(chosen)
