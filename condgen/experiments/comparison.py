"""Systems side by side, with confidence intervals and significance."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from condgen.errors import CondgenError, at
from condgen.evaluation.resampling import TRIALS, interval, mean_score, p_value
from condgen.evaluation.scores import MetricSpec, make_metrics, make_samples, statistics
from condgen.inference.results import Evaluation
from condgen.interfaces.metric import Sample

logger = logging.getLogger("condgen")
System = Evaluation | Sequence[Evaluation] | Sequence[str]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """One system under one metric."""

    system: str
    metric: str
    score: float
    low: float
    high: float
    """With `low`, the 95% bootstrap interval over the examples."""
    p: float | None
    """Of the difference from the first system, by paired randomization; None for that system itself."""


def compare(
    systems: Mapping[str, System],
    references: Sequence[str | Sequence[str]] | None = None,
    metrics: Iterable[MetricSpec] = ("bleu", "chrf"),
    *,
    sources: Sequence[Any] | None = None,
    trials: int = TRIALS,
) -> list[Comparison]:
    """Tests each system against the first.

    A system is an `Evaluation`; or one for each of several seeds, whose scores are averaged; or a list of
    outputs, which needs `references`.
    """
    if not isinstance(systems, Mapping):
        raise CondgenError('Give the systems by name, as in {"base": first, "wide": second}.')
    built, runs = make_metrics(metrics), {}
    for name, system in systems.items():
        with at(name):
            runs[name] = _runs(system, references, sources, not all(each.needs_model for each in built.values()))
    every = [run for system in runs.values() for run in system]
    if not every or not every[0] or trials < 1:
        raise CondgenError("There is nothing to compare. Give systems with examples, and at least one trial.")
    if len({tuple(sample.references for sample in run) for run in every}) > 1 or len(set(map(len, runs.values()))) > 1:
        raise CondgenError("The systems must have as many runs as one another, all on the same examples.")
    rows = []
    for label, metric in built.items():
        if metric.needs_model and not all(any(sample.reference_tokens for sample in run) for run in every):
            raise CondgenError(f"{label} needs every system to be a model, evaluated with that metric.")
        if metric.needs_model and len({sum(sample.reference_tokens for sample in run) for run in every}) > 1:
            logger.warning(f"The models split the references into different tokens, so {label} does not compare them.")
        tables = {name: np.stack([statistics(metric, run) for run in system]) for name, system in runs.items()}
        first = next(iter(tables.values()))
        for name, table in tables.items():
            low, high = interval(metric, table, trials)
            p = None if table is first else p_value(metric, first, table, trials)
            rows.append(
                Comparison(system=name, metric=label, score=mean_score(metric, table.sum(1)), low=low, high=high, p=p)
            )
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
