"""Scores a task on examples."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from condgen.data.examples import Example
from condgen.evaluation.scores import score_samples
from condgen.inference.generate import Generator
from condgen.inference.results import Evaluation, Generation
from condgen.inference.score import with_reference_scores
from condgen.interfaces.metric import Metric, Sample

_TIE = 1e-3


def evaluate(
    generator: Generator, examples: Sequence[Example], metrics: Mapping[str, Metric], exact: Generator | None = None
) -> Evaluation:
    """Generates, or scores the references, or both: whatever the metrics need. `exact` adds the kinds of error."""
    samples = [Sample("", example.references or ("",), source=example.source) for example in examples]
    outputs: list[Generation] = []
    if exact or not all(metric.needs_model for metric in metrics.values()):
        outputs = generator.generate(examples)
        samples = [replace(sample, output=output.text) for sample, output in zip(samples, outputs, strict=True)]
    if any(metric.needs_model for metric in metrics.values()):
        samples = with_reference_scores(generator.task, examples, samples)
    scores = score_samples(metrics, samples)
    if exact:
        scores.update(error_shares(samples, outputs, exact.generate(examples)))
    return Evaluation(scores, samples, generations=tuple(outputs))


def error_shares(
    samples: Sequence[Sample], outputs: Sequence[Generation], best: Sequence[Generation]
) -> dict[str, float]:
    """Percentages. A search error misses a more probable output. A model error is a proved best, yet no reference."""
    missed = [exact.log_prob > output.log_prob + _TIE for output, exact in zip(outputs, best, strict=True)]
    wrong = [
        bool(exact.proved) and exact.text.split() not in map(str.split, sample.references)
        for sample, exact in zip(samples, best, strict=True)
    ]
    counts = {"search_errors": missed, "model_errors": wrong, "unproved": [exact.proved is False for exact in best]}
    return {name: 100 * sum(flags) / len(flags) for name, flags in counts.items()}
