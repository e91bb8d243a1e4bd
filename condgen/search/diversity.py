"""Keeps hypotheses that differ from one another, by maximal marginal relevance."""

import math

import torch
from torch import Tensor

from condgen.config.search import SearchOptions
from condgen.search.beams import Beams, Extensions, Hypothesis
from condgen.search.selection import Selection


class Diverse(Selection):
    """Survivors are chosen in turn. Each loses `diversity` for every token it shares with the nearest one before."""

    def __init__(self, options: SearchOptions) -> None:
        super().__init__(options.beam, options.beam, options.length_penalty)
        self.diversity, self.listed = options.diversity, options.wanted

    def choose(self, scores: Tensor, beams: Beams) -> Extensions:
        own, tokens = scores.topk(min(self.width, scores.size(2)))  # the best few of every hypothesis
        totals, each = (beams.totals.unsqueeze(-1) + own).flatten(1), tokens.size(2)
        texts = torch.cat([beams.tokens.repeat_interleave(each, 1), tokens.flatten(1).unsqueeze(-1)], -1)  # [B, C, T]
        rows, left, shared, picks = torch.arange(len(texts)), totals.clone(), torch.zeros_like(totals), []
        for _ in range(min(self.width, totals.size(1))):
            pick = (left - self.diversity * shared).argmax(1)
            picks.append((pick // each, texts[rows, pick, -1], left[rows, pick]))
            left[rows, pick] = -torch.inf
            used = torch.zeros_like(scores[:, 0], dtype=torch.bool).scatter(1, texts[rows, pick], True)  # [B, V]
            shared = shared.maximum(used.gather(1, texts.flatten(1)).view_as(texts).sum(-1))
        return Extensions(*(torch.stack(column, 1) for column in zip(*picks, strict=True)))

    def results(self, ended: list[Hypothesis]) -> list[Hypothesis]:
        left = dict.fromkeys(ended, 0)
        chosen: list[Hypothesis] = []

        def worth(hypothesis: Hypothesis) -> float:
            return hypothesis.score - self.diversity * left[hypothesis] / math.pow(
                len(hypothesis.tokens) + 1, self.length_penalty
            )

        while left and len(chosen) < self.listed:
            chosen.append(max(left, key=worth))
            del left[chosen[-1]]
            used = set(chosen[-1].tokens)
            left = {other: max(shared, sum(token in used for token in other.tokens)) for other, shared in left.items()}
        return chosen
