"""What the classical models share: each sees only a window of the last tokens."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

import condgen


def windows(tokens: Tensor, size: int) -> Tensor:
    """For each position of `tokens` [B, T], the `size` tokens that end there. Padding stands before START."""
    return nn.functional.pad(tokens, (size - 1, 0)).unfold(1, size, 1)


def count_trigrams(targets: Iterable[condgen.Targets], size: int) -> tuple[Tensor, Tensor]:
    """The distinct (y₋₂, y₋₁, y) as [N, 3], and their counts. `size` is the vocabulary's."""
    keys = []
    for batch in targets:
        context = windows(batch.inputs, 2)[batch.mask]
        keys.append((context[:, 0] * size + context[:, 1]) * size + batch.outputs[batch.mask])
    distinct, counts = torch.cat(keys).unique(return_counts=True)
    return torch.stack([distinct // size**2, distinct // size % size, distinct % size], dim=1), counts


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
        return condgen.State(
            self.prepare(memory), memory.mask.new_zeros(len(memory.mask), 1, self.window, dtype=torch.long)
        )

    def step(self, tokens: Tensor, state: condgen.State) -> condgen.Step:
        contexts = torch.cat([state.moving[..., 1:], tokens.unsqueeze(-1)], dim=-1)
        return condgen.Step(self.predict(state.fixed, contexts), condgen.State(state.fixed, contexts))


class Ngrams(nn.Module):
    """A sorted set of (context, token) pairs, where a context is one number."""

    keys: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("keys", torch.empty(0, dtype=torch.long))

    def fill(self, contexts: Tensor, tokens: Tensor, counts: Tensor, least: int = 1) -> Tensor:
        """Keeps the pairs whose counts add up to `least` or more, and returns those sums."""
        keys, index = (contexts * self.size + tokens).unique(return_inverse=True)
        sums = counts.new_zeros(len(keys)).index_add_(0, index, counts)
        self.keys = keys[sums >= least]
        return sums[sums >= least]

    def following(self, contexts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Every pair of each of `contexts` [N]: its row in N, its token, and its index in the set."""
        starts, ends = (torch.searchsorted(self.keys, (contexts + end) * self.size) for end in (0, 1))
        rows = torch.repeat_interleave(ends - starts)
        index = torch.arange(len(rows), device=rows.device) + (ends - (ends - starts).cumsum(0))[rows]
        return rows, self.keys[index] % self.size, index
