"""What a model thought as it wrote an output."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from condgen.data.codec import Item
from condgen.inference.results import TokenDetail
from condgen.interfaces.language_model import ConditionalLM, Survivors
from condgen.interfaces.tokens import STOP
from condgen.model.task import Task


@dataclass(frozen=True)
class _Trace:
    log_probs: Tensor  # [B, K, T]
    attention: Tensor | None  # [B, K, T, S]
    copied: Tensor | None  # [B, K, T, S]


def token_details(
    task: Task, lm: ConditionalLM, inputs: Any, items: Sequence[Item], outputs: Sequence[Sequence[Sequence[int]]]
) -> Iterator[tuple[TokenDetail, ...]]:
    """For each output of each item in turn. `lm` is the task, or a mixture that begins with it."""
    trace, masks = _retrace(lm, inputs, outputs), task.memory(task.collate(items)).mask
    for row, own in enumerate(outputs):
        for place, tokens in enumerate(own):
            texts = [*task.codec.pieces(items[row], tokens), ""]
            attention, copied = (
                [None] * len(texts) if part is None else list(map(tuple, part[row, place][:, masks[row]].tolist()))
                for part in (trace.attention, trace.copied)
            )
            columns = zip(texts, trace.log_probs[row, place].tolist(), attention, copied, strict=False)
            yield tuple(TokenDetail(text=t, log_prob=p, attention=a, copied=c) for t, p, a, c in columns)


def _retrace(lm: ConditionalLM, inputs: Any, outputs: Sequence[Sequence[Sequence[int]]]) -> _Trace:
    """Reads each input's outputs again, STOP included, so that the search itself need keep none of this."""
    step = lm.start(inputs)
    width = max(map(len, outputs))
    rows = [torch.tensor([*(own[k] if k < len(own) else ()), STOP]) for own in outputs for k in range(width)]
    tokens = nn.utils.rnn.pad_sequence(rows, True, STOP).unflatten(0, (len(outputs), width)).to(step.log_probs.device)
    state, columns = step.state.select(Survivors(torch.zeros_like(tokens[..., 0]))), []
    for position, column in enumerate(tokens.unbind(2)):
        if position:
            step = lm.step(tokens[..., position - 1], state)
            state = step.state
        log_probs, *weights = (
            part if part is None else part.expand(-1, width, -1)
            for part in (step.log_probs, step.attention, step.copied)
        )
        assert log_probs is not None
        columns.append((log_probs.gather(2, column.unsqueeze(-1)).squeeze(-1), *weights))
    parts: list[Any] = [None if part[0] is None else torch.stack(part, 2) for part in zip(*columns, strict=True)]
    return _Trace(*parts)
