"""The HTML report: what was measured, learning curves, metrics with their intervals, and the worst and best outputs."""

import base64
import io
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from condgen.atomic import write_atomically
from condgen.config.calibration import Calibration
from condgen.data.examples import Example
from condgen.errors import CondgenError
from condgen.evaluation.fields import as_record, values_by_path, wrong_fields
from condgen.evaluation.resampling import Statistics, interval, mean_score
from condgen.evaluation.scores import make_metrics, statistics
from condgen.folder import ModelFolder
from condgen.inference.calibration import Criterion
from condgen.inference.model import Model
from condgen.inference.results import Evaluation, TokenDetail
from condgen.interfaces.metric import FieldScore, Metric, Sample
from condgen.model.task import Task
from condgen.report import charts
from condgen.report.charts import Reliability
from condgen.report.views import View, views_of, words_of

_LENGTH_GROUPS = 5
_LengthGroup = tuple[int, int, int, float]  # least and most positions, examples, the first metric


@dataclass(frozen=True)
class _Field:
    """One field of a case. Its values are JSON, or empty where a record lacks it."""

    path: str
    output: str
    reference: str
    is_wrong: bool


@dataclass(frozen=True)
class _Case:
    score: float
    views: list[View]
    words: list[TokenDetail]
    finished: bool
    references: Sequence[str]
    fields: list[_Field]


@dataclass(frozen=True)
class _Section:
    task: str
    measured: Mapping[str, str]  # the model, the data and the search
    charts: list[charts.Chart]
    scores: list[tuple[str, float, float, float, str]]  # a name, a score, its interval, its signature
    groups: Mapping[str, Mapping[str, float]]
    fields: Mapping[str, FieldScore]
    ranked_by: str  # the metric of the cases
    calibration: Calibration | None = None
    reliability: Reliability | None = None  # if the calibration holds for this search
    by_length: list[_LengthGroup] = field(default_factory=list)
    cases: Mapping[str, list[_Case]] = field(default_factory=dict)


def write_report(
    model: Model,
    out: str | os.PathLike[str],
    examples: Iterable[Example] | None = None,
    *,
    split: str | None = None,
    task: str | None = None,
    shown: int = 5,
    **search: Any,
) -> None:
    """Writes a self-contained HTML report to `out`: learning curves, metrics, and the `shown` worst and best outputs.

    It scores `examples`, or else the `split`: by default test, or dev where there is none. It covers `task`, or else
    every task. `search` options are as for `Model.generate`.
    """
    if Path(out).suffix.lower() not in (".html", ".htm") or shown < 0:
        raise CondgenError(f"A report needs a name that ends in .html, not {out}, and 0 or more examples to show.")
    sections = []
    for name in [model.task_name(task)] if task or examples is not None else model.config.tasks:
        chosen = split or model.config.tasks[name].data.splits[-1]
        rows = model.examples(chosen, task=name) if examples is None else list(examples)
        sections.append(_section(model, name, rows, chosen if examples is None else "given", shown, search))
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    pages.filters |= {"jpeg": _as_jpeg, "address": _as_address, "weights": _scaled}
    page = pages.get_template("report.html").render(
        name=model.folder and model.folder.name,
        sections=sections,
        width=charts.WIDTH,
        height=charts.HEIGHT,
        side=charts.SIDE,
    )
    write_atomically(Path(out), page.encode(errors="replace"))


def _section(
    model: Model, name: str, examples: list[Example], split: str, shown: int, search: Mapping[str, Any]
) -> _Section:
    task, specs = model.task(name), model.config.tasks[name].metrics
    tokenizer = task.codec.tokenizer
    ranked_by = tokenizer.default_metrics[-1] if tokenizer.writes_records and tokenizer.default_metrics else "chrf"
    result = model.evaluate(examples, metrics=[*specs, ranked_by] if task.encoders else specs, task=name, **search)
    metrics = make_metrics(specs)
    tables = {label: statistics(metric, result.samples)[None] for label, metric in metrics.items()}
    scores = [
        (label, result.scores[label], *interval(metric, tables[label]), metric.signature())
        for label, metric in metrics.items()
    ]
    curves, kept = charts.read_log(ModelFolder(model.folder).log_path, name) if model.folder else ([], None)
    measured = {"Model": _describe_model(model, task, kept), "Data": _describe_data(examples, split)}
    measured |= {"Search": _describe_search(model, search)} if result.generations else {}
    section = _Section(name, measured, curves, scores, result.scores.groups, result.scores.fields, ranked_by)
    if not task.encoders:  # without inputs, no output is better than another
        return section
    filled, first = [i for i, example in enumerate(examples) if not task.codec.is_blank(example)], next(iter(metrics))
    return replace(
        section,
        calibration=model.calibrations.get(name),
        reliability=_reliability(model, name, result),
        by_length=_by_length(task, [examples[index] for index in filled], metrics[first], tables[first][:, filled]),
        cases=_worst_and_best(
            model, task, examples, result, filled, make_metrics([ranked_by])[ranked_by], shown, search
        ),
    )


def _reliability(model: Model, task: str, result: Evaluation) -> Reliability | None:
    if not result.parts:
        return None
    calibration = model.calibrations[task]
    scored = [index for index, sample in enumerate(result.samples) if any(sample.references)]
    right = Criterion.parse(calibration.right, model, task)([result.samples[index] for index in scored])
    outputs = [result.generations[index] for index in scored]
    accepted = sum(bool(output.accepted) for output in outputs)
    return charts.reliability([output.confidence or 0.0 for output in outputs], right, accepted, calibration.accuracy)


def _describe_model(model: Model, task: Task, kept: int | None) -> str:
    config, settings = model.config, model.config.tasks[task.name]
    encoders, decoder = (
        [config.encoders[name] for name in settings.encoders.values()],
        config.decoders[settings.decoder],
    )
    *names, last = (str((module.model_extra or {}).get("model") or module.type) for module in (*encoders, decoder))
    size = f"{sum(weight.numel() for weight in task.parameters()):,} parameters"
    return f"{' + '.join(names) or 'no encoder'} → {last}, {size}" + (f", as at step {kept:,}" if kept else "")


def _describe_data(examples: Sequence[Example], split: str) -> str:
    files = list({Path(row.place.rpartition(":")[0]).name: None for row in examples if ":" in row.place})
    return f"{len(examples):,} {split} examples" + (f", from {', '.join(files[:3])}" if files else "")


def _describe_search(model: Model, search: Mapping[str, Any]) -> str:
    """The method, and every setting that is not the default."""
    settings = model.config.search.model_dump(exclude_defaults=True) | dict(search)
    method, beam = settings.pop("method", None) or "beam", settings.pop("beam", None) or model.config.search.beam
    others = (f"{key} {value!s:.80}" for key, value in settings.items() if value is not None)
    return ", ".join([f"beam {beam}" if method == "beam" else method, *others])


def _by_length(task: Task, examples: Sequence[Example], metric: Metric, table: Statistics) -> list[_LengthGroup]:
    lengths = np.array([task.codec.lengths(task.codec.encode([example])[0])[0] for example in examples], int)
    ranks = np.searchsorted(np.sort(lengths), lengths)  # equal lengths share a rank, and so a group
    groups = ranks * _LENGTH_GROUPS // max(len(lengths), 1)
    return [
        (lengths[mask].min(), lengths[mask].max(), mask.sum(), mean_score(metric, table[:, mask].sum(1)))
        for mask in (groups == group for group in np.unique(groups))
    ]


def _worst_and_best(
    model: Model,
    task: Task,
    examples: Sequence[Example],
    result: Evaluation,
    filled: list[int],
    metric: Metric,
    shown: int,
    search: Mapping[str, Any],
) -> dict[str, list[_Case]]:
    """The worst come from the lower half, and the best are better than all of those.

    Of records, the worst are those with a wrong field. Among equal scores, a longer one is more wrong or more right.
    """
    samples, has_records = result.samples, task.codec.tokenizer.writes_records
    scores = list(map(metric.score, statistics(metric, samples).tolist()))
    if has_records:
        scored = [index for index in filled if any(samples[index].references)]
        longest_first = sorted(scored, key=lambda index: -len(values_by_path(result.generations[index].record)))
        ranked = sorted(longest_first, key=scores.__getitem__)
        worst = [index for index in ranked[:shown] if wrong_fields([metric], samples[index])]
        best = [
            index for index in sorted(longest_first, key=lambda index: -scores[index])[:shown] if index not in worst
        ]
    else:
        ranked = sorted(filled, key=scores.__getitem__)
        worst = ranked[: min(shown, -(-len(ranked) // 2))]
        best = [index for index in ranked[::-1][:shown] if scores[index] > scores[worst[-1]]]
    combined = {key: search[key] for key in ("ensemble", "fusion", "fusion_weight") if key in search}

    def case(index: int) -> _Case:
        output = model.explain(examples[index], result.generations[index], task=task.name, **combined)
        weights, pieces = output.details[0].attention, model.pieces(examples[index], output, task=task.name)
        views = views_of(task.codec, pieces, len(weights) if weights else None)
        words, fields = words_of(output.details), _fields(metric, samples[index]) if has_records else []
        return _Case(scores[index], views, words, output.finished, examples[index].references, fields)

    return {"Worst": list(map(case, worst)), "Best": list(map(case, best))}


def _fields(metric: Metric, sample: Sample) -> list[_Field]:
    """The output's fields beside those of the reference that it agrees with best."""
    alone = (replace(sample, references=(reference,)) for reference in sample.references)
    nearest = min(alone, key=lambda sample: len(wrong_fields([metric], sample)))
    wrong = wrong_fields([metric], nearest)
    sides = [values_by_path(as_record(text)) for text in (nearest.output, *nearest.references)]
    output, reference = ({path: json.dumps(side[path], ensure_ascii=False) for path in side} for side in sides)
    return [_Field(path, output.get(path, ""), reference.get(path, ""), path in wrong) for path in output | reference]


def _scaled(weights: Sequence[float] | None) -> str:
    """In hundredths of the largest, so that the small weights of a long input survive the rounding."""
    top = max(weights or [0]) or 1
    return " ".join(str(round(100 * weight / top)) for weight in weights or ())


def _as_jpeg(pixels: Any) -> tuple[str, bytes]:
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
    return "image/jpeg", file.getvalue()


def _as_address(media: tuple[str, bytes]) -> str:
    return f"data:{media[0]};base64,{base64.b64encode(media[1]).decode()}"
