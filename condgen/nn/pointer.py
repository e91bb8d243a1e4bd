"""The copy mechanism: scores for an input's tokens (its slots), which share one softmax with the vocabulary."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from condgen.interfaces.encoder import Memory
from condgen.interfaces.tokens import PAD
from condgen.nn._cpu.products import Linear
from condgen.nn.layers import Embedding

RECENT = 4  # output tokens that are compared with those before a slot
_PIECES = 4  # embeddings for the first, second, third and any later slot of one memory position


@dataclass(frozen=True)
class Copies:
    """A `Pointer`'s scores, for an `OutputLayer` to normalize together with its logits.

    Attributes:
        scores: The logit of copying each slot, very low at padding, [B, Q, C].
        tokens: The token id that each slot copies, [B, C].
    """

    scores: Tensor
    tokens: Tensor


@dataclass(frozen=True)
class SlotKeys:
    """The keys of a memory's slots, computed once by `Pointer.prepare` for all steps.

    Attributes:
        tokens: Each slot's token id, [B, C].
        positions: Each slot's position in the memory, [B, C].
        mask: The memory's mask, [B, S].
        before: The tokens of the 4 slots before each, nearest first, [B, C, 4].
        keys: The vectors that queries are scored against, [B, C, E].
        bonus: Each slot's bonus if the last 0 to 4 output tokens match `before`, [B, C, 5].
    """

    tokens: Tensor
    positions: Tensor
    mask: Tensor
    before: Tensor
    keys: Tensor
    bonus: Tensor

    def by_position(self, weights: Tensor) -> Tensor:
        """Sums the slots' `weights` [B, Q, C] for each position of the memory: [B, Q, S]."""
        sums = weights.new_zeros(*weights.shape[:2], self.mask.size(1))
        return sums.scatter_add_(2, self.positions.unsqueeze(1).expand_as(weights), weights)


class Pointer(nn.Module):
    """A pointer network, from queries of width E = `width` to the slots of a memory of `memory_width`.

    score = query · key / √E + a learnt bonus for how many of the last output tokens match those before the slot.
    The bonus continues a copy that has begun, so that a name comes out whole whatever its tokens are.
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
        """Computes the slots' keys, with the decoder's `embedding` [V, E]. None if the memory has no slots."""
        if memory.slots is None:
            return None
        tokens, positions = memory.slots.tokens, memory.slots.positions
        states = self.key(memory.states)
        states = states.gather(1, positions.unsqueeze(-1).expand(-1, -1, states.size(2)))
        earlier = _preceding(positions.masked_fill(tokens == PAD, -1), _PIECES - 1, -1)
        piece = _leading_matches(earlier, positions.unsqueeze(-1))
        keys = states + embedding(tokens) + self.piece(piece)
        before = _preceding(tokens.masked_fill(tokens == PAD, -1), RECENT, -1)
        return SlotKeys(tokens, positions, memory.mask, before, keys, self.key_bonus(keys))

    @staticmethod
    def recent(tokens: Tensor) -> Tensor:
        """For each position of `tokens` [B, T], that token and the 3 before it, latest first: [B, T, 4]."""
        return torch.cat([tokens.unsqueeze(-1), _preceding(tokens, RECENT - 1, PAD)], dim=-1)

    def forward(self, queries: Tensor, recent: Tensor, slots: SlotKeys) -> Copies:
        """Scores the slots for `queries` [B, Q, E]. `recent` [B, Q, 4] holds the last tokens read, latest first."""
        matched = _leading_matches(recent.unsqueeze(2), slots.before.unsqueeze(1))  # [B, Q, C]
        bonus = self.query_bonus(queries).gather(2, matched) + slots.bonus.transpose(1, 2).gather(1, matched)
        queries = self.query(queries).to(slots.keys.dtype)
        with torch.autocast(queries.device.type, enabled=False):  # as in attention
            scores = queries @ slots.keys.transpose(1, 2) * self.query.out_features**-0.5 + bonus
        return Copies(scores.masked_fill(slots.tokens.unsqueeze(1) == PAD, -1e9), slots.tokens)


def _preceding(values: Tensor, count: int, fill: int) -> Tensor:
    """For each position of `values` [B, T], the `count` before it, nearest first."""
    padded = nn.functional.pad(values, (count, 0), value=fill)
    return torch.stack([padded[:, count - back : -back] for back in range(1, count + 1)], dim=-1)


def _leading_matches(first: Tensor, second: Tensor) -> Tensor:
    """How many values along the last axis are equal before the first that differs."""
    return ((first != second).long().cumsum(-1) == 0).sum(-1)
