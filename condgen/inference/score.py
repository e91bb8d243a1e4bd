"""The probability of given targets."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from condgen.data.batching import in_chunks
from condgen.data.codec import Item
from condgen.data.examples import Example, is_blank
from condgen.errors import at
from condgen.inference.batched import in_batches, inference
from condgen.interfaces.metric import Sample
from condgen.model.task import Task

_TOKENS = 1000


def score(task: Task, examples: Sequence[Example], targets: Sequence[str | tuple[int, ...]]) -> list[float]:
    """The log-probability of each example's target, given as text or as ids. A blank source allows only a blank."""
    log_probs: list[float] = []
    for chunk in in_chunks(zip(examples, targets, strict=True)):
        filled = [(example, target) for example, target in chunk if not task.is_blank(example)]
        items = []
        for item, (example, target) in zip(task.codec.encode([example for example, _ in filled]), filled, strict=True):
            with at(example.place):
                items.append(task.codec.with_target(item, target))
        found = iter(_score_items(task, items))
        for example, target in chunk:
            if task.is_blank(example):
                log_probs.append(0.0 if target == () or is_blank(target) else -math.inf)
            else:
                log_probs.append(next(found))
    return log_probs


def with_reference_scores(task: Task, examples: Sequence[Example], samples: list[Sample]) -> list[Sample]:
    samples = list(samples)
    for chunk in in_chunks(index for index, example in enumerate(examples) if not task.is_blank(example)):
        items = task.codec.encode([examples[index] for index in chunk])
        groups = [task.codec.pairs(item, examples[index]) for item, index in zip(items, chunk, strict=True)]
        log_probs = iter(_score_items(task, [item for group in groups for item in group]))
        for index, group in zip(chunk, groups, strict=True):
            samples[index] = replace(
                samples[index],
                reference_log_prob=sum(islice(log_probs, len(group))),
                reference_tokens=sum(len(item.target) for item in group),
            )
    return samples


def _score_items(task: Task, items: Sequence[Item]) -> list[float]:
    def run(indices: list[int]) -> list[float]:
        return task.score(task.collate([items[index] for index in indices])).sum(1).tolist()

    with inference(task):
        return in_batches(task, items, run, _TOKENS)
