"""Runs one task over examples, in batches of like length: to generate, to score, and to evaluate."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch

from condgen.config.schema import SearchOptions
from condgen.data.batching import plan_batches
from condgen.data.codec import Batch, Item
from condgen.data.examples import Example, is_blank
from condgen.evaluation.scores import Scores, score_samples
from condgen.interfaces.metric import Metric, Sample
from condgen.model.hardware import autocast
from condgen.model.task import Task
from condgen.search.beam import beam_search

_SCORING_TOKENS = 1000
_SEARCH_TOKENS = 16_000  # shrinks the batches of very long sources


@dataclass(frozen=True)
class Generation:
    """One output."""

    text: str
    _: KW_ONLY
    tokens: tuple[int, ...]
    """Its ids, without STOP. Passing the Generation to `score` scores exactly these."""
    log_prob: float
    """The natural log of its probability, STOP included."""
    score: float
    """What outputs are ranked by: `log_prob` under the length penalty."""
    finished: bool
    """False if the output was cut off at the length limit."""
    n_best: tuple["Generation", ...] = ()
    """The best outputs, this one first, where more than one was asked for."""


@dataclass(frozen=True)
class Evaluation:
    scores: Scores
    samples: list[Sample]
    """Each example's source, output and references."""


def generate(task: Task, examples: Sequence[Example], options: SearchOptions) -> list[Generation]:
    """`options.max_length` must be set. A blank source gives the empty output."""
    items = [task.codec.encode(example) for example in examples]
    blank = [bool(task.encoders) and is_blank(example.source) for example in examples]

    def search(indices: list[int], batch: Batch) -> Iterator[Generation]:
        limits = [0 if blank[index] else options.max_length or 0 for index in indices]
        with autocast(options.precision, task.device):
            found = beam_search(task, batch, limits, options)
        for index, hypotheses in zip(indices, found, strict=True):
            best = [
                Generation(
                    task.codec.decode(items[index], hypothesis.tokens),
                    tokens=hypothesis.tokens,
                    log_prob=hypothesis.log_prob,
                    score=hypothesis.score,
                    finished=hypothesis.finished or blank[index],
                )
                for hypothesis in hypotheses
            ]
            yield replace(best[0], n_best=tuple(best)) if options.n_best > 1 else best[0]

    rows = max(1, min(options.batch_size, _SEARCH_TOKENS // options.beam))
    return _in_batches(task, items, search, _SEARCH_TOKENS, rows)


def score(task: Task, items: Sequence[Item]) -> list[float]:
    """The log-probability of each item's target, in fp32."""
    return _in_batches(task, items, lambda _, batch: task.score(batch).sum(1).tolist(), _SCORING_TOKENS)


def evaluate(
    task: Task, examples: Sequence[Example], metrics: Mapping[str, Metric], options: SearchOptions
) -> Evaluation:
    """Generates, or scores the references, or both: whatever the metrics need."""
    samples = [Sample("", example.references or ("",), source=example.source) for example in examples]
    if not all(metric.needs_model for metric in metrics.values()):
        outputs = generate(task, examples, options)
        samples = [replace(sample, output=output.text) for sample, output in zip(samples, outputs, strict=True)]
    if any(metric.needs_model for metric in metrics.values()):
        groups = [task.codec.pairs(example) for example in examples]
        log_probs = iter(score(task, [item for group in groups for item in group]))
        samples = [
            replace(
                sample,
                reference_log_prob=sum(islice(log_probs, len(group))),
                reference_tokens=sum(task.codec.lengths(item)[1] for item in group),
            )
            for sample, group in zip(samples, groups, strict=True)
        ]
    return Evaluation(score_samples(metrics, samples), samples)


def _in_batches(
    task: Task,
    items: Sequence[Item],
    run: Callable[[list[int], Batch], Any],
    tokens: int,
    rows: int | None = None,
) -> list[Any]:
    """Applies `run` to batches, and returns what it yields for each item, in the items' order."""
    results: list[Any] = [None] * len(items)
    lengths = np.array([task.codec.lengths(item) for item in items], np.int32).reshape(-1, 2)
    with _inference(task):
        for planned in plan_batches(lengths, tokens, rows=rows):
            indices = planned.tolist()
            batch = task.codec.collate([items[index] for index in indices]).to(task.device)
            for index, result in zip(indices, run(indices, batch), strict=True):
                results[index] = result
    return results


@contextmanager
def _inference(task: Task) -> Iterator[None]:
    was_training = task.training
    task.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        task.train(was_training)
