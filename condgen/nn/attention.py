"""Attention over a memory. Queries are [B, Q, H]: Q is time in training, and the hypotheses in search."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from condgen.interfaces.encoder import Memory
from condgen.nn._cpu.products import Linear

AttentionName = Literal["multihead", "dot", "bilinear", "additive"]


@dataclass(frozen=True)
class Keys:
    """What attention computes once for each input."""

    keys: Tensor  # [B, heads, S, H / heads]
    values: Tensor  # [B, heads, S, H / heads]
    padding: Tensor  # [B, 1, 1, S]: −∞ at padding, else 0


class Attention(nn.Module):
    """Weights softmax(score(h, m)) over the memory's states m. This base scores by h · m / √H.

    Scores and contexts are never in bf16: their products are tiny, and a CPU compiles a bf16 kernel for each shape.
    """

    def __init__(self, width: int, heads: int = 1) -> None:
        super().__init__()
        self.heads = heads
        self.query: nn.Module = nn.Identity()
        self.key: nn.Module = nn.Identity()
        self.scale = (width // heads) ** -0.5

    def prepare(self, memory: Memory) -> Keys:
        keys = self._split(self.key(memory.states))
        padding = keys.new_zeros(memory.mask.shape).masked_fill(~memory.mask, -torch.inf)
        return Keys(keys, self._split(memory.states), padding[:, None, None])

    def forward(self, queries: Tensor, keys: Keys, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The contexts [B, Q, H] and the weights [B, heads, Q, S]. `bias`, of that shape, adds to the scores."""
        queries = self._split(self.query(queries))
        with torch.autocast(queries.device.type, enabled=False):
            scores = self._score(queries, keys.keys) + keys.padding
            weights = (scores if bias is None else scores + bias).softmax(-1)
            return (weights @ keys.values).transpose(1, 2).flatten(2), weights

    def _score(self, queries: Tensor, keys: Tensor) -> Tensor:
        return queries @ keys.transpose(2, 3) * self.scale

    def _split(self, values: Tensor) -> Tensor:
        heads = values.unflatten(-1, (self.heads, -1)).transpose(1, 2)
        return heads.contiguous().to(torch.promote_types(values.dtype, torch.float32))


class BilinearAttention(Attention):
    """h · W m / √H"""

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
    """v · tanh(Wq h + Wk m)"""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.query = Linear(width, width)
        self.key = Linear(width, width, bias=False)
        self.v = nn.Parameter(torch.empty(width).uniform_(-self.scale, self.scale))

    def _score(self, queries: Tensor, keys: Tensor) -> Tensor:
        return torch.tanh(queries.unsqueeze(3) + keys.unsqueeze(2)) @ self.v


def make_attention(name: AttentionName, width: int, *, heads: int = 4) -> Attention:
    """Attention for queries and a memory of the same `width`. Only multihead has several heads."""
    if name == "multihead":
        return MultiheadAttention(width, heads)
    return {"dot": Attention, "bilinear": BilinearAttention, "additive": AdditiveAttention}[name](width)
