"""Runs one task over examples, in batches of like length: to generate, to score, and to evaluate."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch

from condgen.config.schema import SearchOptions
from condgen.data.batching import in_chunks, plan_batches
from condgen.data.codec import Batch, Item
from condgen.data.examples import Example, is_blank
from condgen.errors import at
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


_EMPTY = Generation("", tokens=(), log_prob=0.0, score=0.0, finished=True)
_FAILED = Generation("", tokens=(), log_prob=-math.inf, score=-math.inf, finished=False)  # nothing was possible


@dataclass(frozen=True)
class Evaluation:
    """A corpus's scores, and what they were computed from."""

    scores: Scores
    samples: list[Sample]
    """Each example's source, output and references."""
    _: KW_ONLY
    generated: bool = True
    """False if no metric needed outputs, so that the samples have none."""


def generate(task: Task, examples: Sequence[Example], options: SearchOptions) -> list[Generation]:
    """`options.max_length` must be set. A blank source gives the empty output, with certainty."""

    def search(items: list[Item], batch: Batch) -> Iterator[Generation]:
        with autocast(options.precision, task.device):
            found = beam_search(task, batch, [options.max_length or 0] * len(items), options)
        for item, hypotheses in zip(items, found, strict=True):
            best = [Generation(task.codec.decode(item, each.tokens), **vars(each)) for each in hypotheses]
            best = best or [_FAILED]
            yield replace(best[0], n_best=tuple(best)) if options.n_best > 1 else best[0]

    rows = max(1, min(options.batch_size, _SEARCH_TOKENS // options.beam))
    blank = replace(_EMPTY, n_best=(_EMPTY,) * (options.n_best > 1))
    outputs = []
    for chunk in in_chunks(examples):
        items = task.codec.encode([example for example in chunk if not _is_blank(task, example)])
        found = iter(_in_batches(task, items, search, _SEARCH_TOKENS, rows))
        outputs += [blank if _is_blank(task, example) else next(found) for example in chunk]
    return outputs


def score(task: Task, examples: Sequence[Example], targets: Sequence[str | tuple[int, ...]]) -> list[float]:
    """The log-probability of each example's target, given as text or as ids."""
    log_probs: list[float] = []
    for chunk in in_chunks(zip(examples, targets, strict=True)):
        filled = [(example, target) for example, target in chunk if not _is_blank(task, example)]
        items = []
        for item, (example, target) in zip(task.codec.encode([example for example, _ in filled]), filled, strict=True):
            with at(example.place):
                items.append(task.codec.with_target(item, target))
        found = iter(_score_items(task, items))
        for example, target in chunk:
            if _is_blank(task, example):
                log_probs.append(0.0 if target == () or is_blank(target) else -math.inf)
            else:
                log_probs.append(next(found))
    return log_probs


def evaluate(
    task: Task, examples: Sequence[Example], metrics: Mapping[str, Metric], options: SearchOptions
) -> Evaluation:
    """Generates, or scores the references, or both: whatever the metrics need."""
    samples = [Sample("", example.references or ("",), source=example.source) for example in examples]
    if generated := not all(metric.needs_model for metric in metrics.values()):
        outputs = generate(task, examples, options)
        samples = [replace(sample, output=output.text) for sample, output in zip(samples, outputs, strict=True)]
    if any(metric.needs_model for metric in metrics.values()):
        for chunk in in_chunks(index for index, example in enumerate(examples) if not _is_blank(task, example)):
            items = task.codec.encode([examples[index] for index in chunk])
            groups = [task.codec.pairs(item, examples[index]) for item, index in zip(items, chunk, strict=True)]
            log_probs = iter(_score_items(task, [item for group in groups for item in group]))
            for index, group in zip(chunk, groups, strict=True):
                samples[index] = replace(
                    samples[index],
                    reference_log_prob=sum(islice(log_probs, len(group))),
                    reference_tokens=sum(len(item.target) for item in group),
                )
    return Evaluation(score_samples(metrics, samples), samples, generated=generated)


def _is_blank(task: Task, example: Example) -> bool:
    return bool(task.encoders) and is_blank(example.source)


def _score_items(task: Task, items: Sequence[Item]) -> list[float]:
    return _in_batches(task, items, lambda _, batch: task.score(batch).sum(1).tolist(), _SCORING_TOKENS)


def _in_batches(
    task: Task,
    items: Sequence[Item],
    run: Callable[[list[Item], Batch], Any],
    tokens: int,
    rows: int | None = None,
) -> list[Any]:
    """Applies `run` to batches, and returns what it yields for each item, in the items' order."""
    results: list[Any] = [None] * len(items)
    lengths = np.array([task.codec.lengths(item) for item in items], np.int32).reshape(-1, 2)
    with _inference(task):
        for planned in plan_batches(lengths, tokens, rows=rows):
            indices = planned.tolist()
            members = [items[index] for index in indices]
            for index, result in zip(indices, run(members, task.codec.collate(members).to(task.device)), strict=True):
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
