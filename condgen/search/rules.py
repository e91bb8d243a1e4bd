"""Rules on the scores of the next tokens: lengths, repeats, prefixes, coverage, and a user's own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from condgen.errors import CondgenError
from condgen.interfaces.language_model import Step, Survivors
from condgen.search.beam import Beams, Rule


@dataclass
class MinLength(Rule):
    length: int

    def apply(self, scores: Tensor, step: Step, beams: Beams) -> Tensor:
        if beams.length >= self.length:
            return scores
        return scores.index_fill(2, torch.tensor([beams.stop], device=scores.device), -torch.inf)


@dataclass
class NoRepeats(Rule):
    """Forbids each token that would complete an n-gram of `size` which the hypothesis already holds."""

    size: int

    def apply(self, scores: Tensor, step: Step, beams: Beams) -> Tensor:
        if beams.length < self.size:
            return scores
        ngrams = beams.tokens.unfold(2, self.size, 1)  # [B, K, N, size]
        repeats = (ngrams[..., :-1] == beams.tokens[:, :, None, beams.length - self.size + 1 :]).all(-1)
        return scores.scatter_add(2, ngrams[..., -1], torch.where(repeats, -torch.inf, 0).to(scores.dtype))


@dataclass
class Prefixes(Rule):
    tokens: Sequence[Sequence[int]]  # for each input

    def apply(self, scores: Tensor, step: Step, beams: Beams) -> Tensor:
        forced = [(row, id) for row, input in enumerate(beams.inputs) for id in self.tokens[input][beams.length :][:1]]
        if not forced:
            return scores
        rows, tokens = map(list, zip(*forced, strict=True))
        changed = scores.index_fill(0, torch.tensor(rows, device=scores.device), -torch.inf)
        changed[rows, :, tokens] = scores[rows, :, tokens]
        return changed


class CoveragePenalty(Rule):
    """weight · Σ log min(1, the attention that a position has had), after Wu et al., 2016."""

    def __init__(self, weight: float) -> None:
        self.weight, self.covered = weight, torch.zeros(())

    def apply(self, scores: Tensor, step: Step, beams: Beams) -> Tensor:
        if step.attention is None:
            raise CondgenError("coverage_penalty needs a decoder that reports its attention.")
        self.covered = self.covered + step.attention
        return scores

    def bonus(self) -> Tensor:
        return self.weight * self.covered.clamp(max=1).masked_fill(self.covered == 0, 1).log().sum(-1)  # 0 is padding

    def reorder(self, survivors: Survivors, beams: Beams) -> None:
        self.covered = survivors.take(self.covered)


@dataclass(frozen=True, kw_only=True)
class Hypotheses:
    """The outputs so far, as a user's `rule` sees them.

    Attributes:
        tokens: [B, K, T]. The ids of K hypotheses for each of B inputs.
        inputs: For each of the B, its index among the inputs that were given.
    """

    tokens: Tensor
    inputs: list[int]


ScoreRule = Callable[[Tensor, Hypotheses], Tensor]


@dataclass
class UserRule(Rule):
    function: ScoreRule
    numbers: Sequence[int]  # of the inputs
    may_raise: bool

    def apply(self, scores: Tensor, step: Step, beams: Beams) -> Tensor:
        known = Hypotheses(tokens=beams.tokens.clone(), inputs=[self.numbers[input] for input in beams.inputs])
        changed = self.function(scores.clone(), known)
        if not isinstance(changed, Tensor) or changed.shape != scores.shape:
            raise CondgenError("A rule must return a tensor with the shape of the scores that it was given.")
        changed = changed.masked_fill(scores.isneginf(), -torch.inf)
        if not (changed < torch.inf).all():
            raise CondgenError("A rule gave NaN or +inf. To force a token, give all others -inf.")
        if not self.may_raise and (changed > scores).any():
            raise CondgenError("Exact search needs scores that only fall, and this rule raises some. Use the beam.")
        return changed
