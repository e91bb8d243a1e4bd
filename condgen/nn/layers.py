"""Embeddings and dropout, as the default recipe wants them."""

import torch
from torch import Tensor, nn

from condgen.interfaces.tokens import UNKNOWN


class Embedding(nn.Embedding):
    """Weights small enough to serve as a tied output layer, scaled up on the way in so that they learn fast.

    An id past the vocabulary, which is a copied word, is read as UNKNOWN.
    """

    scale = 5.0

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.weight, -0.07, 0.07)

    def forward(self, ids: Tensor) -> Tensor:
        return self.scale * super().forward(self.known(ids))

    def known(self, ids: Tensor) -> Tensor:
        return ids.masked_fill(ids >= self.num_embeddings, UNKNOWN)


class Dropout(nn.Module):
    """Dropout at `rate`. Without one, the trainer sets the rate as training goes on (`train.dropout`)."""

    def __init__(self, rate: float | None = None) -> None:
        super().__init__()
        self.follows_trainer = rate is None
        self.rate = rate or 0.0

    def forward(self, values: Tensor) -> Tensor:
        if not self.training or not self.rate:
            return values
        if values.device.type != "cpu":
            return nn.functional.dropout(values, self.rate)
        # Drawing random numbers is most of dropout's cost on a CPU, so each draw serves four values.
        draws = torch.empty(-(-values.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        uniform = draws.view(torch.int16)[: values.numel()].view(values.shape)
        kept = uniform >= int(self.rate * 2**16) - 2**15
        return values * kept.to(values.dtype).div_(1 - self.rate)


def set_dropout(network: nn.Module, rate: float) -> None:
    """Sets every Dropout in `network` that has no rate of its own."""
    for module in network.modules():
        if isinstance(module, Dropout) and module.follows_trainer:
            module.rate = rate
