"""The alternatives to plain beam search: a margin, diverse beams, sampling and exact search."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from condgen.config.search import SearchOptions
from condgen.interfaces.language_model import ConditionalLM, State, Step, Survivors
from condgen.search.beam import Beams, Extensions, Hypothesis, Selection, best_extensions

_SLACK = 1e-4  # for rounding, which differs with the number of hypotheses


class Margin(Selection):
    """Beam search that drops each hypothesis more than `margin` below the best, and computes only the rest.

    The best may have ended: it then counts with the log-probability that its score would have at the present length.
    """

    def __init__(self, margin: float, width: int, n_best: int, length_penalty: float) -> None:
        super().__init__(width, n_best, length_penalty)
        self.margin = margin
        self._state_rows: Tensor | None = None  # [B, K]: the row of the model's state that holds each hypothesis

    def choose(self, scores: Tensor, beams: Beams) -> Extensions:
        chosen = super().choose(scores, beams)
        self._best = chosen.totals[:, : self.n_best].amin(1)
        return chosen

    def open_rows(self, beams: Beams) -> list[int]:
        ended = beams.totals.new_tensor([self.score_to_beat(beams.ended[input]) for input in beams.inputs])
        floor = self._best.maximum(ended * beams.length**self.length_penalty) - self.margin
        beams.totals = beams.totals.masked_fill(beams.totals < floor[:, None], -torch.inf)
        return super().open_rows(beams)

    def step(self, lm: ConditionalLM, state: State, survivors: Survivors, beams: Beams) -> Step:
        """The model sees each live hypothesis as an input of its own. An empty place repeats a neighbour's result."""
        live = beams.totals > -torch.inf
        if self._state_rows is None:
            self._state_rows = torch.arange(len(beams.limits), device=live.device)[:, None]
        parents = survivors.take(self._state_rows)[live]
        state = state.select(Survivors(torch.zeros_like(parents)[:, None], parents))
        step = lm.step(beams.last_tokens[live][:, None], state)
        self._state_rows = rows = (live.flatten().cumsum(0) - 1).clamp(min=0).view_as(live)
        log_probs = step.log_probs[:, 0].index_select(0, rows.flatten()).unflatten(0, rows.shape)
        return Step(log_probs, step.state, attention=None if step.attention is None else step.attention[rows, 0])


class Diverse(Selection):
    """Maximal marginal relevance: a survivor loses `diversity` for each token shared with its nearest better one."""

    def __init__(self, options: SearchOptions) -> None:
        super().__init__(options.beam, options.beam, options.length_penalty)
        self.diversity, self.n_results = options.diversity, options.n_candidates

    def choose(self, scores: Tensor, beams: Beams) -> Extensions:
        top_scores, tokens = scores.topk(min(self.width, scores.size(2)))  # the best few of every hypothesis
        totals, per_parent = (beams.totals.unsqueeze(-1) + top_scores).flatten(1), tokens.size(2)
        histories = beams.tokens.repeat_interleave(per_parent, 1)
        texts = torch.cat([histories, tokens.flatten(1).unsqueeze(-1)], -1)  # [B, C, T]
        rows, left, shared, picks = torch.arange(len(texts)), totals.clone(), torch.zeros_like(totals), []
        for _ in range(min(self.width, totals.size(1))):
            pick = (left - self.diversity * shared).argmax(1)
            picks.append((pick // per_parent, texts[rows, pick, -1], left[rows, pick]))
            left[rows, pick] = -torch.inf
            used = torch.zeros_like(scores[:, 0], dtype=torch.bool).scatter(1, texts[rows, pick], True)  # [B, V]
            shared = shared.maximum(used.gather(1, texts.flatten(1)).view_as(texts).sum(-1))
        return Extensions(*(torch.stack(column, 1) for column in zip(*picks, strict=True)))

    def results(self, ended: list[Hypothesis]) -> list[Hypothesis]:
        left = dict.fromkeys(ended, 0)
        chosen: list[Hypothesis] = []

        def marginal_score(hypothesis: Hypothesis) -> float:
            return hypothesis.score - self.diversity * left[hypothesis] / math.pow(
                len(hypothesis.tokens) + 1, self.length_penalty
            )

        while left and len(chosen) < self.n_results:
            chosen.append(max(left, key=marginal_score))
            del left[chosen[-1]]
            used = set(chosen[-1].tokens)
            left = {other: max(shared, sum(token in used for token in other.tokens)) for other, shared in left.items()}
        return chosen


class Sampling(Selection):
    """Each place of the beam holds one sample. An input draws from its own generator, whatever its batch."""

    def __init__(self, options: SearchOptions, generators: Sequence[np.random.Generator]) -> None:
        super().__init__(options.n_candidates, options.n_candidates, options.length_penalty)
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

    def can_improve(self, beams: Beams, input: int, best_live: float) -> bool:
        return best_live > -math.inf

    def results(self, ended: list[Hypothesis]) -> list[Hypothesis]:
        """In the order drawn: the first is then a fair sample, and not the best of several."""
        return sorted(ended, key=lambda hypothesis: hypothesis._slot)

    def _weights(self, scores: Tensor) -> Tensor:
        options = self.options
        weights = ((scores - scores.amax(-1, keepdim=True)) / options.temperature).exp().nan_to_num(0)
        if options.top_k is None and options.top_p == 1:
            return weights
        ranked, order = weights.topk(min(options.top_k or scores.size(2), scores.size(2)))
        before = ranked.cumsum(-1) - ranked
        kept = ranked.masked_fill(before >= options.top_p * ranked.sum(-1, keepdim=True), 0)
        return torch.zeros_like(weights).scatter(2, order, kept)


class BranchAndBound(Selection):
    """Exact search of one input. Growing only lowers a probability, so prefixes under the best output are pruned.

    `known` outputs, as from a beam search, give the first bound.
    """

    def __init__(self, options: SearchOptions, known: list[Hypothesis]) -> None:
        super().__init__(options.max_nodes, options.n_candidates, 0.0)
        self.nodes, self.known, self.proved = options.max_nodes, known, True

    def choose(self, scores: Tensor, beams: Beams) -> Extensions:
        best = self.results(beams.ended[0])
        bound = best[-1].score - _SLACK if len(best) == self.n_best else -math.inf
        stopping = (beams.totals + scores[..., beams.stop]).topk(min(self.n_best, scores.size(1)))
        scores = scores.index_fill(2, torch.tensor([beams.stop], device=scores.device), -torch.inf)
        count = int((scores > bound - beams.totals.unsqueeze(-1)).sum())
        self.proved &= count <= self.nodes
        count = min(count, self.nodes)
        self.nodes -= count
        growing = best_extensions(scores, beams.totals, max(count, 1))
        return Extensions(
            torch.cat([growing.parents[:, :count], stopping.indices], 1),
            torch.cat([growing.tokens[:, :count], torch.full_like(stopping.indices, beams.stop)], 1),
            torch.cat([growing.totals[:, :count], stopping.values], 1),
        )

    def can_improve(self, beams: Beams, input: int, best_live: float) -> bool:
        return best_live > -math.inf

    def results(self, ended: list[Hypothesis]) -> list[Hypothesis]:
        distinct = {hypothesis.tokens: hypothesis for hypothesis in (*ended[: self.n_best], *self.known)}
        best = sorted(distinct.values(), key=lambda hypothesis: -hypothesis.score)[: self.n_best]
        return [replace(hypothesis, proved=self.proved) for hypothesis in best]
