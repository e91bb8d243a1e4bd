"""Runs the search that the settings ask for, by choosing the rules and the selection for the one loop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from condgen.config.search import SearchOptions
from condgen.interfaces.language_model import ConditionalLM
from condgen.search.beam import Hypothesis, Rule, Selection, beam_search
from condgen.search.phrases import Banned, DynamicAllocation, Phrase, Required
from condgen.search.rules import CoveragePenalty, MinLength, NoRepeats, Prefixes, ScoreRule, UserRule
from condgen.search.selections import BranchAndBound, Diverse, Sampling
from condgen.search.spelling import Matcher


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


def run_search(
    lm: ConditionalLM,
    inputs: Any,
    batch: Sequence[Constraints],
    stop: int,
    options: SearchOptions,
    rule: ScoreRule | None = None,
) -> list[list[Hypothesis]]:
    """The outputs for each of a batch of inputs, best first. Exact search takes one input at a time."""
    limits, rules = [each.max_length for each in batch], _rules(batch, options, rule)
    found = beam_search(lm, inputs, limits, stop, _selection(batch, options, rules), rules)
    if options.method != "exact":
        return found
    return beam_search(lm, inputs, limits, stop, BranchAndBound(options, found[0]), _rules(batch, options, rule))


def _selection(batch: Sequence[Constraints], options: SearchOptions, rules: Sequence[Rule]) -> Selection:
    """For exact search, this is the beam that gives the first bound."""
    beam = max(options.beam, options.n_candidates), options.n_candidates, options.applied_length_penalty
    if rules and isinstance(rules[-1], Required):
        return DynamicAllocation(rules[-1], *beam)
    if options.method == "sample":
        seeds = [np.random.SeedSequence(options.seed, spawn_key=[each.index]) for each in batch]
        return Sampling(options, list(map(np.random.default_rng, seeds)))
    return Diverse(options) if options.diversity else Selection(*beam)


def _rules(batch: Sequence[Constraints], options: SearchOptions, rule: ScoreRule | None) -> list[Rule]:
    rules: list[Rule] = []
    if rule:
        rules.append(UserRule(rule, [each.index for each in batch], may_raise=options.method != "exact"))
    if options.min_length:
        rules.append(MinLength(options.min_length))
    if options.no_repeat_ngram:
        rules.append(NoRepeats(options.no_repeat_ngram))
    if any(each.prefix for each in batch):
        rules.append(Prefixes([each.prefix for each in batch]))
    if options.coverage_penalty:
        rules.append(CoveragePenalty(options.coverage_penalty))
    if batch[0].banned:
        rules.append(Banned(batch[0].banned, [each.unseen for each in batch]))
    if any(each.required for each in batch):
        rules.append(Required([each.required for each in batch]))
    return rules
