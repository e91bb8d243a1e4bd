"""Keeps outputs within a `Grammar`. The torch search runs these functions, and an export traces them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from condgen.interfaces.grammar import Grammar
from condgen.interfaces.language_model import Step, Survivors
from condgen.search.beam import Beams, Rule

CUT_OFF = -1e4  # the score of STOP at the length limit, where the grammar forbids it: any whole output ranks higher
_BARRED = 2**24  # more than any input's positions can offer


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
    """A grammar as tables, in the form that takes the fewest operations in a step.

    Truth values are kept as 0 and 1, which every ONNX runtime can gather.
    """

    classes: Tensor  # [V]
    is_text: Tensor  # [C, 1]
    closes: Tensor  # [C]
    raises: Tensor  # [C, 2, 1]
    counters: Tensor  # [N]: their numbers
    most: Tensor  # [N]
    least: Tensor  # [S, N]: 0 outside the state's scope
    kept: Tensor  # [S · 2, N]: the counters that keep their counts, after a class that does not close and one that does
    following: Tensor  # [S · C]: the next state
    needs: Tensor  # [S, C]: 0 if the class may follow, 1 if only where the input goes on with the token, else _BARRED
    ends_span: Tensor  # [S, C]

    def __init__(self, grammar: Grammar) -> None:
        super().__init__()
        in_span, in_scope = grammar.spans[:, None], grammar.scopes
        tables = {
            "classes": grammar.classes,
            "is_text": grammar.is_text[:, None],
            "closes": grammar.closes,
            "raises": grammar.raises[..., None],
            "counters": np.arange(len(grammar.most)),
            "most": grammar.most,
            "least": grammar.least * in_scope,
            "kept": np.stack([np.ones_like(in_scope), ~in_scope], 1).reshape(-1, len(grammar.most)),
            "following": grammar.transitions.clip(min=0).flatten(),
            "needs": np.where(grammar.transitions < 0, _BARRED, in_span & grammar.is_text),
            "ends_span": in_span & ~grammar.is_text,
        }
        for name, table in tables.items():
            self.register_buffer(name, torch.as_tensor(table).long())

    def start(self, spans: Spans) -> Progress:
        states = spans.tokens[:, :1] * 0
        return Progress(states, states.unsqueeze(-1) + self.most * 0, spans.tokens.unsqueeze(1) * 0)

    def restrict(self, scores: Tensor, spans: Spans, progress: Progress) -> Tensor:
        """`scores` [B, K, V], with −∞ for each token that may not follow."""
        (states, counts, matches), boundaries = progress, spans.boundaries.unsqueeze(1)
        is_full = (counts >= self.most).long()
        overflows = is_full.index_select(2, self.raises[:, 0, 0]) + is_full.index_select(2, self.raises[:, 1, 0])
        missing = (self.least[states] - counts).clamp(min=0).sum(-1, keepdim=True)
        cuts_word = (self.ends_span[states] - (matches * boundaries).sum(-1, keepdim=True)).clamp(min=0)
        needs = (self.needs[states] + _BARRED * (overflows + missing * self.closes + cuts_word)).float()  # [B, K, C]
        classes = torch.cat([self.classes, self.classes.new_zeros(scores.size(2) - len(self.classes))])
        offers = (matches * (boundaries - 2)).float()  # below 0 where the input goes on with a token
        unmet = needs.index_select(2, classes).scatter_add(2, spans.tokens.unsqueeze(1).expand_as(offers), offers)
        return scores.masked_fill(unmet > 0, -torch.inf)

    def advance(self, tokens: Tensor, spans: Spans, progress: Progress) -> Progress:
        """After `tokens` [B, K]. One that may not follow stands only in an empty place of the beam."""
        (states, counts, matches), boundaries = progress, spans.boundaries.unsqueeze(1)
        classes = self.classes[tokens.clamp(max=len(self.classes) - 1)]
        raised = (self.raises[classes] == self.counters).long().sum(2)
        counts = (counts + raised) * self.kept[2 * states + self.closes[classes]]
        is_next = (spans.tokens.unsqueeze(1) == tokens.unsqueeze(-1)) & (boundaries < 2)
        goes_on, begins = nn.functional.pad(matches * is_next.long(), (1, -1)), boundaries.clamp(max=1)
        matches = begins + self.is_text[classes] * (goes_on - begins)
        return Progress(self.following[states * len(self.closes) + classes], counts, matches)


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
