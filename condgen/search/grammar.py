"""Keeps outputs within a `Grammar`. The torch search runs these functions, and an export traces them."""

from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
from torch import Tensor, nn

from condgen.interfaces.grammar import Grammar
from condgen.interfaces.language_model import Step, Survivors
from condgen.search.beam import Beams, Rule

CUT_OFF = -1e4  # the score of STOP at the length limit, where the grammar forbids it: any whole output ranks higher


class Spans(NamedTuple):
    """What a span may be taken from: the inputs in the target's tokens, each followed by one more position."""

    tokens: Tensor  # [B, L]
    boundaries: Tensor  # [B, L]: 1 where a word begins, 2 after the last one, else 0


class Progress(NamedTuple):
    """How far each hypothesis has come in the grammar."""

    states: Tensor  # [B, K]
    counts: Tensor  # [B, K, N]
    matches: Tensor  # [B, K, L]: 1 at each position of the input where its current span could go on


class Automaton(nn.Module):
    """A grammar's tables as tensors. Truth values are kept as 0 and 1, which every ONNX runtime can gather."""

    classes: Tensor
    transitions: Tensor
    raises: Tensor
    closes: Tensor
    is_text: Tensor
    scopes: Tensor
    spans: Tensor
    least: Tensor
    most: Tensor

    def __init__(self, grammar: Grammar) -> None:
        super().__init__()
        for field in fields(grammar):
            self.register_buffer(field.name, torch.as_tensor(getattr(grammar, field.name)).long())

    def start(self, spans: Spans) -> Progress:
        states = spans.tokens[:, :1] * 0
        return Progress(states, states.unsqueeze(-1) + self.least * 0, spans.tokens.unsqueeze(1) * 0)

    def restrict(self, scores: Tensor, spans: Spans, progress: Progress) -> Tensor:
        """`scores` [B, K, V], with −∞ for each token that may not follow."""
        states, counts, matches = progress
        is_full = (counts >= self.most).long()
        overflows = is_full.index_select(2, self.raises[:, 0]) + is_full.index_select(2, self.raises[:, 1])
        missing = ((counts < self.least).long() * self.scopes[states]).sum(-1, keepdim=True)
        in_span, boundaries = self.spans[states].unsqueeze(-1), spans.boundaries.unsqueeze(1)
        in_word = in_span * ((matches * boundaries).sum(-1, keepdim=True) == 0).long()
        faults = (
            (self.transitions[states] < 0).long() + overflows + missing * self.closes + in_word * (1 - self.is_text)
        )
        # For each class [B, K, C]: 0 if it may follow, 1 if only where the input goes on with the token, else more.
        needed = (2 * faults + in_span * self.is_text).to(scores.dtype)
        offers = (matches * (boundaries < 2).long()).to(scores.dtype)
        offered = torch.zeros_like(scores).scatter_add(2, spans.tokens.unsqueeze(1).expand_as(offers), offers)
        classes = nn.functional.pad(self.classes, (0, scores.size(2) - self.classes.size(0)))
        return scores.masked_fill(needed.index_select(2, classes) > offered.clamp(max=1), -torch.inf)

    def advance(self, tokens: Tensor, spans: Spans, progress: Progress) -> Progress:
        """After `tokens` [B, K]. One that may not follow stands only in an empty place of the beam."""
        states, counts, matches = progress
        classes = self.classes[tokens.clamp(max=self.classes.size(0) - 1)]
        counters = torch.arange(self.most.size(0), device=tokens.device)
        raised = (self.raises[classes].unsqueeze(-1) == counters).long().sum(2)
        counts = (counts + raised) * (1 - self.closes[classes].unsqueeze(-1) * self.scopes[states])
        matched = (
            matches * (spans.tokens.masked_fill(spans.boundaries > 1, -1).unsqueeze(1) == tokens.unsqueeze(-1)).long()
        )
        goes_on, begins = nn.functional.pad(matched[..., :-1], (1, 0)), (spans.boundaries > 0).long().unsqueeze(1)
        is_text = self.is_text[classes].unsqueeze(-1)
        states = self.transitions.flatten()[states * self.transitions.size(1) + classes].clamp(min=0)
        return Progress(states, counts, is_text * goes_on + (1 - is_text) * begins)


@dataclass
class WithinGrammar(Rule):
    automaton: Automaton
    spans: Spans

    def __post_init__(self) -> None:
        self.progress = self.automaton.start(self.spans)

    def apply(self, scores: Tensor, step: Step, beams: Beams) -> Tensor:
        scores = self.automaton.restrict(scores, self.spans, self.progress)
        if full := [row for row, input in enumerate(beams.inputs) if beams.limits[input] == beams.length]:
            scores[full, :, beams.stop] = scores[full, :, beams.stop].clamp(min=CUT_OFF)
        return scores

    def reorder(self, survivors: Survivors, beams: Beams) -> None:
        if survivors.inputs is not None:
            self.spans = Spans(*(tensor[survivors.inputs] for tensor in self.spans))
        progress = Progress(*map(survivors.take, self.progress))
        self.progress = self.automaton.advance(beams.last_tokens, self.spans, progress)
