"""Banned and required phrases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from condgen.interfaces.language_model import Step, Survivors
from condgen.search.beam import Beams, Extensions, Rule, Selection, best_extensions
from condgen.search.spelling import MARK, Matcher

_PULL = 1e3  # more than any two tokens' log-probabilities differ by


class Banned(Rule):
    """Forbids each token that would complete a banned phrase. `unseen` holds each input's out-of-vocabulary words."""

    def __init__(self, matcher: Matcher, unseen: Sequence[Mapping[str, int]]) -> None:
        self.matcher, self.unseen = matcher, unseen
        self.states = torch.full((len(unseen), 1), matcher.first)

    def apply(self, scores: Tensor, step: Step, beams: Beams) -> Tensor:
        matcher = self.matcher
        rows = [
            [matcher.following(state, scores.size(2), self.unseen[input]) for state in states]
            for input, states in zip(beams.inputs, self.states.tolist(), strict=True)
        ]
        following = np.array(rows)  # [B, K, V]
        forbidden = following == matcher.found
        last = np.array([beams.limits[input] == beams.length + 1 for input in beams.inputs])
        forbidden[last] |= matcher.table[following[last], MARK[0]] == matcher.found  # the end is a boundary too
        self.following = torch.from_numpy(following).to(scores.device)
        return scores.masked_fill(torch.from_numpy(forbidden).to(scores.device), -torch.inf)

    def reorder(self, survivors: Survivors, beams: Beams) -> None:
        self.states = _chosen(self.following, survivors, beams)


@dataclass
class Phrase:
    """One required phrase of one input, with the `tokens` that the tokenizer would spell it by."""

    matcher: Matcher
    tokens: Sequence[int]
    unseen: Mapping[str, int]
    _moves: dict[int, tuple[NDArray[np.int16], NDArray[np.int8]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.path = self._states(self.tokens)

    def is_in(self, output: Sequence[int]) -> bool:
        return self._states([*output, self.matcher.spellings.tokenizer.stop])[-1] == self.matcher.found

    def _states(self, tokens: Sequence[int]) -> list[int]:
        """The matcher's states, before and after each token."""
        spellings = self.matcher.spellings
        words = {id: word for word, id in self.unseen.items()}
        pieces = [spellings.of_word(words[id]) if id in words else spellings.tokens[id] for id in tokens]
        return list(accumulate(pieces, self.matcher.read, initial=self.matcher.first))

    @property
    def progress(self) -> list[int]:
        """For each state, how many of those tokens it is worth; and one more for the boundary that ends them."""
        partial = [sum(passed <= state for passed in self.path[1:]) for state in range(self.matcher.found)]
        return [*partial, len(self.path)]

    def moves(self, state: int, size: int) -> tuple[NDArray[np.int16], NDArray[np.int8]]:
        """For each token, the next state; and 2 if it goes on as the tokenizer would, 1 if it goes on at all."""
        if state not in self._moves:
            following = self.matcher.following(state, size, self.unseen)
            pull = (following > state).astype(np.int8)
            for token, after in zip(self.tokens, self.path[1:], strict=True):
                pull[token] = max(pull[token], 2 * (state < following[token] == after))
            self._moves[state] = following.astype(np.int16), pull
        return self._moves[state]


class Required(Rule):
    """Forbids STOP until every phrase has been written, and knows how far each hypothesis has come."""

    def __init__(self, phrases: Sequence[Sequence[Phrase]]) -> None:
        self.phrases, count = phrases, max(map(len, phrases))
        longest = max(phrase.matcher.found for required in phrases for phrase in required)
        self.states = torch.zeros(len(phrases), 1, count, dtype=torch.long)  # [B, K, P]
        self.found = torch.zeros_like(self.states)  # a missing phrase is found from the start
        self.progress = torch.zeros(len(phrases), count, longest + 1, dtype=torch.long)
        for input, required in enumerate(phrases):
            for index, phrase in enumerate(required):
                self.states[input, 0, index], self.found[input, 0, index] = phrase.matcher.first, phrase.matcher.found
                self.progress[input, index, : phrase.matcher.found + 1] = torch.tensor(phrase.progress)

    def apply(self, scores: Tensor, step: Step, beams: Beams) -> Tensor:
        shape = (*self.states.shape, scores.size(2))
        following, pull = np.zeros(shape, np.int16), np.zeros(shape, np.int8)
        for row, (input, hypotheses) in enumerate(zip(beams.inputs, self.states.tolist(), strict=True)):
            for place, states in enumerate(hypotheses):
                for index, (phrase, state) in enumerate(zip(self.phrases[input], states, strict=False)):
                    following[row, place, index], pull[row, place, index] = phrase.moves(state, shape[3])
        self.following = torch.from_numpy(following).to(scores.device).transpose(2, 3)  # [B, K, V, P]
        self.pull = torch.from_numpy(pull).to(scores.device)  # [B, K, P, V]
        self.found, self.progress = self.found.to(scores.device), self.progress.to(scores.device)
        scores = scores.clone()
        scores[..., beams.stop].masked_fill_(
            (self.following[:, :, beams.stop] != self.found[beams.inputs]).any(-1), -torch.inf
        )
        return scores

    def reorder(self, survivors: Survivors, beams: Beams) -> None:
        self.states = _chosen(self.following, survivors, beams)

    def progress_after(self, parents: Tensor, tokens: Tensor, beams: Beams) -> Tensor:
        """[B, C]: the worth of the phrases that are complete, and of the furthest one that is begun."""
        states = self.following[torch.arange(len(parents))[:, None], parents, tokens].long()  # [B, C, P]
        worth = self.progress[beams.inputs].gather(2, states.transpose(1, 2)).transpose(1, 2)
        done = states == self.found[beams.inputs]
        return (worth * done).sum(-1) + (worth * ~done).amax(-1)


class DynamicAllocation(Selection):
    """Dynamic beam allocation (Post and Vilar, 2018): shares the beam between probable and advanced hypotheses.

    The most advanced always survives, so the phrases do get written. The others are ranked by how many
    candidates beat them in probability while being as far on.
    """

    def __init__(self, required: Required, width: int, n_best: int, length_penalty: float) -> None:
        super().__init__(width, n_best, length_penalty)
        self.required = required

    def choose(self, scores: Tensor, beams: Beams) -> Extensions:
        size, best = scores.size(2), best_extensions(scores, beams.totals, self.width)
        pulled = torch.add(scores.unsqueeze(2), self.required.pull, alpha=_PULL).max(-1).indices  # [B, K, P]
        offsets = size * torch.arange(scores.size(1), device=scores.device)[:, None]
        proposed = torch.cat([pulled, scores.topk(2).indices], -1) + offsets
        index = torch.cat([best.parents * size + best.tokens, proposed.flatten(1)], 1).sort().values
        totals = beams.totals.gather(1, index // size) + scores.flatten(1).gather(1, index)
        totals[:, 1:].masked_fill_(index[:, 1:] == index[:, :-1], -torch.inf)  # proposed twice
        totals, order = totals.sort(descending=True, stable=True)
        index = index.gather(1, order)
        progress = self.required.progress_after(index // size, index % size, beams).masked_fill(totals.isneginf(), -1)
        as_far = progress.unsqueeze(-1) >= torch.arange(int(progress.max().clamp(min=0)) + 1, device=scores.device)
        beaten = as_far.cumsum(1).gather(2, progress.clamp(min=0).unsqueeze(-1)).squeeze(-1)
        beaten = beaten.masked_fill(progress < 0, index.size(1) + 1).scatter(1, progress.argmax(1, keepdim=True), 0)
        kept = beaten.sort(stable=True).indices[:, : self.width]
        return Extensions.at(index.gather(1, kept), totals.gather(1, kept), size)


def _chosen(following: Tensor, survivors: Survivors, beams: Beams) -> Tensor:
    """From the state after each token, [B, K, V, ...], those of the survivors."""
    rows = torch.arange(len(following)) if survivors.inputs is None else survivors.inputs
    return following[rows[:, None], survivors.parents, beams.last_tokens]
