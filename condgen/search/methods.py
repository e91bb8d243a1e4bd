"""Runs the search that the settings ask for, by choosing the rules and the selection for the one loop."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from condgen.config.search import SETTINGS_OF, SearchOptions
from condgen.errors import CondgenError
from condgen.interfaces.language_model import ConditionalLM
from condgen.nn import steady_weights
from condgen.search.beam import Hypothesis, Rule, Selection, beam_search
from condgen.search.grammar import Automaton, Spans, WithinGrammar
from condgen.search.phrases import Banned, DynamicAllocation, Phrase, Required
from condgen.search.rules import CoveragePenalty, MinLength, NoRepeats, Prefixes, ScoreRule, UserRule
from condgen.search.selections import BranchAndBound, Diverse, Margin, Sampling
from condgen.search.spelling import Matcher

_TOKEN_LEVEL = {"method", "beam", "n_best", "length_penalty", "min_length", "no_repeat_ngram", "max_nodes"}.union(
    *SETTINGS_OF.values()
)


@dataclass(frozen=True)
class Constraints:
    """What must hold of one input's outputs, in the target's tokens."""

    index: int  # among all inputs; it seeds the input's samples
    max_length: int
    prefix: Sequence[int] = ()
    required: Sequence[Phrase] = ()
    banned: Matcher | None = None  # the same for every input
    unseen: Mapping[str, int] = field(default_factory=dict)  # the ids of its copyable out-of-vocabulary words

    def are_met_by(self, outputs: Sequence[Sequence[int]]) -> bool:
        """Whether every output holds every required phrase."""
        return all(phrase.is_in(output) for phrase in self.required for output in outputs)


def decode(
    lm: ConditionalLM, inputs: Sized, *, max_length: int, stop: int = 1, rule: ScoreRule | None = None, **search: Any
) -> list[list[Hypothesis]]:
    """Searches any `ConditionalLM`, and returns the `n_best` outputs for each of a batch of `inputs`, best first.

    `inputs` has a length, and goes to `lm.start` as it is. The token `stop` ends an output. Further arguments are
    those keys of `search:` that need no text and no other model, such as `beam=5` or `method="sample"`.
    """
    options = SearchOptions().changed(search | {"max_length": max_length})
    if name := min(search.keys() - _TOKEN_LEVEL, default=None):
        raise CondgenError(f"{name} needs a whole model, not only a ConditionalLM. Use Model.generate.")
    if options.method == "exact" and len(inputs) > 1:
        raise CondgenError("Exact search takes one input at a time.")
    batch = [Constraints(index, max_length) for index in range(len(inputs))]
    with torch.no_grad(), steady_weights():
        return run_search(lm, inputs, batch, stop, options, rule) if batch else []


def run_search(
    lm: ConditionalLM,
    inputs: Any,
    batch: Sequence[Constraints],
    stop: int,
    options: SearchOptions,
    rule: ScoreRule | None = None,
    grammar: tuple[Automaton, Spans] | None = None,
) -> list[list[Hypothesis]]:
    """The outputs for each of a batch of inputs, best first. Exact search takes one input at a time."""
    limits, rules = [row.max_length for row in batch], _rules(batch, options, rule, grammar)
    found = beam_search(lm, inputs, limits, stop, _selection(batch, options, rules), rules)
    if options.method != "exact":
        return found
    return beam_search(
        lm, inputs, limits, stop, BranchAndBound(options, found[0]), _rules(batch, options, rule, grammar)
    )


def _selection(batch: Sequence[Constraints], options: SearchOptions, rules: Sequence[Rule]) -> Selection:
    """The selection that the options ask for. For exact search, it is the beam that gives the first bound."""
    settings = max(options.beam, options.n_candidates), options.n_candidates, options.applied_length_penalty
    if required := next((rule for rule in rules if isinstance(rule, Required)), None):
        return DynamicAllocation(required, *settings)
    if options.method == "sample":
        seeds = [np.random.SeedSequence(options.seed, spawn_key=[row.index]) for row in batch]
        return Sampling(options, list(map(np.random.default_rng, seeds)))
    if options.diversity:
        return Diverse(options)
    return Selection(*settings) if options.margin is None or options.beam == 1 else Margin(options.margin, *settings)


def _rules(
    batch: Sequence[Constraints],
    options: SearchOptions,
    rule: ScoreRule | None,
    grammar: tuple[Automaton, Spans] | None,
) -> list[Rule]:
    rules: list[Rule] = [WithinGrammar(*grammar)] if grammar else []
    if rule:
        rules.append(UserRule(rule, [row.index for row in batch], may_raise=options.method != "exact"))
    if options.min_length:
        rules.append(MinLength(options.min_length))
    if options.no_repeat_ngram:
        rules.append(NoRepeats(options.no_repeat_ngram))
    if any(row.prefix for row in batch):
        rules.append(Prefixes([row.prefix for row in batch]))
    if options.coverage_penalty:
        rules.append(CoveragePenalty(options.coverage_penalty))
    if batch[0].banned:
        rules.append(Banned(batch[0].banned, [row.unseen for row in batch]))
    if any(row.required for row in batch):
        rules.append(Required([row.required for row in batch]))
    return rules
