"""Applies metrics to a corpus."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from condgen.config.schema import Choice
from condgen.data.examples import as_target
from condgen.errors import CondgenError
from condgen.interfaces.metric import FieldScore, Metric, Sample
from condgen.options import validate

logger = logging.getLogger("condgen")
MetricSpec = str | Mapping[str, Any] | Choice


class Scores(dict[str, float]):
    """A dict of each metric's value by name, as in `scores["bleu"]`.

    Attributes:
        signatures: The settings needed to reproduce a score, such as sacreBLEU's signature, for metrics that have any.
        groups: The values for each group of the examples apart, if the data has `group_by`.
        fields: The precision and recall of each field of the records, if a metric such as `field_f1` tells them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.signatures: dict[str, str] = {}
        self.groups: dict[str, dict[str, float]] = {}
        self.fields: dict[str, FieldScore] = {}


def make_metrics(specs: Iterable[MetricSpec]) -> dict[str, Metric]:
    """Metrics by name. A second metric of one type is called bleu_2, and so on."""
    metrics: dict[str, Metric] = {}
    for spec in [specs] if isinstance(specs, str | Mapping | Choice) else specs:
        choice = validate(Choice, spec)
        component, options = choice.load("metric")
        count = sum(type(metric) is component for metric in metrics.values())
        metrics[f"{choice.type}_{count + 1}" if count else choice.type] = component(options)
    return metrics


def ignoring_case(spec: MetricSpec) -> Choice:
    """The same metric with `lowercase` set, if it has that option."""
    choice = validate(Choice, spec)
    offered = "lowercase" in choice.load("metric")[0].Options.model_fields
    return Choice.model_validate(choice.model_dump() | {"lowercase": True}) if offered else choice


def statistics(metric: Metric, samples: Sequence[Sample]) -> NDArray[np.float64]:
    """The metric's sufficient statistics, [samples, columns]. A sample with no reference gets zeros: it is left out."""
    scored = [index for index, sample in enumerate(samples) if any(sample.references)]
    if not scored:
        raise CondgenError("There are no examples with a reference to score.")
    rows = _checked_rows(metric, [samples[index] for index in scored])
    table = np.zeros((len(samples), rows.shape[1]))
    table[scored] = rows
    return table


def sentence_scores(metric: Metric, samples: Sequence[Sample]) -> list[float]:
    """The score of each sample by itself."""
    return list(map(metric.sentence_score, _checked_rows(metric, samples).tolist()))


def _checked_rows(metric: Metric, samples: Sequence[Sample]) -> NDArray[np.float64]:
    rows = metric.statistics(samples)
    if len(rows) != len(samples) or len({np.shape(row) for row in rows}) != 1 or np.ndim(rows[0]) != 1:
        raise CondgenError(f"{type(metric).__name__}.statistics must give each sample one row of numbers.")
    return np.asarray(rows, np.float64)


def report_blank_references(samples: Sequence[Sample]) -> None:
    if blank := [number for number, sample in enumerate(samples, 1) if not any(sample.references)]:
        logger.warning(
            f"The scores leave out {len(blank):,} of the examples, which have no reference; the first is number "
            f"{blank[0]:,}."
        )


def score_samples(
    metrics: Mapping[str, Metric], samples: Sequence[Sample], groups: Sequence[str | None] = ()
) -> Scores:
    """`groups` has the group of each sample, if it has one."""
    scores, members = Scores(), defaultdict(list)
    for index, group in enumerate(groups):
        if group is not None and any(samples[index].references):
            members[group].append(index)
    for name, metric in metrics.items():
        rows = statistics(metric, samples)
        scores[name] = float(metric.score(rows.sum(0).tolist()))
        for group, indices in sorted(members.items()):
            scores.groups.setdefault(group, {})[name] = float(metric.score(rows[indices].sum(0).tolist()))
        scores.fields |= metric.by_field([sample for sample in samples if any(sample.references)])
        if signature := metric.signature():
            scores.signatures[name] = signature
    report_blank_references(samples)
    return scores


def compute_metrics(
    outputs: Sequence[Any],
    references: Sequence[str | Sequence[str]],
    metrics: Iterable[MetricSpec] = ("bleu", "chrf"),
    *,
    sources: Sequence[Any] | None = None,
) -> Scores:
    """Scores existing outputs, as texts or `Generation`s. `references[i]` is one text or several, for `outputs[i]`.

    A metric is a name, or a dict such as {"type": "bleu", "lowercase": True}. `sources` are the inputs, for metrics
    that read them. A metric that needs a model, such as perplexity, is refused: use `Model.evaluate`.
    """
    built = make_metrics(metrics)
    for name, metric in built.items():
        if metric.needs_model:
            raise CondgenError(f"{name} needs a model, not its outputs. Use 'evaluate'.")
    return score_samples(built, make_samples(outputs, references, sources))


def make_samples(
    outputs: Sequence[str], references: Sequence[str | Sequence[str]], sources: Sequence[Any] | None = None
) -> list[Sample]:
    if isinstance(outputs, str) or isinstance(references, str):
        raise CondgenError("Expected lists of outputs and of references, not single texts. Put each in brackets.")
    sources = [None] * len(outputs) if sources is None else sources
    for name, others in (("references", references), ("sources", sources)):
        if len(others) != len(outputs):
            raise CondgenError(f"There are {len(outputs):,} outputs but {name} for {len(others):,}. They must match.")
    return [
        Sample(_text_of(output), as_references(given) or ("",), source=source)
        for output, given, source in zip(outputs, references, sources, strict=True)
    ]


def _text_of(output: Any) -> str:
    """That of a text, a record or a `Generation`."""
    return as_target(output if hasattr(output, "model_dump") else getattr(output, "text", output))


def as_references(given: Any) -> tuple[str, ...]:
    """From one text or record, or several."""
    is_one = isinstance(given, str | Mapping) or hasattr(given, "model_dump") or not isinstance(given, Iterable)
    return tuple(filter(None, map(as_target, [given] if is_one else given)))
