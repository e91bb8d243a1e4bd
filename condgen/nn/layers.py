"""Scaled embeddings, and dropout that follows the trainer's schedule."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from condgen.interfaces.tokens import UNKNOWN

_GENERATOR: ContextVar[torch.Generator | None] = ContextVar("generator", default=None)  # None is torch's global one


class Embedding(nn.Embedding):
    """A `torch.nn.Embedding` [V, E], initialized small enough to be tied to an output layer.

    Attributes:
        scale: The factor on each looked-up vector, which lets the small weights learn fast.
    """

    scale = 5.0

    def reset_parameters(self) -> None:
        """Draws the weights uniformly from ±0.07."""
        nn.init.uniform_(self.weight, -0.07, 0.07)

    def forward(self, ids: Tensor) -> Tensor:
        """Maps `ids` [...] to scaled vectors [..., E]. An id past the vocabulary is read as UNKNOWN."""
        return self.scale * super().forward(self.known(ids))

    def known(self, ids: Tensor) -> Tensor:
        """`ids` [...], with UNKNOWN for each id past the vocabulary, which is that of a copied word."""
        return ids.masked_fill(ids >= self.num_embeddings, UNKNOWN)


class Dropout(nn.Module):
    """Dropout with probability `rate`. Without one, it follows the trainer's dropout schedule (`train.dropout`)."""

    def __init__(self, rate: float | None = None) -> None:
        super().__init__()
        self.scheduled = rate is None
        self.rate = rate or 0.0

    def forward(self, values: Tensor) -> Tensor:
        """In training, zeroes random elements of `values`, of any shape, and divides the rest by 1 − rate."""
        if not self.training or not self.rate:
            return values
        if values.device.type != "cpu":
            return nn.functional.dropout(values, self.rate)
        # Drawing random numbers is most of dropout's cost on a CPU, so each draw serves four values.
        draws = torch.empty(-(-values.numel() // 4), dtype=torch.int64)
        draws.random_(-(2**63), None, generator=_GENERATOR.get())
        uniform = draws.view(torch.int16)[: values.numel()].view(values.shape)
        kept = uniform >= int(self.rate * 2**16) - 2**15
        return values * kept.to(values.dtype).div_(1 - self.rate)


def set_dropout(network: nn.Module, rate: float) -> None:
    """Sets every Dropout in `network` that has no rate of its own."""
    for module in network.modules():
        if isinstance(module, Dropout) and module.scheduled:
            module.rate = rate


@contextmanager
def dropout_generator(seed: int) -> Iterator[torch.Generator]:
    """Inside, this thread's dropout on a CPU follows from `seed`, whatever other threads draw."""
    token = _GENERATOR.set(generator := torch.Generator().manual_seed(seed))
    try:
        yield generator
    finally:
        _GENERATOR.reset(token)
