"""The hypotheses of a batch of inputs: those that are still growing, and those that have ended."""

from bisect import insort
from dataclasses import dataclass

import torch
from torch import Tensor

from condgen.interfaces.language_model import Survivors
from condgen.interfaces.tokens import STOP


@dataclass(frozen=True)
class Hypothesis:
    tokens: tuple[int, ...]  # without STOP
    log_prob: float  # the model's own, with STOP
    score: float
    finished: bool
    slot: int = 0  # its place in the beam when it ended


@dataclass(frozen=True)
class Extensions:
    """The next tokens that were chosen, all [B, K]."""

    parents: Tensor
    tokens: Tensor
    totals: Tensor  # −∞ in an empty place

    @classmethod
    def at(cls, index: Tensor, totals: Tensor, size: int) -> "Extensions":
        """From indices into [B, K · size]."""
        return cls(index // size, index % size, totals)


class Beams:
    """Row b of the tensors belongs to the input `inputs[b]`. Inputs that are done are dropped."""

    def __init__(self, limits: list[int], length_penalty: float, like: Tensor) -> None:
        self.limits, self.length_penalty = limits, length_penalty
        self.ended: list[list[Hypothesis]] = [[] for _ in limits]  # for every input, best first
        self.inputs = list(range(len(limits)))
        self.tokens = like.new_zeros(len(limits), 1, 0, dtype=torch.long)  # [B, K, T]
        self.log_probs = like.new_zeros(len(limits), 1)  # [B, K]
        self.totals = like.new_zeros(len(limits), 1)  # the same, under the rules; −∞ in an empty place

    @property
    def length(self) -> int:
        return self.tokens.size(2)

    @property
    def last_tokens(self) -> Tensor:
        return self.tokens[:, :, -1]

    def score(self, total: float, length: int) -> float:
        return total / length**self.length_penalty

    def end_at_limit(self, log_probs: Tensor, scores: Tensor, bonus: Tensor | None) -> None:
        """Hypotheses that may not grow take STOP. They count as finished only if it was their own choice."""
        rows = [self.limits[input] == self.length for input in self.inputs]
        if any(rows):
            full = torch.tensor(rows, device=scores.device)[:, None]
            totals = self.totals + scores[..., STOP]
            # A model may give STOP no chance at all. Its output is still returned, unless a rule forbids it.
            allowed = (totals > -torch.inf) | ((self.totals > -torch.inf) & log_probs[..., STOP].isneginf())
            ended = self.log_probs + log_probs[..., STOP]
            self._end(full & allowed, self.tokens, ended, totals, bonus, scores.argmax(-1) == STOP)
            self.totals = self.totals.masked_fill(full, -torch.inf)

    def extend(self, chosen: Extensions, log_probs: Tensor, bonus: Tensor | None) -> None:
        """`bonus` [B, K] is added to the score of a hypothesis that ends now."""
        rows, parents = torch.arange(len(self.inputs), device=log_probs.device)[:, None], chosen.parents
        history = self.tokens[rows, parents]
        self.log_probs = self.log_probs[rows, parents] + log_probs[rows, parents, chosen.tokens]
        stopped = (chosen.tokens == STOP) & (chosen.totals > -torch.inf)
        if stopped.any():
            self._end(
                stopped,
                history,
                self.log_probs,
                chosen.totals,
                None if bonus is None else bonus[rows, parents],
                stopped,
            )
        self.tokens = torch.cat([history, chosen.tokens.unsqueeze(-1)], dim=-1)
        self.totals = chosen.totals.masked_fill(stopped, -torch.inf)

    def keep(self, rows: list[int], parents: Tensor) -> Survivors | None:
        """Goes on with only these rows. None if there are none."""
        if len(rows) == len(self.inputs):
            return Survivors(parents)
        if not rows:
            return None
        kept = torch.tensor(rows, device=parents.device)
        self.inputs = [self.inputs[row] for row in rows]
        self.tokens, self.log_probs, self.totals = self.tokens[kept], self.log_probs[kept], self.totals[kept]
        return Survivors(parents[kept], kept)

    def _end(
        self, which: Tensor, tokens: Tensor, log_probs: Tensor, totals: Tensor, bonus: Tensor | None, finished: Tensor
    ) -> None:
        places = which.nonzero(as_tuple=True)
        bonus = torch.zeros_like(totals) if bonus is None else bonus
        columns = [*places, *(values[places] for values in (tokens, log_probs, totals, bonus, finished))]
        for row, slot, ids, log_prob, total, extra, done in zip(*(column.tolist() for column in columns), strict=True):
            hypothesis = Hypothesis(tuple(ids), log_prob, self.score(total, len(ids) + 1) + extra, done, slot)
            insort(self.ended[self.inputs[row]], hypothesis, key=lambda ended: -ended.score)
