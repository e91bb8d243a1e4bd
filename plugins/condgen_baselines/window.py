"""The base of the classical language models, which condition on a fixed window of the last tokens."""

from typing import Any

import torch
from torch import Tensor, nn

import condgen


def windows(tokens: Tensor, size: int) -> Tensor:
    """For each position of `tokens` [B, T], the `size` tokens that end there. Padding stands before START."""
    return nn.functional.pad(tokens, (size - 1, 0)).unfold(1, size, 1)


class WindowDecoder(condgen.Decoder):
    def __init__(self, window: int, memory_width: int = 1) -> None:
        super().__init__(memory_width)
        self.window = window

    def prepare(self, memory: condgen.Memory) -> Any:
        """What `predict` needs of the memory."""
        return ()

    def predict(self, prepared: Any, contexts: Tensor) -> Tensor:
        """The log-probabilities [B, Q, V] after each window of `contexts` [B, Q, window]."""
        raise NotImplementedError

    def forward(self, memory: condgen.Memory, tokens: Tensor) -> Tensor:
        return self.predict(self.prepare(memory), windows(tokens, self.window))

    def start(self, memory: condgen.Memory) -> condgen.State:
        contexts = memory.mask.new_zeros(len(memory.mask), 1, self.window, dtype=torch.long)
        return condgen.State(self.prepare(memory), contexts)

    def step(self, tokens: Tensor, state: condgen.State) -> condgen.Step:
        contexts = torch.cat([state.moving[..., 1:], tokens.unsqueeze(-1)], dim=-1)
        return condgen.Step(self.predict(state.fixed, contexts), condgen.State(state.fixed, contexts))
