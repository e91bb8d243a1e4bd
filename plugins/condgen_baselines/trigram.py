"""The trigram model."""

from collections.abc import Iterable
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

import condgen
from condgen_baselines.window import Ngrams, WindowDecoder, count_trigrams


class _Counts(Ngrams):
    counts: Tensor

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.register_buffer("counts", torch.empty(0, dtype=torch.long))


class Trigram(WindowDecoder):
    """Interpolated Kneser-Ney: q(y | u) = (max(c(u, y) − d, 0) + d · N(u) · q(y | u′)) / c(u).

    u′ is u without its oldest token, and N(u) counts the distinct tokens after u. Below the top order, c counts
    the distinct tokens that precede an n-gram. The lowest order falls back on the uniform distribution.
    """

    class Options(condgen.Decoder.Options):
        discount: float = Field(default=0.75, gt=0, le=1)
        """What is taken off each count."""

    uniform: Tensor

    def __init__(self, options: Options, vocabulary: condgen.Vocabulary) -> None:
        super().__init__(window=2)
        self.size, self.discount = vocabulary.size, options.discount
        self.unigrams, self.bigrams, self.trigrams = (_Counts(vocabulary.size) for _ in range(3))
        allowed = torch.ones(vocabulary.size).index_fill(0, torch.tensor(vocabulary.banned), 0)
        self.register_buffer("uniform", allowed / allowed.sum(), persistent=False)

    def fit(self, targets: Iterable[condgen.Targets]) -> None:
        unigrams, bigrams, trigrams = self.unigrams, self.bigrams, self.trigrams
        grams, counts = count_trigrams(targets, self.size)
        before, last, token = grams.T
        trigrams.counts = trigrams.fill(before * self.size + last, token, counts)
        bigrams.counts = bigrams.fill(last, token, torch.ones_like(counts))
        token = bigrams.keys % self.size
        unigrams.counts = unigrams.fill(torch.zeros_like(token), token, torch.ones_like(token))

    def predict(self, prepared: Any, contexts: Tensor) -> Tensor:
        before, last = contexts.flatten(0, 1).T
        q = self._interpolate(self.unigrams, last.new_zeros(1), self.uniform)
        q = self._interpolate(self.bigrams, last, q)
        return self._interpolate(self.trigrams, before * self.size + last, q).log().unflatten(0, contexts.shape[:2])

    def _interpolate(self, order: _Counts, contexts: Tensor, lower: Tensor) -> Tensor:
        rows, tokens, index = order.following(contexts)
        counts = order.counts[index].to(lower.dtype)
        totals = lower.new_zeros(len(contexts)).index_add_(0, rows, counts)
        freed = torch.where(totals > 0, self.discount * rows.bincount(minlength=len(contexts)) / totals, 1)
        return (freed[:, None] * lower).index_put_(
            (rows, tokens), (counts - self.discount) / totals[rows], accumulate=True
        )
