"""Embeddings and dropout, as the default recipe wants them."""

import torch
from torch import Tensor, nn


class Embedding(nn.Embedding):
    """An embedding that starts uniform in ±0.1: small enough to serve as a tied output layer too."""

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.weight, -0.1, 0.1)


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
