"""Systems side by side, with confidence intervals and significance."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from condgen.errors import CondgenError, at
from condgen.evaluation.resampling import TRIALS, interval, mean_score, p_value
from condgen.evaluation.scores import MetricSpec, make_metrics, make_samples, report_blank_references, statistics
from condgen.inference.results import Evaluation
from condgen.interfaces.metric import Sample

System = Evaluation | Sequence[Evaluation] | Sequence[str]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """One system's score under one metric: a row of what `compare` returns.

    Attributes:
        system: The name that the system was given.
        metric: The metric's name.
        score: The corpus score; for several runs, the mean of theirs.
        low: The lower end of the 95% bootstrap confidence interval over the examples.
        high: Its upper end.
        p: The two-sided p-value of the difference from the first system; None for that system itself.
    """

    system: str
    metric: str
    score: float
    low: float
    high: float
    p: float | None


def compare(
    systems: Mapping[str, System],
    references: Sequence[str | Sequence[str]] | None = None,
    metrics: Iterable[MetricSpec] = ("bleu", "chrf"),
    *,
    sources: Sequence[Any] | None = None,
    trials: int = TRIALS,
) -> list[Comparison]:
    """Scores each named system, and tests it against the first by paired approximate randomization.

    A system is an `Evaluation`; a list of them, one for each seed, whose scores are averaged; or a list of outputs.
    Systems may have different numbers of seeds, but must share their examples. Lists of outputs need `references`, and
    `sources` for metrics that read them. The `trials` resample examples, so variance between seeds is not tested.
    """
    if not isinstance(systems, Mapping):
        raise CondgenError('Give the systems by name, as in {"base": first, "wide": second}.')
    built, runs = make_metrics(metrics), {}
    for name, system in systems.items():
        with at(name):
            runs[name] = _runs(system, references, sources, not all(metric.needs_model for metric in built.values()))
    all_runs = [run for system in runs.values() for run in system]
    if not all_runs or not all_runs[0] or trials < 1:
        raise CondgenError("There is nothing to compare. Give systems with examples, and at least one trial.")
    if len({tuple(sample.references for sample in run) for run in all_runs}) > 1:
        raise CondgenError("The systems' references differ. Evaluate all of them on the same examples, in one order.")
    rows = []
    for label, metric in built.items():
        if metric.needs_model and not all(any(sample.reference_tokens for sample in run) for run in all_runs):
            raise CondgenError(f"{label} needs every system to be a model, evaluated with that metric.")
        if metric.needs_model and len({sum(sample.reference_tokens for sample in run) for run in all_runs}) > 1:
            raise CondgenError(
                f"The models split the references into different tokens, so {label} cannot compare them. "
                "Choose a metric that scores outputs, or models with the same tokenizer."
            )
        tables = {name: np.stack([statistics(metric, run) for run in system]) for name, system in runs.items()}
        first = next(iter(tables.values()))
        for name, table in tables.items():
            score, (low, high) = mean_score(metric, table.sum(1)), interval(metric, table, trials)
            p = None if table is first else p_value(metric, first, table, trials)
            rows.append(Comparison(system=name, metric=label, score=score, low=low, high=high, p=p))
    report_blank_references(all_runs[0])
    return rows


def _runs(
    system: Any, references: Sequence[str | Sequence[str]] | None, sources: Sequence[Any] | None, needs_outputs: bool
) -> list[list[Sample]]:
    listed: Any = [system] if isinstance(system, Evaluation) else system
    if isinstance(listed, str) or not hasattr(listed, "__len__"):
        raise CondgenError("a system is a list of outputs, or what model.evaluate returns.")
    if len(listed) and all(isinstance(run, Evaluation) for run in listed):
        if needs_outputs and not all(run.generations for run in listed):
            raise CondgenError("this evaluation has no outputs. Evaluate with a metric that needs them, such as bleu.")
        return [run.samples for run in listed]
    if references is None:
        raise CondgenError("a list of outputs needs references.")
    return [make_samples(listed, references, sources)]
