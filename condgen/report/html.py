"""The HTML report: what was measured, learning curves, metrics with their intervals, and the worst and best outputs."""

import base64
import io
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from condgen.atomic import write_atomically
from condgen.config.calibration import Calibration
from condgen.data.codec import Codec
from condgen.data.examples import Example
from condgen.errors import CondgenError
from condgen.evaluation.resampling import Statistics, interval, mean_score
from condgen.evaluation.scores import MetricSpec, make_metrics, statistics
from condgen.folder import ModelFolder
from condgen.inference.calibration import Criterion
from condgen.inference.model import Model
from condgen.inference.results import Evaluation
from condgen.interfaces.metric import FieldScore, Metric
from condgen.report import charts
from condgen.report.cases import Ranking, rank
from condgen.report.charts import Reliability

_LENGTH_GROUPS = 5
_LengthGroup = tuple[float, float, int, float]  # the least and the greatest length, examples, the first metric


@dataclass(frozen=True)
class _Section:
    task: str
    measured: Mapping[str, str]  # the model, the data and the search
    charts: list[charts.Chart]
    kept: int | None  # the step of the saved weights
    scores: list[tuple[str, float, float, float, str]]  # a name, a score, its interval, its signature
    groups: Mapping[str, Mapping[str, float]]
    fields: Mapping[str, FieldScore]
    ranked_by: str  # the metric of the cases
    calibration: Calibration | None = None
    reliability: Reliability | None = None  # if the calibration holds for this search
    length_unit: str = ""
    by_length: list[_LengthGroup] = field(default_factory=list)
    ranking: Ranking | None = None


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
    every task. `search` options are as for `Model.generate`. An exported model's has no probabilities or attention.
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
    pages.filters |= {"jpeg": _as_jpeg, "address": _as_address, "weights": _scaled, "direction": _direction}
    page = pages.get_template("report.html").render(
        name=_folder_name(model.folder) if model.folder else "Model",
        sections=sections,
        width=charts.WIDTH,
        height=charts.HEIGHT,
        side=charts.SIDE,
    )
    write_atomically(Path(out), page.encode(errors="replace"))


def _section(
    model: Model, task: str, examples: list[Example], split: str, shown: int, search: Mapping[str, Any]
) -> _Section:
    codec, specs = model.codec(task), _metrics(model, task)
    tokenizer = codec.tokenizer
    ranked_by = tokenizer.default_metrics[-1] if tokenizer.writes_records and tokenizer.default_metrics else "chrf"
    result = model.evaluate(examples, metrics=[*specs, ranked_by] if codec.sources else specs, task=task, **search)
    metrics = make_metrics(specs)
    tables = {label: statistics(metric, result.samples)[None] for label, metric in metrics.items()}
    scores = [
        (label, result.scores[label], *interval(metric, tables[label]), metric.signature())
        for label, metric in metrics.items()
    ]
    curves, kept = charts.read_log(ModelFolder(model.folder).log_path, task) if model.folder else ([], None)
    measured = {"Model": _describe_model(model, task, kept), "Data": _describe_data(examples, split)}
    measured |= {"Search": _describe_search(model, search)} if result.generations else {}
    section = _Section(task, measured, curves, kept, scores, result.scores.groups, result.scores.fields, ranked_by)
    if not codec.sources:  # without inputs, no output is better than another
        return section
    scored, first = [index for index, example in enumerate(examples) if any(example.references)], next(iter(metrics))
    lengths, units = zip(*(_length(codec, examples[index]) for index in scored), strict=True)
    return replace(
        section,
        calibration=model.calibrations.get(task),
        reliability=_reliability(model, task, result),
        length_unit=next(filter(None, units), "positions"),
        by_length=_by_length(np.array(lengths), metrics[first], tables[first][:, scored]),
        ranking=rank(model, task, examples, result, ranked_by, shown, search),
    )


def _metrics(model: Model, task: str) -> Sequence[MetricSpec]:
    """The task's own; of an exported model, those that need only its outputs."""
    specs = model.config.tasks[task].metrics
    if hasattr(model, "network"):
        return specs
    return [spec for spec in specs if not spec.load("metric")[0].needs_model] or ["chrf"]


def _reliability(model: Model, task: str, result: Evaluation) -> Reliability | None:
    if not result.parts:
        return None
    calibration = model.calibrations[task]
    scored = [index for index, sample in enumerate(result.samples) if any(sample.references)]
    right = Criterion.parse(calibration.right, model, task)([result.samples[index] for index in scored])
    outputs = [result.generations[index] for index in scored]
    accepted = sum(bool(output.accepted) for output in outputs)
    return charts.reliability([output.confidence or 0.0 for output in outputs], right, accepted, calibration.accuracy)


def _folder_name(folder: Path) -> str:
    """So many folders are called "model" that the one around it is named too, unless that is the user's home."""
    return f"{folder.parent.name}/model" if folder.name == "model" and folder.parent != Path.home() else folder.name


def _describe_model(model: Model, task: str, kept: int | None) -> str:
    config, settings = model.config, model.config.tasks[task]
    modules = [*(config.encoders[name] for name in settings.encoders.values()), config.decoders[settings.decoder]]
    *names, last = (Path((module.model_extra or {}).get("model") or module.type).name for module in modules)
    size = model.backend.describe()
    if hasattr(model, "network"):
        size = f"{sum(weight.numel() for weight in model.task(task).parameters()):,} parameters"
    return f"{' + '.join(names) or 'no encoder'} → {last}, {size}" + (f", as at step {kept:,}" if kept else "")


def _describe_data(examples: Sequence[Example], split: str) -> str:
    files = list({Path(row.place.rpartition(":")[0]).name: None for row in examples if ":" in row.place})
    return f"{len(examples):,} {split} examples" + (f", from {', '.join(files[:3])}" if files else "")


def _describe_search(model: Model, search: Mapping[str, Any]) -> str:
    """The method, and every setting that is not the default. A report is passed on, so it gives no model's path."""
    settings = model.config.search.model_dump(exclude_defaults=True) | dict(search)
    method, beam = settings.pop("method", None) or "beam", settings.pop("beam", None) or model.config.search.beam
    for key in ("ensemble", "fusion", "reverse"):
        others = given if isinstance(given := settings.get(key), list | tuple) else [given]
        settings[key] = " + ".join(_name_of(other) for other in others if other is not None) or None
    shown = (f"{key} {getattr(value, '__name__', value)!s:.80}" for key, value in settings.items() if value is not None)
    return ", ".join([f"beam {beam}" if method == "beam" else method, *shown])


def _name_of(model: Any) -> str:
    folder = model if isinstance(model, str | os.PathLike) else getattr(model, "folder", None)
    return _folder_name(Path(folder).absolute()) if folder else "a model"


def _length(codec: Codec, example: Example) -> tuple[float, str | None]:
    """An input's length, and its unit."""
    if codec.is_blank(example):
        return 0, None
    values = codec.values(example)
    if all(durations := [featurizer.duration(value) or 0 for featurizer, value in values]):
        return round(sum(durations), 1), "seconds"
    labels = [featurizer.labels(value) for featurizer, value in values]
    if all(parts := [sum(bool(label.box) for label in source) for source in labels]):
        return sum(parts), "parts"
    return sum(map(len, labels)) if all(labels) else codec.lengths(codec.encode([example])[0])[0], "positions"


def _by_length(lengths: np.ndarray, metric: Metric, table: Statistics) -> list[_LengthGroup]:
    ranks = np.searchsorted(np.sort(lengths), lengths)  # equal lengths share a rank, and so a group
    groups = ranks * _LENGTH_GROUPS // len(lengths)
    return [
        (lengths[mask].min(), lengths[mask].max(), mask.sum(), mean_score(metric, table[:, mask].sum(1)))
        for mask in (groups == group for group in np.unique(groups))
    ]


def _direction(text: str) -> str:
    """That of most of its letters. A browser goes by the first, which may be a foreign name's."""
    kinds = Counter(map(unicodedata.bidirectional, text))
    return "rtl" if kinds["R"] + kinds["AL"] > kinds["L"] else "ltr"


def _scaled(weights: Sequence[float] | None) -> str:
    """In hundredths of the largest, so that the small weights of a long input survive the rounding."""
    top = max(weights or [0]) or 1
    return " ".join(str(round(100 * weight / top)) for weight in weights or ())


def _as_jpeg(pixels: Any) -> tuple[str, bytes]:
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
    return "image/jpeg", file.getvalue()


def _as_address(media: tuple[str, bytes]) -> str:
    return f"data:{media[0]};base64,{base64.b64encode(media[1]).decode()}"
