"""Forced decoding: the log-probability of given targets, as a sum or token by token."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from condgen.data.batching import in_chunks
from condgen.data.codec import Codec, Item
from condgen.data.examples import Example, is_blank
from condgen.errors import CondgenError, Unwritable, at
from condgen.inference.batched import eval_mode, run_batched, weight_cache
from condgen.inference.results import TokenDetail
from condgen.interfaces.decoder import Decoder
from condgen.interfaces.language_model import ConditionalLM, Step, Survivors
from condgen.interfaces.metric import Sample
from condgen.model.task import Task

_BATCH_TOKENS = 1000
_MAX_CELLS = 2**25  # of target × (source + target + vocabulary); a larger pair is scored a token at a time


def score(task: Task, examples: Sequence[Example], targets: Sequence[str | tuple[int, ...]]) -> list[float]:
    """The log-probability of each example's target, given as text or as ids. A blank source allows only a blank."""
    log_probs: list[float] = []
    for chunk in in_chunks(zip(examples, targets, strict=True)):
        encoded = iter(task.codec.encode([example for example, _ in chunk if not task.codec.is_blank(example)]))
        pairs: list[Item | float] = []  # an item to score, or a log-probability that is known
        for example, target in chunk:
            if task.codec.is_blank(example):
                pairs.append(0.0 if target == () or is_blank(target) else -math.inf)
            else:
                with at(example.place):
                    pairs.append(_with_target(task.codec, next(encoded), target))
        found = iter(_score_items(task, [pair for pair in pairs if isinstance(pair, Item)]))
        log_probs += [next(found) if isinstance(pair, Item) else pair for pair in pairs]
    return log_probs


def _with_target(codec: Codec, item: Item, target: str | tuple[int, ...]) -> Item | float:
    """The item with its target; or −∞ for a record that breaks the schema."""
    tokenizer = codec.tokenizer
    try:
        item = codec.with_target(item, target)
    except Unwritable:
        return -math.inf
    if isinstance(target, str) and not tokenizer.scores_unknown and tokenizer.unknown in item.target:
        lacking = next(token for token in tokenizer.locate(target) if token.id == tokenizer.unknown)
        raise CondgenError(f"the model cannot write {lacking.spelling!r}. Tune it on texts that hold it.")
    return item


def with_reference_scores(task: Task, examples: Sequence[Example], samples: list[Sample]) -> list[Sample]:
    samples = list(samples)
    for chunk in in_chunks(index for index, example in enumerate(examples) if not task.codec.is_blank(example)):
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
        batch = task.collate([items[index] for index in indices])
        source, target = task.codec.lengths(items[indices[0]])
        if target * (source + target + task.codec.size) <= _MAX_CELLS or type(task.decoder).step is Decoder.step:
            return task.score(batch).sum(1).tolist()
        totals, targets = torch.zeros(len(batch), dtype=torch.float64), batch.targets
        steps = _forced_steps(task, batch, targets.outputs[:, None])
        for (log_probs, _), real in zip(steps, targets.mask.T, strict=True):
            totals += log_probs[:, 0].masked_fill(~real, 0).cpu()
        return totals.tolist()

    with eval_mode(task), weight_cache([task], "fp32").active():
        return run_batched(task, items, run, _BATCH_TOKENS)


def token_details(
    task: Task, lm: ConditionalLM, inputs: Any, items: Sequence[Item], outputs: Sequence[Sequence[Sequence[int]]]
) -> Iterator[tuple[TokenDetail, ...]]:
    """For each output of each item in turn. They are decoded again, so that the search need keep none of this.

    `lm` is the task, or an ensemble that begins with it.
    """
    stop, width = task.codec.tokenizer.stop, max(map(len, outputs))
    rows = [torch.tensor([*(found[k] if k < len(found) else ()), stop]) for found in outputs for k in range(width)]
    tokens = nn.utils.rnn.pad_sequence(rows, True, stop).unflatten(0, (len(outputs), width)).to(task.device)
    steps = [(log_probs, step.attention, step.copied) for log_probs, step in _forced_steps(lm, inputs, tokens)]
    masks = task.memory(task.collate(items)).mask

    def real(weights: Tensor | None, row: int, slot: int) -> tuple[float, ...] | None:
        return None if weights is None else tuple(weights[row].expand(width, -1)[slot][masks[row]].tolist())

    for row, found in enumerate(outputs):
        for slot, ids in enumerate(found):
            details = []
            for text, (log_probs, *weights) in zip([*task.codec.pieces(items[row], ids), ""], steps, strict=False):
                attention, copied = (real(part, row, slot) for part in weights)
                log_prob = log_probs[row, slot].item()
                details.append(TokenDetail(text=text, log_prob=log_prob, attention=attention, copied=copied))
            yield tuple(details)


def _forced_steps(lm: ConditionalLM, inputs: Any, tokens: Tensor) -> Iterator[tuple[Tensor, Step]]:
    """For each position of `tokens` [B, K, T]: their log-probabilities [B, K], and the step that gave those."""
    step = lm.start(inputs)
    state = step.state.select(Survivors(torch.zeros_like(tokens[..., 0])))
    for position, column in enumerate(tokens.unbind(2)):
        if position:
            step = lm.step(tokens[..., position - 1], state)
            state = step.state
        yield step.log_probs.expand(*column.shape, -1).gather(2, column.unsqueeze(-1)).squeeze(-1), step
