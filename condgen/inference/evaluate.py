"""Scores a task on examples."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from condgen.data.examples import Example
from condgen.evaluation.scores import score_samples
from condgen.inference.results import Evaluation, Generation
from condgen.interfaces.metric import Metric, Sample

_TIE = 1e-3


class Generates(Protocol):
    """A model under one set of search settings."""

    def generate(self, examples: Sequence[Example], *, last: bool = True) -> list[Generation]:
        """An output for each example; the empty one for a blank source. `last` says that no more will come."""

    def with_reference_scores(self, examples: Sequence[Example], samples: list[Sample]) -> list[Sample]:
        """`samples` with the model's log-probability of their references."""


def evaluate(
    generator: Generates, examples: Sequence[Example], metrics: Mapping[str, Metric], exact: Generates | None = None
) -> Evaluation:
    """Generates, or scores the references, or both: whatever the metrics need. `exact` adds the kinds of error."""
    samples = [Sample("", example.references or ("",), source=example.source) for example in examples]
    outputs: list[Generation] = []
    if exact or not all(metric.needs_model for metric in metrics.values()):
        outputs = generator.generate(examples)
        samples = [replace(sample, output=output.text) for sample, output in zip(samples, outputs, strict=True)]
    if any(metric.needs_model for metric in metrics.values()):
        samples = generator.with_reference_scores(examples, samples)
    scores = score_samples(metrics, samples, [example.group for example in examples])
    if exact:
        scores.update(error_shares(samples, outputs, exact.generate(examples)))
    return Evaluation(scores, samples, generations=tuple(outputs))


def error_shares(
    samples: Sequence[Sample], outputs: Sequence[Generation], best: Sequence[Generation]
) -> dict[str, float]:
    """Percentages. A search error misses a more probable output. A model error is a proved best, yet no reference."""
    missed = [exact.log_prob > output.log_prob + _TIE for output, exact in zip(outputs, best, strict=True)]
    wrong = [
        bool(exact.proved) and any(sample.references) and exact.text.split() not in map(str.split, sample.references)
        for sample, exact in zip(samples, best, strict=True)
    ]
    counts = {"search_errors": missed, "model_errors": wrong, "unproved": [exact.proved is False for exact in best]}
    return {name: 100 * sum(flags) / len(flags) for name, flags in counts.items()}
