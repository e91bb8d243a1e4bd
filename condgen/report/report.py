"""One HTML page about a model."""

import base64
import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from condgen.report.charts import HEIGHT, WIDTH, Chart, line_chart
from condgen.report.views import View, views_of

_LENGTH_GROUPS = 5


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
    charts: list[Chart]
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
    """Writes a page that needs no other file: for every task or the named one, with the `shown` best and worst outputs.

    It scores `examples`, or else the `split`: by default test, or dev where there is none.
    """
    if Path(out).suffix.lower() not in (".html", ".htm") or shown < 0:
        raise CondgenError(f"A report needs a name that ends in .html, not {out}, and 0 or more examples to show.")
    sections = []
    for name in [model.task(task).name] if task or examples is not None else model.config.tasks:
        chosen = split or model.config.tasks[name].data.splits[-1]
        rows = model.examples(chosen, task=name) if examples is None else list(examples)
        sections.append(
            _section(
                model, name, rows, f"{len(rows):,} {chosen if examples is None else 'given'} examples", shown, search
            )
        )
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    pages.filters |= {"jpeg": _as_jpeg, "weights": lambda values: " ".join(f"{value:.2f}" for value in values or ())}
    page = pages.get_template("report.html").render(
        name=model.folder and model.folder.name, sections=sections, width=WIDTH, height=HEIGHT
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
    charts = list(filter(None, _charts(model, name)))
    if not task.encoders:  # without inputs, no output is better than another
        return _Section(name, about, charts, scores, [], {})

    filled = np.array([index for index, example in enumerate(examples) if not task.is_blank(example)], int)
    lengths = np.array([task.codec.lengths(task.codec.encode([examples[index]])[0])[0] for index in filled], int)
    groups = (
        np.searchsorted(np.sort(lengths), lengths) * _LENGTH_GROUPS // max(len(lengths), 1)
    )  # equal lengths stay together
    label, first = next(iter(metrics.items()))
    by_length = [
        (lengths[own].min(), lengths[own].max(), own.sum(), mean_score(first, tables[label][:, filled[own]].sum(1)))
        for own in (groups == group for group in np.unique(groups))
    ]

    chrf = make_metrics(["chrf"])["chrf"]
    each = list(map(chrf.score, statistics(chrf, result.samples).tolist()))
    ranked = sorted(filled.tolist(), key=lambda index: -each[index])

    def case(index: int) -> _Case:
        output = model.explain(examples[index], result.generations[index], task=name)
        weights = output.details[0].attention
        return _Case(
            each[index],
            views_of(task, examples[index], len(weights) if weights else None),
            output,
            examples[index].references,
        )

    cases = {"Best": list(map(case, ranked[:shown])), "Worst": list(map(case, ranked[shown:][::-1][:shown]))}
    return _Section(name, about, charts, scores, by_length, cases)


def _charts(model: Model, task: str) -> Iterator[Chart | None]:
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
                series.setdefault(title, []).append((float(event["step"]), float(value)))
        except (ValueError, KeyError, TypeError):  # a line that a crash cut short
            break
    return (line_chart(title, values) for title, values in series.items())


def _as_jpeg(pixels: Any) -> str:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=90)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
