"""Beam search: the one decoding loop. Rules change the next tokens' scores, and a selection picks the survivors."""

import math
from bisect import insort
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from condgen.interfaces.language_model import ConditionalLM, State, Step, Survivors

_BLOCK = 64


def beam_search(
    lm: ConditionalLM, inputs: Any, limits: list[int], stop: int, selection: "Selection", rules: Sequence["Rule"] = ()
) -> list[list["Hypothesis"]]:
    """The outputs for each input, with at most `limits[i]` tokens for input i. The token `stop` ends an output."""
    step = lm.start(inputs)
    beams = Beams(limits, stop, selection.length_penalty, step.log_probs)
    while True:
        scores = step.log_probs  # [B, K, V]
        for rule in rules:
            scores = rule.apply(scores, step, beams)
        bonuses = [bonus for rule in rules if (bonus := rule.bonus()) is not None]
        bonus = torch.stack(bonuses).sum(0) if bonuses else None
        beams.end_at_limit(step.log_probs, scores, bonus)
        chosen = selection.choose(scores, beams)
        beams.extend(chosen, step.log_probs, bonus)
        survivors = beams.keep(selection.open_rows(beams), chosen.parents)
        if survivors is None:
            return [selection.results(ended) for ended in beams.ended]
        for rule in rules:
            rule.reorder(survivors, beams)
        step = selection.step(lm, step.state, survivors, beams)


@dataclass(frozen=True)
class Hypothesis:
    """An output of `decode`, in token ids.

    Attributes:
        tokens: Its ids, without the one that stops it.
        log_prob: The model's own log-probability of it, stop included.
        score: What outputs are ranked by: `log_prob` under the rules and penalties.
        finished: False if it was cut off at the length limit.
        proved: Under exact search, whether the proof was completed.
        lead: How far it is ahead of the best other hypothesis that ended, in log-probability; None if none did.
    """

    tokens: tuple[int, ...]
    log_prob: float
    score: float
    finished: bool
    _slot: int = field(default=0, repr=False)  # its place in the beam when it ended
    proved: bool | None = None
    lead: float | None = field(default=None, repr=False, compare=False)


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
    """The live and the ended hypotheses of a batch. Row b belongs to `inputs[b]`; finished inputs are dropped."""

    def __init__(self, limits: list[int], stop: int, length_penalty: float, like: Tensor) -> None:
        self.limits, self.stop, self.length_penalty = limits, stop, length_penalty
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
            totals = self.totals + scores[..., self.stop]
            # A model may give STOP no chance at all. Its output is still returned, unless a rule forbids it.
            allowed = (totals > -torch.inf) | ((self.totals > -torch.inf) & log_probs[..., self.stop].isneginf())
            ended = self.log_probs + log_probs[..., self.stop]
            self._end(full & allowed, self.tokens, ended, totals, bonus, scores.argmax(-1) == self.stop)
            self.totals = self.totals.masked_fill(full, -torch.inf)

    def extend(self, chosen: Extensions, log_probs: Tensor, bonus: Tensor | None) -> None:
        """`bonus` [B, K] is added to the score of a hypothesis that ends now."""
        rows, parents = torch.arange(len(self.inputs), device=log_probs.device)[:, None], chosen.parents
        history = self.tokens[rows, parents]
        self.log_probs = self.log_probs[rows, parents] + log_probs[rows, parents, chosen.tokens]
        stopped = (chosen.tokens == self.stop) & (chosen.totals > -torch.inf)
        if stopped.any():
            bonus = None if bonus is None else bonus[rows, parents]
            self._end(stopped, history, self.log_probs, chosen.totals, bonus, stopped)
        self.tokens = torch.cat([history, chosen.tokens.unsqueeze(-1)], dim=-1)
        self.totals = chosen.totals.masked_fill(stopped, -torch.inf)

    def keep(self, rows: list[int], parents: Tensor) -> Survivors | None:
        """Drops all inputs but `rows`, and returns the back-pointers; or None if no input is left."""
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


class Rule:
    """Changes the scores of the next tokens, as a logits processor does. An instance serves one search."""

    def apply(self, scores: Tensor, step: Step, beams: Beams) -> Tensor:
        """Other scores [B, K, V], with −∞ for a forbidden token. `scores` itself must not be changed."""
        return scores

    def bonus(self) -> Tensor | None:
        """[B, K], at most 0: added to the score of each hypothesis if it ends now."""
        return None

    def reorder(self, survivors: Survivors, beams: Beams) -> None:
        """Reorders what the rule keeps for each hypothesis. Called once the survivors have their new tokens."""


class Selection:
    """Chooses the hypotheses that survive a step. This base is beam search: the `width` most probable."""

    def __init__(self, width: int, n_best: int, length_penalty: float) -> None:
        self.width, self.n_best, self.length_penalty = width, n_best, length_penalty

    def choose(self, scores: Tensor, beams: Beams) -> Extensions:
        """From the next tokens' `scores` [B, K, V]."""
        return best_extensions(scores, beams.totals, self.width)

    def open_rows(self, beams: Beams) -> list[int]:
        """The rows whose search must go on."""
        best_live = beams.totals.amax(1).tolist()
        return [row for row, input in enumerate(beams.inputs) if self.can_improve(beams, input, best_live[row])]

    def can_improve(self, beams: Beams, input: int, best_live: float) -> bool:
        """Whether the most probable live hypothesis might yet be among the outputs.

        Its score is at most what it would be if it grew to the limit at no cost. That bound is exact but
        loose, so once a whole beam of hypotheses has ended, its present length is used instead.
        """
        ended = beams.ended[input]
        length = beams.limits[input] + 1 if len(ended) < self.width else beams.length
        return beams.score(best_live, length) > self.score_to_beat(ended)

    def score_to_beat(self, ended: list[Hypothesis]) -> float:
        return ended[self.n_best - 1].score if len(ended) >= self.n_best else -math.inf

    def step(self, lm: ConditionalLM, state: State, survivors: Survivors, beams: Beams) -> Step:
        """The model's next step for the survivors, from the `state` of their parents."""
        return lm.step(beams.last_tokens, state.select(survivors))

    def results(self, ended: list[Hypothesis]) -> list[Hypothesis]:
        if len(ended) < 2:
            return ended
        results = []
        for rank, hypothesis in enumerate(ended[: self.n_best]):
            gap = hypothesis.score - ended[0 if rank else 1].score
            lead = gap * (len(hypothesis.tokens) + 1) ** self.length_penalty
            results.append(replace(hypothesis, lead=lead if math.isfinite(lead) else None))
        return results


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
