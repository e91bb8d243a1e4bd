"""The output layer, for only the tokens that each input of a search may have."""

from dataclasses import dataclass

import torch
from torch import Tensor

from condgen.nn._cpu.products import Prepared, linear


class _Rows:
    """The rows of the weight that any input of the batch needs. No dataclass, so that a search leaves it whole."""

    def __init__(self, ids: Tensor, weight: Tensor, bias: Tensor) -> None:
        self.ids, self.weight, self.bias, self.size = ids, weight[ids], bias[ids], len(bias)
        self.prepared = Prepared.like_present()


@dataclass(frozen=True)
class Shortlist:
    """Goes into the fixed part of a decoder's state."""

    rows: _Rows
    closed: Tensor  # [B, 1, rows]: −∞ where only a batch mate may have the token, else 0

    @classmethod
    def of(cls, allowed: Tensor, weight: Tensor, bias: Tensor) -> "Shortlist":
        wanted = allowed.any(0)
        count = min(-(-int(wanted.sum()) // 512) * 512, len(bias))  # few shapes, so few kernels
        ids = wanted.sort(descending=True, stable=True).indices[:count]
        return cls(_Rows(ids, weight, bias), torch.where(allowed[:, None, ids], 0, -torch.inf).to(bias.dtype))

    def log_probs(self, x: Tensor) -> Tensor:
        """[B, K, width] to [B, K, V]."""
        with self.rows.prepared.in_force():
            listed = (linear(x, self.rows.weight, self.rows.bias) + self.closed).log_softmax(-1)
        return listed.new_full((*x.shape[:2], self.rows.size), -torch.inf).scatter_(
            2, self.rows.ids.expand_as(listed), listed
        )
