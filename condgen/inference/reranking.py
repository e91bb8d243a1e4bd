"""Reranks a search's candidates: by minimum Bayes risk, or with a model of the reverse direction."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from condgen.config.search import SearchOptions
from condgen.data.examples import Example
from condgen.errors import CondgenError
from condgen.evaluation.scores import make_metrics, sentence_scores
from condgen.inference.results import Generation
from condgen.inference.score import score
from condgen.interfaces.metric import Sample
from condgen.model.task import Task

Candidates = list[list[Generation]]  # for each input
Reranker = Callable[[Sequence[Example], Candidates], Candidates]


class MinimumBayesRisk:
    """Ranks candidates by their expected score against one another, each of them taken as the reference.

    Samples count equally, since they were drawn by their probability. Other candidates are weighted by it.
    """

    def __init__(self, options: SearchOptions) -> None:
        (self.metric,) = make_metrics(filter(None, [options.mbr])).values()
        self.options = options
        if self.metric.needs_model:
            raise CondgenError("mbr needs a metric that compares two texts, such as chrf.")

    def __call__(self, examples: Sequence[Example], candidates: Candidates) -> Candidates:
        return [found and self._rerank(example, found) for example, found in zip(examples, candidates, strict=True)]

    def _rerank(self, example: Example, candidates: list[Generation]) -> list[Generation]:
        # A raw probability would favour short candidates, so each is taken as if it had the best one's length.
        length = (len(candidates[0].tokens) + 1) ** self.options.applied_length_penalty
        log_weights = [0.0 if self.options.method == "sample" else max(c.score * length, -1e30) for c in candidates]
        weights, highest = dict.fromkeys((candidate.text for candidate in candidates), 0.0), max(log_weights)
        for candidate, log_weight in zip(candidates, log_weights, strict=True):
            weights[candidate.text] += math.exp(log_weight - highest)
        pairs = [Sample(output, (reference,), source=example.source) for output in weights for reference in weights]
        scale = (1 if self.metric.higher_is_better else -1) / sum(weights.values())
        utility = dict.fromkeys(weights, 0.0)
        for pair, gain in zip(pairs, sentence_scores(self.metric, pairs), strict=True):
            utility[pair.output] += scale * gain * weights[pair.references[0]]
        distinct = {candidate.text: candidate for candidate in reversed(candidates)}
        return _ranked(replace(distinct[text], score=utility[text]) for text in weights)


class NoisyChannel:
    """Adds reverse_weight · log p(input | output) to each candidate's log-probability, under the length penalty."""

    def __init__(self, reverse: Task, options: SearchOptions) -> None:
        self.reverse, self.options = reverse, options

    def __call__(self, examples: Sequence[Example], candidates: Candidates) -> Candidates:
        if not all(isinstance(example.source, str) for example in examples) or not self.reverse.encoders:
            raise CondgenError("reverse needs inputs that are text, and a model that writes them from the outputs.")
        pairs = [(example, output) for example, found in zip(examples, candidates, strict=True) for output in found]
        outputs = [Example(output.text, place=example.place) for example, output in pairs]
        log_probs = iter(score(self.reverse, outputs, [example.source for example, _ in pairs]))
        return [_ranked(self._rescored(output, next(log_probs)) for output in found) for found in candidates]

    def _rescored(self, candidate: Generation, log_prob: float) -> Generation:
        gain = max(log_prob, -1e30) / (len(candidate.tokens) + 1) ** self.options.applied_length_penalty
        return replace(candidate, score=candidate.score + self.options.reverse_weight * gain)


def _ranked(candidates: Iterable[Generation]) -> list[Generation]:
    return sorted(candidates, key=lambda candidate: -candidate.score)
