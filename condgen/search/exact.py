"""The provably most probable outputs of one input, by branch and bound."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from condgen.config.search import SearchOptions
from condgen.interfaces.language_model import ConditionalLM
from condgen.interfaces.tokens import STOP
from condgen.search.beam import search
from condgen.search.beams import Beams, Extensions, Hypothesis
from condgen.search.rules import Rule
from condgen.search.selection import Selection, best_extensions

_SLACK = 1e-4  # for rounding, which differs with the number of hypotheses


def exact_search(
    lm: ConditionalLM, input: Any, limit: int, options: SearchOptions, known: list[Hypothesis], rules: Sequence[Rule]
) -> tuple[list[Hypothesis], bool]:
    """The best outputs, and whether that was proved. `known` outputs, as from a beam, give the first bound."""
    bounded = _Bounded(options, known)
    return search(lm, input, [limit], bounded, rules)[0], bounded.proved


class _Bounded(Selection):
    """A prefix is never more probable for growing, so only those that beat the best known output need to."""

    def __init__(self, options: SearchOptions, known: list[Hypothesis]) -> None:
        super().__init__(options.max_nodes, options.wanted, 0.0)
        self.nodes, self.known, self.proved = options.max_nodes, known, True

    def choose(self, scores: Tensor, beams: Beams) -> Extensions:
        best = self.results(beams.ended[0])
        bound = best[-1].score - _SLACK if len(best) == self.wanted else -math.inf
        stopping = (beams.totals + scores[..., STOP]).topk(min(self.wanted, scores.size(1)))
        scores = scores.index_fill(2, torch.tensor([STOP], device=scores.device), -torch.inf)
        count = int((scores > bound - beams.totals.unsqueeze(-1)).sum())
        self.proved &= count <= self.nodes
        count = min(count, self.nodes)
        self.nodes -= count
        growing = best_extensions(scores, beams.totals, max(count, 1))
        return Extensions(
            torch.cat([growing.parents[:, :count], stopping.indices], 1),
            torch.cat([growing.tokens[:, :count], torch.full_like(stopping.indices, STOP)], 1),
            torch.cat([growing.totals[:, :count], stopping.values], 1),
        )

    def can_improve(self, beams: Beams, input: int, leader: float) -> bool:
        return leader > -math.inf

    def results(self, ended: list[Hypothesis]) -> list[Hypothesis]:
        distinct = {hypothesis.tokens: hypothesis for hypothesis in (*ended[: self.wanted], *self.known)}
        return sorted(distinct.values(), key=lambda hypothesis: -hypothesis.score)[: self.wanted]
