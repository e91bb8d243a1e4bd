"""Attention over an encoder's memory: dot-product, bilinear, multi-head and additive."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from condgen.interfaces.encoder import Memory
from condgen.nn._cpu.products import Linear

AttentionName = Literal["multihead", "dot", "bilinear", "additive"]


@dataclass(frozen=True)
class Keys:
    """The keys and values of a memory, computed once by `Attention.prepare` for all steps.

    Attributes:
        keys: The projected states, [B, heads, S, H / heads].
        values: The states themselves, [B, heads, S, H / heads].
        padding: An additive mask, −∞ at padding and else 0, [B, 1, 1, S].
    """

    keys: Tensor
    values: Tensor
    padding: Tensor


class Attention(nn.Module):
    """Scaled dot-product attention: softmax(h · m / √H), for queries h and memory states m of width H = `width`."""

    def __init__(self, width: int, heads: int = 1) -> None:
        super().__init__()
        self.heads = heads
        self.query: nn.Module = nn.Identity()
        self.key: nn.Module = nn.Identity()
        self.scale = (width // heads) ** -0.5

    def prepare(self, memory: Memory) -> Keys:
        """Computes the keys and values of a memory whose states are [B, S, H]."""
        keys = self._split_heads(self.key(memory.states))
        padding = keys.new_zeros(memory.mask.shape).masked_fill(~memory.mask, -torch.inf)
        return Keys(keys, self._split_heads(memory.states), padding[:, None, None])

    def forward(self, queries: Tensor, keys: Keys, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Maps `queries` [B, Q, H] to contexts [B, Q, H] and weights [B, heads, Q, S]. `bias` adds to the scores."""
        queries = self._split_heads(self.query(queries))
        # Not in bf16: these products are tiny, and a CPU compiles a bf16 kernel for each shape.
        with torch.autocast(queries.device.type, enabled=False):
            scores = self._score(queries, keys.keys) + keys.padding
            weights = (scores if bias is None else scores + bias).softmax(-1)
            return (weights @ keys.values).transpose(1, 2).flatten(2), weights

    def _score(self, queries: Tensor, keys: Tensor) -> Tensor:
        return queries @ keys.transpose(2, 3) * self.scale

    def _split_heads(self, values: Tensor) -> Tensor:
        heads = values.unflatten(-1, (self.heads, -1)).transpose(1, 2)
        return heads.contiguous().to(torch.promote_types(values.dtype, torch.float32))


class BilinearAttention(Attention):
    """Scores by h · W m / √H (Luong et al., 2015)."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.key = Linear(width, width, bias=False)


class MultiheadAttention(Attention):
    """Each head scores its slice of Wq h against its slice of Wk m, and reads its slice of m."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads)
        self.query = Linear(width, width, bias=False)
        self.key = Linear(width, width, bias=False)


class AdditiveAttention(Attention):
    """Scores by v · tanh(Wq h + Wk m) (Bahdanau et al., 2015)."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.query = Linear(width, width)
        self.key = Linear(width, width, bias=False)
        self.v = nn.Parameter(torch.empty(width).uniform_(-self.scale, self.scale))

    def _score(self, queries: Tensor, keys: Tensor) -> Tensor:
        return torch.tanh(queries.unsqueeze(3) + keys.unsqueeze(2)) @ self.v


def make_attention(name: AttentionName, width: int, *, heads: int = 4) -> Attention:
    """Builds the named attention, for queries [B, Q, width] and a memory [B, S, width]. `heads` is for multihead."""
    if name == "multihead":
        return MultiheadAttention(width, heads)
    return {"dot": Attention, "bilinear": BilinearAttention, "additive": AdditiveAttention}[name](width)
