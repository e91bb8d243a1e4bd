"""The examples that a report shows: the worst and the best outputs, each beside its input and its references."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from condgen.data.examples import Example
from condgen.evaluation.fields import as_record, values_by_path, wrong_fields
from condgen.evaluation.scores import make_metrics, statistics
from condgen.inference.model import Model
from condgen.inference.results import Evaluation, Generation, TokenDetail
from condgen.interfaces.metric import Metric, Sample
from condgen.report.views import View, views_of, words_of


@dataclass(frozen=True)
class Field:
    """One field of a case. Its values are JSON, or empty where a record lacks it."""

    path: str
    output: str
    reference: str
    is_wrong: bool


@dataclass(frozen=True)
class Case:
    place: str
    score: float
    views: list[View]  # none for a blank input
    output: Generation
    words: list[TokenDetail]  # none if the model cannot explain it
    references: Sequence[str]
    fields: list[Field]


@dataclass(frozen=True)
class Ranking:
    scored: int  # the examples that have a reference
    matches: int  # those whose output equals one
    worst: list[Case]
    best: list[Case]


def rank(
    model: Model,
    task: str,
    examples: Sequence[Example],
    result: Evaluation,
    metric_name: str,
    shown: int,
    search: Mapping[str, Any],
) -> Ranking:
    """The worst are outputs that match no reference. The best match one, or else beat all the worst that are shown.

    Among equal scores, a record with more fields is more wrong or more right.
    """
    codec, samples, outputs = model.codec(task), result.samples, result.generations
    metric, exact_match = make_metrics([metric_name, "exact_match"]).values()
    scored = [index for index, sample in enumerate(samples) if any(sample.references)]
    scored.sort(key=lambda index: -len(values_by_path(outputs[index].record)))
    scores = list(map(metric.score, statistics(metric, samples).tolist()))
    is_match = statistics(exact_match, samples)[:, 0] > 0
    ranked = sorted(scored, key=lambda index: (is_match[index], scores[index]))
    worst = [index for index in ranked[:shown] if not is_match[index]]
    bar = scores[worst[-1]] if worst else 0
    ranked = sorted(scored, key=lambda index: (not is_match[index], -scores[index]))
    best = [index for index in ranked[:shown] if is_match[index] or scores[index] > bar]
    combined = {key: search[key] for key in ("ensemble", "fusion", "fusion_weight") if key in search}

    def case(index: int) -> Case:
        example, output = examples[index], outputs[index]
        views, words = list[View](), list[TokenDetail]()
        if not codec.is_blank(example):
            if hasattr(model, "network") and (output.text or output.log_prob):  # nothing is searched for silence
                words = words_of(model.explain(example, output, task=task, **combined).details)
            positions = len(words[0].attention) if words and words[0].attention else None
            views = views_of(codec, example, model.pieces(example, output, task=task), positions)
        fields = _fields(metric, samples[index]) if codec.tokenizer.writes_records else []
        place = Path(example.place).name if ":" in example.place else f"example {index + 1}"
        return Case(place, scores[index], views, output, words, example.references, fields)

    return Ranking(len(scored), int(is_match.sum()), list(map(case, worst)), list(map(case, best)))


def _fields(metric: Metric, sample: Sample) -> list[Field]:
    """The output's fields beside those of the reference that it agrees with best."""
    alone = (replace(sample, references=(reference,)) for reference in sample.references)
    nearest = min(alone, key=lambda sample: len(wrong_fields([metric], sample)))
    wrong = wrong_fields([metric], nearest)
    sides = [values_by_path(as_record(text)) for text in (nearest.output, *nearest.references)]
    output, reference = ({path: json.dumps(side[path], ensure_ascii=False) for path in side} for side in sides)
    return [Field(path, output.get(path, ""), reference.get(path, ""), path in wrong) for path in output | reference]
