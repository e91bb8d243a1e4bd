"""The HTML report: learning curves, metrics with confidence intervals, and the best and worst outputs."""

import base64
import io
import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from condgen.atomic import write_atomically
from condgen.data.examples import Example
from condgen.errors import CondgenError
from condgen.evaluation.resampling import interval, mean_score
from condgen.evaluation.scores import make_metrics, statistics
from condgen.inference.model import Model
from condgen.inference.results import Generation
from condgen.model.folder import ModelFolder
from condgen.report.views import View, views_of

_LENGTH_GROUPS = 5
_CHART_WIDTH, _CHART_HEIGHT = 165, 100


@dataclass(frozen=True)
class _Chart:
    title: str
    points: list[tuple[float, float]]  # in pixels
    steps: float  # at the right edge
    low: float
    high: float


@dataclass(frozen=True)
class _Case:
    chrf: float
    views: list[View]
    output: Generation
    references: Sequence[str]


@dataclass(frozen=True)
class _Section:
    task: str
    about: str
    charts: list[_Chart]
    scores: list[tuple[str, float, float, float, str]]  # a name, a score, its interval, its signature
    by_length: list[tuple[int, int, int, float]]  # least and most positions, examples, the first metric
    cases: Mapping[str, list[_Case]]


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
    """Writes a self-contained HTML report to `out`: learning curves, metrics, and the `shown` best and worst outputs.

    It scores `examples`, or else the `split`: by default test, or dev where there is none. It covers `task`, or else
    every task. `search` options are as for `Model.generate`.
    """
    if Path(out).suffix.lower() not in (".html", ".htm") or shown < 0:
        raise CondgenError(f"A report needs a name that ends in .html, not {out}, and 0 or more examples to show.")
    sections = []
    for name in [model.task(task).name] if task or examples is not None else model.config.tasks:
        chosen = split or model.config.tasks[name].data.splits[-1]
        rows = model.examples(chosen, task=name) if examples is None else list(examples)
        about = f"{len(rows):,} {chosen if examples is None else 'given'} examples"
        sections.append(_section(model, name, rows, about, shown, search))
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    pages.filters |= {"jpeg": _as_jpeg, "weights": lambda values: " ".join(f"{value:.2f}" for value in values or ())}
    page = pages.get_template("report.html").render(
        name=model.folder and model.folder.name, sections=sections, width=_CHART_WIDTH, height=_CHART_HEIGHT
    )
    write_atomically(Path(out), page.encode(errors="replace"))


def _section(
    model: Model, name: str, examples: list[Example], about: str, shown: int, search: Mapping[str, Any]
) -> _Section:
    task, specs = model.task(name), model.config.tasks[name].metrics
    result = model.evaluate(examples, metrics=[*specs, "chrf"] if task.encoders else specs, task=name, **search)
    metrics = make_metrics(specs)
    tables = {label: statistics(metric, result.samples)[None] for label, metric in metrics.items()}
    scores = [
        (label, result.scores[label], *interval(metric, tables[label]), metric.signature())
        for label, metric in metrics.items()
    ]
    charts = [_line_chart(title, values) for title, values in _learning_curves(model, name).items()]
    if not task.encoders:  # without inputs, no output is better than another
        return _Section(name, about, charts, scores, [], {})

    filled = np.array([index for index, example in enumerate(examples) if not task.codec.is_blank(example)], int)
    lengths = np.array([task.codec.lengths(task.codec.encode([examples[index]])[0])[0] for index in filled], int)
    ranks = np.searchsorted(np.sort(lengths), lengths)  # equal lengths share a rank, and so a group
    groups = ranks * _LENGTH_GROUPS // max(len(lengths), 1)
    label, first = next(iter(metrics.items()))
    by_length = [
        (lengths[mask].min(), lengths[mask].max(), mask.sum(), mean_score(first, tables[label][:, filled[mask]].sum(1)))
        for mask in (groups == group for group in np.unique(groups))
    ]

    chrf = make_metrics(["chrf"])["chrf"]
    chrfs = list(map(chrf.score, statistics(chrf, result.samples).tolist()))
    ranked = sorted(filled.tolist(), key=lambda index: -chrfs[index])

    def case(index: int) -> _Case:
        output = model.explain(examples[index], result.generations[index], task=name)
        weights = output.details[0].attention
        views = views_of(task, examples[index], len(weights) if weights else None)
        return _Case(chrfs[index], views, output, examples[index].references)

    cases = {"Best": list(map(case, ranked[:shown])), "Worst": list(map(case, ranked[shown:][::-1][:shown]))}
    return _Section(name, about, charts, scores, by_length, cases)


def _learning_curves(model: Model, task: str) -> dict[str, list[tuple[float, float]]]:
    """The finite (step, value) pairs in the training log, by title."""
    log = ModelFolder(model.folder).log_path if model.folder else None
    series: dict[str, list[tuple[float, float]]] = {}
    for line in log.read_bytes().splitlines() if log and log.exists() else ():
        try:
            event = json.loads(line)
            if event["event"] == "train":
                values = {"training loss": event["loss"], **event["auxiliary"]} if event["task"] == task else {}
            else:
                values = {f"dev {metric}": value for metric, value in event["scores"][task].items()}
            for title, value in values.items():
                if math.isfinite(float(value)):
                    series.setdefault(title, []).append((float(event["step"]), float(value)))
        except (ValueError, KeyError, TypeError):  # a line that a crash cut short
            break
    return series


def _line_chart(title: str, curve: Sequence[tuple[float, float]]) -> _Chart:
    steps, values = zip(*curve, strict=True)
    last, low, high = max(steps), min(values), max(values)
    xs = [round(_CHART_WIDTH * step / (last or 1), 1) for step in steps]
    ys = [round(_CHART_HEIGHT * ((high - value) / (high - low) if high > low else 0.5), 1) for value in values]
    return _Chart(title, list(zip(xs, ys, strict=True)), last, low, high)


def _as_jpeg(pixels: Any) -> str:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=90)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
