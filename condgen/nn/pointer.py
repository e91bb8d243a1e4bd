"""Copying: scores for an input's slots, which compete with the vocabulary in one softmax."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from condgen.interfaces.encoder import Memory
from condgen.interfaces.tokens import PAD
from condgen.nn._cpu.products import Linear
from condgen.nn.layers import Embedding

RECENT = 4  # output tokens that are compared with those before a slot
_PIECES = 4  # a slot knows if it is the first, second, third or a later one of its position


@dataclass(frozen=True)
class Copies:
    scores: Tensor  # [B, Q, C], very low at padding
    tokens: Tensor  # [B, C]


@dataclass(frozen=True)
class SlotKeys:
    """What the pointer computes once for each input."""

    tokens: Tensor  # [B, C]
    positions: Tensor  # [B, C]
    mask: Tensor  # [B, S]
    before: Tensor  # [B, C, RECENT]: the slots before each, nearest first
    keys: Tensor  # [B, C, E]
    bonus: Tensor  # [B, C, RECENT + 1]

    def by_position(self, weights: Tensor) -> Tensor:
        """Sums the slots' `weights` [B, Q, C] for each position of the memory: [B, Q, S]."""
        sums = weights.new_zeros(*weights.shape[:2], self.mask.size(1))
        return sums.scatter_add_(2, self.positions.unsqueeze(1).expand_as(weights), weights)


class Pointer(nn.Module):
    """score = query · key / √E + a learnt bonus for the number of last output tokens that precede the slot.

    The bonus makes a copy that has begun go on, so that a name comes out whole whatever its tokens are.
    """

    def __init__(self, width: int, memory_width: int) -> None:
        super().__init__()
        self.query = Linear(width, width, bias=False)
        self.key = Linear(memory_width, width, bias=False)
        self.piece = Embedding(_PIECES, width)
        self.query_bonus = Linear(width, RECENT + 1, bias=False)
        self.key_bonus = Linear(width, RECENT + 1)
        with torch.no_grad():
            self.key_bonus.bias.copy_(torch.arange(RECENT + 1).sqrt() * 3)

    def prepare(self, memory: Memory, embedding: Embedding) -> SlotKeys | None:
        """`embedding` is the decoder's. None if the memory has no slots."""
        if memory.slots is None:
            return None
        tokens, positions = memory.slots.tokens, memory.slots.positions
        states = self.key(memory.states)
        states = states.gather(1, positions.unsqueeze(-1).expand(-1, -1, states.size(2)))
        earlier = _preceding(positions.masked_fill(tokens == PAD, -1), _PIECES - 1, -1)
        piece = (earlier == positions.unsqueeze(-1)).cumprod(-1).sum(-1)
        keys = states + embedding(tokens) + self.piece(piece)
        before = _preceding(tokens.masked_fill(tokens == PAD, -1), RECENT, -1)
        return SlotKeys(tokens, positions, memory.mask, before, keys, self.key_bonus(keys))

    @staticmethod
    def recent(tokens: Tensor) -> Tensor:
        """For each position of `tokens` [B, T], that token and those before it: [B, T, RECENT]."""
        return torch.cat([tokens.unsqueeze(-1), _preceding(tokens, RECENT - 1, PAD)], dim=-1)

    def forward(self, queries: Tensor, recent: Tensor, slots: SlotKeys) -> Copies:
        """`queries` are [B, Q, E], and `recent` [B, Q, RECENT] holds the last tokens read, latest first."""
        run = (recent.unsqueeze(2) == slots.before.unsqueeze(1)).cumprod(-1).sum(-1)  # [B, Q, C]
        bonus = self.query_bonus(queries).gather(2, run) + slots.bonus.transpose(1, 2).gather(1, run)
        queries = self.query(queries).to(slots.keys.dtype)
        with torch.autocast(queries.device.type, enabled=False):  # as in attention
            scores = queries @ slots.keys.transpose(1, 2) * queries.size(-1) ** -0.5 + bonus
        return Copies(scores.masked_fill(slots.tokens.unsqueeze(1) == PAD, -1e9), slots.tokens)


def _preceding(values: Tensor, count: int, fill: int) -> Tensor:
    return nn.functional.pad(values, (count, 0), value=fill).unfold(1, count, 1)[:, :-1].flip(-1)
