"""The log-linear model."""

from collections.abc import Iterable
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

import condgen
from condgen_baselines.window import Ngrams, WindowDecoder, count_trigrams

_SCALE = 8  # a rare feature gets few updates, so each must count for more


class _Template(Ngrams):
    """One kind of indicator feature, with a weight for each pair of it that the training data holds."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.weight = nn.Parameter(torch.empty(0))


class LogLinear(WindowDecoder):
    """p(y) ∝ exp(w · φ(y₋₂, y₋₁, y)), with indicators for y, (y₋₁, y), (y₋₂, y) and (y₋₂, y₋₁, y)."""

    class Options(condgen.Decoder.Options):
        min_count: PositiveInt = 2
        """How often a pair or a triple must occur in training to have a feature."""

    banned: Tensor

    def __init__(self, options: Options, vocabulary: condgen.Vocabulary) -> None:
        super().__init__(window=2)
        self.size, self.min_count = vocabulary.size, options.min_count
        self.bias = nn.Parameter(torch.zeros(vocabulary.size))
        self.bigrams, self.skips, self.trigrams = (_Template(vocabulary.size) for _ in range(3))
        self.register_buffer("banned", torch.tensor(vocabulary.banned), persistent=False)

    def fit(self, targets: Iterable[condgen.Targets]) -> None:
        grams, counts = count_trigrams(targets, self.size)
        for template, contexts in self._templates(grams[:, :2]):
            template.weight.data = self.bias.new_zeros(
                len(template.fill(contexts, grams[:, 2], counts, self.min_count))
            )
        self.bias.data = grams[:, 2].bincount(minlength=self.size).log1p().to(self.bias.dtype)

    def predict(self, prepared: Any, contexts: Tensor) -> Tensor:
        flat = contexts.flatten(0, 1)
        scores = self.bias.index_fill(0, self.banned, -torch.inf).repeat(len(flat))
        for template, context in self._templates(flat):
            rows, tokens, index = template.following(context)
            scores.index_add_(0, rows * self.size + tokens, template.weight.index_select(0, index), alpha=_SCALE)
        return scores.view(*contexts.shape[:2], self.size).log_softmax(-1)

    def _templates(self, contexts: Tensor) -> list[tuple[_Template, Tensor]]:
        before, last = contexts.T
        return [(self.bigrams, last), (self.skips, before), (self.trigrams, before * self.size + last)]
