"""What a model thought as it wrote an output."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from condgen.interfaces.language_model import ConditionalLM, Survivors
from condgen.interfaces.tokens import STOP


@dataclass(frozen=True)
class Trace:
    log_probs: Tensor  # [B, K, T]
    attention: Tensor | None  # [B, K, T, S]
    copied: Tensor | None  # [B, K, T, S]


def retrace(lm: ConditionalLM, inputs: Any, outputs: Sequence[Sequence[Sequence[int]]]) -> Trace:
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
    return Trace(*parts)
