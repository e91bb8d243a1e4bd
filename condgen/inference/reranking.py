"""Second thoughts on a search's candidates."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from condgen.config.search import SearchOptions
from condgen.data.examples import Example
from condgen.errors import CondgenError
from condgen.evaluation.scores import statistics
from condgen.inference.results import Generation
from condgen.inference.score import score
from condgen.interfaces.metric import Metric, Sample
from condgen.model.task import Task


def by_expected_utility(metric: Metric, example: Example, candidates: Sequence[Generation]) -> list[Generation]:
    """Minimum Bayes risk: each candidate's mean score with each candidate, itself included, as the reference."""
    counts = Counter(candidate.text for candidate in candidates)
    pairs = [Sample(output, (reference,), source=example.source) for output in counts for reference in counts]
    sign = 1 if metric.higher_is_better else -1
    utility = dict.fromkeys(counts, 0.0)
    for pair, row in zip(pairs, statistics(metric, pairs).tolist(), strict=True):
        utility[pair.output] += sign * metric.score(row) * counts[pair.references[0]] / len(candidates)
    distinct = {candidate.text: candidate for candidate in reversed(candidates)}
    return _ranked([replace(distinct[text], score=utility[text]) for text in counts])


def by_reverse_model(
    reverse: Task, examples: Sequence[Example], lists: Sequence[Sequence[Generation]], options: SearchOptions
) -> list[list[Generation]]:
    """Adds reverse_weight · log p(input | output) to each candidate's log-probability, under the length penalty."""
    if not all(isinstance(example.source, str) for example in examples) or not reverse.encoders:
        raise CondgenError("reverse needs inputs that are text, and a model that writes them from the outputs.")
    pairs = [
        (Example(each.text, place=example.place), example.source)
        for example, own in zip(examples, lists, strict=True)
        for each in own
    ]
    backward = iter(score(reverse, [output for output, _ in pairs], [source for _, source in pairs]))

    def rescored(candidate: Generation) -> Generation:
        gain = max(next(backward), -1e30) / (len(candidate.tokens) + 1) ** options.applied_length_penalty
        return replace(candidate, score=candidate.score + options.reverse_weight * gain)

    return [_ranked(list(map(rescored, own))) for own in lists]


def _ranked(candidates: list[Generation]) -> list[Generation]:
    return sorted(candidates, key=lambda candidate: -candidate.score)
