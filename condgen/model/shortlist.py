"""IBM Model 1 (Brown et al., 1993), to tell which target tokens an input could need."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

MAX_SHORTLIST = 100
_FREQUENT = 200  # tokens that every input may have
_MAX_LINKS = 10_000_000  # of source and target tokens; further pairs are not read
_ITERATIONS = 5


class Lexicon(nn.Module):
    best: Tensor  # [source ids, MAX_SHORTLIST]: each one's likeliest target ids, and then 0
    frequent: Tensor

    def __init__(self, size: int) -> None:
        """`size` is that of the target vocabulary."""
        super().__init__()
        self.size = size
        for name in ("best", "frequent"):
            self.register_buffer(name, torch.empty(0, dtype=torch.int32))

    def fit(self, pairs: Iterable[tuple[Sequence[int], Sequence[int]]]) -> None:
        sources, targets, odds, counts = translation_table(pairs, self.size)
        order = np.lexsort((-odds, sources))
        sources, targets = sources[order], targets[order]
        rank = np.arange(len(order)) - np.searchsorted(sources, sources)
        best, kept = np.zeros((sources.max() + 1, MAX_SHORTLIST), np.int32), rank < MAX_SHORTLIST
        best[sources[kept], rank[kept]] = targets[kept]
        self.best = self.best.new_tensor(best)
        self.frequent = self.best.new_tensor(np.argsort(-counts, kind="stable")[:_FREQUENT])

    def forward(self, tokens: Tensor, mask: Tensor, each: int) -> Tensor:
        """[B, V]: the frequent tokens, and `each` translations of every source token of [B, S]."""
        known = mask & (tokens < len(self.best))
        listed = (self.best[tokens * known, :each] * known.unsqueeze(-1)).flatten(1)
        chosen = torch.cat([listed, self.frequent.expand(len(tokens), -1)], dim=1).long()
        return mask.new_zeros(len(tokens), self.size).scatter_(1, chosen, True)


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
    sources, odds, starts = distinct // size, np.ones(len(distinct)), np.cumsum(widths) - widths
    for _ in range(_ITERATIONS):
        shares = odds[index]
        shares /= np.add.reduceat(shares, starts).repeat(widths)  # who is responsible for each target token
        odds[:] = np.bincount(index, shares)
        odds /= np.bincount(sources, odds)[sources]
    return sources, distinct % size, odds, counts
