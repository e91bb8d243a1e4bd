"""Batched beam search. Greedy search is a beam of one."""

import math
from bisect import insort
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from condgen.config.schema import SearchOptions
from condgen.interfaces.language_model import ConditionalLM, Survivors
from condgen.interfaces.tokens import STOP
from condgen.search.rules import block_repeats


@dataclass(frozen=True)
class Hypothesis:
    tokens: tuple[int, ...]  # without STOP
    log_prob: float  # with STOP
    score: float
    finished: bool


def beam_search(lm: ConditionalLM, inputs: Any, limits: list[int], options: SearchOptions) -> list[list[Hypothesis]]:
    """The best hypotheses for each input, best first, with at most `limits[i]` tokens for input i."""
    step = lm.start(inputs)
    beams = _Beams(limits, options, step.log_probs.device)
    while survivors := beams.advance(block_repeats(step.log_probs, beams.tokens, options.no_repeat_ngram)):
        step = lm.step(beams.last_tokens, step.state.select(survivors))
    return [ended[: options.n_best] for ended in beams.ended]


class _Beams:
    """The live hypotheses of the inputs that are still being searched, and the ended ones of all."""

    def __init__(self, limits: list[int], options: SearchOptions, device: torch.device) -> None:
        self.options, self.limits = options, limits
        self.ended: list[list[Hypothesis]] = [[] for _ in limits]  # best first
        self.inputs = list(range(len(limits)))  # the input of each row below
        self.tokens = torch.zeros(len(limits), 1, 0, dtype=torch.long, device=device)  # [B, K, T]
        self.log_probs = torch.zeros(len(limits), 1, device=device)  # [B, K]; −∞ in an empty place

    @property
    def last_tokens(self) -> Tensor:
        return self.tokens[:, :, -1]

    def advance(self, next_log_probs: Tensor) -> Survivors | None:
        """Extends each input's hypotheses by their best tokens. Returns None once every input is done."""
        totals = self.log_probs.unsqueeze(-1) + next_log_probs  # [B, K, V]
        self._end_at_limit(totals)
        width = min(self.options.beam, totals[0].numel())
        best, index = totals.flatten(1).topk(width)
        parents, tokens = index // totals.size(2), index % totals.size(2)
        history = self.tokens.gather(1, parents.unsqueeze(-1).expand(-1, -1, self.tokens.size(2)))

        stopped = (tokens == STOP) & (best > -torch.inf)
        self._end(stopped, history, best, finished=stopped)
        self.tokens = torch.cat([history, tokens.unsqueeze(-1)], dim=-1)
        self.log_probs = best.masked_fill(stopped, -torch.inf)
        return self._drop_done(parents)

    def _end_at_limit(self, totals: Tensor) -> None:
        """Hypotheses that may not grow take STOP. They count as finished only if it was their own choice."""
        rows = [self.limits[input] == self.tokens.size(2) for input in self.inputs]
        if any(rows):
            full = torch.tensor(rows, device=totals.device)
            live = full[:, None] & (self.log_probs > -torch.inf)
            self._end(live, self.tokens, totals[..., STOP], finished=totals.argmax(-1) == STOP)
            totals[full] = -torch.inf

    def _end(self, which: Tensor, tokens: Tensor, log_probs: Tensor, finished: Tensor) -> None:
        columns = which.nonzero()[:, 0], tokens[which], log_probs[which], finished[which]
        for row, ids, log_prob, done in zip(*(column.tolist() for column in columns), strict=True):
            hypothesis = Hypothesis(tuple(ids), log_prob, self._score(log_prob, len(ids) + 1), done)
            insort(self.ended[self.inputs[row]], hypothesis, key=lambda ended: -ended.score)

    def _drop_done(self, parents: Tensor) -> Survivors | None:
        leaders = self.log_probs.amax(1).tolist()
        rows = [row for row, input in enumerate(self.inputs) if self._can_improve(input, leaders[row])]
        if len(rows) == len(self.inputs):
            return Survivors(parents)
        if not rows:
            return None
        kept = torch.tensor(rows, device=parents.device)
        self.inputs = [self.inputs[row] for row in rows]
        self.tokens, self.log_probs = self.tokens[kept], self.log_probs[kept]
        return Survivors(parents[kept], kept)

    def _can_improve(self, input: int, leader: float) -> bool:
        """Whether the most probable live hypothesis might yet enter the n-best list.

        Its score is at most what it would be if it grew to the limit at no cost. That bound is exact but
        loose, so once a whole beam of hypotheses has ended, its present length is used instead.
        """
        ended = self.ended[input]
        bar = ended[self.options.n_best - 1].score if len(ended) >= self.options.n_best else -math.inf
        length = self.limits[input] + 1 if len(ended) < self.options.beam else self.tokens.size(2)
        return self._score(leader, length) > bar

    def _score(self, log_prob: float, length: int) -> float:
        return log_prob / length**self.options.length_penalty
