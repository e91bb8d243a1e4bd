"""The lexicon behind a shortlist: IBM Model 1 (Brown et al., 1993) tells which target tokens an input could need."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from condgen.data.codec import Codec
from condgen.data.store import ItemStore
from condgen.errors import CondgenError

MAX_SHORTLIST = 100
_FREQUENT = 200  # tokens that every input may have
_MAX_LINKS = 10_000_000  # of source and target tokens; further pairs are not read
_ITERATIONS = 5


class Lexicon(nn.Module):
    """The likeliest translations of each token of a task's first source."""

    best: Tensor  # [source ids, MAX_SHORTLIST]: each one's likeliest target ids, and then 0
    frequent: Tensor

    def __init__(self, size: int) -> None:
        """`size` is that of the target vocabulary."""
        super().__init__()
        self.size = size
        for name in ("best", "frequent"):
            self.register_buffer(name, torch.empty(0, dtype=torch.int32))

    def fit(self, items: ItemStore, codec: Codec) -> None:
        sources, targets, probs, counts = translation_table(_token_pairs(items, token_array(codec)), self.size)
        order = np.lexsort((-probs, sources))
        sources, targets = sources[order], targets[order]
        rank = np.arange(len(order)) - np.searchsorted(sources, sources)
        best, kept = np.zeros((sources.max() + 1, MAX_SHORTLIST), np.int32), rank < MAX_SHORTLIST
        best[sources[kept], rank[kept]] = targets[kept]
        self.best = self.best.new_tensor(best)
        self.frequent = self.best.new_tensor(np.argsort(-counts, kind="stable")[:_FREQUENT])

    def forward(self, tokens: Tensor, mask: Tensor, translations: int) -> Tensor:
        """[B, V]: the frequent tokens, and as many `translations` of each source token of [B, S]."""
        known = mask & (tokens < len(self.best))
        listed = (self.best[tokens * known, :translations] * known.unsqueeze(-1)).flatten(1)
        chosen = torch.cat([listed, self.frequent.expand(len(tokens), -1)], dim=1).long()
        return mask.new_zeros(len(tokens), self.size).scatter_(1, chosen, True)


def token_array(codec: Codec) -> str:
    """The name of the first source's array of token ids."""
    return next((source.featurizer.token_array for source in codec.sources.values()), "")


def _token_pairs(items: ItemStore, name: str) -> Iterator[tuple[Sequence[int], Sequence[int]]]:
    for item in map(items.__getitem__, np.random.default_rng(0).permutation(len(items)).tolist()):
        if not item.sources or name not in item.sources[0]:
            raise CondgenError("lexicon needs a source whose featurizer gives token ids, as its 'token_array' says.")
        yield item.sources[0][name].tolist(), item.target


def translation_table(pairs: Iterable[tuple[Sequence[int], Sequence[int]]], size: int) -> tuple[np.ndarray, ...]:
    """Each source and target id that meet, with p(target | source); and the targets' counts.

    The token that ends every source plays the part of the empty word.
    """
    keys, widths, counts, links = [], [], np.zeros(size), 0
    for source, target in pairs:
        ids = np.array([id for id in target if id < size], np.int64)
        keys.append((np.asarray(source, np.int64) * size + ids[:, None]).ravel())
        widths += [len(source)] * len(ids)
        np.add.at(counts, ids, 1)
        if (links := links + len(keys[-1])) > _MAX_LINKS:
            break
    distinct, index = np.unique(np.concatenate(keys), return_inverse=True)
    sources, probs, starts = distinct // size, np.ones(len(distinct)), np.cumsum(widths) - widths
    for _ in range(_ITERATIONS):
        posteriors = probs[index]
        posteriors /= np.add.reduceat(posteriors, starts).repeat(widths)  # who is responsible for each target token
        probs[:] = np.bincount(index, posteriors)
        probs /= np.bincount(sources, probs)[sources]
    return sources, distinct % size, probs, counts
