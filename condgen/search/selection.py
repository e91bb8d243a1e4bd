"""Chooses the hypotheses that survive a step. Beam search keeps the best; greedy search is a beam of one."""

import math

import torch
from torch import Tensor

from condgen.search.beams import Beams, Extensions, Hypothesis

_BLOCK = 64


class Selection:
    """Keeps the `width` most probable extensions, to find `wanted` outputs."""

    def __init__(self, width: int, wanted: int, length_penalty: float) -> None:
        self.width, self.wanted, self.length_penalty = width, wanted, length_penalty

    def choose(self, scores: Tensor, beams: Beams) -> Extensions:
        """From the next tokens' `scores` [B, K, V]."""
        return best_extensions(scores, beams.totals, self.width)

    def open_rows(self, beams: Beams) -> list[int]:
        """The rows whose search must go on."""
        leaders = beams.totals.amax(1).tolist()
        return [row for row, input in enumerate(beams.inputs) if self.can_improve(beams, input, leaders[row])]

    def can_improve(self, beams: Beams, input: int, leader: float) -> bool:
        """Whether the most probable live hypothesis might yet be among the outputs.

        Its score is at most what it would be if it grew to the limit at no cost. That bound is exact but
        loose, so once a whole beam of hypotheses has ended, its present length is used instead.
        """
        ended = beams.ended[input]
        bar = ended[self.wanted - 1].score if len(ended) >= self.wanted else -math.inf
        return beams.score(leader, beams.limits[input] + 1 if len(ended) < self.width else beams.length) > bar

    def results(self, ended: list[Hypothesis]) -> list[Hypothesis]:
        return ended[: self.wanted]


def best_extensions(scores: Tensor, totals: Tensor, count: int) -> Extensions:
    """The `count` highest of totals [B, K] + scores [B, K, V], best first.

    They all lie in the `count` blocks of the vocabulary with the highest maxima, and maxima are cheap to find.
    """
    _, width, size = scores.shape
    blocks = size // _BLOCK
    if blocks < 2 * count:
        best, index = (totals.unsqueeze(-1) + scores).flatten(1).topk(min(count, width * size))
        return Extensions.at(index, best, size)
    whole = scores[..., : blocks * _BLOCK].unflatten(2, (blocks, _BLOCK))
    rest = [scores[..., blocks * _BLOCK :].amax(-1, keepdim=True)] if size % _BLOCK else []
    maxima = torch.cat([whole.amax(-1), *rest], dim=-1) + totals.unsqueeze(-1)
    chosen = maxima.flatten(1).topk(count, sorted=False).indices.unsqueeze(-1)  # [B, count, 1]
    parents = chosen // maxima.size(2)
    tokens = chosen % maxima.size(2) * _BLOCK + torch.arange(_BLOCK, device=scores.device)  # [B, count, block]
    index = (parents * size + tokens.clamp(max=size - 1)).flatten(1)
    values = scores.flatten(1).gather(1, index).view_as(tokens) + totals.gather(1, parents.squeeze(-1)).unsqueeze(-1)
    best, place = values.masked_fill(tokens >= size, -torch.inf).flatten(1).topk(count)
    return Extensions.at(index.gather(1, place), best, size)
