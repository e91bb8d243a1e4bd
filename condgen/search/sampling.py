"""Draws outputs at random."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from condgen.config.search import SearchOptions
from condgen.search.beams import Beams, Extensions, Hypothesis
from condgen.search.selection import Selection


class Sampling(Selection):
    """Each place of the beam holds one sample. An input draws from its own generator, whatever its batch."""

    def __init__(self, options: SearchOptions, generators: Sequence[np.random.Generator]) -> None:
        super().__init__(options.wanted, options.wanted, options.length_penalty)
        self.options, self.generators = options, generators

    def choose(self, scores: Tensor, beams: Beams) -> Extensions:
        rows, width, size = scores.shape
        draws = np.stack([self.generators[input].random(self.width) for input in beams.inputs])
        bounds = self._weights(scores).cpu().double().cumsum(-1)
        points = (1 - torch.from_numpy(draws)).view(rows, width, -1) * bounds[..., -1:]
        tokens = torch.searchsorted(bounds, points).clamp(max=size - 1).flatten(1).to(scores.device)
        parents = torch.arange(self.width, device=scores.device).expand(rows, -1) % width
        return Extensions(
            parents, tokens, beams.totals.gather(1, parents) + scores.flatten(1).gather(1, parents * size + tokens)
        )

    def can_improve(self, beams: Beams, input: int, leader: float) -> bool:
        return leader > -math.inf

    def results(self, ended: list[Hypothesis]) -> list[Hypothesis]:
        """In the order drawn: the first is then a fair sample, and not the best of several."""
        return sorted(ended, key=lambda hypothesis: hypothesis.slot)

    def _weights(self, scores: Tensor) -> Tensor:
        options = self.options
        weights = ((scores - scores.amax(-1, keepdim=True)) / options.temperature).exp().nan_to_num(0)
        if options.top_k is None and options.top_p == 1:
            return weights
        ranked, order = weights.topk(min(options.top_k or scores.size(2), scores.size(2)))
        before = ranked.cumsum(-1) - ranked
        kept = ranked.masked_fill(before >= options.top_p * ranked.sum(-1, keepdim=True), 0)
        return torch.zeros_like(weights).scatter(2, order, kept)
